//! Closing a pool, and carrying it through `fork`.

use super::Pool;
use super::errand::Outcome;
use crate::state::Phase;
use crate::{Backend, Error, Platform, Refusal};

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Waits for queued work and returns everything to the backend, live blocks included. Later calls are
    /// refused. It is itself refused while a block is pinned or a capture is under way.
    ///
    /// If the work does not finish the pool is as it was. After a backend error the call can be repeated.
    pub fn close(&self) -> Result<(), Error<B::Error>> {
        let mut state = self.state.lock();
        let before = state.phase;
        match before {
            Phase::Forked => return Err(Refusal::Forked.into()),
            Phase::Changing | Phase::Closing => return Err(Refusal::Busy.into()),
            Phase::Closed => drop(state),
            _ => {
                state.ensure_releasable()?;
                state.phase = Phase::Closing;
                drop(state);
                let drained = self.await_quiet().map_err(Error::from).and_then(|state| {
                    let in_use =
                        before == Phase::Running && (state.stats.live_blocks > 0 || state.has_sets());
                    self.run(state, |errand| match in_use {
                        true => errand.drain(),
                        false => errand.settle(false)?.then_some(()).ok_or(Refusal::TimedOut.into()),
                    })
                });
                self.state.lock().phase = if drained.is_ok() { Phase::Closed } else { before };
                drained?;
            }
        }
        // Threads that close at the same time must not both return the same memory.
        let errand =
            self.await_others(|state| if state.errands == 0 { self.errand(state, false) } else { None })?;
        let returned = self.return_everything();
        drop(errand);
        returned.map_err(|stop| self.explain(stop, 0))
    }

    fn return_everything(&self) -> Outcome<(), B> {
        let (lanes, paged) = {
            let state = self.state.lock();
            (state.timeline.lanes.end(), state.is_paged())
        };
        (1..lanes)
            .filter_map(|slot| self.take_kept_fence(slot))
            .for_each(|(fence, _)| self.backend.discard(fence));
        if paged {
            self.unmap_all()?;
        }
        loop {
            let Some(grant) = self.state.lock().space.regions.last().map(|region| region.data.grant) else {
                break;
            };
            self.return_grant(grant)?;
            let mut state = self.state.lock();
            let last = state.space.regions.len() - 1;
            state.space.regions.remove(last);
            state.stats.held_bytes -= if paged { 0 } else { grant.len };
        }
        let stats = &mut self.state.lock().stats;
        (stats.live_bytes, stats.block_bytes, stats.live_blocks) = (0, 0, 0);
        Ok(())
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy.
    #[doc(hidden)]
    pub fn before_fork(&self) {
        core::mem::forget(self.state.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork) in the parent.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    #[doc(hidden)]
    pub unsafe fn after_fork_in_parent(&self) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        unsafe { self.state.force_unlock() }
    }

    /// Undoes [`before_fork`](Self::before_fork) in the child. Unless the memory `survives`, or if another
    /// thread was suspending, resuming or closing the pool, it refuses every call from now on and never calls its
    /// backend again.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    #[doc(hidden)]
    pub unsafe fn after_fork_in_child(&self, survives: bool) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        let mut state = unsafe { self.state.make_guard_unchecked() };
        // The other threads are gone. What they had claimed stays so, which is safe.
        state.errands = 0;
        if !survives || matches!(state.phase, Phase::Changing | Phase::Closing) {
            state.phase = Phase::Forked;
        }
    }
}

impl<B: Backend, P: Platform> Drop for Pool<B, P> {
    fn drop(&mut self) {
        // Nobody is left to unpin, or to end a capture. If the driver is still capturing, its waits fail.
        let state = self.state.get_mut();
        (state.pins, state.captures) = (0, 0);
        // A passing fault gets a second try. Memory whose work may still be running is leaked, never unmapped.
        if let Err(Error::Backend(_)) = self.close() {
            let _ = self.close();
        }
    }
}
