//! The warm path: an allocation or a free that needs no backend, and whose work does not grow with its size.

use super::{Extra, FIRST_PRIVATE_ZONE, Hole, Phase, State, Tenant};
use crate::placement::{Node, Zone};
use crate::streams::{MarkList, NO_STREAM, Slot, Stamp};
use crate::table::{Id, NIL};
use crate::{After, Block, Capabilities, MemoryKind, Range, Refusal, Request};

impl State {
    /// Serves a plain request from the low end of a hole that is backed and ready, if one is at hand.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn allocate_warm(&mut self, request: &Request) -> Option<Block> {
        // Inlined, most of these tests fold away.
        let plain = request.hint.is_none()
            && (request.align == 1 || request.align.is_power_of_two() && request.align <= self.space.unit())
            && (!request.addressed || self.space.can_list());
        let slot = match request.stream {
            Some(stream) if self.can(Capabilities::FENCES) => self.timeline.lanes.find(stream)?,
            _ => NO_STREAM,
        };
        let id = plain.then(|| self.take_warm(request.size, slot, request.tag, request.addressed))??;
        Some(self.space.handle(id))
    }

    #[inline(never)]
    fn take_warm(&mut self, size: u64, slot: Slot, tag: u16, addressed: bool) -> Option<Id> {
        let has_records = self.space.has_vacant()
            && self.timeline.vacant >= (self.stats.live_blocks + 1) * self.marks_per_block;
        if !has_records || self.phase != Phase::Running {
            return None;
        }
        let len = self.space.len_for(size, self.properties.tail_padding).ok()?;
        let (zone, taker) = (self.zone_for(len, slot), self.taker(slot));
        let id = if self.timeline.lanes.pending_for(taker) == 0 {
            self.space.best_fit(zone, len, |node| node.extra.hole().backed >= len)?
        } else {
            self.best_ready_fit(zone, len, taker)?
        };

        let addr = self.space.nodes[id].addr;
        self.stats.idle_bytes -= self.idle_under(id, Range::new(addr, len));
        let node = &mut self.space.nodes[id];
        let mut hole = node.extra.hole();
        let inherits = self.timeline.consume(&mut hole.marks, addr + len);
        node.extra = Hole { backed: hole.backed - len, ..hole }.into();
        let block = self.space.edit().carve(id, len);
        self.move_in(block, &Request { tag, addressed, ..Request::new(size) }, slot, inherits);
        Some(block)
    }

    #[inline(never)]
    fn best_ready_fit(&self, zone: Zone, len: u64, taker: Slot) -> Option<Id> {
        self.space.best_fit(zone, len, |node| {
            let hole = node.extra.hole();
            hole.backed >= len && self.timeline.is_clear_below(hole.marks, node.addr + len, taker)
        })
    }

    /// Makes a live block of a node that has just been taken from a hole.
    #[inline(always)]
    pub(super) fn move_in(&mut self, id: Id, request: &Request, slot: Slot, inherits: bool) {
        let inherited = self.inheritance(slot, inherits);
        let node = &mut self.space.nodes[id];
        node.extra = Tenant { size: request.size, uses: NIL, inherited }.into();
        node.label(slot, request.tag);
        self.stats.add_live(request.size, node.len);
        self.stats.live_blocks += 1;
        self.stats.allocations += 1;
        if request.addressed {
            self.space.list(id);
        }
    }

    /// The value for [`Tenant::inherited`].
    #[inline(always)]
    pub(super) fn inheritance(&self, slot: Slot, inherits: bool) -> u32 {
        if slot == NO_STREAM {
            return 0;
        }
        let lane = self.timeline.lanes.get(slot);
        (if inherits { lane.epoch } else { lane.passed }) as u32
    }

    /// Frees the live block `id`. It fails only before it has changed anything.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: Id, after: After) -> Result<(), Refusal> {
        if self.space.nodes[id].extra.tenant().uses != NIL || after != After::OwnStream {
            return self.free_shared(id, after);
        }
        self.free_warm(id);
        Ok(())
    }

    #[inline(never)]
    fn free_warm(&mut self, id: Id) {
        let stamp = self.timeline.lanes.now(self.space.nodes[id].slot());
        self.move_out(id);
        self.vacate(id, stamp);
    }

    #[inline(always)]
    pub(super) fn move_out(&mut self, id: Id) {
        let node = &self.space.nodes[id];
        self.stats.remove_live(node.extra.tenant().size, node.len);
        self.stats.live_blocks -= 1;
        self.space.revoke(id);
    }

    /// Turns a block's addresses, which are all backed, into a hole that is pending behind `stamp`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn vacate(&mut self, id: Id, stamp: Option<Stamp>) {
        let range = self.space.nodes[id].range();
        let (backed, [below, above]) = self.beside(id, range.len);
        let marks = match stamp {
            Some(stamp) => self.timeline.join_around(below, range, stamp, above),
            None => self.timeline.join(below, above),
        };
        let merged = self.space.edit().release(id, Hole { backed, marks }.into());
        self.stats.idle_bytes += self.idle_under(merged, range);
    }

    pub(super) fn merge(&mut self, id: Id, hole: Hole) -> Id {
        let (backed, [below, above]) = self.beside(id, hole.backed);
        let marks = self.timeline.join(hole.marks, above);
        let marks = self.timeline.join(below, marks);
        self.space.edit().release(id, Hole { backed, marks }.into())
    }

    /// How far the hole that a node merges into will be backed, if the node is for `backed` bytes; and the marks
    /// of the holes below and above it.
    #[inline(always)]
    fn beside(&self, id: Id, mut backed: u64) -> (u64, [MarkList; 2]) {
        let ([below, above], mut marks) = (self.space.holes_beside(id), [MarkList::EMPTY; 2]);
        if let Some(above) = above.map(|node| node.extra.hole()) {
            backed += if backed == self.space.nodes[id].len { above.backed } else { 0 };
            marks[1] = above.marks;
        }
        if let Some((len, below)) = below.map(|node| (node.len, node.extra.hole())) {
            backed = below.backed + if below.backed == len { backed } else { 0 };
            marks[0] = below.marks;
        }
        (backed, marks)
    }

    /// The whole pages of `hole` that `part` of it touches.
    #[inline(always)]
    pub(super) fn pages_under(&self, hole: &Node<Extra>, part: Range) -> Range {
        // Reservations are whole pages, so nothing overflows.
        let mask = self.page() - 1;
        let start = part.addr.max(hole.addr + mask) & !mask;
        Range::between(start, (part.addr + part.len + mask).min(hole.end()) & !mask)
    }

    /// The idle bytes that `hole` would lose with `part`, which is backed.
    #[inline(always)]
    pub(super) fn idle_under(&self, hole: Id, part: Range) -> u64 {
        let node = &self.space.nodes[hole];
        match self.properties.kind {
            // A graph goes on using what it has freed.
            _ if node.zone >= FIRST_PRIVATE_ZONE => 0,
            MemoryKind::Pages => self.pages_under(node, part).len,
            MemoryKind::Segments if self.space.fills_region(hole) => node.len,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::LARGE_ZONE;
    use crate::{Mode, PoolConfig, Properties, Stream};

    /// The slow path gives the same blocks, so nothing else would notice if this one gave up.
    #[test]
    fn a_stream_gets_its_own_frees_here_even_while_another_has_some_pending() {
        let (mut state, mut properties) =
            (State::new(crate::table::plenty()), Properties::new(MemoryKind::Fixed));
        properties.capabilities = Capabilities::FENCES;
        state.start(properties, &PoolConfig::new(Mode::Steady)).unwrap();
        state.add_region(Range::new(0, 4096), LARGE_ZONE).unwrap();
        state.reserve_blocks(4).and_then(|()| state.space.reserve_listing()).unwrap();
        let requests = [0, 1].map(|handle| Request::new(1024).on(Stream::new(handle)).addressed(true));
        requests.iter().for_each(|request| _ = state.enrol(request.stream).unwrap());
        let blocks = [0, 0, 1, 1].map(|index| state.allocate_warm(&requests[index]).unwrap());
        for block in [blocks[0], blocks[2]] {
            state.free(block.node, After::OwnStream).unwrap();
        }
        assert_eq!(state.allocate_warm(&Request::new(1)), None);
        assert_eq!([1, 0].map(|index| state.allocate_warm(&requests[index]).unwrap().addr), [2048, 0]);
    }
}
