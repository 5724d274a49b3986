//! Serving a request in a pool that has checks.
//!
//! A checked block takes memory whose work has finished, and is poisoned before the call returns. A fill in its stream's
//! order would not do: a program may have ordered another stream before the allocation, and write to the block there.

use super::zones::{self, Zones};
use super::{calls, landing, quarantine, sample};
use crate::deadline::Deadline;
use crate::pool::allocate::run::{self, Allocated, Served};
use crate::pool::allocate::tables;
use crate::pool::slow::{Locked, Parts, ResolvedRequest, SlowPath};
use crate::pool::state::{Placing, State, Watch};
use crate::pool::supply::pages;
use crate::streams::NO_STREAM;
use crate::{Backend, Check, Error, EventKind, Inspector, Platform, Properties, Range, Refusal, Request};

/// A request that has run out of memory empties the quarantine at most this often.
const MOST_ROUNDS: u32 = 4;

type Tried<B, T = Allocated> = Result<Option<T>, Error<<B as Backend>::Error>>;

/// Serves a request that the warm path has refused, as it does all that may be checked. It goes on with that path's lock.
#[inline(never)]
pub(crate) fn allocate<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    inspector: &dyn Inspector,
    mut state: Locked<'_, P>,
    request: Request,
) -> Served<B> {
    let is_passed_over = state.ledger().level == Check::Sample && !sample::count_down(&mut state);
    drop(state);
    let (level, deadline) = (pool.lock_started()?.ledger().level, &mut pool.deadline());
    // The backend may allocate in each of its calls, and checking that block would call it again.
    let is_nested = pool.is_nested();
    let checked = match level {
        _ if is_passed_over || is_nested => None,
        Check::Sample => with_guards(pool, inspector, request, deadline)?,
        _ => with_zones(pool, inspector, request, deadline)?,
    };
    let plainly = |deadline: &mut _| match level {
        Check::Sample => run::allocate_by(pool, request, deadline, |_, _| Ok(false)),
        _ if is_nested => unchecked(pool, request, deadline),
        _ => without_zones(pool, inspector, request, deadline),
    };
    checked.map_or_else(|| rather_than_fail(pool, request.size, deadline, plainly), Ok)
}

/// Empties the quarantine, with all the waiting that this takes, unless `size` bytes would not fit even so.
fn give_up_for<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    size: u64,
    deadline: &mut Deadline,
) -> Result<(), Error<B::Error>> {
    let is_beyond_limit = pages::exceeds_limit(pool, &pool.lock(), size);
    if is_beyond_limit || pages::exceeds_device(pool, size) {
        Ok(())
    } else {
        calls::give_up_all(pool, deadline).map(drop)
    }
}

/// Calls `serve` again for as long as it runs out of memory and the quarantine has had some to give.
fn rather_than_fail<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    size: u64,
    deadline: &mut Deadline,
    serve: impl Fn(&mut Deadline) -> Served<B>,
) -> Served<B> {
    let mut discharges = pool.lock().ledger().discharges;
    let mut served = serve(deadline);
    if !matches!(served, Err(Error::OutOfMemory(_))) {
        return served;
    }
    pool.lock().ledger_mut().starving += 1;
    for _ in 0..MOST_ROUNDS {
        if let Err(error) = give_up_for(pool, size, deadline) {
            served = Err(error);
            break;
        }
        // Other threads may have been the ones to let the blocks go.
        let now = pool.lock().ledger().discharges;
        if core::mem::replace(&mut discharges, now) == now {
            break;
        }
        pool.lock().uncount_failure();
        served = serve(deadline);
        if !matches!(served, Err(Error::OutOfMemory(_))) {
            break;
        }
    }
    let mut state = pool.lock();
    state.ledger_mut().starving = state.ledger().starving.saturating_sub(1);
    served
}

/// The lock and the request, if its block can be checked. A graph writes to its freed memory again at each launch, and the
/// other kinds have no addresses to spare.
fn resolve<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    request: Request,
    deadline: &mut Deadline,
) -> Tried<B, (Locked<'a, P>, ResolvedRequest)> {
    let mut state = tables::make_room(pool, pool.lock(), deadline)?;
    let want = ResolvedRequest::new(&mut state, Request { hint: None, ..request })?;
    let is_ordinary = !(want.is_private() || request.is_exact || request.has_own_pages);
    Ok(is_ordinary.then_some((state, want)))
}

/// A block between red zones, unless that would take a wait or a capture forbids it.
fn with_zones<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    inspector: &dyn Inspector,
    request: Request,
    deadline: &mut Deadline,
) -> Tried<B> {
    calls::tend(pool, None);
    deadline.may_block().then(|| calls::keep_pace(pool));
    calls::patrol(pool);
    let site = inspector.site();
    for try_hard in [false, true] {
        let Some((state, want)) = resolve(pool, request, deadline)?.filter(|(state, _)| state.may_wait())
        else {
            break;
        };
        // Only a grace period finishes what an owner has pending, and the program may never make one.
        let pending = state.streams().pending_for(NO_STREAM) - state.streams().pending_for(want.reuser);
        let budget = quarantine::budget(pool, &state);
        let is_stuck = state.streams().is_owner(want.reuser) && pending > budget
            || landing::is_stalled(&state, want.reuser, budget);
        let watch =
            Watch { placing: zones::placing(request.size, want.align), wants_finished: !is_stuck, site };
        let Ok(padded) = want.watched(&state, watch) else { break };
        if let Some(allocated) = run::try_serve(pool, state, &padded, try_hard, deadline)? {
            return Ok(Some(poison(pool, inspector, allocated, want.len, !request.is_overwritten)));
        }
        calls::give_way(pool, deadline)?;
    }
    Ok(None)
}

