//! Placement on its own, for fixed ranges that need no pages, streams or lock.
#![forbid(unsafe_code)]

mod retirement;

mod restart;

use crate::error::require;
use crate::placement::{Block, Node, Role, Space};
use crate::range::gap_to;
use crate::table::{Id, NIL};
use crate::{BlockInfo, Extent, ExtentKind};
use crate::{Corruption, Range, Refusal, TableSource};

/// Hands out blocks from address ranges that it never reads or writes.
///
/// Allocating, freeing and resizing by handle take bounded time, apart from growing the tables, which
/// [`reserve_records`](Self::reserve_records) does up front. The price of the bound: a request is compared with only four holes
/// of its own size class, so it can be refused while a hole less than 6.25% larger than it exists.
///
/// ```
/// use couloir_core::{LentTables, Placer, Range};
///
/// static TABLES: LentTables<couloir_core::Spin> = LentTables::new();
/// TABLES.lend(Box::leak(Box::new_uninit_slice(8192)))?;
///
/// let mut placer = Placer::new(512, &TABLES);
/// placer.add_range(Range::new(0x1000_0000_0000, 64 << 30))?;
/// let block = placer.allocate(3 << 30, 4096)?;
/// assert_eq!(block.addr(), 0x1000_0000_0000);
/// placer.free(block)?;
/// assert_eq!(placer.largest_available(), 64 << 30);
/// # Ok::<(), couloir_core::Refusal>(())
/// ```
pub struct Placer {
    pub(crate) space: Space<Id>,
    capacity: u64,
    used: u64,
    peak: u64,
    /// Set while a block has retired memory. As a pointer, it links no code into firmware that retires none.
    release_and_retire: Option<fn(&mut Self, Id)>,
}

impl Placer {
    /// A placer with no ranges yet. Blocks start on, and take, multiples of `unit`, which is raised to a power
    /// of two of at most 2^32.
    #[must_use]
    pub const fn new(unit: u64, tables: &'static dyn TableSource) -> Self {
        let unit = if unit > 1 << 32 { 1 << 32 } else { unit.next_power_of_two() };
        Self {
            space: Space::new(unit.trailing_zeros(), tables),
            capacity: 0,
            used: 0,
            peak: 0,
            release_and_retire: None,
        }
    }

    /// Manages the whole units of `range` too, except one that ends at 2^64. Blocks never span two ranges.
    pub fn add_range(&mut self, range: Range) -> Result<(), Refusal> {
        self.add_hole(range).map(drop)
    }

    /// Makes room for `records` more blocks and holes. `n` blocks in `r` ranges never need more than `2 * (n + r)`.
    pub fn reserve_records(&mut self, records: u32) -> Result<(), Refusal> {
        self.space.grow(records, true)
    }

    /// Allocates `size` bytes at a multiple of `align`, a power of two.
    #[inline]
    pub fn allocate(&mut self, size: u64, align: u64) -> Result<Block, Refusal> {
        let id = self.place(size, align)?;
        Ok(self.space.handle(id))
    }

    /// Like [`allocate`](Self::allocate), for a block that can also be found by its address in O(1).
    #[inline]
    pub fn allocate_addressed(&mut self, size: u64, align: u64) -> Result<Block, Refusal> {
        self.space.reserve_index()?;
        let id = self.place(size, align)?;
        self.space.index_insert(id);
        Ok(self.space.handle(id))
    }

    /// Frees a block.
    #[inline]
    pub fn free(&mut self, block: Block) -> Result<(), Refusal> {
        let id = self.space.resolve(block)?;
        self.space.revoke(id);
        self.release(id);
        Ok(())
    }

    /// Frees the block from [`allocate_addressed`](Self::allocate_addressed) that starts at `addr`.
    #[inline]
    pub fn free_address(&mut self, addr: u64) -> Result<(), Refusal> {
        let id = self.space.index_remove(addr).ok_or_else(|| self.space.why_not_indexed(addr))?;
        self.space.expire_handles(id);
        self.release(id);
        Ok(())
    }

    /// The block from [`allocate_addressed`](Self::allocate_addressed) that starts at `addr`.
    #[inline]
    #[must_use]
    pub fn block_at(&self, addr: u64) -> Option<Block> {
        self.space.indexed(addr).map(|id| self.space.handle(id))
    }

    /// The block around `addr`, in O(log n). The first call builds an index, in O(n) and 12 bytes a record.
    pub fn block_containing(&mut self, addr: u64) -> Option<Block> {
        let id = self.space.node_at(addr)?;
        self.space.nodes[id].role.is_live().then(|| self.space.handle(id))
    }

    /// The rounded size of a block.
    #[inline]
    pub fn size_of(&self, block: Block) -> Result<u64, Refusal> {
        Ok(self.space.nodes[self.space.resolve(block)?].len)
    }

