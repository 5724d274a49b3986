//! The slow path of allocating and resizing: carrying out the steps of [`plan`], with rising effort.
//!
//! [`serve`] → [`turns::run_in_turn`] → [`escalate`] → [`run_plan`] → ([`stitch`] →) [`map_missing_pages`]

use super::node::SMALL_ZONE;
use super::parts::{Locked, Parts};
use super::plan::{self, Progress, Step};
use super::policy::{Effort, Policy};
use super::search::{Candidate, ResolvedRequest};
use super::slow::{Outcome, SlowPath, Stop, explain};
use super::waits::LastResort;
use super::{fences, idle, moves, reclaim, regions, stitched, supply, tables, turns, views};
use crate::deadline::Deadline;
use crate::pages::ViewId;
use crate::streams::NO_STREAM;
use crate::table::{Id, NIL};
use crate::{Backend, Block, Capabilities, Error, EventKind, Platform, Range, Refusal, Request, Shortage};

/// A new block, with what the shells need to know of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Allocated {
    /// Its handle.
    pub block: Block,
    /// Its size with padding and rounding. A stitched block can take up to 4 KiB more.
    pub len: u64,
    /// A part of it, often empty, that is known to read as zero.
    pub zeros: Range,
}

impl Allocated {
    #[inline(always)]
    pub(super) fn new(block: Block, len: u64) -> Self {
        Self { block, len, zeros: Range::new(block.addr, 0) }
    }
}

type Served<B> = Result<Allocated, Error<<B as Backend>::Error>>;

/// Serves a request that the warm path could not.
#[cold]
#[inline(never)]
pub(super) fn allocate_slowly<B: Backend, P: Platform>(pool: &Parts<B, P>, request: Request) -> Served<B> {
    let deadline = &mut pool.deadline();
    let mut state = tables::make_room(pool, pool.lock_started()?, deadline)?;
    let want = plan::resolve_request(&mut state, request)?;
    if !request.is_exact {
        return serve(pool, state, &want, deadline);
    }
    // No other place will do, so the work on this one is worth waiting for.
    let mut last_resort = LastResort::new(pool, &state, want.reuser, false);
    let mut served = serve(pool, state, &want, deadline);
    while matches!(served, Err(Error::Refused(Refusal::NoRoom)))
        && plan::may_come_free(&mut pool.lock(), &want)
        && last_resort.wait(pool, deadline)?
    {
        served = serve(pool, pool.lock(), &want, deadline);
    }
    served
}

/// Finishes at once if a wider search than the warm path's finds a place that lacks nothing.
pub(super) fn serve<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    deadline: &mut Deadline,
) -> Served<B> {
    let policy = Policy::new(&pool.config, state.stitches(), Effort::Normal);
    let step = plan::next_step(&mut state, want, &policy, &mut { Progress::NONE })?;
    if !state.is_over_limit()
        && let Some(block) = plan::take_at_once(&mut state, want, &step)?
    {
        return Ok(Allocated::new(finish(pool, state, want, block), want.len));
    }
    let size = want.request.size;
    if let Some(shortage) = supply::beyond_limit(pool, &state, want.len) {
        drop(state);
        return Err(explain(pool, Stop::Short(shortage), size));
    }
    let is_hopeless = || supply::exceeds_device(pool, want.len);
    turns::run_in_turn(pool, state, (size, want.reuser), deadline, is_hopeless, |slow| {
        reclaim::fit_under_limit(slow, want.len)?;
        let block = escalate(slow, want)?;
        Ok(Allocated { block, len: want.len, zeros: known_zeros(slow, Range::new(block.addr, size)) })
    })
}

