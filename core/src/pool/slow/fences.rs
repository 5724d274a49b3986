//! Learning how far streams have got, by polling and by waiting on the host. No stream is ever made to wait.
//!
//! One fence covers all of a stream's earlier frees, so as a rule none is recorded until memory is wanted.

use core::time::Duration;

use super::parts::{Locked, Parts};
use super::path::{Outcome, SlowPath, Stop};
use crate::deadline::Deadline;
use crate::sibling::Waited;
use crate::streams::{Name, StreamIndex, StreamPoint, Streams};
use crate::{Awaited, Backend, Capabilities, Error, Fault, Fence, Platform, Refusal, Stream};

/// The fences that frees may leave on one stream. Beyond them, the newest stands for several frees.
const MOST_FENCES_OF_FREES: u32 = 64;

/// Whether a fence has passed, from the backend.
type Seen<B> = Result<bool, Fault<<B as Backend>::Error>>;

/// Looks at the fences of the streams that memory is waiting for, in turn, except `skip`.
pub(crate) fn poll<B: Backend, P: Platform>(slow: &SlowPath<B, P>, skip: StreamIndex) -> Outcome<(), B> {
    let (pool, mut left) = (slow.pool, slow.pool.lock().streams().most_awaited());
    let next = || Some(pool.lock()).filter(|state| state.may_wait())?.streams_mut().next_awaited(&mut left);
    let streams = core::iter::from_fn(next).filter(|&stream| stream != skip);
    streams
        .take(slow.policy.streams_polled)
        .try_for_each(|stream| poll_stream(pool, stream, |streams| streams.is_awaited(stream)))
}

/// Looks whether `point` has passed, even if no freed memory is waiting for it.
pub(crate) fn poll_until<B: Backend, P: Platform>(pool: &Parts<B, P>, point: StreamPoint) -> Outcome<(), B> {
    poll_stream(pool, point.stream(), |streams| !streams.has_passed(point))
}

fn poll_stream<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
    is_wanted: impl Fn(&Streams) -> bool,
) -> Outcome<(), B> {
    unless_capturing(
        advance(pool, stream, is_wanted, false, |fence| pool.counted_backend().query(fence)),
        false,
    )
    .map(drop)
}

/// Gives each stream that memory is waiting for, and that `is_chosen`, one slice of time to finish.
pub(crate) fn wait_a_while<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_chosen: impl Fn(&Streams, StreamIndex) -> bool,
) -> Outcome<Waited, B> {
    let (pool, mut waited) = (slow.pool, Waited::default());
    let indices = pool.lock().streams().indices();
    for stream in indices {
        let state = pool.lock();
        let is_due = state.streams().is_awaited(stream) && !state.streams().is_owner(stream);
        if let Some(point) =
            state.streams().now(stream).filter(|_| is_due && is_chosen(state.streams(), stream))
        {
            drop(state);
            let is_wanted = |streams: &Streams| !streams.has_finished(point) && streams.is_awaited(stream);
            let finished = wait_up_to(slow, stream, Deadline::slice, is_wanted);
            let finished = unless_capturing(finished.map(Some), None)?;
            if finished == Some(false) {
                pool.lock().streams_mut().note_slow(stream);
            }
            waited.join(Waited { has_advanced: finished == Some(true), is_stalled: finished == Some(false) });
        }
    }
    Ok(waited)
}

/// Blocks until the work so far on `stream`, which is no owner, has finished or is no longer `wanted`.
pub(crate) fn wait_for_stream<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: StreamIndex,
    is_wanted: impl Fn(&Streams) -> bool,
) -> Outcome<(), B> {
    let Some(point) = slow.pool.lock().streams().now(stream) else { return Ok(()) };
    let is_wanted = |streams: &Streams| !streams.has_finished(point) && is_wanted(streams);
    while !wait_up_to(slow, stream, Deadline::whole, is_wanted)? {
        slow.deadline.may_block().then_some(()).ok_or(Refusal::TimedOut)?;
    }
    Ok(())
}

