//! Finding idle memory to move or give back. It is derived from the holes, so a free updates no page record.

use super::node::{LARGE_ZONE, SMALL_ZONE};
use super::state::State;
use crate::placement::Role;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::{Id, NIL};
use crate::{MemoryKind, Range};

/// Holes looked at by size before the search goes round by address instead.
const HOLES_BY_SIZE: usize = 128;

pub(super) enum Idle {
    /// `range` of `hole` is idle, and the host has seen its work finish. A segment is the whole hole.
    Ready { hole: Id, range: Range },
    /// There is some, but it is pending on this stream.
    Behind(StreamIndex),
}

/// Idle pages, at most `most` bytes rounded up to a page; or an idle segment of any size.
pub(super) fn find(state: &mut State, most: u64) -> Option<Idle> {
    if state.pages.idle_bytes() == 0 {
        return None;
    }
    let (space, mut behind) = (&state.space, None);
    let mut weigh = |hole| match find_in(state, hole, most)? {
        Idle::Behind(stream) => {
            behind = behind.or(Some(stream));
            None
        }
        ready => Some(ready),
    };
    let least = state.properties.page_size - space.unit();
    let mut by_size = [SMALL_ZONE, LARGE_ZONE].into_iter().flat_map(|zone| space.holes_rising(zone, least));
    let mut found = by_size.by_ref().take(HOLES_BY_SIZE).find_map(&mut weigh);
    if found.is_none() && by_size.next().is_some() {
        // Going on from the last find keeps a trim of many holes linear.
        let cursor =
            if space.nodes[state.idle_cursor].role == Role::VACANT { NIL } else { state.idle_cursor };
        let round = space.nodes_after(cursor).chain(space.nodes_after(NIL));
        found = round.filter(|&id| space.nodes[id].role.is_hole()).find_map(&mut weigh);
    }
    drop(by_size);
    if let Some(Idle::Ready { hole, .. }) = found {
        state.idle_cursor = state.space.nodes[hole].prev;
    }
    found.or(behind.map(Idle::Behind))
}

fn find_in(state: &State, hole: Id, most: u64) -> Option<Idle> {
    let State { space, pages, pending, streams, .. } = state;
    let node = Some(&space.nodes[hole]).filter(|node| !node.is_private())?;
    let mut obstacles = pending.obstacles(streams, node.hole().pending, NO_STREAM);
    if state.properties.kind == MemoryKind::Segments {
        let ready = Idle::Ready { hole, range: node.range() };
        let behind = obstacles.next().map(|first| Idle::Behind(first.point().stream()));
        return space.fills_region(hole).then(|| behind.unwrap_or(ready));
    }
    let whole = pages.whole_pages(node.range())?;
    let clear = pending.clear_stretches(streams, node.range(), node.hole().pending, NO_STREAM);
    // Blocks are cut from the low end of a hole, so its highest pages are missed least.
    match clear.filter_map(|stretch| pages.runs(pages.whole_pages(stretch)?, true).last()).last() {
        Some(run) => Some(Idle::Ready { hole, range: pages.last_pages(run, most) }),
        None => obstacles
            .find(|obstacle| obstacle.range().end() > whole.addr && obstacle.range().addr < whole.end())
            .map(|obstacle| Idle::Behind(obstacle.point().stream())),
    }
}

/// A public reservation with no block, page or pending work in it.
pub(super) fn find_empty_reservation(state: &State) -> Option<Id> {
    state.space.regions.iter().map(|region| state.space.nodes[region.edge].next).find(|&id| {
        let node = &state.space.nodes[id];
        let is_whole = node.role.is_hole() && !node.is_private() && state.space.fills_region(id);
        is_whole && state.pages.missing(node.range()) == node.len
    })
}
