//! Graph capture, during which the pool makes no wait, query or unmap.

use super::node::LARGE_ZONE;
use super::parts::{Locked, Parts};
use super::sets::SetState;
use super::slow::{Outcome, SlowPath};
use super::state::Phase;
use super::{fences, idle, reclaim};
use crate::platform::Deadline;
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
    let (zone, index) = (state.sets.zone_of(set)?, state.register(Some(stream))?);
    if index == NO_STREAM || pool.config.isolate_streams {
        return Err(Refusal::Unsupported("a capture without streams, or with isolated ones").into());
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
    let index = state.streams.find(stream).filter(|_| state.is_capturing());
    index.and_then(|index| state.streams.set_private_zone(index, None)).map(drop).ok_or(Refusal::NotCapturing)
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
    Ok(())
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
        release_abandoned(slow);
        // Otherwise each capture would add a region while those lie idle. It can do without their release, though.
        let _ = reclaim::release_regions(slow, idle::find_vacated_region);
        // Freed memory can serve the capture only if it is seen to be ready now.
        may_reuse.then(|| fences::wait_unless_stalled(slow)).transpose()
    })?;
    Ok(pool.lock())
}

/// Waits for the graphs of `set`, whose state is `from`, and gives its memory to the rest of the pool.
pub(super) fn release<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    set: PrivateSet,
    from: SetState,
) -> Outcome<(), B> {
    fences::drain(slow)?;
    let mut state = slow.pool.lock();
    state.ensure_may_wait()?;
    state.space.add_zone(LARGE_ZONE)?;
    let zone = state.sets.change(set, from, SetState::Released)?;
    state.make_public(zone);
    Ok(())
}

/// Releases the abandoned sets, as far as that works now. The rest wait for the next chance.
pub(super) fn release_abandoned<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) {
    loop {
        let state = slow.pool.lock();
        let next = state.sets.find(SetState::Abandoned).filter(|_| state.may_wait());
        drop(state);
        if next.is_none_or(|set| release(slow, set, SetState::Abandoned).is_err()) {
            return;
        }
    }
}
