//! How often each block is pinned.

use crate::table::{Id, Table};
use crate::{Refusal, TableSource};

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
        let count = self.counts.get_mut(block as usize).filter(|count| **count < u32::MAX);
        *count.ok_or(Refusal::TablesFull)? += 1;
        self.total += 1;
        Ok(())
    }

    pub(super) fn remove(&mut self, block: Id) -> Result<(), Refusal> {
        *self.counts.get_mut(block as usize).filter(|count| **count > 0).ok_or(Refusal::NotPinned)? -= 1;
        self.total -= 1;
        Ok(())
    }
}
