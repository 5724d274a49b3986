//! When a class of a heap over lent regions gets a slab, and how large.

use super::self_hosted::SelfHostedPlacer;
use super::table_block::UNIT;
use crate::heap::slab::{self, Slabs};

/// The classes up to 1,024 bytes. Beyond them a record costs less than a slab's rounding and slack.
pub(super) const CLASSES: usize = 44;
pub(super) type Class = crate::heap::classes::Class<CLASSES>;

/// A slab is this fraction of the heap, within these sizes, so that one for each class is a small part of it.
const SLABS_PER_HEAP: u64 = 256;
pub(super) const SMALLEST_SLAB: u64 = 512;
pub(super) const LARGEST_SLAB: u64 = 16 << 10;
/// Nor is it larger than it takes to hold this many slots, or 8 KiB.
const AMPLE_SLOTS: usize = 32;
/// A class gets no slabs that would have fewer slots.
const FEWEST_SLOTS: usize = 6;

/// In a small heap, a class earns slabs with this many slabs' worth of live blocks, or with this many frees.
const EARNING_SLABS: usize = 4;
const EARNING_FREES: u8 = 32;
/// A smaller slab loses over a tenth to its header, slack and records, unless its slots are tiny.
const EFFICIENT_SLAB: usize = 2 << 10;
/// The records that a slab takes: its own, and that of the run that it cuts in two.
const SLAB_RECORD_BYTES: usize = 112;

/// How many slots a slab has. The `check` feature takes two bytes for the mark of each.
pub(super) fn slots(class: Class, slab_size: usize) -> usize {
    let most = slab::capacity(class, slab_size);
    if cfg!(feature = "check") { slab::capacity(class, slab_size.saturating_sub(2 * most)) } else { most }
}

/// The slabs of one class.
pub(super) struct ClassSlabs {
    pub(super) slabs: Slabs,
    pub(super) count: u32,
    /// Live blocks of the class that the placer holds directly, because it had no slab for them.
    pub(super) unslabbed: u32,
    /// How many such blocks have been freed.
    pub(super) turnover: u8,
    /// The size of them all. It follows the heap's size whenever there are none.
    pub(super) slab_size: u16,
    pub(super) largest_batch: u16,
}

impl ClassSlabs {
    pub(super) const EMPTY: Self =
        Self { slabs: Slabs::EMPTY, count: 0, unslabbed: 0, turnover: 0, slab_size: 0, largest_batch: 0 };

    /// The size and the slots of the class's next slab, if it is to have one.
    #[inline]
    pub(super) fn plan(&mut self, class: Class, placer: &SelfHostedPlacer) -> Option<(usize, usize)> {
        if self.count == 0 {
            let share = placer.placer().capacity() / SLABS_PER_HEAP;
            let ample = (class.size() * AMPLE_SLOTS).max(8 << 10) as u64;
            self.slab_size = 1 << share.min(ample).clamp(SMALLEST_SLAB, LARGEST_SLAB).ilog2();
        }
        let size = usize::from(self.slab_size);
        let slots = slots(class, size);
        (slots >= FEWEST_SLOTS && (!placer.prefers_runs() || self.has_earned(class, size, slots, placer)))
            .then_some((size, slots))
    }

    /// A small heap cannot spare a partly filled slab for every class. There a class gets one if its blocks are
    /// many and lose little by it, or if they come and go while the heap has room.
    fn has_earned(&self, class: Class, size: usize, slots: usize, placer: &SelfHostedPlacer) -> bool {
        let many = self.count as usize * slots + self.unslabbed as usize >= EARNING_SLABS * slots;
        let in_runs = slots * class.size().next_multiple_of(UNIT as usize);
        let dense = size + SLAB_RECORD_BYTES <= in_runs + in_runs / 16;
        let quarters = if dense || size >= EFFICIENT_SLAB { 3 } else { 1 };
        let roomy = placer.used() < placer.placer().capacity() / 4 * quarters;
        (many && dense) || (roomy && self.turnover >= EARNING_FREES)
    }
}
