//! Giving idle memory back to the backend: on request, above the idle budget, or to make room.

use super::idle::{self, Idle};
use super::{host, pages};
use crate::deadline::Deadline;
use crate::pool::slow::policy::Effort;
use crate::pool::slow::{Locked, Outcome, Parts, Reach, SlowPath, Stop, fences, waits};
use crate::pool::state::State;
use crate::pool::stitch::views;
use crate::streams::NO_STREAM;
use crate::table::Id;
use crate::{Backend, Error, MemoryKind, Platform, Range, Refusal, Shortage};

/// The lock, with a hole and the part of it that can be moved or released at once.
type Found<'a, P> = Option<(Locked<'a, P>, Id, Range)>;

/// Finds up to `most` idle bytes whose work has finished, polling if none has. It then waits only if the slow path
/// [is to](SlowPath::waits_for_work). Unless it `searches_all`, it may miss some among much that is pending.
pub(crate) fn find_idle<'a, B: Backend, P: Platform>(
    slow: &mut SlowPath<'a, B, P>,
    most: u64,
    searches_all: bool,
) -> Outcome<Found<'a, P>, B> {
    let (mut has_polled, mut thorough) = (false, false);
    loop {
        let mut state = slow.pool.lock();
        let stream = match state.may_wait().then(|| idle::find(&mut state, most, thorough)).flatten() {
            None => return Ok(None),
            Some(Idle::Ready { hole, range }) => return Ok(Some((state, hole, range))),
            Some(Idle::Behind(stream)) => stream,
        };
        drop(state);
        if !core::mem::replace(&mut has_polled, true) {
            fences::poll(slow, NO_STREAM)?;
        } else if slow.waits_for_work {
            slow.waits_for_work = waits::has_finished(waits::wait_for(slow, stream))?;
            // Other streams had all that time to finish.
            has_polled = slow.waits_for_work;
        } else if !searches_all || core::mem::replace(&mut thorough, true) {
            return Ok(None);
        }
    }
}

/// Gives back `bytes` of idle memory, or all there is, and returns how much went.
pub(crate) fn release_idle<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    bytes: u64,
) -> Outcome<u64, B> {
    let mut released = 0;
    while released < bytes {
        let Some((state, hole, range)) = find_idle(slow, bytes - released, true)? else { break };
        let _transit = slow.ensure_transit();
        released += match state.pages().is_paged() {
            true => release_pages(slow, state, hole, range).map(|()| range.len)?,
            false => release_region(slow.pool, state, hole)?,
        };
    }
    Ok(released)
}

/// Unmaps the idle `pages` of `hole`, in views first.
pub(crate) fn release_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut state: Locked<P>,
    hole: Id,
    pages: Range,
) -> Outcome<(), B> {
    if state.node(hole).range() != pages {
        state.reserve_cut()?;
    }
    let claim = state.claim(hole, pages);
    drop(state);
    let unmapped = views::remove_from_views(slow, pages).and_then(|()| pages::unmap(slow.pool, pages));
    slow.pool.lock().unclaim(claim);
    unmapped
}

/// Gives back the region that `hole` fills, and returns its length. If that fails, the pool keeps it.
pub(crate) fn release_region<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    hole: Id,
) -> Outcome<u64, B> {
    let zone = state.node(hole).zone;
    let Some((range, mut charge)) = state.remove_region(hole, pool.budgets()) else { return Ok(0) };
    drop(state);
    let returned = pages::return_region(pool, range);
    if returned.is_err() {
        pool.lock().add_region(range, zone, &mut charge)?;
    }
    returned.map(|()| range.len)
}

