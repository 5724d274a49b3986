//! Graph capture, during which the pool makes no wait, query or unmap.

use super::parts::{Locked, Parts};
use super::slow::{Outcome, SlowPath};
use super::state::Phase;
use super::{fences, idle, reclaim, supply, waits};
use crate::deadline::Deadline;
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform, PrivateSet, Refusal, Stream};

pub(super) fn begin<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: Stream,
    set: PrivateSet,
) -> Result<(), Error<B::Error>> {
    let (mut state, deadline) = (pool.lock_started()?, &mut pool.deadline());
    state.ensure_running()?;
    let zone = state.sets.zone_of(set)?;
    let may_reuse = state.space.largest_fit(zone) > 0 || state.stitches();
    state = prepare(pool, state, deadline, may_reuse)?;
    state.ensure_running()?;
    let (zone, index) = (state.sets.zone_of(set)?, state.register_own(Some(stream))?);
    if index == NO_STREAM {
        return Err(Refusal::Unsupported("a capture without streams").into());
    }
    if state.streams.private_zone(index).is_some() {
        return Err(Refusal::Capturing.into());
    }
    state.streams.set_private_zone(index, Some(zone));
    drop(state);
    // A wait or unmap that another thread has begun must be over before the driver starts capturing.
    Ok(pool.lock_when_quiet(deadline).map(drop).or_else(|busy| end(pool, stream).and(Err(busy)))?)
}

pub(super) fn end<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: Stream) -> Result<(), Refusal> {
    let mut state = pool.lock();
    let name = state.own_name(stream);
    let index = state.streams.find(name).ok_or(Refusal::NotCapturing)?;
    state.streams.set_private_zone(index, None).ok_or(Refusal::NotCapturing)?;
    fence_uses(pool, state);
    Ok(())
}

/// Like [`begin`], with no stream or set.
pub(super) fn announce<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Result<(), Error<B::Error>> {
    let (state, deadline) = (pool.lock_started()?, &mut pool.deadline());
    state.ensure_open()?;
    let may_reuse = !state.sets.all_released() || state.stitches();
    prepare(pool, state, deadline, may_reuse)?.captures += 1;
    Ok(pool.lock_when_quiet(deadline).map(drop).or_else(|busy| retract(pool).and(Err(busy)))?)
}

pub(super) fn retract<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Result<(), Refusal> {
    let mut state = pool.lock();
    state.captures = state.captures.checked_sub(1).ok_or(Refusal::NotCapturing)?;
    fence_uses(pool, state);
    Ok(())
}

/// Releases the lock. In a framework's pool it first records the fences that freed blocks lack, unless a capture forbids it.
pub(super) fn fence_uses<B: Backend, P: Platform>(pool: &Parts<B, P>, state: Locked<'_, P>) {
    if state.has_undeclared_uses && state.phase == Phase::Running && state.may_wait() {
        fences::record_for_uses(&SlowPath::begin(pool, state, Deadline::OVER));
    }
}

/// Does what the pool cannot do once a capture has begun.
fn prepare<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    state: Locked<'a, P>,
    deadline: &mut Deadline,
    may_reuse: bool,
) -> Result<Locked<'a, P>, Error<B::Error>> {
    if !state.may_wait() || state.phase != Phase::Running {
        return Ok(state);
    }
    SlowPath::run(pool, state, deadline, |slow| {
        // Freed memory can serve the capture only if it is seen to be ready now.
        may_reuse.then(|| fences::poll(slow, NO_STREAM).and_then(|()| wait_if_short(slow))).transpose()?;
        // Otherwise each capture would add a region while those lie idle. It can do without their release, though.
        let _ = reclaim::release_regions(slow, idle::find_vacated_region);
        Ok(())
    })?;
    Ok(pool.lock())
}

/// Where most of what the capture could have is still pending, it would run out of memory with no way to wait. So this
/// waits beforehand, but not for a stream that is slow. A framework's own allocator does not, and its programs know that.
fn wait_if_short<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let state = slow.pool.lock();
    let abandoned = if state.sets.any_abandoned() { state.bytes_kept_by_sets() } else { 0 };
    let (pending, may_wait) = (state.pending_bytes() + abandoned, !state.has_undeclared_uses);
    drop(state);
    if !may_wait || pending == 0 || pending <= supply::room(slow, pending) {
        return Ok(());
    }
    let is_stalled = fences::wait_a_while(slow, |_, _| true)?.is_stalled;
    if !is_stalled && waits::needs_grace(&slow.pool.lock()) {
        waits::has_finished(waits::wait_for_device(slow))?;
    }
    Ok(())
}
