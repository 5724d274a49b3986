//! A placer whose tables are one of its own blocks.
//!
//! The placer cannot be asked for memory while it is growing a table. So its tables never grow: when they run
//! low, a larger placer is built in a hole, the blocks are replayed into it, and the old tables become a hole.
//! Blocks are known by address alone, so nothing outside notices. The same step shrinks the tables again.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::large_cache::LargeCache;
use crate::placement::Space;
use crate::table::Id;
use crate::{Corruption, ExtentKind, Placer, Range, Refusal, TableSource};

/// Blocks start on, and take, multiples of this.
const UNIT: u64 = 16;
/// The tables grow when fewer records than this are spare, which is while the next call can still be served.
const LOW_RECORDS: u32 = 4;

/// The header of the block that holds the tables. It hands out the rest of that block.
struct TableBump {
    /// Atomic only to be `Sync`: the one placer that uses it needs `&mut` to do so.
    next: AtomicUsize,
    end: usize,
}

// SAFETY: only its own placer reaches it, one call at a time, and no byte is handed out twice.
unsafe impl TableSource for TableBump {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        let start = self.next.load(Relaxed).checked_next_multiple_of(layout.align())?;
        self.next.store(start.checked_add(layout.size()).filter(|&end| end <= self.end)?, Relaxed);
        pointer(start as u64)
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
}

#[inline(always)]
fn pointer(addr: u64) -> Option<NonNull<u8>> {
    NonNull::new(ptr::with_exposed_provenance_mut(addr as usize))
}

#[inline(always)]
fn address(block: NonNull<u8>) -> u64 {
    block.addr().get() as u64
}

/// The blocks and holes of a heap's regions.
pub(super) struct SelfHostedPlacer {
    /// Never dropped: that would free nothing, and the regions may be gone by then.
    placer: ManuallyDrop<Placer>,
    cache: LargeCache,
    /// The block that holds the tables.
    tables: Range,
    /// Where the tables lie when the heap has no other block.
    first_tables: Range,
    regions: u32,
    /// The tables never shrink below this many records.
    floor: u32,
}

impl SelfHostedPlacer {
    /// # Safety
    ///
    /// `region` must be exposed memory that is the placer's alone for as long as the placer is used.
    pub(super) unsafe fn new(region: Range) -> Result<Self, Refusal> {
        let floor = (region.len / 256).clamp(16, 128) as u32;
        let len = table_block_len(floor, 1);
        let usable =
            whole_units(region).filter(|usable| usable.len > len).ok_or(Refusal::BadRange(region))?;
        let tables = Range::new(usable.addr, len);
        // SAFETY: `tables` lies in the region.
        let mut placer = unsafe { placer_in(tables, floor) }?;
        placer.add_range(usable)?;
        let _ = placer.allocate_addressed(len, 1)?;
        Ok(Self { placer, cache: LargeCache::EMPTY, tables, first_tables: tables, regions: 1, floor })
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), unless it overlaps an earlier region, which is refused.
    pub(super) unsafe fn add_region(&mut self, region: Range) -> Result<(), Refusal> {
        let usable = whole_units(region).ok_or(Refusal::BadRange(region))?;
        match self.placer.add_range(usable) {
            // Overlap is found before the tables are asked for room.
            Err(Refusal::TablesFull) => self.move_tables(self.records() + LOW_RECORDS, Some(usable)),
            added => added,
        }?;
        self.regions += 1;
        self.top_up();
        Ok(())
    }

    /// A cached block that suits `layout`.
    #[inline(always)]
    pub(super) fn reuse(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        if layout.align() as u64 > UNIT {
            return None;
        }
        pointer(self.cache.take(&self.placer, layout.size() as u64)?)
    }

    /// Frees a block, or caches it.
    #[inline(always)]
    pub(super) fn cache_or_free(&mut self, block: NonNull<u8>) {
        if let Some(id) = self.placer.space.indexed(address(block)) {
            self.cache.keep_or_free(&mut self.placer, id);
        }
    }

