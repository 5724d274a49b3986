//! Suspending, resuming and closing: the calls that take the memory from under live blocks, or put it back.

use super::node::{LARGE_ZONE, PIECE, SPARE};
use super::parts::Parts;
use super::policy::Effort;
use super::slow::{Outcome, SlowPath, Stop};
use super::state::{Phase, State};
use super::{dormant, fences, latest_frees, reclaim, supply, turns, views, waits};
use crate::pages::Residence;
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform, Range, Refusal};

type Done<B> = Result<(), Error<<B as Backend>::Error>>;
/// Saves or restores the contents.
type CopyAll<'a, B> = &'a mut dyn FnMut() -> Outcome<(), B>;
/// Saves or restores a run of pages.
type CopyRun<'a, B> = &'a mut dyn FnMut(Range) -> Result<(), <B as Backend>::Error>;

pub(super) fn suspend<B: Backend, P: Platform>(pool: &Parts<B, P>, save: CopyAll<B>) -> Done<B> {
    let mut state = pool.lock_started()?;
    state.ensure_running()?;
    if !state.pages.is_paged() {
        return Err(Refusal::Unsupported("suspending a pool whose backend has no virtual memory").into());
    }
    state.ensure_may_wait()?;
    if state.pins.any() {
        return Err(Refusal::Pinned.into());
    }
    state.phase = Phase::Changing;
    drop(state);
    let (mut next, deadline) = (Phase::Running, &mut pool.deadline());
    let result = pool.lock_when_quiet(deadline).map_err(Error::from).and_then(|state| {
        SlowPath::run(pool, state, deadline, |slow| {
            latest_frees::release_all(&mut pool.lock());
            waits::wait_for_device(slow)?;
            slow.waits_for_work = true;
            reclaim::release_idle(slow, u64::MAX)?;
            save()?;
            pool.lock().pages.begin_suspension()?;
            next = Phase::Suspended;
            let _transit = slow.ensure_transit();
            unmap_all(pool)
        })
    });
    enter_phase(pool, next);
    result
}

pub(super) fn resume<B: Backend, P: Platform>(pool: &Parts<B, P>, restore: CopyAll<B>) -> Done<B> {
    let mut state = pool.lock();
    state.ensure_open()?;
    if state.phase != Phase::Suspended {
        return Err(Refusal::NotSuspended.into());
    }
    // Putting the contents back could spoil a capture.
    state.ensure_may_wait()?;
    state.phase = Phase::Changing;
    let needed = state.counters.block_bytes;
    let attempt = |slow: &mut SlowPath<B, P>| {
        slow.set_effort(Effort::Reclaim);
        dormant::choose_pages(&mut pool.lock(), &pool.config)?;
        supply::release_stranded(pool);
        let mapped = for_each_run(pool, Residence::Absent, |gap| {
            match supply::ensure_affordable(slow, gap.len).and_then(|()| supply::map(slow, gap, LARGE_ZONE)) {
                Err(Stop::Short(_)) if reclaim::ask_siblings(slow, gap.len) => Ok(gap.addr),
                mapped => mapped.map(|()| gap.addr),
            }
        });
        let mapped = mapped.and_then(|()| views::remap_all(pool, |view| view.len));
        // Memory is short, so a pool that stays suspended must not sit on half of it.
        if matches!(mapped, Err(Stop::Short(_))) {
            let _ = unmap_all(pool);
        }
        slow.grown = 0;
        mapped.and_then(|()| restore())
    };
    let result =
        turns::run_in_turn(pool, state, (needed, NO_STREAM), &mut pool.deadline(), || false, attempt);
    enter_phase(pool, if result.is_ok() { Phase::Running } else { Phase::Suspended });
    result
}

