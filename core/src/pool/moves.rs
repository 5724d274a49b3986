//! Moving pages: taking idle memory from under a hole and putting it under a new block. Live data never moves.

use super::node::OWN_ZONE;
use super::parts::Parts;
use super::slow::{Outcome, SlowPath, Stop};
use super::{reclaim, supply};
use crate::placement::Zone;
use crate::{Backend, Capabilities, Platform, Range};

/// Moves one run of idle pages to the start of `gap`, which is claimed for `zone`. Returns whether there was such a run.
pub(super) fn move_idle_pages<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    gap: Range,
    zone: Zone,
) -> Outcome<bool, B> {
    let pool = slow.pool;
    let Some((mut state, hole, source)) = reclaim::find_idle(slow, gap.len)? else { return Ok(false) };
    // The page of a pool that stitches may have views, and need not fit the gap. A block's own is never another's.
    let is_own = zone == OWN_ZONE || state.space.nodes[hole].zone == OWN_ZONE;
    if state.can(Capabilities::MOVE) && !state.stitches() && !is_own {
        state.reserve_cut()?;
        let claim = state.claim(hole, source);
        drop(state);
        let moved = move_each_page(pool, source, gap.addr);
        pool.lock().unclaim(claim);
        return moved.map(|()| true);
    }
    reclaim::release_pages(slow, state, hole, source)?;
    let filled = Range::new(gap.addr, source.len.min(gap.len));
    pool.lock().pages.count_moves(filled);
    match supply::map(slow, filled, zone) {
        // Somebody else took the memory in between. The caller will look for more.
        Err(Stop::Short(_)) => Ok(true),
        mapped => mapped.map(|()| true),
    }
}

fn move_each_page<B: Backend, P: Platform>(pool: &Parts<B, P>, source: Range, to: u64) -> Outcome<(), B> {
    let mut moved = 0;
    while moved < source.len {
        let page = pool.lock().pages.page_at(source.addr + moved);
        if let Err(failure) = pool.driver().move_page(page.home, to + moved) {
            failure.source_lost.then(|| pool.lock().pages.unmapped(page.home, pool.budget()));
            return Err(failure.fault.into());
        }
        pool.lock().pages.moved(page, to + moved);
        moved += page.home.len;
    }
    Ok(())
}
