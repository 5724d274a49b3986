//! Telling a bad free of a slot, in a few instructions, where callers keep no layout.

use core::ptr::NonNull;

/// What is wrong with a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadFree {
    /// The block is free already.
    Double,
    /// No block of the heap starts there, or none does any more.
    NoBlock,
}

/// Tests whether an address in a slab is the start of a slot: whether its distance from the slab's end is a multiple of the
/// slot's size. Multiplying by the rounded-up inverse of the size leaves a small number only then.
#[derive(Clone, Copy)]
pub(super) struct SlotStarts {
    /// The bits above the slab.
    pub(super) mask: u32,
    pub(super) negated_inverse: u32,
}

impl SlotStarts {
    /// The test holds for slabs up to this size, whose slots have up to 16 KiB.
    const LARGEST_SLAB: u32 = 256 << 10;

    pub(super) const NONE: Self = Self { mask: u32::MAX, negated_inverse: 1 };

    pub(super) fn new(slot: usize, slab: usize) -> Self {
        debug_assert!(slab <= Self::LARGEST_SLAB as usize);
        Self {
            mask: !(slab as u32 - 1),
            negated_inverse: ((1_u64 << 32).div_ceil(slot as u64) as u32).wrapping_neg(),
        }
    }

    #[inline(always)]
    pub(super) fn includes(self, addr: usize) -> bool {
        (addr as u32 | self.mask).wrapping_mul(self.negated_inverse) < Self::LARGEST_SLAB
    }
}

/// A free slot, or a span in a cache, has this in its second word, mixed with its address so that a copy of it means nothing elsewhere.
#[derive(Clone, Copy)]
pub(super) struct FreeMark(pub(super) usize);

#[allow(clippy::missing_safety_doc, reason = "`slot` must have two words, and be the caller's to write to")]
impl FreeMark {
    /// With its top bit set, the mark is no pointer and no small number.
    pub(super) fn new(seed: usize) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15_u64 as usize) | 1 << (usize::BITS - 1))
    }

    /// A span may come to start where a slot of a slab that has gone left its mark, so spans have another. It comes off as they
    /// leave their cache.
    #[inline(always)]
    pub(super) fn of_spans(self) -> Self {
        Self(self.0 ^ 1)
    }

    #[inline(always)]
    pub(super) unsafe fn is_on(self, slot: NonNull<u8>) -> bool {
        // SAFETY: the caller's promise. The word was written when the slot was allocated.
        unsafe { slot.cast::<usize>().add(1).read() == self.0 ^ slot.addr().get() }
    }

    #[inline(always)]
    pub(super) unsafe fn put_on(self, slot: NonNull<u8>) {
        // SAFETY: the caller's promise.
        unsafe { slot.cast::<usize>().add(1).write(self.0 ^ slot.addr().get()) }
    }

    #[inline(always)]
    pub(super) unsafe fn take_off(slot: NonNull<u8>) {
        // SAFETY: the caller's promise.
        unsafe { slot.cast::<usize>().add(1).write(0) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Class, Geometry};
    use super::*;

    #[test]
    fn exactly_the_starts_of_slots_pass() {
        let geometry = Geometry::new(u64::MAX);
        for class in Class::all().filter(|&class| geometry.is_slot(class)) {
            let (slab, base) = (geometry.slab_size(class), 0x7654_0000);
            let starts = SlotStarts::new(class.size(), slab);
            for offset in 0..slab {
                assert_eq!(
                    starts.includes(base + offset),
                    (slab - offset) % class.size() == 0,
                    "{class:?} at {offset}"
                );
            }
        }
    }
}
