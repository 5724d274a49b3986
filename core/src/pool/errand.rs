//! One trip through a slow path, and the ways in which it can end early.

use core::time::Duration;

use super::{Guard, Pool};
use crate::budget::Ticket;
use crate::state::{Effort, Progress, State};
use crate::{Backend, Error, Fault, OutOfMemory, Platform, Range, Refusal, Shortage};

/// Why a slow path did not get through.
pub(super) enum Stop<E> {
    /// More effort may help.
    Short(Shortage),
    Error(Error<E>),
}

pub(super) type Outcome<T, B> = Result<T, Stop<<B as Backend>::Error>>;

impl<E> From<Refusal> for Stop<E> {
    fn from(refusal: Refusal) -> Self {
        Self::Error(refusal.into())
    }
}

impl<E> From<Fault<E>> for Stop<E> {
    fn from(fault: Fault<E>) -> Self {
        match fault {
            Fault::Exhausted => Self::Short(Shortage::DeviceFull),
            Fault::Unsupported => Refusal::Unsupported("the backend lacks a call that it said it has").into(),
            Fault::Failed(error) => Self::Error(Error::Backend(error)),
        }
    }
}

/// While it lives, other threads know that memory may be in transit: they wait for it before they report
/// out-of-memory, suspend or capture.
pub(super) struct Errand<'a, B: Backend, P: Platform> {
    pub(super) pool: &'a Pool<B, P>,
    /// `None` if the budget need not know of it.
    ticket: Option<Ticket>,
    pub(super) progress: Progress,
    /// Whether it may block the host. One timeout ends that, so that a call waits out only one.
    pub(super) patient: bool,
    /// The bytes that it has taken from the backend.
    pub(super) grown: u64,
    /// The latest run of pages that it has newly mapped.
    pub(super) fresh: Range,
}

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Begins an errand and releases the lock. If `alone`, only while no other is under way in the budget.
    pub(super) fn errand(&self, state: Guard<'_, P>, alone: bool) -> Option<Errand<'_, B, P>> {
        let ticket = self.platform.budget().enter(alone)?;
        let mut errand = self.local_errand(state);
        errand.ticket = Some(ticket);
        Some(errand)
    }

    /// Begins an errand that has no memory in transit, or that a sibling's errand already stands for.
    pub(super) fn local_errand(&self, mut state: Guard<'_, P>) -> Errand<'_, B, P> {
        state.errands += 1;
        let progress = Progress::new(Effort::Relaxed);
        Errand { pool: self, ticket: None, progress, patient: true, grown: 0, fresh: Range::default() }
    }

    /// Runs `work` as an errand, and releases the lock first.
    pub(super) fn run<T>(
        &self,
        state: Guard<'_, P>,
        work: impl FnOnce(&mut Errand<'_, B, P>) -> Outcome<T, B>,
    ) -> Result<T, Error<B::Error>> {
        let mut errand = self.errand(state, false).ok_or(Refusal::Busy)?;
        work(&mut errand).map_err(|stop| self.explain(stop, 0))
    }

    /// Tries `attempt` under the lock until it gives something, letting other threads run in between, for as
    /// long as the timeout and the platform allow.
    pub(super) fn await_others<'a, T>(
        &'a self,
        mut attempt: impl FnMut(Guard<'a, P>) -> Option<T>,
    ) -> Result<T, Refusal> {
        const LONGEST_PAUSE: Duration = Duration::from_millis(2);
        let (mut left, mut pause) = (self.config.timeout, Duration::from_micros(10));
        loop {
            if let Some(done) = attempt(self.state.lock()) {
                return Ok(done);
            }
            if left.is_zero() || !self.platform.pause(pause) {
                return Err(Refusal::Busy);
            }
            (left, pause) = (left.saturating_sub(pause), pause.saturating_mul(2).min(LONGEST_PAUSE));
        }
    }

    /// The lock, at a moment when no errand is under way in this pool.
    pub(super) fn await_quiet(&self) -> Result<Guard<'_, P>, Refusal> {
        self.await_others(|state| (state.errands == 0).then_some(state))
    }

    /// The error for the caller, with the figures if memory ran out for `requested` bytes.
    pub(super) fn explain(&self, stop: Stop<B::Error>, requested: u64) -> Error<B::Error> {
        let shortage = match stop {
            Stop::Error(error) => return error,
            Stop::Short(shortage) => shortage,
        };
        let capturing = self.state.lock().captures > 0;
        let device_free = if capturing { None } else { self.driver().memory_info().map(|info| info.free) };
        let mut state = self.state.lock();
        state.stats.failures += 1;
        let (stats, budget) = (state.stats(), self.platform.budget());
        Error::OutOfMemory(OutOfMemory {
            cause: diagnose(&state, shortage, requested),
            requested,
            live_bytes: stats.live_bytes,
            held_bytes: stats.held_bytes,
            pending_bytes: stats.pending_bytes,
            held_by_siblings: budget.held().saturating_sub(stats.held_bytes),
            limit: budget.limit(),
            device_free,
        })
    }
}

/// Blames the pool's own free memory only if there is enough of it.
fn diagnose(state: &State, shortage: Shortage, requested: u64) -> Shortage {
    let free = state.stats.held_bytes.saturating_sub(state.stats.block_bytes);
    // Idle pages would have been moved, so they are not to blame.
    let scattered = free.saturating_sub(if state.is_paged() { state.stats.idle_bytes } else { 0 });
    let needed = requested.saturating_add(state.properties.tail_padding);
    match (shortage, state.pending_bytes()) {
        (Shortage::Addresses | Shortage::BlockTooLarge, _) => shortage,
        // A capture may not touch the memory that is free outside its set.
        _ if state.captures > 0 || requested == 0 => shortage,
        (_, 0) if scattered >= needed => Shortage::Fragmentation,
        (_, 1..) if free >= needed => Shortage::WorkQueued,
        _ => shortage,
    }
}

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    /// Whether no other errand in the budget overlapped with this one, so that what it found is final.
    pub(super) fn ran_alone(&self) -> bool {
        self.ticket.is_none_or(|ticket| self.pool.platform.budget().ran_alone(ticket))
    }
}

impl<B: Backend, P: Platform> Drop for Errand<'_, B, P> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.errands = state.errands.saturating_sub(1);
        if self.ticket.is_some() {
            self.pool.platform.budget().leave();
        }
    }
}