/// Blocks until the work so far on a stream that the pool does not know has finished.
pub(crate) fn wait_for_unknown<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    handle: Stream,
) -> Outcome<(), B> {
    let fence = slow.pool.counted_backend().record(handle)?;
    let mut seen = Ok(false);
    while matches!(seen, Ok(false)) && slow.deadline.may_block() {
        seen = wait_for_fence(slow, handle, fence, Deadline::whole);
    }
    slow.pool.backend.discard(fence);
    Ok(as_outcome::<B, _>(seen)?.then_some(()).ok_or(Refusal::TimedOut)?)
}

/// Releases the lock, and blocks until all the work of the device has finished.
pub(crate) fn quiesce<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<'_, P>,
) -> Outcome<(), B> {
    state.ensure_may_wait()?;
    if state.can(Capabilities::FENCES) {
        state.count_host_wait();
    }
    drop(state);
    as_outcome::<B, _>(pool.counted_backend().quiesce())
}

fn wait_up_to<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: StreamIndex,
    most: fn(&Deadline) -> Duration,
    is_wanted: impl Fn(&Streams) -> bool,
) -> Outcome<bool, B> {
    let pool = slow.pool;
    let Some(handle) = pool.lock().streams().handle(stream) else { return Ok(true) };
    advance(pool, stream, is_wanted, true, |fence| wait_for_fence(slow, handle, fence, most))
}

fn wait_for_fence<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    handle: Stream,
    fence: Fence,
    most: fn(&Deadline) -> Duration,
) -> Seen<B> {
    let (pool, most) = (slow.pool, most(&slow.deadline));
    slow.deadline.spend(&pool.platform, Awaited::Stream(handle), most, |slice| {
        pool.lock().count_host_wait();
        pool.counted_backend().wait(fence, slice)
    })
}

/// Has `look` at the kept fences of `stream`, oldest first, and then at a new one, for as long as they pass and more
/// `is_wanted`. Returns whether it got that far.
fn advance<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
    is_wanted: impl Fn(&Streams) -> bool,
    blocks: bool,
    mut look: impl FnMut(Fence) -> Seen<B>,
) -> Outcome<bool, B> {
    loop {
        let mut state = pool.lock();
        if !is_wanted(state.streams()) {
            return Ok(true);
        }
        state.ensure_may_wait()?;
        if let Some((fence, point)) = state.fences_mut().take_oldest(stream) {
            let is_known = state.streams().has_finished(point);
            drop(state);
            match settle(pool, fence, point, if is_known { Ok(true) } else { look(fence) }, true)? {
                true => continue,
                false => return Ok(false),
            }
        }
        // Another thread is looking at its fence.
        if state.streams().fences(stream) > 0 && !blocks {
            return Ok(false);
        }
        // A framework's stream may have been destroyed, so it gets no new fence. Nor can that thread be waited for: it may
        // need a lock that this one's caller holds, such as Python's.
        if state.streams().fences(stream) > 0 && state.has_undeclared_uses() {
            let point = state.streams_mut().close(stream);
            quiesce(pool, state)?;
            pool.lock().pass(point);
            return Ok(true);
        }
        let may_keep = !state.fences_mut().are_plenty();
        drop(state);
        let Some((fence, point)) = record(pool, stream)? else { return Ok(true) };
        return settle(pool, fence, point, look(fence), may_keep);
    }
}

/// Records the fences that the deferred blocks' declared uses lack. Later, a fence would also wait for whatever its stream
/// has been given since, which can be a receive, and a framework does not say when it destroys a stream.
///
/// A fence that cannot be recorded now is recorded by the next poll, which reports the error.
#[inline(never)]
pub(crate) fn record_for_uses<B: Backend, P: Platform>(slow: &SlowPath<B, P>) {
    let (pool, mut left) = (slow.pool, slow.pool.lock().streams().most_awaited());
    loop {
        let mut state = pool.lock();
        let Some(stream) = state.streams_mut().next_awaited(&mut left) else { return };
        if state.lacks_fence(stream) {
            drop(state);
            if let Ok(Some((fence, point))) = make_way(pool, stream).and_then(|()| record(pool, stream)) {
                let _ = settle(pool, fence, point, Ok(false), true);
            }
        }
    }
}

