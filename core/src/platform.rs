//! What a pool needs from its surroundings, apart from memory.

use core::time::Duration;

use lock_api::RawMutex;

use crate::{Budget, Refusal, Stream};

/// A pool's lock, budget, siblings and observer. [`Standalone`] is ready-made.
///
/// Only [`budget`](Self::budget) is ever called with a lock held.
#[allow(unused_variables)]
pub trait Platform {
    /// The lock of the pool and of its budget.
    type Lock: RawMutex;

    /// The budget that the pool draws on.
    fn budget(&self) -> &Budget<Self::Lock>;

    /// Calls `visit` on each other pool of the budget.
    fn for_each_sibling(&self, visit: &mut dyn FnMut(&dyn Sibling)) {}

    /// Lets other threads run for about `time`, while the pool waits for memory that they have in transit.
    /// Returns `false` where waiting cannot help, as in an interrupt handler.
    fn pause(&self, time: Duration) -> bool {
        false
    }

    /// The time on any steady clock, by which a call's waits share one timeout. Without a clock, each wait that ends
    /// in time counts as none.
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    /// Notes that the calling thread begins to call the backend of one of this budget's pools. Returns whether it
    /// already was, as when a backend allocates: the inner call must then not wait for the outer one.
    fn enter_slow_path(&self) -> bool {
        false
    }

    /// Undoes the calling thread's latest [`enter_slow_path`](Self::enter_slow_path).
    fn leave_slow_path(&self) {}

    /// Receives each event while the pool is [observed](crate::Pool::observe).
    fn emit(&self, event: Event) {}
}

/// How long one call may still spend waiting, for queued work and for other threads together.
#[derive(Clone, Copy)]
#[allow(unreachable_pub, reason = "a hidden method of a public trait takes it")]
pub struct Deadline(Option<Duration>);

impl Deadline {
    /// For a call that may not block, or whose time is up.
    pub(crate) const OVER: Self = Self(None);

    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Some(timeout))
    }

    pub(crate) fn may_block(self) -> bool {
        self.0.is_some()
    }

    /// Lets `wait` block for the time that is left. If it answers `false`, that is over.
    pub(crate) fn spend<E>(
        &mut self,
        platform: &impl Platform,
        wait: impl FnOnce(Duration) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let (Some(left), started) = (self.0, platform.now()) else { return Ok(false) };
        let finished = wait(left)?;
        self.0 = finished.then(|| left.saturating_sub(platform.now().saturating_sub(started)));
        Ok(finished)
    }

    /// Calls `attempt` until it gives something, letting other threads run in between, for as long as the deadline
    /// and the platform allow.
    pub(crate) fn wait_until<T>(
        &mut self,
        platform: &impl Platform,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T, Refusal> {
        const LONGEST_PAUSE: Duration = Duration::from_millis(1);
        let mut pause = Duration::from_micros(10);
        loop {
            if let Some(done) = attempt() {
                return Ok(done);
            }
            let started = platform.now();
            let left = self.0.filter(|left| !left.is_zero() && platform.pause(pause)).ok_or(Refusal::Busy)?;
            self.0 = Some(left.saturating_sub(platform.now().saturating_sub(started).max(pause)));
            pause = (pause + pause / 4).min(LONGEST_PAUSE);
        }
    }
}

/// Keeps other crates from implementing a trait, which can then change.
#[allow(unreachable_pub, reason = "it is a bound of a public trait")]
pub trait Sealed {}

/// A pool, as the other pools of its budget see it. Only [`Pool`](crate::Pool) implements it.
pub trait Sibling: Sealed {
    /// Gives about `bytes` of idle memory back to the backend, and returns how much went. It waits for queued
    /// work only within the asker's `deadline`.
    #[doc(hidden)]
    fn trim_for_sibling(&self, bytes: u64, deadline: &mut Deadline) -> u64;
}

/// The [`Platform`] of a pool that has its budget to itself, under the lock `L`.
pub struct Standalone<L: RawMutex>(Budget<L>);

impl<L: RawMutex> Standalone<L> {
    /// A platform whose pool may hold `limit` bytes.
    #[must_use]
    pub const fn new(limit: Option<u64>) -> Self {
        Self(Budget::new(limit, 0))
    }
}

impl<L: RawMutex> Platform for Standalone<L> {
    type Lock = L;

    fn budget(&self) -> &Budget<L> {
        &self.0
    }
}

/// Something that happened in an observed pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Counts up without gaps, in the order that things happened. Events are emitted outside the lock, so those
    /// of different threads can arrive out of order.
    pub sequence: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What an [`Event`] reports. Blocks are known by their address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum EventKind {
    /// A block of `size` bytes was allocated.
    Allocated { addr: u64, size: u64, stream: Option<Stream> },
    /// A block was freed.
    Freed { addr: u64 },
    /// A block is also used on `stream`.
    Used { addr: u64, stream: Stream },
    /// A block now has `size` bytes.
    Resized { addr: u64, size: u64 },
    /// The caller said that all streams have finished.
    AllFinished,
}
