//! A table of records that link to one another by index.

use core::ops::{Deref, Index, IndexMut};

use super::{Table, TableSource};
use crate::Refusal;

/// The index of a record.
pub(crate) type Id = u32;

/// Record 0 stands for "none". It exists, so that updating a missing neighbour needs no branch.
pub(crate) const NIL: Id = 0;

/// Records whose indexing links no panic. A stray index is a bug: it fails an assertion in debug builds, and
/// otherwise reaches a scratch record.
pub(crate) struct Records<T> {
    table: Table<T>,
    scratch: T,
}

impl<T: Copy> Records<T> {
    pub(crate) const fn new(source: &'static dyn TableSource, blank: T) -> Self {
        Self { table: Table::new(source), scratch: blank }
    }

    /// Adds copies of `blank` until there are `len` records, or more if the table doubles and not `exact`.
    pub(crate) fn grow(&mut self, len: usize, exact: bool, blank: T) -> Result<(), Refusal> {
        Id::try_from(len).map_err(|_| Refusal::TablesFull)?;
        if exact { self.table.reserve_exact(len) } else { self.table.reserve(len) }?;
        self.table.extend_to(self.table.capacity().min(Id::MAX as usize), blank)
    }
}

impl<T> Deref for Records<T> {
    type Target = Table<T>;

    #[inline]
    fn deref(&self) -> &Table<T> {
        &self.table
    }
}

#[cold]
#[inline]
fn stray() {
    debug_assert!(false, "stray record index");
}

impl<T> Index<Id> for Records<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        self.table.get(id as usize).unwrap_or_else(|| {
            stray();
            &self.scratch
        })
    }
}

impl<T> IndexMut<Id> for Records<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.table.get_mut(id as usize).unwrap_or_else(|| {
            stray();
            &mut self.scratch
        })
    }
}
