//! What a pool is made of: its state behind the lock, its backend and its platform.

use super::state::{Phase, State};
use crate::deadline::Deadline;
use crate::lock::{Guard, Mutex};
use crate::{Backend, Budget, Event, EventKind, Platform, PoolConfig, Refusal};

pub(super) type Locked<'a, P> = Guard<'a, <P as Platform>::Lock, State>;

pub(super) struct Parts<B, P: Platform> {
    pub(super) state: Mutex<P::Lock, State>,
    pub(super) config: PoolConfig,
    pub(super) backend: B,
    pub(super) platform: P,
}

impl<B: Backend, P: Platform> Parts<B, P> {
    #[inline(always)]
    pub(super) fn lock(&self) -> Locked<'_, P> {
        self.state.lock()
    }

    /// The lock, once the backend's properties have been read.
    pub(super) fn lock_started(&self) -> Result<Locked<'_, P>, Refusal> {
        let state = self.lock();
        if state.phase != Phase::New {
            return Ok(state);
        }
        drop(state);
        let properties = self.backend.properties();
        let mut state = self.lock();
        state.start(properties, &self.config).map(|()| state)
    }

    /// The lock, at a moment when no slow path is under way in this pool.
    pub(super) fn lock_when_quiet(&self, deadline: &mut Deadline) -> Result<Locked<'_, P>, Refusal> {
        // A call from inside the backend would wait for itself.
        let is_nested = self.platform.enter_slow_path();
        self.platform.leave_slow_path();
        let deadline = if is_nested { &mut { Deadline::OVER } } else { deadline };
        deadline.wait_until(&self.platform, || Some(self.lock()).filter(|state| state.slow_paths == 0))
    }

    /// That of a call that begins now.
    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.config.timeout)
    }

    pub(super) fn budget(&self) -> &Budget<P::Lock> {
        self.platform.budget()
    }

    /// The backend, for one counted call. The lock must not be held.
    pub(super) fn driver(&self) -> &B {
        self.lock().counters.driver_calls += 1;
        &self.backend
    }

    /// Releases the lock, and tells the observer of an event if there is one.
    #[inline(always)]
    pub(super) fn unlock_and_emit(&self, mut state: Locked<'_, P>, kind: impl FnOnce() -> EventKind) {
        let event = state.is_observed.then(|| {
            state.next_event += 1;
            Event { sequence: state.next_event - 1, kind: kind() }
        });
        drop(state);
        if let Some(event) = event {
            self.platform.emit(event);
        }
    }
}
