//! Learning how far streams have got: polling, waiting on the host, and waiting on the device.
//!
//! One fence covers all of a stream's earlier frees, so none is recorded until memory is wanted.

use super::blocks::release_deferred;
use super::parts::Parts;
use super::slow::{Outcome, SlowPath, Stop};
use crate::platform::Deadline;
use crate::streams::{NO_STREAM, StreamIndex, StreamPoint, Streams};
use crate::{Backend, Capabilities, Error, Fault, Fence, Platform, Refusal, Stream};

/// Looks at the fences of the streams that memory is waiting for, in turn, except `skip`.
pub(super) fn poll<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, skip: StreamIndex) -> Outcome<(), B> {
    poll_streams(slow.pool, skip, slow.policy.streams_polled)
}

fn poll_streams<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    skip: StreamIndex,
    most: usize,
) -> Outcome<(), B> {
    let mut left = pool.lock().streams.most_awaited();
    let next = || Some(pool.lock()).filter(|state| state.may_wait())?.streams.next_awaited(&mut left);
    let mut streams = core::iter::from_fn(next).filter(|&stream| stream != skip).take(most);
    streams.try_for_each(|stream| poll_stream(pool, stream, |streams| streams.is_awaited(stream)))
}

/// Looks whether `point` has passed, even if no freed memory is waiting for it.
pub(super) fn poll_until<B: Backend, P: Platform>(pool: &Parts<B, P>, point: StreamPoint) -> Outcome<(), B> {
    poll_stream(pool, point.stream(), |streams| !streams.has_passed(point))
}

/// Blocks the host on `stream`, if the slow path still may. Returns whether the stream's work so far has finished.
pub(super) fn wait_on_host<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: StreamIndex,
) -> Outcome<bool, B> {
    if !slow.deadline.may_block() {
        return Ok(false);
    }
    let finished = unless_capturing(block_on(slow, stream), false)?;
    if !slow.deadline.may_block() {
        // Other streams had all that time to finish.
        poll_streams(slow.pool, NO_STREAM, usize::MAX)?;
    }
    Ok(finished)
}

/// Waits for the streams that memory is waiting for, or for `all` streams. Returns whether they finished.
pub(super) fn wait_for_all<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    all: bool,
) -> Outcome<bool, B> {
    wait_for_each(slow, |streams, stream| {
        streams.is_awaited(stream) || all && streams.handle(stream).is_some()
    })
}

/// Waits for the streams that memory is waiting for, except those that are still stalled.
pub(super) fn wait_unless_stalled<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<bool, B> {
    poll_streams(slow.pool, NO_STREAM, usize::MAX)?;
    wait_for_each(slow, |streams, stream| streams.is_awaited(stream) && !streams.is_stalled(stream))
}

fn wait_for_each<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_wanted: impl Fn(&Streams, StreamIndex) -> bool,
) -> Outcome<bool, B> {
    let (pool, mut finished) = (slow.pool, true);
    let indices = pool.lock().streams.indices();
    for stream in indices {
        let is_wanted = is_wanted(&pool.lock().streams, stream);
        finished &= !is_wanted || wait_on_host(slow, stream)?;
    }
    Ok(finished)
}

/// Waits for all work that could touch live memory, that of streams unknown to the pool included.
pub(super) fn drain<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    match wait_for_all(slow, true)? {
        true => Ok(slow.pool.driver().quiesce()?),
        // Only a capture that another thread has begun cuts a wait short.
        false if slow.deadline.may_block() => Err(Refusal::Capturing.into()),
        false => Err(Refusal::TimedOut.into()),
    }
}

/// Orders `reuser` after the work on `stream` so far: on the device if it can, else on the host. Returns whether it did.
pub(super) fn order_after<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: StreamIndex,
    reuser: StreamIndex,
) -> Outcome<bool, B> {
    if slow.policy.avoids_stalled && slow.pool.lock().streams.is_stalled(stream) {
        return Ok(false);
    }
    Ok(unless_capturing(wait_on_device(slow.pool, stream, reuser), false)? || wait_on_host(slow, stream)?)
}

/// Returns `false` if `reuser` may not, or cannot, be made to wait for `stream`.
fn wait_on_device<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
    reuser: StreamIndex,
) -> Outcome<bool, B> {
    let state = pool.lock();
    let is_allowed = pool.config.device_waits && state.can(Capabilities::STREAM_WAIT);
    let Some(waiter) = state.streams.handle(reuser).filter(|_| is_allowed) else { return Ok(false) };
    drop(state);
    let Some((fence, point)) = record(pool, stream)? else { return Ok(true) };
    let queued = pool.driver().stream_wait(waiter, fence);
    pool.backend.discard(fence);
    if matches!(queued, Err(Fault::Unsupported)) {
        return Ok(false);
    }
    queued?;
    let mut state = pool.lock();
    state.counters.device_waits += 1;
    state.streams.note_wait(reuser, point);
    release_deferred(&mut state, stream, reuser);
    Ok(true)
}

