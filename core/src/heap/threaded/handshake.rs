//! Lets a thread use its own cache with plain loads and stores, and still lets another thread empty it.
//!
//! The owner raises `busy` and then reads `key`. A flusher changes `key` and then reads `busy`. With a fence on
//! each side, at least one sees the other. The owner's fence costs nothing, because the flusher's is a barrier
//! that the OS runs on every thread of the process.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicUsize, owner_fence};

/// No heap has this key.
pub(super) const CLOSED: usize = 1;

pub(super) struct Handshake {
    pub(super) busy: AtomicBool,
    /// Names the heap that the cache belongs to, so that one comparison checks both that and that it is open.
    pub(super) key: AtomicUsize,
}

impl Handshake {
    /// For the owner: runs `work`, unless the cache is closed or has another key.
    #[inline(always)]
    pub(super) fn pass<T>(&self, key: usize, work: impl FnOnce() -> Option<T>) -> Option<T> {
        self.busy.store(true, Relaxed);
        owner_fence();
        let result = if self.key.load(Acquire) == key { work() } else { None };
        self.busy.store(false, Release);
        result
    }

    /// For one flusher at a time, who must then run the barrier.
    pub(super) fn close(&self) {
        self.key.store(CLOSED, Relaxed);
    }

    /// After the barrier: whether the flusher has the cache to itself until it calls `open`.
    pub(super) fn owner_is_out(&self) -> bool {
        !self.busy.load(Acquire)
    }

    pub(super) fn open(&self, key: usize) {
        self.key.store(key, Release);
    }
}
