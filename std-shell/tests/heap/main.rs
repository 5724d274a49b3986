//! `HostHeap`. This whole binary runs on it, the test harness included.

#[path = "../../../core/tests/heap/actions.rs"]
mod actions;
#[cfg(feature = "check")]
mod checked;
#[path = "../../../tests/support/child.rs"]
mod child;
mod limits;
mod memory;
mod plugin;
#[path = "../../../tests/support/residence.rs"]
mod residence;
mod threads;

use std::alloc::{GlobalAlloc, Layout};

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use child::alone;
use couloir::HostHeap;

#[global_allocator]
static HEAP: HostHeap = HostHeap::new();

const MIB: usize = 1 << 20;

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

/// Whether `check` passes in a forked child. An alarm ends a child that hangs.
fn holds_in_a_fork(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child only runs the check, and exits.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(!check()));
        }
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

/// A block of a heap other than the global one.
struct Block<'a>(&'a HostHeap, NonNull<u8>, Layout);

// SAFETY: any thread may free a block.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    fn new(heap: &'a HostHeap, size: usize) -> Option<Self> {
        // SAFETY: the tests ask for no empty block.
        NonNull::new(unsafe { heap.alloc(layout(size)) }).map(|start| Self(heap, start, layout(size)))
    }

    fn filled(heap: &'a HostHeap, size: usize) -> Self {
        // SAFETY: the block is ours, and that long.
        Self::new(heap, size).inspect(|block| unsafe { block.1.write_bytes(7, size) }).unwrap()
    }

    fn is_filled(&self) -> bool {
        // SAFETY: as above, and it has been written.
        unsafe { std::slice::from_raw_parts(self.1.as_ptr(), self.2.size()) }.iter().all(|&byte| byte == 7)
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        // SAFETY: it is live until now.
        unsafe { self.0.dealloc(self.1.as_ptr(), self.2) }
    }
}

fn fill(heap: &HostHeap, size: usize) -> Vec<Block<'_>> {
    std::iter::from_fn(|| Block::new(heap, size)).collect()
}

fn run_model(heap: &HostHeap, seed: u64, largest_power: u8) {
    let mut bytes = vec![0; 2000 * actions::ACTION_BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    actions::Model::run(heap, &bytes, largest_power, |model, number| {
        assert!(heap.stats().used_bytes >= model.live);
        if number % 8 == 0 {
            heap.trim();
        }
    });
}

fn map_anonymous(len: usize) -> *mut u8 {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    // SAFETY: a new mapping disturbs nothing.
    let mapped = unsafe {
        mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
    };
    mapped.unwrap_or(std::ptr::null_mut()).cast()
}

#[test]
fn random_actions_agree_with_the_model() {
    for (seed, (limit, largest_power)) in
        (0..).zip([(MIB, 16), (8 * MIB, 22), (24 * MIB, 23), (1024 * MIB, 18)])
    {
        let heap = HostHeap::with_limit(limit);
        run_model(&heap, seed, largest_power);
        heap.trim();
        let stats = heap.stats();
        assert!(
            stats.used_bytes == 0 && stats.held_bytes == 0 && stats.peak_held_bytes <= limit,
            "{stats:?}"
        );
    }
}

#[test]
fn it_works_before_main() {
    static SUM: AtomicUsize = AtomicUsize::new(0);

    #[used]
    #[unsafe(link_section = ".init_array")]
    static CONSTRUCTOR: extern "C" fn() = {
        extern "C" fn construct() {
            SUM.store(std::hint::black_box(vec![vec![1; 1000]; 100]).concat().iter().sum(), SeqCst);
        }
        construct
    };

    assert_eq!(SUM.load(SeqCst), 100_000);
}

#[test]
fn a_limit_holds_and_its_memory_serves_any_size_in_turn() {
    for limit in [MIB, 32 * MIB] {
        let heap = HostHeap::with_limit(limit);
        for size in [48, 640, 5000, 40_000, limit / 4, limit, 48] {
            let live = fill(&heap, size).len() * size;
            assert!(live > limit / 4 * 3 && live <= limit, "{live} of {limit} bytes in blocks of {size}");
        }
        assert!(heap.stats().peak_held_bytes <= limit);
    }
    assert!(Block::new(&HostHeap::with_limit(0), 1).is_none());
}

#[test]
fn impossible_requests_return_null() {
    for size in [isize::MAX as usize - 7, usize::MAX >> 17] {
        assert!(usize::BITS < 64 || Block::new(&HEAP, size).is_none());
    }
    assert!(Vec::<u8>::with_capacity(100).try_reserve(isize::MAX as usize - 100).is_err());
}

#[test]
fn a_shared_mapping_serves_only_one_side_of_a_fork() {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let (len, access) = (16 * MIB, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping disturbs nothing, and is the heap's alone.
    let heap = unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::SHARED).unwrap();
        HostHeap::over(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), len))
    };
    let kept = Block::filled(&heap, 100);
    drop(Block::filled(&heap, 100));
    assert!(holds_in_a_fork(|| {
        // SAFETY: the child exits without using the block.
        unsafe { heap.dealloc(kept.1.as_ptr(), kept.2) };
        [100, MIB].iter().all(|&size| Block::new(&heap, size).is_none())
    }));
    // SAFETY: the block is live, and that long.
    assert_eq!(unsafe { kept.1.cast::<[u8; 100]>().read() }, [7; 100]);
    assert!(Block::new(&heap, MIB).is_some());
}

