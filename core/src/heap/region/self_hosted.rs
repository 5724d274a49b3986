//! A placer whose tables are one of its own blocks.
//!
//! The placer cannot be asked for memory while it is growing a table. So its tables never grow: when they run
//! low, a larger placer is built in a hole, the blocks are replayed into it, and the old tables become a hole.
//! Blocks are known by address alone, so nothing outside notices. The same step shrinks the tables again.
//!
//! A small heap first joins its blocks into [runs](super::runs), and grows its tables only for the holes between them.
//!
//! A record takes 44 bytes, or 56 with the tree that finds a block's run. A block or run needs one, the hole beside it
//! another, and a table that has just doubled is half empty: hence the 176 and 224 bytes a block in docs/heap.md.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::large_cache::LargeCache;
use super::runs::{self, RUN, Runs};
use super::table_block::{UNIT, holes, placer_in, pointer, replay, table_block_len};
use crate::table::{Id, NIL};
use crate::{Block, Corruption, Placer, Range, Refusal};

/// The tables grow when fewer records than this are spare, which is while the next call can still be served.
const LOW_RECORDS: u32 = 4;
/// A heap below this size gives up speed for room.
const LARGE_HEAP: u64 = 8 << 20;
/// Its blocks are joined into runs once it has a record for this many bytes, so that the tables stay near 1.4% of it.
const BYTES_PER_RECORD: u64 = 4096;
/// The `check` feature keeps each block's layout in its record, so no block shares one or is cached.
const CHECKING: bool = cfg!(feature = "check");

/// Set in the data of a slab's record. Lower values are the large cache's links, and higher ones mark runs.
pub(super) const SLAB: u32 = RUN >> 1;

/// What memory is placed for.
#[derive(Clone, Copy)]
pub(super) enum Use {
    Block,
    Slab,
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
    /// The tables were sized by a count of slabs, which small blocks in runs could exceed.
    reserved: bool,
    /// Blocks placed since the last pass that joined runs. They pay for the next.
    unjoined: u32,
    /// Whether a run may hold several blocks.
    joined: bool,
    /// The bytes in the gaps of runs, which are free though the placer counts them as used.
    gap_bytes: u64,
    /// The run whose gap served last.
    last_run: Id,
}

