//! Moving freed blocks through the quarantine: poisoning each as soon as that is safe, and reading it before it leaves.
//!
//! A block whose work has finished is poisoned at once, and one that is pending on a stream in that stream's order. One that
//! is pending on an owner may rightly be in use on any stream, so it waits for a grace period, or until it is
//! [overtaken](overtake).

use super::landing::{is_stalled, land_finished};
use super::zones::{self, POISON, Zones};
use crate::pool::slow::{Outcome, Parts, SlowPath, waits};
use crate::pool::state::{Batch, List, Record, Slot, State};
use crate::{Backend, MemoryKind, Moment, Platform, Range, Stream};

/// The quarantine keeps at most this share of the device or the limit, and at most these amounts.
const BUDGET_SHARE: u64 = 8;
const MOST_ON_DEVICE: u64 = 1 << 30;
const MOST_ON_HOST: u64 = 256 << 20;
const MOST_BLOCKS: u32 = 2048;
/// A block may be waiting for so many allocations whatever their size, so that it gets its chance to be overtaken.
const FEW_ALLOCATIONS: u64 = 4;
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

/// Checks and poisons the waiting blocks whose work has finished. Returns the budget, unless it is given `instead`.
fn settle_finished<B: Backend, P: Platform>(slow: &SlowPath<B, P>, instead: Option<u64>) -> u64 {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    let budget = instead.unwrap_or_else(|| budget(pool, &state));
    let mut finished = state.take_waiting(has_finished);
    while let Some(slot) = state.ledger().pop_from(&mut finished) {
        let (zones, may_rest) =
            (Zones::of(&state, slot), state.node(state.ledger().records[slot].node).len <= budget);
        zones::inspect(pool, state, slot, false, Moment::AfterFree);
        let closed = pool.platform.inspector().filter(|_| may_rest).map(|inspector| zones.close(inspector));
        state = pool.lock();
        state.rest_if(slot, closed.unwrap_or_default());
    }
    budget
}

/// The stream in whose order a waiting block may be poisoned now, if any.
fn stream_for(state: &State, record: &Record, running: Option<Stream>, budget: u64) -> Option<Stream> {
    let index = record.point.filter(|_| !has_finished(state, record))?.stream();
    let stream = state.streams().handle(index)?;
    // A framework does not say when it destroys a stream.
    let is_allowed = !state.has_undeclared_uses() || record.is_overtaken && running == Some(stream);
    (is_allowed && !state.ledger().has_abandoned && !is_stalled(state, index, budget)).then_some(stream)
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
        let body = Zones::of(&state, slot).body;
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
    let _ = state.ledger_mut().add_batch(Batch::new(stream, fence, blocks, bytes));
    true
}

/// Checks the oldest blocks and lets them go: resting ones while they and the waiting ones exceed `budget`, and waiting ones
/// while those alone do.
///
/// A waiting block leaves with its work unfinished, so the next block there goes unchecked. But it costs nothing until new
/// ones need memory. So it stays for a `few` allocations, and until it has [outlived](Record::outlived_bytes) a budget's worth
/// of blocks. A burst of frees then gets its poison, even if the next tensors are all made before any is written.
fn shrink_to<B: Backend, P: Platform>(slow: &SlowPath<B, P>, budget: u64, few: u64) {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    let is_over = |state: &State| {
        let ledger = state.ledger();
        ledger.quarantined_bytes() - ledger.landing_bytes() > budget || ledger.resting.len > MOST_BLOCKS
    };
    while is_over(&state) {
        let Some(slot) = state.ledger_mut().pop(|ledger| &mut ledger.resting) else { break };
        let record = &state.ledger().records[slot];
        let sealed = record.is_sealed.then(|| Zones::of(&state, slot).sealable()).flatten();
        zones::inspect(pool, state, slot, true, Moment::AfterFree);
        // Pages that stay sealed can never serve again.
        let is_open = sealed.zip(pool.platform.inspector()).is_none_or(|(pages, it)| it.seal(pages, false));
        state = pool.lock();
        is_open.then(|| state.discharge(slot));
    }
    let (mut count, mut bytes) = (state.ledger().waiting.len, bytes_in(&state, state.ledger().waiting));
    let mut excess = state.take_waiting(|state, record| {
        let is_old = state.ledger().serial - record.serial >= few && record.outlived_bytes >= budget;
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

/// Waits for the program's own work on the waiting blocks.
pub(super) fn wait_for_work<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    waits::wait_for_each(slow, |state, stream| {
        let is_behind = |record: &Record| record.point.is_some_and(|point| point.stream() == stream);
        state.ledger().iter(state.ledger().waiting).any(|(_, it)| is_behind(it) && !has_finished(state, it))
    })
}
