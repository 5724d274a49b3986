//! What a pool is made of: its state behind the lock, its backend and its platform.

use crate::budget::Budgets;
use crate::deadline::Deadline;
use crate::lock::{Guard, Mutex};
use crate::pool::state::{Phase, State};
use crate::{Backend, EventKind, Platform, PoolConfig, Refusal, Sibling};

pub(crate) type Locked<'a, P> = Guard<'a, <P as Platform>::Lock, State>;

/// Which siblings can help a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Nobody,
    /// The pool's own limit is in the way, so only those that share it.
    OwnBudget,
    Device,
}

pub(crate) struct Parts<B, P: Platform> {
    pub(crate) state: Mutex<P::Lock, State>,
    pub(crate) config: PoolConfig,
    pub(crate) backend: B,
    pub(crate) platform: P,
}

impl<B: Backend, P: Platform> Parts<B, P> {
    /// The lock, for a call that will not ask whether a capture is under way.
    #[inline(always)]
    pub(crate) fn lock_for_warm_path(&self) -> Locked<'_, P> {
        self.state.lock()
    }

    pub(crate) fn lock(&self) -> Locked<'_, P> {
        let mut state = self.state.lock();
        state.note_captures(self.platform.device_budget().is_capturing());
        state
    }

    /// The lock, once the backend's properties have been read.
    pub(crate) fn lock_started(&self) -> Result<Locked<'_, P>, Refusal> {
        let state = self.lock();
        if state.phase() != Phase::New {
            return Ok(state);
        }
        drop(state);
        let properties = self.backend.properties();
        let level = self.platform.inspector().map(|inspector| inspector.level());
        let capacity = level.and_then(|_| self.backend.memory_info()).map(|info| info.total);
        let mut state = self.lock();
        state.start(properties, &self.config)?;
        level.inspect(|&level| state.start_checks(level, capacity));
        Ok(state)
    }

    /// Whether this call comes from inside a slow path, as when the backend allocates.
    pub(crate) fn is_nested(&self) -> bool {
        let is_nested = self.platform.enter_slow_path();
        self.platform.leave_slow_path();
        is_nested
    }

    /// The lock, at a moment when no slow path is under way in this pool.
    pub(crate) fn lock_when_quiet(&self, deadline: &mut Deadline) -> Result<Locked<'_, P>, Refusal> {
        // A call from inside the backend would wait for itself.
        let deadline = if self.is_nested() { &mut { Deadline::OVER } } else { deadline };
        deadline.wait_until(&self.platform, || Some(self.lock()).filter(|state| state.is_quiet()))
    }

    /// That of a call that begins now.
    pub(crate) fn deadline(&self) -> Deadline {
        Deadline::after(self.config.timeout)
    }

    pub(crate) fn budgets(&self) -> Budgets<'_, P::Lock> {
        Budgets { own: self.platform.budget(), device: self.platform.device_budget() }
    }

    pub(crate) fn for_each_sibling(&self, reach: Reach, mut visit: impl FnMut(&dyn Sibling)) {
        let own = core::ptr::from_ref(self.platform.budget()).cast();
        if reach != Reach::Nobody {
            self.platform.for_each_sibling(&mut |sibling| {
                (reach == Reach::Device || sibling.budget_address() == own).then(|| visit(sibling));
            });
        }
    }

    /// The backend, for one counted call. It takes the lock to count that.
    pub(crate) fn counted_backend(&self) -> &B {
        self.lock().count_driver_call();
        &self.backend
    }

    /// Releases the lock, and tells the observer of an event if there is one.
    #[inline(always)]
    pub(crate) fn unlock_and_emit(&self, mut state: Locked<'_, P>, kind: impl FnOnce() -> EventKind) {
        let event = state.event(kind);
        drop(state);
        if let Some(event) = event {
            self.platform.emit(event);
        }
    }
}
