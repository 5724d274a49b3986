//! What a pool needs from its surroundings, apart from memory.

use core::time::Duration;

use lock_api::RawMutex;

use crate::deadline::{self, Awaited};
use crate::{Budget, Inspector, Sibling, Stream};

/// A pool's lock, budget, siblings and observer. [`Standalone`] is ready-made.
///
/// Only the two calls for its budgets are ever made with a lock held.
#[allow(unused_variables)]
pub trait Platform {
    /// The lock of the pool and of its budget.
    type Lock: RawMutex;

    /// The budget that the pool draws on.
    fn budget(&self) -> &Budget<Self::Lock>;

    /// The budget of all the pools of its device, which bounds it as well.
    fn device_budget(&self) -> &Budget<Self::Lock> {
        self.budget()
    }

    /// Calls `visit` on each other pool that draws on either budget.
    fn for_each_sibling(&self, visit: &mut dyn FnMut(&dyn Sibling)) {}

    /// Asks the program to give up memory that it can spare: by freeing blocks, or what it holds outside the pool.
    /// Returns whether any went, in which case the request tries again. It may call any pool.
    fn relieve(&self, pressure: Pressure) -> bool {
        false
    }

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

    /// A number that no other running thread has, or 0 where threads cannot be told apart.
    fn thread(&self) -> usize {
        0
    }

    /// Hears, once for a call, that it has been waiting for `what` for a long `time`, and goes on waiting.
    fn note_long_wait(&self, what: Awaited, time: Duration) {}

    /// Notes that the calling thread begins to call the backend of one of this budget's pools. Returns whether it
    /// already was, as when a backend allocates: the inner call must then not wait for the outer one.
    fn enter_slow_path(&self) -> bool {
        false
    }

    /// Undoes the calling thread's latest [`enter_slow_path`](Self::enter_slow_path).
    fn leave_slow_path(&self) {}

    /// Receives each event while the pool is [observed](crate::Pool::observe).
    fn emit(&self, event: Event) {}

    /// What the pool looks for memory bugs with, if it is to. The answer must never change.
    #[inline(always)]
    fn inspector(&self) -> Option<&dyn Inspector> {
        None
    }
}

/// How badly a request needs memory; see [`Platform::relieve`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pressure {
    /// Nothing that the pool has ready fits, so it may be about to grow. Give up only what costs nothing.
    Growing,
    /// The pool has tried everything else, and is about to report out-of-memory.
    Exhausted,
}

impl<P: Platform> deadline::Clock for P {
    fn now(&self) -> Duration {
        Platform::now(self)
    }

    fn pause(&self, time: Duration) -> bool {
        Platform::pause(self, time)
    }

    fn note_long_wait(&self, what: Awaited, time: Duration) {
        Platform::note_long_wait(self, what, time);
    }
}

/// The [`Platform`] of a pool that has its budget to itself, under the lock `L`.
pub struct Standalone<L: RawMutex>(Budget<L>);

impl<L: RawMutex> Standalone<L> {
    /// A platform whose pool may hold `limit` bytes.
    #[must_use]
    pub const fn new(limit: Option<u64>) -> Self {
        Self(Budget::new(limit))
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
