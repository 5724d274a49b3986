//! What the heap does to the process's pages.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;

use couloir::HostHeap;

use crate::residence::{addresses_in_use, is_resident, resident};
use crate::{Block, HEAP, MIB, alone};

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer's shadow memory counts as resident")]
fn the_resident_size_falls_after_a_peak_and_is_back_at_the_start_after_a_trim() {
    alone(|| {
        let (start, mut rng) = (resident(), fastrand::Rng::with_seed(1));
        let mut blocks = Vec::new();
        for size in [200, 3000, 50_000, 3 * MIB] {
            blocks.extend((0..256 * MIB / size).map(|_| vec![1u8; size]));
        }
        assert!(resident() > start + 1000 * MIB);
        let (small, rest) = blocks.split_at_mut(256 * MIB / 200);
        rng.shuffle(rest);
        small.chunks_mut(10_000).for_each(|chunk| rng.shuffle(chunk));
        drop(blocks);
        assert!(resident() < start + 128 * MIB, "{} MiB without a trim", resident() / MIB);
        HEAP.trim();
        assert!(resident() < start + 16 * MIB, "{} MiB after a trim", resident() / MIB);
    });
}

#[test]
fn fresh_pages_are_not_zeroed_again_and_reused_ones_are() {
    alone(|| {
        let start = resident();
        let untouched = black_box(vec![0u8; 256 * MIB]);
        assert!(resident() < start + 8 * MIB);
        drop(untouched);
        for size in [100, 100_000, 5 * MIB, 40 * MIB] {
            drop(black_box(vec![1u8; size / 2]));
            assert!(black_box(vec![0u8; size]).iter().step_by(97).all(|&byte| byte == 0));
        }
    });
}

#[test]
fn a_large_block_that_cannot_grow_in_place_moves_its_pages() {
    let heap = HostHeap::new();
    let layout = |size| Layout::from_size_align(size, 4096).unwrap();
    let old = layout(32 * MIB + 100);
    // SAFETY: each call gets the live block with its current layout, and every access is inside it.
    unsafe {
        let block = heap.alloc(old);
        let marked = [0, 5 * MIB + 1, old.size() - 1];
        marked.iter().for_each(|&offset| block.add(offset).write(7));
        let _neighbour = Block::new(&heap, 2 * MIB).unwrap();
        let grown = heap.realloc(block, old, 64 * MIB);
        assert_ne!(grown, block);
        // A copy would have written, and so faulted in, the pages that were never touched.
        if kernel_moves_pages() {
            assert!(!is_resident(grown.add(16 * MIB)));
        }
        assert_eq!(marked.map(|offset| grown.add(offset).read()), [7; 3]);
        assert_eq!(heap.realloc(grown, layout(64 * MIB), 128 * MIB), grown, "now there is room after it");
        heap.dealloc(grown, layout(128 * MIB));
    }
}

fn kernel_moves_pages() -> bool {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
    // SAFETY: the page is new, and left to leak.
    let moved = unsafe { libc::mremap(crate::map_anonymous(4096).cast(), 4096, 4096, flags, 0usize) };
    // QEMU takes the flag, and then treats the source as unmapped.
    let moves = moved != libc::MAP_FAILED && !crate::child::is_emulated();
    if !moves {
        println!("skipped: MREMAP_DONTUNMAP does not work here");
    }
    moves
}

#[test]
fn dropped_heaps_and_finished_threads_leave_no_mappings() {
    alone(|| {
        let round = || {
            let heap = std::sync::Arc::new(HostHeap::new());
            std::mem::forget(Block::new(&heap, 100).unwrap());
            let user = heap.clone();
            let thread = std::thread::spawn(move || drop(Block::new(&user, 100).unwrap()));
            drop(heap);
            thread.join().unwrap();
        };
        round();
        let addresses = addresses_in_use();
        (0..100).for_each(|_| round());
        assert!(addresses_in_use() < addresses + 100 * 16 * MIB);
    });
}
