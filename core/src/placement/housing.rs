//! What a heap needs in order to keep a placer's tables inside the ranges that the placer manages.

use super::bins::Bins;
use super::regions::Region;
use super::{Node, Placer};
use crate::table::Id;

impl Placer {
    /// All that a source must supply, if it reuses nothing, for one `reserve_records` on a new placer, followed
    /// by `ranges` ranges and any addressed blocks.
    pub(crate) fn table_bytes_for(records: u32, ranges: u32) -> u64 {
        const ALIGNMENT_GAPS: u64 = 32;
        let per_record = (size_of::<Node<()>>() + size_of::<Id>()) as u64;
        // The table of ranges doubles, and leaves its earlier copies behind.
        let range_slots = 2 * u64::from(ranges).next_power_of_two();
        (u64::from(records) + 1) * per_record
            + range_slots * size_of::<Region<()>>() as u64
            + size_of::<Bins>() as u64
            + ALIGNMENT_GAPS
    }

    /// How many blocks, holes and ranges the tables can hold.
    pub(crate) fn records(&self) -> u32 {
        self.space.nodes.len().saturating_sub(1) as u32
    }

    #[inline]
    pub(crate) fn spare_records(&self) -> u32 {
        self.space.vacancies.count
    }

    /// The length of the hole that a request for `size` bytes would be cut from.
    pub(crate) fn tightest_hole(&self, size: u64) -> Option<u64> {
        let len = self.space.len_for(size, 0).ok()?;
        let hole = self.find(len, len, 1)?;
        Some(self.space.nodes[hole].len)
    }

    /// Frees the addressed block at `addr` if there is one, without working out why not.
    #[inline]
    pub(crate) fn free_if_addressed(&mut self, addr: u64) -> bool {
        self.space.unlist(addr).map(|id| self.give_back(id)).is_some()
    }
}