    /// Frees the cached blocks.
    pub(super) fn flush_cache(&mut self) {
        self.cache.flush(&mut self.placer);
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let addr = match self.placer.allocate_addressed(size as u64, align as u64) {
            Ok(block) => block.addr(),
            Err(Refusal::TablesFull) => self.allocate_without_records(size as u64, align as u64)?,
            Err(_) => return None,
        };
        self.top_up();
        pointer(addr)
    }

    /// Frees a block, and returns whether one started there.
    #[inline(always)]
    pub(super) fn free(&mut self, block: NonNull<u8>) -> bool {
        self.placer.space.index_remove(address(block)).map(|id| self.placer.free_node(id)).is_some()
    }

    pub(super) fn holds(&self, block: NonNull<u8>) -> bool {
        self.placer.block_at(address(block)).is_some()
    }

    /// Makes a block hold `size` bytes where it is, if it can.
    #[inline]
    pub(super) fn resize(&mut self, block: NonNull<u8>, size: usize) -> bool {
        let Some(block) = self.placer.block_at(address(block)) else { return false };
        self.cache.free_neighbours(&mut self.placer, block.node, size as u64);
        let resized = match self.placer.resize(block, size as u64) {
            // With no record for the tail, a shrinking block keeps it.
            Err(Refusal::TablesFull) => self.placer.size_of(block).is_ok_and(|len| len >= size as u64),
            result => result.is_ok(),
        };
        self.top_up();
        resized
    }

    /// Keeps records for `blocks` blocks from now on.
    pub(super) fn reserve(&mut self, blocks: u32) -> Result<(), Refusal> {
        let records = blocks.saturating_add(self.regions + 1).saturating_mul(2).saturating_add(LOW_RECORDS);
        if records > self.records() {
            self.move_tables(records, None)?;
            self.first_tables = self.tables;
        }
        self.floor = self.floor.max(records);
        Ok(())
    }

    /// Whether the tables are the only block.
    pub(super) fn is_empty(&self) -> bool {
        self.placer.used() == self.tables.len
    }

    /// Gives back most of the tables if three quarters of them are spare. Empty regions return to how they began.
    pub(super) fn shrink(&mut self) {
        let records = self.records();
        let wanted = self.floor.max(2 * (records - self.placer.space.spare_records()) + LOW_RECORDS);
        let displaced = self.is_empty() && self.tables != self.first_tables;
        if (displaced || wanted <= records / 2) && self.move_tables(wanted, None).is_ok() {
            // The old tables may have been in the way of a lower place.
            if self.lowest_hole(self.tables.len).is_some_and(|addr| addr < self.tables.addr) {
                let _ = self.move_tables(wanted, None);
            }
            if displaced {
                self.first_tables = self.tables;
            }
        }
    }

    pub(super) fn placer(&self) -> &Placer {
        &self.placer
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.tables.len
    }

    pub(super) fn check(&self) -> Result<(), Corruption> {
        self.placer.check()?;
        let tables = self.placer.block_at(self.tables.addr).and_then(|block| self.placer.size_of(block).ok());
        crate::error::require(tables == Some(self.tables.len), "the tables lie in a block of their own")
    }

    #[inline(always)]
    fn top_up(&mut self) {
        if self.placer.space.spare_records() < LOW_RECORDS {
            self.grow();
        }
    }

    /// Doubles the tables, or aims at what a full heap of today's blocks would need if that is less: a last step
    /// taken when the heap is nearly full would find no hole.
    #[cold]
    fn grow(&mut self) {
        let records = self.records();
        let sixteenths = self.placer.capacity() / (self.placer.used() / 20).max(1);
        let aim = u64::from(records) * sixteenths.min(32) / 16;
        for wanted in [aim as u32, records + records / 16] {
            if self.move_tables(wanted.max(records + LOW_RECORDS), None).is_ok() {
                return;
            }
        }
    }

    /// The tables are full. A hole may have opened for larger ones; if not, a whole hole needs no new record.
    #[cold]
    fn allocate_without_records(&mut self, size: u64, align: u64) -> Option<u64> {
        self.grow();
        let block = self.placer.allocate_addressed(size, align).ok().or_else(|| {
            let len = self.placer.space.len_for(size, 0).ok().filter(|_| align <= UNIT)?;
            let whole = self.placer.space.nodes[self.placer.find(len, len, 1)?].len;
            self.placer.allocate_addressed(whole, 1).ok()
        });
        block.map(|block| block.addr())
    }

