//! Giving idle memory back to the backend: on request, above the idle budget, or to make room.

use super::idle::{self, Idle};
use super::parts::{Locked, Parts};
use super::policy::Effort;
use super::slow::{Outcome, SlowPath};
use super::state::{Phase, State};
use super::{blocks, fences, residence, supply, views};
use crate::platform::Deadline;
use crate::streams::NO_STREAM;
use crate::table::Id;
use crate::{Backend, Platform, Range, Refusal};

/// The most frees in a row that skip the idle budget, while all the idle memory that it finds is still pending.
const MOST_AUTO_TRIM_SKIPS: u32 = 1024;

/// The lock, with a hole and the part of it that can be moved or released at once.
type Found<'a, P> = Option<(Locked<'a, P>, Id, Range)>;

/// Finds up to `most` idle bytes whose work has finished, polling and then waiting if none has.
pub(super) fn wait_for_idle<'a, B: Backend, P: Platform>(
    slow: &mut SlowPath<'a, B, P>,
    most: u64,
) -> Outcome<Found<'a, P>, B> {
    let (mut has_polled, mut thorough) = (false, false);
    loop {
        let mut state = slow.pool.lock();
        let stream = match state.may_wait().then(|| idle::find(&mut state, most, thorough)).flatten() {
            None => return Ok(None),
            Some(Idle::Ready { hole, range }) => return Ok(Some((state, hole, range))),
            Some(Idle::Behind(stream)) => stream,
        };
        let may_wait =
            slow.deadline.may_block() && !(slow.policy.avoids_stalled && state.streams.is_stalled(stream));
        drop(state);
        if !core::mem::replace(&mut has_polled, true) {
            fences::poll(slow, NO_STREAM)?;
        } else if may_wait {
            fences::wait_on_host(slow, stream)?;
        } else if core::mem::replace(&mut thorough, true) {
            return Ok(None);
        }
    }
}

/// Gives back `bytes` of idle memory, or all there is, and returns how much went.
pub(super) fn release_idle<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    bytes: u64,
) -> Outcome<u64, B> {
    let mut released = 0;
    while released < bytes {
        let Some((state, hole, range)) = wait_for_idle(slow, bytes - released)? else { break };
        let _transit = slow.ensure_transit();
        released += match state.pages.is_paged() {
            true => release_pages(slow, state, hole, range).map(|()| range.len)?,
            false => release_region(slow.pool, state, hole)?,
        };
    }
    Ok(released)
}

/// Unmaps the idle `pages` of `hole`, in views first.
pub(super) fn release_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut state: Locked<P>,
    hole: Id,
    pages: Range,
) -> Outcome<(), B> {
    if state.space.nodes[hole].range() != pages {
        state.reserve_cut()?;
    }
    let claim = state.claim(hole, pages);
    drop(state);
    let unmapped = views::remove_from_views(slow, pages).and_then(|()| supply::unmap(slow.pool, pages));
    slow.pool.lock().unclaim(claim);
    unmapped
}

/// Gives back the region that `hole` fills, and returns its length. If that fails, the pool keeps it.
pub(super) fn release_region<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    hole: Id,
) -> Outcome<u64, B> {
    let zone = state.space.nodes[hole].zone;
    let Some((range, mut charge)) = state.remove_region(hole, pool.budget()) else { return Ok(0) };
    drop(state);
    let returned = supply::return_region(pool, range);
    if returned.is_err() {
        pool.lock().add_region(range, zone, &mut charge)?;
    }
    returned.map(|()| range.len)
}

/// Gives back each region whose one hole `find` gives, with its pages.
pub(super) fn release_regions<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    find: fn(&State) -> Option<Id>,
) -> Outcome<(), B> {
    loop {
        let state = slow.pool.lock();
        let Some(hole) = find(&state).filter(|_| state.may_wait()) else { return Ok(()) };
        let (_transit, pages) =
            (slow.ensure_transit(), state.pages.runs(state.space.nodes[hole].range(), true).next());
        match pages {
            Some(pages) => release_pages(slow, state, hole, pages)?,
            None => release_region(slow.pool, state, hole).map(drop)?,
        }
    }
}

