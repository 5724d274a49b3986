//! What the pools of one budget ask of each other.
#![allow(unreachable_pub, reason = "a public trait's bound and hidden methods name these")]

use crate::deadline::Deadline;

/// Keeps other crates from implementing a trait, which can then change.
pub trait Sealed {}

/// A pool, as the other pools of its budget see it. Only [`Pool`](crate::Pool) implements it.
pub trait Sibling: Sealed {
    /// Gives about `bytes` of idle memory whose work has finished back to the backend, and returns how much went.
    #[doc(hidden)]
    fn trim_for_sibling(&self, bytes: u64) -> u64;

    /// Takes one stage of a sibling's wait for memory.
    #[doc(hidden)]
    fn wait_for_sibling(&self, stage: Stage, deadline: &mut Deadline) -> Waited;

    /// Gives back what the budget holds above a limit that has been lowered, as far as this pool has it idle. Unless it
    /// `waits`, memory whose work is unfinished stays for later requests to give back.
    #[doc(hidden)]
    fn obey_limit(&self, waits: bool);
}

/// What a request that would otherwise run out of memory waits for, cheapest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The other streams of its pool that freed memory is waiting for, for a slice of time each.
    OtherStreams,
    /// Its own stream too, and those of its siblings.
    AllStreams,
    /// Those that were passed over so far, because they have outlasted a slice before.
    SlowStreams,
    /// A grace period.
    Device,
    /// A grace period for the latest frees of other threads too.
    LatestFrees,
}

/// What came of a wait.
#[derive(Clone, Copy, Default)]
pub struct Waited {
    /// Some work has finished, so memory may have come free.
    pub(crate) has_advanced: bool,
    /// Some has not finished in its slice of time.
    pub(crate) is_stalled: bool,
}

impl Waited {
    pub(crate) fn join(&mut self, other: Self) {
        self.has_advanced |= other.has_advanced;
        self.is_stalled |= other.is_stalled;
    }
}
