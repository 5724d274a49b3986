//! One call that needs the backend, and the ways in which it can end early.

use super::parts::{Locked, Parts};
use super::policy::{Effort, Policy};
use super::state::State;
use crate::budget::Transit;
use crate::deadline::Deadline;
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

/// One call that uses the backend. A suspend, close or capture waits for those that are under way.
pub(super) struct SlowPath<'a, B: Backend, P: Platform> {
    pub(super) pool: &'a Parts<B, P>,
    /// Set while a request is being served. Any other slow path has memory in transit only while it releases some.
    pub(super) transit: Option<Transit<'a, P::Lock>>,
    /// Whether it gives memory up for a sibling's request, whose transit covers it.
    pub(super) works_for_sibling: bool,
    /// Whether it was called from inside another, which it must not wait for.
    pub(super) is_nested: bool,
    pub(super) policy: Policy,
    pub(super) deadline: Deadline,
    /// Whether the caller asked for memory to go back, so that it waits for the work on that.
    pub(super) waits_for_work: bool,
    /// The bytes of the new pages that it has mapped, and the latest run of them.
    pub(super) grown: u64,
    pub(super) fresh: Range,
}

impl<'a, B: Backend, P: Platform> SlowPath<'a, B, P> {
    /// Begins a slow path and releases the lock.
    pub(super) fn begin(pool: &'a Parts<B, P>, mut state: Locked<'_, P>, deadline: Deadline) -> Self {
        state.slow_paths += 1;
        let policy = Policy::new(&pool.config, state.stitches(), Effort::Normal);
        drop(state);
        let is_nested = pool.platform.enter_slow_path();
        Self {
            pool,
            transit: None,
            works_for_sibling: false,
            is_nested,
            policy,
            deadline,
            waits_for_work: false,
            grown: 0,
            fresh: Range::default(),
        }
    }

    /// Releases the lock, and runs `work` as a slow path.
    pub(super) fn run<T>(
        pool: &'a Parts<B, P>,
        state: Locked<'_, P>,
        deadline: &mut Deadline,
        work: impl FnOnce(&mut Self) -> Outcome<T, B>,
    ) -> Result<T, Error<B::Error>> {
        let mut slow = Self::begin(pool, state, *deadline);
        let outcome = work(&mut slow);
        *deadline = slow.deadline;
        outcome.map_err(|stop| explain(pool, stop, 0))
    }

    pub(super) fn set_effort(&mut self, effort: Effort) {
        self.policy = Policy::new(&self.pool.config, self.pool.lock().stitches(), effort);
    }

    /// Runs `work`, which may not wait even for another thread.
    pub(super) fn without_blocking<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let deadline = core::mem::replace(&mut self.deadline, Deadline::OVER);
        let done = work(self);
        self.deadline = deadline;
        done
    }

    /// Calls `attempt` until other threads let it give something. A nested slow path might be waiting for itself.
    pub(super) fn wait_for_threads<T>(&mut self, attempt: impl FnMut() -> Option<T>) -> Result<T, Refusal> {
        let deadline = if self.is_nested { &mut { Deadline::OVER } } else { &mut self.deadline };
        deadline.wait_until(&self.pool.platform, attempt)
    }

    /// Tells the budget that memory is in transit, unless it knows.
    pub(super) fn ensure_transit(&self) -> Option<Transit<'a, P::Lock>> {
        (self.transit.is_none() && !self.works_for_sibling).then(|| self.pool.budget().begin_transit())
    }
}

impl<B: Backend, P: Platform> Drop for SlowPath<'_, B, P> {
    fn drop(&mut self) {
        self.pool.platform.leave_slow_path();
        let mut state = self.pool.lock();
        state.slow_paths = state.slow_paths.saturating_sub(1);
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
    // Under a lowered limit, the pool can have free memory that it may not hand out.
    let is_barred = shortage == Shortage::Limit && pool.budget().excess() > 0;
    Error::OutOfMemory(OutOfMemory {
        cause: if is_barred { shortage } else { diagnose(&state, stats.idle_bytes, shortage, requested) },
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
fn diagnose(state: &State, idle: u64, shortage: Shortage, requested: u64) -> Shortage {
    // A capture may not touch the memory that is free outside its set.
    if matches!(shortage, Shortage::Addresses | Shortage::BlockTooLarge)
        || !state.may_wait()
        || requested == 0
    {
        return shortage;
    }
    let unavailable = state.counters.block_bytes + state.claimed_bytes + state.pages.stranded_bytes();
    let free = state.pages.held_bytes().saturating_sub(unavailable + state.bytes_kept_by_sets());
    // Idle pages would have been moved, so they are not to blame.
    let scattered = free.saturating_sub(if state.pages.is_paged() { idle } else { 0 });
    let needed = requested.saturating_add(state.properties.tail_padding);
    match state.pending_bytes() {
        0 if scattered >= needed => Shortage::Fragmentation,
        1.. if free >= needed => Shortage::WorkQueued,
        _ => shortage,
    }
}