/// A block as a pool without checks would give it. It still passes through the quarantine, and so leaves it finished.
fn without_zones<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    inspector: &dyn Inspector,
    request: Request,
    deadline: &mut Deadline,
) -> Served<B> {
    let site = inspector.site();
    let Some((state, want)) = resolve(pool, request, deadline)? else {
        return unchecked(pool, request, deadline);
    };
    let watch = Watch { placing: Placing::Between { front: 0, back: 0 }, wants_finished: false, site };
    let want = ResolvedRequest { watch: Some(watch), ..want };
    let allocated = serve_or_give_up(pool, state, &want, deadline)?;
    Ok(poison(pool, inspector, allocated, want.len, !request.is_overwritten))
}

/// The last resort may wait for the whole device. The quarantine goes first, where the wait for that has an end.
fn serve_or_give_up<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: Locked<'_, P>,
    want: &ResolvedRequest,
    deadline: &mut Deadline,
) -> Served<B> {
    if state.has_undeclared_uses() {
        return run::serve(pool, state, want, deadline);
    }
    if let Some(allocated) = run::try_serve(pool, state, want, true, deadline)? {
        return Ok(allocated);
    }
    give_up_for(pool, want.len, deadline)?;
    run::serve(pool, pool.lock(), want, deadline)
}

/// Grows a block that is not itself checked, in a pool that has checks.
pub(crate) fn grow<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    want: &ResolvedRequest,
    deadline: &mut Deadline,
) -> Served<B> {
    rather_than_fail(pool, want.len, deadline, |deadline| serve_or_give_up(pool, pool.lock(), want, deadline))
}

/// A block that cannot be checked. The quarantine gives way before the request waits for the program's work.
fn unchecked<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    request: Request,
    deadline: &mut Deadline,
) -> Served<B> {
    for has_given_way in [false, true] {
        let mut state = tables::make_room(pool, pool.lock(), deadline)?;
        let (want, may_abandon) = (ResolvedRequest::new(&mut state, request)?, !state.has_undeclared_uses());
        match run::try_serve(pool, state, &want, true, deadline) {
            Ok(Some(allocated)) => return Ok(allocated),
            Ok(None) => {}
            Err(Error::Refused(Refusal::NoRoom)) => break,
            Err(error) => return Err(error),
        }
        if !has_given_way {
            calls::give_way(pool, deadline)?;
        } else if may_abandon || request.is_exact {
            give_up_for(pool, request.size, deadline)?;
        }
    }
    run::allocate_by(pool, request, deadline, |place, deadline| calls::vacate(pool, place, deadline))
}

/// A block against an unmapped page, if one is due and the pool can afford it.
#[cold]
fn with_guards<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    inspector: &dyn Inspector,
    request: Request,
    deadline: &mut Deadline,
) -> Tried<B> {
    let started = pool.platform.now();
    let Some(is_at_end) = sample::take_turn(&mut pool.lock(), request.size, started) else { return Ok(None) };
    calls::tend(pool, None);
    let watch =
        Watch { placing: Placing::Guarded { is_at_end }, wants_finished: false, site: inspector.site() };
    let resolved = resolve(pool, request, deadline)?.filter(|(state, _)| state.may_wait());
    let Some((mut state, want)) = resolved else { return Ok(None) };
    let Ok(guarded) = want.watched(&state, watch) else { return Ok(None) };
    let reusable = state.reserve_cut().and_then(|()| state.reserve_index_for(&request)).ok();
    let allocated = if let Some(slot) = reusable.and_then(|()| sample::take_reusable(&mut state, &guarded)) {
        let block = state.revive(slot, &request, watch);
        let Request { size, stream, .. } = request;
        pool.unlock_and_emit(state, || EventKind::Allocated { addr: block.addr, size, stream });
        Some(Allocated::new(block, want.len))
    } else if SlowPath::run(pool, state, deadline, |slow| sample::make_room(slow, &guarded))? {
        let served = run::try_serve(pool, pool.lock(), &guarded, false, deadline)?;
        served.map(|allocated| poison(pool, inspector, allocated, want.len, false))
    } else {
        None
    };
    let took = pool.platform.now().saturating_sub(started);
    sample::pause(&mut pool.lock(), took);
    Ok(allocated)
}

/// Fills the red zones of a new block, and if it is to be `whole` the block too, unless earlier work may still use them.
fn poison<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    inspector: &dyn Inspector,
    allocated: Allocated,
    len: u64,
    whole: bool,
) -> Allocated {
    let (state, block) = (pool.lock(), allocated.block);
    let is_ready = |state: &State, id| state.may_give_back() && !state.has_earlier_work(id);
    let slot = state.resolve_checked(block).filter(|&id| is_ready(&state, id));
    let Some(slot) = slot.and_then(|id| state.ledger().slot_of(id)) else {
        return Allocated { len, ..allocated };
    };
    let zones = Zones::of(&state, slot);
    // Poison touches all of these, so huge pages cost no memory, and they are far quicker to seal.
    let Properties { earns_huge_pages, page_size, .. } = *state.properties();
    let fresh = Range::between(allocated.zeros.addr, allocated.zeros.end().min(zones.body.end()));
    let dense = (whole && earns_huge_pages).then(|| fresh.shrink_to(page_size)).flatten();
    let _slow = SlowPath::begin(pool, state, Deadline::OVER);
    dense.inspect(|&pages| pool.backend.advise_huge(pages, true));
    let has_zones = zones.fill(inspector, whole);
    let mut state = pool.lock();
    state.ledger_mut().records[slot].has_zones = has_zones;
    state.ledger_mut().checked_blocks += u64::from(has_zones && zones.front.len + zones.back.len > 0);
    drop(state);
    Allocated { block, len, zeros: if whole { Range::new(block.addr, 0) } else { allocated.zeros } }
}
