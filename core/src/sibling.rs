//! What the pools of one device, or one budget, ask of each other.
#![allow(unreachable_pub, reason = "a public trait's bound names these")]

use crate::Refusal;
use crate::deadline::Deadline;

/// A pool, as the other pools of its device see it. Only [`Pool`](crate::Pool) implements it.
pub trait Sibling: Requests {}

/// Other crates cannot name this trait, so it can change.
pub trait Requests {
    /// The address of its own budget.
    fn budget_address(&self) -> *const ();

    /// Gives about `bytes` of idle memory whose work has finished back to the backend, and returns how much went.
    fn trim_for_sibling(&self, bytes: u64) -> u64;

    /// Takes one stage of a sibling's wait for memory.
    fn wait_for_sibling(&self, stage: Stage, deadline: &mut Deadline) -> Waited;

    /// See [`Pool::obey_limit`](crate::Pool::obey_limit).
    fn obey_limit_for_sibling(&self);

    /// Does what it cannot do once a capture has begun, ahead of one that may allocate from it.
    fn prepare_for_capture(&self, deadline: &mut Deadline);

    /// Gives up idle memory that a sibling's capture may need.
    fn make_way_for_capture(&self);

    /// Returns once the slow paths that it has under way are over.
    fn wait_until_quiet(&self, deadline: &mut Deadline) -> Result<(), Refusal>;

    /// Does what a capture has put off.
    fn catch_up_after_capture(&self);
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
