//! The pages under one stream's home range: which exist, who uses them, and which are idle.

use std::ops::Range;

use crate::baseline::blocks::Blocks;
use crate::layout::Kind;

pub(super) const PAGE: u64 = 8 << 20;

/// A page's number in the home range.
pub(super) type PageId = u32;

#[derive(Clone, Copy, Default)]
struct Page {
    /// The blocks that touch it at home.
    users: u8,
    is_backed: bool,
    /// Whether a stitched block has it, or one that is being put together.
    is_lent: bool,
    is_listed: bool,
}

impl Page {
    fn is_idle(self) -> bool {
        self.is_backed && self.users == 0 && !self.is_lent
    }
}

pub(super) struct Pages {
    base: u64,
    pub(super) held: u64,
    /// Up to the last page that was ever backed.
    table: Vec<Page>,
    /// Pages that have become idle, the latest last. Some are in use again.
    idle: Vec<PageId>,
}

impl Pages {
    pub(super) fn new(base: u64) -> Self {
        Self { base, held: 0, table: Vec::new(), idle: Vec::new() }
    }

    fn get(&self, page: PageId) -> Page {
        self.table.get(page as usize).copied().unwrap_or_default()
    }

    pub(super) fn address(&self, page: PageId) -> u64 {
        self.base + u64::from(page) * PAGE
    }

    /// The pages that a range of the home addresses touches.
    pub(super) fn under(&self, address: u64, size: u64) -> Range<PageId> {
        let offset = address - self.base;
        (offset / PAGE) as PageId..(offset + size).div_ceil(PAGE) as PageId
    }

    /// The page after the last that was ever backed.
    pub(super) fn frontier(&self) -> PageId {
        self.table.len() as PageId
    }

    pub(super) fn is_backed(&self, page: PageId) -> bool {
        self.get(page).is_backed
    }

    pub(super) fn is_lent(&self, page: PageId) -> bool {
        self.get(page).is_lent
    }

    pub(super) fn has_users(&self, page: PageId) -> bool {
        self.get(page).users > 0
    }

    pub(super) fn is_idle(&self, page: PageId) -> bool {
        self.get(page).is_idle()
    }

    /// What the page's bytes outside blocks are, if they are held and belong to no stitched block.
    pub(super) fn kind_of_rest(&self, page: PageId) -> Option<Kind> {
        let Page { users, is_backed, is_lent, .. } = self.get(page);
        (is_backed && !is_lent).then_some(if users > 0 { Kind::Hole } else { Kind::Idle })
    }

    pub(super) fn back(&mut self, blocks: &mut Blocks, page: PageId) -> Option<()> {
        blocks.take_pages(PAGE, PAGE)?;
        self.held += PAGE;
        self.table.resize(self.table.len().max(page as usize + 1), Page::default());
        self.table[page as usize].is_backed = true;
        Some(())
    }

    pub(super) fn lend(&mut self, page: PageId) {
        self.table[page as usize].is_lent = true;
    }

    pub(super) fn take_back(&mut self, pages: &[PageId]) {
        for &page in pages {
            self.table[page as usize].is_lent = false;
            self.list_if_idle(page);
        }
    }

    /// The page that became idle last.
    pub(super) fn pop_idle(&mut self) -> Option<PageId> {
        loop {
            let id = self.idle.pop()?;
            let page = &mut self.table[id as usize];
            page.is_listed = false;
            if page.is_idle() {
                return Some(id);
            }
        }
    }

    pub(super) fn add_user(&mut self, pages: Range<PageId>) {
        for page in &mut self.table[pages.start as usize..pages.end as usize] {
            (page.users, page.is_lent) = (page.users + 1, false);
        }
    }

    pub(super) fn remove_user(&mut self, pages: Range<PageId>) {
        // GE lists them by rising address, and the model's addresses mirror GE's.
        for page in pages.rev() {
            self.table[page as usize].users -= 1;
            self.list_if_idle(page);
        }
    }

    fn list_if_idle(&mut self, id: PageId) {
        let page = &mut self.table[id as usize];
        if page.is_idle() && !std::mem::replace(&mut page.is_listed, true) {
            self.idle.push(id);
        }
    }

    pub(super) fn release_idle(&mut self, blocks: &mut Blocks) {
        while let Some(page) = self.pop_idle() {
            self.table[page as usize].is_backed = false;
            self.held -= PAGE;
            blocks.give_back_pages(PAGE, PAGE);
        }
    }
}