    /// How many blocks, holes and regions the tables can hold.
    fn records(&self) -> u32 {
        self.placer.space.nodes.len().saturating_sub(1) as u32
    }

    fn holes(&self) -> impl Iterator<Item = Range> {
        self.placer.walk().filter(|extent| extent.kind == ExtentKind::Free).map(|extent| extent.range)
    }

    fn lowest_hole(&self, len: u64) -> Option<u64> {
        self.holes().find(|hole| hole.len >= len).map(|hole| hole.addr)
    }

    /// Moves to tables of `records` records, adding the region `extra`. It takes O(n), or O(1) to find that there
    /// is no room, and changes nothing if it fails.
    #[cold]
    fn move_tables(&mut self, records: u32, extra: Option<Range>) -> Result<(), Refusal> {
        let len = table_block_len(records, self.regions + u32::from(extra.is_some()));
        // The cache links records, whose numbers are about to change.
        self.flush_cache();
        let in_hole = (self.placer.largest_available() >= len).then(|| self.lowest_hole(len)).flatten();
        let in_extra = extra.filter(|extra| extra.len >= len).map(|extra| extra.addr);
        let tables = Range::new(in_hole.or(in_extra).ok_or(Refusal::TablesFull)?, len);
        // SAFETY: `tables` is free memory of our regions, and becomes a block below.
        let mut placer = unsafe { placer_in(tables, records) }?;

        // With holes taken too, the new placer has one hole at a time, so each block lands at its old address.
        let extra_steps = extra.into_iter().flat_map(|range| [(true, range), (false, range)]);
        let steps = self.placer.walk().map(|extent| (extent.kind == ExtentKind::Region, extent.range));
        for (opens_region, range) in steps.chain(extra_steps) {
            if opens_region {
                placer.add_range(range)?;
                continue;
            }
            let front = if range.addr == tables.addr { len } else { 0 };
            for part in [front, range.len - front].into_iter().filter(|&part| part > 0) {
                let _ = placer.allocate_addressed(part, 1)?;
            }
        }
        for hole in self.holes().chain(extra).chain([self.tables]) {
            let start = if hole.addr == tables.addr { tables.end() } else { hole.addr };
            if start < hole.end() {
                placer.space.index_remove(start).into_iter().for_each(|id| placer.free_node(id));
            }
        }
        (self.placer, self.tables) = (placer, tables);
        Ok(())
    }
}

/// The part of a region that can be used. Neither it nor the address after it is zero.
fn whole_units(region: Range) -> Option<Range> {
    let last =
        region.addr.checked_add(region.len.checked_sub(1)?).filter(|&last| last <= usize::MAX as u64)?;
    Range::between(region.addr.max(1), last.min(usize::MAX as u64 - 1) + 1).shrink_to(UNIT)
}

fn table_block_len(records: u32, regions: u32) -> u64 {
    (size_of::<TableBump>() as u64 + Space::<Id>::table_bytes_for(records, regions)).next_multiple_of(UNIT)
}

/// An empty placer with its tables in `tables`.
///
/// # Safety
///
/// `tables` must be exposed memory of [`table_block_len`] bytes that nothing else touches while the placer is used.
unsafe fn placer_in(tables: Range, records: u32) -> Result<ManuallyDrop<Placer>, Refusal> {
    let bump = pointer(tables.addr).ok_or(Refusal::BadRange(tables))?.cast::<TableBump>();
    let next = AtomicUsize::new(tables.addr as usize + size_of::<TableBump>());
    // SAFETY: `tables` starts on a unit, and outlives every use of the placer, which alone holds the reference.
    let bump = unsafe {
        bump.write(TableBump { next, end: tables.end() as usize });
        bump.as_ref()
    };
    let mut placer = ManuallyDrop::new(Placer::new(UNIT, bump));
    placer.reserve_records(records)?;
    Ok(placer)
}
