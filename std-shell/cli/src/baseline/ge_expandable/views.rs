//! Reservations with pages mapped at a second address. They are kept after a free.

use std::collections::BTreeMap;

use super::pages::{PAGE, PageId, Pages};
use crate::baseline::blocks::{BlockId, Blocks, Cache, List, State};

/// How many kept views a request looks at.
const TRIES: usize = 1000;
/// A process's addresses on Ascend. A reservation that fails makes GE release its cache.
const ADDRESSES: u64 = 8 << 40;

pub(super) struct View {
    pub(super) block: BlockId,
    pub(super) pages: Vec<PageId>,
}

#[derive(Default)]
pub(super) struct Views {
    /// By cache and number of pages, the latest freed last. Beside each is its first page, which rules most of them out.
    kept: BTreeMap<(Cache, usize), Vec<(PageId, View)>>,
    reserved: u64,
}

impl Views {
    /// A kept view of as many pages as `gathered`, all idle, or else a new one of `gathered`.
    pub(super) fn take(
        &mut self,
        blocks: &mut Blocks,
        list: List,
        pages: &Pages,
        gathered: Vec<PageId>,
    ) -> Option<View> {
        let is_idle = |(first, view): &(PageId, View)| {
            pages.is_idle(*first) && view.pages.iter().all(|&page| pages.is_idle(page))
        };
        if let Some(kept) = self.kept.get_mut(&(list.cache, gathered.len()))
            && let Some(age) = kept.iter().rev().take(TRIES).position(is_idle)
        {
            return Some(kept.remove(kept.len() - 1 - age).1);
        }
        let size = gathered.len() as u64 * PAGE;
        if self.reserved + size > ADDRESSES {
            return None;
        }
        let block = blocks.reserve(list, size, PAGE, State::Used)?;
        self.reserved += size;
        blocks.driver_calls += gathered.len() as u64;
        Some(View { block, pages: gathered })
    }

    pub(super) fn keep(&mut self, cache: Cache, view: View) {
        self.kept.entry((cache, view.pages.len())).or_default().push((view.pages[0], view));
    }

    pub(super) fn release_kept(&mut self, blocks: &mut Blocks) {
        for (_, view) in std::mem::take(&mut self.kept).into_values().flatten() {
            self.reserved -= blocks[view.block].size;
            blocks.driver_calls += view.pages.len() as u64;
            blocks.unreserve(view.block);
        }
    }
}