/// Gives back the idle bytes above `keep`, waiting for their work if need be.
pub(super) fn trim<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, keep: u64) -> Outcome<u64, B> {
    slow.set_effort(Effort::Reclaim);
    wait_for_deferred(slow)?;
    let released = supply::release_stranded(slow.pool) + release_above(slow, keep)?;
    if keep == 0 {
        views::give_up_all(slow);
        residence::purge_holes(slow)?;
        release_regions(slow, idle::find_freed_own_region)?;
    }
    if slow.deadline.may_block() { Ok(released) } else { Err(Refusal::TimedOut.into()) }
}

/// Ends a period: gives back the memory that no block has needed during it, without waiting.
pub(super) fn decay<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<u64, B> {
    let mut state = slow.pool.lock();
    let blocks = state.counters.block_bytes;
    let peak = core::mem::replace(&mut state.counters.peak_block_bytes, blocks);
    state.decay.earlier_peak_block_bytes = state.decay.earlier_peak_block_bytes.max(peak);
    // Blocks that came and went are taken to have used idle pages before the free parts of others.
    let (idle, passing) = (state.idle_bytes(), peak.saturating_sub(blocks));
    let unused = residence::free_in_used_pages(&mut state).saturating_sub(passing.saturating_sub(idle));
    let is_purge_due = state.decay.is_purge_due(unused, blocks);
    drop(state);
    let released = release_above(slow, passing)?;
    is_purge_due.then(|| residence::purge_holes(slow)).transpose().map(|_| released)
}

/// Keeps the idle budget after a free, without waiting. The free itself has succeeded, so errors are dropped: a
/// backend that keeps failing will fail an allocation or a trim too.
#[cold]
#[inline(never)]
pub(super) fn auto_trim<B: Backend, P: Platform>(pool: &Parts<B, P>, keep: u64) {
    let mut state = pool.lock();
    if !can_give_back(&mut state) {
        return;
    }
    if state.auto_trim_skips_left > 0 {
        return state.auto_trim_skips_left -= 1;
    }
    let mut slow = SlowPath::begin(pool, state, Deadline::OVER);
    let is_fruitless = release_above(&mut slow, keep).unwrap_or(0) == 0;
    drop(slow);
    let mut state = pool.lock();
    state.auto_trim_skips =
        if is_fruitless { (2 * state.auto_trim_skips + 1).min(MOST_AUTO_TRIM_SKIPS) } else { 0 };
    state.auto_trim_skips_left = state.auto_trim_skips;
}

/// Has the other pools of the budget give `bytes` back, first without waiting. Returns whether any did.
pub(super) fn ask_siblings<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, bytes: u64) -> bool {
    let pool = slow.pool;
    let ask = |deadline: &mut Deadline| {
        let mut given = 0;
        pool.platform.for_each_sibling(&mut |sibling| {
            if given < bytes {
                given += sibling.trim_for_sibling(bytes - given, deadline);
            }
        });
        given > 0
    };
    let capturing = pool.lock().is_capturing();
    !capturing && (ask(&mut { Deadline::OVER }) || slow.deadline.may_block() && ask(&mut slow.deadline))
}

/// The other side of [`ask_siblings`].
pub(super) fn trim_for_sibling<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    bytes: u64,
    deadline: &mut Deadline,
) -> u64 {
    let mut state = pool.lock();
    if !can_give_back(&mut state) {
        return 0;
    }
    let slow = &mut SlowPath::begin(pool, state, *deadline);
    slow.set_effort(Effort::Reclaim);
    slow.works_for_sibling = true;
    let stranded = supply::release_stranded(pool);
    let released = match release_idle(slow, bytes.saturating_sub(stranded)) {
        Ok(0) if stranded == 0 => wait_for_deferred(slow).and_then(|()| release_idle(slow, bytes)),
        released => released,
    };
    *deadline = slow.deadline;
    stranded + released.unwrap_or(0)
}

fn can_give_back(state: &mut State) -> bool {
    state.idle_bytes() + state.pages.stranded_bytes() + state.pending_bytes() > 0
        && state.phase == Phase::Running
        && state.may_wait()
}

fn release_above<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, keep: u64) -> Outcome<u64, B> {
    let excess = slow.pool.lock().idle_bytes().saturating_sub(keep);
    release_idle(slow, excess)
}

/// Deferred blocks count as idle only once their streams have finished.
fn wait_for_deferred<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    if blocks::deferring_stream(&slow.pool.lock(), NO_STREAM).is_some() {
        fences::poll(slow, NO_STREAM)?;
        fences::wait_for_all(slow, false)?;
    }
    Ok(())
}
