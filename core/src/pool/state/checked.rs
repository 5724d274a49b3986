//! A checked block's life. Its node has its red zones too, so the block starts further in.
//!
//! ```text
//!  node   | red zone | block | tail padding | red zone |
//! ```
//!
//! Its handle does not resolve in the space, and its address is not in the index. So each warm call refuses it by a test
//! that it makes anyway, and the caller then looks here.

use super::State;
use super::ledger::{Ledger, List, Record, Slot};
use super::node::{OWN_ZONE, QUARANTINED};
use crate::placement::Role;
use crate::streams::StreamPoint;
use crate::table::Id;
use crate::{Block, Check, Range, Refusal, Request, Site, Stream, round_down};

/// Set in the generation of a checked block's handle.
const CHECKED_HANDLE: u32 = 1 << 31;

/// Where a checked block lies in its node.
#[derive(Clone, Copy)]
pub(crate) enum Placing {
    /// With so many bytes before it, and at least so many after its tail padding.
    Between { front: u64, back: u64 },
    /// At one end of pages of its own, between unmapped ones.
    Guarded { is_at_end: bool },
}

/// What a request needs in order to get a checked block.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    pub(crate) placing: Placing,
    /// Whether only memory whose work has finished will do, even that of its own stream.
    pub(crate) wants_finished: bool,
    pub(crate) site: Site,
}

impl State {
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn ledger_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// From now on the checks say which requests the warm path may serve, and each checked block's release passes by the ledger.
    pub(crate) fn start_checks(&mut self, level: Check, capacity: Option<u64>) {
        (self.ledger.level, self.ledger.capacity) = (level, capacity);
        if level != Check::Off {
            self.warm_until = 0;
        }
        // A sample's zone is not a plain one anyway.
        if level >= Check::Blocks {
            self.plain_zones = 0;
        }
    }

    /// Whether the checks want to see the next request.
    #[inline(always)]
    pub(crate) fn is_check_due(&self) -> bool {
        self.counters.allocations >= self.warm_until
    }

    /// Lets the next `count` allocations go by, as in a pool that has no checks.
    pub(crate) fn pass_over(&mut self, count: u64) {
        self.warm_until = self.counters.allocations.saturating_add(count);
    }

    /// Makes a checked block of the one that `request` has just been given, and returns its handle. If the ledger has no
    /// room, the block stays an ordinary one.
    pub(crate) fn watch(&mut self, id: Id, request: &Request, watch: Watch) -> Block {
        let node = *self.node(id);
        let front = match watch.placing {
            Placing::Between { front, .. } => front,
            Placing::Guarded { is_at_end } => {
                let spare = node.len - self.sizes.len_for(request.size).unwrap_or(node.len);
                round_down(if is_at_end { spare } else { 0 }, request.align).unwrap_or(0)
            }
        };
        self.ledger.serial += 1;
        if !self.has_undeclared_uses() {
            self.ledger.outlive(self.ledger.serial, node.len);
        }
        let (block, serial) = (Range::new(node.addr + front, request.size), self.ledger.serial);
        let end = block.addr + self.touched_by_kernels(block.len);
        let Ok(record) = self.ledger.insert(id, block.addr) else { return self.space.handle(id) };
        (record.story.block, record.story.stream, record.story.allocated) =
            (block, request.stream, watch.site);
        (record.reach, record.end, record.serial) = (block.len, end, serial);
        record.is_addressed = request.addressed;
        record.is_guarded = matches!(watch.placing, Placing::Guarded { .. });
        if node.role == Role::BY_ADDRESS {
            self.space.index_remove(node.addr);
            self.space.nodes[id].role = Role::OWNED;
        }
        self.handle(id)
    }

    /// The bytes that a kernel may touch of a block of `size`. It works in whole units of the padding, and may then touch one more.
    fn touched_by_kernels(&self, size: u64) -> u64 {
        let padding = self.properties().tail_padding;
        let touched = if padding == 0 { size } else { size.next_multiple_of(padding) + padding };
        self.sizes.len_for(size).map_or(touched, |len| len.min(touched))
    }

    fn record_of(&self, id: Id) -> Option<&Record> {
        self.ledger.slot_of(id).map(|slot| &self.ledger.records[slot])
    }

