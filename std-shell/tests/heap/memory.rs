//! What the heap does to the process's pages.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;

use couloir::{HostHeap, HostMemory};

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
        // An emulator's record of the reservation is resident from here on.
        drop(black_box(vec![0u8; 256 * MIB]));
        HEAP.trim();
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

#[test]
fn a_trim_gives_back_the_os_pages_between_survivors() {
    let (heap, mut rng) = (HostHeap::new(), fastrand::Rng::with_seed(2));
    let all: Vec<_> = (0..200_000).map(|_| Block::filled(&heap, rng.usize(32..1024))).collect();
    let survivors: Vec<_> = all.into_iter().step_by(4000).collect();
    heap.trim();
    // Each keeps its own OS pages, its slab's first, and those of free slots that the slab links.
    assert!(heap.resident_bytes() <= survivors.len() * (64 << 10), "{} KiB", heap.resident_bytes() >> 10);
    assert!(heap.stats().held_bytes > 10 * heap.resident_bytes());
    assert!(survivors.iter().all(Block::is_filled));
}

#[test]
fn live_bytes_leave_out_slabs_and_other_threads_caches() {
    let heap = HostHeap::new();
    let sizes = [16, 1024, 128 << 10, 3 * MIB];
    let make = || sizes.map(|size| Block::new(&heap, size).unwrap());
    let (kept, barrier) = (make(), std::sync::Barrier::new(2));
    let beside_a_cache = std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..100).for_each(|_| drop(make()));
            (0..2).for_each(|_| _ = barrier.wait());
        });
        barrier.wait();
        (heap.live_bytes(), barrier.wait()).0
    });
    assert!(beside_a_cache == sizes.iter().sum() || !couloir::internal::barrier(), "{beside_a_cache}");
    drop(kept);
    assert_eq!(heap.live_bytes(), 0);
}

#[test]
fn many_threads_with_little_live_leave_most_of_a_bounded_heap_free() {
    let (heap, barrier) = (HostHeap::with_limit(256 * MIB), std::sync::Barrier::new(33));
    let rest = std::thread::scope(|scope| {
        for mut rng in (0..32).map(fastrand::Rng::with_seed) {
            let (heap, barrier) = (&heap, &barrier);
            scope.spawn(move || {
                let sizes = (0..100).map(|_| rng.usize(64..128) << rng.u32(0..10) >> 2);
                let _live: Vec<_> = sizes.map(|size| Block::new(heap, size)).collect();
                (0..2).for_each(|_| _ = barrier.wait());
            });
        }
        barrier.wait();
        (256 * MIB - heap.live_bytes() - crate::fill(&heap, MIB).len() * MIB, barrier.wait()).0
    });
    assert!(rest < 16 * MIB, "{} MiB are neither live nor to be had", rest / MIB);
}

#[test]
fn a_forked_child_lets_go_of_the_idle_pages() {
    let heap = HostHeap::new();
    drop(Block::filled(&heap, 14 * MIB));
    assert_eq!(heap.resident_bytes(), 14 * MIB);
    assert!(crate::holds_in_a_fork(|| heap.resident_bytes() <= 2 * MIB));
}

#[test]
fn idle_pages_decay_in_the_background() {
    static QUIET: HostHeap = HostHeap::new();
    drop(Block::filled(&QUIET, 8 * MIB));
    assert_eq!(QUIET.stats().held_bytes, 8 * MIB);
    QUIET.decay_in_background().unwrap();
    let is_empty = || (QUIET.stats().held_bytes == 0).then_some(());
    couloir::internal::wait_until(std::time::Duration::from_secs(120), is_empty).unwrap();
}

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer makes `mlock` do nothing")]
fn a_locked_heap_is_resident_from_the_start_and_an_impossible_one_says_why() {
    let locked = HostHeap::with_memory(HostMemory::new().locked(), Some(MIB));
    locked.start().unwrap();
    assert!(is_resident(Block::new(&locked, MIB / 2).unwrap().1.as_ptr()));
    let nowhere = HostHeap::with_memory(HostMemory::new().on_node(1023), None);
    assert!(nowhere.start().unwrap_err().to_string().contains("NUMA node"));
    assert!(Block::new(&nowhere, 1).is_none());
}

#[test]
fn idle_memory_goes_back_while_only_cached_blocks_are_used() {
    let heap = HostHeap::new();
    let small_call = || drop(black_box(Block::filled(&heap, 64)));
    (0..100_000).for_each(|_| small_call());
    // A peak is kept once it repeats quickly, which on a busy machine can take more than one try.
    let is_kept = (0..50).any(|_| {
        drop(Block::new(&heap, 100 * MIB).unwrap());
        heap.stats().held_bytes > 100 * MIB
    });
    assert!(is_kept);
    // Three times the stated delay, in fewer calls than a busy thread makes between two looks at the clock.
    let has_gone = (0..600).any(|_| {
        small_call();
        std::thread::sleep(std::time::Duration::from_millis(50));
        heap.stats().held_bytes < 8 * MIB
    });
    assert!(has_gone);
}

#[test]
fn slots_keep_their_bytes_through_trims_that_empty_their_neighbours_pages() {
    let (heap, mut rng) = (HostHeap::new(), fastrand::Rng::with_seed(1));
    let bytes = |block: &Block| std::ptr::slice_from_raw_parts_mut(block.1.as_ptr(), block.2.size());
    let mut live = Vec::new();
    for _ in 0..40 {
        for size in [8, 24, 200, 1000, 3000, 5000, 15_000, 16_384] {
            for block in (0..rng.usize(..(MIB / size).min(4000))).map(|_| Block::new(&heap, size).unwrap()) {
                let byte = rng.u8(1..);
                // SAFETY: the block is ours.
                unsafe { &mut *bytes(&block) }.fill(byte);
                live.push((block, byte));
            }
        }
        let share = [2, 20, 500][rng.usize(..3)];
        // SAFETY: as above.
        assert!(live.iter().all(|(block, byte)| unsafe { &*bytes(block) }.iter().all(|found| found == byte)));
        live.retain(|_| rng.usize(..share) == 0);
        heap.trim();
    }
    drop(live);
    heap.trim();
    assert_eq!((heap.stats().held_bytes, heap.live_bytes()), (0, 0));
}
