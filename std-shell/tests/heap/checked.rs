//! The `check` feature stops at the mistake, and names it.

use std::alloc::GlobalAlloc;
use std::os::unix::process::ExitStatusExt;

use couloir::HostHeap;

use crate::child::this_test;
use crate::{MIB, layout};

#[test]
fn each_mistake_ends_the_process_with_its_name() {
    if let Ok(case) = std::env::var("CASE") {
        let (mistake, size) = case.split_once(':').unwrap();
        let (heap, size) = (HostHeap::new(), size.parse().unwrap());
        // SAFETY: a checking build ends the process before it acts on any of these.
        unsafe {
            let block = heap.alloc(layout(size));
            match mistake {
                "double free" => (0..2).for_each(|_| heap.dealloc(block, layout(size))),
                "foreign pointer" => heap.dealloc(vec![0u8; size].as_mut_ptr(), layout(size)),
                _ => _ = heap.realloc(block, layout(size + 1), 2 * size),
            }
        }
        return;
    }
    for mistake in ["double free", "foreign pointer", "wrong layout"] {
        for size in [24, 100_000, 3 * MIB] {
            let output = this_test().env("CASE", format!("{mistake}:{size}")).output().unwrap();
            assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{mistake} of {size} bytes");
            assert!(String::from_utf8_lossy(&output.stderr).contains(mistake), "{output:?}");
        }
    }
}
