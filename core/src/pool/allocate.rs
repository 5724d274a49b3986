//! The slow path of allocating and resizing: carrying out the steps of [`plan`], with rising effort.
//!
//! [`serve`] → [`retry_if_contended`] → [`escalate`] → [`run_plan`] → [`wait_and_map`] → [`map_missing_pages`]

use super::parts::{Locked, Parts};
use super::plan::{self, Progress, Step};
use super::policy::{Effort, Policy};
use super::search::{Candidate, ResolvedRequest};
use super::slow::{Outcome, SlowPath, Stop, explain};
use super::{capture, fences, moves, reclaim, regions, supply};
use crate::table::Id;
use crate::{Backend, Block, Capabilities, Error, EventKind, Platform, Range, Refusal, Request, Shortage};

/// Times that a request starts again because other threads had memory in transit when it ran short.
const RETRIES: u32 = 8;

/// A block, and a part of it that is known to read as zero.
type Served<B> = Result<(Block, Range), Error<<B as Backend>::Error>>;

/// Serves a request that the warm path could not.
#[cold]
#[inline(never)]
pub(super) fn allocate_slowly<B: Backend, P: Platform>(pool: &Parts<B, P>, request: Request) -> Served<B> {
    let mut state = pool.lock_started()?;
    let want = plan::resolve_request(&mut state, request)?;
    serve(pool, state, &want)
}

/// Finishes at once if a wider search than the warm path's finds a place that lacks nothing.
pub(super) fn serve<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
) -> Served<B> {
    let policy = Policy::new(&pool.config, Effort::Normal);
    if let Step::Occupy(place) = plan::next_step(&mut state, want, &policy, &mut { Progress::NONE })? {
        let block = finish(pool, state, want, place.hole, place.range)?;
        return Ok((block, Range::new(block.addr, 0)));
    }
    retry_if_contended(pool, state, want).map_err(|stop| explain(pool, stop, want.request.size))
}

/// A shortage is final only if no other thread had memory in transit meanwhile.
fn retry_if_contended<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: Locked<P>,
    want: &ResolvedRequest,
) -> Outcome<(Block, Range), B> {
    let mut next = SlowPath::begin(pool, state, false);
    let (mut stop, mut may_block) = (Stop::Short(Shortage::Limit), true);
    for retries_left in (0..=RETRIES).rev() {
        let Some(mut slow) = next.take() else { break };
        slow.may_block = may_block;
        stop = match escalate(&mut slow, want) {
            Ok(block) => return Ok((block, known_zeros(&slow, Range::new(block.addr, want.request.size)))),
            Err(stop) => stop,
        };
        // What it took goes back, so that an impossible request does not hoard the device.
        may_block = core::mem::replace(&mut slow.may_block, false);
        let grown = slow.grown;
        let _ = reclaim::release_idle(&mut slow, grown);
        let is_final = matches!(stop, Stop::Error(_)) || slow.ran_alone();
        drop(slow);
        if !is_final && retries_left > 0 {
            // Starting only when alone keeps two threads from each holding half of what the other needs.
            next = pool.wait_until(|state| SlowPath::begin(pool, state, true)).ok();
        }
    }
    Err(stop)
}

/// Runs the plan at each effort in turn, for as long as it runs short.
fn escalate<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, want: &ResolvedRequest) -> Outcome<Block, B> {
    for effort in [Effort::Normal, Effort::Reclaim] {
        match run_plan(slow, want, effort) {
            Err(Stop::Short(_)) => supply::release_stranded(slow.pool),
            done => return done,
        };
    }
    capture::release_abandoned(slow);
    run_plan(slow, want, Effort::Exhaustive)
}

