//! What the pool's other calls ask of its checks. Each does nothing in a pool that has none.

use core::time::Duration;

use super::landing::{self, LONGEST_OPERATOR};
use super::zones::{self, Zones};
use super::{quarantine, sample};
use crate::deadline::Deadline;
use crate::pool::slow::{Locked, Outcome, Parts, SlowPath, fences, waits};
use crate::pool::state::{Slot, State};
use crate::pool::supply::{pages, reclaim};
use crate::table::NIL;
use crate::{Backend, Capabilities, Check, Error, Moment, Operand, Platform, Range, Story, Stream};

/// How long a request that has run out of memory waits for other threads' checks.
const LONGEST_IN_HAND: Duration = Duration::from_secs(2);
/// One live block's red zones are read for so many allocations.
const ALLOCATIONS_PER_PATROL: u64 = 4;
/// The records that it looks through for one.
const RECORDS_PER_PATROL: Slot = 32;

type Done<T, B> = Result<T, Error<<B as Backend>::Error>>;

/// Runs `work` as a slow path, if the pool has checks and may touch its memory now, and if `is_due`.
#[inline(always)]
fn run<B: Backend, P: Platform, T: Default>(
    pool: &Parts<B, P>,
    deadline: &mut Deadline,
    is_due: impl FnOnce(&State) -> bool,
    work: impl FnOnce(&mut SlowPath<B, P>) -> Outcome<T, B>,
) -> Done<T, B> {
    match pool
        .platform
        .inspector()
        .map(|_| pool.lock())
        .filter(|state| state.may_give_back() && is_due(state))
    {
        Some(state) => {
            SlowPath::run(pool, state, deadline, |slow| fences::unless_capturing(work(slow), T::default()))
        }
        None => Ok(T::default()),
    }
}

fn has_quarantined(state: &State) -> bool {
    state.ledger().quarantined_blocks() > 0
}

/// Moves the freed blocks on as far as they can go without a wait. An operator may be `running` on a stream.
#[inline(always)]
pub(crate) fn tend<B: Backend, P: Platform>(pool: &Parts<B, P>, running: Option<Stream>) {
    let is_due = |state: &State| state.ledger().waiting.len > 0 || !state.ledger().batches.is_empty();
    // The caller has nothing to do with these blocks. A backend that keeps failing will fail an allocation or a trim too.
    let _ = run(pool, &mut { Deadline::OVER }, is_due, |slow| {
        // The backend may free a block in each of its calls, and moving that on would call it again.
        if slow.is_nested { Ok(()) } else { advance(slow, running) }
    });
}

fn advance<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, running: Option<Stream>) -> Outcome<(), B> {
    if is_sampling(slow) {
        return sample::bury(slow);
    }
    quarantine::advance(slow, running);
    Ok(())
}

/// Before an allocation that may block: waits for poison, if too much is on its way. That leaves it its whole timeout.
pub(super) fn keep_pace<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    let is_ahead = |state: &State| {
        let landing = state.ledger().landing_bytes();
        landing > 0 && landing > quarantine::budget(pool, state)
    };
    // A host that runs ahead would otherwise fill the device with landing blocks. The allocation can do without the wait.
    let _ = run(pool, &mut Deadline::after(LONGEST_OPERATOR.min(pool.config.timeout)), is_ahead, |slow| {
        landing::wait_while(slow, is_ahead, |_| LONGEST_OPERATOR)
    });
}

/// Now and then reads the red zones of the next live block in turn, since weights and caches are never freed.
pub(super) fn patrol<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    let is_due = |state: &State| state.ledger().serial % ALLOCATIONS_PER_PATROL == ALLOCATIONS_PER_PATROL - 1;
    let _never_fails = run(pool, &mut { Deadline::OVER }, is_due, |_| {
        let mut state = pool.lock();
        let (ledger, count) = (state.ledger(), state.ledger().records.len() as Slot);
        let is_live =
            |&slot: &Slot| ledger.records[slot].has_zones && ledger.records[slot].story.freed.is_none();
        let mut next = (1..=RECORDS_PER_PATROL).map(|step| (ledger.patrolled + step) % count.max(1));
        let (live, last) = (next.clone().find(is_live), next.next_back());
        state.ledger_mut().patrolled = live.or(last).unwrap_or(NIL);
        live.inspect(|&slot| zones::inspect(pool, state, slot, false, Moment::Sweep));
        Ok(())
    });
}

