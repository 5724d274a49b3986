//! Moving freed blocks through the quarantine: poisoning each as soon as that is safe, and reading it before it leaves.
//!
//! A block whose work has finished is poisoned at once, and one that is pending on a stream in that stream's order. One that
//! is pending on an owner may rightly be in use on any stream, so it waits for a grace period, or until it is
//! [overtaken](overtake).
//!
//! The fences here are the quarantine's own. An epoch would not do, since the program can say that a stream has finished
//! without knowing of our fills.

use core::time::Duration;

use super::zones::{self, POISON, Zones};
use crate::deadline::Deadline;
use crate::pool::slow::{Outcome, Parts, SlowPath, fences, waits};
use crate::pool::state::{Batch, List, Record, Slot, State};
use crate::streams::StreamIndex;
use crate::{Awaited, Backend, Fence, MemoryKind, Moment, Platform, Range, Refusal, Stream};

/// The quarantine keeps at most this share of the device or the limit, and at most these amounts.
const BUDGET_SHARE: u64 = 8;
const MOST_ON_DEVICE: u64 = 1 << 30;
const MOST_ON_HOST: u64 = 256 << 20;
const MOST_BLOCKS: u32 = 2048;
/// A block may be waiting for so many allocations whatever their size, so that it gets its chance to be overtaken.
const FEW_ALLOCATIONS: u64 = 4;
/// An operator that takes longer may be waiting for a peer, which may be waiting for this thread.
pub(super) const LONGEST_OPERATOR: Duration = Duration::from_secs(2);
/// Each batch takes an event, and a 310P has 1,023. With each eight that are landing, a new one must have a block more.
const MOST_BATCHES: usize = 256;
const BATCHES_PER_BLOCK: usize = 8;
/// PyTorch's allocator never gives the memory of a block up to this size to a larger one, or the other way round.
const LARGEST_SMALL_TENSOR: u64 = 1 << 20;

/// The most that freed blocks may keep. The landing ones may have as much again.
pub(super) fn budget<B: Backend, P: Platform>(pool: &Parts<B, P>, state: &State) -> u64 {
    let properties = state.properties();
    let fixed = (properties.kind == MemoryKind::Fixed).then(|| state.pages().held_bytes());
    let bounds = [state.ledger().capacity, pool.budgets().least_limit(), fixed].into_iter().flatten();
    let most = if properties.os_page > 0 { MOST_ON_HOST } else { MOST_ON_DEVICE };
    bounds.map(|bound| bound / BUDGET_SHARE).chain(pool.config.idle_budget).fold(most, u64::min)
}

pub(super) fn has_finished(state: &State, record: &Record) -> bool {
    record.point.is_none_or(|point| state.streams().has_passed(point))
}

/// The stream of the live block `later` has written to it. Without the quarantine that could have been the memory of a
/// block that the stream had freed before, so in a right program all other work on those is ordered by now.
pub(super) fn overtake(state: &mut State, later: Slot) {
    let Record { node, serial, story, .. } = state.ledger().records[later];
    let (owner, mut rest) = (state.node(node).block().stream, state.ledger().waiting);
    let is_small = |block: Range| block.len <= LARGEST_SMALL_TENSOR;
    while let Some(slot) = state.ledger().pop_from(&mut rest) {
        let record = &mut state.ledger_mut().records[slot];
        record.is_overtaken |= record.serial < serial
            && record.point.is_some_and(|point| point.stream() == owner)
            && is_small(record.story.block) == is_small(story.block);
    }
}

/// Moves each block as far as it can go without a wait. A framework's operator may be `running` on a stream, which is then
/// known to be alive.
pub(super) fn advance<B: Backend, P: Platform>(slow: &SlowPath<B, P>, running: Option<Stream>) {
    // The backend's next call for the program will fail likewise, and report it.
    let _ = land_finished(slow);
    let budget = settle_finished(slow, None);
    while queue_poison(slow, running, budget) {}
    shrink_to(slow, budget, FEW_ALLOCATIONS);
}

/// Lets every block go that has no poison on its way.
pub(super) fn empty<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> Outcome<(), B> {
    let landed = land_finished(slow);
    settle_finished(slow, Some(0));
    shrink_to(slow, 0, 0);
    landed
}

