//! The decisions of the slow path, which are made under the lock: what to do next for a request, and how it ends.

use super::search::{self, Candidate};
use crate::pages::ViewId;
use crate::pool::slow::ResolvedRequest;
use crate::pool::slow::policy::Policy;
use crate::pool::state::{MEDIUM_ZONE, OWN_ZONE, SMALL_ZONE, State};
use crate::pool::stitch::choose;
use crate::pool::supply::idle;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::Id;
use crate::{Block, Range, Refusal, Request};

/// What a slow path has already done at its present effort.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    has_polled: bool,
    has_released_own: bool,
    /// Cleared when a view cannot be had.
    pub(crate) may_stitch: bool,
    /// The hole that it added last, as a new region or by borrowing.
    pub(crate) newest: Option<Id>,
}

impl Progress {
    pub(crate) const NONE: Self =
        Self { has_polled: false, has_released_own: false, may_stitch: true, newest: None };
}

/// What the slow path does next.
pub(crate) enum Step {
    /// Nothing is lacking, so [`occupy`] this place.
    Occupy(Candidate),
    /// Claim this place, map its missing pages, and then occupy it, unless it
    /// [is to be borrowed](must_borrow).
    Map(Candidate),
    /// The [chosen](State::choose_pieces) pieces of this kept view lack nothing, so [`occupy_view`].
    Reuse(ViewId),
    /// Claim the chosen pieces, map the `missing` bytes of pages that they lack, and occupy a new view of them.
    Stitch { missing: u64 },
    /// See which fences have passed, of every stream but this one.
    Poll(StreamIndex),
    /// Give back the regions of freed blocks that had pages of their own.
    ReleaseOwnRegions,
    /// Give back this idle page, which has been exported, so that the block starts on a new one.
    ReleaseExported { hole: Id, page: Range },
    /// Get another segment or reservation.
    AddRegion,
}

/// Resizes a live block if it need not get longer, and otherwise returns the request for what it lacks.
pub(crate) fn resize(state: &mut State, block: Block, size: u64) -> Result<Option<ResolvedRequest>, Refusal> {
    state.ensure_running()?;
    let (id, len) = (state.resolve(block)?, state.sizes().len_for(size)?);
    if state.is_pinned(id) {
        return Err(Refusal::Pinned);
    }
    let node = state.node(id);
    // It could grow into a bad byte that it has only as rounding.
    if size > node.block().size && state.has_bad_memory(id) {
        return Err(Refusal::NoRoom);
    }
    if let Some(slot) = state.ledger().slot_of(id) {
        return state.resize_checked(id, slot, size).map(|()| None);
    }
    if len <= node.len {
        return state.shrink(id, size, len).map(|()| None);
    }
    let (request, len, zone, stream) = (
        Request::new(size),
        len - node.len,
        node.zone,
        state.streams().unless_forgotten(node.block().stream),
    );
    let (align, reuser) = (state.space().unit(), state.reuser(stream));
    Ok(Some(ResolvedRequest { request, extends: Some(block), len, align, zone, stream, reuser, watch: None }))
}

/// The node of the block that `want` lengthens, unless another thread has since resized it or retired its stream.
fn block_to_extend(state: &State, block: Block, want: &ResolvedRequest) -> Result<Id, Refusal> {
    let (id, len) = (state.space().resolve(block)?, state.sizes().len_for(want.request.size)?);
    let node = state.node(id);
    if node.len + want.len == len && state.streams().unless_forgotten(node.block().stream) == want.stream {
        Ok(id)
    } else {
        Err(Refusal::Busy)
    }
}

pub(crate) fn next_step(
    state: &mut State,
    want: &ResolvedRequest,
    policy: &Policy,
    progress: &mut Progress,
) -> Result<Step, Refusal> {
    let step = step_to_best_place(state, want, policy, progress)?;
    Ok(step_off_exported_page(state, want, &step, progress).unwrap_or(step))
}

/// A transfer library registers a block by its start, which must be aligned to a page, and a driver refuses that on a page
/// that has ever been exported. Such a page is replaced if it is idle, and that takes no wait.
fn step_off_exported_page(
    state: &State,
    want: &ResolvedRequest,
    step: &Step,
    progress: &mut Progress,
) -> Option<Step> {
    let is_due = want.align >= state.sizes().backend_page_size() && state.pages().has_exported();
    let (hole, start) = match *step {
        _ if !is_due || want.is_private() || !state.may_wait() => return None,
        Step::Occupy(place) | Step::Map(place) => (place.hole, place.range),
        Step::Reuse(_) | Step::Stitch { .. } => state.first_chosen()?,
        _ => return None,
    };
    let (page, node) = (state.pages().page_at(start.addr).home, state.node(hole));
    if !state.pages().is_exported(page.addr) || page.addr < node.addr || page.end() > node.end() {
        return None;
    }
    let covers = |clear: Range| clear.addr <= page.addr && page.end() <= clear.end();
    if state.clear_stretches(hole, NO_STREAM, usize::MAX).any(covers) {
        return Some(Step::ReleaseExported { hole, page });
    }
    step_to_poll(state, NO_STREAM, progress)
}

