//! How a call and a destroyer keep out of each other's way. `tests/loom` checks this file.
//!
//! A call stores its handle in a [`Hazard`] and then reads the table's [`Published`] id. A destroyer clears that id
//! and then reads the hazards. With a full fence in between on each side, one of them sees the other.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::AtomicU64;

/// The handle that one call is using, or zero.
pub(super) struct Hazard(pub(super) AtomicU64);

impl Hazard {
    /// If the table holds `id` after this, its object lives until [`Hazard::clear`].
    #[inline(always)]
    pub(super) fn protect(&self, id: u64, fence: impl FnOnce()) {
        self.0.store(id, Release);
        fence();
    }

    #[inline(always)]
    pub(super) fn clear(&self) {
        self.0.store(0, Release);
    }

    #[inline(always)]
    pub(super) fn protects(&self, id: u64) -> bool {
        self.0.load(Acquire) == id
    }
}

/// The handle that a slot of the table holds, or zero.
pub(super) struct Published(pub(super) AtomicU64);

impl Published {
    /// The slot's object must be in place.
    pub(super) fn publish(&self, id: u64) {
        self.0.store(id, Release);
    }

    #[inline(always)]
    pub(super) fn holds(&self, id: u64) -> bool {
        self.0.load(Acquire) == id
    }

    /// Succeeds for only one of the threads that try. That one may drop the object after a fence, once no hazard
    /// protects `id`.
    pub(super) fn withdraw(&self, id: u64) -> bool {
        self.0.compare_exchange(id, 0, AcqRel, Relaxed).is_ok()
    }
}
