//! Claims: free addresses that a slow path sets aside, so that it can call the backend with the lock released.
//!
//! A page changes its backing only inside a claim that covers all of it. So an unbacked page always lies
//! wholly inside one hole or one claim, and the holes around a claim stay correct whatever happens in it.

use super::{FIRST_PRIVATE_ZONE, Hole, PageMap, State, Supply};
use crate::placement::{Role, Zone};
use crate::streams::MarkList;
use crate::table::Id;
use crate::{Range, Refusal};

impl State {
    /// The page map around `addr`, if the pool is paged.
    pub(crate) fn page_map(&self, addr: u64) -> Option<&PageMap> {
        self.is_paged().then(|| Some(&self.space.region_at(addr)?.data.backed))?
    }

    /// Records that `pages`, which are claimed, gained or lost their memory.
    pub(crate) fn set_backed(&mut self, pages: Range, backed: bool) {
        if let Some(region) = self.space.region_at_mut(pages.addr) {
            region.data.backed.set(pages, backed);
        }
    }

    /// The bytes of the pages that `range` touches and that have no memory.
    pub(crate) fn missing(&self, range: Range) -> u64 {
        self.page_map(range.addr).map_or(0, |map| map.bytes(range, false))
    }

    /// The first run of `range` that has no memory.
    pub(crate) fn first_gap(&self, range: Range) -> Option<Range> {
        self.page_map(range.addr)?.runs(range, false).next()
    }

    pub(super) fn backed_prefix(&self, range: Range) -> u64 {
        self.page_map(range.addr).map_or(range.len, |map| map.seek(range, false) - range.addr)
    }

    /// Like [`State::idle_under`], for a part that may not be backed.
    pub(super) fn idle_counted(&self, hole: Id, part: Range) -> u64 {
        let node = &self.space.nodes[hole];
        match self.page_map(node.addr) {
            Some(map) if node.zone < FIRST_PRIVATE_ZONE => map.bytes(self.pages_under(node, part), true),
            _ => self.idle_under(hole, part),
        }
    }

    /// `range`, widened at each end to the page there if that is not backed.
    pub(super) fn widen_over_gaps(&self, range: Range) -> Range {
        let pages = range.widen_to(self.page()).unwrap_or(range);
        let is_gap = |addr| self.missing(Range::new(addr, 1)) > 0;
        let start = if is_gap(range.addr) { pages.addr } else { range.addr };
        Range::between(start, if is_gap(range.end() - 1) { pages.end() } else { range.end() })
    }

    /// Claims `range` of `hole`, with its marks. Needs [`State::reserve_cut`] first, unless it is the whole hole.
    pub(crate) fn claim(&mut self, hole: Id, range: Range) -> Id {
        self.stats.idle_bytes -= self.idle_counted(hole, range);
        let (whole, Hole { backed, marks }) =
            (self.space.nodes[hole].range(), self.space.nodes[hole].extra.hole());
        let (marks_below, marks) = self.timeline.split(marks, range.addr);
        let (marks, marks_above) = self.timeline.split(marks, range.end());
        let (gap, above) = (range.addr - whole.addr, Range::between(range.end(), whole.end()));

        let below = (gap > 0).then(|| self.space.edit().carve(hole, gap));
        let claim = self.space.edit().carve(hole, range.len);
        let node = &mut self.space.nodes[claim];
        (node.role, node.extra) = (Role::CLAIMED, Hole { backed: 0, marks }.into());
        if above.len > 0 {
            let backed = backed.checked_sub(gap + range.len).unwrap_or_else(|| self.backed_prefix(above));
            self.space.nodes[hole].extra = Hole { backed, marks: marks_above }.into();
        }
        if let Some(below) = below {
            self.merge(below, Hole { backed: backed.min(gap), marks: marks_below });
        }
        claim
    }

    /// Ends a claim, and returns the hole that it is now part of.
    pub(crate) fn unclaim(&mut self, claim: Id) -> Id {
        let node = &self.space.nodes[claim];
        let (range, marks) = (node.range(), node.extra.hole().marks);
        let merged = self.merge(claim, Hole { backed: self.backed_prefix(range), marks });
        self.stats.idle_bytes += self.idle_counted(merged, range);
        merged
    }

    /// Takes in a fixed range, a segment or a reservation, and returns its one hole.
    pub(crate) fn add_region(&mut self, grant: Range, zone: Zone) -> Result<Id, Refusal> {
        let paged = if self.is_paged() { grant.shrink_to(self.page()) } else { Some(Range::default()) };
        let pages = paged.ok_or(Refusal::BadRange(grant))?;
        let backed = PageMap::new(pages, self.page(), self.space.nodes.source())?;
        let map_bytes = backed.table_bytes();
        let range = if self.is_paged() { pages } else { grant };
        let blank = Hole { backed: 0, marks: MarkList::EMPTY };
        let hole =
            self.space.add_region(range, zone, blank.into(), Supply { grant, backed, resident: None })?;
        self.stats.table_bytes += map_bytes;
        if !self.is_paged() {
            let range = self.space.nodes[hole].range();
            self.space.nodes[hole].extra = Hole { backed: range.len, ..blank }.into();
            self.stats.idle_bytes += self.idle_under(hole, range);
            self.stats.add_held(grant.len);
        }
        Ok(hole)
    }

    /// Forgets the region that `hole` fills, and returns its grant.
    ///
    /// That comes before the backend hears of it, as it may at once give the same addresses to another thread.
    pub(crate) fn remove_region(&mut self, hole: Id) -> Option<Range> {
        let range = self.space.nodes[hole].range();
        let claim = self.claim(hole, range);
        self.timeline.consume(&mut self.space.nodes[claim].extra.hole().marks, range.end());
        let supply = self.space.remove_region(claim)?.data;
        self.stats.table_bytes -= supply.backed.table_bytes();
        if !self.is_paged() {
            self.stats.held_bytes -= supply.grant.len;
        }
        Some(supply.grant)
    }
}
