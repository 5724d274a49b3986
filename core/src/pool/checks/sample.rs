//! Guarding a few blocks at a time: which, how often, and what becomes of them.
//!
//! A sample has a region of its own, with an unmapped page at each end. Once it is freed and its work has finished, its
//! pages go back and the region stays, as a *grave*.

use core::time::Duration;

use super::{quarantine, zones};
use crate::pool::slow::{Outcome, Parts, ResolvedRequest, SlowPath, fences};
use crate::pool::state::{Grave, Record, Slot, State};
use crate::pool::supply::{idle, reclaim};
use crate::streams::NO_STREAM;
use crate::{Backend, MemoryKind, Moment, Platform, Story};

/// The clock is read once in up to so many allocations.
const SHORTEST_COUNTDOWN: u64 = 16;
const LONGEST_COUNTDOWN: u64 = 256;
/// The pause after a sample is this many times what the sample took to make. Its free takes as long again.
const PAUSE_PER_COST: u32 = 800;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// On the host a sample also costs page faults, and so does the memory that was given back for it. That pause comes
/// first, or one large sample would weigh on a short run.
const PAUSE_PER_HOST_BYTE: Duration = Duration::from_nanos(400);
/// It is served for so many bytes at a time, or one huge block would put all samples off for an hour.
const INSTALMENT: u64 = 2 << 20;
/// Time without samples is saved up to this much, so that a short program gets several.
const MOST_SAVED: Duration = Duration::from_secs(2);
/// The pause doubles for each of so many latest samples that is still live. Otherwise a model's weights would use up the
/// allowance as they load.
const RECENT_SAMPLES: u64 = 8;
/// Samples may add this share to what the pool holds, or this many pages.
const ALLOWANCE_SHARE: u64 = 256;
const LEAST_ALLOWANCE: u64 = 2;
const MOST_SAMPLES: usize = 256;
const MOST_GRAVES: usize = 64;

fn random(state: &mut State) -> u64 {
    let seed = &mut state.ledger_mut().pace.random;
    *seed = seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
    *seed >> 32
}

/// Says whether to look at the clock for this allocation, and if so chooses the next one that will.
pub(super) fn count_down(state: &mut State) -> bool {
    if !state.is_check_due() {
        return false;
    }
    // While samples are due they come quickly, so that a short program gets some.
    let longest = if state.ledger().pace.is_early { LONGEST_COUNTDOWN } else { SHORTEST_COUNTDOWN };
    let can_sample = state.properties().kind == MemoryKind::Pages;
    let count = if can_sample { 1 + random(state) % longest } else { u64::MAX };
    state.pass_over(count);
    can_sample
}

/// If a sample of `size` bytes is due `now`, says whether it is to lie at the end of its pages. Most do, since most kernels
/// err that way.
pub(super) fn take_turn(state: &mut State, size: u64, now: Duration) -> Option<bool> {
    let faulted = if state.properties().os_page > 0 { size } else { 0 };
    let pace = &mut state.ledger_mut().pace;
    if now >= pace.due {
        let owed = faulted.saturating_sub(pace.prepaid).min(INSTALMENT) as u32;
        pace.due = pace.due.max(now.saturating_sub(MOST_SAVED)) + PAUSE_PER_HOST_BYTE * owed;
        pace.prepaid += u64::from(owed);
    }
    pace.is_early = now < pace.due;
    if pace.is_early || pace.prepaid < faulted {
        return None;
    }
    pace.random ^= u64::from(now.subsec_nanos());
    (pace.due, pace.prepaid) = (pace.due + SHORTEST_PAUSE, pace.prepaid - faulted);
    Some(!random(state).is_multiple_of(4))
}

/// Puts the next sample off, after one that `took` so long.
pub(super) fn pause(state: &mut State, took: Duration) {
    let serial = state.ledger().serial;
    let is_recent =
        |it: &&Record| it.story.freed.is_none() && (1..=RECENT_SAMPLES).contains(&(serial - it.serial));
    let doubled = SHORTEST_PAUSE * (1 << state.ledger().occupied().filter(is_recent).count());
    state.ledger_mut().pace.due += doubled.max(took * PAUSE_PER_COST);
}

