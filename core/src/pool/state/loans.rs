//! Idle pages that change zones without a call: medium blocks borrow those of large ones, and give them back.
//!
//! A loan is one run of whole pages, in which medium blocks then lie together. Placed among the large blocks instead, each
//! that survived would keep a long page in use.

use super::State;
use super::node::{LARGE_ZONE, MEDIUM_ZONE};
use crate::Range;
use crate::placement::Zone;
use crate::streams::StreamIndex;
use crate::table::Id;

/// The bound on each part of a search: holes, and stretches in one hole.
const MOST_WEIGHED: usize = 64;

pub(super) struct Loans {
    has_lent: bool,

    /// Whether a private set has a part of one.
    is_lent_on: bool,
}

impl Loans {
    pub(super) const NONE: Self = Self { has_lent: false, is_lent_on: false };
}

impl State {
    /// Gives the medium zone idle pages in which `reuser` can have `len` bytes. Returns whether there were such.
    ///
    /// They are the shortest run that will do, so that the long ones stay in one piece.
    pub(crate) fn lend_to_medium(&mut self, len: u64, reuser: StreamIndex) -> bool {
        let holes = self.space.holes_falling(LARGE_ZONE, len, MOST_WEIGHED).take(MOST_WEIGHED);
        let runs = holes.flat_map(|hole| {
            let pages = &self.pages;
            let whole =
                self.clear_stretches(hole, reuser, MOST_WEIGHED).filter_map(|clear| pages.whole_pages(clear));
            whole.flat_map(|whole| pages.runs(whole, true)).map(move |run| (hole, run))
        });
        let Some((hole, run)) =
            runs.filter(|(_, run)| run.len >= len).min_by_key(|(_, run)| (run.len, run.addr))
        else {
            return false;
        };

        self.loans.has_lent = true;
        self.move_to_zone(hole, run, MEDIUM_ZONE)
    }

    /// Takes back the lent pages that no block is on.
    pub(crate) fn recall_from_medium(&mut self) {
        while let Some((hole, pages)) = self.loans.has_lent.then(|| self.unused_loan()).flatten()
            && self.move_to_zone(hole, pages, LARGE_ZONE)
        {}
    }

    /// Notes that a private set is about to take the node `id`.
    pub(super) fn note_lending_on(&mut self, id: Id) {
        let node = self.node(id);
        self.loans.is_lent_on |= node.zone == MEDIUM_ZONE && self.region_zone(node.addr) == Some(LARGE_ZONE);
    }

    /// A released set's memory goes to the zone of its region. That could leave a page in two zones, where no hole would ever
    /// cover it.
    pub(super) fn end_loans_if_lent_on(&mut self) {
        if self.loans.is_lent_on {
            self.end_loans();
        }
    }

    /// Takes back all that is lent, with the blocks on it.
    pub(super) fn end_loans(&mut self) {
        if core::mem::replace(&mut self.loans, Loans::NONE).has_lent {
            self.rezone_all(MEDIUM_ZONE, |owner| (owner == LARGE_ZONE).then_some(owner));
        }
    }

    /// The memory of the medium zone that is not borrowed.
    pub(crate) fn own_medium_bytes(&self) -> u64 {
        let own =
            self.pages.usable_regions().filter(|region| self.region_zone(region.addr) == Some(MEDIUM_ZONE));
        own.map(|region| region.len - self.pages.missing(region)).sum()
    }

    /// The zone that the region around `addr` was made for, which its edge keeps.
    pub(super) fn region_zone(&self, addr: u64) -> Option<Zone> {
        self.space.region_at(addr).map(|region| self.node(region.edge).zone)
    }

    fn unused_loan(&self) -> Option<(Id, Range)> {
        let holes = self.space.holes_falling(MEDIUM_ZONE, self.sizes.least_idle(), MOST_WEIGHED);
        holes.take(MOST_WEIGHED).find_map(|hole| {
            let range = Some(self.node(hole).range())
                .filter(|range| self.region_zone(range.addr) == Some(LARGE_ZONE))?;
            Some((hole, self.pages.whole_pages(range)?))
        })
    }

    /// Returns whether the tables had room.
    fn move_to_zone(&mut self, hole: Id, pages: Range, zone: Zone) -> bool {
        if self.space.add_zone(zone).and_then(|()| self.reserve_cut()).is_err() {
            return false;
        }
        let claim = self.claim(hole, pages);
        self.space.nodes[claim].zone = zone;
        self.unclaim(claim);
        true
    }
}