fn step_to_best_place(
    state: &mut State,
    want: &ResolvedRequest,
    policy: &Policy,
    progress: &mut Progress,
) -> Result<Step, Refusal> {
    state.ensure_running()?;
    want.ensure_set_exists(state)?;
    if want.request.is_exact || !matches!(want.zone, SMALL_ZONE | MEDIUM_ZONE) {
        state.recall_from_medium();
    }
    if want.request.is_exact {
        return step_to_exact_place(state, want, policy, progress);
    }
    if let Some(block) = want.extends {
        let node = state.node(block_to_extend(state, block, want)?);
        let may_grow = !node.is_private() && state.node(node.next).zone == node.zone;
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

    let mut ready = search::best_candidate(state, want, policy, progress.newest);
    if ready.is_none_or(|place| place.missing > 0) && state.release_latest_of_stream(want.reuser) {
        ready = search::best_candidate(state, want, policy, progress.newest);
    }
    if want.zone == MEDIUM_ZONE
        && ready.is_none_or(|place| place.missing > 0)
        && policy.seeks_loan(state, want.len)
        && state.lend_to_medium(want.len.saturating_add(want.align - state.space().unit()), want.reuser)
    {
        ready = search::best_candidate(state, want, policy, progress.newest);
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
    let may_stitch = progress.may_stitch && policy.allows_view(state, want.len);
    if let Some(view) = may_stitch.then(|| choose::kept_view(state, want, policy)).flatten() {
        return Ok(Step::Reuse(view));
    }

    if let Some(step) = step_to_own_regions(state, progress) {
        return Ok(step);
    }
    // What is left needs new pages, or a new view.
    let growth = ready.map_or(u64::MAX, |place| place.missing);
    let seeks_view = may_stitch && policy.seeks_new_view(state, want.len, growth);
    Ok(match seeks_view.then(|| choose::new_pieces(state, want, policy)).flatten() {
        Some((missing, calls)) if policy.prefers_new_view(state, want.len, growth, missing, calls) => {
            Step::Stitch { missing }
        }
        _ => ready.map_or(Step::AddRegion, Step::Map),
    })
}

fn step_to_poll(state: &State, skipped: StreamIndex, progress: &mut Progress) -> Option<Step> {
    let is_due = state.streams().pending_for(skipped) + state.deferred_bytes() > 0 && state.may_wait();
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
    policy: &Policy,
    progress: &mut Progress,
) -> Result<Step, Refusal> {
    state.release_latest_of_stream(want.reuser);
    if let Some(place) = search::hinted_candidate(state, want) {
        return Ok(step_to(place));
    }
    let kept = choose::kept_view(state, want, policy).map(Step::Reuse);
    let may_poll = may_come_free(state, want);
    kept.or_else(|| may_poll.then(|| step_to_poll(state, want.reuser, progress))?).ok_or(Refusal::NoRoom)
}

/// Whether freed memory is all that may stand in the way of a request that takes only one address.
pub(crate) fn may_come_free(state: &mut State, want: &ResolvedRequest) -> bool {
    let node = want.request.hint.and_then(|addr| state.node_at(addr));
    node.is_some_and(|id| !state.node(id).role.is_live())
}

/// Whether a place in `hole` goes to the request's private zone, which then has room for the block.
pub(crate) fn must_borrow(state: &State, want: &ResolvedRequest, hole: Id) -> bool {
    want.is_private() && state.node(hole).zone != want.zone
}

fn step_to(place: Candidate) -> Step {
    if place.missing == 0 { Step::Occupy(place) } else { Step::Map(place) }
}

/// Makes the block, if `step` needs no backend.
pub(crate) fn take_at_once(
    state: &mut State,
    want: &ResolvedRequest,
    step: &Step,
) -> Result<Option<Block>, Refusal> {
    match *step {
        Step::Occupy(place) => occupy(state, want, place.hole, place.range).map(Some),
        Step::Reuse(view) => {
            let pieces = state.claim_pieces()?;
            let needed = state.pages().pages_of(view, state.sizes().stitched_len(want.len));
            state.views_mut().take(view, needed);
            occupy_view(state, want, view, pieces).map(Some)
        }
        _ => Ok(None),
    }
}

/// Gives `range` of `hole` to the request. It must be backed, and pending on no other stream.
pub(crate) fn occupy(
    state: &mut State,
    want: &ResolvedRequest,
    hole: Id,
    range: Range,
) -> Result<Block, Refusal> {
    let extended = want.extends.map(|block| block_to_extend(state, block, want)).transpose()?;
    state.reserve_index_for(&want.request)?;
    let (id, took_pending) = state.cut(hole, range)?;
    debug_assert!(!took_pending || want.reuser != NO_STREAM);
    let Some(block) = extended else {
        state.begin_block(id, &want.request, want.stream, took_pending);
        return Ok(state.space().handle(id));
    };
    state.lengthen(block, want.request.size, took_pending);
    Ok(state.space().handle(block))
}

/// Gives `view` and its claimed `pieces` to the request. They must be pending on no other stream. If that
/// fails they are unclaimed.
pub(crate) fn occupy_view(
    state: &mut State,
    want: &ResolvedRequest,
    view: ViewId,
    pieces: Id,
) -> Result<Block, Refusal> {
    state.reserve_index_for(&want.request).and_then(|()| state.reserve_for_pieces(pieces)).inspect_err(
        |_| {
            state.views_mut().leave(view, 0);
            state.unclaim_pieces(pieces);
        },
    )?;
    let len = state.sizes().stitched_len(want.len);
    let (id, took_pending) = state.occupy_view(view, pieces, len, want.private_zone());
    state.begin_block(id, &want.request, want.stream, took_pending);
    Ok(state.space().handle(id))
}
