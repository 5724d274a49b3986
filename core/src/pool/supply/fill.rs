//! Putting pages behind a claim: new ones, or idle ones that are moved from under a hole. Live data never moves.

use super::{pages, reclaim};
use crate::placement::Zone;
use crate::pool::slow::policy::{self, MovesFirst};
use crate::pool::slow::{Outcome, Parts, SlowPath, Stop};
use crate::pool::state::OWN_ZONE;
use crate::table::Id;
use crate::{Backend, Error, Platform, Range, Refusal};

/// Puts a page behind each gap of a claim: a new one, an idle one, or one that a sibling pool gives up.
pub(crate) fn back<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>, claim: Id) -> Outcome<(), B> {
    let node = *slow.pool.lock().node(claim);
    let (mut claimed, zone) = (node.range(), node.zone);
    let mut asks_siblings = slow.policy.asks_siblings_before_growing;
    loop {
        let state = slow.pool.lock();
        let Some(gap) = state.pages().runs(claimed, false).next() else { return Ok(()) };
        let moves_first = slow.policy.moves_first(&state, zone);
        drop(state);
        claimed = Range::between(gap.addr, claimed.end());
        let searches_all = slow.policy.searches_all_before_growing;
        let move_idle = |slow: &mut SlowPath<B, P>| move_idle_pages(slow, gap, zone, searches_all);
        let has_moved = match moves_first {
            MovesFirst::Yes => move_idle(slow)?,
            MovesFirst::IfReady => match slow.without_blocking(move_idle) {
                Err(Stop::Error(Error::Refused(Refusal::Busy))) => false,
                moved => moved?,
            },
            MovesFirst::No => false,
        };
        if has_moved {
            continue;
        }
        if core::mem::take(&mut asks_siblings) {
            let missing = slow.pool.lock().pages().missing(claimed);
            reclaim::spare_headroom(slow, missing);
        }
        match pages::map(slow, gap, zone) {
            Err(Stop::Short(_))
                if slow.policy.reclaims_pages
                    && (move_idle_pages(slow, gap, zone, true)? || reclaim::ask_siblings(slow, gap.len)) => {}
            mapped => mapped?,
        }
    }
}

/// Moves one run of idle pages to the start of `gap`, which is claimed for `zone`. Returns whether there was such a run.
fn move_idle_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    gap: Range,
    zone: Zone,
    searches_all: bool,
) -> Outcome<bool, B> {
    let pool = slow.pool;
    let Some((mut state, hole, source)) = reclaim::find_idle(slow, gap.len, searches_all)? else {
        return Ok(false);
    };
    // A block's own page is never another's.
    let is_own = zone == OWN_ZONE || state.node(hole).zone == OWN_ZONE;
    if policy::moves_pages_whole(&state) && !is_own {
        state.reserve_cut()?;
        let claim = state.claim(hole, source);
        drop(state);
        let moved = move_each_page(pool, source, gap.addr);
        pool.lock().unclaim(claim);
        return moved.map(|()| true);
    }
    reclaim::release_pages(slow, state, hole, source)?;
    let filled = Range::new(gap.addr, source.len.min(gap.len));
    pool.lock().count_moves(filled);
    match pages::map(slow, filled, zone) {
        // Somebody else took the memory in between. The caller will look for more.
        Err(Stop::Short(_)) => Ok(true),
        mapped => mapped.map(|()| true),
    }
}

fn move_each_page<B: Backend, P: Platform>(pool: &Parts<B, P>, source: Range, to: u64) -> Outcome<(), B> {
    let mut moved = 0;
    while moved < source.len {
        let page = pool.lock().pages().page_at(source.addr + moved);
        if let Err(failure) = pool.counted_backend().move_page(page.home, to + moved) {
            failure.source_lost.then(|| pool.lock().note_unmapped(page.home, pool.budgets()));
            return Err(failure.fault.into());
        }
        pool.lock().note_moved(page, to + moved);
        moved += page.home.len;
    }
    Ok(())
}
