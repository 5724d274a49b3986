//! Which pages a suspended pool takes again. While it has no memory, they can be cut anew at no cost.

use crate::pages::Page;
use crate::pool::slow::policy;
use crate::pool::state::{SMALL_ZONE, State};
use crate::pool::supply::idle::{self, Idle};
use crate::table::Table;
use crate::{PoolConfig, Range, Refusal, round_up};

pub(crate) fn choose_pages(state: &mut State, config: &PoolConfig) -> Result<(), Refusal> {
    // After a suspend that stopped halfway or kept bad pages, some are still there, and all simply come back.
    if state.pages().held_bytes() > state.pages().stranded_bytes() {
        return Ok(());
    }
    // No work can have touched memory that is not there.
    state.release_latest_frees();
    state.finish_all_streams();
    state.views_mut().shorten_to_needed();

    // Without room to sort the views' pages, all come back as they were.
    let recut = policy::resumed_page_lens(config, state)
        .and_then(|lens| Some((lens, state.views().sorted_homes().ok()?)));
    if let Some((_, homes)) = &recut {
        state.split_pages(homes);
    }
    while let Some(Idle::Ready { hole, range }) = idle::find(state, u64::MAX, true) {
        state.forget_pages(hole, range)?;
    }
    recut.map_or(Ok(()), |((least, most), homes)| join_pages(state, &homes, least, most))
}

/// Makes pages of `least` to `most` bytes, as far as the runs allow. Each ends with a block if it can.
fn join_pages(state: &mut State, homes: &Table<Range>, least: u64, most: u64) -> Result<(), Refusal> {
    let (mut from, unit) = (0, state.properties().page_size);
    let most = most.min(state.pages().longest_page()).max(unit);
    while let Some(run) = state.pages().next_run_outside_views(homes, from) {
        let last = state.node_at(run.addr + least.clamp(1, run.len) - 1).map(|id| *state.node(id));
        // A small block must not keep a long page in use.
        let Some(last) = last.filter(|node| node.zone != SMALL_ZONE) else {
            from = run.end();
            continue;
        };
        from =
            round_up(last.end(), unit).unwrap_or(u64::MAX).min(run.end()).min(run.addr.saturating_add(most));
        state.join_pages(Page { home: Range::between(run.addr, from) })?;
    }
    Ok(())
}
