//! Who holds the live bytes at a given moment, and who holds more after each step.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::io;

use crate::trace::{Event, Occupancy, Trace};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// The most holders in a list, and the most that grow.
const SHOWN: usize = 12;
const GROWING: usize = 8;

/// What the blocks of one holder have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    /// Their number in [`Trace::origins`], or 0.
    pub origin: u32,
    /// The size of each, where the origin does not tell them apart. With neither, they are all the blocks that have
    /// no origin.
    pub size: Option<u64>,
}

/// Live blocks that have one owner.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// What they have in common.
    pub owner: Owner,
    /// How many they are.
    pub blocks: u64,
    /// Their total size.
    pub bytes: u64,
    /// The index of the event that allocated the oldest.
    pub first_event: u64,
}

/// The holders at one moment.
#[derive(Debug, Default)]
pub struct Holdings {
    /// The largest, largest first.
    pub holders: Vec<Holder>,
    /// All live blocks.
    pub blocks: u64,
    /// Their bytes.
    pub live_bytes: u64,
    /// Freed bytes that private sets keep.
    pub kept_bytes: u64,
}

/// A holder that grew at each of several steps in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    /// Whose blocks they are.
    pub owner: Owner,
    /// How many times in a row.
    pub steps: u64,
    /// The bytes gained over those steps.
    pub gained: u64,
    /// The bytes that it held after them.
    pub bytes: u64,
}

#[derive(Clone, Copy)]
struct Block {
    owner: Owner,
    bytes: u64,
    event: u64,
}

/// The live blocks part-way through a trace.
struct Blocks {
    slots: Vec<Option<Block>>,
    occupancy: Occupancy,
    origins_tell: bool,
}

impl Blocks {
    fn new(trace: &Trace) -> Self {
        let slots = vec![None; trace.summary.slots as usize];
        Self { slots, occupancy: Occupancy::default(), origins_tell: trace.origins.are_telling() }
    }

    /// Returns the block that the event allocates or frees.
    fn apply(&mut self, index: u64, event: Event) -> Option<Block> {
        self.occupancy.apply(event);
        match event {
            Event::Alloc { slot, bytes, origin, .. } => {
                let owner = Owner { origin, size: (origin == 0 || !self.origins_tell).then_some(bytes) };
                Some(*self.slots[slot as usize].insert(Block { owner, bytes, event: index }))
            }
            Event::Free { slot } => self.slots[slot as usize].take(),
            _ => None,
        }
    }
}

/// The holders after the first `events` events.
pub fn holdings(trace: &Trace, events: u64) -> io::Result<Holdings> {
    let mut blocks = Blocks::new(trace);
    for (index, event) in (0..events).zip(trace.events()) {
        blocks.apply(index, event?);
    }
    let mut groups = HashMap::default();
    for &Block { owner, bytes, event, .. } in blocks.slots.iter().flatten() {
        let holder = groups.entry(owner).or_insert(Holder { owner, blocks: 0, bytes: 0, first_event: event });
        *holder = Holder {
            owner,
            blocks: holder.blocks + 1,
            bytes: holder.bytes + bytes,
            first_event: holder.first_event.min(event),
        };
    }
    let mut holders: Vec<Holder> = groups.into_values().collect();
    let count = holders.iter().map(|holder| holder.blocks).sum();
    holders.sort_unstable_by_key(|holder| (Reverse(holder.bytes), holder.first_event));
    holders.truncate(SHOWN);
    let Occupancy { live_bytes, kept_bytes, .. } = blocks.occupancy;
    Ok(Holdings { holders, blocks: count, live_bytes, kept_bytes })
}

/// The fewest steps at which growth can be told from chance.
pub const STEPS_FOR_GROWTH: u64 = 3;
/// A holder with no more blocks than before may only have met longer inputs, so it must grow this often.
const RISES_WITHOUT_BLOCKS: u64 = 6;