fn is_sampling<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> bool {
    slow.pool.platform.inspector().is_some_and(|inspector| inspector.level() == Check::Sample)
}

/// Lets every block go that can without a wait.
fn empty<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    if is_sampling(slow) { sample::bury(slow) } else { quarantine::empty(slow) }
}

/// Empties the quarantine because memory is wanted. If the `deadline` lets it wait, that is briefly, and only for poison on
/// its way.
#[inline(always)]
pub(crate) fn give_way<B: Backend, P: Platform>(pool: &Parts<B, P>, deadline: &mut Deadline) -> Done<(), B> {
    run(pool, deadline, has_quarantined, |slow| {
        landing::wait_briefly(slow)?;
        empty(slow)
    })
}

/// Before a capture, which cannot take the quarantine later: empties it, and waits briefly if the rest may be needed.
#[inline(always)]
pub(crate) fn make_way_for_capture<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Done<(), B> {
    run(pool, &mut pool.deadline(), has_quarantined, |slow| {
        empty(slow)?;
        let rest = pool.lock().ledger().quarantined_bytes();
        if rest > pages::room(slow, rest) {
            landing::wait_briefly(slow)?;
        }
        empty(slow)
    })
}

/// Empties the quarantine of all that it has, rather than run out of memory. Returns whether anything went.
#[inline(always)]
pub(crate) fn give_up_all<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    deadline: &mut Deadline,
) -> Done<bool, B> {
    run(pool, deadline, has_quarantined, |slow| {
        let before = pool.lock().ledger().discharges;
        let are_put_back = || (pool.lock().ledger().blocks_in_hand() == 0).then_some(());
        let wait_for_threads = || Deadline::after(LONGEST_IN_HAND).wait_until(&pool.platform, are_put_back);
        let is_settled = wait_for_threads().is_ok();
        waits::has_finished(if is_sampling(slow) {
            quarantine::wait_for_work(slow)
        } else {
            landing::wait_or_abandon(slow)
        })?;
        // Another thread may be landing the last batch.
        is_settled.then(wait_for_threads);
        empty(slow).map(|()| pool.lock().ledger().discharges > before)
    })
}

/// For a request that takes only one address: lets the quarantine go if it has a part of `range`. Returns whether any of
/// that came free.
pub(super) fn vacate<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    range: Range,
    deadline: &mut Deadline,
) -> Done<bool, B> {
    let count = || pool.lock().count_quarantined_in(range);
    let before = count();
    if before == 0 {
        return Ok(false);
    }
    give_way(pool, deadline)?;
    if count() > 0 {
        give_up_all(pool, deadline)?;
    }
    Ok(count() < before)
}

/// For a trim, which waits for the freed blocks' work anyway: does that, checks every block, and empties the quarantine.
#[inline(always)]
pub(crate) fn drain<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    if slow.pool.platform.inspector().is_some() {
        reclaim::wait_for_deferred(slow)?;
        waits::has_finished(landing::wait_for_blocks(slow).and_then(|()| quarantine::wait_for_work(slow)))?;
        empty(slow)?;
        sweep_now(slow.pool);
    }
    Ok(())
}

/// Empties the quarantine if the pools hold more than a lowered limit, as a trim does if the caller `waits`.
#[inline(always)]
pub(crate) fn obey_limit<B: Backend, P: Platform>(pool: &Parts<B, P>, waits: bool) -> Done<(), B> {
    let is_due = |_: &State| pool.budgets().excess() > 0;
    run(pool, &mut pool.deadline(), is_due, |slow| if waits { drain(slow) } else { empty(slow) })
}

/// Like [`drain`], from inside a suspend or a close.
#[inline(always)]
pub(crate) fn finish<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    if slow.pool.platform.inspector().is_some() {
        landing::wait_for_poison(slow, |_| true)?;
        // A block that two streams were using enters when the first is done, and the second is then no longer awaited.
        quarantine::wait_for_work(slow)?;
        empty(slow)?;
        sweep_now(slow.pool);
    }
    Ok(())
}

/// Before `stream` is forgotten: waits for the poison that is on its way there.
#[inline(always)]
pub(crate) fn wait_for_stream<B: Backend, P: Platform>(pool: &Parts<B, P>, stream: Stream) -> Done<(), B> {
    run(
        pool,
        &mut pool.deadline(),
        |_| true,
        |slow| landing::wait_for_poison(slow, |batch| batch.stream == stream),
    )
}