/// Lets the landing blocks of slow streams go too, as memory that is pending on all their stream's work so far.
pub(super) fn abandon_slow<B: Backend, P: Platform>(slow: &SlowPath<B, P>) {
    let pool = slow.pool;
    // The slow one goes last, since it marks the others.
    let take = || {
        let mut state = pool.lock();
        let batches = &mut state.ledger_mut().batches;
        batches
            .iter()
            .rposition(|batch| is_slow(batches, batch.stream))
            .and_then(|index| batches.remove(index))
    };
    for Batch { mut blocks, fence, .. } in core::iter::from_fn(take) {
        fence.inspect(|&fence| pool.backend.discard(fence));
        let mut state = pool.lock();
        while let Some(slot) = state.ledger().pop_from(&mut blocks) {
            zones::inspect(pool, state, slot, false, Moment::AfterFree);
            state = pool.lock();
            let point =
                state.ledger().records[slot].point.and_then(|point| state.streams().now(point.stream()));
            state.ledger_mut().records[slot].point = point;
            state.discharge(slot);
        }
    }
}

/// Checks and poisons the waiting blocks whose work has finished. Returns the budget, unless it is given `instead`.
fn settle_finished<B: Backend, P: Platform>(slow: &SlowPath<B, P>, instead: Option<u64>) -> u64 {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    let budget = instead.unwrap_or_else(|| budget(pool, &state));
    let mut finished = state.take_waiting(has_finished);
    while let Some(slot) = state.ledger().pop_from(&mut finished) {
        let record = state.ledger().records[slot];
        let (zones, may_rest) = (Zones::of(&state, &record), state.node(record.node).len <= budget);
        zones::inspect(pool, state, slot, false, Moment::AfterFree);
        let closed = pool.platform.inspector().filter(|_| may_rest).map(|inspector| zones.close(inspector));
        state = pool.lock();
        rest_if(&mut state, slot, closed.unwrap_or_default());
    }
    budget
}

/// Lets a block whose work has finished rest if it is sealed or poisoned, and otherwise go.
fn rest_if(state: &mut State, slot: Slot, (is_sealed, is_poisoned): (bool, bool)) {
    let ledger = state.ledger_mut();
    let record = &mut ledger.records[slot];
    (record.point, record.is_sealed, record.is_poisoned) = (None, is_sealed, is_poisoned);
    if is_sealed || is_poisoned {
        ledger.resting = ledger.append(ledger.resting, slot);
    } else {
        state.discharge(slot);
    }
}

/// Whether `stream` is to get no more poison: the landing blocks have used up their `budget`, and a wait was of no use.
pub(super) fn is_stalled(state: &State, stream: StreamIndex, budget: u64) -> bool {
    let ledger = state.ledger();
    let is_behind = |stream| is_slow(&ledger.batches, stream);
    state.streams().handle(stream).is_some_and(is_behind) && ledger.landing_bytes() > budget
}

/// The stream in whose order a waiting block may be poisoned now, if any.
fn stream_for(state: &State, record: &Record, running: Option<Stream>, budget: u64) -> Option<Stream> {
    let index = record.point.filter(|_| !has_finished(state, record))?.stream();
    let stream = state.streams().handle(index)?;
    // A framework does not say when it destroys a stream.
    let is_allowed = !state.has_undeclared_uses() || record.is_overtaken && running == Some(stream);
    (is_allowed && !is_stalled(state, index, budget)).then_some(stream)
}

