//! The addresses that an allocator has reserved.

use std::collections::BTreeMap;

use super::entry::{Action, DEFAULT_POOL, Entry};

/// Ranges that do not overlap, each of one pool. Neighbours stay apart, as segments do.
#[derive(Clone, Default)]
pub(super) struct Ranges {
    /// The end and the pool, by the start.
    ends: BTreeMap<u64, (u64, u64)>,
    pub(super) bytes: u64,
}

impl Ranges {
    /// The start, end and pool of each.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, u64, u64)> {
        self.ends.iter().map(|(&start, &(end, pool))| (start, end, pool))
    }

    /// The bytes of each pool but the default one.
    pub(super) fn by_pool(&self) -> BTreeMap<u64, u64> {
        let mut bytes = BTreeMap::new();
        for (start, end, pool) in self.iter().filter(|&(.., pool)| pool != DEFAULT_POOL) {
            *bytes.entry(pool).or_default() += end - start;
        }
        bytes
    }

    pub(super) fn pool_at(&self, address: u64) -> u64 {
        self.around(address).map_or(DEFAULT_POOL, |&(_, pool)| pool)
    }

    pub(super) fn contains(&self, address: u64) -> bool {
        self.around(address).is_some()
    }

    fn around(&self, address: u64) -> Option<&(u64, u64)> {
        self.ends.range(..=address).next_back().map(|(_, range)| range).filter(|&&(end, _)| address < end)
    }

    /// Adds the range of a segment entry if its action is `adding`, and removes it if it is the opposite.
    pub(super) fn apply(&mut self, entry: &Entry, adding: Action) {
        match entry.action {
            action if action == adding => self.insert(entry.address, entry.size, entry.pool),
            Action::Reserve | Action::Release => self.remove(entry.address, entry.size),
            _ => {}
        }
    }

    pub(super) fn insert(&mut self, start: u64, size: u64, pool: u64) {
        self.remove(start, size);
        self.put(start, start.saturating_add(size), pool);
    }

    fn remove(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size);
        while let Some((&low, &(high, pool))) = self.ends.range(..end).next_back()
            && start < high.min(end)
        {
            self.ends.remove(&low);
            self.bytes -= high - low;
            self.put(low, start, pool);
            self.put(end, high, pool);
        }
    }

    fn put(&mut self, start: u64, end: u64, pool: u64) {
        if start < end {
            self.ends.insert(start, (end, pool));
            self.bytes += end - start;
        }
    }
}