/// Says whether the pool can afford the sample `want`. It may give back as much idle memory in exchange.
pub(super) fn make_room<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
) -> Outcome<bool, B> {
    let (mut state, limit) = (slow.pool.lock(), slow.pool.budgets().least_limit());
    let (page, os_page) = (state.properties().page_size, state.properties().os_page);
    let share = state.pages().held_bytes() / ALLOWANCE_SHARE;
    // A limit counts whole pages, touched or not, and a sample cannot give way.
    let (allowance, is_sparse) = limit
        .map_or((share.max(LEAST_ALLOWANCE * page), os_page > 0), |limit| (limit / ALLOWANCE_SHARE, false));
    let waste_of = |len: u64, size: u64| if is_sparse { 2 * os_page } else { len - size };
    let waste = state.ledger().occupied().map(|record| {
        let size = if record.story.freed.is_some() { 0 } else { record.story.block.len };
        waste_of(state.node(record.node).len, size)
    });
    let size = want.request.size;
    let is_affordable = waste.sum::<u64>() + waste_of(want.len, size) <= allowance;
    // The idle memory that would have served it stays idle.
    let excess = size.saturating_sub(share.max(page / 2));
    if !is_affordable || state.ledger().occupied().count() >= MOST_SAMPLES || state.idle_bytes() < excess {
        return Ok(false);
    }
    drop(state);
    Ok(reclaim::release_idle(slow, excess)? >= excess)
}

/// Takes a freed sample off the waiting list, if `want` fits in it and may have it before its work has finished. Under a
/// framework no page can go until the next grace period, and sampling would otherwise stop until then.
pub(super) fn take_reusable(state: &mut State, want: &ResolvedRequest) -> Option<Slot> {
    let mut is_first = true;
    let mut taken = state.take_waiting(|state, record| {
        let node = state.node(record.node);
        let is_own = record.point.is_some_and(|point| point.stream() == want.reuser);
        let fits = node.len >= want.len && node.len <= 2 * want.len && node.addr % want.align == 0;
        let is_free = !state.is_being_read(record) && !state.has_bad_memory(record.node);
        is_own && node.block().stream == want.stream && fits && is_free && core::mem::take(&mut is_first)
    });
    state.ledger().pop_from(&mut taken)
}

/// Checks the freed samples whose work has finished, and unmaps them.
pub(super) fn bury<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, mut rest) = (slow.pool, slow.pool.lock().ledger().waiting.len);
    while let Some(point) = next_to_poll(pool, &mut rest) {
        fences::poll_until(pool, point)?;
    }
    let mut finished = pool.lock().take_waiting(quarantine::has_finished);
    let mut outcome = Ok(());
    loop {
        let state = pool.lock();
        let Some(slot) = state.ledger().pop_from(&mut finished) else { break };
        zones::inspect(pool, state, slot, false, Moment::AfterFree);
        outcome = outcome.and(unmap(slow, slot));
    }
    outcome.and_then(|()| reclaim::release_regions(slow, idle::find_freed_own_region))
}

/// The point of the next of the first `rest` waiting samples, from the back, that a fence can pass.
fn next_to_poll<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    rest: &mut u32,
) -> Option<crate::streams::StreamPoint> {
    let state = Some(pool.lock()).filter(|state| !state.has_undeclared_uses())?;
    let points = state.ledger().iter(state.ledger().waiting).take(*rest as usize).enumerate();
    let points = points.filter_map(|(index, (_, record))| Some((index, record.point?)));
    let (index, point) = points.filter(|(_, point)| !state.streams().is_owner(point.stream())).last()?;
    *rest = index as u32;
    Some(point)
}

fn unmap<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, slot: Slot) -> Outcome<(), B> {
    let mut state = slow.pool.lock();
    let Record { node, story, .. } = state.ledger().records[slot];
    let pages = state.node(node).range();
    let region = state.space().region_at(pages.addr).map_or(pages, |region| region.range);
    let graves = &mut state.ledger_mut().graves;
    (graves.len() >= MOST_GRAVES).then(|| graves.remove(0));
    // With no room for the grave, the region simply goes back.
    let _ = graves.push(Grave { region, story });
    state.discharge(slot);
    // A reader may have delayed the hole. Its pages are then idle like any others.
    let is_ready = |&hole: &_| {
        state.node(hole).role.is_hole()
            && state.clear_stretches(hole, NO_STREAM, 1).any(|it| it.covers(pages))
    };
    let Some(hole) = state.space().find_node(pages.addr).filter(is_ready) else { return Ok(()) };
    let _transit = slow.ensure_transit();
    reclaim::release_pages(slow, state, hole, pages)
}

/// Those of the samples that are kept, and then those of the graves.
pub(crate) fn stories(state: &State) -> impl Iterator<Item = Story> {
    let kept = state.ledger().occupied().filter(|record| record.is_guarded).map(|record| record.story);
    kept.chain(state.ledger().graves.iter().map(|grave| grave.story))
}

/// The sample, live or freed, whose region has `addr`.
pub(super) fn story_of(state: &State, addr: u64) -> Option<Story> {
    let region = state.space().region_at(addr)?.range;
    stories(state).find(|story| region.contains(story.block.addr))
}
