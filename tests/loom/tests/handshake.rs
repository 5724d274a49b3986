//! The handshake of a thread's cache: the core's own source, compiled over loom's atomics.

#[path = "../../../core/src/heap/threaded/handshake.rs"]
mod handshake;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicUsize};

    /// The OS's barrier acts as a fence on the owner, at whatever point the compiler may not move accesses across.
    pub(crate) fn owner_fence() {
        loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }
}

use handshake::Handshake;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use sync::{AtomicBool, AtomicUsize};

const KEY: usize = 128;

/// The owner puts two slots in its cache while a flusher empties it twice. Loom fails any unordered access.
fn owner_and_flusher(barrier: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let handshake = Handshake { busy: AtomicBool::new(false), key: AtomicUsize::new(KEY) };
        let shared = Arc::new((handshake, UnsafeCell::new(0)));

        let swap = |cache: &UnsafeCell<u32>, change: fn(u32) -> u32| {
            // SAFETY: loom checks that the access is exclusive before it happens.
            cache.with_mut(|slots| unsafe { slots.replace(change(*slots)) })
        };

        let flushed = shared.clone();
        let flusher = loom::thread::spawn(move || {
            let (handshake, cache) = &*flushed;
            let flush = |_| {
                handshake.close();
                barrier();
                let taken = if handshake.owner_is_out() { swap(cache, |_| 0) } else { 0 };
                handshake.open(KEY);
                taken
            };
            (0..2).map(flush).sum::<u32>()
        });
        let (handshake, cache) = &*shared;
        let cached =
            (0..2).filter_map(|_| handshake.pass(KEY, || Some(swap(cache, |slots| slots + 1)))).count();
        assert_eq!(handshake.pass(KEY + 128, || Some(())), None, "another heap's key does not pass");
        let taken = flusher.join().unwrap();
        assert_eq!(taken + swap(cache, |_| 0), cached as u32);
    });
}

#[test]
fn owner_and_flusher_never_meet_in_the_cache_and_lose_no_slot() {
    owner_and_flusher(sync::owner_fence);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_barrier_they_would_meet() {
    owner_and_flusher(|| ());
}
