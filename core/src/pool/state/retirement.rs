//! Retiring bad memory. It is known by its home, where it becomes a node that is neither block nor hole.
//!
//! Its page or segment thus never lies wholly inside a hole, and so is never idle: no trim, move or sibling can take it.

use super::State;
use super::node::{CLAIMED, VIEW_ZONE};
use crate::placement::{CUTS_PER_RANGE, Role};
use crate::table::{Id, Table};
use crate::{Range, Refusal};

impl State {
    /// Retires the memory behind `range`, at home or in a view. It fails only before it has changed anything.
    pub(crate) fn retire_range(&mut self, range: Range) -> Result<(), Refusal> {
        self.ensure_running()?;
        let homes = self.homes_of(self.space.units_to_retire(range)?)?;
        for &home in homes.iter() {
            if self.space.nodes_in(home).any(|id| self.node(id).role == CLAIMED) {
                return Err(Refusal::Busy);
            }
            if let Some(gap) = self.pages.runs(home, false).next() {
                return Err(Refusal::NotBacked(gap.addr));
            }
        }
        self.reserve_retired(homes.len() as u32, 0, 0)?;
        homes.iter().for_each(|&home| self.retire_home(home));
        Ok(())
    }

    /// Where the memory behind `units`, which lie in one region, is at home.
    fn homes_of(&self, mut units: Range) -> Result<Table<Range>, Refusal> {
        let mut homes = Table::new(self.space.nodes.source());
        let edge = self.space.region_at(units.addr).map(|region| self.node(region.edge));
        let Some(edge) = edge.filter(|edge| edge.zone == VIEW_ZONE) else {
            return homes.push(units).map(|()| homes);
        };
        let view = &self.pages.views[self.view_of(edge.next)];
        while units.len > 0 {
            let offset = units.addr - view.addr();
            if offset >= view.mapped() {
                return Err(Refusal::NotBacked(units.addr));
            }
            let home = view.home_of(offset);
            let len = units.len.min(self.pages.page_at(home).home.end() - home);
            homes.push(Range::new(home, len))?;
            units = Range::between(units.addr + len, units.end());
        }
        Ok(homes)
    }

    /// Makes room for `count` more retired ranges, beside `blocks` more blocks and `nodes` more nodes in all.
    pub(super) fn reserve_retired(&mut self, count: u32, blocks: u32, nodes: u32) -> Result<(), Refusal> {
        self.space.reserve_retired(count, nodes)?;
        self.watch_if_large();
        let more = u64::from(count) * u64::from(CUTS_PER_RANGE) + u64::from(blocks);
        self.pending.reserve(self.ranges_needed(more), false)
    }

    /// Retires whole units that are backed and not claimed. Needs [`State::reserve_retired`] first.
    pub(super) fn retire_home(&mut self, home: Range) {
        let cuts = self.space.retired.cuts_left();
        self.space.note_retired(home);
        self.pieces += u64::from(self.space.retired.cuts_left() - cuts);
        let mut last = None;
        while let Some(hole) = self.space.next_hole(home, last) {
            self.retire_due(hole);
            last = Some(hole);
        }
    }

    /// Takes what is due out of `hole`. Work may still be pending on it, which does no harm, since nobody gets it again.
    #[cold]
    pub(super) fn retire_due(&mut self, hole: Id) {
        let cuts = self.space.retired.cuts_left();
        while let Some(part) = self.space.take_due(hole) {
            let claim = self.claim(hole, part);
            self.consume_claim(claim, Role::OWNED);
            self.space.edit().retire(claim);
            self.journal.note(part, false);
        }
        self.pieces -= u64::from(cuts - self.space.retired.cuts_left());
    }

    /// Whether some of a live block's memory is to be retired at its free.
    pub(crate) fn has_bad_memory(&self, block: Id) -> bool {
        let is_bad = |id: Id| self.space.retired.parts_of(self.node(id).range()).next().is_some();
        match self.node(block).zone {
            _ if self.space.retired.due_bytes() == 0 => false,
            VIEW_ZONE => self.space.chain(self.pages.views[self.view_of(block)].pieces()).any(is_bad),
            _ => is_bad(block),
        }
    }

    /// The first run of `pages` that has a retired byte in each of its pages.
    pub(crate) fn first_bad_pages(&self, pages: Range) -> Option<Range> {
        self.space.retired.parts_of(pages).next().map(|part| self.pages.pages_around(part))
    }
}
