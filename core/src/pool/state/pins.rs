//! How often each block is pinned, and whether its last pin is to free it.

use crate::table::{Id, Table};
use crate::{Refusal, TableSource};

/// In a count: the block has been given up.
const IS_DOOMED: u32 = 1 << 31;

pub(super) struct Pins {
    /// By node. It takes no memory until a block is first pinned.
    counts: Table<u32>,
    total: u64,
}

impl Pins {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { counts: Table::new(source), total: 0 }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.counts.bytes()
    }

    pub(super) fn reserve(&mut self, nodes: usize) -> Result<(), Refusal> {
        self.counts.reserve_exact(nodes)
    }

    pub(super) fn any(&self) -> bool {
        self.total > 0
    }

    #[inline(always)]
    pub(super) fn holds(&self, block: Id) -> bool {
        self.counts.get(block as usize).is_some_and(|&count| count > 0)
    }

    pub(super) fn add(&mut self, block: Id) -> Result<(), Refusal> {
        self.counts.reserve(block as usize + 1)?;
        self.counts.extend_to(block as usize + 1, 0)?;
        let count = self.counts.get_mut(block as usize).filter(|count| **count & !IS_DOOMED < IS_DOOMED - 1);
        *count.ok_or(Refusal::TablesFull)? += 1;
        self.total += 1;
        Ok(())
    }

    /// Has the last pin of a pinned block free it.
    pub(super) fn doom(&mut self, block: Id) {
        self.counts.get_mut(block as usize).into_iter().for_each(|count| *count |= IS_DOOMED);
    }

    /// Returns whether the block is to be freed now.
    pub(super) fn remove(&mut self, block: Id) -> Result<bool, Refusal> {
        let count =
            self.counts.get_mut(block as usize).filter(|count| **count > 0).ok_or(Refusal::NotPinned)?;
        let is_due = *count == IS_DOOMED + 1;
        *count = if is_due { 0 } else { *count - 1 };
        self.total -= 1;
        Ok(is_due)
    }
}
