//! A stack of free slots for each class, in front of the slabs. A warm call touches only the stack and the slot.

use core::ptr::{NonNull, null_mut};

use super::slab_policy::{CLASSES, Class};
use crate::heap::slab::Chain;

struct Bin {
    slots: Chain,
    /// How many more frees than allocations it takes before the bin must be emptied.
    room: u32,
    /// How many slots a refill asks for. It grows with use, so that a quiet class holds little.
    batch: u32,
}

/// Free slots of each class. A bin holds at most twice its batch, or twice its last refill.
pub(super) struct Cache {
    bins: [Bin; CLASSES],
}

// SAFETY: the cache owns the slots that it links.
unsafe impl Send for Cache {}

impl Cache {
    pub(super) const fn new() -> Self {
        Self { bins: [const { Bin { slots: Chain(null_mut()), room: 0, batch: 0 } }; CLASSES] }
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class) -> Option<NonNull<u8>> {
        let bin = &mut self.bins[class.index()];
        let slot = bin.slots.pop()?;
        bin.room += 1;
        Some(slot)
    }

    /// Keeps a slot, or returns `false` if its bin must be emptied first.
    ///
    /// # Safety
    ///
    /// `slot` must be a slot of `class` that the caller owns, and gives up if it is kept.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, class: Class, slot: NonNull<u8>) -> bool {
        let bin = &mut self.bins[class.index()];
        if bin.room == 0 {
            return false;
        }
        // SAFETY: the caller's promise.
        unsafe { bin.slots.push(slot) };
        bin.room -= 1;
        true
    }

    /// Notes a miss or an overflow: doubles the batch, up to `most`, and returns it.
    #[inline]
    pub(super) fn widen(&mut self, class: Class, most: u32) -> u32 {
        let bin = &mut self.bins[class.index()];
        bin.batch = (bin.batch * 2).max(2).min(most);
        bin.batch
    }

    /// Puts `count` slots in an empty bin.
    #[inline]
    pub(super) fn fill(&mut self, class: Class, slots: Chain, count: u32) {
        let bin = &mut self.bins[class.index()];
        (bin.slots, bin.room) = (slots, bin.batch.max(count));
    }

    /// Takes all the slots of a bin.
    #[inline]
    pub(super) fn empty(&mut self, class: Class) -> Chain {
        let bin = &mut self.bins[class.index()];
        bin.room = 2 * bin.batch.max(1);
        core::mem::replace(&mut bin.slots, Chain(null_mut()))
    }
}
