//! Memory that costs only where it has been touched, as the host's does. There, free OS pages can go back from inside a
//! page that is in use.

use crate::pages::Residence;
use crate::placement::Zone;
use crate::pool::slow::{Outcome, Parts, SlowPath};
use crate::pool::state::{HugePages, OWN_ZONE, SMALL_ZONE, State};
use crate::table::Id;
use crate::{Backend, Check, Platform, Range};

/// Nodes looked through each time that the lock is taken.
const NODES_AT_ONCE: usize = 256;
/// Writing zeros to less than this is cheaper than asking what is resident.
const LEAST_CLEARED_BY_OS: u64 = 128 << 10;
/// From this size on a block is seldom filled, so it is not written to even where it is resident.
const ALWAYS_CLEARED_BY_OS: u64 = 32 << 20;

/// Makes as many of the `new` pages of `zone` huge as it has earned.
pub(crate) fn choose_huge_pages<B: Backend, P: Platform>(pool: &Parts<B, P>, new: Range, zone: Zone) {
    let mut state = pool.lock();
    // A sample has a page to itself, of which it may touch little.
    if zone == OWN_ZONE && state.ledger().level == Check::Sample {
        return;
    }
    let page = state.properties().page_size;
    if let Some(probes) = state.huge_pages_mut(zone).probes_due() {
        drop(state);
        let is_dense =
            |&probe: &u64| HugePages::is_dense(pool.backend.resident(Range::new(probe, page)), page);
        let dense = probes.into_iter().rev().flatten().find(is_dense);
        // The kernel can then make it huge in its own time. But a large block's owner may have refused that.
        let shared = dense.filter(|_| zone == SMALL_ZONE);
        shared.inspect(|&probe| pool.backend.advise_huge(Range::new(probe, page), true));
        state = pool.lock();
        let held = state.pages().held_bytes().saturating_sub(new.len);
        state.huge_pages_mut(zone).judge(dense, page, held);
    }
    let huge = state.huge_pages_mut(zone).spend(new, page);
    drop(state);
    if huge.len > 0 {
        pool.backend.advise_huge(huge, true);
    }
}

/// Gives back the OS pages that lie in holes, but in pages that blocks touch.
pub(crate) fn purge_holes<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    if state.properties().os_page == 0 || !state.pages().is_paged() {
        return Ok(());
    }
    state.note_purge();
    let mut ids = 0..state.space().nodes.len() as Id;
    drop(state);
    while !ids.is_empty() {
        let mut state = pool.lock();
        let next = ids.by_ref().take(NODES_AT_ONCE).find_map(|id| Some((id, ends_to_purge(&state, id)?)));
        let Some((hole, ends)) = next else { continue };
        // A hole keeps its id for its highest part.
        let claims = ends
            .map(|end| end.filter(|_| state.reserve_cut().is_ok()).map(|end| (state.claim(hole, end), end)));
        let _transit = slow.ensure_transit();
        drop(state);
        for (claim, end) in claims.into_iter().flatten() {
            pool.backend.purge(end);
            pool.lock().unclaim(claim);
        }
    }
    Ok(())
}

/// The OS pages of a hole that lie below its whole pages, and above them.
fn ends_to_purge(state: &State, id: Id) -> Option<[Option<Range>; 2]> {
    let (node, os_page) = (state.node(id), state.properties().os_page);
    let hole = (node.role.is_hole() && node.len >= os_page && !node.is_private()).then(|| node.range())?;
    let whole = state.pages().whole_pages(hole).unwrap_or(Range::new(hole.end(), 0));
    let ends = [Range::between(hole.addr, whole.addr), Range::between(whole.end(), hole.end())];
    let ends = ends.map(|end| end.shrink_to(os_page).filter(|&end| state.pages().missing(end) == 0));
    ends.iter().any(Option::is_some).then_some(ends)
}

pub(crate) fn resident_bytes<B: Backend, P: Platform>(pool: &Parts<B, P>) -> u64 {
    let (state, mut from) = (pool.lock(), 0);
    if state.properties().os_page == 0 || !state.pages().is_paged() {
        return state.pages().held_bytes();
    }
    drop(state);
    let runs = core::iter::from_fn(|| {
        pool.lock().pages().next_run(from, Residence::Resident).inspect(|run| from = run.end())
    });
    runs.map(|run| pool.backend.resident(run)).sum()
}

/// Makes as much of `dirty`, which lies in a live block, read as zero as is best done without writing. Returns that part.
pub(crate) fn clear<B: Backend, P: Platform>(pool: &Parts<B, P>, dirty: Range) -> Range {
    let os_page = if dirty.len < LEAST_CLEARED_BY_OS { 0 } else { pool.lock().properties().os_page };
    // Writing to what is resident costs no memory, and less time than faulting it in again.
    let is_mostly_resident =
        |pages: Range| pages.len < ALWAYS_CLEARED_BY_OS && pool.backend.resident(pages) > pages.len / 2;
    let pages = (os_page > 0).then(|| dirty.shrink_to(os_page)).flatten();
    pages
        .filter(|&pages| !is_mostly_resident(pages) && pool.backend.purge(pages))
        .unwrap_or(Range::new(dirty.addr, 0))
}
