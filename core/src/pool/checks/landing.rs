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
        let Some(batch) = pool.lock().ledger_mut().begin_asking(is_next) else { return Ok(()) };
        let seen = batch.fence.map_or(Ok(false), |fence| pool.counted_backend().query(fence));
        end_asking(slow, batch, matches!(seen, Ok(true)));
        if !seen? && behind.push(batch.stream).is_err() {
            return Ok(());
        }
    }
}

/// Moves the blocks of `batch` on, if it `has_landed` and no other thread has done so.
fn end_asking<B: Backend, P: Platform>(slow: &SlowPath<B, P>, batch: Batch, has_landed: bool) {
    let pool = slow.pool;
    let (mut blocks, fence) = pool.lock().ledger_mut().end_asking(batch, has_landed);
    fence.inspect(|&fence| pool.backend.discard(fence));
    let mut state = pool.lock();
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

/// Gives `batch`, which this thread is asking about, up to `most` to land. Otherwise it counts as slow.
fn wait_for<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut batch: Batch,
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
    batch.is_slow = true;
    end_asking(slow, batch, matches!(seen, Ok(true)));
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
            .and_then(|mut state| state.ledger_mut().begin_asking(|all, batch| !is_slow(all, batch.stream)));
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
    let added = pool.lock().ledger_mut().add_batch(Batch::new(stream, Some(fence), List::default(), 0));
    let serial = added.inspect_err(|_| pool.backend.discard(fence))?;
    let batch = pool.lock().ledger_mut().begin_asking(|_, batch| batch.serial == serial);
    batch.map_or(Ok(()), |batch| wait_for(slow, batch, LONGEST_OPERATOR))
}

/// Waits, for as long as it takes, for the `chosen` batches so far.
pub(super) fn wait_for_poison<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_chosen: impl Fn(&Batch) -> bool,
) -> Outcome<(), B> {
    let (pool, last) = (slow.pool, slow.pool.lock().ledger().last_batch);
    let next = || pool.lock().ledger_mut().begin_asking(|_, batch| batch.serial <= last && is_chosen(batch));
    for batch in core::iter::from_fn(next) {
        wait_for(slow, batch, slow.deadline.whole())?;
        slow.deadline.may_block().then_some(()).ok_or(Refusal::TimedOut)?;
    }
    Ok(())
}

/// Waits likewise for the landing blocks. A batch that has none keeps no memory, and its stream may be waiting for this thread.
pub(super) fn wait_for_blocks<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    wait_for_poison(slow, |batch| batch.blocks.len > 0)
}

/// Waits for the landing blocks, because a request cannot do without their memory.
///
/// A stream that outlasts the wait may be waiting for this very thread, so its blocks go as they are, and no poison is queued
/// again. That is safe for any stream that is ordered after the next block's allocation. A framework's streams need not be,
/// so there the wait has no end.
pub(super) fn wait_or_abandon<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, last) = (slow.pool, slow.pool.lock().ledger().last_batch);
    if pool.lock().has_undeclared_uses() {
        return wait_for_blocks(slow);
    }
    // With no fence it would take a wait for the whole device, which cannot be cut short.
    let is_awaited = |batch: &Batch| batch.blocks.len > 0 && batch.fence.is_some();
    match slow.for_at_most(LONGEST_BACKLOG, |slow| wait_for_poison(slow, is_awaited)) {
        Err(Stop::Error(Error::Refused(Refusal::TimedOut))) => land_finished(slow)?,
        waited => waited?,
    }
    let take = || pool.lock().ledger_mut().abandon_batch(last);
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
