//! The records of checked blocks, and the lists that the freed ones pass through.
//!
//! ```text
//!  live -> waiting -> landing -> resting -> a hole again
//! ```
//!
//! A freed block is *waiting* until it may be poisoned, *landing* while that fill is queued, and *resting* from then on. A
//! thread that takes a block off its list has it to itself.

use core::time::Duration;

use crate::streams::StreamPoint;
use crate::table::{Id, NIL, Records, Table};
use crate::{Check, Fence, Range, Refusal, Site, Story, Stream, TableSource};

/// Operators come back to the same few tensors.
const RECENTLY_FOUND: usize = 1024;

fn place_of(addr: u64) -> usize {
    (addr.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % RECENTLY_FOUND
}

/// The index of a [`Record`].
pub(crate) type Slot = Id;

#[derive(Clone, Copy)]
pub(crate) struct Record {
    /// `NIL` in a vacant slot.
    pub(crate) node: Id,
    pub(crate) story: Story,
    /// The largest size that the block has had. The red zone after it begins beyond that.
    pub(crate) reach: u64,
    /// The address at which that red zone begins.
    pub(crate) end: u64,
    /// The count of checked allocations at its own, and once it is in quarantine, at its entry.
    pub(crate) serial: u64,
    /// Waiting: the bytes of the blocks that have been allocated since its entry. Where it can be overtaken, only those that
    /// have been freed again count, since a live one may be written at any moment.
    pub(crate) outlived_bytes: u64,
    /// In quarantine: the work that may still use it.
    pub(crate) point: Option<StreamPoint>,
    pub(crate) is_addressed: bool,
    /// Whether it is a sample, which has a region of its own.
    pub(crate) is_guarded: bool,
    /// Whether its red zones, and the block itself, are known to have been filled with poison.
    pub(crate) has_zones: bool,
    pub(crate) is_poisoned: bool,
    /// Resting: whether its whole pages are sealed, and only the rest is poison.
    pub(crate) is_sealed: bool,
    /// Waiting: its stream has written to a later block, which might have had this memory.
    pub(crate) is_overtaken: bool,
    /// In a batch: its poison was queued before the fence.
    pub(crate) is_landing: bool,
    /// The threads that are reading its memory. If it `is_leaving` the quarantine, the last of them lets it go.
    pub(super) readers: u32,
    pub(super) is_leaving: bool,
    next: Slot,
}

impl Record {
    pub(super) const VACANT: Self = Self {
        node: NIL,
        story: Story {
            block: Range::new(0, 0),
            stream: None,
            allocated: Site(0),
            freed: None,
            operators: [None; 4],
            declared: None,
            undeclared: None,
        },
        reach: 0,
        end: 0,
        serial: 0,
        outlived_bytes: 0,
        point: None,
        is_addressed: false,
        is_guarded: false,
        has_zones: false,
        is_poisoned: false,
        is_sealed: false,
        is_overtaken: false,
        is_landing: false,
        readers: 0,
        is_leaving: false,
        next: NIL,
    };
}

/// Records in the order of their arrival.
#[derive(Clone, Copy, Default)]
pub(crate) struct List {
    first: Slot,
    last: Slot,
    pub(crate) len: u32,
}

/// Landing blocks, with the fence that follows their poison.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub(crate) serial: u64,
    pub(crate) blocks: List,
    pub(crate) bytes: u64,
    pub(crate) stream: Stream,
    /// `None` if the backend failed to record one, so that only a wait for the whole device will do.
    pub(crate) fence: Option<Fence>,
    /// It has outlasted a wait.
    pub(crate) is_slow: bool,
    /// Its fence has passed. It then stays listed only until the threads that are asking about that are done.
    has_landed: bool,
    askers: u32,
}

impl Batch {
    pub(crate) fn new(stream: Stream, fence: Option<Fence>, blocks: List, bytes: u64) -> Self {
        Self { serial: 0, blocks, bytes, stream, fence, is_slow: false, has_landed: false, askers: 0 }
    }

    fn take_blocks(&mut self) -> List {
        self.bytes = 0;
        core::mem::take(&mut self.blocks)
    }
}

/// A freed sample, whose addresses are kept unmapped.
#[derive(Clone, Copy)]
pub(crate) struct Grave {
    pub(crate) region: Range,
    pub(crate) story: Story,
}

/// When the next sample is taken.
#[derive(Default)]
pub(crate) struct Pace {
    pub(crate) due: Duration,
    /// Whether the clock was last read before that.
    pub(crate) is_early: bool,
    /// The bytes of samples whose pause has been served in advance.
    pub(crate) prepaid: u64,
    pub(crate) random: u64,
}

