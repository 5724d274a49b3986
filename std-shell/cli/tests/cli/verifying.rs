//! `--verify` fails when it should.

use couloir::Pool;
use couloir_cli::driver::{Driver, Verifier, numbered_streams};

use crate::support::{assert_says, events, read};

#[test]
fn verifying_notices_a_change_in_any_page_or_at_either_end() {
    const BYTES: u64 = 300_003;
    let trace = read(format!("op,id,bytes\nalloc,0,{BYTES}\nfree,0,\n"));
    let page = rustix::param::page_size() as u64;
    for (offset, length) in [(0, 1), (page, page), (3 * page, page), (BYTES - 1, 1)] {
        let pool = Pool::host().unwrap();
        let verifier = Some(Verifier::of_contents(&pool));
        let mut driver =
            Driver::new(pool.clone(), numbered_streams(&trace.summary), &trace.summary, verifier);
        driver.apply(events(&trace)[0]).unwrap();
        let block =
            pool.walk().into_iter().find(|extent| matches!(extent.kind, couloir::ExtentKind::Live(_)));
        let start =
            std::ptr::with_exposed_provenance_mut::<u8>((block.unwrap().range.addr + offset) as usize);
        // SAFETY: the bytes are in a live block of host memory.
        unsafe { std::slice::from_raw_parts_mut(start, length as usize) }
            .iter_mut()
            .for_each(|byte| *byte ^= 1);
        assert_says(&driver.apply(events(&trace)[1]).unwrap_err().to_string(), "changed at offset");
    }
}
