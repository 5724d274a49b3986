//! Finding idle memory to move or give back. It is derived from the holes, so a free updates no page record.

use crate::pool::state::{OWN_ZONE, State};
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::Id;
use crate::{MemoryKind, Range};

/// Holes weighed by size; and holes, or ranges in a hole, found pending before a search settles for a wait.
const HOLES_WEIGHED: usize = 128;

pub(crate) enum Idle {
    /// `range` of `hole` is idle, and the host has seen its work finish. A segment is the whole hole.
    Ready { hole: Id, range: Range },
    /// There is some, but it is pending on this stream.
    Behind(StreamIndex),
}

/// Idle pages, at most `most` bytes rounded up to a page; or an idle segment of any size. Unless it is `thorough`, it
/// may answer `Behind` while some is ready.
pub(crate) fn find(state: &mut State, most: u64, thorough: bool) -> Option<Idle> {
    if state.idle_bytes() == 0 {
        return None;
    }
    let mut behind = None;
    let mut unless_behind = |idle| match idle {
        Idle::Behind(stream) => {
            behind.get_or_insert(stream);
            None
        }
        ready => Some(ready),
    };
    // Small holes first, so that large ones keep their pages.
    let small = state.idle_holes(HOLES_WEIGHED).take(HOLES_WEIGHED);
    let mut found = small.filter_map(|hole| find_in(state, hole, most, false)).find_map(&mut unless_behind);
    if let Some(mut left) = found.is_none().then(|| state.queue_idle_holes()).flatten() {
        let mut pending = 0;
        while found.is_none() && left > 0 && (thorough || pending < HOLES_WEIGHED) {
            let idle = state.look_at_queued_hole(|state, hole| find_in(state, hole, most, thorough));
            (left, pending) = (left - 1, pending + usize::from(idle.is_some()));
            found = idle.and_then(&mut unless_behind);
        }
    } else if found.is_none() {
        found = state
            .idle_holes(usize::MAX)
            .filter_map(|hole| find_in(state, hole, most, true))
            .find_map(unless_behind);
    }
    found.or(behind.map(Idle::Behind))
}

/// The idle bytes whose work has finished, in a paged pool. It stops counting at `enough`.
pub(crate) fn ready_bytes(state: &State, enough: u64) -> u64 {
    let (pages, mut bytes) = (state.pages(), 0);
    for hole in state.idle_holes(usize::MAX) {
        let clear = state.clear_stretches(hole, NO_STREAM, usize::MAX);
        let runs =
            clear.filter_map(|stretch| pages.whole_pages(stretch)).flat_map(|whole| pages.runs(whole, true));
        bytes += runs.map(|run| run.len).sum::<u64>();
        if bytes >= enough {
            break;
        }
    }
    bytes
}

fn find_in(state: &State, hole: Id, most: u64, thorough: bool) -> Option<Idle> {
    let (space, pages, pending, streams) = (state.space(), state.pages(), state.pending(), state.streams());
    let node = Some(&space.nodes[hole]).filter(|node| node.role.is_hole() && !node.is_private())?;
    let mut obstacles = pending.obstacles(streams, node.hole().pending, NO_STREAM);
    if state.properties().kind == MemoryKind::Segments {
        let ready = Idle::Ready { hole, range: node.range() };
        let behind = obstacles.next().map(|first| Idle::Behind(first.point().stream()));
        return space.fills_region(hole).then(|| behind.unwrap_or(ready));
    }
    let whole = pages.whole_pages(node.range())?;
    let ranges = if thorough { usize::MAX } else { HOLES_WEIGHED };
    let clear = state.clear_stretches(hole, NO_STREAM, ranges);
    let unseen = || pending.obstacles(streams, node.hole().pending, NO_STREAM).nth(ranges - 1);
    // Blocks are cut from the low end of a hole, so its highest pages are missed least.
    match clear.filter_map(|stretch| pages.runs(pages.whole_pages(stretch)?, true).last()).last() {
        Some(run) => Some(Idle::Ready { hole, range: pages.last_pages(run, most) }),
        None => obstacles
            .find(|obstacle| obstacle.range().end() > whole.addr && obstacle.range().addr < whole.end())
            .or_else(|| if thorough { None } else { unseen() })
            .map(|obstacle| Idle::Behind(obstacle.point().stream())),
    }
}

/// A public reservation with no block, page or pending work in it.
pub(crate) fn find_empty_reservation(state: &State) -> Option<Id> {
    state.space().regions.iter().map(|region| state.node(region.edge).next).find(|&id| {
        let node = state.node(id);
        let is_whole = node.role.is_hole() && !node.is_private() && state.space().fills_region(id);
        is_whole && state.pages().missing(node.range()) == node.len && !state.ledger().is_grave(node.addr)
    })
}

/// A region that a released set has left, with no block or pending work in it.
pub(crate) fn find_vacated_region(state: &State) -> Option<Id> {
    let space = state.space();
    let edges = space.regions.iter().map(|region| &space.nodes[region.edge]);
    edges.filter(|edge| edge.is_private()).map(|edge| edge.next).find(|&id| {
        let node = &space.nodes[id];
        node.role.is_hole() && !node.is_private() && space.fills_region(id) && is_finished(state, id)
    })
}

/// The holes that freed blocks with pages of their own have left, each a whole region.
pub(crate) fn freed_own_regions(state: &State) -> impl Iterator<Item = Id> {
    let holes = state.space().holes_falling(OWN_ZONE, 0, HOLES_WEIGHED).take(HOLES_WEIGHED);
    holes.filter(|&hole| state.space().fills_region(hole) && !state.ledger().is_grave(state.node(hole).addr))
}

/// One of those, with no pending work in it.
pub(crate) fn find_freed_own_region(state: &State) -> Option<Id> {
    freed_own_regions(state).find(|&hole| is_finished(state, hole))
}

fn is_finished(state: &State, hole: Id) -> bool {
    state.pending().obstacles(state.streams(), state.node(hole).hole().pending, NO_STREAM).next().is_none()
}
