//! Taking note of the memory that the backend gives and takes, and of a suspension.

use lock_api::RawMutex;

use super::node::HoleData;
use super::{MemoryChange, Phase, State};
use crate::budget::{Budgets, Charge};
use crate::pages::Page;
use crate::placement::{Role, Zone};
use crate::streams::PendingList;
use crate::table::{Id, Table};
use crate::{ExtentKind, Range, Refusal};

impl State {
    /// Takes in a fixed range, a segment or a reservation with the `charge` for it, and returns its one hole.
    pub(crate) fn add_region(
        &mut self,
        backend_range: Range,
        zone: Zone,
        charge: &mut Charge<'_, impl RawMutex>,
    ) -> Result<Id, Refusal> {
        let memory = self.pages.prepare_region(backend_range)?;
        let hole = self.space.add_region(memory.usable, zone)?;
        self.pages.add_region(memory, charge);
        self.open_region(hole);
        Ok(hole)
    }

    /// Fills in the one hole of a new region.
    pub(super) fn open_region(&mut self, hole: Id) {
        let range = self.space.nodes[hole].range();
        self.space.nodes[hole]
            .set_hole(HoleData { backed: self.pages.backed_prefix(range), pending: PendingList::EMPTY });
        self.add_idle(hole, range, false);
        self.note_segment(range, true);
    }

