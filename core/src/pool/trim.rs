//! Eager free: giving idle memory back to the backend.

use super::errand::{Errand, Outcome};
use super::{Guard, Pool};
use crate::state::{Effort, Idle, Phase, Progress};
use crate::streams::NO_STREAM;
use crate::table::Id;
use crate::{Backend, Error, Platform, Range, Refusal, Sibling};

/// The lock, with a hole and the part of it that can be moved or released at once.
type Obtained<'a, P> = Option<(Guard<'a, P>, Id, Range)>;

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Gives idle pages or segments back until at most `keep` idle bytes remain, and returns the bytes that went.
    /// It waits for the work on them if it must. Reserved addresses stay.
    pub fn trim(&self, keep: u64) -> Result<u64, Error<B::Error>> {
        let state = self.started()?;
        if state.phase == Phase::Suspended {
            return Ok(0);
        }
        state.ensure_running()?;
        state.ensure_no_capture()?;
        self.run(state, |errand| {
            errand.progress = Progress::new(Effort::Pressed);
            // Blocks that several streams use count as idle only once they have finished.
            errand.settle_deferred()?;
            let released = errand.release_above(keep)?;
            if errand.patient { Ok(released) } else { Err(Refusal::TimedOut.into()) }
        })
    }

    #[inline(always)]
    pub(super) fn keep_idle_budget(&self, idle: u64) {
        if let Some(keep) = self.config.idle_budget.filter(|&keep| idle > keep) {
            self.shed_above(keep);
        }
    }

    /// The free itself has succeeded, so errors are dropped. A backend that keeps failing will fail an allocation
    /// or a trim too.
    #[cold]
    #[inline(never)]
    fn shed_above(&self, keep: u64) {
        let mut state = self.state.lock();
        if !state.can_give_back() || !state.shedding.is_due() {
            return;
        }
        let Some(mut errand) = self.errand(state, false) else { return };
        errand.patient = false;
        let released = errand.release_above(keep).unwrap_or(0);
        self.state.lock().shedding.note(released > 0);
    }
}

impl<B: Backend, P: Platform> Sibling for Pool<B, P> {
    fn give_way(&self, bytes: u64, patient: &mut bool) -> u64 {
        let state = self.state.lock();
        if !state.can_give_back() {
            return 0;
        }
        let mut errand = self.local_errand(state);
        (errand.progress, errand.patient) = (Progress::new(Effort::Pressed), *patient);
        let released = errand.release_idle(bytes).and_then(|released| match released {
            0 => errand.settle_deferred().and_then(|()| errand.release_idle(bytes)),
            released => Ok(released),
        });
        *patient = errand.patient;
        released.unwrap_or(0)
    }
}

impl<'a, B: Backend, P: Platform> Errand<'a, B, P> {
    /// Finds up to `most` idle bytes whose work has finished, polling and then waiting if none has.
    pub(super) fn obtain_idle(&mut self, most: u64) -> Outcome<Obtained<'a, P>, B> {
        let mut polled = false;
        loop {
            let mut state = self.pool.state.lock();
            let idle = if state.captures == 0 { state.find_idle(most) } else { None };
            let slot = match idle {
                None => return Ok(None),
                Some(Idle::Ready { hole, range }) => return Ok(Some((state, hole, range))),
                Some(Idle::Behind(slot)) => slot,
            };
            drop(state);
            if !core::mem::replace(&mut polled, true) {
                self.poll(NO_STREAM)?;
            } else if self.patient {
                self.wait(slot)?;
            } else {
                return Ok(None);
            }
        }
    }

    /// Gives back `bytes` of idle memory, or all there is, and returns how much went.
    pub(super) fn release_idle(&mut self, bytes: u64) -> Outcome<u64, B> {
        let mut released = 0;
        while released < bytes {
            let Some((mut state, hole, range)) = self.obtain_idle(bytes - released)? else { break };
            released += if state.is_paged() {
                state.reserve_cut().or_else(|full| {
                    if state.space.nodes[hole].range() == range { Ok(()) } else { Err(full) }
                })?;
                let claim = state.claim(hole, range);
                drop(state);
                self.release_claim(claim, range)?;
                range.len
            } else {
                self.release_region(state, hole)?
            };
        }
        Ok(released)
    }

    pub(super) fn release_above(&mut self, keep: u64) -> Outcome<u64, B> {
        let excess = self.pool.state.lock().stats.idle_bytes.saturating_sub(keep);
        self.release_idle(excess)
    }

    /// Waits until no block is deferred.
    fn settle_deferred(&mut self) -> Outcome<(), B> {
        let any = self.pool.state.lock().deferring_lane(NO_STREAM).is_some();
        if any {
            self.poll(NO_STREAM)?;
            self.settle(false)?;
        }
        Ok(())
    }

    /// After a failure, returns what the errand took, so that an impossible request does not hoard the device.
    pub(super) fn give_back_growth(&mut self) {
        self.patient = false;
        let _ = self.release_idle(self.grown);
    }

    /// Has the other pools of the budget give `bytes` back, first without waiting. Returns whether any did.
    pub(super) fn ask_siblings(&mut self, bytes: u64) -> bool {
        let pool = self.pool;
        let ask = |patient: &mut bool| {
            let mut given = 0;
            pool.platform.for_each_sibling(&mut |sibling| {
                if given < bytes {
                    given += sibling.give_way(bytes - given, patient);
                }
            });
            given > 0
        };
        let capturing = pool.state.lock().captures > 0;
        !capturing && (ask(&mut false) || self.patient && ask(&mut self.patient))
    }
}
