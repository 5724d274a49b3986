//! Describing a pool to a caller, and checking its invariants.

use core::iter::{from_fn, once};

use super::node::{CLAIMED, DEFERRED, LARGE_ZONE, PIECE, Payload, SMALL_ZONE, SPARE, VIEW_ZONE};
use super::state::{Phase, State, public_holes};
use super::{blocks, stitched};
use crate::error::require;
use crate::pages::View;
use crate::placement::{Node, Role};
use crate::streams::NO_STREAM;
use crate::table::{Id, NIL};
use crate::{Corruption, Extent, ExtentKind, MemoryKind, Range};

/// Every extent, in address order.
pub(super) fn walk(state: &State) -> impl Iterator<Item = Extent> {
    state.space.nodes_after(NIL).flat_map(|id| {
        let node = &state.space.nodes[id];
        let whole = match (node.role, state.space.region_at(node.addr)) {
            (Role::EDGE, Some(region)) => Some((region.range, ExtentKind::Region)),
            (DEFERRED, _) => Some((node.range(), ExtentKind::Pending)),
            (PIECE | SPARE, _) => Some((node.range(), ExtentKind::Aliased)),
            (role, _) => role.is_live().then(|| (node.range(), ExtentKind::Live(blocks::info(state, id)))),
        };
        let parts = whole.is_none().then(|| walk_hole(state, id)).into_iter().flatten();
        let zone = match node.role {
            Role::EDGE | PIECE | SPARE => None,
            _ if node.zone == VIEW_ZONE => state.pages.views[stitched::view_of(state, id)].captured_by,
            _ => Some(node.zone),
        };
        let set = zone.and_then(|zone| state.sets.owner_of(zone));
        whole.into_iter().chain(parts).map(move |(range, kind)| Extent { range, kind, set })
    })
}

fn walk_hole(state: &State, id: Id) -> impl Iterator<Item = (Range, ExtentKind)> {
    let node = &state.space.nodes[id];
    let (mut cursor, end) = (node.addr, node.end());
    let pending = state.pending.obstacles(&state.streams, node.hole().pending, NO_STREAM);
    let mut pending = pending.map(|pending| pending.range()).chain(once(Range::new(end, 0))).peekable();
    from_fn(move || {
        let next = *pending.peek().filter(|_| cursor < end)?;
        let clear = Range::between(cursor, next.addr);
        let (range, kind) = match (clear.len, state.pages.backed_prefix(clear)) {
            (0, _) => (pending.next()?, ExtentKind::Pending),
            (_, 0) => (state.pages.runs(clear, false).next()?, ExtentKind::Unbacked),
            (_, backed) => (Range::new(cursor, backed), ExtentKind::Free),
        };
        cursor = range.end();
        Some((range, kind))
    })
}

/// The largest size that can be allocated, given `room` more bytes from the backend.
pub(super) fn largest_available(state: &mut State, room: u64) -> u64 {
    let idle = state.idle_bytes();
    let State { space, properties, .. } = &*state;
    let len = if properties.kind == MemoryKind::Fixed {
        space.largest_fit(LARGE_ZONE)
    } else {
        let holes =
            [SMALL_ZONE, LARGE_ZONE].into_iter().flat_map(|zone| space.holes_falling(zone, 0, 4).take(4));
        let in_place = holes.map(|id| space.nodes[id].hole().backed).max().unwrap_or(0);
        let region = properties.largest_region - (properties.page_size - state.backend_page_size);
        in_place.max(room.saturating_add(idle).min(region) & !(properties.page_size - 1))
    };
    let size = len.saturating_sub(properties.tail_padding);
    if size <= state.largest_packed {
        return size;
    }
    (len & !(state.backend_page_size - 1)).saturating_sub(properties.tail_padding).max(state.largest_packed)
}

/// What the counters should be, added up from the nodes.
#[derive(Default)]
struct Totals {
    live: u64,
    block: u64,
    blocks: u64,
    idle: u64,
    pending: u64,
    deferred: u64,
    ranges: u64,
    live_uses: u64,
    pieces: u64,
}