/// Asks for the next step under the lock, and takes it with the lock released, until the request has its block.
fn run_plan<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    effort: Effort,
) -> Outcome<Block, B> {
    let (pool, mut progress) = (slow.pool, Progress::NONE);
    slow.set_effort(effort);
    loop {
        slow.fresh = Range::default();
        let mut state = pool.lock();
        let may_keep_waiting = match plan::next_step(&mut state, want, &slow.policy, &mut progress)? {
            Step::Occupy(place) => return Ok(finish(pool, state, want, place.hole, place.range)?),
            Step::WaitAndMap(Candidate { hole, range, missing, .. }) => {
                state.reserve_cut()?;
                let claimed = state.pages.widen_over_gaps(range);
                let claim = state.claim(hole, claimed);
                drop(state);
                let is_ready = wait_and_map(slow, want, claim, missing);
                let mut state = pool.lock();
                let hole = state.unclaim(claim);
                if is_ready? {
                    return Ok(finish(pool, state, want, hole, range)?);
                }
                false
            }
            step => {
                drop(state);
                match step {
                    Step::Poll => fences::poll(slow, want.reuser).map(|()| true)?,
                    Step::WaitForStream(stream) => fences::order_after(slow, stream, want.reuser)?,
                    Step::WaitForAll => fences::wait_for_all(slow, false).map(|_| true)?,
                    _ => regions::add_region(slow, want, progress.newest.is_some()).map(|hole| {
                        progress.newest = Some(hole);
                        true
                    })?,
                }
            }
        };
        if !may_keep_waiting {
            progress.waits_left = 0;
        }
    }
}

/// Makes a claim ready for the request. Returns `false` if work on it did not finish, so that another must be found.
fn wait_and_map<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    claim: Id,
    missing: u64,
) -> Outcome<bool, B> {
    supply::ensure_affordable(slow, missing)?;
    // In address order: a stream forgets its older waits, so starting again from the first range might never end.
    let mut from = 0;
    loop {
        let state = slow.pool.lock();
        let node = state.space.nodes[claim];
        let obstacles = state.pending.obstacles(&state.streams, node.hole().pending, want.reuser);
        let next = { obstacles }.find(|pending| pending.range().addr >= from).copied();
        drop(state);
        let Some(pending) = next else { return map_missing_pages(slow, node.range()).map(|()| true) };
        if !fences::order_after(slow, pending.point().stream(), want.reuser)? {
            return Ok(false);
        }
        // Check this range again after a host wait, which may have passed only some of the stream's epochs.
        if slow.pool.lock().streams.precedes(pending.point(), want.reuser) {
            from = pending.range().end();
        }
    }
}

/// Puts a page behind each gap of a claimed range: a new one, an idle one, or one that a sibling pool gives up.
fn map_missing_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut claimed: Range,
) -> Outcome<(), B> {
    loop {
        let Some(gap) = slow.pool.lock().pages.runs(claimed, false).next() else { return Ok(()) };
        claimed = Range::between(gap.addr, claimed.end());
        if slow.policy.reuses_before_growing && moves::move_idle_pages(slow, gap)? {
            continue;
        }
        match supply::map(slow, gap) {
            Err(Stop::Short(_))
                if slow.policy.reclaims_pages
                    && (moves::move_idle_pages(slow, gap)? || reclaim::ask_siblings(slow, gap.len)) => {}
            mapped => mapped?,
        }
    }
}

/// Makes the block, releases the lock, and tells the observer.
fn finish<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    hole: Id,
    range: Range,
) -> Result<Block, Refusal> {
    let (block, Request { size, stream, .. }) = (plan::occupy(&mut state, want, hole, range)?, want.request);
    pool.unlock_and_emit(state, || match want.extends {
        Some(_) => EventKind::Resized { addr: block.addr, size },
        None => EventKind::Allocated { addr: block.addr, size, stream },
    });
    Ok(block)
}

fn known_zeros<B: Backend, P: Platform>(slow: &SlowPath<B, P>, block: Range) -> Range {
    let zeros = Range::between(slow.fresh.addr.max(block.addr), slow.fresh.end().min(block.end()));
    if zeros.len > 0 && slow.pool.lock().can(Capabilities::ZEROED) {
        zeros
    } else {
        Range::new(block.addr, 0)
    }
}
