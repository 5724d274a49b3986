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

    /// Receives each event while the pool is [observed](crate::Pool::observe).
    fn emit(&self, event: Event) {}
}

/// Calls `attempt` until it gives something, letting other threads run in between, for as long as `timeout` and
/// the platform allow.
pub(crate) fn wait_until<T>(
    platform: &impl Platform,
    timeout: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Result<T, Refusal> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(2);
    let (mut left, mut pause) = (timeout, Duration::from_micros(10));
    loop {
        if let Some(done) = attempt() {
            return Ok(done);
        }
        if left.is_zero() || !platform.pause(pause) {
            return Err(Refusal::Busy);
        }
        (left, pause) = (left.saturating_sub(pause), pause.saturating_mul(2).min(LONGEST_PAUSE));
    }
}

/// Keeps other crates from implementing a trait, which can then change.
#[allow(unreachable_pub, reason = "it is a bound of a public trait")]
pub trait Sealed {}

/// A pool, as the other pools of its budget see it. Only [`Pool`](crate::Pool) implements it.
pub trait Sibling: Sealed {
    /// Gives about `bytes` of idle memory back to the backend, and returns how much went. It waits for queued
    /// work only if `may_block`, and clears that if a wait times out.
    #[doc(hidden)]
    fn trim_for_sibling(&self, bytes: u64, may_block: &mut bool) -> u64;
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
