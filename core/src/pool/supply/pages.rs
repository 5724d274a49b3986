//! Taking memory from the backend and giving it back, within the budget. Every result goes to [`crate::pages`].

use super::{host, idle};
use crate::budget::Charge;
use crate::pages::Page;
use crate::placement::Zone;
use crate::pool::slow::policy::{self, NewPages};
use crate::pool::slow::{Outcome, Parts, SlowPath, Stop, fences};
use crate::pool::state::{Gauge, State};
use crate::streams::NO_STREAM;
use crate::{Backend, Budget, Fault, MemoryKind, Platform, Range, Shortage};

/// For more pages than this, asking the device first is cheaper than mapping until it refuses.
const PAGES_WORTH_ASKING: u64 = 256;

/// Whether `len` more bytes and the pool's live blocks exceed the limit, so that no wait or move could help.
pub(crate) fn exceeds_limit<B: Backend, P: Platform>(pool: &Parts<B, P>, state: &State, len: u64) -> bool {
    let is_fixed = state.properties().kind == MemoryKind::Fixed;
    let most =
        if is_fixed { state.pages().held_bytes() } else { pool.budgets().least_limit().unwrap_or(u64::MAX) };
    state.counters().block_bytes.saturating_add(len) > most
}

/// Likewise for the whole device, which is asked only about a large request.
pub(crate) fn exceeds_device<B: Backend, P: Platform>(pool: &Parts<B, P>, len: u64) -> bool {
    let state = pool.lock();
    let needed = state.counters().block_bytes.saturating_add(len);
    let worth_asking = len / state.properties().page_size > PAGES_WORTH_ASKING && !state.is_capturing();
    drop(state);
    worth_asking && pool.counted_backend().memory_info().is_some_and(|info| needed > info.total)
}

/// Gives up before any work if `missing` bytes cannot be found even with every idle page whose work has finished.
pub(crate) fn ensure_affordable<B: Backend, P: Platform>(
    slow: &SlowPath<B, P>,
    missing: u64,
) -> Outcome<(), B> {
    let reclaims = slow.policy.reclaims_pages || slow.policy.asks_siblings_before_growing;
    // Counting exactly takes a pass over the holes. It spares moves that would not be enough.
    let counts_exactly = slow.policy.reclaims_regions && missing > 0 && slow.pool.lock().pending_bytes() > 0;
    if counts_exactly {
        fences::poll(slow, NO_STREAM)?;
    }
    let (mut state, budgets) = (slow.pool.lock(), slow.pool.budgets());
    let idle = match reclaims {
        true if counts_exactly && state.pages().is_paged() => idle::ready_bytes(&state, missing),
        true => state.idle_bytes(),
        false => 0,
    };
    let held = state.pages().held_bytes();
    let growth_of = |budget: &Budget<P::Lock>| {
        missing.saturating_sub(idle + if reclaims { budget.held().saturating_sub(held) } else { 0 })
    };
    let growth = growth_of(budgets.device);
    let worth_asking = growth / state.properties().page_size > PAGES_WORTH_ASKING && !state.is_capturing();
    drop(state);
    if budgets.each().any(|budget| growth_of(budget) > budget.room()) {
        return Err(Stop::Short(Shortage::Limit));
    }
    if growth > 0 && growth > device_room(slow, growth, worth_asking) {
        return Err(Stop::Short(Shortage::DeviceFull));
    }
    Ok(())
}

/// What the limit and the device let the pool take, as far as that decides on `bytes`.
pub(crate) fn room<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64) -> u64 {
    device_room(slow, bytes, true).min(slow.pool.budgets().room())
}

/// Likewise for the device's other pools, which this one's own limit does not bind.
pub(crate) fn room_for_siblings<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64) -> u64 {
    device_room(slow, bytes, true).min(slow.pool.budgets().device.room())
}

/// What the device has beyond the headroom, as far as that decides on `bytes`. Where the pool keeps no gauge, the
/// backend is asked only if the caller `insists`.
fn device_room<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64, insists: bool) -> u64 {
    let (pool, budget, keeps_headroom) = (slow.pool, slow.pool.budgets().device, slow.policy.keeps_headroom);
    let mut state = pool.lock();
    let is_gauged = Gauge::is_used(&pool.config, state.properties().capabilities)
        && !state.is_capturing()
        // A device that says it is full is tried only when no wait could help.
        && !(slow.policy.is_exhaustive && state.pending_bytes() == 0);
    if !is_gauged {
        drop(state);
        let info = insists.then(|| pool.counted_backend().memory_info()).flatten();
        return info.map_or(u64::MAX, |info| info.free);
    }
    if !state.gauge_mut().trust_last_reading(budget.held(), bytes, keeps_headroom) {
        drop(state);
        let info = pool.counted_backend().memory_info();
        state = pool.lock();
        state.gauge_mut().read(&pool.config, info, budget.held(), bytes);
    }
    state.gauge_mut().room(budget.held(), keeps_headroom)
}

pub(crate) fn is_gauged<B: Backend, P: Platform>(pool: &Parts<B, P>) -> bool {
    Gauge::is_used(&pool.config, pool.lock().properties().capabilities)
}