pub(super) fn check(state: &State) -> Result<(), Corruption> {
    if matches!(state.phase, Phase::Closed | Phase::Forked) {
        return Ok(());
    }
    let State { space, pages, streams, counters, .. } = state;
    space.check()?;
    let mut sum = Totals::default();
    for id in space.nodes_after(NIL) {
        let node = &space.nodes[id];
        if node.role.is_hole() {
            require(
                node.hole().backed == pages.backed_prefix(node.range()),
                "a hole knows how far it is backed",
            )?;
            sum.idle += if node.is_private() { 0 } else { pages.idle_under(space, id, node.range(), false) };
        }
        if node.role.is_hole() || node.role == CLAIMED {
            check_pending(state, node, &mut sum)?;
        } else if node.role == PIECE {
            sum.pieces += 1;
        } else if node.role != Role::EDGE && node.role != SPARE {
            check_block(state, node, &mut sum)?;
        }
    }
    let pieces = pages.views.iter().map(|view| check_view(state, view)).sum::<Result<u64, _>>()?;
    require(pieces == sum.pieces && pieces == state.pieces, "every piece belongs to a block")?;
    let live = (counters.live_bytes, counters.block_bytes, counters.live_blocks);
    require(live == (sum.live, sum.block, sum.blocks), "live bytes and blocks add up")?;
    let counted = pages.count_idle(space, public_holes(space, state.least_idle(), usize::MAX));
    require(
        counted == sum.idle && pages.idle_bytes().is_none_or(|idle| idle == counted),
        "idle bytes add up",
    )?;
    let total = streams.pending_for(NO_STREAM);
    let by_stream: u64 = streams.indices().map(|stream| total - streams.pending_for(stream)).sum();
    require(total == sum.pending && by_stream == sum.pending, "pending bytes add up")?;
    require(state.deferred_bytes == sum.deferred, "deferred bytes add up")?;
    require(state.live_uses == sum.live_uses, "the uses of live blocks add up")?;
    require(sum.ranges == state.pending.used_records(), "no pending range is lost")?;
    require(state.pending.spare_records() >= state.ranges_for_frees(0), "every live block can be freed")?;
    pages.check()
}

fn check_block(state: &State, node: &Node<Payload>, sum: &mut Totals) -> Result<(), Corruption> {
    let block = node.block();
    require(state.pages.missing(node.range()) == 0, "every block is backed")?;
    require(block.size + state.properties.tail_padding <= node.len, "a block owns its size and padding")?;
    let uses = state.pending.iter(block.uses).take(state.pending.used_records() as usize + 1).count() as u64;
    sum.ranges += uses;
    if node.role == DEFERRED {
        sum.deferred += node.len;
    } else {
        sum.live_uses += uses;
        (sum.live, sum.block, sum.blocks) = (sum.live + block.size, sum.block + node.len, sum.blocks + 1);
    }
    Ok(())
}

/// Returns the number of its block's pieces.
fn check_view(state: &State, view: &View) -> Result<u64, Corruption> {
    let node = &state.space.nodes[view.node];
    let len = if node.role == SPARE { 0 } else { node.len };
    let pieces =
        || state.space.chain(view.pieces).take(state.pieces as usize + 1).map(|id| &state.space.nodes[id]);
    let are_its_own =
        pieces().all(|piece| piece.role == PIECE) && pieces().map(Node::range).eq(view.pieces_for(len));
    require(are_its_own, "a stitched block has set aside the pages that its view maps")?;
    let len = if len == 0 { 0 } else { view.skipped + len };
    require(len <= view.needed && view.needed <= view.len, "a view keeps the pages of its block")?;
    require(len <= view.mapped() || state.phase != Phase::Running, "a stitched block is mapped")?;
    Ok(pieces().count() as u64)
}

fn check_pending(state: &State, node: &Node<Payload>, sum: &mut Totals) -> Result<(), Corruption> {
    let (list, mut cursor) = (node.hole().pending, node.addr);
    for range in state.pending.iter(list.first).map(|pending| pending.range()) {
        let in_order = cursor <= range.addr && range.len > 0 && range.end() <= node.end();
        require(in_order, "pending ranges lie in order in their hole")?;
        cursor = range.end();
        sum.ranges += 1;
    }
    require(state.pending.is_whole(list), "a list of pending ranges knows its last")?;
    for range in state.pending.obstacles(&state.streams, list, NO_STREAM).map(|pending| pending.range()) {
        require(state.pages.missing(range) == 0, "pending memory is backed")?;
        sum.pending += range.len;
    }
    Ok(())
}