/// The holders that grow from each step to the next, over at least half of the steps. The fastest comes first.
pub fn growth(trace: &Trace) -> io::Result<Vec<Growth>> {
    if trace.summary.steps < STEPS_FOR_GROWTH {
        return Ok(Vec::new());
    }
    let (mut blocks, mut step_ends) = (Blocks::new(trace), trace.step_ends.iter().peekable());
    let mut tracker =
        Tracker { needed: (trace.summary.steps / 2).max(STEPS_FOR_GROWTH - 1), ..Tracker::default() };
    for (index, event) in (0..).zip(trace.events()) {
        let event = event?;
        if step_ends.next_if_eq(&&index).is_some() || event == Event::Step {
            tracker.end_step();
        }
        if let Some(Block { owner, bytes, .. }) = blocks.apply(index, event) {
            let sign = if matches!(event, Event::Free { .. }) { -1 } else { 1 };
            let change = Amount { bytes: sign * bytes as i64, blocks: sign };
            tracker.change(owner, change);
            if owner.size.is_some() {
                tracker.change(Owner { size: None, ..owner }, change);
            }
        }
    }
    step_ends.for_each(|_| tracker.end_step());
    Ok(tracker.finish(blocks.origins_tell))
}

/// What a holder has, or a change in that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Amount {
    bytes: i64,
    blocks: i64,
}

impl Amount {
    fn plus(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, blocks: self.blocks + other.blocks }
    }
}

#[derive(Default)]
struct Account {
    /// At the end of the last step.
    held: Amount,
    /// The run of rises that ended at the step `last_rise`: how long it is, and what it gained.
    rises: u64,
    gained: Amount,
    last_rise: u64,
}

/// It keeps nothing for a holder whose blocks have come and gone, so its size follows the live blocks.
#[derive(Default)]
struct Tracker {
    accounts: HashMap<Owner, Account>,
    /// Within this step.
    changes: HashMap<Owner, Amount>,
    steps: u64,
    /// How many rises in a row make a holder grow.
    needed: u64,
    found: HashMap<Owner, Growth>,
}

impl Tracker {
    fn change(&mut self, owner: Owner, change: Amount) {
        match self.changes.entry(owner) {
            Entry::Vacant(entry) => _ = entry.insert(change),
            Entry::Occupied(entry) if entry.get().plus(change) == Amount::default() => _ = entry.remove(),
            Entry::Occupied(mut entry) => _ = entry.insert(entry.get().plus(change)),
        }
    }

    fn end_step(&mut self) {
        self.steps += 1;
        for (owner, change) in std::mem::take(&mut self.changes) {
            let account = self.accounts.entry(owner).or_default();
            account.held = account.held.plus(change);
            // The first step has nothing to be compared with.
            if change.bytes > 0 && self.steps > 1 {
                if account.last_rise + 1 != self.steps {
                    *account = Account { held: account.held, ..Account::default() };
                }
                let (held, rises, gained) = (account.held, account.rises + 1, account.gained.plus(change));
                *account = Account { held, rises, gained, last_rise: self.steps };
                if rises >= self.needed && (gained.blocks >= rises as i64 || rises >= RISES_WITHOUT_BLOCKS) {
                    let (gained, bytes) = (gained.bytes as u64, held.bytes as u64);
                    self.found.insert(owner, Growth { owner, steps: rises, gained, bytes });
                }
            } else if account.held.blocks == 0 {
                self.accounts.remove(&owner);
            }
        }
    }

    fn finish(self, origins_tell: bool) -> Vec<Growth> {
        let mut found: Vec<Growth> = self.found.into_values().collect();
        // All the blocks that are known only by size count as one holder where single sizes do not explain their growth.
        let by_size: u64 =
            found.iter().filter(|growth| growth.owner.size.is_some()).map(|growth| growth.gained).sum();
        let is_sum = |owner: Owner| owner.size.is_none() && (owner.origin == 0 || !origins_tell);
        found.retain(|growth| !is_sum(growth.owner) || growth.gained / 2 > by_size);
        found.sort_unstable_by_key(|growth| (Reverse(growth.gained / growth.steps), growth.owner));
        found.truncate(GROWING);
        found
    }
}
