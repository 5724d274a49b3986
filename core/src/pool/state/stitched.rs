//! A stitched block's life: it is a node in a view's region, whose memory is set aside at home as pieces.
//!
//! ```text
//!  home   | block | piece 2 |  hole  | block |   piece 1   | block |
//!  view   |   piece 1   | piece 2 | spare |
//!         |<------- block ------->|
//! ```
//!
//! Holes, stream order and idle bytes know only home addresses, so a free gives the pieces back like any block.

use super::State;
use super::node::{PIECE, SPARE, VIEW_ZONE};
use crate::pages::ViewId;
use crate::placement::{Role, Zone};
use crate::streams::StreamPoint;
use crate::table::{Id, NIL, Table};
use crate::{Range, Refusal};

/// The pieces chosen for a request, with their holes. They mean nothing once the lock has been released.
pub(crate) type Chosen = Table<(Id, Range)>;

impl State {
    /// Lets `choose` fill the empty list of chosen pieces.
    pub(crate) fn choose_pieces<T>(&mut self, choose: impl FnOnce(&Self, &mut Chosen) -> T) -> T {
        let mut chosen = core::mem::replace(&mut self.chosen, Table::new(self.space.nodes.source()));
        chosen.truncate(0);
        let outcome = choose(self, &mut chosen);
        self.chosen = chosen;
        outcome
    }

    pub(crate) fn first_chosen(&self) -> Option<(Id, Range)> {
        self.chosen.first().copied()
    }

    /// Notes that the pages under the block `id` have been exported.
    pub(crate) fn note_export(&mut self, id: Id) -> Result<(), Refusal> {
        if self.node(id).zone != VIEW_ZONE {
            return self.pages.note_export(self.node(id).range());
        }
        let mut pieces = self.space.chain(self.pages.views[self.view_of(id)].pieces());
        pieces.try_for_each(|piece| self.pages.note_export(self.space.nodes[piece].range()))
    }

    /// Claims the [chosen](Self::choose_pieces) pieces, and returns the first of their list.
    pub(crate) fn claim_pieces(&mut self) -> Result<Id, Refusal> {
        let mut pieces = NIL;
        for index in (0..self.chosen.len()).rev() {
            let Some(&(mut hole, range)) = self.chosen.get(index) else { continue };
            // An earlier claim may have split the hole, whose id then stayed with its highest part.
            while self.space.nodes[hole].addr > range.addr {
                hole = self.space.nodes[hole].prev;
            }
            self.reserve_cut().inspect_err(|_| self.unclaim_pieces(pieces))?;
            let claim = self.claim(hole, range);
            self.space.nodes[claim].link = core::mem::replace(&mut pieces, claim);
        }
        Ok(pieces)
    }

    pub(crate) fn unclaim_pieces(&mut self, mut pieces: Id) {
        while pieces != NIL {
            let next = self.space.nodes[pieces].link;
            self.unclaim(core::mem::replace(&mut pieces, next));
        }
    }

    /// Records a view at `addr` of the pages under `pieces`, for a block that is about to be made.
    pub(crate) fn add_view(&mut self, reservation: Range, addr: u64, pieces: Id) -> Result<ViewId, Refusal> {
        let State { space, pages, chosen, .. } = self;
        chosen.truncate(0);
        for piece in space.chain(pieces) {
            chosen.push((piece, pages.pages_around(space.nodes[piece].range())))?;
        }
        let homes = chosen.iter().map(|&(_, home)| home);
        let view = pages.views.add(reservation, addr, space.nodes[pieces].addr, homes)?;
        let (start, len) = (pages.views[view].start(), pages.views[view].len() - pages.views[view].skipped());
        let hole =
            space.add_region(Range::new(start, len), VIEW_ZONE).inspect_err(|_| pages.views.remove(view))?;
        let node = space.edit().carve(hole, len);
        // A free finds the view through the marker before its block, whose link has no other use.
        let edge = space.nodes[node].prev;
        (space.nodes[node].role, space.nodes[edge].link) = (SPARE, view);
        pages.views[view].replace_node(node);
        Ok(view)
    }