/// Checks every block, after all the device's work if it `waits`.
#[inline(always)]
pub(crate) fn sweep<B: Backend, P: Platform>(pool: &Parts<B, P>, waits: bool) -> Done<(), B> {
    run(
        pool,
        &mut pool.deadline(),
        |_| true,
        |slow| {
            if waits {
                let thread = pool.platform.thread();
                pool.lock().release_latest_of_thread(thread);
                waits::wait_for_device(slow)?;
                landing::wait_for_poison(slow, |_| true)?;
            }
            // The blocks that cannot be moved on are read where they are.
            let _ = advance(slow, None);
            sweep_now(pool);
            Ok(())
        },
    )
}

/// Calls `visit` with the lock on each record. The caller is in a slow path.
#[inline(always)]
fn for_each_record<B: Backend, P: Platform>(pool: &Parts<B, P>, visit: impl Fn(Locked<'_, P>, Slot)) {
    let count = pool.platform.inspector().map_or(0, |_| pool.lock().ledger().records.len());
    for slot in 1..count as Slot {
        let state = pool.lock();
        if state.ledger().records[slot].node != NIL {
            visit(state, slot);
        }
    }
}

/// Checks every block, from inside a slow path.
fn sweep_now<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    for_each_record(pool, |state, slot| zones::inspect(pool, state, slot, true, Moment::Sweep));
}

/// From inside a resume: fills the red zones again, since a suspend does not keep them.
#[inline(always)]
pub(crate) fn restore_zones<B: Backend, P: Platform>(pool: &Parts<B, P>) {
    for_each_record(pool, |mut state, slot| {
        let (zones, had_zones) = (Zones::of(&state, slot), state.ledger().records[slot].has_zones);
        state.begin_reading(slot);
        drop(state);
        let has_zones = had_zones && pool.platform.inspector().is_some_and(|it| zones.fill(it, false));
        let mut state = pool.lock();
        let record = &mut state.ledger_mut().records[slot];
        (record.has_zones, record.is_poisoned) = (has_zones, false);
        state.end_reading(slot);
    });
}

/// The record of the live, checked block around `addr`.
fn live_around(state: &mut State, addr: u64) -> Option<Slot> {
    let slot = state.checked_around(addr)?;
    state.node(state.ledger().records[slot].node).role.is_live().then_some(slot)
}

/// See [`Pool::note_operator`](crate::Pool::note_operator).
pub(crate) fn note_operator<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    operands: &[Operand],
    moment: Moment,
) {
    let Some(inspector) = pool.platform.inspector().filter(|it| it.level() >= Check::Blocks) else { return };
    let site = (moment == Moment::AfterOperator).then(|| inspector.site());
    let (mut state, mut first) = (pool.lock(), None);
    for operand in operands {
        let Some(slot) = state.ensure_open().ok().and_then(|()| live_around(&mut state, operand.addr)) else {
            continue;
        };
        first = first.or(Some(operand.stream));
        let story = &mut state.ledger_mut().records[slot].story;
        let is_on_own = operand.stream == story.stream;
        if !is_on_own && operand.stream != story.declared {
            story.undeclared = operand.stream;
        }
        if site.is_some() {
            let known = story.operators.iter().position(|&known| known == site);
            let last = known.unwrap_or(story.operators.len() - 1);
            story.operators.copy_within(..last, 1);
            story.operators[0] = site;
            (is_on_own && operand.is_written).then(|| quarantine::overtake(&mut state, slot));
        }
    }
    let (Some(stream), is_queued) = (first, state.can(Capabilities::FENCES)) else { return };
    drop(state);
    let is_due = inspector.level() == Check::Operators || !is_queued && site.is_some();
    // A backend that fails here fails the operator's own launch too.
    let _ = run(
        pool,
        &mut pool.deadline(),
        |_| is_due,
        |slow| {
            let queued_on = stream.filter(|_| is_queued);
            queued_on.map(|stream| landing::wait_for_stream(slow, stream)).transpose()?;
            for operand in operands {
                let mut state = pool.lock();
                live_around(&mut state, operand.addr)
                    .inspect(|&slot| zones::inspect(pool, state, slot, false, moment));
            }
            Ok(())
        },
    );
    site.inspect(|_| tend(pool, stream));
}

/// See [`Pool::story_of`](crate::Pool::story_of).
pub(crate) fn story_of(state: &mut State, addr: u64) -> Option<Story> {
    state.ensure_open().ok()?;
    let checked = state.checked_around(addr).map(|slot| state.ledger().records[slot].story);
    checked.or_else(|| sample::story_of(state, addr))
}
