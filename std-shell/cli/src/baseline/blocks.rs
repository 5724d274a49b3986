//! What the modelled allocators have in common: segments cut into blocks, and best fit over free lists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::sorted::SortedSet;
use crate::layout::Kind;

pub(super) type BlockId = usize;

/// Whose memory it is: a stream's, in a private set unless that is 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cache {
    pub(super) stream: u16,
    pub(super) set: u16,
}

/// A free list: a cache, and one of its pools or bins. A segment stays in its list for life.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct List {
    pub(super) cache: Cache,
    pub(super) bin: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Used,
    Free,
    /// Addresses of an expandable segment with no pages behind them.
    Unmapped,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) list: List,
    pub(super) state: State,
    /// Its list's index in [`Blocks::free`].
    shelf: u32,
    /// Orders free blocks of one size.
    rank: u64,
    /// The neighbours in its segment.
    pub(super) before: Option<BlockId>,
    pub(super) after: Option<BlockId>,
}

#[derive(Default)]
pub(super) struct Blocks {
    records: Vec<Block>,
    vacant: Vec<BlockId>,
    /// The [`key`] of each free block, for each list.
    free: Vec<SortedSet>,
    shelves: BTreeMap<List, u32>,
    /// By list and address.
    unmapped: BTreeMap<(List, u64), BlockId>,
    /// The last rank given, if the latest freed block comes first. Otherwise the rank is the address.
    last_rank: Option<u64>,
    next_address: u64,
    /// The private sets that are not released, whose memory never goes back.
    pub(super) kept_sets: BTreeSet<u16>,
    pub(super) limit: Option<u64>,
    pub(super) held: u64,
    pub(super) peak_held: u64,
    pub(super) driver_calls: u64,
}

/// Every size and address is a multiple of 512.
const GRANULE_BITS: u32 = 9;
const RANK_BITS: u32 = u64::BITS - GRANULE_BITS;

/// One number that sorts by size and then by rank, and has the id in its low 32 bits. Sizes are below 2^50.
fn key(size: u64, rank: u64, id: BlockId) -> u128 {
    (u128::from(size >> GRANULE_BITS) << RANK_BITS | u128::from(rank)) << u32::BITS | id as u128
}

fn id_in(key: u128) -> BlockId {
    key as u32 as BlockId
}

impl Index<BlockId> for Blocks {
    type Output = Block;

    fn index(&self, id: BlockId) -> &Block {
        &self.records[id]
    }
}

impl Blocks {
    pub(super) fn new(limit: Option<u64>) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Of free blocks of one size, prefers the latest freed to the lowest.
    pub(super) fn latest_first(self) -> Self {
        Self { last_rank: Some(1 << RANK_BITS), ..self }
    }

    /// Takes bytes from the device, if it has them.
    fn charge(&mut self, bytes: u64) -> Option<()> {
        self.held =
            self.held.checked_add(bytes).filter(|&held| self.limit.is_none_or(|limit| held <= limit))?;
        self.peak_held = self.peak_held.max(self.held);
        Some(())
    }

    /// Takes `bytes` in pages of this size, all or none.
    pub(super) fn take_pages(&mut self, bytes: u64, page: u64) -> Option<()> {
        self.charge(bytes)?;
        self.driver_calls += bytes / page;
        Some(())
    }

    pub(super) fn give_back_pages(&mut self, bytes: u64, page: u64) {
        self.held -= bytes;
        self.driver_calls += bytes / page;
    }

    /// Reserves addresses, as one block that starts at a multiple of `alignment`.
    pub(super) fn reserve(&mut self, list: List, size: u64, alignment: u64, state: State) -> Option<BlockId> {
        let address = self.next_address.checked_next_multiple_of(alignment)?;
        self.next_address = address.checked_add(size)?;
        self.driver_calls += 1;
        let shelf = *self.shelves.entry(list).or_insert_with(|| {
            self.free.push(SortedSet::default());
            self.free.len() as u32 - 1
        });
        Some(self.insert(Block { address, size, list, state, shelf, rank: 0, before: None, after: None }))
    }

    /// Gives back a reservation that is one block.
    pub(super) fn unreserve(&mut self, id: BlockId) {
        self.unlist(id);
        self.vacant.push(id);
        self.driver_calls += 1;
    }

    /// Takes addresses and the memory behind them in one call.
    fn add_segment(&mut self, list: List, size: u64) -> Option<BlockId> {
        self.next_address.checked_add(size)?;
        self.charge(size)?;
        self.reserve(list, size, 1, State::Free)
    }

    /// The free blocks of a list that have at least `size` bytes, best fit first.
    pub(super) fn fits(&self, list: List, size: u64) -> impl Iterator<Item = BlockId> {
        let shelf = self.shelves.get(&list).map(|&shelf| &self.free[shelf as usize]);
        shelf.into_iter().flat_map(move |keys| keys.from(key(size, 0, 0))).map(id_in)
    }

