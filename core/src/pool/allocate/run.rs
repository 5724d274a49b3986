//! The slow path of allocating and resizing: carrying out the steps of [`plan`], with rising effort.
//!
//! [`serve`] → [`turns::run_in_turn`] → [`escalate`] → [`run_plan`] → [`place_at_home`] or [`stitch`]

use super::plan::{self, Progress, Step};
use super::search::Candidate;
use super::{tables, turns};
use crate::deadline::Deadline;
use crate::pool::slow::policy::{Effort, Policy};
use crate::pool::slow::waits::LastResort;
use crate::pool::slow::{Locked, Outcome, Parts, Reach, ResolvedRequest, SlowPath, Stop, explain, fences};
use crate::pool::state::State;
use crate::pool::stitch::views;
use crate::pool::supply::{fill, idle, pages, reclaim, regions};
use crate::streams::NO_STREAM;
use crate::table::NIL;
use crate::{
    Backend, Block, Capabilities, Error, EventKind, Platform, Pressure, Range, Refusal, Request, Shortage,
};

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
    pub(crate) fn new(block: Block, len: u64) -> Self {
        Self { block, len, zeros: Range::new(block.addr, 0) }
    }
}

pub(crate) type Served<B> = Result<Allocated, Error<<B as Backend>::Error>>;

/// Serves a request that the warm path could not.
#[cold]
#[inline(never)]
pub(crate) fn allocate_slowly<B: Backend, P: Platform>(pool: &Parts<B, P>, request: Request) -> Served<B> {
    allocate_by(pool, request, &mut pool.deadline(), |_, _| Ok(false))
}

/// Likewise, for a call that may have waited already. If only one place will do, `vacate` may free a part of it without a
/// wait for the program's work, and says whether it did.
pub(crate) fn allocate_by<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    request: Request,
    deadline: &mut Deadline,
    vacate: impl Fn(Range, &mut Deadline) -> Result<bool, Error<B::Error>>,
) -> Served<B> {
    let mut state = tables::make_room(pool, pool.lock_started()?, deadline)?;
    let want = ResolvedRequest::new(&mut state, request)?;
    let Some(place) = request.hint.filter(|_| request.is_exact).map(|addr| Range::new(addr, want.len)) else {
        return serve(pool, state, &want, deadline);
    };
    // No other place will do, so the work on this one is worth waiting for.
    let mut last_resort = LastResort::new(pool, &state, want.reuser, false);
    let mut served = serve(pool, state, &want, deadline);
    while matches!(served, Err(Error::Refused(Refusal::NoRoom)))
        && plan::may_come_free(&mut pool.lock(), &want)
        && (vacate(place, deadline)? || last_resort.wait(pool, Reach::Nobody, deadline)?)
    {
        served = serve(pool, pool.lock(), &want, deadline);
    }
    served
}

/// Serves a request, at once if a place is ready, and otherwise in turn.
pub(crate) fn serve<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    deadline: &mut Deadline,
) -> Served<B> {
    if let Some(block) = take_if_ready(pool, &mut state, want)? {
        return Ok(Allocated::new(finish(pool, state, want, block), want.len));
    }
    drop(state);
    // Whatever comes of this, the plan below starts afresh.
    pool.platform.relieve(Pressure::Growing);
    let size = want.request.size;
    let is_beyond_limit = || pages::exceeds_limit(pool, &pool.lock(), want.len);
    if is_beyond_limit() && (!pool.platform.relieve(Pressure::Exhausted) || is_beyond_limit()) {
        return Err(explain(pool, Stop::Short(Shortage::Limit), size));
    }
    let is_hopeless = || pages::exceeds_device(pool, want.len);
    turns::run_in_turn(pool, pool.lock(), (size, want.reuser), deadline, is_hopeless, |slow| {
        reclaim::fit_under_limit(slow, want.len)?;
        let block = escalate(slow, want)?;
        Ok(with_zeros(slow, want, block))
    })
}

/// Like [`serve`], but gives `None` rather than wait for work or ask the program for memory. Unless it is to
/// `try_hard`, it also keeps the headroom and moves no page.
pub(crate) fn try_serve<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    try_hard: bool,
    deadline: &mut Deadline,
) -> Result<Option<Allocated>, Error<B::Error>> {
    if let Some(block) = take_if_ready(pool, &mut state, want)? {
        return Ok(Some(Allocated::new(finish(pool, state, want, block), want.len)));
    }
    drop(state);
    pool.platform.relieve(Pressure::Growing);
    turns::try_once(pool, pool.lock(), deadline, |slow| {
        reclaim::fit_under_limit(slow, want.len)?;
        let block = if try_hard { escalate(slow, want) } else { run_plan(slow, want, Effort::Normal) }?;
        Ok(with_zeros(slow, want, block))
    })
}

/// Makes the block, if a wider search than the warm path's finds a place that lacks nothing.
fn take_if_ready<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: &mut State,
    want: &ResolvedRequest,
) -> Result<Option<Block>, Refusal> {
    let policy = Policy::new(&pool.config, state, Effort::Normal);
    let step = plan::next_step(state, want, &policy, &mut { Progress::NONE })?;
    if state.is_over_limit() { Ok(None) } else { plan::take_at_once(state, want, &step) }
}

