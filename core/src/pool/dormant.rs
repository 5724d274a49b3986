//! Which pages a suspended pool takes again. While it has no memory, they can be cut anew at no cost.

use super::idle::{self, Idle};
use super::node::SMALL_ZONE;
use super::state::State;
use super::{blocks, latest_frees, policy};
use crate::pages::Page;
use crate::table::Id;
use crate::{PoolConfig, Range, Refusal, round_up};

pub(super) fn choose_pages(state: &mut State, config: &PoolConfig) -> Result<(), Refusal> {
    // After a suspend that stopped halfway some are still there, and all simply come back.
    if state.pages.held_bytes() > state.pages.stranded_bytes() {
        return Ok(());
    }
    // No work can have touched memory that is not there.
    latest_frees::release_all(state);
    blocks::finish_all_streams(state);
    let public = state.pages.views.iter_mut().filter(|view| view.captured_by.is_none());
    public.for_each(|view| view.len = view.len.min(view.needed));

    let lens = policy::resumed_page_lens(config, state.counters.block_bytes).filter(|_| state.stitches());
    if lens.is_some() {
        split_pages(state);
    }
    forget_idle_pages(state)?;
    lens.map_or(Ok(()), |(least, most)| join_pages(state, least, most))
}

/// Cuts long pages into units, so that those which no block touches any more are idle.
fn split_pages(state: &mut State) {
    let mut from = 0;
    while let Some(run) = state.pages.next_run_outside_views(from) {
        state.pages.split(run);
        from = run.end();
    }
    for id in 0..state.space.nodes.len() as Id {
        if state.space.nodes[id].role.is_hole() {
            state.note_idle(id);
        }
    }
}

/// Drops the pages that no block needs any more.
fn forget_idle_pages(state: &mut State) -> Result<(), Refusal> {
    while let Some(Idle::Ready { hole, range }) = idle::find(state, u64::MAX, true) {
        state.reserve_cut()?;
        let claim = state.claim(hole, range);
        state.pages.forget(range);
        state.unclaim(claim);
    }
    Ok(())
}

/// Makes pages of `least` to `most` bytes, as far as the runs allow. Each ends with a block if it can.
fn join_pages(state: &mut State, least: u64, most: u64) -> Result<(), Refusal> {
    let (mut from, unit) = (0, state.properties.page_size);
    let most = most.min(state.pages.longest_page()).max(unit);
    while let Some(run) = state.pages.next_run_outside_views(from) {
        let last =
            state.space.node_at(run.addr + least.clamp(1, run.len) - 1).map(|id| state.space.nodes[id]);
        // A small block must not keep a long page in use.
        let Some(last) = last.filter(|node| node.zone != SMALL_ZONE) else {
            from = run.end();
            continue;
        };
        from =
            round_up(last.end(), unit).unwrap_or(u64::MAX).min(run.end()).min(run.addr.saturating_add(most));
        state.pages.join(Page { home: Range::between(run.addr, from) })?;
    }
    Ok(())
}
