//! Putting pages behind a claim: new ones, or idle ones from elsewhere.

use super::Pool;
use super::errand::{Errand, Outcome, Stop};
use crate::state::Effort;
use crate::table::Id;
use crate::{Backend, Capabilities, Fault, Mode, Platform, Range, Shortage};

/// For more pages than this, asking the device first is cheaper than mapping until it refuses.
const PAGES_WORTH_ASKING: u64 = 256;

/// How many bytes a run of backend calls got through, and what ended it early.
pub(super) type Partial<B> = (u64, Result<(), Fault<<B as Backend>::Error>>);

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Makes `call` on `pages`: once if the backend takes runs, else page by page until one fails.
    pub(super) fn for_pages(
        &self,
        pages: Range,
        call: impl Fn(&B, Range) -> Result<(), Fault<B::Error>>,
    ) -> Partial<B> {
        let step = {
            let state = self.state.lock();
            if state.can(Capabilities::RUNS) { pages.len } else { state.page() }
        };
        let mut done = 0;
        while done < pages.len {
            if let Err(fault) = call(self.driver(), Range::new(pages.addr + done, step)) {
                return (done, Err(fault));
            }
            done += step;
        }
        (done, Ok(()))
    }

    /// Charges the budget for as many `step`s of `bytes` as the limit and the headroom allow, and at least one.
    pub(super) fn charge(&self, bytes: u64, step: u64) -> Outcome<u64, B> {
        let budget = self.platform.budget();
        let info = (budget.headroom() > 0).then(|| self.driver().memory_info()).flatten();
        let offered = info.map_or(bytes, |info| info.free.saturating_sub(budget.headroom()));
        if offered < step {
            return Err(Stop::Short(Shortage::DeviceFull));
        }
        Some(budget.charge(bytes.min(offered), step))
            .filter(|&granted| granted > 0)
            .ok_or(Stop::Short(Shortage::Limit))
    }

    /// Maps as much of `gap`, from its start, as can be had. `commit` records those pages, under the lock.
    pub(super) fn map(
        &self,
        gap: Range,
        commit: impl FnOnce(&mut crate::state::State, Range),
    ) -> Outcome<u64, B> {
        let page = self.state.lock().page();
        let granted = self.charge(gap.len, page)?;
        let (mapped, result) = self.for_pages(Range::new(gap.addr, granted), B::map);
        let mut state = self.state.lock();
        commit(&mut state, Range::new(gap.addr, mapped));
        state.stats.add_held(mapped);
        self.platform.budget().refund(granted - mapped);
        match result {
            Err(Fault::Exhausted) if mapped > 0 => Ok(mapped),
            result => Ok(result.map(|()| mapped)?),
        }
    }

    /// Unmaps `pages` from their start. `commit` records those that went, under the lock, even after a failure.
    pub(super) fn unmap(
        &self,
        pages: Range,
        commit: impl FnOnce(&mut crate::state::State, Range),
    ) -> Outcome<(), B> {
        let (unmapped, result) = self.for_pages(pages, B::unmap);
        let mut state = self.state.lock();
        commit(&mut state, Range::new(pages.addr, unmapped));
        state.stats.held_bytes -= unmapped;
        self.platform.budget().refund(unmapped);
        Ok(result?)
    }
}

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    /// Whether the errand turns to idle pages and siblings when it cannot grow.
    fn is_resourceful(&self) -> bool {
        self.progress.effort > Effort::Relaxed || self.pool.config.mode == Mode::Tight
    }

    /// Gives up before any work if `missing` bytes cannot be found even with every idle page.
    pub(super) fn ensure_affordable(&self, missing: u64) -> Outcome<(), B> {
        let (state, budget) = (self.pool.state.lock(), self.pool.platform.budget());
        let siblings = budget.held().saturating_sub(state.stats.held_bytes);
        let spare = if self.is_resourceful() { state.stats.idle_bytes + siblings } else { 0 };
        let growth = missing.saturating_sub(spare);
        let worth_asking = growth / state.page() > PAGES_WORTH_ASKING && state.captures == 0;
        drop(state);
        if growth > budget.room() {
            return Err(Stop::Short(Shortage::Limit));
        }
        match worth_asking.then(|| self.pool.driver().memory_info()).flatten() {
            Some(info) if growth > info.free.saturating_sub(budget.headroom()) => {
                Err(Stop::Short(Shortage::DeviceFull))
            }
            _ => Ok(()),
        }
    }

    /// Backs every page of a claimed range.
    pub(super) fn back(&mut self, range: Range) -> Outcome<(), B> {
        let mut rest = range;
        loop {
            let Some(gap) = self.pool.state.lock().first_gap(rest) else { return Ok(()) };
            rest = Range::between(gap.addr, range.end());
            if self.pool.config.mode == Mode::Tight && self.move_into(gap)? {
                continue;
            }
            match self.grow(gap) {
                Err(Stop::Short(shortage)) if self.is_resourceful() => {
                    if !(self.move_into(gap)? || self.ask_siblings(gap.len)) {
                        return Err(Stop::Short(shortage));
                    }
                }
                grown => grown?,
            }
        }
    }

    fn grow(&mut self, gap: Range) -> Outcome<(), B> {
        let (grown, fresh) = (&mut self.grown, &mut self.fresh);
        self.pool.map(gap, |state, pages| {
            state.set_backed(pages, true);
            *grown += pages.len;
            *fresh = Range::between(
                if fresh.len > 0 && fresh.end() == pages.addr { fresh.addr } else { pages.addr },
                pages.end(),
            );
        })?;
        Ok(())
    }

    /// Moves one run of idle pages to the start of `gap`. Returns whether there was one.
    fn move_into(&mut self, gap: Range) -> Outcome<bool, B> {
        let Some((mut state, hole, source)) = self.obtain_idle(gap.len)? else { return Ok(false) };
        state.reserve_cut()?;
        let (claim, page, can_move) =
            (state.claim(hole, source), state.page(), state.can(Capabilities::MOVE));
        drop(state);
        if can_move {
            return self.move_pages(claim, source, gap.addr, page).map(|()| true);
        }
        self.release_claim(claim, source)?;
        let mut state = self.pool.state.lock();
        state.stats.moves += source.len / page;
        state.stats.moved_bytes += source.len;
        drop(state);
        match self.grow(Range::new(gap.addr, source.len)) {
            // Somebody else took the memory in between. The caller will look for more.
            Err(Stop::Short(_)) => Ok(true),
            grown => grown.map(|()| true),
        }
    }

    fn move_pages(&mut self, claim: Id, source: Range, to: u64, page: u64) -> Outcome<(), B> {
        let (mut moved, mut result) = (0, Ok(()));
        while moved < source.len && result.is_ok() {
            result = self.pool.driver().move_page(Range::new(source.addr + moved, page), to + moved);
            moved += if result.is_ok() { page } else { 0 };
        }
        let lost = if result.as_ref().is_err_and(|failure| failure.source_lost) { page } else { 0 };
        let mut state = self.pool.state.lock();
        state.set_backed(Range::new(source.addr, moved + lost), false);
        state.set_backed(Range::new(to, moved), true);
        state.unclaim(claim);
        state.stats.moves += moved / page;
        state.stats.moved_bytes += moved;
        state.stats.held_bytes -= lost;
        self.pool.platform.budget().refund(lost);
        Ok(result.map_err(|failure| failure.fault)?)
    }

    /// Unmaps claimed idle pages, and ends the claim.
    pub(super) fn release_claim(&self, claim: Id, pages: Range) -> Outcome<(), B> {
        self.pool.unmap(pages, |state, gone| {
            state.set_backed(gone, false);
            state.unclaim(claim);
        })
    }
}
