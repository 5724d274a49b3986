//! The decisions of the slow path, which are made under the lock: what to do next for a request, and how it ends.

use super::blocks;
use super::policy::Policy;
use super::search::{self, Candidate, ResolvedRequest, Scope};
use super::state::State;
use crate::placement::Role;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::Id;
use crate::{Block, Range, Refusal, Request};

/// What a slow path has already done at its present effort.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    has_polled: bool,
    has_waited_for_all: bool,
    /// The waits that it may still make for other streams. One that times out ends them.
    pub(super) waits_left: u32,
    /// The hole of the region that it added last.
    pub(super) newest: Option<Id>,
}

impl Progress {
    pub(super) const NONE: Self = Self {
        has_polled: false,
        has_waited_for_all: false,
        waits_left: StreamIndex::MAX as u32,
        newest: None,
    };
}

/// What the slow path does next.
pub(super) enum Step {
    /// Nothing is lacking, so [`occupy`] this place.
    Occupy(Candidate),
    /// Claim this place, wait for its pending ranges, map its missing pages, and then occupy it.
    WaitAndMap(Candidate),
    /// See which fences have passed.
    Poll,
    /// Order the request after this stream, which a deferred block waits for.
    WaitForStream(StreamIndex),
    /// Wait for all pending memory.
    WaitForAll,
    /// Get another segment or reservation.
    AddRegion,
}

pub(super) fn resolve_request(state: &mut State, request: Request) -> Result<ResolvedRequest, Refusal> {
    state.ensure_running()?;
    let len = state.len_for(request.size)?;
    if !request.align.is_power_of_two() {
        return Err(Refusal::BadAlignment(request.align));
    }
    let stream = state.register(request.stream)?;
    let (align, zone) = (request.align.max(state.space.unit()), state.zone_for(len, stream));
    Ok(ResolvedRequest { request, extends: None, len, align, zone, stream, reuser: state.reuser(stream) })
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
    let step_to =
        |place: Candidate| if place.missing == 0 { Step::Occupy(place) } else { Step::WaitAndMap(place) };
    if let Some(block) = want.extends {
        let node = &state.space.nodes[block_to_extend(state, block, want)?];
        let place = search::candidate_at(state, want, node.next, node.end()).filter(|_| !node.is_private());
        return place.map(step_to).ok_or(Refusal::NoRoom);
    }
    if let Some(place) = search::hinted_candidate(state, want).filter(|_| policy.follows_hints) {
        return Ok(step_to(place));
    }
    let is_worth_waiting = policy.is_exhaustive && state.may_wait() && state.pending_bytes() > 0;
    if is_worth_waiting && !core::mem::replace(&mut progress.has_waited_for_all, true) {
        return Ok(Step::WaitForAll);
    }

    let scope =
        Scope { includes_pending: false, is_exhaustive: policy.is_exhaustive, newest: progress.newest };
    let ready = search::best_candidate(state, want, scope);
    let cost = ready.map_or(u64::MAX, |place| place.cost);
    let elsewhere = state.streams.pending_for(want.reuser) + state.deferred.bytes();
    // Memory that is pending on other streams may spare the request new pages.
    if cost > 0 && elsewhere > 0 && state.may_wait() {
        if !core::mem::replace(&mut progress.has_polled, true) {
            return Ok(Step::Poll);
        }
        let peak_live = state.counters.peak_live_bytes;
        if progress.waits_left > 0 && policy.waits_for(elsewhere, state.deferred.blocks(), peak_live) {
            if let Some(stream) = blocks::deferring_stream(state, want.reuser) {
                progress.waits_left -= 1;
                return Ok(Step::WaitForStream(stream));
            }
            let pending = search::best_candidate(state, want, Scope { includes_pending: true, ..scope });
            if let Some(place) = pending.filter(|place| place.cost < cost) {
                return Ok(Step::WaitAndMap(place));
            }
        }
    }
    Ok(ready.map_or(Step::AddRegion, step_to))
}

/// Gives `range` of `hole` to the request. It must be backed, and the request ordered after its pending ranges.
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
    let took_pending = state.consume_claim(id);
    debug_assert!(!took_pending || want.reuser != NO_STREAM);
    state.space.nodes[id].role = Role::OWNED;
    let Some(block) = extended else {
        blocks::init(state, id, &want.request, want.stream, took_pending);
        return Ok(state.space.handle(id));
    };
    state.space.edit().fuse(block);
    state.counters.add_live(0, range.len);
    blocks::set_size(state, block, want.request.size, took_pending);
    Ok(state.space.handle(block))
}
