//! The warm path: an allocation or a free that needs no backend, and whose work does not grow with its size.

use super::{Extra, FIRST_PRIVATE_ZONE, Hole, Phase, State, Tenant};
use crate::placement::{Node, Zone};
use crate::streams::{MarkList, NO_STREAM, Slot, Stamp};
use crate::table::{Id, NIL};
use crate::{After, Block, Capabilities, MemoryKind, Range, Refusal, Request};

impl State {
    /// Serves a plain request from the low end of a hole that is backed and ready, if one is at hand.
    #[inline(never)]
    pub(crate) fn allocate_warm(&mut self, request: &Request) -> Option<Block> {
        let plain =
            request.hint.is_none() && request.align.is_power_of_two() && request.align <= self.space.unit();
        let has_records = self.space.has_vacant()
            && self.timeline.vacant >= (self.stats.live_blocks + 1) * self.marks_per_block
            && (!request.addressed || self.space.can_list());
        if !(plain && has_records && self.phase == Phase::Running) {
            return None;
        }
        let len = self.space.len_for(request.size, self.properties.tail_padding).ok()?;
        let slot = match request.stream {
            Some(stream) if self.can(Capabilities::FENCES) => self.timeline.lanes.find(stream)?,
            _ => NO_STREAM,
        };
        // The best fit is nearly always ready, so the marks of the others are read only if it is not.
        let (zone, taker) = (self.zone_for(len, slot), self.taker(slot));
        let mut id = self.space.best_fit(zone, len, |node| node.extra.hole().backed >= len)?;
        if !self.is_ready(&self.space.nodes[id], len, taker) {
            id = self.best_ready_fit(zone, len, taker)?;
        }

        let addr = self.space.nodes[id].addr;
        self.stats.idle_bytes -= self.idle_under(id, Range::new(addr, len));
        let node = &mut self.space.nodes[id];
        let mut hole = node.extra.hole();
        let inherits = self.timeline.consume(&mut hole.marks, addr + len);
        node.extra = Hole { backed: hole.backed - len, ..hole }.into();
        let block = self.space.carve(id, len);
        Some(self.move_in(block, request, slot, inherits))
    }

    #[inline(always)]
    fn is_ready(&self, hole: &Node<Extra>, len: u64, taker: Slot) -> bool {
        self.timeline.is_clear_below(hole.extra.hole().marks, hole.addr + len, taker)
    }

    #[inline(never)]
    fn best_ready_fit(&self, zone: Zone, len: u64, taker: Slot) -> Option<Id> {
        self.space
            .best_fit(zone, len, |node| node.extra.hole().backed >= len && self.is_ready(node, len, taker))
    }

    /// Makes a live block of a node that has just been taken from a hole.
    #[inline(always)]
    pub(super) fn move_in(&mut self, id: Id, request: &Request, slot: Slot, inherits: bool) -> Block {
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
        self.space.handle(id)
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
    #[inline(always)]
    pub(super) fn vacate(&mut self, id: Id, stamp: Option<Stamp>) {
        let range = self.space.nodes[id].range();
        let marks = stamp.map_or(MarkList::EMPTY, |stamp| self.timeline.mark(range, stamp));
        let merged = self.merge(id, Hole { backed: range.len, marks });
        self.stats.idle_bytes += self.idle_under(merged, range);
    }

    #[inline(always)]
    pub(super) fn merge(&mut self, id: Id, hole: Hole) -> Id {
        let timeline = &mut self.timeline;
        self.space.release(id, hole.into(), |low_len, low: Extra, high: Extra| {
            let (low, high) = (low.hole(), high.hole());
            let backed = if low.backed == low_len { low_len + high.backed } else { low.backed };
            Hole { backed, marks: timeline.join(low.marks, high.marks) }.into()
        })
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
