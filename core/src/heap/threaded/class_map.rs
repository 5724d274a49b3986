//! The kind of a block, from its address alone, for callers that keep no layout.

use core::alloc::Layout;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32};

use super::geometry::Served;
use super::guard::BadFree;
use super::{Class, Kind};
use crate::TableSource;
use crate::heap::classes::LARGEST_SLOT;

/// Slabs are whole granules, and any other block is at least one long, so no two start in the same one.
pub(super) const GRANULE: usize = LARGEST_SLOT;
const ADDRESS_BITS: u32 = if usize::BITS > 32 { 48 } else { 32 };
const LEAF_BITS: u32 = if usize::BITS > 32 { 32 } else { 26 };
const GRANULES: usize = (1 << LEAF_BITS) / GRANULE;
/// The pool's blocks start on, and take, a multiple of this.
const UNIT: usize = 64;
const IS_FREE: u32 = 1 << 31;
/// The longest block that an entry can describe.
pub(super) const LONGEST_LISTED: usize = (IS_FREE as usize >> u8::BITS) * UNIT - UNIT;

/// What lies in each granule. Zeros mean nothing.
struct Leaf {
    /// The class of a slab. A heap with a map has none of the first, whose slots are too short for a mark.
    slabs: [AtomicU8; GRANULES],
    /// For any other block of the pool that starts there: whether it is a large one in a cache, its units, and in the low byte its first.
    blocks: [AtomicU32; GRANULES],
}

/// Entries for each 16 KiB of addresses, in two levels. Leaves are never freed.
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

    /// The class of the slab around `addr`, or else the first or none.
    #[inline(always)]
    pub(super) fn class_at(&self, addr: usize) -> Option<Class> {
        let entry = self.leaf(addr)?.slabs[addr / GRANULE % GRANULES].load(Relaxed);
        // SAFETY: only classes are stored.
        Some(unsafe { Class::from_index(entry.into()).unwrap_unchecked() })
    }

    /// The kind of the slots around `addr`, or of the live block of the pool that starts there.
    #[inline]
    pub fn kind_at(&self, addr: usize) -> Result<Kind, BadFree> {
        if let Some(class) = self.class_at(addr).filter(|class| class.index() > 0) {
            return Ok(Kind(Served::Slot(class)));
        }
        match self.block_entry(addr).map_or(0, |entry| entry.load(Relaxed)) {
            entry if entry == 0 || usize::from(entry as u8) * UNIT != addr % GRANULE => Err(BadFree::NoBlock),
            entry if entry & IS_FREE != 0 => Err(BadFree::Double),
            entry => Ok(Kind::of_len((entry >> u8::BITS) as usize * UNIT)),
        }
    }

    /// Says whether a cache has the large block at `addr`, if that is listed. Spans lie so close that threads would fight over their entries.
    #[inline]
    pub(super) fn set_free(&self, addr: usize, is_free: bool) {
        let change = |entry: u32| if is_free && entry != 0 { entry | IS_FREE } else { entry & !IS_FREE };
        self.block_entry(addr).inspect(|entry| entry.store(change(entry.load(Relaxed)), Relaxed));
    }

    /// Lists a slab of `len` bytes as one of `class`, or as none. It fails only if there is no memory for a leaf, which takes
    /// zeroed memory from `tables`.
    pub(super) fn set_slab(
        &self,
        addr: usize,
        len: usize,
        class: Option<Class>,
        tables: &dyn TableSource,
    ) -> Option<()> {
        // A slab is aligned to its size, so it lies under one leaf.
        let entries = &self.add_leaf(addr, tables)?.slabs[addr / GRANULE % GRANULES..][..len / GRANULE];
        entries.iter().for_each(|entry| entry.store(class.map_or(0, |class| class.index() as u8), Relaxed));
        Some(())
    }

    /// Likewise, a live block of `len` bytes, or none with 0.
    pub(super) fn set_block(&self, addr: usize, len: usize, tables: &dyn TableSource) -> Option<()> {
        let entry = if len == 0 { 0 } else { ((len / UNIT) << u8::BITS | (addr % GRANULE / UNIT)) as u32 };
        let leaf = (len <= LONGEST_LISTED).then(|| self.add_leaf(addr, tables))??;
        leaf.blocks[addr / GRANULE % GRANULES].store(entry, Relaxed);
        Some(())
    }

    #[inline(always)]
    fn leaf(&self, addr: usize) -> Option<&Leaf> {
        // SAFETY: a leaf lasts for ever.
        unsafe { self.0[(addr >> LEAF_BITS) % self.0.len()].load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn block_entry(&self, addr: usize) -> Option<&AtomicU32> {
        Some(&self.leaf(addr)?.blocks[addr / GRANULE % GRANULES])
    }

    fn add_leaf(&self, addr: usize, tables: &dyn TableSource) -> Option<&Leaf> {
        let root = self.0.get(addr >> LEAF_BITS)?;
        if root.load(Acquire).is_null() {
            let leaf = tables.allocate(Layout::new::<Leaf>())?;
            if root.compare_exchange(null_mut(), leaf.as_ptr().cast(), AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                unsafe { tables.deallocate(leaf, Layout::new::<Leaf>()) };
            }
        }
        self.leaf(addr)
    }
}