/// Gives back each region whose one hole `find` gives, with its pages.
pub(crate) fn release_regions<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    find: fn(&State) -> Option<Id>,
) -> Outcome<(), B> {
    loop {
        let state = slow.pool.lock();
        let Some(hole) = find(&state).filter(|_| state.may_wait()) else { return Ok(()) };
        let (_transit, pages) =
            (slow.ensure_transit(), state.pages().runs(state.node(hole).range(), true).next());
        match pages {
            Some(pages) => release_pages(slow, state, hole, pages)?,
            None => release_region(slow.pool, state, hole).map(drop)?,
        }
    }
}

/// Releases the reservations that have no block or page in them. Returns whether there were any.
pub(crate) fn release_empty_reservations<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> Outcome<bool, B> {
    let mut any = false;
    loop {
        let mut state = slow.pool.lock();
        state.recall_from_medium();
        let is_possible = state.pages().is_paged() && state.may_wait();
        let Some(hole) = idle::find_empty_reservation(&state).filter(|_| is_possible) else { return Ok(any) };
        release_region(slow.pool, state, hole)?;
        any = true;
    }
}

/// Gives back the idle bytes above `keep`, waiting for their work if need be.
pub(crate) fn trim<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, keep: u64) -> Outcome<u64, B> {
    wait_for_deferred(slow)?;
    let released = pages::release_stranded(slow.pool) + release_above(slow, keep)?;
    if keep == 0 {
        views::give_up_all(slow)?;
        host::purge_holes(slow)?;
        release_regions(slow, idle::find_freed_own_region)?;
        // A device has only so many addresses, for all its pools. One that is in use would soon reserve them again,
        // which only on the host is cheap.
        let state = slow.pool.lock();
        let is_empty = state.counters().live_blocks == 0 && state.sets().all_released();
        let is_due = is_empty || state.properties().os_page > 0;
        drop(state);
        is_due.then(|| release_empty_reservations(slow)).transpose()?;
    }
    if slow.deadline.may_block() { Ok(released) } else { Err(Refusal::TimedOut.into()) }
}

/// After the budget's limit has been lowered: gives back what the pools hold above it, as far as this one has that idle.
/// Until they are within it, every request takes the slow path.
pub(crate) fn obey_limit<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    waits: bool,
) -> Result<(), Error<B::Error>> {
    let mut state = pool.lock_started()?;
    if state.properties().kind == MemoryKind::Fixed || pool.budgets().excess() == 0 {
        return Ok(());
    }
    state.set_over_limit(true);
    if !state.may_give_back() {
        return Ok(());
    }
    SlowPath::run(pool, state, &mut pool.deadline(), |slow| {
        waits.then(|| wait_for_deferred(slow)).transpose()?;
        release_idle(slow, pool.budgets().excess()).map(drop)
    })
}

/// While the pools hold more than a lowered limit, even memory that this one has can serve `len` bytes only if they and
/// the rest fit under that.
pub(crate) fn fit_under_limit<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    len: u64,
) -> Outcome<(), B> {
    let (pool, budget) = (slow.pool, slow.pool.budgets());
    let state = pool.lock();
    state.ensure_running()?;
    if !state.is_over_limit() {
        return Ok(());
    }
    drop(state);
    release_idle(slow, budget.excess())?;
    ask_siblings(slow, budget.excess());
    let mut state = pool.lock();
    let (excess, free) =
        (budget.excess(), state.pages().held_bytes().saturating_sub(state.counters().block_bytes));
    state.set_over_limit(excess > 0);
    if excess > 0 && excess.saturating_add(len) > free { Err(Stop::Short(Shortage::Limit)) } else { Ok(()) }
}

/// Ends a period: gives back the memory that no block has needed during it, without waiting.
pub(crate) fn decay<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<u64, B> {
    let (passing, is_purge_due) = slow.pool.lock().end_decay_period();
    let released = release_above(slow, passing)?;
    is_purge_due.then(|| host::purge_holes(slow)).transpose().map(|_| released)
}