    /// The handle of a live block, checked or not.
    pub(crate) fn handle(&self, id: Id) -> Block {
        let plain = self.space.handle(id);
        self.record_of(id).map_or(plain, |record| Block {
            addr: record.story.block.addr,
            generation: plain.generation ^ CHECKED_HANDLE,
            ..plain
        })
    }

    pub(super) fn is_addressed(&self, id: Id) -> bool {
        self.record_of(id).map_or(self.node(id).role == Role::BY_ADDRESS, |record| record.is_addressed)
    }

    /// The addresses that a live block would have if it were not checked.
    pub(crate) fn extent_of(&self, id: Id) -> Range {
        let node = self.node(id);
        self.record_of(id).map_or(node.range(), |record| {
            let Range { addr, len: size } = record.story.block;
            Range::new(addr, self.sizes.len_for(size).unwrap_or(size))
        })
    }

    /// The node of a live block that is checked.
    #[cold]
    pub(crate) fn resolve_checked(&self, block: Block) -> Option<Id> {
        let id = self.record_of(block.node)?.node;
        (self.node(id).role.is_live() && self.handle(id) == block).then_some(id)
    }

    /// The record of the checked block whose node is around `addr`. It may be in quarantine.
    pub(crate) fn checked_around(&mut self, addr: u64) -> Option<Slot> {
        if let Some(slot) = self.ledger.recall(addr) {
            return Some(slot);
        }
        let id = match self.ledger.level {
            Check::Off => None,
            // A sample's region has few nodes, so the other blocks need not pay for a search tree.
            Check::Sample => {
                let is_own = self.node(self.space.region_at(addr)?.edge).zone == OWN_ZONE;
                is_own.then(|| self.space.find_node(addr))?
            }
            _ => self.space.node_at(addr),
        };
        self.ledger.slot_of(id?).inspect(|&slot| self.ledger.note_found(slot))
    }

    /// How many blocks in quarantine have a part of `range`.
    pub(crate) fn count_quarantined_in(&self, range: Range) -> usize {
        let nodes = self.ledger.occupied().map(|record| self.node(record.node));
        nodes.filter(|it| it.role == QUARANTINED && range.addr < it.end() && it.addr < range.end()).count()
    }

    /// The addressed block that starts at `addr`, which is not in the index.
    #[cold]
    pub(crate) fn checked_at(&mut self, addr: u64) -> Result<Id, Refusal> {
        let Some(slot) = self.checked_around(addr) else { return Err(self.space.why_not_indexed(addr)) };
        let Record { node, is_addressed, .. } = self.ledger.records[slot];
        let extent = self.extent_of(node);
        match extent.addr {
            _ if !self.node(node).role.is_live() || !extent.contains(addr) => {
                Err(Refusal::NotAllocated(addr))
            }
            block if block != addr => Err(Refusal::InteriorAddress { addr, block }),
            _ if !is_addressed => Err(Refusal::OwnedByHandle(addr)),
            _ => Ok(node),
        }
    }

    /// Gives a checked block another size, within the addresses that it has had. Its node stays as it is.
    pub(crate) fn resize_checked(&mut self, id: Id, slot: Slot, size: u64) -> Result<(), Refusal> {
        let reach = self.ledger.records[slot].reach;
        if self.sizes.len_for(size)? > self.sizes.len_for(reach)? {
            return Err(Refusal::NoRoom);
        }
        let touched = self.touched_by_kernels(reach.max(size));
        let record = &mut self.ledger.records[slot];
        (record.story.block.len, record.reach, record.end) =
            (size, reach.max(size), record.story.block.addr + touched);
        self.set_size(id, size, false);
        Ok(())
    }

    pub(super) fn note_declared(&mut self, id: Id, stream: Stream) {
        if let Some(story) = self.ledger.slot_of(id).map(|slot| &mut self.ledger.records[slot].story)
            && story.stream != Some(stream)
        {
            (story.declared, story.undeclared) = (Some(stream), story.undeclared.filter(|&it| it != stream));
        }
    }

