//! A queue of ids in which each stands at most once.

use super::records::{Id, NIL};
use super::source::TableSource;
use super::vector::Table;
use crate::Refusal;

const ABSENT: Id = Id::MAX;

pub(crate) struct Queue {
    /// By id: the one after it.
    next: Table<Id>,
    first: Id,
    last: Id,
    len: usize,
}

impl Queue {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self { next: Table::new(source), first: NIL, last: NIL, len: 0 }
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.next.bytes()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// How many ids it has room for.
    #[inline]
    pub(crate) fn ids(&self) -> usize {
        self.next.len()
    }

    /// Makes room for the ids below `ids`.
    pub(crate) fn cover(&mut self, ids: usize) -> Result<(), Refusal> {
        self.next.extend_to(ids, ABSENT)
    }

    /// Adds `id` at the back, unless it is in the queue or there is no room for it.
    pub(crate) fn push(&mut self, id: Id) {
        let Some(next) = self.next.get_mut(id as usize).filter(|next| **next == ABSENT) else { return };
        *next = NIL;
        match self.next.get_mut(self.last as usize).filter(|_| self.len > 0) {
            Some(last) => *last = id,
            None => self.first = id,
        }
        (self.last, self.len) = (id, self.len + 1);
    }

    pub(crate) fn pop(&mut self) -> Option<Id> {
        let next = self.next.get_mut(self.first as usize).filter(|_| self.len > 0)?;
        self.len -= 1;
        Some(core::mem::replace(&mut self.first, core::mem::replace(next, ABSENT)))
    }
}
