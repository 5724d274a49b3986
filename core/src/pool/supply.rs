//! Taking memory from the backend and giving it back, within the budget. Every result goes to [`crate::pages`].

use super::gauge::Gauge;
use super::node::{OWN_ZONE, SMALL_ZONE};
use super::parts::Parts;
use super::slow::{Outcome, SlowPath, Stop};
use super::state::State;
use super::{fences, idle, residence};
use crate::budget::Charge;
use crate::pages::Page;
use crate::placement::Zone;
use crate::streams::NO_STREAM;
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
    let most = if is_fixed { state.pages.held_bytes() } else { pool.budget().limit().unwrap_or(u64::MAX) };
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

/// Gives up before any work if `missing` bytes cannot be found even with every idle page whose work has finished.
pub(super) fn ensure_affordable<B: Backend, P: Platform>(
    slow: &SlowPath<B, P>,
    missing: u64,
) -> Outcome<(), B> {
    let reclaims = slow.policy.reclaims_pages || slow.policy.asks_siblings_before_growing;
    // Counting exactly takes a pass over the holes. It spares moves that would not be enough.
    let counts_exactly = slow.policy.reclaims_regions && missing > 0 && slow.pool.lock().pending_bytes() > 0;
    if counts_exactly {
        fences::poll(slow, NO_STREAM)?;
    }
    let (mut state, budget) = (slow.pool.lock(), slow.pool.budget());
    let siblings = budget.held().saturating_sub(state.pages.held_bytes());
    let spare = match reclaims {
        true if counts_exactly && state.pages.is_paged() => idle::ready_bytes(&state, missing) + siblings,
        true => state.idle_bytes() + siblings,
        false => 0,
    };
    let growth = missing.saturating_sub(spare);
    let worth_asking = growth / state.properties.page_size > PAGES_WORTH_ASKING && !state.is_capturing();
    drop(state);
    if growth > budget.room() {
        return Err(Stop::Short(Shortage::Limit));
    }
    if growth > 0 && growth > device_room(slow, growth, worth_asking) {
        return Err(Stop::Short(Shortage::DeviceFull));
    }
    Ok(())
}

/// What the limit and the device let the pool take, as far as that decides on `bytes`.
pub(super) fn room<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64) -> u64 {
    device_room(slow, bytes, true).min(slow.pool.budget().room())
}

/// What the device has beyond the headroom, as far as that decides on `bytes`. Where the pool keeps no gauge, the
/// backend is asked only if the caller `insists`.
fn device_room<B: Backend, P: Platform>(slow: &SlowPath<B, P>, bytes: u64, insists: bool) -> u64 {
    let (pool, budget, keeps_headroom) = (slow.pool, slow.pool.budget(), slow.policy.keeps_headroom);
    let mut state = pool.lock();
    let is_gauged = Gauge::is_used(&pool.config, state.properties.capabilities)
        && !state.is_capturing()
        // A device that says it is full is tried only when no wait could help.
        && !(slow.policy.is_exhaustive && state.pending_bytes() == 0);
    if !is_gauged {
        drop(state);
        let info = insists.then(|| pool.driver().memory_info()).flatten();
        return info.map_or(u64::MAX, |info| info.free.saturating_sub(budget.headroom()));
    }
    let hard = budget.headroom();
    if hard > 0 || !state.gauge.trust_last_reading(budget.held(), bytes, keeps_headroom) {
        drop(state);
        let info = pool.driver().memory_info();
        state = pool.lock();
        state.gauge.read(&pool.config, info, budget.held(), bytes);
    }
    let held = budget.held();
    state.gauge.room(held, keeps_headroom).min(state.gauge.room(held, false).saturating_sub(hard))
}

pub(super) fn is_gauged<B: Backend, P: Platform>(pool: &Parts<B, P>) -> bool {
    Gauge::is_used(&pool.config, pool.lock().properties.capabilities)
}

/// Tells the gauge how a request to the backend for `bytes` has ended. Its charge must have been settled.
pub(super) fn note_answer<B: Backend, P: Platform, T>(
    pool: &Parts<B, P>,
    bytes: u64,
    answer: &Result<T, Fault<B::Error>>,
) {
    let (gauge, held) = (&mut pool.lock().gauge, pool.budget().held());
    match answer {
        Err(Fault::Exhausted) => gauge.refused(held),
        _ => gauge.took(bytes, held),
    }
}

/// Charges the budget for as many `step`s of `bytes` as the limit and the headroom allow, and at least one.
pub(super) fn charge<'a, B: Backend, P: Platform>(
    slow: &SlowPath<'a, B, P>,
    bytes: u64,
    step: u64,
) -> Outcome<Charge<'a, P::Lock>, B> {
    let budget = slow.pool.budget();
    let offered = device_room(slow, bytes, budget.headroom() > 0);
    if offered < step {
        return Err(Stop::Short(Shortage::DeviceFull));
    }
    let charge = budget.charge(bytes.min(offered), step);
    if charge.bytes() > 0 { Ok(charge) } else { Err(Stop::Short(Shortage::Limit)) }
}

/// Puts new pages behind some of `gap`, from its start, for a block of `zone`.
pub(super) fn map<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    gap: Range,
    zone: Zone,
) -> Outcome<(), B> {
    let state = slow.pool.lock();
    let (pages, unit) = (&state.pages, state.properties.page_size);
    let (len, step) = match state.stitches() {
        false => (gap.len, unit),
        // A page that comes back from a suspend has its old length.
        true if pages.missing(Range::new(gap.addr, unit)) == 0 => {
            let len = pages.page_at(gap.addr).home.len;
            (len, len)
        }
        true if zone == SMALL_ZONE => (unit, unit),
        true => {
            let len = slow.policy.page_len(pages.held_bytes(), gap.len, unit, zone == OWN_ZONE);
            (len.min(pages.longest_page()), unit)
        }
    };
    let map = if state.stitches() { map_one_page } else { map_units };
    let earns_huge_pages = state.properties.earns_huge_pages;
    drop(state);
    let mapped = map(slow, Range::new(gap.addr, len), step)?;
    if earns_huge_pages {
        residence::choose_huge_pages(slow.pool, mapped, zone);
    }
    slow.grown += mapped.len;
    let continues = slow.fresh.len > 0 && slow.fresh.end() == mapped.addr;
    slow.fresh = Range::between(if continues { slow.fresh.addr } else { mapped.addr }, mapped.end());
    Ok(())
}

/// Maps as many pages of one `unit` as can be had, and returns them.
fn map_units<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, gap: Range, unit: u64) -> Outcome<Range, B> {
    let charge = charge(slow, gap.len, unit)?;
    let (mapped, result) = call_on_pages(slow.pool, Range::new(gap.addr, charge.bytes()), B::map);
    slow.pool.lock().pages.mapped(mapped, charge);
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
        slow.pool.lock().pages.prepare_page(page)?;
        let result = slow.pool.driver().map(page.home);
        match result {
            Ok(()) => slow.pool.lock().pages.mapped_page(page, charge),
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
        let takes_runs = state.can(Capabilities::RUNS) && !state.stitches();
        let part = if takes_runs { pages } else { state.pages.page_at(done.end()).home };
        drop(state);
        result = call(pool.driver(), part).map(|()| done.len += part.len);
    }
    (done, result)
}