    /// The unmapped blocks of a list, by address.
    pub(super) fn unmapped(&self, list: List) -> impl Iterator<Item = BlockId> {
        self.unmapped.range((list, 0)..=(list, u64::MAX)).map(|(_, &id)| id)
    }

    pub(super) fn free_blocks(&self) -> impl Iterator<Item = BlockId> {
        self.free.iter().flat_map(|keys| keys.from(0)).map(id_in)
    }

    /// The free blocks whose memory may go back to the device.
    pub(super) fn releasable(&self) -> impl Iterator<Item = BlockId> {
        self.free_blocks().filter(|&id| !self.is_kept(self[id].list.cache))
    }

    pub(super) fn is_kept(&self, cache: Cache) -> bool {
        self.kept_sets.contains(&cache.set)
    }

    /// What free bytes of this `kind` count as in a cache.
    pub(super) fn kind_in(&self, cache: Cache, kind: Kind) -> Kind {
        if self.is_kept(cache) { Kind::Kept } else { kind }
    }

    pub(super) fn is_whole_segment(&self, id: BlockId) -> bool {
        self[id].before.is_none() && self[id].after.is_none()
    }

    pub(super) fn release_free_segments(&mut self) {
        for id in self.releasable().filter(|&id| self.is_whole_segment(id)).collect::<Vec<_>>() {
            self.held -= self[id].size;
            self.unreserve(id);
        }
    }

    /// Gives the first `size` bytes of a block a new state, and merges them with neighbours in that state.
    /// What is left of the block keeps its state.
    pub(super) fn convert(&mut self, mut id: BlockId, size: u64, state: State) -> BlockId {
        self.unlist(id);
        if size < self[id].size {
            self.cut(id, size);
        }
        self.records[id].state = state;
        if state != State::Used {
            if let Some(before) = self[id].before.filter(|&before| self[before].state == state) {
                self.unlist(before);
                self.join(before, id);
                id = before;
            }
            if let Some(after) = self[id].after.filter(|&after| self[after].state == state) {
                self.unlist(after);
                self.join(id, after);
            }
        }
        self.list(id);
        id
    }

    pub(super) fn free(&mut self, id: BlockId) {
        self.convert(id, self[id].size, State::Free);
    }

    /// Leaves the first `size` bytes in the block, and returns the rest as a new one.
    pub(super) fn split(&mut self, id: BlockId, size: u64) -> BlockId {
        self.unlist(id);
        let rest = self.cut(id, size);
        self.list(id);
        rest
    }

    fn cut(&mut self, id: BlockId, size: u64) -> BlockId {
        let block = self[id];
        let rest = self.insert(Block {
            address: block.address + size,
            size: block.size - size,
            before: Some(id),
            ..block
        });
        if let Some(after) = block.after {
            self.records[after].before = Some(rest);
        }
        self.records[id] = Block { size, after: Some(rest), ..block };
        rest
    }

    fn join(&mut self, low: BlockId, high: BlockId) {
        let Block { size, after, .. } = self[high];
        self.records[low].size += size;
        self.records[low].after = after;
        if let Some(after) = after {
            self.records[after].before = Some(low);
        }
        self.vacant.push(high);
    }

    fn insert(&mut self, block: Block) -> BlockId {
        let id = self.vacant.pop().unwrap_or(self.records.len());
        match self.records.get_mut(id) {
            Some(record) => *record = block,
            None => self.records.push(block),
        }
        self.list(id);
        id
    }

    fn list(&mut self, id: BlockId) {
        let Block { list, size, address, state, shelf, .. } = self[id];
        match state {
            State::Free => {
                self.last_rank = self.last_rank.map(|rank| rank - 1);
                let rank = self.last_rank.unwrap_or(address >> GRANULE_BITS);
                self.records[id].rank = rank;
                self.free[shelf as usize].insert(key(size, rank, id));
            }
            State::Unmapped => _ = self.unmapped.insert((list, address), id),
            State::Used => {}
        }
    }

    fn unlist(&mut self, id: BlockId) {
        let Block { list, size, address, state, shelf, rank, .. } = self[id];
        match state {
            State::Free => self.free[shelf as usize].remove(key(size, rank, id)),
            State::Unmapped => _ = self.unmapped.remove(&(list, address)),
            State::Used => {}
        }
    }

    /// The best fit in a list, or else a new segment of `segment_size`.
    pub(super) fn fit_or_grow(&mut self, list: List, size: u64, segment_size: u64) -> Option<BlockId> {
        let fit = self.fits(list, size).next();
        fit.or_else(|| self.add_segment(list, segment_size))
    }
}