/// Tells the gauge how a request to the backend for `bytes` has ended. Its charge must have been settled.
pub(crate) fn note_answer<B: Backend, P: Platform, T>(
    pool: &Parts<B, P>,
    bytes: u64,
    answer: &Result<T, Fault<B::Error>>,
) {
    let (mut state, held) = (pool.lock(), pool.budgets().device.held());
    match answer {
        Err(Fault::Exhausted) => state.gauge_mut().refused(held),
        _ => state.gauge_mut().took(bytes, held),
    }
}

/// Charges the budget for as many `step`s of `bytes` as the limit and the headroom allow, and at least one.
pub(crate) fn charge<'a, B: Backend, P: Platform>(
    slow: &SlowPath<'a, B, P>,
    bytes: u64,
    step: u64,
) -> Outcome<Charge<'a, P::Lock>, B> {
    let offered = device_room(slow, bytes, false);
    if offered < step {
        return Err(Stop::Short(Shortage::DeviceFull));
    }
    let charge = slow.pool.budgets().charge(bytes.min(offered), step);
    if charge.bytes() > 0 { Ok(charge) } else { Err(Stop::Short(Shortage::Limit)) }
}

/// Puts new pages behind some of `gap`, from its start, for a block of `zone`.
pub(crate) fn map<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    gap: Range,
    zone: Zone,
) -> Outcome<(), B> {
    let state = slow.pool.lock();
    let (new, unit) = (slow.policy.new_pages(&state, gap, zone), state.properties().page_size);
    let earns_huge_pages = state.properties().earns_huge_pages;
    drop(state);
    let mapped = match new {
        NewPages::Units => map_units(slow, gap, unit)?,
        NewPages::One { len, step } => map_one_page(slow, Range::new(gap.addr, len), step)?,
    };
    if earns_huge_pages {
        host::choose_huge_pages(slow.pool, mapped, zone);
    }
    let mut state = slow.pool.lock();
    let medium = slow.policy.largest_medium(&state);
    state.raise_medium_block(medium);
    slow.grown += mapped.len;
    let continues = slow.fresh.len > 0 && slow.fresh.end() == mapped.addr;
    slow.fresh = Range::between(if continues { slow.fresh.addr } else { mapped.addr }, mapped.end());
    Ok(())
}

/// Maps as many pages of one `unit` as can be had, and returns them.
fn map_units<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, gap: Range, unit: u64) -> Outcome<Range, B> {
    let charge = charge(slow, gap.len, unit)?;
    let (mapped, result) = call_on_pages(slow.pool, Range::new(gap.addr, charge.bytes()), B::map);
    slow.pool.lock().note_mapped(mapped, charge);
    note_answer(slow.pool, mapped.len, &result);
    match result {
        Err(Fault::Exhausted) if mapped.len > 0 => Ok(mapped),
        result => Ok(result.inspect_err(|_| slow.grown += mapped.len).map(|()| mapped)?),
    }
}

/// Maps one page of as many `step`s of `gap` as can be had, and returns it.
fn map_one_page<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut gap: Range,
    step: u64,
) -> Outcome<Range, B> {
    loop {
        let charge = charge(slow, gap.len, step)?;
        let page = Page { home: Range::new(gap.addr, charge.bytes()) };
        slow.pool.lock().prepare_page(page)?;
        let result = slow.pool.counted_backend().map(page.home);
        match result {
            Ok(()) => slow.pool.lock().note_mapped_page(page, charge),
            Err(Fault::Exhausted) if page.home.len > step => {
                gap.len = (page.home.len / 4).max(step);
                continue;
            }
            Err(_) => drop(charge),
        }
        note_answer(slow.pool, page.home.len, &result);
        return Ok(result.map(|()| page.home)?);
    }
}

/// Gives `pages` back, from their start. Those that went before a failure stay gone.
pub(crate) fn unmap<B: Backend, P: Platform>(pool: &Parts<B, P>, pages: Range) -> Outcome<(), B> {
    let (unmapped, result) = call_on_pages(pool, pages, B::unmap);
    let stranded = pool.backend.release_stranded();
    let mut state = pool.lock();
    state.set_stranded(stranded, pool.budgets());
    state.note_unmapped(unmapped, pool.budgets());
    Ok(result?)
}

/// Has the backend try again to give back what it could not. Returns the bytes that went.
pub(crate) fn release_stranded<B: Backend, P: Platform>(pool: &Parts<B, P>) -> u64 {
    let state = pool.lock();
    if !(state.pages().is_paged() && state.may_wait()) {
        return 0;
    }
    drop(state);
    let stranded = pool.backend.release_stranded();
    let mut state = pool.lock();
    let released = state.pages().stranded_bytes().saturating_sub(stranded);
    state.set_stranded(stranded, pool.budgets());
    released
}

/// Gives a region back, by the call that matches how it was got.
pub(crate) fn return_region<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    backend_range: Range,
) -> Outcome<(), B> {
    let kind = pool.lock().properties().kind;
    Ok(match kind {
        MemoryKind::Pages => pool.counted_backend().release(backend_range),
        MemoryKind::Segments => pool.counted_backend().free_segment(backend_range),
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
        let part = if policy::calls_on_runs(&state) { pages } else { state.pages().page_at(done.end()).home };
        drop(state);
        result = call(pool.counted_backend(), part).map(|()| done.len += part.len);
    }
    (done, result)
}
