//! The rows in which a card's ledger is kept.

use std::collections::BTreeMap;

use super::journal::{Replica, put_words, take_words};

/// Each table, with its two keys and then its values. A process is named by its bare tgid.
#[derive(Clone, Copy)]
pub(super) enum Table {
    /// The counter, 0: its last value.
    Counter,
    /// A live process, 0.
    Process,
    /// A device, and a process or `SHARED`: the bytes held.
    Used,
    /// A shared object, 0: the device, length and page size of its memory. An event has no length.
    Object,
    /// An object, a process: how many times the process holds it.
    Holder,
    /// An object, an export's number: the kind, the exporter, whether it has an allow-list, offset and length.
    Export,
    /// An export's number, a process on its allow-list.
    Allowed,
    /// An export's number, a process that has imported it.
    Importer,
    /// An event, 0: its latest record.
    Latest,
    /// A record that has not run, 0: its event, its process, and whether another process needs it to run.
    Pending,
    /// A pending record, and another that is ordered before it.
    After,
}

pub(super) type Row = [u64; 5];

#[derive(Default)]
pub(super) struct Tables {
    rows: BTreeMap<[u64; 3], Row>,
    /// What `set` and `remove` have done that other processes cannot see yet.
    pub(super) unpublished: Vec<u8>,
}

fn put_change(changes: &mut Vec<u8>, key: [u64; 3], row: Option<Row>) {
    put_words(changes, &key);
    put_words(changes, &[row.is_some().into()]);
    put_words(changes, row.as_ref().map_or(&[], |row| row));
}

impl Tables {
    pub(super) fn get(&self, table: Table, first: u64, second: u64) -> Option<Row> {
        self.rows.get(&[table as u64, first, second]).copied()
    }

    /// A row's first value, or 0 if there is no such row.
    pub(super) fn number(&self, table: Table, first: u64, second: u64) -> u64 {
        self.get(table, first, second).map_or(0, |row| row[0])
    }

    pub(super) fn set(&mut self, table: Table, first: u64, second: u64, values: &[u64]) {
        let (key, row) =
            ([table as u64, first, second], std::array::from_fn(|i| *values.get(i).unwrap_or(&0)));
        if self.rows.insert(key, row) != Some(row) {
            put_change(&mut self.unpublished, key, Some(row));
        }
    }

    pub(super) fn remove(&mut self, table: Table, first: u64, second: u64) {
        let key = [table as u64, first, second];
        if self.rows.remove(&key).is_some() {
            put_change(&mut self.unpublished, key, None);
        }
    }

    /// Adds to a row's first value and gives the sum. A row that comes to 0 is removed.
    pub(super) fn add(&mut self, table: Table, first: u64, second: u64, amount: i64) -> u64 {
        let sum = self.number(table, first, second).saturating_add_signed(amount);
        match sum {
            0 => self.remove(table, first, second),
            _ => self.set(table, first, second, &[sum]),
        }
        sum
    }

    /// The rows with this first key, each with its second.
    pub(super) fn under(&self, table: Table, first: u64) -> Vec<(u64, Row)> {
        let rows = self.rows.range([table as u64, first, 0]..=[table as u64, first, u64::MAX]);
        rows.map(|(key, &row)| (key[2], row)).collect()
    }

    pub(super) fn remove_under(&mut self, table: Table, first: u64) {
        for (second, _) in self.under(table, first) {
            self.remove(table, first, second);
        }
    }

    pub(super) fn all(&self, table: Table) -> Vec<(u64, u64, Row)> {
        let rows = self.rows.range([table as u64, 0, 0]..[table as u64 + 1, 0, 0]);
        rows.map(|(key, &row)| (key[1], key[2], row)).collect()
    }
}

impl Replica for Tables {
    fn apply(&mut self, mut changes: &[u8]) {
        while let Some([table, first, second, present]) = take_words(&mut changes) {
            match (present == 1).then(|| take_words(&mut changes)).flatten() {
                Some(row) => self.rows.insert([table, first, second], row),
                None => self.rows.remove(&[table, first, second]),
            };
        }
    }

    fn snapshot(&self) -> Vec<u8> {
        let mut changes = Vec::new();
        self.rows.iter().for_each(|(&key, &row)| put_change(&mut changes, key, Some(row)));
        changes
    }
}