/// Runs the plan at each effort in turn, for as long as it runs short.
fn escalate<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, want: &ResolvedRequest) -> Outcome<Block, B> {
    let mut effort = Effort::Normal;
    while effort < Effort::Exhaustive {
        let shortage = match run_plan(slow, want, effort) {
            Err(Stop::Short(shortage)) if !supply::exceeds_device(slow.pool, want.len) => shortage,
            done => return done,
        };
        supply::release_stranded(slow.pool);
        let may_be_headroom = shortage == Shortage::DeviceFull && supply::is_gauged(slow.pool);
        effort = effort.next(may_be_headroom, slow.pool.lock().stitches());
    }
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
        let step = plan::next_step(&mut state, want, &slow.policy, &mut progress)?;
        if let Some(block) = plan::take_at_once(&mut state, want, &step)? {
            return Ok(finish(pool, state, want, block));
        }
        match step {
            Step::Map(Candidate { hole, range, missing, .. }) => {
                state.reserve_cut()?;
                let claimed = state.pages.widen_over_gaps(range);
                let claim = state.claim(hole, claimed);
                drop(state);
                let mapped =
                    supply::ensure_affordable(slow, missing).and_then(|()| map_missing_pages(slow, claim));
                let mut state = pool.lock();
                if mapped.is_ok() && plan::must_borrow(&state, want, claim) {
                    state.space.nodes[claim].zone = want.zone;
                    progress.newest = Some(state.unclaim(claim));
                    continue;
                }
                let hole = state.unclaim(claim);
                mapped?;
                let block = plan::occupy(&mut state, want, hole, range)?;
                return Ok(finish(pool, state, want, block));
            }
            Step::Stitch { missing } => {
                let pieces = stitched::claim_pieces(&mut state)?;
                drop(state);
                let view = stitch(slow, want, pieces, missing);
                let mut state = pool.lock();
                if let Ok(Some(view)) = view {
                    let block = plan::occupy_view(&mut state, want, view, pieces)?;
                    return Ok(finish(pool, state, want, block));
                }
                stitched::unclaim_pieces(&mut state, pieces);
                match view {
                    // A place at home can use the short ends of pages, which pieces pass over.
                    Err(Stop::Short(_)) if slow.policy.is_exhaustive => progress.may_stitch = false,
                    view => progress.may_stitch = view?.is_some(),
                }
            }
            step => {
                drop(state);
                match step {
                    Step::Poll(skipped) => fences::poll(slow, skipped)?,
                    Step::ReleaseOwnRegions => {
                        fences::poll(slow, NO_STREAM)?;
                        reclaim::release_regions(slow, idle::find_freed_own_region)?;
                    }
                    _ => progress.newest = Some(regions::add_region(slow, want, progress.newest.is_some())?),
                }
            }
        }
    }
}

/// Backs the claimed `pieces`, and maps them in a new view. `None` if no view can be had.
fn stitch<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    pieces: Id,
    missing: u64,
) -> Outcome<Option<ViewId>, B> {
    supply::ensure_affordable(slow, missing)?;
    let mut piece = pieces;
    while piece != NIL {
        map_missing_pages(slow, piece)?;
        piece = slow.pool.lock().space.nodes[piece].link;
    }
    views::make(slow, pieces, want.align)
}

/// Puts a page behind each gap of a claim: a new one, an idle one, or one that a sibling pool gives up.
fn map_missing_pages<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, claim: Id) -> Outcome<(), B> {
    let node = slow.pool.lock().space.nodes[claim];
    let (mut claimed, zone) = (node.range(), node.zone);
    let mut asks_siblings = slow.policy.asks_siblings_before_growing;
    loop {
        let state = slow.pool.lock();
        let Some(gap) = state.pages.runs(claimed, false).next() else { return Ok(()) };
        let makes_views = state.makes_views();
        drop(state);
        claimed = Range::between(gap.addr, claimed.end());
        let move_idle = |slow: &mut SlowPath<B, P>| moves::move_idle_pages(slow, gap, zone);
        let has_moved = match (slow.policy.reuses_before_growing, makes_views) {
            (true, false) => move_idle(slow)?,
            // A large block has had its chance at idle pages by stitching. A small one takes any that is ready.
            (true, true) if zone == SMALL_ZONE => match slow.without_blocking(move_idle) {
                Err(Stop::Error(Error::Refused(Refusal::Busy))) => false,
                moved => moved?,
            },
            _ => false,
        };
        if has_moved {
            continue;
        }
        if core::mem::take(&mut asks_siblings) {
            let missing = slow.pool.lock().pages.missing(claimed);
            reclaim::ask_siblings(slow, missing);
        }
        match supply::map(slow, gap, zone) {
            Err(Stop::Short(_))
                if slow.policy.reclaims_pages
                    && (move_idle(slow)? || reclaim::ask_siblings(slow, gap.len)) => {}
            mapped => mapped?,
        }
    }
}

/// Releases the lock, and tells the observer of the block.
fn finish<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: Locked<P>,
    want: &ResolvedRequest,
    block: Block,
) -> Block {
    let Request { size, stream, .. } = want.request;
    pool.unlock_and_emit(state, || match want.extends {
        Some(_) => EventKind::Resized { addr: block.addr, size },
        None => EventKind::Allocated { addr: block.addr, size, stream },
    });
    block
}

fn known_zeros<B: Backend, P: Platform>(slow: &SlowPath<B, P>, block: Range) -> Range {
    let zeros = Range::between(slow.fresh.addr.max(block.addr), slow.fresh.end().min(block.end()));
    if zeros.len > 0 && slow.pool.lock().can(Capabilities::ZEROED) {
        zeros
    } else {
        Range::new(block.addr, 0)
    }
}