/// Runs the plan at each effort in turn, for as long as it runs short.
fn escalate<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, want: &ResolvedRequest) -> Outcome<Block, B> {
    let mut effort = Effort::Normal;
    while effort < Effort::Exhaustive {
        let shortage = match run_plan(slow, want, effort) {
            Err(Stop::Short(shortage)) if !pages::exceeds_device(slow.pool, want.len) => shortage,
            done => return done,
        };
        pages::release_stranded(slow.pool);
        let may_be_headroom = shortage == Shortage::DeviceFull && pages::is_gauged(slow.pool);
        effort = effort.next(may_be_headroom, &slow.pool.lock());
    }
    match run_plan(slow, want, Effort::Exhaustive) {
        Err(Stop::Short(shortage)) => take_from_lender(slow, want)?.ok_or(Stop::Short(shortage)),
        done => done,
    }
}

/// Tries the private sets that [lend](crate::Pool::lend_private_set) to the request's stream.
fn take_from_lender<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
) -> Outcome<Option<Block>, B> {
    let (pool, request) = (slow.pool, want.request);
    let stream = request.stream.filter(|_| !want.is_private() && !request.has_own_pages);
    for set in (0..).map_while(|index| pool.lock().sets().lender(stream?, index)) {
        let want = ResolvedRequest::new(&mut pool.lock(), request.in_set(set));
        match want.map_err(Stop::from).and_then(|want| run_plan(slow, &want, Effort::Exhaustive)) {
            // Another thread may have released the set.
            Err(Stop::Short(_) | Stop::Error(Error::Refused(Refusal::UnknownSet))) => {}
            done => return done.map(Some),
        }
    }
    Ok(None)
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
        let block = match step {
            Step::Map(place) => place_at_home(slow, state, want, place, &mut progress)?,
            Step::Stitch { missing } => stitch(slow, state, want, missing, &mut progress)?,
            Step::ReleaseExported { hole, page } => {
                reclaim::release_pages(slow, state, hole, page).map(|()| None)?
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
                None
            }
        };
        if let Some(block) = block {
            return Ok(block);
        }
    }
}

/// Claims `place`, backs it, and makes the block there. `None` if the place went to the request's private set instead.
fn place_at_home<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    place: Candidate,
    progress: &mut Progress,
) -> Outcome<Option<Block>, B> {
    state.reserve_cut()?;
    let (hole, pages) = (state.node(place.hole), state.pages());
    let least_page = if want.is_private() { 0 } else { slow.policy.least_page(&state, hole.zone) };
    let claimed = pages.run_on(pages.widen_over_gaps(place.range), least_page, hole.end());
    let missing = state.pages().missing(claimed);
    let claim = state.claim(place.hole, claimed);
    drop(state);
    let backed = pages::ensure_affordable(slow, missing).and_then(|()| fill::back(slow, claim));
    let mut state = slow.pool.lock();
    let backed = backed.and_then(|()| Ok(want.ensure_set_exists(&state)?));
    if backed.is_ok() && plan::must_borrow(&state, want, claim) {
        progress.newest = Some(state.lend_claim(claim, want.zone));
        return Ok(None);
    }
    let hole = state.unclaim(claim);
    backed?;
    let block = plan::occupy(&mut state, want, hole, place.range)?;
    Ok(Some(finish(slow.pool, state, want, block)))
}

/// Claims the chosen pieces, backs the `missing` bytes of them, maps them in a new view, and makes the block there. `None`
/// if no view can be had.
fn stitch<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    missing: u64,
    progress: &mut Progress,
) -> Outcome<Option<Block>, B> {
    let (pool, pieces) = (slow.pool, state.claim_pieces()?);
    let calls_before = state.counters().driver_calls;
    drop(state);
    let next = |&piece: &_| Some(pool.lock().node(piece).link).filter(|&next| next != NIL);
    let view = pages::ensure_affordable(slow, missing)
        .and_then(|()| {
            core::iter::successors(Some(pieces), next).try_for_each(|piece| fill::back(slow, piece))
        })
        .and_then(|()| views::make(slow, pieces, want.align));
    let mut state = pool.lock();
    if slow.policy.has_view_budget {
        let calls = state.counters().driver_calls - calls_before;
        state.spend_view_calls(calls);
    }
    if let Ok(Some(view)) = view {
        let block = plan::occupy_view(&mut state, want, view, pieces)?;
        return Ok(Some(finish(pool, state, want, block)));
    }
    state.unclaim_pieces(pieces);
    progress.may_stitch = false;
    match view {
        // A place at home can use the short ends of pages, which pieces pass over.
        Err(Stop::Short(_)) if slow.policy.is_exhaustive => Ok(None),
        view => view.map(|_| None),
    }
}

/// Releases the lock, and tells the observer of the block.
fn finish<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    want: &ResolvedRequest,
    block: Block,
) -> Block {
    let watch = want.watch.filter(|_| pool.platform.inspector().is_some());
    let block = watch.map_or(block, |watch| state.watch(block.node, &want.request, watch));
    let Request { size, stream, .. } = want.request;
    pool.unlock_and_emit(state, || match want.extends {
        Some(_) => EventKind::Resized { addr: block.addr, size },
        None => EventKind::Allocated { addr: block.addr, size, stream },
    });
    block
}

/// The block, with the part of it that is on new pages.
fn with_zeros<B: Backend, P: Platform>(
    slow: &SlowPath<B, P>,
    want: &ResolvedRequest,
    block: Block,
) -> Allocated {
    let zeros =
        Range::between(slow.fresh.addr.max(block.addr), slow.fresh.end().min(block.addr + want.request.size));
    let are_known = zeros.len > 0 && slow.pool.lock().can(Capabilities::ZEROED);
    Allocated { block, len: want.len, zeros: if are_known { zeros } else { Range::new(block.addr, 0) } }
}
