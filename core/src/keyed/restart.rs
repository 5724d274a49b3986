//! Saving a table's keys in its pool's list, and restoring both.

use super::map::Hashed;
use super::{KeyInfo, Keyed, Keys};
use crate::handle::ErrorOf;
use crate::inventory::ensure;
use crate::table::Table;
use crate::{BlockInfo, Entry, Inventory, Platform, PoolHandle, Range, Refusal, Restored};

/// A key of a list, and its block once that has been restored.
struct Wanted<'a> {
    key: Hashed<'a>,
    range: Range,
    count: u64,
    found: Option<KeyInfo>,
}

impl<H: PoolHandle> Keyed<H> {
    /// Like [`Pool::save`](crate::Pool::save), with this table's keys and their counts in the list too. It is refused with
    /// [`Refusal::Busy`] while a key's block is being loaded or freed.
    pub fn save(&self, buffer: &mut [u8]) -> Result<usize, Refusal> {
        // Starting calls the backend, which must not happen under the lock.
        self.pool.pool().start()?;
        let keys = self.keys.lock();
        if keys.iter().any(|(_, entry)| entry.is_err()) {
            return Err(Refusal::Busy);
        }
        let entries = || {
            let known = keys.iter().filter_map(|(key, entry)| Some((key, entry.ok()?)));
            known.map(|(key, info)| Entry::Key { key, range: info.into(), count: info.count })
        };
        let list = self.pool.pool().save_with(buffer, entries)?;
        drop(keys);
        Ok(list.seal())
    }

    /// [Restores the pool](crate::Pool::restore), and into this empty table the keys of the blocks that are not lost. After
    /// a failure both are still empty.
    pub fn restore(&self, list: &Inventory<'_>) -> Result<Restored, ErrorOf<H>> {
        let source = self.keys.lock().source();
        let mut wanted = wanted_keys(list, Table::new(source))?;
        let thread = self.pool.pool().platform().thread();
        claim(&mut self.keys.lock(), &wanted, thread)?;
        let restored = self.pool.pool().restore_with(list, &mut |BlockInfo { block, tag, .. }| {
            let index = wanted.binary_search_by_key(&block.addr(), |key| key.range.addr);
            if let Some(key) = index.ok().and_then(|index| wanted.get_mut(index)) {
                key.found = Some(KeyInfo { block, size: key.range.len, count: key.count, tag });
            }
        });
        let mut keys = self.keys.lock();
        wanted.iter().for_each(|key| super::end_claim(&mut keys, key.key, key.found));
        restored
    }
}

/// Fills `wanted` with the keys of `list` in address order, if each has a block of its own.
fn wanted_keys<'a>(
    list: &Inventory<'a>,
    mut wanted: Table<Wanted<'a>>,
) -> Result<Table<Wanted<'a>>, Refusal> {
    for entry in list.entries() {
        if let Entry::Key { key, range, count } = entry {
            ensure((1..u64::MAX / 2).contains(&count), "a key's count is out of range")?;
            wanted.push(Wanted { key: Hashed::new(key), range, count, found: None })?;
        }
    }
    wanted.sort_unstable_by_key(|key| key.range.addr);
    let mut blocks = list.entries().filter_map(|entry| match entry {
        Entry::Block { range, addressed: false, .. } => Some(range),
        _ => None,
    });
    let has_block =
        |key: &Wanted<'_>| blocks.any(|block| block.addr == key.range.addr && block.covers(key.range));
    ensure(wanted.iter().all(has_block), "a key has no block of its own")?;
    Ok(wanted)
}

/// Claims all the `wanted` keys in an empty table, or none.
fn claim(keys: &mut Keys, wanted: &[Wanted<'_>], thread: usize) -> Result<(), Refusal> {
    if keys.len() > 0 {
        return Err(Refusal::NotEmpty);
    }
    let claimed = wanted.iter().try_for_each(|&Wanted { key, .. }| {
        ensure(keys.get_mut(key).is_none(), "a key is listed twice")?;
        keys.insert(key, Err(thread))
    });
    claimed.inspect_err(|_| keys.retain(|_| false))
}