impl SelfHostedPlacer {
    /// # Safety
    ///
    /// `region` must be exposed memory that is the placer's alone for as long as the placer is used.
    pub(super) unsafe fn new(region: Range) -> Result<Self, Refusal> {
        // The table starts with a record for each 4 KiB of the first region, within these bounds.
        let floor = (region.len / BYTES_PER_RECORD).clamp(16, 128) as u32;
        let usable = whole_units(region).ok_or(Refusal::BadRange(region))?;
        let len = table_block_len(floor, 1, joins_at(floor, usable.len));
        if usable.len <= len {
            return Err(Refusal::BadRange(region));
        }
        let tables = Range::new(usable.addr, len);
        // SAFETY: `tables` lies in the region.
        let mut placer = unsafe { placer_in(tables, floor) }?;
        placer.add_range(usable)?;
        let id = placer.allocate_addressed(len, 1)?.node;
        placer.space.nodes[id].data = 0;
        Ok(Self {
            placer,
            cache: LargeCache::EMPTY,
            tables,
            first_tables: tables,
            regions: 1,
            floor,
            reserved: false,
            unjoined: 0,
            joined: false,
            gap_bytes: 0,
            last_run: NIL,
        })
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

    /// Frees the cached blocks.
    pub(super) fn flush_cache(&mut self) {
        self.cache.flush(&mut self.placer);
    }

    /// Places a block or a slab.
    #[inline(always)]
    pub(super) fn allocate(&mut self, size: usize, align: usize, purpose: Use) -> Option<NonNull<u8>> {
        let block = match self.placer.allocate_addressed(size as u64, align as u64) {
            Ok(block) => block,
            Err(Refusal::TablesFull) => self.allocate_without_records(size as u64, align as u64)?,
            Err(_) => return None,
        };
        self.label(block.node, size, purpose);
        self.unjoined = self.unjoined.wrapping_add(1);
        if self.placer.space.spare_records() < LOW_RECORDS {
            self.find_records_after(block.addr());
        }
        pointer(block.addr())
    }

    /// Like [`allocate`](Self::allocate), with all that takes O(n) to make room.
    #[cold]
    pub(super) fn allocate_at_any_cost(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        if self.joined && self.unjoined > 0 {
            self.join_all();
        }
        self.open_gaps();
        self.shrink();
        self.allocate(size, align, Use::Block).or_else(|| self.allocate_in_gap(size, align))
    }

    /// Places a block in a gap, which needs no record.
    pub(super) fn allocate_in_gap(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let (len, first) =
            (Some(rounded(size)).filter(|len| (1..=self.gap_bytes).contains(len))?, self.last_run);
        let (run, addr) = self.runs().allocate_in_gap(first, len, align as u64)?;
        self.last_run = run;
        self.gap_bytes -= len;
        pointer(addr)
    }

    /// Whether a slab of `size` bytes starts at `base`.
    #[inline]
    pub(super) fn is_slab(&self, base: usize, size: usize) -> bool {
        let node = self.placer.space.indexed(base as u64).map(|id| &self.placer.space.nodes[id]);
        node.is_some_and(|node| node.data & (RUN | SLAB) == SLAB && node.len == size as u64)
    }

    /// Frees a block, or caches it.
    ///
    /// # Safety
    ///
    /// The block must be live, from this placer, and have this size.
    #[inline(always)]
    pub(super) unsafe fn free(&mut self, block: NonNull<u8>, size: usize) {
        if CHECKING {
            self.release(block);
        } else if self.joined || !self.is_large() {
            // SAFETY: the caller's promise.
            unsafe { self.free_in_small_heap(block, size) };
        } else if let Some(id) = self.placer.space.indexed(address(block)) {
            self.cache.keep_or_free(&mut self.placer, id);
        }
    }

    /// Frees a block that has a record of its own.
    pub(super) fn release(&mut self, block: NonNull<u8>) {
        if let Some(id) = self.placer.space.index_remove(address(block)) {
            self.placer.free_node(id);
        }
    }

    /// Makes a block of `old` bytes hold `size` where it is, if it can.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[inline]
    pub(super) unsafe fn resize(&mut self, block: NonNull<u8>, old: usize, size: usize) -> bool {
        let Some(id) = self.record_of(block) else { return false };
        if self.shares_record(id, old) {
            // SAFETY: the caller's promise.
            return unsafe { self.resize_in_run(id, address(block), rounded(old), rounded(size)) };
        }
        let resized = self.resize_record(id, size as u64);
        if resized {
            self.label(id, size, Use::Block);
        }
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
        (self.floor, self.reserved) = (self.floor.max(records), true);
        Ok(())
    }

    /// Whether small blocks are better off in runs than in slabs that they may never fill.
    pub(super) fn prefers_runs(&self) -> bool {
        !CHECKING && !self.is_large() && !self.reserved
    }

    /// Keeps up to 30 bits with a live record.
    #[cfg(feature = "check")]
    pub(super) fn set_mark(&mut self, id: Id, mark: u32) {
        let data = &mut self.placer.space.nodes[id].data;
        *data = *data & SLAB | mark;
    }

    #[cfg(feature = "check")]
    pub(super) fn is_tables(&self, id: Id) -> bool {
        self.placer.space.nodes[id].addr == self.tables.addr
    }

    /// Whether the tables are the only block.
    pub(super) fn is_empty(&self) -> bool {
        self.placer.used() == self.tables.len
    }

    /// Gives back most of the tables if three quarters of them are spare. Empty regions return to how they began.
    pub(super) fn shrink(&mut self) {
        self.joined &= !self.is_empty();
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

    /// The bytes in blocks, slabs and tables.
    pub(super) fn used(&self) -> u64 {
        self.placer.used() - self.gap_bytes
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.tables.len
    }

    pub(super) fn check(&mut self) -> Result<(), Corruption> {
        self.placer.check()?;
        let gap_bytes = self.gap_bytes;
        self.runs().check(gap_bytes)?;
        let tables = self.placer.block_at(self.tables.addr).and_then(|block| self.placer.size_of(block).ok());
        crate::error::require(tables == Some(self.tables.len), "the tables lie in a block of their own")
    }

    /// Whether the heap can spare room for speed.
    #[inline(always)]
    fn is_large(&self) -> bool {
        self.placer.capacity() >= LARGE_HEAP
    }

    #[inline(always)]
    fn runs(&mut self) -> Runs<'_> {
        // SAFETY: the regions are exposed, and `label` writes no link.
        unsafe { Runs::of(&mut self.placer) }
    }

    /// Notes what a record holds. A block is a run of one if its size tells its length.
    #[inline(always)]
    fn label(&mut self, id: Id, size: usize, purpose: Use) {
        let node = &mut self.placer.space.nodes[id];
        node.data = match purpose {
            Use::Slab => SLAB,
            Use::Block if !CHECKING && node.len == rounded(size) => RUN,
            Use::Block => 0,
        };
    }

    /// The record of a live block: its own, or its run's.
    #[inline(always)]
    fn record_of(&mut self, block: NonNull<u8>) -> Option<Id> {
        let own = self.placer.space.indexed(address(block));
        if own.is_some() || !self.joined { own } else { self.runs().around(address(block)) }
    }

    #[inline(always)]
    fn shares_record(&self, id: Id, size: usize) -> bool {
        let node = &self.placer.space.nodes[id];
        self.joined && node.data >= RUN && node.len != rounded(size)
    }

    /// A reused block may be longer than its size and then cannot join a run, so caching stops early.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free).
    #[inline(never)]
    unsafe fn free_in_small_heap(&mut self, block: NonNull<u8>, size: usize) {
        let Some(id) = self.record_of(block) else { return };
        if self.shares_record(id, size) {
            // SAFETY: a block in a run takes its rounded size.
            unsafe { self.free_in_run(id, address(block), rounded(size)) };
        } else if self.is_large() || self.placer.used() < self.placer.capacity() / 4 {
            // A small heap keeps freed blocks whole only until it is a quarter full.
            self.cache.keep_or_free(&mut self.placer, id);
        } else {
            self.placer.free_node(id);
        }
    }

    /// # Safety
    ///
    /// As for [`Runs::free`].
    #[inline(never)]
    unsafe fn free_in_run(&mut self, run: Id, addr: u64, len: u64) {
        let used = self.used() - len;
        // SAFETY: the caller's promise.
        unsafe { self.runs().free(run, addr, len) };
        self.gap_bytes = self.placer.used() - used;
        self.top_up();
    }

    /// # Safety
    ///
    /// The `old` bytes at `addr` must be a live block of the run.
    #[inline(never)]
    unsafe fn resize_in_run(&mut self, run: Id, addr: u64, old: u64, len: u64) -> bool {
        if len < old {
            // SAFETY: the block gives its tail up.
            unsafe { self.free_in_run(run, addr + len, old - len) };
        }
        if len <= old {
            return true;
        }
        // Only the last block has room after it, and gaps are linked from the run's end.
        let node = &self.placer.space.nodes[run];
        let longer = node.len + (len - old);
        let may_grow = node.end() == addr + old && node.data == RUN && longer <= 2 * runs::LONGEST;
        may_grow && self.resize_record(run, longer)
    }

    #[inline(always)]
    fn resize_record(&mut self, id: Id, size: u64) -> bool {
        self.cache.free_neighbours(&mut self.placer, id, size);
        let block = self.placer.space.handle(id);
        match self.placer.resize(block, size) {
            // With no record for the tail, a shrinking block keeps it.
            Err(Refusal::TablesFull) => self.placer.space.nodes[id].len >= size,
            result => result.is_ok(),
        }
    }

    #[inline(always)]
    fn top_up(&mut self) {
        if self.placer.space.spare_records() < LOW_RECORDS {
            self.find_records();
        }
    }

    /// If no records can be found, the new block at `addr` at least gives its own back.
    #[cold]
    fn find_records_after(&mut self, addr: u64) {
        self.find_records();
        if self.joined
            && self.placer.space.spare_records() < LOW_RECORDS
            && let Some(id) = self.placer.space.indexed(addr)
        {
            self.runs().join(id);
        }
    }

    /// Joins runs, and grows the tables unless that has left enough of them spare.
    #[cold]
    fn find_records(&mut self) {
        let records = self.records();
        if self.unjoined > records / 8 && joins_at(records, self.placer.capacity()) {
            self.join_all();
        }
        if self.placer.space.spare_records() < LOW_RECORDS + records / 8 && self.grow() {
            self.open_gaps();
        }
    }

    fn join_all(&mut self) {
        (self.joined, self.unjoined) = (true, 0);
        self.runs().join_all();
    }

    fn open_gaps(&mut self) {
        if self.gap_bytes > 0 {
            let used = self.used();
            self.runs().open_all_gaps();
            self.gap_bytes = self.placer.used() - used;
        }
    }

    /// Doubles the tables, or aims at what a full heap of today's blocks would need if that is less: a last step
    /// taken when the heap is nearly full would find no hole.
    fn grow(&mut self) -> bool {
        let records = self.records();
        let sixteenths = self.placer.capacity() / (self.placer.used() / 20).max(1);
        let aim = u64::from(records) * sixteenths.min(if self.joined { 20 } else { 32 }) / 16;
        [aim as u32, records + records / 16]
            .into_iter()
            .any(|wanted| self.move_tables(wanted.max(records + LOW_RECORDS), None).is_ok())
    }

    /// The tables are full. A hole may have opened for larger ones; if not, a whole hole needs no new record.
    #[cold]
    fn allocate_without_records(&mut self, size: u64, align: u64) -> Option<Block> {
        self.find_records();
        self.placer.allocate_addressed(size, align).ok().or_else(|| {
            let len = self.placer.space.len_for(size, 0).ok().filter(|_| align <= UNIT)?;
            let whole = self.placer.space.nodes[self.placer.find(len, len, 1)?].len;
            self.placer.allocate_addressed(whole, 1).ok()
        })
    }

    /// How many blocks, holes and regions the tables can hold.
    fn records(&self) -> u32 {
        self.placer.space.nodes.len().saturating_sub(1) as u32
    }

    fn lowest_hole(&self, len: u64) -> Option<u64> {
        holes(&self.placer).find(|hole| hole.len >= len).map(|hole| hole.addr)
    }

    /// Moves to tables of `records` records, adding the region `extra`. It takes O(n), or O(1) to find that there
    /// is no room, and changes nothing if it fails.
    #[cold]
    fn move_tables(&mut self, records: u32, extra: Option<Range>) -> Result<(), Refusal> {
        // The cache's links must not read as slabs or runs.
        if records >= SLAB {
            return Err(Refusal::TablesFull);
        }
        let searched = self.joined || joins_at(records, self.placer.capacity());
        let len = table_block_len(records, self.regions + u32::from(extra.is_some()), searched);
        // The cache links records, whose numbers are about to change.
        self.flush_cache();
        let in_hole = (self.placer.largest_available() >= len).then(|| self.lowest_hole(len)).flatten();
        let in_extra = extra.filter(|extra| extra.len >= len).map(|extra| extra.addr);
        let tables = Range::new(in_hole.or(in_extra).ok_or(Refusal::TablesFull)?, len);
        // SAFETY: `tables` is free memory of our regions, and becomes a block below.
        let mut placer = unsafe { placer_in(tables, records) }?;

        replay(&self.placer, self.tables, &mut placer, tables, extra)?;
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

#[inline(always)]
fn rounded(size: usize) -> u64 {
    (size as u64 + (UNIT - 1)) & !(UNIT - 1)
}

/// Whether a heap with this many records joins blocks before it grows its tables.
fn joins_at(records: u32, capacity: u64) -> bool {
    !CHECKING && capacity < LARGE_HEAP && u64::from(records) >= capacity / BYTES_PER_RECORD
}
