//! Suspending, resuming and closing: the calls that take the memory from under live blocks, or put it back.

mod dormant;

use super::allocate::turns;
use super::checks;
use super::slow::policy::Effort;
use super::slow::{Outcome, Parts, SlowPath, Stop, fences, waits};
use super::state::{LARGE_ZONE, Phase};
use super::stitch::views;
use super::supply::{pages, reclaim};
use crate::pages::Residence;
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform, Range, Refusal};

type Done<B> = Result<(), Error<<B as Backend>::Error>>;
/// Saves or restores the contents.
type CopyAll<'a, B> = &'a mut dyn FnMut() -> Result<(), <B as Backend>::Error>;

pub(crate) fn suspend<B: Backend, P: Platform>(pool: &Parts<B, P>, save: CopyAll<B>) -> Done<B> {
    let mut state = pool.lock_started()?;
    state.ensure_running()?;
    if !state.pages().is_paged() {
        return Err(Refusal::Unsupported("suspending a pool whose backend has no virtual memory").into());
    }
    state.ensure_may_wait()?;
    if state.has_pins() {
        return Err(Refusal::Pinned.into());
    }
    state.set_phase(Phase::Changing);
    drop(state);
    let (mut is_suspended, deadline) = (false, &mut pool.deadline());
    let result = pool.lock_when_quiet(deadline).map_err(Error::from).and_then(|state| {
        SlowPath::run(pool, state, deadline, |slow| {
            pool.lock().release_latest_frees();
            waits::wait_for_device(slow)?;
            checks::finish(slow)?;
            slow.waits_for_work = true;
            reclaim::release_idle(slow, u64::MAX)?;
            save().map_err(|error| Stop::Error(Error::Backend(error)))?;
            pool.lock().begin_suspension()?;
            is_suspended = true;
            let _transit = slow.ensure_transit();
            unmap_all(pool)
        })
    });
    end_change(pool, is_suspended);
    result
}

pub(crate) fn resume<B: Backend, P: Platform>(pool: &Parts<B, P>, restore: CopyAll<B>) -> Done<B> {
    let mut state = pool.lock();
    state.ensure_open()?;
    if state.phase() != Phase::Suspended {
        return Err(Refusal::NotSuspended.into());
    }
    // Putting the contents back could spoil a capture.
    state.ensure_may_wait()?;
    state.set_phase(Phase::Changing);
    let needed = state.counters().block_bytes;
    let attempt = |slow: &mut SlowPath<B, P>| {
        slow.set_effort(Effort::Reclaim);
        dormant::choose_pages(&mut pool.lock(), &pool.config)?;
        pages::release_stranded(pool);
        let mapped = for_each_run(pool, Residence::Absent, |gap| {
            match pages::ensure_affordable(slow, gap.len).and_then(|()| pages::map(slow, gap, LARGE_ZONE)) {
                Err(Stop::Short(_)) if reclaim::ask_siblings(slow, gap.len) => Ok(gap.addr),
                mapped => mapped.map(|()| gap.addr),
            }
        });
        let mapped = mapped.and_then(|()| views::remap_all(pool, |view| view.len()));
        // Memory is short, so a pool that stays suspended must not sit on half of it.
        if matches!(mapped, Err(Stop::Short(_))) {
            let _ = unmap_all(pool);
        }
        slow.grown = 0;
        mapped.and_then(|()| restore().map_err(|error| Stop::Error(Error::Backend(error))))?;
        checks::restore_zones(pool);
        Ok(())
    };
    let result =
        turns::run_in_turn(pool, state, (needed, NO_STREAM), &mut pool.deadline(), || false, attempt);
    end_change(pool, result.is_err());
    result
}

pub(crate) fn close<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Done<B> {
    let (mut state, deadline) = (pool.lock(), &mut pool.deadline());
    match state.phase() {
        Phase::Forked => return Err(Refusal::Forked.into()),
        Phase::Changing | Phase::Closing => return Err(Refusal::Busy.into()),
        Phase::Closed => drop(state),
        _ if state.is_capturing() => return Err(Refusal::Capturing.into()),
        _ if state.has_pins() => return Err(Refusal::Pinned.into()),
        before => {
            state.set_phase(Phase::Closing);
            drop(state);
            let drained = pool.lock_when_quiet(deadline).map_err(Error::from).and_then(|mut state| {
                state.release_latest_frees();
                // The pool does not follow the work on retired memory.
                let in_use = state.counters().live_blocks + state.ledger().quarantined_blocks() > 0
                    || !state.sets().all_released()
                    || !state.space().retired.ranges().is_empty();
                SlowPath::run(pool, state, deadline, |slow| {
                    match in_use && before == Phase::Running {
                        true => waits::wait_for_device(slow),
                        false => {
                            waits::wait_for_each(slow, |state, stream| state.streams().is_awaited(stream))
                        }
                    }?;
                    if before == Phase::Running { checks::finish(slow) } else { Ok(()) }
                })
            });
            pool.lock().set_phase(if drained.is_ok() { Phase::Closed } else { before });
            drained?;
        }
    }
    // Threads that close at the same time must not both return the same memory.
    SlowPath::run(pool, pool.lock_when_quiet(deadline)?, deadline, |slow| {
        let _transit = slow.ensure_transit();
        return_everything(pool)
    })
}

fn return_everything<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Outcome<(), B> {
    let streams = pool.lock().streams().indices();
    streams.for_each(|stream| fences::discard_kept(pool, stream));
    unmap_all(pool)?;
    views::release_all(pool)?;
    // What the driver still refuses is the backend's to look after from here on.
    pages::release_stranded(pool);
    pool.lock().set_stranded(0, pool.budgets());
    loop {
        let Some(range) = pool.lock().pages().last_region() else { break };
        pages::return_region(pool, range)?;
        pool.lock().abandon_last_region(range, pool.budgets());
    }
    pool.lock().forget_blocks();
    Ok(())
}

fn end_change<B: Backend, P: Platform>(pool: &Parts<B, P>, is_suspended: bool) {
    if is_suspended { pool.lock().set_phase(Phase::Suspended) } else { pool.lock().end_suspension() }
}

fn unmap_all<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Outcome<(), B> {
    views::remap_all(pool, |_| 0)?;
    for_each_run(pool, Residence::Resident, |run| {
        let state = pool.lock();
        // The backend would hand a bad page out again, so that goes back only when the pool closes.
        let kept = state.first_bad_pages(run).filter(|_| state.phase() != Phase::Closed);
        drop(state);
        match kept {
            Some(kept) if kept.addr == run.addr => Ok(kept.end()),
            _ => {
                let end = kept.map_or(run.end(), |kept| kept.addr);
                pages::unmap(pool, Range::between(run.addr, end)).map(|()| end)
            }
        }
    })
}

/// Calls `act` on each run of such pages in address order, with the lock released. It returns where to go on from.
fn for_each_run<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    wanted: Residence,
    mut act: impl FnMut(Range) -> Outcome<u64, B>,
) -> Outcome<(), B> {
    let mut cursor = 0;
    loop {
        let Some(run) = pool.lock().pages().next_run(cursor, wanted) else { return Ok(()) };
        cursor = act(run)?;
    }
}
