//! The slow path of allocating and resizing: carrying out the steps of [`plan`], with rising effort.
//!
//! [`serve`] → [`turns::run_in_turn`] → [`escalate`] → [`run_plan`] → ([`stitch`] →) [`wait_and_map`] →
//! [`map_missing_pages`]

use super::node::SMALL_ZONE;
use super::parts::{Locked, Parts};
use super::plan::{self, Progress, Step};
use super::policy::{Effort, Policy};
use super::search::{Candidate, ResolvedRequest};
use super::slow::{Outcome, SlowPath, Stop, explain};
use super::{capture, fences, idle, moves, reclaim, regions, supply, turns, views};
use crate::pages::ViewId;
use crate::placement::Zone;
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
    let policy = Policy::new(&pool.config, state.stitches(), Effort::Normal);
    let step = plan::next_step(&mut state, want, &policy, &mut { Progress::NONE })?;
    if let Some(block) = plan::take_at_once(&mut state, want, &step)? {
        return Ok(Allocated::new(finish(pool, state, want, block), want.len));
    }
    let size = want.request.size;
    if let Some(shortage) = supply::beyond_limit(pool, &state, want.len) {
        drop(state);
        return Err(explain(pool, Stop::Short(shortage), size));
    }
    turns::run_in_turn(
        pool,
        state,
        size,
        || supply::exceeds_device(pool, want.len),
        |slow| {
            let block = escalate(slow, want)?;
            Ok(Allocated { block, len: want.len, zeros: known_zeros(slow, Range::new(block.addr, size)) })
        },
    )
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
        let step = plan::next_step(&mut state, want, &slow.policy, &mut progress)?;
        if let Some(block) = plan::take_at_once(&mut state, want, &step)? {
            return Ok(finish(pool, state, want, block));
        }
        match step {
            Step::WaitAndMap(Candidate { hole, range, missing, .. }) => {
                state.reserve_cut()?;
                let claimed = state.pages.widen_over_gaps(range);
                let claim = state.claim(hole, claimed);
                drop(state);
                let is_ready =
                    supply::ensure_affordable(slow, missing).and_then(|()| wait_and_map(slow, want, claim));
                let mut state = pool.lock();
                if matches!(is_ready, Ok(true)) && plan::must_borrow(&state, want, claim) {
                    state.space.nodes[claim].zone = want.zone;
                    progress.newest = Some(state.unclaim(claim));
                    continue;
                }
                let hole = state.unclaim(claim);
                if is_ready? {
                    let block = plan::occupy(&mut state, want, hole, range)?;
                    return Ok(finish(pool, state, want, block));
                }
                progress.waits_left = 0;
            }
            Step::Stitch { kept, missing } => {
                let pieces = plan::claim_pieces(&mut state, want, kept)?;
                drop(state);
                let view = stitch(slow, want, (pieces, kept), missing, &mut progress);
                let mut state = pool.lock();
                if let Ok(Some(view)) = view {
                    let block = plan::occupy_view(&mut state, want, view, pieces)?;
                    return Ok(finish(pool, state, want, block));
                }
                plan::unclaim_pieces(&mut state, pieces, kept);
                match view {
                    // A place at home can use the short ends of pages, which pieces pass over.
                    Err(Stop::Short(_)) if slow.policy.is_exhaustive => progress.may_stitch = false,
                    view => view.map(drop)?,
                }
            }
            step => {
                drop(state);
                match step {
                    Step::Poll(skipped) => fences::poll(slow, skipped)?,
                    Step::WaitForStream(stream) => {
                        if !fences::order_after(slow, stream, want.reuser)? {
                            progress.waits_left = 0;
                        }
                    }
                    Step::WaitForAll => fences::wait_for_all(slow, false).map(drop)?,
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

/// Makes the claimed `pieces` ready for the request, and returns their view: the `kept` one, or a new one. With `None`,
/// `progress` rules out what stood in the way.
fn stitch<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    (pieces, kept): (Id, Option<ViewId>),
    missing: u64,
    progress: &mut Progress,
) -> Outcome<Option<ViewId>, B> {
    supply::ensure_affordable(slow, missing)?;
    let mut piece = pieces;
    while piece != NIL {
        if !wait_and_map(slow, want, piece)? {
            progress.waits_left = 0;
            return Ok(None);
        }
        piece = slow.pool.lock().space.nodes[piece].link;
    }
    let view = if kept.is_some() { kept } else { views::make(slow, pieces, want.align)? };
    progress.may_stitch = view.is_some();
    Ok(view)
}

/// Makes a claim ready for the request. Returns `false` if work on it did not finish, so that another must be found.
fn wait_and_map<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    claim: Id,
) -> Outcome<bool, B> {
    // A claim's pending ranges cannot change, so one pass over them is enough.
    let node = slow.pool.lock().space.nodes[claim];
    let mut rest = node.hole().pending;
    loop {
        let state = slow.pool.lock();
        let obstacle = state.pending.skip_to_obstacle(&state.streams, &mut rest, want.reuser);
        drop(state);
        match obstacle {
            None => return map_missing_pages(slow, node.range(), node.zone).map(|()| true),
            Some(point) if !fences::order_after(slow, point.stream(), want.reuser)? => return Ok(false),
            Some(_) => {}
        }
    }
}

/// Puts a page behind each gap of a claimed range: a new one, an idle one, or one that a sibling pool gives up.
fn map_missing_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut claimed: Range,
    zone: Zone,
) -> Outcome<(), B> {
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
            slow.without_blocking(|slow| reclaim::ask_siblings(slow, missing));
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