/// If `stream` has too many fences, drops the oldest if that has passed, and otherwise the newest.
fn make_way<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: StreamIndex) -> Outcome<(), B> {
    let mut state = pool.lock();
    let is_full = state.streams().fences(stream) >= MOST_FENCES_OF_FREES && state.may_wait();
    let Some((fence, point)) = is_full.then(|| state.fences_mut().take_oldest(stream)).flatten() else {
        return Ok(());
    };
    drop(state);
    if !settle(pool, fence, point, pool.counted_backend().query(fence), true)? {
        let newest = pool.lock().fences_mut().take_newest(stream);
        newest.map(|(fence, point)| settle(pool, fence, point, Ok(false), false)).transpose()?;
    }
    Ok(())
}

/// Forgets a stream whose work has finished, and returns once no thread of the pool can touch it any more.
pub(crate) fn forget<B: Backend, P: Platform>(pool: &Parts<B, P>, handle: Stream) -> Result<(), Refusal> {
    let mut state = pool.lock();
    state.ensure_open()?;
    let Some(stream) = state.streams().find(Name::Stream(handle)) else { return Ok(()) };
    if state.streams().private_zone(stream).is_some() {
        return Err(Refusal::Capturing);
    }
    state.streams_mut().forget(stream);
    state.release_deferred(stream);
    // This keeps the index from going to a new stream, whose fences must not be discarded below.
    let kept = state.fences_mut().take_oldest(stream);
    drop(state);
    if let Some((fence, point)) = kept {
        discard_kept(pool, stream);
        let _ = settle(pool, fence, point, Ok(false), false);
    }
    pool.deadline()
        .wait_until(&pool.platform, || (!pool.lock().streams().is_being_fenced(stream)).then_some(()))
}

pub(crate) fn discard_kept<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: StreamIndex) {
    for (fence, point) in core::iter::from_fn(|| pool.lock().fences_mut().take_oldest(stream)) {
        let _ = settle(pool, fence, point, Ok(false), false);
    }
}

/// Records a fence on `stream`, which the caller must [`settle`]. `None` for an owner, and for a stream that has been
/// retired.
fn record<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stream: StreamIndex,
) -> Outcome<Option<(Fence, StreamPoint)>, B> {
    let mut state = pool.lock();
    state.ensure_may_wait()?;
    let Some((handle, point)) = state.streams_mut().begin_fence(stream) else { return Ok(None) };
    drop(state);
    let fence = pool.counted_backend().record(handle);
    let mut state = pool.lock();
    let streams = state.streams_mut();
    streams.end_fence(stream);
    Ok(Some((fence.inspect_err(|_| streams.drop_fence(stream))?, point)))
}

/// Takes note of what was `seen` of a fence, and returns whether it has passed. If not, it is kept if it `may_be_kept`.
fn settle<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    fence: Fence,
    point: StreamPoint,
    seen: Seen<B>,
    may_be_kept: bool,
) -> Outcome<bool, B> {
    let mut state = pool.lock();
    if matches!(seen, Ok(true)) {
        state.pass(point);
    }
    let is_worth_keeping = may_be_kept && matches!(seen, Ok(false)) && !state.streams().has_finished(point);
    if !(is_worth_keeping && state.fences_mut().keep(fence, point)) {
        state.streams_mut().drop_fence(point.stream());
        drop(state);
        pool.backend.discard(fence);
    }
    as_outcome::<B, _>(seen)
}

/// A backend refuses a wait that would spoil a capture of which the pool was not told.
pub(crate) fn as_outcome<B: Backend, T>(waited: Result<T, Fault<B::Error>>) -> Outcome<T, B> {
    waited.map_err(
        |fault| if let Fault::Unsupported = fault { Refusal::Capturing.into() } else { fault.into() },
    )
}

/// A capture that another thread has just begun is no reason for a slow path to fail: it goes on without fences.
pub(crate) fn unless_capturing<T, E>(outcome: Result<T, Stop<E>>, instead: T) -> Result<T, Stop<E>> {
    match outcome {
        Err(Stop::Error(Error::Refused(Refusal::Capturing))) => Ok(instead),
        outcome => outcome,
    }
}
