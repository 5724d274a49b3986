//! The sizes of slots, slabs and batches.

use core::alloc::Layout;

use super::Class;
use crate::heap::classes::LARGEST_SLOT;

/// A slab has room for this many slots, less its header, and is no smaller than this if the heap's size allows.
const SLOTS_PER_SLAB: usize = 16;
const USUAL_SLAB: usize = 64 << 10;
/// In a heap of limited size a slab is at most this fraction, so that one for each class is a small part of it.
const SLABS_PER_HEAP: u64 = 256;
/// A batch is at most this many bytes, within these counts.
const BATCH_BYTES: usize = 32 << 10;
pub(super) const BATCH_SLOTS: (usize, usize) = (4, 256);

/// Which sizes come from slabs, and how large those are.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    largest_slot: usize,
}

impl Geometry {
    /// The geometry of a heap that can hold `capacity` bytes.
    #[must_use]
    pub const fn new(capacity: u64) -> Self {
        let share = capacity / SLABS_PER_HEAP / SLOTS_PER_SLAB as u64;
        let largest_slot = if share < LARGEST_SLOT as u64 { 1 << (share | 64).ilog2() } else { LARGEST_SLOT };
        Self { largest_slot }
    }

    /// Whether a block of the layout `old` is a slot that holds `new` too, and would be freed the same way.
    #[inline]
    #[must_use]
    pub fn same_slot(self, old: Layout, new: Layout) -> bool {
        self.class_of(old).is_some_and(|class| Some(class) == self.class_of(new))
    }

    #[inline(always)]
    pub(super) fn class_of(self, layout: Layout) -> Option<Class> {
        // SAFETY: `new` sees to it.
        unsafe { core::hint::assert_unchecked(self.largest_slot <= LARGEST_SLOT) };
        Class::of(layout, self.largest_slot)
    }

    pub(super) fn slab_size(self, class: Class) -> usize {
        (class.size() * SLOTS_PER_SLAB)
            .next_power_of_two()
            .max(USUAL_SLAB)
            .min(self.largest_slot * SLOTS_PER_SLAB)
    }

    pub(super) fn largest_batch(self, class: Class) -> u32 {
        class.slots_in(BATCH_BYTES.min(self.slab_size(class) / 2)).clamp(BATCH_SLOTS.0, BATCH_SLOTS.1) as u32
    }
}