/// Keeps the idle budget after a free, without waiting. The free itself has succeeded, so errors are dropped: a
/// backend that keeps failing will fail an allocation or a trim too.
#[cold]
#[inline(never)]
pub(crate) fn auto_trim<B: Backend, P: Platform>(pool: &Parts<B, P>, keep: u64) {
    let mut state = pool.lock();
    if !can_give_back(&mut state) || state.auto_trim_mut().skip() {
        return;
    }
    let released = release_above(&mut SlowPath::begin(pool, state, Deadline::OVER), keep).unwrap_or(0);
    let mut state = pool.lock();
    if released == 0 { state.auto_trim_mut().note_failure() } else { state.auto_trim_mut().reset() }
}

/// Has the sibling pools give back `bytes` whose work has finished. Returns whether any did.
pub(crate) fn ask_siblings<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64) -> bool {
    let mut given = 0;
    if !slow.pool.lock().is_capturing() {
        let budgets = slow.pool.budgets();
        let reach = if budgets.is_own_tighter() && budgets.own.room() < bytes {
            Reach::OwnBudget
        } else {
            Reach::Device
        };
        slow.pool.for_each_sibling(reach, |sibling| {
            if given < bytes {
                given += sibling.trim_for_sibling(bytes - given);
            }
        });
    }
    given > 0
}

/// Asks the siblings for `bytes` that would otherwise come out of the headroom.
pub(crate) fn spare_headroom<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64) {
    if !slow.pool.lock().gauge_mut().regrows(bytes) {
        ask_siblings(slow, bytes);
    }
}

/// The other side of [`ask_siblings`].
pub(crate) fn trim_for_sibling<B: Backend, P: Platform>(pool: &Parts<B, P>, bytes: u64) -> u64 {
    let mut state = pool.lock();
    if !can_give_back(&mut state) {
        return 0;
    }
    let slow = &mut SlowPath::begin(pool, state, Deadline::OVER);
    slow.set_effort(Effort::Exhaustive);
    slow.works_for_sibling = true;
    let stranded = pages::release_stranded(pool);
    let released = poll_for_deferred(slow).and_then(|()| release_idle(slow, bytes.saturating_sub(stranded)));
    let released = released.unwrap_or(0);
    pool.lock().gauge_mut().gave(released);
    stranded + released
}

fn can_give_back(state: &mut State) -> bool {
    state.idle_bytes() + state.pages().stranded_bytes() + state.pending_bytes() > 0 && state.may_give_back()
}

fn release_above<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, keep: u64) -> Outcome<u64, B> {
    let excess = slow.pool.lock().idle_bytes().saturating_sub(keep);
    release_idle(slow, excess)
}

/// Deferred blocks count as idle only once their streams have finished.
fn poll_for_deferred<B: Backend, P: Platform>(slow: &SlowPath<B, P>) -> Outcome<(), B> {
    let any = slow.pool.lock().deferred_bytes() > 0;
    if any { fences::poll(slow, NO_STREAM) } else { Ok(()) }
}

/// Makes this a slow path that waits for work, beginning with that of deferred blocks and abandoned sets. If its time runs
/// out, it goes on with what is ready.
pub(crate) fn wait_for_deferred<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, thread) = (slow.pool, slow.pool.platform.thread());
    slow.set_effort(Effort::Exhaustive);
    pool.lock().release_latest_for_trim(thread);
    poll_for_deferred(slow)?;
    // Once the streams have finished, few blocks are still deferred for owners.
    let defers = |state: &State, stream, is_owner| {
        state.streams().defers_blocks(stream) && state.streams().is_owner(stream) == is_owner
    };
    let waited = waits::wait_for_each(slow, |state, stream| defers(state, stream, false)).and_then(|()| {
        let state = pool.lock();
        let needs_grace =
            state.sets().any_abandoned() || state.streams().indices().any(|one| defers(&state, one, true));
        drop(state);
        if needs_grace { waits::wait_for_device(slow) } else { Ok(()) }
    });
    slow.waits_for_work = waits::has_finished(fences::unless_capturing(waited, ()))?;
    Ok(())
}