#[test]
fn a_heap_over_a_mapping_stays_inside_it_and_lets_go_when_dropped() {
    let mapping = NonNull::slice_from_raw_parts(NonNull::new(map_anonymous(16 * MIB)).unwrap(), 16 * MIB);
    // SAFETY: the mapping is the heap's alone until that is dropped.
    let heap = std::sync::Arc::new(unsafe { HostHeap::over(mapping) });
    run_model(&heap, 1, 22);
    for size in [100, 3000, MIB] {
        let blocks = fill(&heap, size);
        let offsets = blocks.iter().map(|block| block.1.addr().get().wrapping_sub(mapping.addr().get()));
        assert!(offsets.max().unwrap() <= 16 * MIB - size && blocks.len() * size > 13 * MIB);
    }

    // This thread still has slots cached when the mapping goes, and must not touch them as it exits.
    let (steps, user) = (std::sync::Barrier::new(2), heap.clone());
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            drop(Block::new(&user, 100).unwrap());
            drop(user);
            steps.wait();
            steps.wait();
        });
        steps.wait();
        drop(heap);
        // SAFETY: the heap is gone.
        unsafe { rustix::mm::munmap(mapping.as_ptr().cast(), mapping.len()) }.unwrap();
        steps.wait();
        thread.join().unwrap();
    });
}

#[test]
fn a_mapping_can_be_made_on_first_use() {
    // SAFETY: each function returns a new mapping, or null.
    let (mapped, failed) = unsafe {
        (
            HostHeap::over_mapped_by(MIB, map_anonymous),
            HostHeap::over_mapped_by(MIB, |_| std::ptr::null_mut()),
        )
    };
    assert_eq!((fill(&mapped, MIB / 4).len(), fill(&failed, 8).len()), (4, 0));
}

#[test]
fn collections_of_the_other_versions_of_the_trait_work_too() {
    let heap = HostHeap::with_limit(4 * MIB);
    let hasher = std::hash::RandomState::new();
    let mut squares = hashbrown::HashMap::with_hasher_in(hasher, &heap);
    squares.extend((0..1000_u64).map(|number| (number, number * number)));
    let mut values = allocator_api2_newest::vec::Vec::new_in(&heap);
    values.extend((0..1000).map(|number| squares[&number]));
    assert_eq!(values.iter().sum::<u64>(), 332_833_500);
    assert!(heap.live_bytes() >= 24_000 && squares.try_reserve(MIB).is_err());
    drop((squares, values));
    assert_eq!(heap.live_bytes(), 0);
}

#[test]
fn collections_use_several_heaps_at_once() {
    let heaps = [HostHeap::new(), HostHeap::with_limit(4 * MIB)];
    let boxes: Vec<_> = (0..10_000).map(|n| allocator_api2::boxed::Box::new_in(n, &heaps[n % 2])).collect();
    assert!(boxes.iter().map(|boxed| **boxed).eq(0..10_000));
    assert!(heaps.iter().all(|heap| heap.stats().used_bytes >= 5000 * size_of::<usize>()));
}
