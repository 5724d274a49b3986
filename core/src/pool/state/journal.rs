//! The addresses at which a pool's memory has come and gone, for a caller that keeps a history of them.

use crate::table::Table;
use crate::{Range, TableSource};

/// One change to the addresses at which a [walk](crate::Pool::walk) shows memory. That of a stitched block leaves its home
/// and comes to the block's own addresses, and goes back when the block's memory is free again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryChange {
    /// The addresses.
    pub range: Range,
    /// Whether they now have memory, or have lost it.
    pub has_come: bool,
}

pub(super) struct Journal {
    /// Oldest first. A change that the table has no room for is lost.
    changes: Table<MemoryChange>,
    read: usize,
    is_on: bool,
    /// Whether neighbours make one change, as pages do and segments do not.
    joins: bool,
    /// A suspended pool shows no memory, whatever becomes of its pages and blocks.
    is_asleep: bool,
}

impl Journal {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { changes: Table::new(source), read: 0, is_on: false, joins: false, is_asleep: false }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.changes.bytes()
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    pub(super) fn turn(&mut self, on: bool, joins: bool) {
        (self.is_on, self.joins, self.read) = (on, joins, 0);
        self.changes = Table::new(self.changes.source());
    }

    /// Returns what it was before.
    pub(super) fn set_asleep(&mut self, is_asleep: bool) -> bool {
        core::mem::replace(&mut self.is_asleep, is_asleep)
    }

    pub(super) fn note(&mut self, range: Range, has_come: bool) {
        if !self.is_on || self.is_asleep || range.len == 0 {
            return;
        }
        match self.changes.get_mut(self.read..).and_then(<[_]>::last_mut) {
            Some(last) if self.joins && last.has_come == has_come && last.range.end() == range.addr => {
                last.range.len += range.len
            }
            _ => _ = self.changes.push(MemoryChange { range, has_come }),
        }
    }

    pub(super) fn next(&mut self) -> Option<MemoryChange> {
        let change = *self.changes.get(self.read)?;
        self.read += 1;
        if self.read == self.changes.len() {
            self.changes.truncate(0);
            self.read = 0;
        }
        Some(change)
    }
}