/// Queues the poison of the waiting blocks of one stream, and a fence after it. Returns whether it did.
fn queue_poison<B: Backend, P: Platform>(
    slow: &SlowPath<B, P>,
    running: Option<Stream>,
    budget: u64,
) -> bool {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    let (view, ledger) = (&*state, state.ledger());
    let due = || {
        ledger.iter(ledger.waiting).filter_map(|(_, it)| Some((stream_for(view, it, running, budget)?, it)))
    };
    let Some((stream, point)) = due().next().and_then(|(stream, first)| Some((stream, first.point?))) else {
        return false;
    };
    let lens = due().filter(|&(other, _)| other == stream).map(|(_, it)| view.node(it.node).len);
    let (count, bytes) = lens.fold((0, 0), |(count, bytes), len| (count + 1, bytes + len));
    let batches = ledger.batches.len();
    let is_worth_a_fence = count > batches / BATCHES_PER_BLOCK || bytes >= budget / BUDGET_SHARE;
    if batches >= MOST_BATCHES || !is_worth_a_fence {
        return false;
    }
    let blocks =
        state.take_waiting(|state, record| stream_for(state, record, running, budget) == Some(stream));
    // This keeps another thread from retiring the stream meanwhile.
    let is_held = state.streams_mut().begin_fence(point.stream()).is_some();
    let mut rest = blocks;
    while let Some(slot) = state.ledger().pop_from(&mut rest) {
        let body = Zones::of(&state, &state.ledger().records[slot]).body;
        drop(state);
        let is_queued = pool.platform.inspector().is_some_and(|it| it.fill_on(body, POISON, stream));
        state = pool.lock();
        state.ledger_mut().records[slot].is_landing = is_queued;
    }
    drop(state);
    let fence = pool.counted_backend().record(stream).ok();
    let mut state = pool.lock();
    if is_held {
        state.streams_mut().end_fence(point.stream());
        state.streams_mut().drop_fence(point.stream());
    }
    // If the table has no room the blocks stay in quarantine for good, which is safe.
    let _ = state.ledger_mut().batches.push(Batch { blocks, bytes, stream, fence, is_slow: false });
    true
}

/// Looks at each stream's fences, oldest first, as far as they have passed.
fn land_finished<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, mut behind) = (slow.pool, heapless::Vec::<Stream, 16>::new());
    loop {
        let mut state = pool.lock();
        let batches = &mut state.ledger_mut().batches;
        let next = batches.iter().position(|batch| batch.fence.is_some() && !behind.contains(&batch.stream));
        let Some((index, batch)) = next.and_then(|index| Some((index, batches.remove(index)?))) else {
            return Ok(());
        };
        drop(state);
        let seen = batch.fence.map_or(Ok(false), |fence| pool.counted_backend().query(fence));
        if matches!(seen, Ok(true)) {
            land(slow, batch);
            continue;
        }
        let _ = pool.lock().ledger_mut().batches.insert(index, batch);
        if seen.map(|_| behind.push(batch.stream).is_err())? {
            return Ok(());
        }
    }
}

/// The work before the fence of `batch` has finished.
fn land<B: Backend, P: Platform>(slow: &SlowPath<B, P>, Batch { mut blocks, fence, .. }: Batch) {
    let pool = slow.pool;
    fence.inspect(|&fence| pool.backend.discard(fence));
    let mut state = pool.lock();
    while let Some(slot) = state.ledger().pop_from(&mut blocks) {
        if state.ledger().records[slot].is_landing {
            zones::inspect(pool, state, slot, false, Moment::AfterFree);
            state = pool.lock();
            rest_if(&mut state, slot, (false, true));
        } else {
            // The backend queues no fills, so it is poisoned like any block whose work has finished.
            let ledger = state.ledger_mut();
            ledger.records[slot].point = None;
            ledger.waiting = ledger.append(ledger.waiting, slot);
        }
    }
}

/// Checks the oldest blocks and lets them go: resting ones while they and the waiting ones exceed `budget`, and waiting ones
/// while those alone do.
///
/// A waiting block leaves with its work unfinished, so the next block there goes unchecked. But it costs nothing until new
/// ones need memory. So it stays for a `few` allocations and a budget's worth of them, and a burst of frees gets its poison.
/// Where it can be overtaken, the live blocks do not count, since they may be written at any moment.
fn shrink_to<B: Backend, P: Platform>(slow: &SlowPath<B, P>, budget: u64, few: u64) {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    let is_over = |state: &State| {
        let ledger = state.ledger();
        ledger.quarantined_bytes() - ledger.landing_bytes() > budget || ledger.resting.len > MOST_BLOCKS
    };
    while is_over(&state) {
        let Some(slot) = state.ledger_mut().pop(|ledger| &mut ledger.resting) else { break };
        let record = &state.ledger().records[slot];
        let sealed = record.is_sealed.then(|| Zones::of(&state, record).sealable).flatten();
        zones::inspect(pool, state, slot, true, Moment::AfterFree);
        // Pages that stay sealed can never serve again.
        let is_open = sealed.zip(pool.platform.inspector()).is_none_or(|(pages, it)| it.seal(pages, false));
        state = pool.lock();
        is_open.then(|| state.discharge(slot));
    }
    let (mut count, mut bytes) = (state.ledger().waiting.len, bytes_in(&state, state.ledger().waiting));
    let may_be_overtaken = few > 0 && state.has_undeclared_uses();
    let longest = budget + if may_be_overtaken { state.counters().block_bytes } else { 0 };
    let mut excess = state.take_waiting(|state, record| {
        let ledger = state.ledger();
        let is_old = ledger.serial - record.serial >= few
            && ledger.allocated_bytes.wrapping_sub(record.allocated_bytes) >= longest;
        let is_hopeless = record.point.is_some_and(|point| is_stalled(state, point.stream(), budget));
        let is_excess = is_old && bytes > budget || count > MOST_BLOCKS || is_hopeless;
        if is_excess {
            (count, bytes) = (count - 1, bytes - state.node(record.node).len);
        }
        is_excess
    });
    while let Some(slot) = state.ledger().pop_from(&mut excess) {
        zones::inspect(pool, state, slot, false, Moment::AfterFree);
        state = pool.lock();
        state.discharge(slot);
    }
}

