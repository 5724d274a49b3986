//! A stitched block's life: it is a node in a view's region, whose memory is set aside at home as pieces.
//!
//! ```text
//!  home   | block | piece 2 |  hole  | block |   piece 1   | block |
//!  view   |   piece 1   | piece 2 | spare |
//!         |<------- block ------->|
//! ```
//!
//! Holes, stream order and idle bytes know only home addresses, so a free gives the pieces back like any block.

use super::node::{PIECE, SPARE, VIEW_ZONE};
use super::state::State;
use crate::pages::ViewId;
use crate::placement::{Role, Zone};
use crate::streams::StreamPoint;
use crate::table::{Id, NIL};
use crate::{Range, Refusal};

/// A page is shared between two of its addresses only at a multiple of this, so that no cache line has both.
const GRAIN: u64 = 4096;

/// The length of a stitched block that needs `len`.
pub(super) fn len_for(state: &State, len: u64) -> u64 {
    let mask = GRAIN.min(state.properties.page_size) - 1;
    len.saturating_add(mask) & !mask
}

/// Claims the [chosen](State::chosen) pieces, and returns the first of their list.
pub(super) fn claim_pieces(state: &mut State) -> Result<Id, Refusal> {
    let mut pieces = NIL;
    for index in (0..state.chosen.len()).rev() {
        let Some(&(mut hole, range)) = state.chosen.get(index) else { continue };
        // An earlier claim may have split the hole, whose id then stayed with its highest part.
        while state.space.nodes[hole].addr > range.addr {
            hole = state.space.nodes[hole].prev;
        }
        state.reserve_cut().inspect_err(|_| unclaim_pieces(state, pieces))?;
        let claim = state.claim(hole, range);
        state.space.nodes[claim].link = core::mem::replace(&mut pieces, claim);
    }
    Ok(pieces)
}

pub(super) fn unclaim_pieces(state: &mut State, mut pieces: Id) {
    while pieces != NIL {
        let next = state.space.nodes[pieces].link;
        state.unclaim(core::mem::replace(&mut pieces, next));
    }
}

/// Records a view at `addr` of the pages under `pieces`, for a block that is about to be made.
pub(super) fn add_view(
    state: &mut State,
    reservation: Range,
    addr: u64,
    pieces: Id,
) -> Result<ViewId, Refusal> {
    let State { space, pages, chosen, .. } = state;
    chosen.truncate(0);
    for piece in space.chain(pieces) {
        chosen.push((piece, pages.pages_around(space.nodes[piece].range())))?;
    }
    let view = pages.views.add(reservation, addr, chosen.iter().map(|&(_, home)| home))?;
    let skipped = space.nodes[pieces].addr - pages.views[view].home_of(0);
    pages.views[view].skipped = skipped;
    let len = pages.views[view].len - skipped;
    let hole = space
        .add_region(Range::new(addr + skipped, len), VIEW_ZONE)
        .inspect_err(|_| pages.views.remove(view))?;
    let node = space.edit().carve(hole, len);
    // A free finds the view through the marker before its block, whose link has no other use.
    let edge = space.nodes[node].prev;
    (space.nodes[node].role, space.nodes[edge].link, pages.views[view].node) = (SPARE, view, node);
    Ok(view)
}

/// Makes the node of a block of `len` bytes in `view`, out of its claimed `pieces`. Returns it, and whether any of
/// them was still pending. A `private` zone keeps both view and pieces. It fails only before it has changed anything.
pub(super) fn occupy(
    state: &mut State,
    view: ViewId,
    pieces: Id,
    len: u64,
    private: Option<Zone>,
) -> Result<(Id, bool), Refusal> {
    let count = state.space.chain(pieces).count() as u64;
    state.space.reserve(2)?;
    state.pending.reserve(state.ranges_needed(count + 2), false)?;
    let (mut piece, mut took_pending) = (pieces, false);
    while piece != NIL {
        took_pending |= state.consume_claim(piece, PIECE);
        let node = &mut state.space.nodes[piece];
        (piece, node.zone) = (node.link, private.unwrap_or(node.zone));
    }
    state.pieces += count;
    state.pages.views[view].pieces = pieces;
    state.pages.views[view].captured_by = private;
    // The last piece can have been claimed up to the end of a unit, on which no work was pending.
    cut_to(state, view, len, None);
    let block = state.pages.views[view].node;
    state.space.nodes[block].role = Role::OWNED;
    Ok((block, took_pending))
}

pub(super) fn view_of(state: &State, block: Id) -> ViewId {
    state.space.nodes[state.space.nodes[block].prev].link
}

/// Cuts the stitched block `id` down to `len` bytes, or ends it if that is 0. The rest of its memory is then pending
/// behind `point`. Unless it ends, this needs [`State::reserve_cut`] first.
#[cold]
pub(super) fn free_tail(state: &mut State, id: Id, len: u64, point: Option<StreamPoint>) {
    let (view, start) = (view_of(state, id), state.space.nodes[id].addr);
    let (mut piece, mut offset) = (state.pages.views[view].pieces, 0);
    while piece != NIL {
        state.note_last_use(piece, len.saturating_sub(offset), start + offset);
        (offset, piece) = (offset + state.space.nodes[piece].len, state.space.nodes[piece].link);
    }
    cut_to(state, view, len, point);
    // This block was ordered after the view's last one, so `last_work` can be replaced.
    state.pages.views[view].last_work = point;
    state.pages.views.leave(view, state.pages.pages_of(view, len));
}

/// Makes the view's first node, and its pieces together, `len` bytes long, and frees the rest of the pieces.
fn cut_to(state: &mut State, view: ViewId, len: u64, point: Option<StreamPoint>) {
    let (mut piece, mut last, mut left) = (state.pages.views[view].pieces, NIL, len);
    while piece != NIL {
        let (next, kept) = (state.space.nodes[piece].link, state.space.nodes[piece].len.min(left));
        state.free_tail(piece, kept, point);
        state.pieces -= u64::from(kept == 0);
        (piece, last, left) = (next, if kept > 0 { piece } else { last }, left - kept);
    }
    *if last == NIL { &mut state.pages.views[view].pieces } else { &mut state.space.nodes[last].link } = NIL;

    let block = state.pages.views[view].node;
    if state.space.nodes[state.space.nodes[block].next].role == SPARE {
        state.space.edit().fuse(block);
    }
    if len < state.space.nodes[block].len {
        let spare = if len == 0 { block } else { state.space.edit().split(block, len) };
        state.space.nodes[spare].role = SPARE;
    }
}
