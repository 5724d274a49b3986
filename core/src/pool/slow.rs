//! One call that needs the backend, and the ways in which it can end early.

use super::parts::{Locked, Parts};
use super::policy::{Effort, Policy};
use super::state::State;
use crate::budget::SlowPathId;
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
pub(super) struct SlowPath<'a, B: Backend, P: Platform> {
    pub(super) pool: &'a Parts<B, P>,
    /// `None` if the budget need not know of it.
    id: Option<SlowPathId>,
    pub(super) policy: Policy,
    /// Whether it may block the host. The first timeout clears this, so that one call never waits twice.
    pub(super) may_block: bool,
    /// The bytes of the new pages that it has mapped, and the latest run of them.
    pub(super) grown: u64,
    pub(super) fresh: Range,
}

impl<'a, B: Backend, P: Platform> SlowPath<'a, B, P> {
    /// Begins a slow path and releases the lock. If `alone`, only while no other is under way in the budget.
    pub(super) fn begin(pool: &'a Parts<B, P>, state: Locked<'_, P>, alone: bool) -> Option<Self> {
        let id = pool.budget().enter(alone)?;
        let mut slow = Self::begin_local(pool, state);
        slow.id = Some(id);
        Some(slow)
    }

    /// Begins one that has no memory in transit, or that works for a sibling's, so that the budget need not know.
    pub(super) fn begin_local(pool: &'a Parts<B, P>, mut state: Locked<'_, P>) -> Self {
        state.slow_paths += 1;
        let policy = Policy::new(&pool.config, Effort::Normal);
        Self { pool, id: None, policy, may_block: true, grown: 0, fresh: Range::default() }
    }

    /// Releases the lock, and runs `work` as a slow path.
    pub(super) fn run<T>(
        pool: &'a Parts<B, P>,
        state: Locked<'_, P>,
        work: impl FnOnce(&mut Self) -> Outcome<T, B>,
    ) -> Result<T, Error<B::Error>> {
        let mut slow = Self::begin(pool, state, false).ok_or(Refusal::Busy)?;
        work(&mut slow).map_err(|stop| explain(pool, stop, 0))
    }

    pub(super) fn set_effort(&mut self, effort: Effort) {
        self.policy = Policy::new(&self.pool.config, effort);
    }

    /// Whether no other slow path in the budget overlapped with this one, so that what it found is final.
    pub(super) fn ran_alone(&self) -> bool {
        self.id.is_none_or(|id| self.pool.budget().ran_alone(id))
    }
}

impl<B: Backend, P: Platform> Drop for SlowPath<'_, B, P> {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        state.slow_paths = state.slow_paths.saturating_sub(1);
        if self.id.is_some() {
            self.pool.budget().leave();
        }
    }
}

/// The error for the caller, with the figures if memory ran out for `requested` bytes.
pub(super) fn explain<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stop: Stop<B::Error>,
    requested: u64,
) -> Error<B::Error> {
    let shortage = match stop {
        Stop::Error(error) => return error,
        Stop::Short(shortage) => shortage,
    };
    let capturing = pool.lock().is_capturing();
    let device_free = if capturing { None } else { pool.driver().memory_info().map(|info| info.free) };
    let mut state = pool.lock();
    state.counters.failures += 1;
    let stats = state.stats();
    Error::OutOfMemory(OutOfMemory {
        cause: diagnose(&state, shortage, requested),
        requested,
        live_bytes: stats.live_bytes,
        held_bytes: stats.held_bytes,
        pending_bytes: stats.pending_bytes,
        held_by_siblings: pool.budget().held().saturating_sub(stats.held_bytes),
        limit: pool.budget().limit(),
        device_free,
    })
}

/// Blames the pool's own free memory only if there is enough of it.
fn diagnose(state: &State, shortage: Shortage, requested: u64) -> Shortage {
    let free = state.pages.held_bytes().saturating_sub(state.counters.block_bytes);
    // Idle pages would have been moved, so they are not to blame.
    let scattered = free.saturating_sub(if state.pages.is_paged() { state.pages.idle_bytes() } else { 0 });
    let needed = requested.saturating_add(state.properties.tail_padding);
    match (shortage, state.pending_bytes()) {
        (Shortage::Addresses | Shortage::BlockTooLarge, _) => shortage,
        // A capture may not touch the memory that is free outside its set.
        _ if !state.may_wait() || requested == 0 => shortage,
        (_, 0) if scattered >= needed => Shortage::Fragmentation,
        (_, 1..) if free >= needed => Shortage::WorkQueued,
        _ => shortage,
    }
}