fn bytes_in(state: &State, list: List) -> u64 {
    state.ledger().iter(list).map(|(_, record)| state.node(record.node).len).sum()
}

/// Gives `batch`, which is on no list, up to `most` to land, and returns whether it did. Otherwise it is kept as slow.
fn wait_for<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    batch: Batch,
    most: Duration,
) -> Outcome<bool, B> {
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
        // It was its stream's oldest, unless it has no blocks.
        _ => _ = pool.lock().ledger_mut().batches.insert(0, Batch { is_slow: true, ..batch }),
    }
    seen
}

fn take_batch(state: &mut State, is_wanted: impl Fn(&[Batch], &Batch) -> bool) -> Option<Batch> {
    let batches = &mut state.ledger_mut().batches;
    batches.iter().position(|batch| is_wanted(batches, batch)).and_then(|index| batches.remove(index))
}

/// Whether a brief wait for the stream is of no use.
fn is_slow(batches: &[Batch], stream: Stream) -> bool {
    batches.iter().any(|batch| (batch.is_slow || batch.fence.is_none()) && batch.stream == stream)
}

/// While it `is_wanted`, waits for the poison that is on its way, and gives each batch `most` of the time. A stream that does not
/// get on is then passed over, since it may be waiting for this very thread.
pub(super) fn wait_while<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_wanted: impl Fn(&State) -> bool,
    most: impl Fn(&Deadline) -> Duration,
) -> Outcome<(), B> {
    let (pool, count) = (slow.pool, slow.pool.lock().ledger().batches.len());
    let take = || {
        let mut state = Some(pool.lock()).filter(|state| is_wanted(state))?;
        take_batch(&mut state, |all, batch| !is_slow(all, batch.stream))
    };
    for batch in core::iter::from_fn(take).take(count) {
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
    land_finished(slow)?;
    if !is_slow(&slow.pool.lock().ledger().batches, stream) {
        let fence = Some(slow.pool.counted_backend().record(stream)?);
        wait_for(
            slow,
            Batch { blocks: List::default(), bytes: 0, stream, fence, is_slow: false },
            LONGEST_OPERATOR,
        )?;
    }
    Ok(())
}

/// Waits, for as long as it takes, for the poison that is on its way: on the `only` stream, or on all.
pub(super) fn wait_for_poison<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    only: Option<Stream>,
) -> Outcome<(), B> {
    let (pool, mut left) = (slow.pool, slow.pool.lock().ledger().batches.len());
    let is_wanted = |_: &[Batch], batch: &Batch| only.is_none_or(|stream| stream == batch.stream);
    while let Some(batch) = (left > 0).then(|| take_batch(&mut pool.lock(), is_wanted)).flatten() {
        left -= usize::from(wait_for(slow, batch, slow.deadline.whole())?);
        slow.deadline.may_block().then_some(()).ok_or(Refusal::TimedOut)?;
    }
    Ok(())
}

/// Waits for the program's own work on the waiting blocks.
pub(super) fn wait_for_work<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    waits::wait_for_each(slow, |state, stream| {
        let is_behind = |record: &Record| record.point.is_some_and(|point| point.stream() == stream);
        state.ledger().iter(state.ledger().waiting).any(|(_, it)| is_behind(it) && !has_finished(state, it))
    })
}