    /// Puts a block that has ended in quarantine if it is checked, and returns whether it did.
    pub(super) fn quarantine(&mut self, id: Id, point: Option<StreamPoint>) -> bool {
        let Some(slot) = self.ledger.slot_of(id) else { return false };
        // A resume would bring its pages back for nothing, and during a capture the quarantine cannot give way.
        let is_closed = self.phase == super::Phase::Suspended
            || self.ledger.level != Check::Sample && (self.is_capturing || self.ledger.starving > 0);
        if is_closed && self.ledger.records[slot].readers == 0 {
            self.ledger.remove(slot);
            return false;
        }
        self.space.nodes[id].role = QUARANTINED;
        let len = self.node(id).len;
        if self.has_undeclared_uses() {
            self.ledger.outlive(self.ledger.records[slot].serial, len);
        }
        let ledger = &mut self.ledger;
        let record = &mut ledger.records[slot];
        (record.point, record.serial) = (point, ledger.serial);
        ledger.waiting = ledger.append(ledger.waiting, slot);
        ledger.quarantined_blocks += 1;
        ledger.quarantined_bytes += len;
        self.pieces += 1;
        true
    }

    /// Takes the waiting blocks that are `chosen` off their list.
    pub(crate) fn take_waiting(&mut self, mut is_chosen: impl FnMut(&Self, &Record) -> bool) -> List {
        let (mut rest, mut chosen) = (core::mem::take(&mut self.ledger.waiting), List::default());
        while let Some(slot) = self.ledger.pop_from(&mut rest) {
            if is_chosen(self, &self.ledger.records[slot]) {
                chosen = self.ledger.append(chosen, slot);
            } else {
                self.ledger.waiting = self.ledger.append(self.ledger.waiting, slot);
            }
        }
        chosen
    }

    /// Lets a block that is on no list, and whose work has finished, rest if it is sealed or poisoned, and otherwise go.
    pub(crate) fn rest_if(&mut self, slot: Slot, (is_sealed, is_poisoned): (bool, bool)) {
        let ledger = &mut self.ledger;
        let record = &mut ledger.records[slot];
        (record.point, record.is_sealed, record.is_poisoned) = (None, is_sealed, is_poisoned);
        if is_sealed || is_poisoned {
            ledger.resting = ledger.append(ledger.resting, slot);
        } else {
            self.discharge(slot);
        }
    }

    /// Ends the record of a block in quarantine that is on no list, and returns its node.
    fn end_record(&mut self, slot: Slot) -> Id {
        let id = self.ledger.records[slot].node;
        self.ledger.remove(slot);
        self.ledger.quarantined_blocks -= 1;
        self.ledger.quarantined_bytes -= self.node(id).len;
        self.ledger.discharges += 1;
        self.pieces -= 1;
        id
    }

    /// Makes holes of such a block, now or when its last reader is done. They are pending behind its point.
    pub(crate) fn discharge(&mut self, slot: Slot) {
        let record = &mut self.ledger.records[slot];
        if record.readers > 0 {
            record.is_leaving = true;
            return;
        }
        let point = record.point.filter(|&point| !self.streams.has_passed(point));
        point.map(|point| self.streams.await_now(point.stream()));
        let id = self.end_record(slot);
        self.release_unchecked(id, point);
    }

    /// Gives such a block's node to a `request` of the stream that it is pending on, as a hole would be given.
    pub(crate) fn revive(&mut self, slot: Slot, request: &Request, watch: Watch) -> Block {
        let stream = self.node(self.ledger.records[slot].node).block().stream;
        let id = self.end_record(slot);
        self.space.nodes[id].role = Role::OWNED;
        self.begin_block(id, request, stream, true);
        self.watch(id, request, watch)
    }

    /// Keeps a checked block's memory from leaving the pool's hands, until [`end_reading`](Self::end_reading).
    pub(crate) fn begin_reading(&mut self, slot: Slot) {
        self.ledger.records[slot].readers += 1;
    }

    pub(crate) fn end_reading(&mut self, slot: Slot) {
        let record = &mut self.ledger.records[slot];
        record.readers -= 1;
        if record.is_leaving {
            self.discharge(slot);
        }
    }

    /// In a forked child, the threads that were reading are gone.
    pub(super) fn end_all_reading(&mut self) {
        for slot in 1..self.ledger.records.len() as Slot {
            while self.ledger.records[slot].readers > 0 {
                self.end_reading(slot);
            }
        }
    }

    pub(crate) fn is_being_read(&self, record: &Record) -> bool {
        record.readers > 0
    }
}