    /// Forgets the addresses of a view that has nothing mapped, before its reservation goes back. A closing pool
    /// `leaves_nodes`, since a block may be among them.
    pub(crate) fn remove_view_region(&mut self, view: ViewId, leaves_nodes: bool) {
        match self.pages.views[view].replace_node(NIL) {
            NIL => {}
            _ if leaves_nodes => self.space.abandon_region(self.pages.views[view].start()),
            node => _ = self.space.remove_region(node),
        }
    }

    /// Makes room for a block to be made of `pieces`, so that [`occupy_view`](Self::occupy_view) cannot fail.
    pub(crate) fn reserve_for_pieces(&mut self, pieces: Id) -> Result<(), Refusal> {
        self.space.reserve(2)?;
        self.pending.reserve(self.ranges_needed(self.space.chain(pieces).count() as u64 + 2), false)
    }

    /// Makes the node of a block of `len` bytes in `view`, out of its claimed `pieces`. Returns it, and whether any of
    /// them was still pending. A `private` zone keeps both view and pieces.
    pub(crate) fn occupy_view(
        &mut self,
        view: ViewId,
        pieces: Id,
        len: u64,
        private: Option<Zone>,
    ) -> (Id, bool) {
        let (mut piece, mut took_pending, mut borrowed) = (pieces, false, 0);
        while piece != NIL {
            took_pending |= self.consume_claim(piece, PIECE);
            private.inspect(|_| self.note_lending_on(piece));
            let node = &mut self.space.nodes[piece];
            borrowed += if node.is_private() { 0 } else { node.len };
            (piece, node.zone) = (node.link, private.unwrap_or(node.zone));
            self.journal.note(node.range(), false);
            self.pieces += 1;
        }
        private.inspect(|&zone| self.sets.note_loan(zone, borrowed, true));
        self.pages.views[view].occupy(pieces, private);
        // The last piece can have been claimed up to the end of a unit, on which no work was pending.
        self.cut_pieces(view, len, None);
        let block = self.pages.views[view].node();
        self.space.nodes[block].role = Role::OWNED;
        self.journal.note(self.space.nodes[block].range(), true);
        (block, took_pending)
    }

    pub(super) fn view_of(&self, block: Id) -> ViewId {
        self.node(self.node(block).prev).link
    }

    /// Cuts the stitched block `id` down to `len` bytes, or ends it if that is 0. The rest of its memory is then pending
    /// behind `point`. Unless it ends, this needs [`State::reserve_cut`] first.
    #[cold]
    pub(super) fn cut_stitched(&mut self, id: Id, len: u64, point: Option<StreamPoint>) {
        let (view, block) = (self.view_of(id), self.node(id).range());
        let (mut piece, mut offset) = (self.pages.views[view].pieces(), 0);
        while piece != NIL {
            self.note_last_use(piece, len.saturating_sub(offset), block.addr + offset);
            (offset, piece) = (offset + self.node(piece).len, self.node(piece).link);
        }
        self.journal.note(Range::between(block.addr + len, block.end()), false);
        self.cut_pieces(view, len, point);
        self.pages.views[view].note_free(point, len > 0);
        self.pages.views.leave(view, self.pages.pages_of(view, len));
    }

    /// Makes the view's first node, and its pieces together, `len` bytes long, and frees the rest of the pieces.
    fn cut_pieces(&mut self, view: ViewId, len: u64, point: Option<StreamPoint>) {
        let (mut piece, mut last, mut left) = (self.pages.views[view].pieces(), NIL, len);
        while piece != NIL {
            let (next, home) = (self.node(piece).link, self.node(piece).range());
            let kept = home.len.min(left);
            self.journal.note(Range::between(home.addr + kept, home.end()), true);
            self.free_tail(piece, kept, point);
            self.pieces -= u64::from(kept == 0);
            (piece, last, left) = (next, if kept > 0 { piece } else { last }, left - kept);
        }
        if last != NIL {
            self.space.nodes[last].link = NIL;
        }

        let block = self.pages.views[view].node();
        if self.node(self.node(block).next).role == SPARE {
            self.space.edit().fuse(block);
        }
        if len < self.node(block).len {
            let spare = if len == 0 { block } else { self.space.edit().split(block, len) };
            self.space.nodes[spare].role = SPARE;
        }
    }
}
