//! Serving a request out of what is ready, with no call to the backend, the platform or the table source.

use super::{plan, search};
use crate::pool::slow::ResolvedRequest;
use crate::pool::slow::policy::{Effort, Policy};
use crate::pool::state::{Phase, State};
use crate::pool::warm;
use crate::{Block, PoolConfig, Refusal, Request};

pub(crate) fn allocate(state: &mut State, config: &PoolConfig, request: Request) -> Result<Block, Refusal> {
    if let Some((block, _)) = warm::allocate(state, &request) {
        return Ok(block);
    }
    state.ensure_running()?;
    if request.is_exact || request.has_own_pages || request.set.is_some() {
        return Err(Refusal::Unsupported("own pages, a private set or a given address, without blocking"));
    }
    // Each of these could make a table grow, and the source of tables has a lock of its own.
    let is_public = |stream| state.streams().private_zone(stream).is_none();
    let is_prepared = state.phase() == Phase::Running
        && (request.is_declared || state.find_own(request.stream).is_some_and(is_public))
        && (!request.addressed || state.space().has_index())
        && state.has_room_for_cut();
    if !is_prepared || state.is_over_limit() {
        return Err(Refusal::WouldBlock);
    }
    let want = ResolvedRequest::new(state, request)?;
    let place = search::best_candidate(state, &want, &Policy::new(config, state, Effort::Normal), None);
    let place = place.filter(|place| place.missing == 0).ok_or(Refusal::WouldBlock)?;
    plan::occupy(state, &want, place.hole, place.range)
}
