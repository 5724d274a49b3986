//! The slow search for a place: anywhere in a hole, and at the least cost in pages.

use super::node::{FIRST_PRIVATE_ZONE, LARGE_ZONE, SMALL_ZONE};
use super::state::State;
use crate::placement::Zone;
use crate::range::gap_to;
use crate::streams::{PendingList, StreamIndex};
use crate::table::Id;
use crate::{Block, Range, Request};

/// Holes weighed from the smallest that fits, and from the largest, unless memory is running out. The first also
/// bounds the stretches weighed in one hole.
const SMALLEST_WEIGHED: usize = 64;
const LARGEST_WEIGHED: usize = 4;
/// Runs of backed pages weighed in one hole, likewise.
const RUNS_WEIGHED: usize = 16;

/// A request in the pool's terms.
#[derive(Clone, Copy)]
pub(super) struct ResolvedRequest {
    pub(super) request: Request,
    /// The block to lengthen to `request.size`, instead of making a new one.
    pub(super) extends: Option<Block>,
    /// The addresses to take.
    pub(super) len: u64,
    /// At least the pool's alignment.
    pub(super) align: u64,
    pub(super) zone: Zone,
    pub(super) stream: StreamIndex,
    /// See [`State::reuser`].
    pub(super) reuser: StreamIndex,
}

/// A place where a block could go.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) hole: Id,
    pub(super) range: Range,
    /// The bytes of pages that it needs and that are not backed.
    pub(super) missing: u64,
    /// What candidates are ranked by: zero if nothing is missing.
    pub(super) cost: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Scope {
    /// Whether places count that are still pending on other streams.
    pub(super) includes_pending: bool,
    pub(super) is_exhaustive: bool,
    /// A hole to weigh in any case: the region that was just added.
    pub(super) newest: Option<Id>,
}

/// The best place in the request's zone. As a last resort small and large blocks share their addresses.
pub(super) fn best_candidate(state: &State, want: &ResolvedRequest, scope: Scope) -> Option<Candidate> {
    let own = best_in_zone(state, want, want.zone, scope);
    if !scope.is_exhaustive || want.zone >= FIRST_PRIVATE_ZONE {
        return own;
    }
    let other =
        best_in_zone(state, want, if want.zone == SMALL_ZONE { LARGE_ZONE } else { SMALL_ZONE }, scope);
    own.into_iter().chain(other).min_by_key(|candidate| candidate.cost)
}

/// The place in `zone` that lacks the fewest pages; of equals, the one in the smallest hole.
fn best_in_zone(state: &State, want: &ResolvedRequest, zone: Zone, scope: Scope) -> Option<Candidate> {
    let State { space, pages, pending, streams, .. } = state;
    let (smallest, largest) =
        if scope.is_exhaustive { (usize::MAX, 0) } else { (SMALLEST_WEIGHED, LARGEST_WEIGHED) };
    let newest = scope.newest.filter(|&id| space.nodes[id].role.is_hole() && space.nodes[id].zone == zone);
    let holes = space.holes_rising(zone, want.len, smallest).take(smallest);
    let mut best: Option<Candidate> = None;
    for hole in holes.chain(space.holes_falling(zone, want.len, smallest).take(largest)).chain(newest) {
        let node = &space.nodes[hole];
        let list = if scope.includes_pending { PendingList::EMPTY } else { node.hole().pending };
        // If the low end will do, the pending ranges beyond it need not be read.
        let (gap, backed) = (gap_to(node.addr, want.align), node.hole().backed);
        if backed.checked_sub(want.len).is_some_and(|spare| gap <= spare)
            && pending.is_clear_below(streams, list, node.addr + gap + want.len, want.reuser, usize::MAX)
        {
            return Some(Candidate {
                hole,
                range: Range::new(node.addr + gap, want.len),
                missing: 0,
                cost: 0,
            });
        }
        for stretch in pending.clear_stretches(streams, node.range(), list, want.reuser, smallest) {
            for range in places(state, want, stretch, scope.is_exhaustive) {
                let missing = pages.missing(range);
                // Idle pages that the place covers cannot be moved to it, so an exhaustive search counts them too.
                let counts_all = scope.is_exhaustive && missing > 0;
                let cost = if counts_all { pages.pages_under(node.range(), range).len } else { missing };
                if best.is_none_or(|best| cost < best.cost) {
                    best = Some(Candidate { hole, range, missing, cost });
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
fn places(state: &State, want: &ResolvedRequest, stretch: Range, all: bool) -> impl Iterator<Item = Range> {
    let ResolvedRequest { len, align, .. } = *want;
    let first = stretch.addr.checked_add(gap_to(stretch.addr, align));
    let last = stretch.end().checked_sub(len).map(|last| last & !(align - 1));
    let bounds = first.zip(last).filter(|(first, last)| first <= last);
    bounds.into_iter().flat_map(move |(first, last)| {
        let runs = state.pages.runs(stretch, true).take(if all { usize::MAX } else { RUNS_WEIGHED });
        let flush = runs.flat_map(move |run| {
            [run.addr.saturating_add(gap_to(run.addr, align)), run.end().saturating_sub(len) & !(align - 1)]
        });
        [first, last].into_iter().chain(flush).map(move |addr| Range::new(addr.max(first).min(last), len))
    })
}

/// The place at exactly `addr` in `hole`, if it fits and is not pending on another stream.
pub(super) fn candidate_at(state: &State, want: &ResolvedRequest, hole: Id, addr: u64) -> Option<Candidate> {
    let (node, range) = (&state.space.nodes[hole], Range::new(addr, want.len));
    let list = (node.role.is_hole() && gap_to(addr, want.align) == 0).then(|| node.hole().pending)?;
    let mut clear =
        state.pending.clear_stretches(&state.streams, node.range(), list, want.reuser, usize::MAX);
    let missing = clear
        .find(|clear| clear.end() > addr)
        .is_some_and(|clear| clear.covers(range))
        .then(|| state.pages.missing(range))?;
    Some(Candidate { hole, range, missing, cost: missing })
}

pub(super) fn hinted_candidate(state: &mut State, want: &ResolvedRequest) -> Option<Candidate> {
    let addr = want.request.hint?;
    let hole = state.space.node_at(addr)?;
    let zone = state.space.nodes[hole].zone;
    candidate_at(state, want, hole, addr)
        .filter(|_| zone == want.zone || zone.max(want.zone) < FIRST_PRIVATE_ZONE)
}
