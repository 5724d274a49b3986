//! Lets a thread use its own cache with plain loads and stores, and still lets another thread empty it.
//!
//! The owner raises `busy` and then reads `key`. A visitor changes `key` and then reads `busy`. With a fence on
//! each side, at least one sees the other. The owner's fence costs nothing, because the visitor's is a barrier
//! that the OS runs on every thread of the process.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicUsize, owner_fence};

/// No heap has this key.
pub(super) const CLOSED: usize = 1;

pub(super) struct Gate {
    pub(super) busy: AtomicBool,
    /// Names the heap that the cache belongs to, so that one comparison checks both that and the gate.
    pub(super) key: AtomicUsize,
}

impl Gate {
    /// For the owner: runs `work`, unless the gate is closed or has another key.
    #[inline(always)]
    pub(super) fn pass<T>(&self, key: usize, work: impl FnOnce() -> Option<T>) -> Option<T> {
        self.busy.store(true, Relaxed);
        owner_fence();
        let result = if self.key.load(Acquire) == key { work() } else { None };
        self.busy.store(false, Release);
        result
    }

    /// For one visitor at a time, who must then run the barrier.
    pub(super) fn close(&self) {
        self.key.store(CLOSED, Relaxed);
    }

    /// After the barrier: whether the visitor has the cache to itself until it opens the gate.
    pub(super) fn is_vacant(&self) -> bool {
        !self.busy.load(Acquire)
    }

    pub(super) fn open(&self, key: usize) {
        self.key.store(key, Release);
    }
}
