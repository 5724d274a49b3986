//! The heap over lent regions.

mod actions;
mod lent;
#[cfg(feature = "check")]
mod misuse;
mod small;

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use allocator_api2::alloc::Allocator;
use couloir_core::{CriticalSection, Heap, Refusal, Spin};
use fastrand::Rng;
use lent::Region;

const MIB: usize = 1 << 20;

fn layout(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

fn heap_of<L: lock_api::RawMutex>(len: usize) -> Heap<L> {
    let heap = Heap::new();
    heap.add_region(Box::leak(Box::new_uninit_slice(len))).unwrap();
    heap
}

type Blocks = Vec<(NonNull<u8>, Layout)>;

fn fill(heap: &Heap<Spin>, mut next: impl FnMut() -> Layout) -> Blocks {
    std::iter::from_fn(|| Some(next()).and_then(|layout| Some((heap.try_allocate(layout).ok()?, layout))))
        .collect()
}

fn free_all(heap: &Heap<Spin>, blocks: Blocks) {
    for (block, layout) in blocks {
        // SAFETY: the tests pass each live block once.
        unsafe { heap.dealloc(block.as_ptr(), layout) };
    }
}

fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn random_actions_agree_with_the_model() {
    (0..300).for_each(|seed| lent::run(&random_bytes(seed, 2000 * actions::ACTION_BYTES)));
}

#[test]
fn tiny_and_misaligned_regions_are_refused_or_used_within_their_bounds() {
    let first_lens = (0..=64).chain((2800..3200).step_by(7));
    for (len, misalignment) in first_lens.flat_map(|len| (0..16).map(move |misalignment| (len, misalignment)))
    {
        let heap = Heap::<Spin>::new();
        let mut regions = [len, 4096, len, 1].map(|len| Region::new(len, misalignment));
        for (index, region) in regions.iter_mut().enumerate() {
            let before = heap.stats().capacity_bytes;
            // SAFETY: the regions outlive the last use.
            let lent = unsafe { region.lend(&heap) };
            assert_eq!(lent.is_ok(), heap.stats().capacity_bytes > before);
            assert!(index != 1 || lent.is_ok(), "4 KiB are enough");
            assert!(index != 3 || lent.is_err(), "one byte is not");
            let blocks = fill(&heap, || layout(16, 1));
            // SAFETY: each block has 16 bytes.
            blocks.iter().for_each(|(block, _)| unsafe { block.write_bytes(0, 16) });
            free_all(&heap, blocks);
            heap.check().unwrap();
        }
    }
}

#[test]
fn a_heap_with_no_memory_returns_null_and_can_be_extended() {
    let heap = Heap::<Spin>::new();
    assert_eq!(heap.try_allocate(layout(1, 1)), Err(Refusal::NoRoom));
    // SAFETY: the size is not zero.
    assert!(unsafe { heap.alloc(layout(4096, 8)) }.is_null());
    for regions in 1..40 {
        heap.add_region(Box::leak(Box::new_uninit_slice(64 << 10))).unwrap();
        assert!(!fill(&heap, || layout(4000, 8)).is_empty(), "region {regions} serves blocks");
    }
    heap.check().unwrap();
}

#[test]
fn overlapping_null_and_wrapping_regions_are_refused() {
    let (heap, mut region) = (Heap::<Spin>::new(), Region::new(8192, 0));
    // SAFETY: the region outlives the heap's use, and refused memory is not touched.
    unsafe {
        region.lend(&heap).unwrap();
        assert!(matches!(region.lend(&heap), Err(Refusal::BadRange(_))));
        assert!(heap.add_raw_region(std::ptr::null_mut(), 8192).is_err());
        assert!(heap.add_raw_region(std::ptr::without_provenance_mut(usize::MAX - 4095), 8192).is_err());
    }
}

#[test]
fn the_whole_range_is_there_again_after_random_sizes_and_alignments() {
    let (heap, mut rng) = (heap_of::<Spin>(32 * MIB), Rng::with_seed(1));
    let whole = heap.stats().largest_available;
    assert!(whole > 32 * MIB - 8192);
    for (size_powers, align_powers) in [(20, 22), (12, 5), (9, 22), (11, 1)] {
        let mut blocks = fill(&heap, || {
            let largest = 2 << rng.u32(..size_powers);
            layout(rng.usize(1..largest), 1 << rng.u32(..align_powers))
        });
        assert!(blocks.iter().all(|(block, layout)| block.addr().get() % layout.align() == 0));
        rng.shuffle(&mut blocks);
        free_all(&heap, blocks);
        let all = heap.try_allocate(layout(whole, 16)).unwrap();
        free_all(&heap, vec![(all, layout(whole, 16))]);
    }
}

#[test]
fn nine_tenths_of_the_region_are_live_at_the_first_failure() {
    let (heap, mut rng) = (heap_of::<Spin>(16 * MIB), Rng::with_seed(2));
    for largest in [512, 1024, 4096, 64 << 10] {
        let blocks = fill(&heap, || layout(rng.usize(1..largest), 8));
        assert!(heap.stats().live_bytes > 16 * MIB / 10 * 9, "below {largest}: {:?}", heap.stats());
        free_all(&heap, blocks);
    }
}

#[test]
fn small_blocks_fit_in_holes_that_are_too_small_for_a_slab() {
    let heap = heap_of::<Spin>(MIB);
    let blocks = fill(&heap, || layout(2048, 8));
    free_all(&heap, blocks.iter().copied().step_by(2).collect());
    let small = fill(&heap, || layout(400, 8));
    assert!(small.len() >= blocks.len() / 2, "each hole serves a block");
    free_all(&heap, small);
    assert_eq!(heap.stats().live_bytes, blocks.len() / 2 * 2048);
}

#[test]
fn huge_sizes_never_overlap_or_wrap() {
    // The heap touches only its tables, so the region costs addresses and no memory.
    let len = usize::try_from(9u64 << 30).unwrap_or(1 << 30);
    let mut region = Vec::<u8>::new();
    if region.try_reserve_exact(len).is_err() {
        return println!("skipped: the system refuses {len} bytes of addresses");
    }
    // SAFETY: the vector outlives the heap's use.
    let heap = unsafe { Heap::<Spin>::with_region(region.as_mut_ptr(), len) };
    let sizes =
        [24, 31, 32].into_iter().flat_map(|power| [-1, 0, 1].map(|off| ((1i64 << power) + off) as u64));
    for size in sizes.filter(|&size| size < len as u64 / 2).map(|size| size as usize) {
        let blocks = [(); 2].map(|()| (heap.try_allocate(layout(size, 8)).unwrap(), layout(size, 8)));
        assert!(blocks[0].0.addr().get().abs_diff(blocks[1].0.addr().get()) >= size);
        free_all(&heap, blocks.into());
    }
    for beyond in [layout(isize::MAX as usize, 1), layout(1, 1 << (usize::BITS - 2))] {
        assert_eq!(heap.try_allocate(beyond), Err(Refusal::NoRoom));
    }
}

#[test]
fn growing_stays_in_place_if_it_can_and_else_keeps_alignment_and_contents() {
    let heap = heap_of::<Spin>(MIB);
    // SAFETY: each call gets the live block with its current layout.
    unsafe {
        let block = heap.alloc(layout(2000, 128));
        block.write_bytes(7, 2000);
        assert_eq!(heap.realloc(block, layout(2000, 128), 5000), block);
        assert_eq!(heap.realloc(block, layout(5000, 128), 2016), block);
        assert_eq!(heap.alloc(layout(2016, 16)), block.add(2016), "the neighbour is taken");
        assert!(heap.realloc(block, layout(2016, 128), 2 * MIB).is_null());
        let moved = heap.realloc(block, layout(2016, 128), 9000);
        assert!(moved != block && moved.addr().is_multiple_of(128));
        assert_eq!(std::slice::from_raw_parts(moved, 2000), [7; 2000]);
    }
}

#[test]
fn a_large_block_shrinks_even_in_a_full_heap() {
    let heap = heap_of::<Spin>(64 << 10);
    let (block, old) = fill(&heap, || layout(2000, 8))[0];
    fill(&heap, || layout(8, 8));
    // SAFETY: the block is live, with these layouts in turn.
    unsafe {
        assert_eq!(heap.realloc(block.as_ptr(), old, 100), block.as_ptr());
        heap.dealloc(block.as_ptr(), layout(100, 8));
    }
    assert!(heap.try_allocate(old).is_ok());
}

#[test]
fn reserved_tables_stay_put() {
    let heap = heap_of::<Spin>(4 * MIB);
    heap.reserve(1000).unwrap();
    let bookkeeping = heap.stats().table_bytes;
    let blocks: Blocks =
        (0..1000).map(|_| (heap.try_allocate(layout(600, 2048)).unwrap(), layout(600, 2048))).collect();
    assert_eq!(heap.stats().table_bytes, bookkeeping);
    free_all(&heap, blocks);
    assert_eq!(heap.stats().table_bytes, bookkeeping);
    assert_eq!(heap.stats().peak_live_bytes, 600_000);
    assert_eq!(heap.reserve(u32::MAX), Err(Refusal::TablesFull));
}

#[test]
fn collections_allocate_through_the_allocator_trait() {
    let heap = heap_of::<CriticalSection>(MIB);
    let mut numbers = allocator_api2::vec::Vec::new_in(&heap);
    numbers.extend(0..10_000u32);
    numbers.truncate(3);
    numbers.shrink_to_fit();
    assert_eq!((&*numbers, heap.stats().live_bytes), (&[0, 1, 2][..], 12));
    assert!(numbers.try_reserve(MIB).is_err());

    let empty = heap.allocate(layout(0, 64)).unwrap();
    // SAFETY: each call gets the live block with its current layout.
    unsafe {
        let grown = heap.grow_zeroed(empty.cast(), layout(0, 64), layout(100, 8)).unwrap();
        let realigned = heap.grow(grown.cast(), layout(100, 8), layout(100, 4096)).unwrap();
        assert!(realigned.addr().get().is_multiple_of(4096) && realigned.as_ref() == [0; 100]);
        heap.shrink(realigned.cast(), layout(100, 4096), layout(0, 1)).unwrap();
    }
    assert_eq!(heap.stats().live_bytes, 12);
}

#[test]
fn threads_share_a_heap() {
    let heap = heap_of::<Spin>(4 * MIB);
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let heap = &heap;
            scope.spawn(move || actions::Model::run(heap, &random_bytes(seed, 50_000), 14, |_, _| ()));
        }
    });
    assert_eq!(heap.stats().live_bytes, 0);
    heap.check().unwrap();
}

