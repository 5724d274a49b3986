//! The decisions of the slow path, which are made under the lock: what to do next for a request, and how it ends.

use super::node::{FIRST_PRIVATE_ZONE, OWN_ZONE, SMALL_ZONE};
use super::policy::Policy;
use super::search::{self, Candidate, ResolvedRequest, Scope};
use super::state::State;
use super::{blocks, idle, latest_frees, pieces, stitched};
use crate::pages::ViewId;
use crate::placement::Role;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::Id;
use crate::{Block, MemoryKind, Range, Refusal, Request, round_up};

/// What a slow path has already done at its present effort.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    has_polled: bool,
    has_released_own: bool,
    /// Cleared when a view cannot be had.
    pub(super) may_stitch: bool,
    /// The hole that it added last, as a new region or by borrowing.
    pub(super) newest: Option<Id>,
}

impl Progress {
    pub(super) const NONE: Self =
        Self { has_polled: false, has_released_own: false, may_stitch: true, newest: None };
}

/// What the slow path does next.
pub(super) enum Step {
    /// Nothing is lacking, so [`occupy`] this place.
    Occupy(Candidate),
    /// Claim this place, map its missing pages, and then occupy it, unless it
    /// [is to be borrowed](must_borrow).
    Map(Candidate),
    /// The [chosen](State::chosen) pieces of this kept view lack nothing, so [`occupy_view`].
    Reuse(ViewId),
    /// Claim the chosen pieces, map the `missing` bytes of pages that they lack, and occupy a new view of them.
    Stitch { missing: u64 },
    /// See which fences have passed, of every stream but this one.
    Poll(StreamIndex),
    /// Give back the regions of freed blocks that had pages of their own.
    ReleaseOwnRegions,
    /// Get another segment or reservation.
    AddRegion,
}

pub(super) fn resolve_request(state: &mut State, request: Request) -> Result<ResolvedRequest, Refusal> {
    state.ensure_running()?;
    let len = state.len_for(request.size)?;
    if !request.align.is_power_of_two() {
        return Err(Refusal::BadAlignment(request.align));
    }
    let stream = if request.is_declared { NO_STREAM } else { state.register_own(request.stream)? };
    let least = if request.size > state.largest_packed { state.backend_page_size } else { 1 };
    let align = request.align.max(state.space.unit()).max(least);
    let is_slab = state.keeps_slabs_apart && request.align == len && len < state.properties.page_size;
    let zone = if is_slab { SMALL_ZONE } else { state.zone_for(len, stream) };
    let zone = request.set.map_or(Ok(zone), |set| state.sets.zone_of(set))?;
    let want =
        ResolvedRequest { request, extends: None, len, align, zone, stream, reuser: state.reuser(stream) };
    if request.has_own_pages {
        return with_own_pages(state, want);
    }
    if zone >= FIRST_PRIVATE_ZONE {
        state.space.add_zone(zone)?;
    }
    Ok(want)
}

fn with_own_pages(state: &State, want: ResolvedRequest) -> Result<ResolvedRequest, Refusal> {
    if want.is_private() || want.request.is_exact || state.properties.kind == MemoryKind::Fixed {
        return Err(Refusal::Unsupported(
            "own pages in a private set, in fixed ranges or at a given address",
        ));
    }
    let len = round_up(want.len, state.properties.page_size).ok_or(Refusal::TooLarge(want.request.size))?;
    Ok(ResolvedRequest { len, zone: OWN_ZONE, ..want })
}

/// Resizes a live block if it need not get longer, and otherwise returns the request for what it lacks.
pub(super) fn resize(state: &mut State, block: Block, size: u64) -> Result<Option<ResolvedRequest>, Refusal> {
    state.ensure_running()?;
    let (id, len) = (state.space.resolve(block)?, state.len_for(size)?);
    if state.pins.holds(id) {
        return Err(Refusal::Pinned);
    }
    let node = &state.space.nodes[id];
    if len <= node.len {
        return blocks::shrink(state, id, size, len).map(|()| None);
    }
    let (request, len, zone, stream) =
        (Request::new(size), len - node.len, node.zone, state.streams.unless_forgotten(node.block().stream));
    let (align, reuser) = (state.space.unit(), state.reuser(stream));
    Ok(Some(ResolvedRequest { request, extends: Some(block), len, align, zone, stream, reuser }))
}

