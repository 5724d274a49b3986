//! Small regions, where blocks share records.

use std::alloc::GlobalAlloc;

use couloir_core::Spin;
use fastrand::Rng;

use crate::actions::{ACTION_BYTES, Model};
use crate::{Blocks, MIB, fill, free_all, heap_of, layout, random_bytes};

#[test]
fn live_bytes_are_exact_after_every_call() {
    for len in [8 << 10, 100 << 10, 16 * MIB] {
        let (heap, mut rng) = (heap_of::<Spin>(len), Rng::with_seed(len as u64));
        let (mut blocks, mut live, mut peak) = (Blocks::new(), 0, 0);
        for _ in 0..5000 {
            let largest = 8 << rng.u32(..10);
            let size = rng.usize(1..largest);
            if blocks.is_empty() || rng.bool() {
                let new = layout(size, 1 << rng.u32(..7));
                blocks.extend(heap.try_allocate(new).map(|block| (block, new)));
            } else if rng.bool() {
                free_all(&heap, vec![blocks.swap_remove(rng.usize(..blocks.len()))]);
            } else {
                let (block, old) = blocks.last_mut().unwrap();
                // SAFETY: the block is live, and whichever is live afterwards is kept.
                if let Some(new) = std::ptr::NonNull::new(unsafe { heap.realloc(block.as_ptr(), *old, size) })
                {
                    // A block that moves is live twice while it is copied.
                    peak = peak.max(live + if new == *block { 0 } else { size });
                    (*block, *old) = (new, layout(size, old.align()));
                }
            }
            live = blocks.iter().map(|(_, layout)| layout.size()).sum();
            peak = peak.max(live);
            let stats = heap.stats();
            assert_eq!((stats.live_bytes, stats.peak_live_bytes), (live, peak));
            assert!(live + stats.table_bytes <= stats.used_bytes);
        }
    }
}

#[test]
fn a_heap_that_is_often_full_agrees_with_the_model() {
    for seed in 0..60 {
        let heap = heap_of::<Spin>(6 << (10 + seed % 6));
        let whole = heap.stats().largest_available;
        Model::run(&heap, &random_bytes(seed, 4000 * ACTION_BYTES), 8 + seed as u8 % 4, |model, _| {
            heap.check().unwrap();
            assert_eq!(heap.stats().live_bytes, model.live);
        });
        assert_eq!(heap.stats().largest_available, whole, "seed {seed}");
    }
}

#[test]
fn blocks_of_a_small_heap_outlive_its_becoming_large() {
    for seed in 0..4 {
        let (heap, mut calls) = (heap_of::<Spin>(64 << 10), 0);
        Model::run(&heap, &random_bytes(seed, 8000 * ACTION_BYTES), 12, |_, _| {
            calls += 1;
            if calls == 60 {
                heap.add_region(Box::leak(Box::new_uninit_slice(8 * MIB))).unwrap();
            }
            heap.check().unwrap();
        });
        let stats = heap.stats();
        assert!(stats.capacity_bytes > 8 * MIB && stats.used_bytes == stats.table_bytes, "{stats:?}");
    }
}

#[test]
#[cfg_attr(feature = "check", ignore = "a checking build gives each block a record")]
fn small_regions_fill_well() {
    let mut rng = Rng::with_seed(3);
    for (kib, largest, percent) in [(16, 300, 74), (48, 600, 88), (128, 200, 85), (512, 3000, 95)] {
        let heap = heap_of::<Spin>(kib << 10);
        fill(&heap, || layout(rng.usize(1..largest), 8));
        assert!(heap.stats().live_bytes * 100 > (kib << 10) * percent, "{:?}", heap.stats());
    }
}

#[test]
#[cfg_attr(feature = "check", ignore = "a checking build gives each block a record")]
fn blocks_freed_while_the_tables_are_full_count_as_free_and_serve_again() {
    for (len, size) in [(16 << 10, 112), (64 << 10, 208), (MIB, 1040)] {
        let heap = heap_of::<Spin>(len);
        let whole = heap.stats().largest_available;
        let blocks = fill(&heap, || layout(size, 8));
        let full = heap.stats();
        let every_other = |first| blocks.iter().copied().skip(first).step_by(2).collect::<Blocks>();
        let freed = every_other(0).len();
        free_all(&heap, every_other(0));
        heap.check().unwrap();
        let half = heap.stats();
        assert_eq!((half.table_bytes, half.free_bytes), (full.table_bytes, full.free_bytes + freed * size));

        let again = fill(&heap, || layout(size, 8));
        assert_eq!(again.len(), freed);
        free_all(&heap, again);
        let aligned = fill(&heap, || layout(40, 64));
        // Splitting a hole that is no gap takes a record, and there may be none.
        assert!(
            aligned.len() >= freed * 3 / 4 && aligned.iter().all(|(block, _)| block.addr().get() % 64 == 0)
        );
        heap.check().unwrap();

        free_all(&heap, every_other(1));
        free_all(&heap, aligned);
        assert_eq!(heap.stats().largest_available, whole);
    }
}
