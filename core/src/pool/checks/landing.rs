//! Poison that is queued on a stream: seeing it land, and waiting for it.
//!
//! The fences here are the quarantine's own. An epoch would not do, since the program can say that a stream has finished
//! without knowing of our fills.

use core::time::Duration;

use super::zones;
use crate::deadline::Deadline;
use crate::pool::slow::{Outcome, SlowPath, Stop, fences};
use crate::pool::state::{Batch, List, State};
use crate::streams::StreamIndex;
use crate::{Awaited, Backend, Error, Fence, Moment, Platform, Refusal, Stream};

/// An operator that takes longer may be waiting for a peer, which may be waiting for this thread.
pub(super) const LONGEST_OPERATOR: Duration = Duration::from_secs(2);
/// Likewise, for all the work that is queued.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);

/// Whether a brief wait for the stream is of no use.
fn is_slow(batches: &[Batch], stream: Stream) -> bool {
    batches.iter().any(|batch| (batch.is_slow || batch.fence.is_none()) && batch.stream == stream)
}

/// Whether `stream` is to get no more poison: the landing blocks have used up their `budget`, and a wait was of no use.
pub(super) fn is_stalled(state: &State, stream: StreamIndex, budget: u64) -> bool {
    let ledger = state.ledger();
    let is_behind = |stream| is_slow(&ledger.batches, stream);
    state.streams().handle(stream).is_some_and(is_behind) && ledger.landing_bytes() > budget
}

/// Looks at each stream's fences, oldest first, as far as they have passed.
pub(super) fn land_finished<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, mut behind) = (slow.pool, heapless::Vec::<Stream, 16>::new());
    loop {
        let is_next = |_: &[Batch], batch: &Batch| batch.fence.is_some() && !behind.contains(&batch.stream);
        let Some(batch) = pool.lock().ledger_mut().take_batch(is_next) else { return Ok(()) };
        let seen = batch.fence.map_or(Ok(false), |fence| pool.counted_backend().query(fence));
        if matches!(seen, Ok(true)) {
            land(slow, batch);
            continue;
        }
        pool.lock().ledger_mut().put_back(batch);
        if seen.map(|_| behind.push(batch.stream).is_err())? {
            return Ok(());
        }
    }
}

/// The work before the fence of a taken `batch` has finished.
fn land<B: Backend, P: Platform>(slow: &SlowPath<B, P>, batch: Batch) {
    let pool = slow.pool;
    batch.fence.inspect(|&fence| pool.backend.discard(fence));
    let mut state = pool.lock();
    let mut blocks = state.ledger_mut().remove_batch(batch);
    while let Some(slot) = state.ledger().pop_from(&mut blocks) {
        if state.ledger().records[slot].is_landing {
            zones::inspect(pool, state, slot, false, Moment::AfterFree);
            state = pool.lock();
            state.rest_if(slot, (false, true));
        } else {
            // The backend queues no fills, so it is poisoned like any block whose work has finished.
            let ledger = state.ledger_mut();
            ledger.records[slot].point = None;
            ledger.waiting = ledger.append(ledger.waiting, slot);
        }
    }
}

/// Gives a taken `batch` up to `most` to land. Otherwise it is put back as slow.
fn wait_for<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    batch: Batch,
    most: Duration,
) -> Outcome<(), B> {
    let pool = slow.pool;
    let mut wait = |fence: Fence| {
        pool.lock().count_host_wait();
        let wait = |slice| pool.counted_backend().wait(fence, slice);
        fences::as_outcome::<B, _>(slow.deadline.spend(
            &pool.platform,
            Awaited::Stream(batch.stream),
            most,
            wait,
        ))
    };
    let seen = batch.fence.map_or_else(|| fences::quiesce(pool, pool.lock()).map(|()| true), &mut wait);
    match seen {
        Ok(true) => land(slow, batch),
        _ => pool.lock().ledger_mut().put_back(Batch { is_slow: true, ..batch }),
    }
    seen.map(drop)
}