pub(crate) struct Ledger {
    pub(crate) level: Check,
    /// All the memory of the device, if that is known.
    pub(crate) capacity: Option<u64>,
    pub(crate) records: Records<Record>,
    /// By node.
    slots: Table<Slot>,
    vacant: List,
    /// The count of checked allocations so far.
    pub(crate) serial: u64,
    /// The blocks that have been given red zones.
    pub(crate) checked_blocks: u64,
    /// The records that were last found by an address, each in the place that this hashes to.
    found: Table<Slot>,
    /// The record whose red zones were last read in turn.
    pub(crate) patrolled: Slot,

    pub(crate) waiting: List,
    pub(crate) batches: Table<Batch>,
    /// The serial of the newest batch that there has been.
    pub(crate) last_batch: u64,
    /// Whether blocks have had to leave with their poison still on its way.
    pub(crate) has_abandoned: bool,
    pub(crate) resting: List,
    /// All that is in quarantine, on a list or not.
    pub(super) quarantined_blocks: u64,
    pub(super) quarantined_bytes: u64,
    /// Those that other threads had in hand at a fork, and so never leave it.
    orphans: u64,
    /// The blocks that have ever left it.
    pub(crate) discharges: u64,
    /// The requests that have run out of memory and are trying again. While there are any, no block enters.
    pub(crate) starving: u32,

    pub(crate) graves: Table<Grave>,
    pub(crate) pace: Pace,
}

