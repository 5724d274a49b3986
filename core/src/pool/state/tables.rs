//! Room in the tables, set aside so that a free cannot fail, and so that firmware can size them up front.

use super::State;
use super::node::{BlockData, HoleData};
use crate::streams::{NO_STREAM, Name, StreamIndex, uses};
use crate::table::Id;
use crate::{Capabilities, Refusal};

/// A free makes at most two pending ranges. They are set aside while the block lives.
const RANGES_PER_BLOCK: u64 = 2;
/// The nodes that are looked through, on average, for each stream that is retired.
const NODES_PER_RETIRED_STREAM: usize = 32;
/// A pass over the holes is repeated only after this share of the records has been used again.
const SPARE_SHARE: u64 = 4;

pub(super) struct Reserved {
    ranges_per_block: u64,
    /// The live blocks, and the uses of those, that the tables were sized for.
    blocks: u64,
    uses: u64,
    /// The uses that there are.
    pub(super) live_uses: u64,
}

impl Reserved {
    pub(super) const NONE: Self = Self::new(false);

    pub(super) const fn new(has_fences: bool) -> Self {
        Self {
            ranges_per_block: if has_fences { RANGES_PER_BLOCK } else { 0 },
            blocks: 0,
            uses: 0,
            live_uses: 0,
        }
    }
}

impl State {
    /// The pending ranges to keep spare for the live blocks, their pieces, `more` others and the uses still to come.
    #[inline]
    pub(crate) fn ranges_needed(&self, more: u64) -> u64 {
        // A latest free has yet to make its ranges.
        self.ranges_for_frees(more + self.latest_frees.len() as u64)
            + self.reserved.uses.saturating_sub(self.reserved.live_uses)
    }

    /// Makes room for one claim or block to be cut from the middle of a hole.
    pub(crate) fn reserve_cut(&mut self) -> Result<(), Refusal> {
        self.space.reserve(2)?;
        self.watch_if_large();
        self.pending.reserve(self.ranges_needed(2), false)
    }

    /// Makes room for a live block to be declared on one more stream.
    pub(crate) fn reserve_use(&mut self) -> Result<(), Refusal> {
        self.pending.reserve(self.ranges_for_frees(self.latest_frees.len() as u64) + 1, false)
    }

    /// The pending ranges without which the live blocks, and `more` others, could not be freed.
    #[inline]
    pub(crate) fn ranges_for_frees(&self, more: u64) -> u64 {
        (self.counters.live_blocks + self.pieces + more) * self.reserved.ranges_per_block
    }

    /// Gives a live block another list of uses. The old one had `old_count`.
    pub(crate) fn replace_uses(&mut self, id: Id, old_count: u64, uses: Id) {
        self.reserved.live_uses = self.reserved.live_uses - old_count + uses::count(&self.pending, uses);
        let node = &mut self.space.nodes[id];
        node.set_block(BlockData { uses, ..node.block() });
    }

    /// Makes room for `blocks` more live blocks with a hole beside each, for `streams` streams and for `uses` more uses. It
    /// takes each table in one step, with nothing to spare.
    pub(crate) fn reserve_tables(&mut self, blocks: u32, streams: u16, uses: u32) -> Result<(), Refusal> {
        const FOR_CLAIMS_AND_EDGES: u32 = 8;
        self.space.grow(blocks.saturating_mul(2).saturating_add(FOR_CLAIMS_AND_EDGES), true)?;
        self.watch_if_large();
        // Firmware without streams has the least room, and pays for these two only if it uses them.
        if self.can(Capabilities::FENCES) {
            self.space.reserve_index()?;
            self.pins.reserve(self.space.nodes.len())?;
            // Index 0 is no stream's, and blocks with no stream take one.
            self.streams.cover(usize::from(streams) * (1 + usize::from(self.has_undeclared_uses)) + 2)?;
            self.fences.reserve(streams.into())?;
            let (blocks, uses) = (u64::from(blocks), u64::from(uses));
            // Each hole has room for one pending range.
            self.pending.reserve(self.ranges_for_frees(blocks + 2) + blocks + uses, true)?;
            self.reserved.uses = self.reserved.live_uses + uses;
        }
        self.reserved.blocks = self.counters.live_blocks + u64::from(blocks);
        Ok(())
    }

    /// Whether [`State::reserve_cut`] would leave the tables as they are.
    pub(crate) fn has_room_for_cut(&self) -> bool {
        self.space.spare_records() >= 2 && self.pending.spare_records() >= self.ranges_needed(2)
    }

    /// Frees the records of the pending ranges that have passed, which otherwise stay until they are met.
    pub(crate) fn drop_passed_ranges(&mut self) {
        for id in 0..self.space.nodes.len() as Id {
            let node = &mut self.space.nodes[id];
            if node.role.is_hole() {
                let pending = self.pending.drop_passed(&self.streams, node.hole().pending);
                node.set_hole(HoleData { pending, ..node.hole() });
            }
        }
    }

    /// The index of `name`. A backend without fences does its work at once, so its streams need none.
    pub(crate) fn register(&mut self, name: Name) -> Result<StreamIndex, Refusal> {
        if !self.can(Capabilities::FENCES) {
            return Ok(NO_STREAM);
        }
        // One pass over the nodes serves many streams. Tables that were sized up front must not grow instead.
        let records = self.space.nodes.len() + self.streams.indices().len();
        let enough = if self.reserved.blocks > 0 { 1 } else { 1 + records / NODES_PER_RETIRED_STREAM };
        if self.streams.worth_recycling() >= enough && self.streams.find(name).is_none() {
            self.recycle_streams();
        }
        self.streams.register(name).or_else(|refusal| {
            (self.streams.worth_recycling() > 0).then(|| self.recycle_streams()).ok_or(refusal)?;
            self.streams.register(name)
        })
    }

    /// Takes forgotten streams off the live blocks that name them, so that a new stream can have their index.
    #[cold]
    fn recycle_streams(&mut self) {
        for id in 0..self.space.nodes.len() as Id {
            let node = &mut self.space.nodes[id];
            if node.role.is_live() {
                let (block, streams) = (node.block(), &self.streams);
                node.set_block(BlockData { stream: streams.unless_forgotten(block.stream), ..block });
                let count = uses::count(&self.pending, block.uses);
                let uses = uses::drop_forgotten(&mut self.pending, streams, block.uses);
                self.replace_uses(id, count, uses);
            }
        }
        self.streams.recycle();
    }

    /// Grows the tables if a quarter of them is not spare, unless they were sized for this many blocks. A table that cannot
    /// grow now may still have enough, and otherwise the cut itself is refused.
    pub(crate) fn grow_tables_unless_plenty(&mut self) {
        if self.counters.live_blocks < self.reserved.blocks {
            return;
        }
        let nodes = 2 + self.space.nodes.len() as u64 / SPARE_SHARE;
        let _ = self.space.reserve(nodes as u32);
        let ranges = self.ranges_needed(2);
        let _ = self.pending.reserve(ranges + (ranges + self.pending.used_records()) / SPARE_SHARE, false);
        let _ = self.reserve_cut();
    }
}