/// Blocks the host until the work on `handle` so far has finished. A stream that the pool does not know is waited for
/// only if `even_unknown`, and stays unknown.
pub(super) fn synchronize<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    handle: Stream,
    even_unknown: bool,
    deadline: &mut Deadline,
) -> Result<(), Error<B::Error>> {
    let mut state = pool.lock_started()?;
    state.ensure_open()?;
    let known = state.streams.find(handle);
    if known.is_none() && !(even_unknown && state.can(Capabilities::FENCES)) {
        return Ok(());
    }
    state.ensure_may_wait()?;
    let finished = SlowPath::run(pool, state, deadline, |slow| match known {
        Some(stream) => block_on(slow, stream),
        None => wait_out(slow, pool.driver().record(handle)?),
    });
    finished?.then_some(()).ok_or(Refusal::TimedOut.into())
}

/// Forgets a stream whose work has finished, and returns once no thread of the pool can touch it any more.
pub(super) fn forget<B: Backend, P: Platform>(pool: &Parts<B, P>, handle: Stream) -> Result<(), Refusal> {
    let mut state = pool.lock();
    state.ensure_open()?;
    let Some(stream) = state.streams.find(handle) else { return Ok(()) };
    if state.is_capturing() && state.streams.private_zone(stream).is_some() {
        return Err(Refusal::Capturing);
    }
    state.streams.forget(stream);
    release_deferred(&mut state, stream, NO_STREAM);
    drop(state);
    pool.deadline()
        .wait_until(&pool.platform, || (!pool.lock().streams.is_being_fenced(stream)).then_some(()))?;
    discard_kept_fence(pool, stream);
    Ok(())
}

pub(super) fn discard_kept_fence<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: StreamIndex) {
    let kept = pool.lock().streams.take_fence(stream);
    kept.inspect(|&(fence, _)| pool.backend.discard(fence));
}

/// Records a fence on `stream`. `None` if the stream has been retired, so that all its work has finished.
fn record<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
) -> Outcome<Option<(Fence, StreamPoint)>, B> {
    let mut state = pool.lock();
    state.ensure_may_wait()?;
    let Some((handle, point)) = state.streams.begin_fence(stream) else { return Ok(None) };
    drop(state);
    let fence = pool.driver().record(handle);
    pool.lock().streams.end_fence(stream);
    Ok(Some((fence?, point)))
}

fn note_passed<B: Backend, P: Platform>(pool: &Parts<B, P>, point: StreamPoint) {
    let mut state = pool.lock();
    state.streams.pass(point);
    release_deferred(&mut state, point.stream(), NO_STREAM);
}

/// Returns whether the fence has passed. If not, it is kept for the next poll.
fn query<B: Backend, P: Platform>(pool: &Parts<B, P>, fence: Fence, point: StreamPoint) -> Outcome<bool, B> {
    let is_known = pool.lock().streams.has_passed(point);
    let passed = if is_known { Ok(true) } else { pool.driver().query(fence) };
    if !(matches!(passed, Ok(false)) && pool.lock().streams.keep_fence(fence, point)) {
        pool.backend.discard(fence);
    }
    Ok(passed?.then(|| note_passed(pool, point)).is_some())
}

/// Queries the stream's kept fence. If that has passed and more `is_wanted`, records and queries another.
fn poll_stream<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
    is_wanted: impl Fn(&Streams) -> bool,
) -> Outcome<(), B> {
    let kept = pool.lock().streams.take_fence(stream);
    let has_caught_up = kept.map_or(Ok(true), |(fence, point)| query(pool, fence, point))?;
    if has_caught_up && is_wanted(&pool.lock().streams) {
        let recorded = unless_capturing(record(pool, stream), None)?;
        recorded.map(|(fence, point)| query(pool, fence, point)).transpose()?;
    }
    Ok(())
}

/// Blocks until the work on `stream` so far has finished (`true`) or the timeout is over.
fn block_on<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, stream: StreamIndex) -> Outcome<bool, B> {
    let Some((fence, point)) = record(slow.pool, stream)? else { return Ok(true) };
    let finished = wait_out(slow, fence)?;
    if finished {
        note_passed(slow.pool, point)
    } else {
        slow.pool.lock().streams.note_stall(stream)
    }
    Ok(finished)
}

fn wait_out<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, fence: Fence) -> Outcome<bool, B> {
    let pool = slow.pool;
    pool.lock().counters.host_waits += 1;
    let passed = slow.deadline.spend(&pool.platform, |left| pool.driver().wait(fence, left));
    pool.backend.discard(fence);
    Ok(passed?)
}

/// A capture that another thread has just begun is no reason for a slow path to fail: it goes on without fences.
fn unless_capturing<T, E>(outcome: Result<T, Stop<E>>, instead: T) -> Result<T, Stop<E>> {
    match outcome {
        Err(Stop::Error(Error::Refused(Refusal::Capturing))) => Ok(instead),
        outcome => outcome,
    }
}