    /// Forgets the region that `hole` fills. That comes before the backend hears of it, since the backend may at once
    /// give the same addresses to another thread.
    pub(crate) fn remove_region<'a, L: RawMutex>(
        &mut self,
        hole: Id,
        budget: Budgets<'a, L>,
    ) -> Option<(Range, Charge<'a, L>)> {
        let range = self.space.nodes[hole].range();
        let claim = self.claim(hole, range);
        self.consume_claim(claim, Role::OWNED);
        self.space.remove_region(claim)?;
        self.note_segment(range, false);
        self.pages.remove_region(range.addr, budget)
    }

    /// As the pool closes: forgets its highest region, which has gone back with whatever was in it.
    pub(crate) fn abandon_last_region(&mut self, backend_range: Range, budget: Budgets<'_, impl RawMutex>) {
        let addr = self.space.regions.last().map_or(backend_range.addr, |region| region.range.addr);
        self.space.abandon_region(addr);
        self.pages.remove_region(backend_range.addr, budget);
    }

    /// The blocks of a closed pool have gone with its memory.
    pub(crate) fn forget_blocks(&mut self) {
        (self.counters.live_bytes, self.counters.block_bytes, self.counters.live_blocks) = (0, 0, 0);
    }

    fn note_segment(&mut self, region: Range, has_come: bool) {
        if !self.pages.is_paged() {
            self.journal.note(region, has_come);
        }
    }

    /// Makes room for the record of a long page that is about to be mapped.
    pub(crate) fn prepare_page(&mut self, page: Page) -> Result<(), Refusal> {
        self.pages.prepare_page(page)
    }

    /// The backend has put one page behind claimed addresses. Needs [`prepare_page`](Self::prepare_page) first.
    pub(crate) fn note_mapped_page(&mut self, page: Page, charge: Charge<'_, impl RawMutex>) {
        self.journal.note(page.home, true);
        self.pages.mapped_page(page, charge);
    }

    /// The backend has put pages of one unit behind claimed addresses.
    pub(crate) fn note_mapped(&mut self, pages: Range, charge: Charge<'_, impl RawMutex>) {
        self.journal.note(pages, true);
        self.pages.mapped(pages, charge);
    }

    pub(crate) fn note_unmapped(&mut self, pages: Range, budget: Budgets<'_, impl RawMutex>) {
        self.journal.note(pages, false);
        self.pages.unmapped(pages, budget);
    }

    pub(crate) fn note_moved(&mut self, page: Page, to: u64) {
        self.journal.note(page.home, false);
        self.journal.note(Range::new(to, page.home.len), true);
        self.pages.moved(page, to);
    }

    /// Counts `pages` as moved, for a backend that unmaps them and maps others instead.
    pub(crate) fn count_moves(&mut self, pages: Range) {
        self.pages.count_moves(pages);
    }

    /// The backend has `bytes` in all that it could not give back.
    pub(crate) fn set_stranded(&mut self, bytes: u64, budget: Budgets<'_, impl RawMutex>) {
        self.pages.set_stranded(bytes, budget);
    }

    /// The held bytes that are in no block and cannot be given to one.
    pub(crate) fn unavailable_bytes(&self) -> u64 {
        self.claimed_bytes
            + self.pages.stranded_bytes()
            + self.bytes_kept_by_sets()
            + self.space.retired.done_bytes()
    }

    /// The free bytes in pages that blocks touch.
    fn free_in_used_pages(&mut self) -> u64 {
        let idle = self.idle_bytes();
        self.pages
            .held_bytes()
            .saturating_sub(idle + self.counters.block_bytes + self.space.retired.done_bytes())
    }

    /// Ends a period of decay. Returns the bytes of the blocks that came and went in it, and whether to purge the holes.
    pub(crate) fn end_decay_period(&mut self) -> (u64, bool) {
        let blocks = self.counters.block_bytes;
        let peak = core::mem::replace(&mut self.counters.peak_block_bytes, blocks);
        self.decay.end_period(peak);
        // Blocks that came and went are taken to have used idle pages before the free parts of others.
        let (idle, passing) = (self.idle_bytes(), peak.saturating_sub(blocks));
        let unused = self.free_in_used_pages().saturating_sub(passing.saturating_sub(idle));
        (passing, self.decay.is_purge_due(unused, blocks))
    }

    pub(crate) fn note_purge(&mut self) {
        let free = self.free_in_used_pages();
        self.decay.note_purge(free);
    }

    /// The pool is about to give its pages back, and remembers which addresses had them.
    pub(crate) fn begin_suspension(&mut self) -> Result<(), Refusal> {
        self.pages.begin_suspension()?;
        self.journal_all(false);
        self.journal.set_asleep(true);
        Ok(())
    }

    /// The pool has all its pages, whether or not it ever gave them back.
    pub(crate) fn end_suspension(&mut self) {
        self.pages.end_suspension();
        self.set_phase(Phase::Running);
        if self.journal.set_asleep(false) {
            self.journal_all(true);
        }
    }

    /// While suspended: cuts long pages into units, so that those which no block touches any more are idle.
    pub(crate) fn split_pages(&mut self, homes: &Table<Range>) {
        // The new pages take no account of zones.
        self.end_loans();
        let mut from = 0;
        while let Some(run) = self.pages.next_run_outside_views(homes, from) {
            self.pages.split(run);
            from = run.end();
        }
        self.note_idle_from(0);
    }

    /// While suspended: makes one page of several.
    pub(crate) fn join_pages(&mut self, page: Page) -> Result<(), Refusal> {
        self.pages.join(page)
    }

    /// While suspended: the idle `pages` of `hole` are not to come back.
    pub(crate) fn forget_pages(&mut self, hole: Id, pages: Range) -> Result<(), Refusal> {
        self.reserve_cut()?;
        let claim = self.claim(hole, pages);
        self.pages.forget(pages);
        self.unclaim(claim);
        Ok(())
    }

    pub(crate) fn keep_journal(&mut self, on: bool) {
        self.journal.turn(on, self.pages.is_paged());
    }

    pub(crate) fn next_memory_change(&mut self) -> Option<MemoryChange> {
        self.journal.next()
    }

    fn journal_all(&mut self, has_come: bool) {
        let mut journal =
            core::mem::replace(&mut self.journal, super::Journal::new(self.space.nodes.source()));
        for extent in journal.is_on().then(|| self.walk()).into_iter().flatten() {
            if matches!(extent.kind, ExtentKind::Live(_) | ExtentKind::Free | ExtentKind::Pending) {
                journal.note(extent.range, has_come);
            }
        }
        self.journal = journal;
    }
}
