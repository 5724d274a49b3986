//! Checking a pool's invariants.

use super::node::{CLAIMED, DEFERRED, PIECE, Payload, QUARANTINED, SPARE};
use super::{Phase, State};
use crate::error::require;
use crate::pages::View;
use crate::placement::{Node, Role};
use crate::streams::NO_STREAM;
use crate::table::NIL;
use crate::{Corruption, Range};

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
    quarantined: (u64, u64),
}

impl State {
    pub(crate) fn check(&self) -> Result<(), Corruption> {
        if matches!(self.phase, Phase::Closed | Phase::Forked) {
            return Ok(());
        }
        let State { space, pages, streams, counters, .. } = self;
        space.check()?;
        let mut sum = Totals::default();
        for id in space.nodes_after(NIL) {
            let node = &space.nodes[id];
            if node.role.is_hole() {
                require(
                    node.hole().backed == pages.backed_prefix(node.range()),
                    "a hole knows how far it is backed",
                )?;
                sum.idle +=
                    if node.is_private() { 0 } else { pages.idle_under(space, id, node.range(), false) };
            }
            if node.role.is_hole() || node.role == CLAIMED {
                self.check_pending(node, &mut sum)?;
            } else if node.role == PIECE {
                sum.pieces += 1;
            } else if node.role == QUARANTINED {
                require(self.ledger.slot_of(id).is_some(), "a block in quarantine has a record")?;
                sum.quarantined = (sum.quarantined.0 + 1, sum.quarantined.1 + node.len);
            } else if !matches!(node.role, Role::EDGE | Role::RETIRED | SPARE) {
                self.check_block(node, &mut sum)?;
            }
        }
        let pieces = pages.views.iter().map(|view| self.check_view(view)).sum::<Result<u64, _>>()?;
        let quarantined = (self.ledger.quarantined_blocks, self.ledger.quarantined_bytes);
        require(quarantined == sum.quarantined, "the quarantine adds up")?;
        let others = u64::from(space.retired.cuts_left()) + quarantined.0;
        require(pieces == sum.pieces && pieces + others == self.pieces, "every piece belongs to a block")?;
        let is_kept = |&bad: &Range| pages.is_resident(bad);
        require(space.retired.ranges().iter().all(is_kept), "retired memory has not gone back")?;
        let live = (counters.live_bytes, counters.block_bytes, counters.live_blocks);
        require(live == (sum.live, sum.block, sum.blocks), "live bytes and blocks add up")?;
        let counted = pages.count_idle(space, self.idle_holes(usize::MAX));
        require(
            counted == sum.idle && pages.idle_bytes().is_none_or(|idle| idle == counted),
            "idle bytes add up",
        )?;
        let total = streams.pending_for(NO_STREAM);
        let by_stream: u64 = streams.indices().map(|stream| total - streams.pending_for(stream)).sum();
        require(total == sum.pending && by_stream == sum.pending, "pending bytes add up")?;
        require(self.deferred_bytes == sum.deferred, "deferred bytes add up")?;
        require(self.reserved.live_uses == sum.live_uses, "the uses of live blocks add up")?;
        require(sum.ranges == self.pending.used_records(), "no pending range is lost")?;
        require(self.pending.spare_records() >= self.ranges_for_frees(0), "every live block can be freed")?;
        pages.check()
    }

    fn check_block(&self, node: &Node<Payload>, sum: &mut Totals) -> Result<(), Corruption> {
        let block = node.block();
        require(self.pages.missing(node.range()) == 0, "every block is backed")?;
        require(
            block.size + self.properties().tail_padding <= node.len,
            "a block owns its size and padding",
        )?;
        let uses =
            self.pending.iter(block.uses).take(self.pending.used_records() as usize + 1).count() as u64;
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
    fn check_view(&self, view: &View) -> Result<u64, Corruption> {
        let node = &self.space.nodes[view.node()];
        let len = if node.role == SPARE { 0 } else { node.len };
        let pieces =
            || self.space.chain(view.pieces()).take(self.pieces as usize + 1).map(|id| &self.space.nodes[id]);
        let are_its_own =
            pieces().all(|piece| piece.role == PIECE) && pieces().map(Node::range).eq(view.pieces_for(len));
        require(are_its_own, "a stitched block has set aside the pages that its view maps")?;
        let len = if len == 0 { 0 } else { view.skipped() + len };
        require(len <= view.needed() && view.needed() <= view.len(), "a view keeps the pages of its block")?;
        require(len <= view.mapped() || self.phase != Phase::Running, "a stitched block is mapped")?;
        Ok(pieces().count() as u64)
    }

    fn check_pending(&self, node: &Node<Payload>, sum: &mut Totals) -> Result<(), Corruption> {
        let (list, mut cursor) = (node.hole().pending, node.addr);
        for range in self.pending.iter(list.first).map(|pending| pending.range()) {
            let in_order = cursor <= range.addr && range.len > 0 && range.end() <= node.end();
            require(in_order, "pending ranges lie in order in their hole")?;
            cursor = range.end();
            sum.ranges += 1;
        }
        require(self.pending.is_whole(list), "a list of pending ranges knows its last")?;
        for range in self.pending.obstacles(&self.streams, list, NO_STREAM).map(|pending| pending.range()) {
            require(self.pages.missing(range) == 0, "pending memory is backed")?;
            sum.pending += range.len;
        }
        Ok(())
    }
}
