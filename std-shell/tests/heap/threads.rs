//! Threads that share a heap, exit, and fork.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;

use couloir::HostHeap;

use crate::{Block, HEAP, MIB, alone, fill, holds_in_a_fork, run_model};

#[test]
fn threads_allocate_while_others_empty_their_caches() {
    let heap = HostHeap::with_limit(64 * MIB);
    thread::scope(|scope| {
        for first_seed in [0, 100, 200, 300] {
            let heap = &heap;
            scope.spawn(move || (first_seed..first_seed + 10).for_each(|seed| run_model(heap, seed, 13)));
        }
    });
    heap.trim();
    assert_eq!(heap.stats().used_bytes, 0);
}

#[test]
fn blocks_freed_by_another_thread_are_used_again() {
    let heap = HostHeap::new();
    let (sender, receiver) = mpsc::sync_channel(16);
    thread::scope(|scope| {
        scope.spawn(|| receiver.into_iter().for_each(drop::<Vec<_>>));
        for _ in 0..2000 {
            sender.send((1..=200).map(|size| Block::new(&heap, size * 5).unwrap()).collect()).unwrap();
        }
        drop(sender);
    });
    assert!(heap.stats().peak_held_bytes <= 16 * MIB, "of 200 MB passed on: {:?}", heap.stats());
}

#[test]
fn a_thread_that_exits_strands_nothing_even_if_its_destructors_allocate() {
    static OWN: HostHeap = HostHeap::new();
    static DESTRUCTORS_RUN: AtomicUsize = AtomicUsize::new(0);

    struct AllocatesWhenDropped(#[allow(dead_code)] Option<Block<'static>>);

    impl Drop for AllocatesWhenDropped {
        fn drop(&mut self) {
            DESTRUCTORS_RUN.fetch_add(usize::from(Block::new(&OWN, 300).is_some()), SeqCst);
        }
    }

    extern "C" fn late_destructor(value: *mut libc::c_void) {
        // SAFETY: the value is the box leaked below.
        drop(unsafe { Box::from_raw(value.cast::<AllocatesWhenDropped>()) });
    }

    thread_local!(static LOCAL: AllocatesWhenDropped = AllocatesWhenDropped(Block::new(&OWN, 40)));
    // Made after the heap's own key, so its destructor runs once the cache has gone.
    let mut key = 0;
    // SAFETY: `key` is valid to write.
    assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(late_destructor)) }, 0);
    let work = move || {
        LOCAL.with(|_| ());
        let late = Box::new(AllocatesWhenDropped(Block::new(&OWN, 50)));
        // SAFETY: the key is live.
        unsafe { libc::pthread_setspecific(key, Box::into_raw(late).cast()) };
        (1..100).map(|size| Block::new(&OWN, size * 100).unwrap()).collect::<Vec<_>>()
    };
    let outlived: Vec<_> = (0..50).map(|_| thread::spawn(work)).collect();
    let outlived: Vec<_> = outlived.into_iter().map(|thread| thread.join().unwrap()).collect();
    thread::spawn(move || drop(outlived)).join().unwrap();
    // The last caches wait for the next threads.
    OWN.trim();
    assert_eq!((OWN.stats().used_bytes, DESTRUCTORS_RUN.load(SeqCst)), (0, 100));
}

#[test]
fn what_an_idle_thread_has_cached_is_not_lost_to_the_others() {
    if !rustix::thread::membarrier_query().contains(rustix::thread::MembarrierQuery::PRIVATE_EXPEDITED) {
        return println!("skipped: this kernel has no membarrier");
    }
    let (heap, steps) = (HostHeap::with_limit(8 * MIB), Barrier::new(2));
    let whole = thread::scope(|scope| {
        scope.spawn(|| {
            let mut blocks = fill(&heap, 64);
            fastrand::Rng::with_seed(1).shuffle(&mut blocks);
            drop(blocks);
            steps.wait();
            steps.wait();
        });
        steps.wait();
        let whole = Block::new(&heap, 8 * MIB);
        steps.wait();
        whole
    });
    assert!(whole.is_some());
}

fn allocate_many_sizes(rng: &mut fastrand::Rng) -> bool {
    let sizes = [rng.usize(1..500), rng.usize(1..500), rng.usize(1..5000), rng.usize(1..200_000)];
    let blocks: Vec<_> =
        sizes.iter().cycle().take(40).map(|&size| black_box(vec![size as u8; size])).collect();
    blocks.iter().all(|block| block.last() == Some(&(block.len() as u8)))
}

#[test]
fn a_thousand_forks_while_other_threads_allocate() {
    static DONE: AtomicBool = AtomicBool::new(false);

    alone(|| {
        let busy = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            while !DONE.load(SeqCst) {
                assert!(allocate_many_sizes(&mut rng));
                match rng.u8(..) {
                    0 => drop(HEAP.trim()),
                    1 => thread::spawn(|| drop(black_box(Box::new(1)))).join().unwrap(),
                    _ => thread::yield_now(),
                }
            }
        };
        let threads = [1, 2].map(|seed| thread::spawn(move || busy(seed)));
        for round in 0..if crate::child::is_emulated() { 16 } else { 1000 } {
            let in_child = || {
                let intact = allocate_many_sizes(&mut fastrand::Rng::with_seed(round));
                if round % 8 == 0 {
                    HEAP.trim();
                }
                intact
            };
            assert!(holds_in_a_fork(in_child), "fork {round}");
        }
        DONE.store(true, SeqCst);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_child_forked_while_the_memory_is_being_mapped_maps_its_own() {
    static STEPS: Barrier = Barrier::new(2);
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: `map` returns a new mapping.
    static OWN: HostHeap = unsafe { HostHeap::over_mapped_by(4 * MIB, map) };

    fn map(len: usize) -> *mut u8 {
        if CALLS.fetch_add(1, SeqCst) == 0 {
            STEPS.wait();
            STEPS.wait();
        }
        crate::map_anonymous(len)
    }

    alone(|| {
        let allocates = || Block::new(&OWN, 8).is_some();
        let users = [(); 2].map(|()| thread::spawn(allocates));
        STEPS.wait();
        let in_child = holds_in_a_fork(allocates);
        STEPS.wait();
        assert!(in_child && users.into_iter().all(|user| user.join().unwrap()));
        assert_eq!(CALLS.load(SeqCst), 1);
    });
}
