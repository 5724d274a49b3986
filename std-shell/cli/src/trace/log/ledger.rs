//! Pairs a log's frees with their allocations.

use std::collections::HashMap;

use super::{Kind, Record};
use crate::trace::builder::{Refusal, too_many_blocks, too_many_bytes};
use crate::trace::limits;

/// What an allocation or a free does. Blocks are numbered in turn.
pub(super) enum Change {
    /// A new block. If its address was taken, the log has missed the free of the block that it `replaces`.
    Alloc {
        block: u64,
        replaces: Option<u64>,
    },
    Free {
        block: u64,
    },
    /// The free of a block whose allocation is not in the log.
    Unmatched,
    /// The record is another allocator's.
    Foreign,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The number and size of each live block; `None` for another allocator's.
    by_id: HashMap<u64, Option<(u64, u64)>>,
    /// The live blocks that have no id, the latest last.
    by_size: HashMap<u64, Vec<u64>>,
    blocks: u64,
    live_blocks: usize,
    pub(super) live_bytes: u64,
}

impl Ledger {
    pub(super) fn apply(&mut self, record: &Record) -> Result<Change, Refusal> {
        if record.kind == Kind::Free {
            return Ok(self.free(record));
        }
        let earlier = record.id.filter(|id| self.by_id.contains_key(id)).map(|_| self.free(record));
        let replaces = if let Some(Change::Free { block }) = earlier { Some(block) } else { None };
        self.live_blocks += 1;
        if self.live_blocks > limits::LIVE_BLOCKS {
            return Err(too_many_blocks());
        }
        // A second allocator, such as torch_npu's for workspaces, can write among the rows with totals of its own.
        let is_foreign = record.allocated.is_some_and(|total| total < (self.live_bytes + record.bytes) / 2);
        if let Some(id) = record.id.filter(|_| is_foreign && replaces.is_none()) {
            self.by_id.insert(id, None);
            return Ok(Change::Foreign);
        }
        self.live_bytes += record.bytes;
        if self.live_bytes > limits::LIVE_BYTES {
            return Err(too_many_bytes());
        }
        self.blocks += 1;
        match record.id {
            Some(id) => _ = self.by_id.insert(id, Some((self.blocks, record.bytes))),
            None => self.by_size.entry(record.bytes).or_default().push(self.blocks),
        }
        Ok(Change::Alloc { block: self.blocks, replaces })
    }

    fn free(&mut self, record: &Record) -> Change {
        let found = match record.id {
            Some(id) => self.by_id.remove(&id),
            None => self.take_by_size(record.bytes).map(|block| Some((block, record.bytes))),
        };
        let Some(found) = found else { return Change::Unmatched };
        self.live_blocks -= 1;
        let Some((block, bytes)) = found else { return Change::Foreign };
        self.live_bytes -= bytes;
        Change::Free { block }
    }

    fn take_by_size(&mut self, bytes: u64) -> Option<u64> {
        let blocks = self.by_size.get_mut(&bytes)?;
        let block = blocks.pop();
        if blocks.is_empty() {
            self.by_size.remove(&bytes);
        }
        block
    }
}
