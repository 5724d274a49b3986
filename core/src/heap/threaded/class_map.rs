//! The class of a block, from its address alone, for callers that keep no layout.

use core::alloc::Layout;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU8};

use super::{Class, Kind};
use crate::TableSource;
use crate::heap::classes::LARGEST_SLOT;

/// Slabs are whole granules, and any other block is at least one long, so no two start in the same one.
pub(super) const GRANULE: usize = LARGEST_SLOT;
const ADDRESS_BITS: u32 = if usize::BITS > 32 { 48 } else { 32 };
const LEAF_BITS: u32 = if usize::BITS > 32 { 32 } else { 26 };

/// One more than the class of each granule of a slab, and of the first of a span. Anything else has 0.
type Leaf = [AtomicU8; (1 << LEAF_BITS) / GRANULE];

/// A byte for each 16 KiB of addresses, in two levels. Leaves are never freed.
pub struct ClassMap([AtomicPtr<Leaf>; 1 << (ADDRESS_BITS - LEAF_BITS)]);

impl ClassMap {
    /// The key of the caches of the one heap that has a map. A warm path needs no load for it.
    pub const HEAP_KEY: usize = 2;

    /// A map of no blocks, all of whose bytes are zero.
    #[must_use]
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; 1 << (ADDRESS_BITS - LEAF_BITS)])
    }

    /// The kind of the live block at `addr`. An address that is no slot's or span's counts as a large block's.
    #[inline(always)]
    #[must_use]
    pub fn kind_at(&self, addr: usize) -> Kind {
        let entry = self.entry(addr).map(|entry| usize::from(entry.load(Relaxed)));
        Kind(entry.and_then(|entry| Class::from_index(entry.wrapping_sub(1))))
    }

    #[inline(always)]
    fn entry(&self, addr: usize) -> Option<&AtomicU8> {
        // SAFETY: a leaf lasts for ever.
        let leaf = unsafe { self.0[(addr >> LEAF_BITS) % self.0.len()].load(Acquire).as_ref() }?;
        Some(&leaf[addr / GRANULE % leaf.len()])
    }

    /// Says that blocks which start in the `len` bytes at `addr` are of this `kind`. It fails only if there is no memory
    /// for a leaf, which takes zeroed memory from `tables`.
    pub(super) fn set(&self, addr: usize, len: usize, kind: Kind, tables: &dyn TableSource) -> Option<()> {
        // A slab is aligned to its size, so it lies under one leaf.
        let root = self.0.get(addr >> LEAF_BITS)?;
        if kind.0.is_some() && root.load(Acquire).is_null() {
            let leaf = tables.allocate(Layout::new::<Leaf>())?;
            if root.compare_exchange(null_mut(), leaf.as_ptr().cast(), AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                unsafe { tables.deallocate(leaf, Layout::new::<Leaf>()) };
            }
        }
        let value = kind.0.map_or(0, |class| class.index() as u8 + 1);
        (addr..addr + len)
            .step_by(GRANULE)
            .filter_map(|addr| self.entry(addr))
            .for_each(|it| it.store(value, Relaxed));
        Some(())
    }
}
