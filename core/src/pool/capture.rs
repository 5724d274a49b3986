//! Graph capture, during which no pool of the device makes a wait, a query or an unmap.

use super::slow::policy::Effort;
use super::slow::{Locked, Outcome, Parts, Reach, SlowPath, fences, policy, waits};
use super::state::State;
use super::supply::{idle, pages, reclaim};
use crate::deadline::Deadline;
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform, PrivateSet, Refusal, Stream};

pub(crate) fn begin<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: Stream,
    set: PrivateSet,
) -> Result<(), Error<B::Error>> {
    let (state, deadline) = (pool.lock_started()?, &mut pool.deadline());
    state.ensure_running()?;
    let may_reuse = state.space().largest_fit(state.sets().zone_of(set)?) > 0;
    drop(state);
    pool.for_each_sibling(Reach::Device, |sibling| sibling.make_way_for_capture());
    let mut state = prepare(pool, pool.lock(), deadline, may_reuse)?;
    state.ensure_running()?;
    let (zone, index) = (state.sets().zone_of(set)?, state.register_own(Some(stream))?);
    if index == NO_STREAM {
        return Err(Refusal::Unsupported("a capture without streams").into());
    }
    if state.streams().private_zone(index).is_some() {
        return Err(Refusal::Capturing.into());
    }
    state.streams_mut().set_private_zone(index, Some(zone));
    Ok(forbid_waits(pool, state, deadline).or_else(|busy| end(pool, stream).and(Err(busy)))?)
}

pub(crate) fn end<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: Stream) -> Result<(), Refusal> {
    allow_waits(pool, |state| {
        let index = state.streams().find(state.own_name(stream)).ok_or(Refusal::NotCapturing)?;
        state.streams_mut().set_private_zone(index, None).map(drop).ok_or(Refusal::NotCapturing)
    })
}

/// Like [`begin`], with no stream or set. The capture may allocate from any pool of the device.
pub(crate) fn announce<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Result<(), Error<B::Error>> {
    let deadline = &mut pool.deadline();
    pool.lock_started()?.ensure_open()?;
    let mut has_siblings = false;
    pool.for_each_sibling(Reach::Device, |sibling| {
        sibling.prepare_for_capture(deadline);
        sibling.make_way_for_capture();
        has_siblings = true;
    });
    has_siblings.then(|| make_way(pool));
    let mut state = prepare_any_set(pool, deadline)?;
    state.announce_capture();
    Ok(forbid_waits(pool, state, deadline).or_else(|busy| retract(pool).and(Err(busy)))?)
}

pub(crate) fn retract<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Result<(), Refusal> {
    allow_waits(pool, State::retract_capture)
}

/// Counts a capture on the device, and releases the lock. A wait or an unmap that another thread has begun, in any pool,
/// must be over before the driver starts capturing.
fn forbid_waits<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: Locked<'_, P>,
    deadline: &mut Deadline,
) -> Result<(), Refusal> {
    let device = pool.budgets().device;
    device.count_captures(1);
    drop(state);
    let mut quiet = pool.lock_when_quiet(deadline).map(drop);
    pool.for_each_sibling(Reach::Device, |sibling| {
        quiet = quiet.and_then(|()| sibling.wait_until_quiet(deadline))
    });
    quiet.and_then(|()| deadline.wait_until(&pool.platform, || (!device.has_blocking_calls()).then_some(())))
}

/// Takes a capture off the device's count, if `forget` finds it among this pool's.
fn allow_waits<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    forget: impl FnOnce(&mut State) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    forget(&mut pool.lock())?;
    pool.budgets().device.count_captures(-1);
    catch_up(pool);
    pool.for_each_sibling(Reach::Device, |sibling| sibling.catch_up_after_capture());
    Ok(())
}

/// Does what a capture has put off, unless another is under way.
pub(crate) fn catch_up<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    fence_uses(pool);
    let mut state = pool.lock();
    let bytes = if state.may_give_back() { state.take_to_return() } else { 0 };
    if bytes > 0 {
        // A backend that keeps failing will fail an allocation or a trim too.
        let _ = reclaim::release_idle(&mut SlowPath::begin(pool, state, Deadline::OVER), bytes);
    }
}

/// Before a capture in a sibling, which cannot ask for it later: gives up the pool's idle memory, if that is more than the
/// device has free.
pub(crate) fn make_way<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    let mut state = pool.lock();
    let idle = if state.may_give_back() { state.idle_bytes() + state.deferred_bytes() } else { 0 };
    if idle > 0 {
        let mut slow = SlowPath::begin(pool, state, Deadline::OVER);
        slow.set_effort(Effort::Headroom);
        if pages::room_for_siblings(&slow, idle) < idle {
            let _ = fences::poll(&slow, NO_STREAM).and_then(|()| reclaim::release_idle(&mut slow, idle));
        }
    }
}

/// In a framework's pool, records the fences that freed blocks lack, unless a capture forbids it.
#[inline(never)]
pub(crate) fn fence_uses<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    let state = pool.lock();
    if state.has_undeclared_uses() && state.may_give_back() {
        fences::record_for_uses(&SlowPath::begin(pool, state, Deadline::OVER));
    }
}

/// [Prepares](prepare) for a capture into any of the pool's sets.
pub(crate) fn prepare_any_set<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    deadline: &mut Deadline,
) -> Result<Locked<'a, P>, Error<B::Error>> {
    let state = pool.lock();
    let has_sets = !state.sets().all_released();
    prepare(pool, state, deadline, has_sets)
}

/// Does what the pool cannot do once a capture has begun.
fn prepare<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    state: Locked<'a, P>,
    deadline: &mut Deadline,
    set_has_memory: bool,
) -> Result<Locked<'a, P>, Error<B::Error>> {
    if !state.may_give_back() {
        return Ok(state);
    }
    let may_reuse = set_has_memory || policy::sets_borrow(&state);
    SlowPath::run(pool, state, deadline, |slow| {
        // Freed memory can serve the capture only if it is seen to be ready now.
        may_reuse.then(|| fences::poll(slow, NO_STREAM).and_then(|()| wait_if_short(slow))).transpose()?;
        // Otherwise each capture would add a region while those lie idle. It can do without their release, though.
        let _ = reclaim::release_regions(slow, idle::find_vacated_region);
        let _ = reclaim::release_regions(slow, idle::find_freed_own_region);
        Ok(())
    })?;
    Ok(pool.lock())
}

/// Where most of what the capture could have is still pending, it would run out of memory with no way to wait. So this
/// waits beforehand, but not for a stream that is slow. A framework's own allocator does not, and its programs know that.
fn wait_if_short<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let state = slow.pool.lock();
    let abandoned = if state.sets().any_abandoned() { state.bytes_kept_by_sets() } else { 0 };
    let (pending, may_wait) = (state.pending_bytes() + abandoned, !state.has_undeclared_uses());
    drop(state);
    if !may_wait || pending == 0 || pending <= pages::room(slow, pending) {
        return Ok(());
    }
    let is_stalled = fences::wait_a_while(slow, |_, _| true)?.is_stalled;
    if !is_stalled && waits::needs_grace(&slow.pool.lock()) {
        waits::has_finished(waits::wait_for_device(slow))?;
    }
    Ok(())
}