/// While it `is_wanted`, waits for the poison that is on its way, and gives each batch `most` of the time. A stream that does not
/// get on is then passed over, since it may be waiting for this very thread.
pub(super) fn wait_while<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_wanted: impl Fn(&State) -> bool,
    most: impl Fn(&Deadline) -> Duration,
) -> Outcome<(), B> {
    let count = slow.pool.lock().ledger().batches.len();
    for _ in 0..count {
        let next = Some(slow.pool.lock())
            .filter(|state| slow.deadline.may_block() && is_wanted(state))
            .and_then(|mut state| state.ledger_mut().take_batch(|all, batch| !is_slow(all, batch.stream)));
        let Some(batch) = next else { break };
        wait_for(slow, batch, most(&slow.deadline))?;
    }
    Ok(())
}

/// Waits likewise for all of that poison, with only a moment for each batch.
pub(super) fn wait_briefly<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    wait_while(slow, |_| true, Deadline::slice)
}

/// Waits likewise for all the work so far on `stream`.
pub(super) fn wait_for_stream<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: Stream,
) -> Outcome<(), B> {
    let pool = slow.pool;
    land_finished(slow)?;
    if is_slow(&pool.lock().ledger().batches, stream) {
        return Ok(());
    }
    let fence = pool.counted_backend().record(stream)?;
    let added =
        pool.lock().ledger_mut().add_batch(Batch { is_taken: true, ..Batch::new(stream, Some(fence)) });
    wait_for(slow, added.inspect_err(|_| pool.backend.discard(fence))?, LONGEST_OPERATOR)
}

/// Waits, for as long as it takes, for the `chosen` batches so far. That includes those that other threads are waiting for.
pub(super) fn wait_for_poison<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_chosen: impl Fn(&Batch) -> bool,
) -> Outcome<(), B> {
    let (pool, last) = (slow.pool, slow.pool.lock().ledger().last_batch);
    let is_wanted = |batch: &Batch| batch.serial <= last && is_chosen(batch);
    let take = || {
        let mut state = pool.lock();
        let taken = state.ledger_mut().take_batch(|_, batch| is_wanted(batch));
        (taken.is_some() || !state.ledger().batches.iter().any(is_wanted)).then_some(taken)
    };
    while let Some(batch) = slow.wait_for_threads(take).map_err(|_| Refusal::TimedOut)? {
        wait_for(slow, batch, slow.deadline.whole())?;
        slow.deadline.may_block().then_some(()).ok_or(Refusal::TimedOut)?;
    }
    Ok(())
}

/// Waits for the landing blocks, because a request cannot do without their memory.
///
/// A stream that outlasts the wait may be waiting for this very thread, so its blocks go as they are, and no poison is queued
/// again. That is safe for any stream that is ordered after the next block's allocation. A framework's streams need not be,
/// so there the wait has no end.
pub(super) fn wait_or_abandon<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, wait) = (slow.pool, |slow: &mut SlowPath<B, P>| wait_for_poison(slow, |it| it.blocks.len > 0));
    if pool.lock().has_undeclared_uses() {
        return wait(slow);
    }
    match slow.for_at_most(LONGEST_BACKLOG, wait) {
        Err(Stop::Error(Error::Refused(Refusal::TimedOut))) => land_finished(slow)?,
        waited => return waited,
    }
    let take = || pool.lock().ledger_mut().abandon_batch();
    core::iter::from_fn(take).for_each(|blocks| let_go(slow, blocks));
    Ok(())
}

/// Ends the quarantine of landing `blocks`, as memory that is pending on all their stream's work so far.
fn let_go<B: Backend, P: Platform>(slow: &SlowPath<B, P>, mut blocks: List) {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    while let Some(slot) = state.ledger().pop_from(&mut blocks) {
        zones::inspect(pool, state, slot, false, Moment::AfterFree);
        state = pool.lock();
        let point = state.ledger().records[slot].point.and_then(|point| state.streams().now(point.stream()));
        state.ledger_mut().records[slot].point = point;
        state.discharge(slot);
    }
}
