//! The slow search for a place: anywhere in a hole, and at the least cost in pages.

use crate::placement::Zone;
use crate::pool::slow::ResolvedRequest;
use crate::pool::slow::policy::Policy;
use crate::pool::state::{OWN_ZONE, State};
use crate::range::gap_to;
use crate::streams::NO_STREAM;
use crate::table::Id;
use crate::{Range, round_up};

/// Holes weighed from the smallest that fits, and from the largest, unless memory is running out. The first also
/// bounds the stretches weighed in one hole.
const SMALLEST_WEIGHED: usize = 64;
const LARGEST_WEIGHED: usize = 4;
/// Runs of backed pages weighed in one hole, likewise.
const RUNS_WEIGHED: usize = 16;

/// A place where a block could go.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) hole: Id,
    pub(crate) range: Range,
    /// The bytes of pages that it needs and that are not backed.
    pub(crate) missing: u64,
    /// What candidates are ranked by: zero if nothing is missing.
    pub(crate) cost: u64,
}

/// The best place in the zones that the request may use. For a request that
/// [borrows](ResolvedRequest::borrows), a place in a public zone is what its own zone must take before the block fits.
/// The `newest` hole, which was just added, is weighed in any case.
pub(crate) fn best_candidate(
    state: &State,
    want: &ResolvedRequest,
    policy: &Policy,
    newest: Option<Id>,
) -> Option<Candidate> {
    let places = want.zones(state, policy).filter_map(|zone| {
        let place = best_in_zone(state, &want.applied_to(state, zone), zone, policy, newest)?;
        let own = want.public_zone(state);
        let is_foreign = zone != want.zone && zone != own;
        let penalty = if is_foreign {
            policy.penalty(own, want.len, state.node(place.hole), place.missing)?
        } else {
            0
        };
        Some(Candidate { cost: place.cost + penalty, ..place })
    });
    if !want.is_private() {
        let mut best: Option<Candidate> = None;
        for place in places {
            // Nothing beats a place that lacks nothing, so the later zones need no search.
            if place.cost == 0 {
                return Some(place);
            }
            best = best.filter(|best| best.cost <= place.cost).or(Some(place));
        }
        return best;
    }
    let extensions = want.borrows(state).then(|| extensions(state, want)).into_iter().flatten();
    // Of equals, a hole of its own zone comes first, and then the least to borrow.
    let borrowed =
        |place: &Candidate| if state.node(place.hole).zone == want.zone { 0 } else { place.range.len };
    places.chain(extensions).min_by_key(|place| (place.cost, borrowed(place)))
}

/// The public places that would make a hole of the request's private zone long enough.
fn extensions(state: &State, want: &ResolvedRequest) -> impl Iterator<Item = Candidate> {
    let space = state.space();
    space.holes_falling(want.zone, 0, SMALLEST_WEIGHED).take(SMALLEST_WEIGHED).filter_map(move |hole| {
        let node = &space.nodes[hole];
        let clear = state.clear_stretches(hole, want.reuser, SMALLEST_WEIGHED);
        let last =
            clear.last().filter(|last| last.end() == node.end() && !space.nodes[node.next].is_private())?;
        let end =
            round_up(round_up(last.addr, want.align)?.checked_add(want.len)?, state.properties().page_size)?;
        let rest =
            ResolvedRequest { len: end.checked_sub(node.end())?, align: 1, reuser: NO_STREAM, ..*want };
        candidate_at(state, &rest, node.next, node.end()).filter(|_| rest.len > 0)
    })
}

/// The place in `zone` that lacks the fewest pages; of equals, the one in the smallest hole.
fn best_in_zone(
    state: &State,
    want: &ResolvedRequest,
    zone: Zone,
    policy: &Policy,
    newest: Option<Id>,
) -> Option<Candidate> {
    let (space, pages, pending, streams) = (state.space(), state.pages(), state.pending(), state.streams());
    let (smallest, largest) =
        if policy.is_exhaustive { (usize::MAX, 0) } else { (SMALLEST_WEIGHED, LARGEST_WEIGHED) };
    let newest = newest.filter(|&id| space.nodes[id].role.is_hole() && space.nodes[id].zone == zone);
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
        for stretch in state.clear_stretches(hole, want.reuser, most) {
            for range in places(state, want, stretch, policy.is_exhaustive) {
                let missing = pages.missing(range);
                // Idle pages that the place covers cannot be moved to it, so an exhaustive search counts them too.
                let counts_all = policy.is_exhaustive && missing > 0;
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
        let runs = state.pages().runs(stretch, true).take(if all { usize::MAX } else { RUNS_WEIGHED });
        let flush = runs.flat_map(move |run| {
            [run.addr.saturating_add(gap_to(run.addr, align)), run.end().saturating_sub(len) & !(align - 1)]
        });
        [first, last].into_iter().chain(flush).map(move |addr| Range::new(addr.max(first).min(last), len))
    })
}

/// The place at exactly `addr` in `hole`, if it fits and is not pending on another stream.
pub(crate) fn candidate_at(state: &State, want: &ResolvedRequest, hole: Id, addr: u64) -> Option<Candidate> {
    let (node, range) = (state.node(hole), Range::new(addr, want.len));
    let is_possible = node.role.is_hole() && gap_to(addr, want.align) == 0;
    let mut clear = is_possible.then(|| state.clear_stretches(hole, want.reuser, usize::MAX))?;
    let missing = clear
        .find(|clear| clear.end() > addr)
        .is_some_and(|clear| clear.covers(range))
        .then(|| state.pages().missing(range))?;
    Some(Candidate { hole, range, missing, cost: missing })
}

pub(crate) fn hinted_candidate(state: &mut State, want: &ResolvedRequest) -> Option<Candidate> {
    let addr = want.request.hint?;
    let hole = state.node_at(addr)?;
    let zone = state.node(hole).zone;
    candidate_at(state, want, hole, addr).filter(|_| zone == want.zone || zone.max(want.zone) < OWN_ZONE)
}

/// The place for a block with pages of its own in the region that was just added for it, if that is still there.
pub(crate) fn own_candidate(state: &State, want: &ResolvedRequest, hole: Id) -> Option<Candidate> {
    let node = state.node(hole);
    let is_new = node.role.is_hole()
        && node.zone == OWN_ZONE
        && state.space().fills_region(hole)
        && state.pages().runs(node.range(), true).next().is_none();
    candidate_at(state, want, hole, round_up(node.addr + want.guard(state), want.align).filter(|_| is_new)?)
}