    /// Changes a block's size and keeps its address, or refuses with [`Refusal::NoRoom`].
    pub fn resize(&mut self, block: Block, size: u64) -> Result<(), Refusal> {
        let (id, len) = (self.space.resolve(block)?, self.space.len_for(size, 0)?);
        let Node { len: old, next, .. } = self.space.nodes[id];
        if len > old {
            let above = &self.space.nodes[next];
            if !above.role.is_hole() || above.len < len - old {
                return Err(Refusal::NoRoom);
            }
            self.space.reserve(1)?;
            self.take(next, len - old);
            self.space.edit().fuse(id);
        } else if len < old {
            self.space.reserve(1)?;
            let tail = self.space.edit().split(id, len);
            self.release(tail);
        }
        Ok(())
    }

    /// The bytes in all ranges.
    #[must_use]
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The bytes in blocks, with rounding.
    #[must_use]
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The most that [`used`](Self::used) has been.
    #[must_use]
    pub fn peak_used(&self) -> u64 {
        self.peak
    }

    /// The largest size that can be allocated now at the unit's alignment, in bounded time.
    #[must_use]
    pub fn largest_available(&self) -> u64 {
        self.space.largest_fit(0)
    }

    /// The bytes taken from the table source.
    #[must_use]
    pub fn table_bytes(&self) -> u64 {
        self.space.table_bytes()
    }

    /// Every range, block, hole and retired stretch, in address order.
    pub fn walk(&self) -> impl Iterator<Item = Extent> {
        self.space.nodes_after(NIL).map(|id| {
            let node = &self.space.nodes[id];
            let (range, kind) = match self.space.region_at(node.addr) {
                Some(region) if node.role == Role::EDGE => (region.range, ExtentKind::Region),
                _ if node.role == Role::RETIRED => (node.range(), ExtentKind::Retired),
                _ if node.role.is_hole() => (node.range(), ExtentKind::Free),
                _ => {
                    let (block, addressed) = (self.space.handle(id), node.role == Role::BY_ADDRESS);
                    let info = BlockInfo {
                        block,
                        size: node.len,
                        len: node.len,
                        set: None,
                        stream: None,
                        tag: 0,
                        addressed,
                    };
                    (node.range(), ExtentKind::Live(info))
                }
            };
            Extent { range, kind, set: None }
        })
    }

    /// Checks every invariant, in O(n log n).
    pub fn check(&self) -> Result<(), Corruption> {
        self.space.check()?;
        let live = self.walk().filter(|extent| matches!(extent.kind, ExtentKind::Live(_)));
        require(self.retiring() == 0 || self.release_and_retire.is_some(), "frees retire what is due")?;
        require(live.map(|extent| extent.range.len).sum::<u64>() == self.used, "used bytes add up")
    }

    fn add_hole(&mut self, range: Range) -> Result<Id, Refusal> {
        let hole = self.space.add_region(range, 0)?;
        self.capacity += self.space.nodes[hole].len;
        Ok(hole)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn place(&mut self, size: u64, align: u64) -> Result<Id, Refusal> {
        let len = self.space.len_for(size, 0)?;
        if !align.is_power_of_two() {
            return Err(Refusal::BadAlignment(align));
        }
        if align > self.space.unit() {
            return self.place_aligned(len, align);
        }
        let hole = self.find(len, len, 1).ok_or(Refusal::NoRoom)?;
        // An exact fit needs no record, so the reported largest size succeeds even with full tables.
        if self.space.spare_records() == 0 && self.space.nodes[hole].len > len {
            self.space.reserve(1)?;
        }
        Ok(self.take(hole, len))
    }

    /// A hole of at least `least` bytes that holds `len` at the alignment.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn find(&self, least: u64, len: u64, align: u64) -> Option<Id> {
        self.space.best_fit(0, least, |hole| gap_to(hole.addr, align) <= hole.len - len)
    }

    #[inline(never)]
    fn place_aligned(&mut self, len: u64, align: u64) -> Result<Id, Refusal> {
        // Holes near the size may happen to be aligned. Failing that, one with room for any gap will do.
        let roomy = len.saturating_add(align - self.space.unit());

        let found = self.find(len, len, align).or_else(|| self.find(roomy, len, align));
        let hole = found.ok_or(Refusal::NoRoom)?;
        self.space.reserve(2)?;
        let start = self.space.nodes[hole].addr;
        self.count_used(len);
        Ok(self.space.edit().carve_at(hole, start + gap_to(start, align), len))
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn take(&mut self, hole: Id, len: u64) -> Id {
        self.count_used(len);
        self.space.edit().carve(hole, len)
    }

    #[inline(always)]
    fn count_used(&mut self, len: u64) {
        self.used += len;
        self.peak = self.peak.max(self.used);
    }

    /// Makes a hole of a node that no handle or address leads to.
    #[inline]
    fn release(&mut self, id: Id) {
        self.used -= self.space.nodes[id].len;
        match self.release_and_retire {
            None => _ = self.space.edit().release(id),
            Some(release) => release(self, id),
        }
    }

    /// Frees a block of a heap, which retires nothing.
    #[inline]
    pub(crate) fn free_node(&mut self, id: Id) {
        self.used -= self.space.nodes[id].len;
        self.space.revoke(id);
        self.space.edit().release(id);
    }
}
