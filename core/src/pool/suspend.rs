//! Suspend and resume: giving every page back, and returning at the same addresses.

use super::Pool;
use super::errand::{Errand, Outcome, Stop};
use crate::state::{Effort, Idle, Phase, Progress, State, Supply};
use crate::{Backend, Error, Platform, Range, Refusal};

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Waits for all queued work, then gives every page back and keeps the addresses. Blocks stay allocated and
    /// can be freed, but nothing may touch them until [`resume`](Self::resume).
    ///
    /// `save` gets each run of pages that is in use, before any goes; contents that it does not keep are lost.
    /// Refused while a block is pinned or a capture is under way.
    ///
    /// After an error the pool is running, unless pages had begun to go. Then it
    /// [is suspended](Self::is_suspended), all has been saved, and it can be resumed.
    pub fn suspend(
        &self,
        mut save: impl FnMut(Range) -> Result<(), B::Error>,
    ) -> Result<(), Error<B::Error>> {
        let mut state = self.started()?;
        state.ensure_running()?;
        if !state.is_paged() {
            return Err(Refusal::Unsupported("suspending a pool whose backend has no virtual memory").into());
        }
        state.ensure_releasable()?;
        state.phase = Phase::Changing;
        drop(state);
        let mut next = Phase::Running;
        let result = self.await_quiet().map_err(Error::from).and_then(|state| {
            self.run(state, |errand| {
                errand.drain()?;
                errand.release_idle(u64::MAX)?;
                self.for_runs(
                    |supply, range| supply.backed.runs(range, true).next(),
                    |run| pass_on(save(run), run),
                )?;
                self.note_residents()?;
                next = Phase::Suspended;
                self.unmap_all()
            })
        });
        self.enter_phase(next);
        result
    }

    /// Puts pages behind every live block and private set again, and passes each run of them to `restore`.
    ///
    /// After an error the pool is still suspended, and the call can be repeated.
    pub fn resume(
        &self,
        mut restore: impl FnMut(Range) -> Result<(), B::Error>,
    ) -> Result<(), Error<B::Error>> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        if state.phase != Phase::Suspended {
            return Err(Refusal::NotSuspended.into());
        }
        state.phase = Phase::Changing;
        let needed = state.stats.block_bytes;
        let result = self.errand(state, false).ok_or(Stop::from(Refusal::Busy)).and_then(|mut errand| {
            errand.progress = Progress::new(Effort::Pressed);
            errand.forget_idle()?;
            errand.map_absent()?;
            self.for_runs(
                |supply, range| supply.backed.runs(range, true).next(),
                |run| pass_on(restore(run), run),
            )
        });
        // Memory is short, so a pool that stays suspended must not sit on half of it.
        if matches!(result, Err(Stop::Short(_))) {
            let _ = self.unmap_all();
        }
        self.enter_phase(if result.is_ok() { Phase::Running } else { Phase::Suspended });
        result.map_err(|stop| self.explain(stop, needed))
    }

    /// Whether the pool has given its pages back.
    pub fn is_suspended(&self) -> bool {
        self.state.lock().phase == Phase::Suspended
    }

    fn enter_phase(&self, phase: Phase) {
        let mut state = self.state.lock();
        if phase == Phase::Running {
            state.space.regions.iter_mut().for_each(|region| region.data.resident = None);
        }
        state.phase = phase;
    }

    fn note_residents(&self) -> Result<(), Refusal> {
        for region in self.state.lock().space.regions.iter_mut() {
            region.data.resident = Some(region.data.backed.try_clone()?);
        }
        Ok(())
    }

    /// Calls `act`, with the lock released, on each run that `find` picks from a region, in address order. It
    /// returns how many bytes it got through.
    fn for_runs(
        &self,
        find: impl Fn(&Supply, Range) -> Option<Range>,
        mut act: impl FnMut(Range) -> Outcome<u64, B>,
    ) -> Outcome<(), B> {
        let mut cursor = 0;
        loop {
            let state = self.state.lock();
            let ahead = state.space.regions.iter().filter(|region| region.range.end() > cursor);
            let run = { ahead }.find_map(|region| {
                find(&region.data, Range::between(cursor.max(region.range.addr), region.range.end()))
            });
            drop(state);
            let Some(run) = run else { return Ok(()) };
            cursor = run.addr + act(run)?;
        }
    }

    /// Unmaps every page that is really there.
    pub(super) fn unmap_all(&self) -> Outcome<(), B> {
        self.for_runs(
            |supply, range| supply.resident.as_ref().unwrap_or(&supply.backed).runs(range, true).next(),
            |run| self.unmap(run, |state, gone| set_resident(state, gone, false)).map(|()| run.len),
        )
    }
}

fn pass_on<E>(result: Result<(), E>, run: Range) -> Result<u64, Stop<E>> {
    result.map(|()| run.len).map_err(|error| Stop::Error(Error::Backend(error)))
}

fn set_resident(state: &mut State, pages: Range, present: bool) {
    if let Some(region) = state.space.region_at_mut(pages.addr) {
        let map = region.data.resident.as_mut().unwrap_or(&mut region.data.backed);
        map.set(pages, present);
    }
}

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    /// Waits for all work that could touch live memory.
    pub(super) fn drain(&mut self) -> Outcome<(), B> {
        if !self.settle(true)? {
            return Err(Refusal::TimedOut.into());
        }
        Ok(self.pool.driver().quiesce()?)
    }

    /// Drops the pages of blocks that were freed during the suspension, which need not come back.
    fn forget_idle(&mut self) -> Outcome<(), B> {
        let mut state = self.pool.state.lock();
        // After a suspend that stopped halfway some are still there, and all simply come back.
        if state.stats.held_bytes > 0 {
            return Ok(());
        }
        // No work can have touched memory that is not there.
        (1..state.timeline.lanes.end()).for_each(|slot| state.timeline.lanes.finish(slot));
        state.sweep_deferred(crate::streams::NO_STREAM);
        while let Some(Idle::Ready { hole, range }) = state.find_idle(u64::MAX) {
            state.reserve_cut()?;
            let claim = state.claim(hole, range);
            state.set_backed(range, false);
            state.unclaim(claim);
        }
        Ok(())
    }

    fn map_absent(&mut self) -> Outcome<(), B> {
        let absent = |supply: &Supply, range| {
            let resident = supply.resident.as_ref()?;
            supply.backed.runs(range, true).find_map(|run| resident.runs(run, false).next())
        };
        self.pool.for_runs(absent, |gap| {
            match self.pool.map(gap, |state, pages| set_resident(state, pages, true)) {
                Err(Stop::Short(_)) if self.ask_siblings(gap.len) => Ok(0),
                mapped => mapped,
            }
        })
    }
}
