//! The slow search for a place: anywhere in a hole, and at the least cost in pages.

use super::node::{FIRST_PRIVATE_ZONE, LARGE_ZONE, OWN_ZONE, SMALL_ZONE};
use super::state::State;
use crate::placement::Zone;
use crate::range::gap_to;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::Id;
use crate::{Block, Range, Request, round_up};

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

impl ResolvedRequest {
    pub(super) fn is_private(&self) -> bool {
        self.zone >= FIRST_PRIVATE_ZONE
    }

    /// Whether its private zone takes public memory as it needs it, instead of having regions of its own.
    pub(super) fn borrows(&self, state: &State) -> bool {
        self.is_private() && state.stitches()
    }

    /// The zones that it may take memory from, in the order of preference.
    pub(super) fn zones(&self, state: &State, scope: Scope) -> impl Iterator<Item = Zone> + use<> {
        let (public, borrows) = (state.public_zone(self.len), self.borrows(state));
        let other = if public == SMALL_ZONE || self.zone == SMALL_ZONE { LARGE_ZONE } else { SMALL_ZONE };
        let shares = scope.shares_zones && (borrows || !self.is_private());
        [Some(self.zone), borrows.then_some(public), shares.then_some(other)].into_iter().flatten()
    }

    /// The request as it applies in `zone`. A graph may be launched on any stream, so it borrows only
    /// memory whose work has finished. It borrows whole units, so that its own holes can be stitched later.
    pub(super) fn applied_to(&self, state: &State, zone: Zone) -> Self {
        if !self.is_private() || zone == self.zone {
            return *self;
        }
        let unit = state.properties.page_size;
        let (len, align) = (round_up(self.len, unit).unwrap_or(u64::MAX), self.align.max(unit));
        Self { len, align, reuser: NO_STREAM, ..*self }
    }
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
    pub(super) is_exhaustive: bool,
    /// Whether small and large blocks may have each other's memory.
    pub(super) shares_zones: bool,
    /// A hole to weigh in any case: the one that was just added.
    pub(super) newest: Option<Id>,
}

/// The best place in the zones that the request may use. For a request that
/// [borrows](ResolvedRequest::borrows), a place in a public zone is what its own zone must take before the block fits.
pub(super) fn best_candidate(state: &State, want: &ResolvedRequest, scope: Scope) -> Option<Candidate> {
    let places = want
        .zones(state, scope)
        .filter_map(|zone| best_in_zone(state, &want.applied_to(state, zone), zone, scope));
    let extensions = want.borrows(state).then(|| extensions(state, want)).into_iter().flatten();
    // Of equals, a hole of its own zone comes first, and then the least to borrow.
    let borrowed =
        |place: &Candidate| if state.space.nodes[place.hole].zone == want.zone { 0 } else { place.range.len };
    places
        .chain(extensions)
        .min_by_key(|place| (place.cost, if want.is_private() { borrowed(place) } else { 0 }))
}

/// The public places that would make a hole of the request's private zone long enough.
fn extensions(state: &State, want: &ResolvedRequest) -> impl Iterator<Item = Candidate> {
    let State { space, pending, streams, .. } = state;
    space.holes_falling(want.zone, 0, SMALLEST_WEIGHED).take(SMALLEST_WEIGHED).filter_map(move |hole| {
        let node = &space.nodes[hole];
        let clear = pending.clear_stretches(
            streams,
            node.range(),
            node.hole().pending,
            want.reuser,
            SMALLEST_WEIGHED,
        );
        let last =
            clear.last().filter(|last| last.end() == node.end() && !space.nodes[node.next].is_private())?;
        let end =
            round_up(round_up(last.addr, want.align)?.checked_add(want.len)?, state.properties.page_size)?;
        let rest =
            ResolvedRequest { len: end.checked_sub(node.end())?, align: 1, reuser: NO_STREAM, ..*want };
        candidate_at(state, &rest, node.next, node.end()).filter(|_| rest.len > 0)
    })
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
        let list = node.hole().pending;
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
        let most = if Some(hole) == newest { usize::MAX } else { smallest };
        for stretch in pending.clear_stretches(streams, node.range(), list, want.reuser, most) {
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
    candidate_at(state, want, hole, addr).filter(|_| zone == want.zone || zone.max(want.zone) < OWN_ZONE)
}

/// The place for a block with pages of its own in the region that was just added for it, if that is still there.
pub(super) fn own_candidate(state: &State, want: &ResolvedRequest, hole: Id) -> Option<Candidate> {
    let node = &state.space.nodes[hole];
    let is_new = node.role.is_hole()
        && node.zone == OWN_ZONE
        && state.space.fills_region(hole)
        && state.pages.runs(node.range(), true).next().is_none();
    candidate_at(state, want, hole, round_up(node.addr, want.align).filter(|_| is_new)?)
}