#[test]
fn an_interrupt_inside_a_call_is_refused_instead_of_hanging() {
    static HEAP: Heap<Interrupted> = Heap::new();
    static REFUSED: AtomicBool = AtomicBool::new(false);

    /// A lock whose holder is always interrupted by a handler that allocates.
    struct Interrupted(Spin);

    // SAFETY: it forwards to a real lock.
    unsafe impl lock_api::RawMutex for Interrupted {
        #[allow(clippy::declare_interior_mutable_const)]
        const INIT: Self = Self(Spin::INIT);
        type GuardMarker = lock_api::GuardSend;

        fn lock(&self) {
            lock_api::RawMutex::lock(&self.0);
            REFUSED.store(HEAP.try_allocate(layout(8, 8)) == Err(Refusal::Busy), SeqCst);
        }

        fn try_lock(&self) -> bool {
            lock_api::RawMutex::try_lock(&self.0)
        }

        unsafe fn unlock(&self) {
            // SAFETY: the caller holds it.
            unsafe { lock_api::RawMutex::unlock(&self.0) }
        }
    }

    HEAP.add_region(Box::leak(Box::new_uninit_slice(8192))).unwrap();
    assert!(REFUSED.load(SeqCst));
    let block = HEAP.try_allocate(layout(8, 8)).unwrap();
    // SAFETY: just allocated.
    assert_eq!(unsafe { HEAP.try_deallocate(block, layout(8, 8)) }, Ok(()));
}

#[test]
fn collections_of_the_other_versions_of_the_trait_work_too() {
    let heap = heap_of::<CriticalSection>(MIB);
    let hasher = std::hash::RandomState::new();
    let mut squares = hashbrown::HashMap::with_hasher_in(hasher, &heap);
    squares.extend((0..1000_u64).map(|number| (number, number * number)));
    let mut values = allocator_api2_newest::vec::Vec::new_in(&heap);
    values.extend((0..1000).map(|number| squares[&number]));
    assert_eq!(values.iter().sum::<u64>(), 332_833_500);
    assert!(heap.stats().live_bytes >= 24_000 && squares.try_reserve(MIB).is_err());
    drop((squares, values));
    assert_eq!(heap.stats().live_bytes, 0);
}
