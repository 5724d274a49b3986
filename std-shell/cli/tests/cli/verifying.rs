//! `--verify` fails when it should.

use couloir::acl::Runtime;
use couloir::{BackendKind, Config, Pool};
use couloir_cli::replay::{Driver, Verifier, numbered_streams};
use couloir_sim::Sim;

use crate::support::{FRAGMENTED, MIB, assert_says, events, read, stitched_block};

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

#[test]
fn verifying_notices_a_change_in_any_two_mebibytes_of_a_stitched_block() {
    let (sim, trace) = (Sim::new(couloir_sim::Config::default()), read(FRAGMENTED));
    let mut config = Config::default();
    (config.backend, config.acl_lib, config.use_env) =
        (Some(BackendKind::Acl), Some(sim.acl_path().into()), false);
    let stream = Runtime::load(Some(sim.acl_path())).unwrap().create_stream(0).unwrap();
    let events = events(&trace);
    let (&free, before) = events.split_last().unwrap();
    for offset in (0..8 * MIB).step_by(2 * MIB as usize) {
        let pool = Pool::open(&config).unwrap();
        let verifier = Some(Verifier::of_contents(&pool));
        let mut driver = Driver::new(pool.clone(), vec![stream.id()], &trace.summary, verifier);
        before.iter().for_each(|&event| driver.apply(event).unwrap());
        let start = stitched_block(&pool).unwrap().addr + offset;
        // SAFETY: nothing else uses the block meanwhile.
        unsafe { pool.write(start, &vec![0; 2 * MIB as usize - 1024]) }.unwrap();
        assert_says(&driver.apply(free).unwrap_err().to_string(), "changed at offset");
    }
}
