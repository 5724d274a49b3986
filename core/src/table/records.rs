//! A table of records that link to one another by index.

use core::ops::{Deref, Index, IndexMut};

use super::source::TableSource;
use super::vector::Table;
use crate::Refusal;

/// The index of a record.
pub(crate) type Id = u32;

/// Record 0 stands for "none". It exists, so that updating a missing neighbour needs no branch.
pub(crate) const NIL: Id = 0;

/// Records that are indexed by [`Id`]. A stray index would be a bug in this crate, and panics. On bare metal, where
/// no panic may be linked into an allocation, it reaches a scratch record instead; that costs a tenth in speed.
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
#[inline(always)]
fn stray() {
    if cfg!(any(debug_assertions, not(target_os = "none"))) {
        panic!("stray record index");
    }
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

/// Borrowed [`Records`]. As a local it keeps the table's address and length in registers, where the compiler
/// would load them again, and repeat each bounds check, after every store to a record.
pub(crate) struct RecordsMut<'a, T> {
    records: &'a mut [T],
    scratch: &'a mut T,
}

impl<T> Records<T> {
    #[inline(always)]
    pub(crate) fn borrow_mut(&mut self) -> RecordsMut<'_, T> {
        RecordsMut { records: &mut self.table, scratch: &mut self.scratch }
    }
}

impl<T> RecordsMut<'_, T> {
    #[inline(always)]
    pub(crate) fn at(&mut self, id: Id) -> &mut T {
        self.records.get_mut(id as usize).unwrap_or_else(|| {
            stray();
            self.scratch
        })
    }
}
