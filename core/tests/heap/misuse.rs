//! The `check` feature. Each misuse ends a process of its own.

use std::alloc::{GlobalAlloc, Layout};
use std::process::Command;

use couloir_core::{Heap, Spin};

use crate::{MIB, heap_of, layout};

const CASE: &str = "COULOIR_TEST_MISUSE";
/// A slot, the largest slot, and placed blocks.
const SIZES: [usize; 4] = [20, 1000, 5000, 17 * MIB];
const MISUSES: [(&str, &str); 11] = [
    ("twice", "double free:"),
    ("twice_after_stats", "double free:"),
    ("realloc_freed", "double free:"),
    ("try_twice", "double free:"),
    ("stack", "foreign pointer:"),
    ("other_heap", "foreign pointer:"),
    ("interior", "interior pointer:"),
    ("one_byte_more", "wrong layout:"),
    ("tiny_size", "wrong layout:"),
    ("alignment", "wrong layout:"),
    ("size_before_realloc", "wrong layout:"),
];

/// # Safety
///
/// Only the `check` feature makes any of this harmless.
unsafe fn commit(heap: &Heap<Spin>, misuse: &str, right: Layout) {
    // SAFETY: each wrong call stops the program before it changes anything.
    unsafe {
        let (block, size) = (heap.alloc(right), right.size());
        if misuse.contains("twice") || misuse == "realloc_freed" {
            heap.dealloc(block, right);
        }
        match misuse {
            "twice" => heap.dealloc(block, right),
            "twice_after_stats" => {
                assert_eq!(heap.stats().live_bytes, 0);
                heap.dealloc(block, right);
            }
            "realloc_freed" => _ = heap.realloc(block, right, size + 1),
            "try_twice" => heap.try_deallocate(std::ptr::NonNull::new(block).unwrap(), right).unwrap(),
            "stack" => heap.dealloc([0; 8].as_mut_ptr(), right),
            "other_heap" => Heap::<Spin>::new().dealloc(block, right),
            "interior" => heap.dealloc(block.add(16), right),
            "one_byte_more" => heap.dealloc(block, layout(size + 1, 8)),
            "tiny_size" => heap.dealloc(block, layout(8, 8)),
            "alignment" => heap.dealloc(block, layout(size, 4)),
            "size_before_realloc" => heap.dealloc(heap.realloc(block, right, size - 1), right),
            _ => unreachable!(),
        }
    }
}

#[test]
fn each_misuse_stops_the_program_and_is_named() {
    if let Ok(case) = std::env::var(CASE) {
        let (misuse, size) = case.split_once(' ').unwrap();
        let heap: &Heap<Spin> = Box::leak(Box::new(heap_of(32 * MIB)));
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}; unlocked: {}", heap.try_allocate(layout(8, 8)).is_ok());
        }));
        let right = layout(size.parse().unwrap(), 8);
        // SAFETY: the feature is on.
        let _ =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| unsafe { commit(heap, misuse, right) }));
        return;
    }
    for ((misuse, name), size) in MISUSES.into_iter().flat_map(|misuse| SIZES.map(|size| (misuse, size))) {
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "--nocapture", "misuse::each_misuse_stops_the_program_and_is_named"])
            .env(CASE, format!("{misuse} {size}"))
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&child.stderr);
        assert!(!child.status.success(), "{misuse} of {size} bytes went on, or unwound");
        assert!(said.contains(name) && !said.contains("unlocked: false"), "{misuse} of {size} bytes: {said}");
        let sizes = format!("has {size} bytes aligned to 8, not {} aligned to 8", size + 1);
        assert!(misuse != "one_byte_more" || said.contains(&sizes), "{said}");
    }
}
