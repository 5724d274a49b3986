//! A hash map from byte strings, in tables. `hashbrown` would need a global allocator to link.

use core::hash::BuildHasher;

use crate::table::Table;
use crate::{Refusal, TableSource};

/// The index of no entry.
const NONE: u32 = u32::MAX;

/// A key of the usual length lies in its entry, which saves a look-up among many keys a cache miss.
enum Key {
    Short(heapless::Vec<u8, 46, u8>),
    Long(Table<u8>),
}

impl Key {
    fn new(bytes: &[u8], source: &'static dyn TableSource) -> Result<Self, Refusal> {
        if let Ok(short) = heapless::Vec::from_slice(bytes) {
            return Ok(Self::Short(short));
        }
        let mut long = Table::new(source);
        long.extend_to(bytes.len(), 0)?;
        long.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        Ok(Self::Long(long))
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(bytes) => bytes,
            Self::Long(bytes) => bytes,
        }
    }
}

struct Entry<V> {
    hash: u32,
    /// The next entry of the same bucket.
    next: u32,
    key: Key,
    value: V,
}

/// Entries are dense and chained by index. There is a power of two of buckets, at least two for each entry.
pub(super) struct Map<V> {
    buckets: Table<u32>,
    entries: Table<Entry<V>>,
}

/// A key with its hash, which is worked out before any lock is taken.
#[derive(Clone, Copy)]
pub(super) struct Hashed<'a> {
    bytes: &'a [u8],
    hash: u32,
}

impl<'a> Hashed<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, hash: foldhash::quality::FixedState::default().hash_one(bytes) as u32 }
    }
}

impl<V> Map<V> {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { buckets: Table::new(source), entries: Table::new(source) }
    }

    pub(super) fn source(&self) -> &'static dyn TableSource {
        self.entries.source()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &V)> {
        self.entries.iter().map(|entry| (entry.key.bytes(), &entry.value))
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: Hashed<'_>) -> Option<&mut V> {
        let index = self.find(key)?;
        self.entries.get_mut(index as usize).map(|entry| &mut entry.value)
    }

    /// Adds a key that is not there yet.
    pub(super) fn insert(&mut self, key: Hashed<'_>, value: V) -> Result<(), Refusal> {
        let len = self.entries.len();
        if len >= (NONE / 4) as usize {
            return Err(Refusal::TablesFull);
        }
        if len * 2 >= self.buckets.len() {
            self.buckets.extend_to((len * 4).max(8), NONE)?;
            self.buckets.fill(NONE);
            (0..len as u32).for_each(|index| self.link(index));
        }
        let copy = Key::new(key.bytes, self.entries.source())?;
        self.entries.push(Entry { hash: key.hash, next: NONE, key: copy, value })?;
        self.link(len as u32);
        Ok(())
    }

    pub(super) fn remove(&mut self, key: Hashed<'_>) {
        self.find(key).into_iter().for_each(|index| self.remove_at(index));
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        for index in (0..self.entries.len()).rev() {
            if self.entries.get(index).is_some_and(|entry| !keep(&entry.value)) {
                self.remove_at(index as u32);
            }
        }
    }

    fn remove_at(&mut self, index: u32) {
        let last = self.entries.len() as u32 - 1;
        self.unlink(index);
        if index != last {
            self.unlink(last);
        }
        let moved = self.entries.remove(last as usize);
        if let (Some(moved), Some(gap)) = (moved, self.entries.get_mut(index as usize)) {
            *gap = moved;
            self.link(index);
        }
    }

    #[inline]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & self.buckets.len().wrapping_sub(1)
    }

    #[inline]
    fn chain(&self, hash: u32) -> impl Iterator<Item = (u32, &Entry<V>)> {
        let at = |index: u32| Some((index, self.entries.get(index as usize)?));
        let first = self.buckets.get(self.bucket(hash)).and_then(|&index| at(index));
        core::iter::successors(first, move |(_, entry)| at(entry.next))
    }

    #[inline]
    fn find(&self, key: Hashed<'_>) -> Option<u32> {
        let matches = |entry: &Entry<V>| entry.hash == key.hash && entry.key.bytes() == key.bytes;
        self.chain(key.hash).find(|(_, entry)| matches(entry)).map(|(index, _)| index)
    }

    fn link(&mut self, index: u32) {
        let mask = self.buckets.len().wrapping_sub(1);
        if let Some(entry) = self.entries.get_mut(index as usize)
            && let Some(head) = self.buckets.get_mut(entry.hash as usize & mask)
        {
            entry.next = core::mem::replace(head, index);
        }
    }

    fn unlink(&mut self, index: u32) {
        let Some(&Entry { hash, next, .. }) = self.entries.get(index as usize) else { return };
        let bucket = self.bucket(hash);
        let before = self.chain(hash).find(|(_, entry)| entry.next == index).map(|(before, _)| before);
        let link = match before {
            Some(before) => self.entries.get_mut(before as usize).map(|entry| &mut entry.next),
            None => self.buckets.get_mut(bucket),
        };
        link.into_iter().for_each(|link| *link = next);
    }
}