/// The node of the block that `want` lengthens, unless another thread has since resized it or retired its stream.
fn block_to_extend(state: &State, block: Block, want: &ResolvedRequest) -> Result<Id, Refusal> {
    let (id, len) = (state.space.resolve(block)?, state.len_for(want.request.size)?);
    let node = &state.space.nodes[id];
    if node.len + want.len == len && state.streams.unless_forgotten(node.block().stream) == want.stream {
        Ok(id)
    } else {
        Err(Refusal::Busy)
    }
}

pub(super) fn next_step(
    state: &mut State,
    want: &ResolvedRequest,
    policy: &Policy,
    progress: &mut Progress,
) -> Result<Step, Refusal> {
    state.ensure_running()?;
    want.request.set.map(|set| state.sets.zone_of(set)).transpose()?;
    if want.request.is_exact {
        return step_to_exact_place(state, want, progress);
    }
    if let Some(block) = want.extends {
        let node = &state.space.nodes[block_to_extend(state, block, want)?];
        let may_grow = !node.is_private() && state.space.nodes[node.next].zone == node.zone;
        let place = search::candidate_at(state, want, node.next, node.end())
            .filter(|_| may_grow && node.zone != OWN_ZONE);
        return place.map(step_to).ok_or(Refusal::NoRoom);
    }
    if want.zone == OWN_ZONE
        && let Some(hole) = progress.newest
    {
        return Ok(search::own_candidate(state, want, hole).map_or(Step::AddRegion, step_to));
    }
    if let Some(place) =
        search::hinted_candidate(state, want).filter(|_| want.zone != OWN_ZONE && policy.follows_hints)
    {
        return Ok(step_to(place));
    }
    if want.zone == OWN_ZONE {
        return Ok(step_to_own_regions(state, progress).unwrap_or(Step::AddRegion));
    }

    let (&Policy { is_exhaustive, shares_zones, .. }, newest) = (policy, progress.newest);
    let scope = Scope { is_exhaustive, shares_zones, newest };
    let mut ready = search::best_candidate(state, want, scope);
    if ready.is_none_or(|place| place.missing > 0) && latest_frees::release_of_stream(state, want.reuser) {
        ready = search::best_candidate(state, want, scope);
    }
    if let Some(place) = ready.filter(|place| place.missing == 0) {
        return Ok(if must_borrow(state, want, place.hole) { Step::Map(place) } else { Step::Occupy(place) });
    }
    // Memory that is pending on other streams may spare the request a view, or new pages.
    // A private set borrows only memory whose work has finished, that of its own stream too.
    let skipped = if want.borrows(state) { NO_STREAM } else { want.reuser };
    if let Some(step) = step_to_poll(state, skipped, progress) {
        return Ok(step);
    }
    // A small block needs at most a page, which would not be worth a view.
    let stitches = state.makes_views() && progress.may_stitch && state.public_zone(want.len) != SMALL_ZONE;
    if let Some(view) = stitches.then(|| pieces::choose_kept(state, want)).flatten() {
        return Ok(Step::Reuse(view));
    }

    if let Some(step) = step_to_own_regions(state, progress) {
        return Ok(step);
    }
    // What is left needs new pages, or a new view. Of equals, a place at home is taken.
    let growth = ready.map_or(u64::MAX, |place| place.missing);
    let (held, blocks) = (state.pages.held_bytes(), state.counters.block_bytes);
    let stitches =
        stitches && !policy.tolerates(held.saturating_add(growth), blocks.saturating_add(want.len));
    Ok(match stitches.then(|| pieces::choose(state, want, scope)).flatten() {
        Some(missing) if missing < growth.min(want.len) => Step::Stitch { missing },
        _ => ready.map_or(Step::AddRegion, Step::Map),
    })
}

fn step_to_poll(state: &State, skipped: StreamIndex, progress: &mut Progress) -> Option<Step> {
    let is_due = state.streams.pending_for(skipped) + state.deferred_bytes > 0 && state.may_wait();
    (is_due && !core::mem::replace(&mut progress.has_polled, true)).then_some(Step::Poll(skipped))
}