pub(super) fn close<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Done<B> {
    let (mut state, deadline) = (pool.lock(), &mut pool.deadline());
    match state.phase {
        Phase::Forked => return Err(Refusal::Forked.into()),
        Phase::Changing | Phase::Closing => return Err(Refusal::Busy.into()),
        Phase::Closed => drop(state),
        _ if state.is_capturing() => return Err(Refusal::Capturing.into()),
        _ if state.pins.any() => return Err(Refusal::Pinned.into()),
        before => {
            state.phase = Phase::Closing;
            drop(state);
            let drained = pool.lock_when_quiet(deadline).map_err(Error::from).and_then(|mut state| {
                latest_frees::release_all(&mut state);
                let in_use = state.counters.live_blocks > 0 || !state.sets.all_released();
                SlowPath::run(pool, state, deadline, |slow| match in_use && before == Phase::Running {
                    true => waits::wait_for_device(slow),
                    false => waits::wait_for_each(slow, |state, stream| state.streams.is_awaited(stream)),
                })
            });
            pool.lock().phase = if drained.is_ok() { Phase::Closed } else { before };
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
    let streams = pool.lock().streams.indices();
    streams.for_each(|stream| fences::discard_kept(pool, stream));
    unmap_all(pool)?;
    views::release_all(pool)?;
    // What the driver still refuses is the backend's to look after from here on.
    supply::release_stranded(pool);
    pool.lock().pages.set_stranded(0, pool.budget());
    loop {
        let Some(range) = pool.lock().pages.last_region() else { break };
        supply::return_region(pool, range)?;
        let mut state = pool.lock();
        let addr = state.space.regions.last().map_or(range.addr, |region| region.range.addr);
        state.space.abandon_region(addr);
        state.pages.remove_region(range.addr, pool.budget());
    }
    let counters = &mut pool.lock().counters;
    (counters.live_bytes, counters.block_bytes, counters.live_blocks) = (0, 0, 0);
    Ok(())
}

fn enter_phase<B: Backend, P: Platform>(pool: &Parts<B, P>, phase: Phase) {
    let mut state = pool.lock();
    if phase == Phase::Running {
        state.pages.end_suspension();
    }
    state.phase = phase;
}

pub(super) fn as_outcome<B: Backend>(copied: Result<(), B::Error>) -> Outcome<(), B> {
    copied.map_err(|error| Stop::Error(Error::Backend(error)))
}

/// Passes all the memory to `copy`. That of a stitched block comes last, by the block's own addresses, since no data is
/// carried from one address of a page to another.
pub(super) fn copy_backed_runs<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    copy: CopyRun<B>,
) -> Outcome<(), B> {
    let mut copy = |run| as_outcome::<B>(copy(run));
    for_each_run(pool, Residence::Backed, |run| {
        let piece = first_piece(&mut pool.lock(), run).unwrap_or(Range::new(run.end(), 0));
        if piece.addr <= run.addr {
            return Ok(piece.end());
        }
        let part = last_used_part(&mut pool.lock(), Range::between(run.addr, piece.addr));
        copy(part).map(|()| run.addr + part.len)
    })?;
    views::for_each(pool, |state, view| {
        let node = state.space.nodes[state.pages.views[view].node];
        drop(state);
        if node.role != SPARE && node.len > 0 { copy(node.range()) } else { Ok(()) }
    })
}

/// The addresses through which the first bytes of `run` were last used. A live block has them at its own.
fn last_used_part(state: &mut State, run: Range) -> Range {
    let part = state.last_views.last_used_at(run);
    let Some(id) = (part.addr != run.addr).then(|| state.space.node_at(run.addr)).flatten() else {
        return part;
    };
    let node = &state.space.nodes[id];
    Range::new(if node.role.is_hole() { part.addr } else { run.addr }, part.len.min(node.end() - run.addr))
}

fn first_piece(state: &mut State, run: Range) -> Option<Range> {
    let first = (state.pieces > 0).then(|| state.space.node_at(run.addr))??;
    let nodes =
        core::iter::once(first).chain(state.space.nodes_after(first)).map(|id| &state.space.nodes[id]);
    nodes.take_while(|node| node.addr < run.end()).find(|node| node.role == PIECE).map(|node| node.range())
}

fn unmap_all<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Outcome<(), B> {
    views::remap_all(pool, |_| 0)?;
    for_each_run(pool, Residence::Resident, |run| supply::unmap(pool, run).map(|()| run.end()))
}

/// Calls `act` on each run of such pages in address order, with the lock released. It returns where to go on from.
fn for_each_run<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    wanted: Residence,
    mut act: impl FnMut(Range) -> Outcome<u64, B>,
) -> Outcome<(), B> {
    let mut cursor = 0;
    loop {
        let Some(run) = pool.lock().pages.next_run(cursor, wanted) else { return Ok(()) };
        cursor = act(run)?;
    }
}
