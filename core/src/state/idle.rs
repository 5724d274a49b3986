//! Finding idle memory to move or give back. It is derived from the holes, so frees keep no page records.

use super::{FIRST_PRIVATE_ZONE, LARGE_ZONE, Phase, SMALL_ZONE, State};
use crate::placement::Role;
use crate::streams::{NO_STREAM, Slot};
use crate::table::{Id, NIL};
use crate::{MemoryKind, Range};

/// Holes looked at by size before the search goes round by address instead.
const HOLES_BY_SIZE: usize = 128;

pub(crate) enum Idle {
    /// `range` of `hole` is idle, and the host has seen its work finish. A segment is the whole hole.
    Ready { hole: Id, range: Range },
    /// There is some, but only behind this lane's work.
    Behind(Slot),
}

/// Spaces out the searches that keep an idle budget, while all that they find is still pending.
pub(crate) struct Backoff {
    skips: u32,
    left: u32,
}

impl Backoff {
    pub(crate) const NONE: Self = Self { skips: 0, left: 0 };
    const MOST_SKIPS: u32 = 1024;

    pub(crate) fn is_due(&mut self) -> bool {
        self.left.checked_sub(1).inspect(|&left| self.left = left).is_none()
    }

    pub(crate) fn note(&mut self, fruitful: bool) {
        self.skips = if fruitful { 0 } else { (2 * self.skips + 1).min(Self::MOST_SKIPS) };
        self.left = self.skips;
    }
}

impl State {
    /// Whether there may be memory to give back, and it is allowed now.
    pub(crate) fn can_give_back(&self) -> bool {
        (self.stats.idle_bytes > 0 || self.pending_bytes() > 0)
            && self.phase == Phase::Running
            && self.captures == 0
    }

    /// Idle pages, at most `most` bytes rounded up to a page; or an idle segment of any size.
    pub(crate) fn find_idle(&mut self, most: u64) -> Option<Idle> {
        if self.stats.idle_bytes == 0 {
            return None;
        }
        let mut behind = None;
        let mut weigh = |hole| match self.idle_in(hole, most)? {
            Idle::Behind(slot) => {
                behind = behind.or(Some(slot));
                None
            }
            ready => Some(ready),
        };
        let least = self.page() - self.space.unit();
        let mut by_size =
            [SMALL_ZONE, LARGE_ZONE].into_iter().flat_map(|zone| self.space.holes_rising(zone, least));
        let mut found = by_size.by_ref().take(HOLES_BY_SIZE).find_map(&mut weigh);
        if found.is_none() && by_size.next().is_some() {
            // Going on from the last find keeps a trim of many holes linear.
            let rover = if self.space.nodes[self.rover].role == Role::VACANT { NIL } else { self.rover };
            let round = self.space.nodes_after(rover).chain(self.space.nodes_after(NIL));
            found = round.filter(|&id| self.space.nodes[id].role.is_hole()).find_map(&mut weigh);
        }
        drop(by_size);
        if let Some(Idle::Ready { hole, .. }) = found {
            self.rover = self.space.nodes[hole].prev;
        }
        found.or(behind.map(Idle::Behind))
    }

    fn idle_in(&self, hole: Id, most: u64) -> Option<Idle> {
        let node = &self.space.nodes[hole];
        if node.zone >= FIRST_PRIVATE_ZONE {
            return None;
        }
        let marks = node.extra.hole().marks;
        let mut obstacles = self.timeline.obstacles(marks.first, NO_STREAM);
        if self.properties.kind == MemoryKind::Segments {
            let ready = Idle::Ready { hole, range: node.range() };
            return self
                .space
                .fills_region(hole)
                .then(|| obstacles.next().map_or(ready, |mark| Idle::Behind(mark.slot)));
        }
        let (pages, map) = (node.range().shrink_to(self.page())?, self.page_map(node.addr)?);
        let clear = self.timeline.clear_stretches(node.range(), marks, NO_STREAM);
        let last_run =
            clear.filter_map(|stretch| map.runs(stretch.shrink_to(self.page())?, true).last()).last();
        // Blocks are cut from the low end of a hole, so its highest pages are missed least.
        match last_run {
            Some(run) => {
                let start = run.end().saturating_sub(most).max(run.addr) & !(self.page() - 1);
                Some(Idle::Ready { hole, range: Range::between(start, run.end()) })
            }
            None => obstacles
                .find(|mark| mark.end > pages.addr && mark.start < pages.end())
                .map(|mark| Idle::Behind(mark.slot)),
        }
    }

    /// A public reservation with no block, page or pending work in it.
    pub(crate) fn find_empty_reservation(&self) -> Option<Id> {
        self.space.regions.iter().map(|region| self.space.nodes[region.edge].next).find(|&id| {
            let node = &self.space.nodes[id];
            let is_whole =
                node.role.is_hole() && node.zone < FIRST_PRIVATE_ZONE && self.space.fills_region(id);
            is_whole && self.missing(node.range()) == node.len
        })
    }
}