impl Ledger {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        const EMPTY: List = List { first: NIL, last: NIL, len: 0 };
        Self {
            level: Check::Off,
            capacity: None,
            records: Records::new(source, Record::VACANT),
            slots: Table::new(source),
            vacant: EMPTY,
            serial: 0,
            checked_blocks: 0,
            found: Table::new(source),
            patrolled: NIL,
            waiting: EMPTY,
            batches: Table::new(source),
            last_batch: 0,
            has_abandoned: false,
            resting: EMPTY,
            quarantined_blocks: 0,
            quarantined_bytes: 0,
            orphans: 0,
            discharges: 0,
            starving: 0,
            graves: Table::new(source),
            pace: Pace { due: Duration::ZERO, is_early: false, prepaid: 0, random: 0 },
        }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.records.bytes()
            + self.found.bytes()
            + self.slots.bytes()
            + self.batches.bytes()
            + self.graves.bytes()
    }

    pub(crate) fn quarantined_blocks(&self) -> u64 {
        self.quarantined_blocks
    }

    pub(crate) fn quarantined_bytes(&self) -> u64 {
        self.quarantined_bytes
    }

    pub(crate) fn landing_bytes(&self) -> u64 {
        self.batches.iter().map(|batch| batch.bytes).sum()
    }

    /// The blocks in quarantine that some thread has taken off their list.
    pub(crate) fn blocks_in_hand(&self) -> u64 {
        let landing = self.batches.iter().map(|batch| batch.blocks.len).sum::<u32>();
        self.quarantined_blocks - u64::from(self.waiting.len + landing + self.resting.len) - self.orphans
    }

    /// In a forked child, the other threads are gone, with the blocks that they had in hand.
    pub(super) fn enter_child(&mut self) {
        (self.starving, self.orphans) = (0, self.orphans + self.blocks_in_hand());
        self.batches.iter_mut().for_each(|batch| batch.askers = 0);
    }

    /// Counts a block of `len` bytes, the checked allocation number `serial`, as outlived by those that were waiting by then.
    pub(super) fn outlive(&mut self, serial: u64, len: u64) {
        let mut rest = self.waiting;
        while let Some(slot) = self.pop_from(&mut rest) {
            let record = &mut self.records[slot];
            record.outlived_bytes =
                record.outlived_bytes.saturating_add(if record.serial < serial { len } else { 0 });
        }
    }

    /// Lists a batch, and returns its serial.
    pub(crate) fn add_batch(&mut self, batch: Batch) -> Result<u64, Refusal> {
        self.last_batch += 1;
        self.batches.push(Batch { serial: self.last_batch, ..batch }).map(|()| self.last_batch)
    }

    /// The oldest batch that `is_wanted` among them all. Its fence is kept until [`end_asking`](Self::end_asking). Any number of
    /// threads may ask at once: one that waited for another might hold a lock that the other needs, such as Python's.
    pub(crate) fn begin_asking(&mut self, is_wanted: impl Fn(&[Batch], &Batch) -> bool) -> Option<Batch> {
        let index =
            self.batches.iter().position(|batch| !batch.has_landed && is_wanted(&self.batches, batch))?;
        let batch = self.batches.get_mut(index)?;
        batch.askers += 1;
        Some(*batch)
    }

    /// The `asked` batch `has_landed`, or else may have become slow. Returns the blocks that the caller is to move on, and the
    /// fence if it is to discard that.
    pub(crate) fn end_asking(&mut self, asked: Batch, has_landed: bool) -> (List, Option<Fence>) {
        let mut listed = self.batches.iter_mut().enumerate();
        let Some((index, batch)) = listed.find(|(_, batch)| batch.serial == asked.serial) else {
            return Default::default();
        };
        (batch.askers, batch.has_landed) = (batch.askers - 1, batch.has_landed || has_landed);
        batch.is_slow = !batch.has_landed && (batch.is_slow || asked.is_slow);
        let blocks = if batch.has_landed { batch.take_blocks() } else { List::default() };
        let is_over = batch.has_landed && batch.askers == 0;
        (blocks, is_over.then(|| self.batches.remove(index)?.fence).flatten())
    }

    /// Takes the blocks out of some batch with a serial up to `last`. Its fence stays, since another thread may be waiting for that.
    pub(crate) fn abandon_batch(&mut self, last: u64) -> Option<List> {
        let batch = self.batches.iter_mut().find(|batch| batch.serial <= last && batch.blocks.len > 0)?;
        self.has_abandoned = true;
        Some(batch.take_blocks())
    }

    /// Whether `stream` may have poison on its way to blocks that have left.
    pub(super) fn has_abandoned_on(&self, stream: Stream) -> bool {
        self.has_abandoned && self.batches.iter().any(|batch| batch.stream == stream && !batch.has_landed)
    }

    /// The records that have a block, live or freed.
    pub(crate) fn occupied(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|record| record.node != NIL)
    }

    /// The record of a node, if it has one.
    #[inline]
    pub(crate) fn slot_of(&self, node: Id) -> Option<Slot> {
        self.slots.get(node as usize).copied().filter(|&slot| slot != NIL)
    }

    /// Makes a record for `node`, whose block is at `addr`.
    pub(super) fn insert(&mut self, node: Id, addr: u64) -> Result<&mut Record, Refusal> {
        self.slots.reserve(node as usize + 1)?;
        self.slots.extend_to(node as usize + 1, NIL)?;
        if self.vacant.len == 0 {
            let known = self.records.len().max(1);
            self.records.grow(known + 1, false, Record::VACANT)?;
            for slot in known..self.records.len() {
                self.vacant = self.append(self.vacant, slot as Slot);
            }
        }
        let slot = self.pop(|ledger| &mut ledger.vacant).ok_or(Refusal::TablesFull)?;
        (self.records[slot].node, self.records[slot].story.block.addr) = (node, addr);
        self.slots.get_mut(node as usize).into_iter().for_each(|of_node| *of_node = slot);
        // Without room for it, every look-up is a search.
        let _ = self.found.extend_to(if self.level >= Check::Blocks { RECENTLY_FOUND } else { 0 }, NIL);
        self.note_found(slot);
        Ok(&mut self.records[slot])
    }

    /// The record of the block that starts at `addr`, if that was made or found lately.
    pub(super) fn recall(&self, addr: u64) -> Option<Slot> {
        let slot = *self.found.get(place_of(addr))?;
        (self.records[slot].node != NIL && self.records[slot].story.block.addr == addr).then_some(slot)
    }

    pub(super) fn note_found(&mut self, slot: Slot) {
        let place = place_of(self.records[slot].story.block.addr);
        self.found.get_mut(place).into_iter().for_each(|found| *found = slot);
    }

    pub(super) fn remove(&mut self, slot: Slot) {
        let (node, vacant) = (self.records[slot].node, self.vacant);
        self.slots.get_mut(node as usize).into_iter().for_each(|of_node| *of_node = NIL);
        // It goes first, since it is in the CPU's cache.
        self.records[slot] = Record { next: vacant.first, ..Record::VACANT };
        self.vacant =
            List { first: slot, last: if vacant.len > 0 { vacant.last } else { slot }, len: vacant.len + 1 };
    }

    /// `list` with `slot`, which is on none, at its end.
    #[must_use]
    pub(crate) fn append(&mut self, list: List, slot: Slot) -> List {
        self.records[slot].next = NIL;
        if list.len > 0 {
            self.records[list.last].next = slot;
        }
        List { first: if list.len > 0 { list.first } else { slot }, last: slot, len: list.len + 1 }
    }

    pub(crate) fn iter(&self, list: List) -> impl Iterator<Item = (Slot, &Record)> {
        let slots = core::iter::successors(Some(list.first), |&slot| Some(self.records[slot].next));
        slots.take(list.len as usize).map(|slot| (slot, &self.records[slot]))
    }

    /// Takes the oldest record off one of the ledger's own lists.
    pub(crate) fn pop(&mut self, which: impl Fn(&mut Self) -> &mut List) -> Option<Slot> {
        let mut list = *which(self);
        let slot = self.pop_from(&mut list);
        *which(self) = list;
        slot
    }

    pub(crate) fn pop_from(&self, list: &mut List) -> Option<Slot> {
        list.len = list.len.checked_sub(1)?;
        let slot = list.first;
        list.first = self.records[slot].next;
        Some(slot)
    }

    /// Whether `addr` lies in the region of a freed sample.
    pub(crate) fn is_grave(&self, addr: u64) -> bool {
        self.graves.iter().any(|grave| grave.region.contains(addr))
    }
}
