//! Taking memory from the backend and giving it back, within the budget. Every result goes to [`crate::pages`].

use super::parts::Parts;
use super::slow::{Outcome, SlowPath, Stop};
use super::state::State;
use crate::budget::Charge;
use crate::{Backend, Capabilities, Fault, MemoryKind, Platform, Range, Shortage};

/// For more pages than this, asking the device first is cheaper than mapping until it refuses.
const PAGES_WORTH_ASKING: u64 = 256;

/// Refuses `len` more bytes if they and the pool's live blocks exceed the limit, so that no wait or move could help.
pub(super) fn beyond_limit<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    state: &State,
    len: u64,
) -> Option<Shortage> {
    let is_fixed = state.properties.kind == MemoryKind::Fixed;
    let most = if is_fixed { state.pages.held_bytes() } else { pool.budget().ceiling() };
    (state.counters.block_bytes.saturating_add(len) > most).then_some(Shortage::Limit)
}

/// Likewise for the whole device, which is asked only about a large request.
pub(super) fn exceeds_device<B: Backend, P: Platform>(pool: &Parts<B, P>, len: u64) -> bool {
    let state = pool.lock();
    let needed = state.counters.block_bytes.saturating_add(len);
    let worth_asking = len / state.properties.page_size > PAGES_WORTH_ASKING && !state.is_capturing();
    drop(state);
    worth_asking && pool.driver().memory_info().is_some_and(|info| needed > info.total)
}

/// Gives up before any work if `missing` bytes cannot be found even with every idle page.
pub(super) fn ensure_affordable<B: Backend, P: Platform>(
    slow: &SlowPath<B, P>,
    missing: u64,
) -> Outcome<(), B> {
    let (state, budget) = (slow.pool.lock(), slow.pool.budget());
    let siblings = budget.held().saturating_sub(state.pages.held_bytes());
    let spare = if slow.policy.reclaims_pages { state.pages.idle_bytes() + siblings } else { 0 };
    let growth = missing.saturating_sub(spare);
    let worth_asking = growth / state.properties.page_size > PAGES_WORTH_ASKING && !state.is_capturing();
    drop(state);
    if growth > budget.room() {
        return Err(Stop::Short(Shortage::Limit));
    }
    match worth_asking.then(|| slow.pool.driver().memory_info()).flatten() {
        Some(info) if growth > info.free.saturating_sub(budget.headroom()) => {
            Err(Stop::Short(Shortage::DeviceFull))
        }
        _ => Ok(()),
    }
}

/// Charges the budget for as many `step`s of `bytes` as the limit and the headroom allow, and at least one.
pub(super) fn charge<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    bytes: u64,
    step: u64,
) -> Outcome<Charge<'_, P::Lock>, B> {
    let budget = pool.budget();
    let info = (budget.headroom() > 0).then(|| pool.driver().memory_info()).flatten();
    let offered = info.map_or(bytes, |info| info.free.saturating_sub(budget.headroom()));
    if offered < step {
        return Err(Stop::Short(Shortage::DeviceFull));
    }
    let charge = budget.charge(bytes.min(offered), step);
    if charge.bytes() > 0 { Ok(charge) } else { Err(Stop::Short(Shortage::Limit)) }
}

/// Puts new pages behind as much of `gap`, from its start, as can be had.
pub(super) fn map<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, gap: Range) -> Outcome<(), B> {
    let page = slow.pool.lock().pages.page_at(gap.addr);
    let charge = charge(slow.pool, gap.len, page.home.len)?;
    let (mapped, result) = call_on_pages(slow.pool, Range::new(gap.addr, charge.bytes()), B::map);
    slow.pool.lock().pages.mapped(mapped, charge);
    slow.grown += mapped.len;
    let continues = slow.fresh.len > 0 && slow.fresh.end() == mapped.addr;
    slow.fresh = Range::between(if continues { slow.fresh.addr } else { mapped.addr }, mapped.end());
    match result {
        Err(Fault::Exhausted) if mapped.len > 0 => Ok(()),
        result => Ok(result?),
    }
}

/// Gives `pages` back, from their start. Those that went before a failure stay gone.
pub(super) fn unmap<B: Backend, P: Platform>(pool: &Parts<B, P>, pages: Range) -> Outcome<(), B> {
    let (unmapped, result) = call_on_pages(pool, pages, B::unmap);
    let stranded = pool.backend.release_stranded();
    let pages = &mut pool.lock().pages;
    pages.set_stranded(stranded, pool.budget());
    pages.unmapped(unmapped, pool.budget());
    Ok(result?)
}

/// Has the backend try again to give back what it could not. Returns the bytes that went.
pub(super) fn release_stranded<B: Backend, P: Platform>(pool: &Parts<B, P>) -> u64 {
    let state = pool.lock();
    if !(state.pages.is_paged() && state.may_wait()) {
        return 0;
    }
    drop(state);
    let stranded = pool.backend.release_stranded();
    let pages = &mut pool.lock().pages;
    let released = pages.stranded_bytes().saturating_sub(stranded);
    pages.set_stranded(stranded, pool.budget());
    released
}

/// Gives a region back, by the call that matches how it was got.
pub(super) fn return_region<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    backend_range: Range,
) -> Outcome<(), B> {
    let kind = pool.lock().properties.kind;
    Ok(match kind {
        MemoryKind::Pages => pool.driver().release(backend_range),
        MemoryKind::Segments => pool.driver().free_segment(backend_range),
        MemoryKind::Fixed => Ok(()),
    }?)
}

type Called<B> = Result<(), Fault<<B as Backend>::Error>>;

/// Makes `call` on `pages`: once if the backend takes runs, else page by page until one fails. Returns the pages that
/// it got through, and that failure.
fn call_on_pages<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    pages: Range,
    call: fn(&B, Range) -> Called<B>,
) -> (Range, Called<B>) {
    let (mut done, mut result) = (Range::new(pages.addr, 0), Ok(()));
    while done.len < pages.len && result.is_ok() {
        let state = pool.lock();
        let part = if state.can(Capabilities::RUNS) { pages } else { state.pages.page_at(done.end()).home };
        drop(state);
        result = call(pool.driver(), part).map(|()| done.len += part.len);
    }
    (done, result)
}
