//! One call that needs the backend, and the ways in which it can end early.

use core::time::Duration;

use super::parts::{Locked, Parts};
use super::policy::{Effort, Policy};
use crate::budget::Transit;
use crate::deadline::Deadline;
use crate::pool::state::State;
use crate::{Backend, Error, Fault, OutOfMemory, Platform, Range, Refusal, Shortage};

/// Why a slow path did not get through.
pub(crate) enum Stop<E> {
    /// More effort may help.
    Short(Shortage),
    Error(Error<E>),
}

pub(crate) type Outcome<T, B> = Result<T, Stop<<B as Backend>::Error>>;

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
pub(crate) struct SlowPath<'a, B: Backend, P: Platform> {
    pub(crate) pool: &'a Parts<B, P>,
    /// Set while a request is being served. Any other slow path has memory in transit only while it releases some.
    pub(crate) transit: Option<Transit<'a, P::Lock>>,
    /// Whether it gives memory up for a sibling's request, whose transit covers it.
    pub(crate) works_for_sibling: bool,
    /// Whether it was called from inside another, which it must not wait for.
    pub(crate) is_nested: bool,
    pub(crate) policy: Policy,
    pub(crate) deadline: Deadline,
    /// Whether the caller asked for memory to go back, so that it waits for the work on that.
    pub(crate) waits_for_work: bool,
    /// The bytes of the new pages that it has mapped, and the latest run of them.
    pub(crate) grown: u64,
    pub(crate) fresh: Range,
}

impl<'a, B: Backend, P: Platform> SlowPath<'a, B, P> {
    /// Begins a slow path and releases the lock.
    pub(crate) fn begin(pool: &'a Parts<B, P>, mut state: Locked<'_, P>, deadline: Deadline) -> Self {
        state.begin_slow_path();
        let policy = Policy::new(&pool.config, &state, Effort::Normal);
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
    pub(crate) fn run<T>(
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

    pub(crate) fn set_effort(&mut self, effort: Effort) {
        self.policy = Policy::new(&self.pool.config, &self.pool.lock(), effort);
    }

    /// Runs `work`, which may not wait even for another thread.
    pub(crate) fn without_blocking<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let deadline = core::mem::replace(&mut self.deadline, Deadline::OVER);
        let done = work(self);
        self.deadline = deadline;
        done
    }

    /// Runs `work`, which may spend at `most` that much of the deadline.
    pub(crate) fn for_at_most<T>(&mut self, most: Duration, work: impl FnOnce(&mut Self) -> T) -> T {
        let rest = self.deadline.shorten(most);
        let done = work(self);
        self.deadline.lengthen(rest);
        done
    }

    /// Calls `attempt` until other threads let it give something. A nested slow path might be waiting for itself.
    pub(crate) fn wait_for_threads<T>(&mut self, attempt: impl FnMut() -> Option<T>) -> Result<T, Refusal> {
        let deadline = if self.is_nested { &mut { Deadline::OVER } } else { &mut self.deadline };
        deadline.wait_until(&self.pool.platform, attempt)
    }

    /// Tells the budget that memory is in transit, unless it knows.
    pub(crate) fn ensure_transit(&self) -> Option<Transit<'a, P::Lock>> {
        (self.transit.is_none() && !self.works_for_sibling)
            .then(|| self.pool.budgets().device.begin_transit())
    }
}

impl<B: Backend, P: Platform> Drop for SlowPath<'_, B, P> {
    fn drop(&mut self) {
        self.pool.platform.leave_slow_path();
        self.pool.lock().end_slow_path();
    }
}

/// The error for the caller, with the figures if memory ran out for `requested` bytes.
pub(crate) fn explain<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stop: Stop<B::Error>,
    requested: u64,
) -> Error<B::Error> {
    let shortage = match stop {
        Stop::Error(error) => return error,
        Stop::Short(shortage) => shortage,
    };
    let capturing = pool.lock().is_capturing();
    let device_free =
        if capturing { None } else { pool.counted_backend().memory_info().map(|info| info.free) };
    let mut state = pool.lock();
    state.count_failure();
    let stats = state.stats();
    // Under a lowered limit, the pool can have free memory that it may not hand out.
    let is_barred = shortage == Shortage::Limit && pool.budgets().excess() > 0;
    let budgets = pool.budgets();
    let budget = if budgets.is_own_tighter() { budgets.own } else { budgets.device };
    Error::OutOfMemory(OutOfMemory {
        cause: if is_barred { shortage } else { diagnose(&state, stats.idle_bytes, shortage, requested) },
        requested,
        live_bytes: stats.live_bytes,
        held_bytes: stats.held_bytes,
        pending_bytes: stats.pending_bytes,
        held_by_siblings: budget.held().saturating_sub(stats.held_bytes),
        limit: budget.limit(),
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
    let free =
        state.pages().held_bytes().saturating_sub(state.counters().block_bytes + state.unavailable_bytes());
    // Idle pages would have been moved, so they are not to blame.
    let scattered = free.saturating_sub(if state.pages().is_paged() { idle } else { 0 });
    let needed = requested.saturating_add(state.properties().tail_padding);
    match state.pending_bytes() {
        0 if scattered >= needed => Shortage::Fragmentation,
        1.. if free >= needed => Shortage::WorkQueued,
        _ => shortage,
    }
}