/// No request can have the memory of those regions, so it goes back before the pool takes more.
fn step_to_own_regions(state: &State, progress: &mut Progress) -> Option<Step> {
    let is_due = state.may_wait() && idle::freed_own_regions(state).next().is_some();
    (is_due && !core::mem::replace(&mut progress.has_released_own, true)).then_some(Step::ReleaseOwnRegions)
}

/// The next step for a request that takes only one address: at home, or that of a kept view.
fn step_to_exact_place(
    state: &mut State,
    want: &ResolvedRequest,
    progress: &mut Progress,
) -> Result<Step, Refusal> {
    latest_frees::release_of_stream(state, want.reuser);
    if let Some(place) = search::hinted_candidate(state, want) {
        return Ok(step_to(place));
    }
    let kept = pieces::choose_kept(state, want).map(Step::Reuse);
    let may_poll = may_come_free(state, want);
    kept.or_else(|| may_poll.then(|| step_to_poll(state, want.reuser, progress))?).ok_or(Refusal::NoRoom)
}

/// Whether freed memory is all that may stand in the way of a request that takes only one address.
pub(super) fn may_come_free(state: &mut State, want: &ResolvedRequest) -> bool {
    let node = want.request.hint.and_then(|addr| state.space.node_at(addr));
    node.is_some_and(|id| !state.space.nodes[id].role.is_live())
}

/// Whether a place in `hole` goes to the request's private zone, which then has room for the block.
pub(super) fn must_borrow(state: &State, want: &ResolvedRequest, hole: Id) -> bool {
    want.is_private() && state.space.nodes[hole].zone != want.zone
}

fn step_to(place: Candidate) -> Step {
    if place.missing == 0 { Step::Occupy(place) } else { Step::Map(place) }
}

/// Makes the block, if `step` needs no backend.
pub(super) fn take_at_once(
    state: &mut State,
    want: &ResolvedRequest,
    step: &Step,
) -> Result<Option<Block>, Refusal> {
    match *step {
        Step::Occupy(place) => occupy(state, want, place.hole, place.range).map(Some),
        Step::Reuse(view) => {
            let pieces = stitched::claim_pieces(state)?;
            state.pages.views[view].needed = state.pages.pages_of(view, stitched::len_for(state, want.len));
            occupy_view(state, want, view, pieces).map(Some)
        }
        _ => Ok(None),
    }
}

/// Gives `range` of `hole` to the request. It must be backed, and pending on no other stream.
pub(super) fn occupy(
    state: &mut State,
    want: &ResolvedRequest,
    hole: Id,
    range: Range,
) -> Result<Block, Refusal> {
    let extended = want.extends.map(|block| block_to_extend(state, block, want)).transpose()?;
    // A whole hole needs no node, so without streams an exact fit succeeds even with full tables.
    if state.space.nodes[hole].range() != range || state.ranges_needed(1) > 0 {
        state.reserve_cut()?;
    }
    if want.request.addressed {
        state.space.reserve_index()?;
    }
    let id = state.claim(hole, range);
    let took_pending = state.consume_claim(id, Role::OWNED);
    debug_assert!(!took_pending || want.reuser != NO_STREAM);
    let Some(block) = extended else {
        blocks::init(state, id, &want.request, want.stream, took_pending);
        return Ok(state.space.handle(id));
    };
    state.space.edit().fuse(block);
    state.counters.add_live(0, range.len);
    blocks::set_size(state, block, want.request.size, took_pending);
    Ok(state.space.handle(block))
}

/// Gives `view` and its claimed `pieces` to the request. They must be pending on no other stream. If that
/// fails they are unclaimed.
pub(super) fn occupy_view(
    state: &mut State,
    want: &ResolvedRequest,
    view: ViewId,
    pieces: Id,
) -> Result<Block, Refusal> {
    let len = stitched::len_for(state, want.len);
    let indexed = if want.request.addressed { state.space.reserve_index() } else { Ok(()) };
    let occupied = indexed
        .and_then(|()| stitched::occupy(state, view, pieces, len, want.is_private().then_some(want.zone)));
    let (id, took_pending) = occupied.inspect_err(|_| {
        state.pages.views.leave(view, 0);
        stitched::unclaim_pieces(state, pieces);
    })?;
    blocks::init(state, id, &want.request, want.stream, took_pending);
    Ok(state.space.handle(id))
}
