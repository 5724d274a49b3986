//! The record of which ranges are bad.

use crate::table::Table;
use crate::{Range, TableSource};

/// A node is only ever cut at the ends of a retired range, and once at each.
pub(crate) const CUTS_PER_RANGE: u32 = 2;

pub(crate) struct Retired {
    /// Disjoint, in address order, and each inside one region.
    pub(super) ranges: Table<Range>,
    /// Their bytes that are in retired nodes, and those that are not yet.
    pub(super) done: u64,
    pub(super) due: u64,
    /// Vacant records that are left out of the count of those, so that the free of a block that is due cannot fail.
    pub(super) withheld: u32,
}

impl Retired {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { ranges: Table::new(source), done: 0, due: 0, withheld: 0 }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.ranges.bytes()
    }

    pub(crate) fn ranges(&self) -> &[Range] {
        &self.ranges
    }

    pub(crate) fn done_bytes(&self) -> u64 {
        self.done
    }

    #[inline(always)]
    pub(crate) fn due_bytes(&self) -> u64 {
        self.due
    }

    /// The cuts that frees may yet have to make.
    pub(crate) fn cuts_left(&self) -> u32 {
        self.withheld
    }

    /// The parts of `range` that are retired, or are to be.
    pub(crate) fn parts_of(&self, range: Range) -> impl Iterator<Item = Range> {
        let overlapping = self.ranges.iter().skip(self.count_below(range.addr));
        overlapping
            .map(move |bad| Range::between(bad.addr.max(range.addr), bad.end().min(range.end())))
            .take_while(|part| part.len > 0)
    }

    pub(super) fn bytes_in(&self, range: Range) -> u64 {
        self.parts_of(range).map(|part| part.len).sum()
    }

    pub(super) fn count_below(&self, addr: u64) -> usize {
        self.ranges.partition_point(|bad| bad.end() <= addr)
    }
}
