//! The slow search for a place: anywhere in a hole, and at the least cost in pages.

use super::{State, Want};
use crate::Range;
use crate::placement::Zone;
use crate::range::gap_to;
use crate::streams::MarkList;
use crate::table::Id;

/// Holes weighed from the smallest that fits, and from the largest, unless memory is running out.
const SMALLEST_WEIGHED: usize = 64;
const LARGEST_WEIGHED: usize = 4;
/// Runs of backed pages weighed in one hole, likewise.
const RUNS_WEIGHED: usize = 16;

/// A place for a block.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) hole: Id,
    pub(super) range: Range,
    /// The bytes of pages that it needs and that are not backed.
    pub(super) missing: u64,
    /// What places are ranked by: zero if nothing is missing.
    pub(super) cost: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Search {
    /// Whether places that the taker would have to wait for count too.
    pub(super) waiting: bool,
    pub(super) exhaustive: bool,
    /// A hole to weigh in any case: the region that was just added.
    pub(super) newest: Option<Id>,
}

impl State {
    /// The place in `zone` that lacks the fewest pages; of equals, the one in the smallest hole.
    pub(super) fn find_spot(&self, want: &Want, zone: Zone, search: Search) -> Option<Spot> {
        let (smallest, largest) =
            if search.exhaustive { (usize::MAX, 0) } else { (SMALLEST_WEIGHED, LARGEST_WEIGHED) };
        let newest = search.newest.filter(|&id| {
            let node = &self.space.nodes[id];
            node.role.is_hole() && node.zone == zone
        });
        let holes = self.space.holes_rising(zone, want.len).take(smallest);
        let mut best: Option<Spot> = None;
        for hole in holes.chain(self.space.holes_falling(zone, want.len).take(largest)).chain(newest) {
            let node = &self.space.nodes[hole];
            let marks = if search.waiting { MarkList::EMPTY } else { node.extra.hole().marks };
            for stretch in self.timeline.clear_stretches(node.range(), marks, want.taker) {
                for range in self.places(want, stretch, search.exhaustive) {
                    let missing = self.missing(range);
                    // Idle pages that the place covers cannot be moved to it, so at the limit they count too.
                    let cost = if search.exhaustive && missing > 0 {
                        self.pages_under(node, range).len
                    } else {
                        missing
                    };
                    if best.is_none_or(|best| cost < best.cost) {
                        best = Some(Spot { hole, range, missing, cost });
                    }
                    if missing == 0 {
                        return best;
                    }
                }
            }
        }
        best
    }

    /// The places worth weighing in `stretch`: flush with either end of it, or of a backed run in it.
    fn places(&self, want: &Want, stretch: Range, exhaustive: bool) -> impl Iterator<Item = Range> {
        let Want { len, align, .. } = *want;
        let first = stretch.addr.checked_add(gap_to(stretch.addr, align));
        let last = stretch.end().checked_sub(len).map(|last| last & !(align - 1));
        let bounds = first.zip(last).filter(|(first, last)| first <= last);
        bounds.into_iter().flat_map(move |(first, last)| {
            let runs = self.page_map(stretch.addr).into_iter().flat_map(move |map| map.runs(stretch, true));
            let flush = runs.take(if exhaustive { usize::MAX } else { RUNS_WEIGHED }).flat_map(move |run| {
                [
                    run.addr.saturating_add(gap_to(run.addr, align)),
                    run.end().saturating_sub(len) & !(align - 1),
                ]
            });
            [first, last].into_iter().chain(flush).map(move |addr| Range::new(addr.max(first).min(last), len))
        })
    }

    /// The place at exactly `addr` in `hole`, if it fits and the taker may have it now.
    pub(super) fn spot_at(&self, want: &Want, hole: Id, addr: u64) -> Option<Spot> {
        let (node, range) = (&self.space.nodes[hole], Range::new(addr, want.len));
        let ready = node.role.is_hole()
            && gap_to(addr, want.align) == 0
            && self
                .timeline
                .clear_stretches(node.range(), node.extra.hole().marks, want.taker)
                .any(|clear| clear.covers(range));
        let missing = ready.then(|| self.missing(range))?;
        Some(Spot { hole, range, missing, cost: missing })
    }
}
