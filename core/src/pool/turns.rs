//! Serving requests in turn, once memory is short.
//!
//! Requests run side by side until one runs short while others have memory in transit. That one takes a ticket of
//! the budget, later requests wait behind it, and it tries again when it is alone. So each is served, or gets a true
//! out-of-memory, after the work that was ahead of it.

use super::parts::{Locked, Parts};
use super::slow::{Outcome, SlowPath, Stop, explain};
use super::{reclaim, supply};
use crate::budget::Ticket;
use crate::platform::Deadline;
use crate::{Backend, Error, Platform, Refusal};

/// Runs `attempt`, which takes `requested` bytes, until it succeeds or its failure is final. A request that is
/// `hopeless` whatever other threads do gets no second try.
pub(super) fn run_in_turn<B: Backend, P: Platform, T>(
    pool: &Parts<B, P>,
    state: Locked<P>,
    requested: u64,
    hopeless: impl Fn() -> bool,
    mut attempt: impl FnMut(&mut SlowPath<B, P>) -> Outcome<T, B>,
) -> Result<T, Error<B::Error>> {
    let mut slow = SlowPath::begin(pool, state, pool.deadline());
    if !slow.is_nested {
        // If they take too long this one may still find room, so it goes on.
        let _ = let_others_go_first(pool, &mut slow.deadline);
    }
    let mut ticket = None;
    loop {
        slow.transit = Some(pool.budget().begin_transit());
        let stop = match attempt(&mut slow) {
            Ok(done) => return Ok(done),
            Err(stop) => stop,
        };
        // What it took goes back, so that an impossible request does not hoard the device.
        let grown = core::mem::take(&mut slow.grown);
        let _ = slow.without_blocking(|slow| reclaim::release_idle(slow, grown));
        supply::release_stranded(pool);
        let was_alone = slow.transit.take().is_some_and(|transit| transit.is_alone());
        if matches!(stop, Stop::Error(_)) || was_alone || slow.is_nested || hopeless() {
            return Err(explain(pool, stop, requested));
        }
        let mut is_retry = ticket.is_some();
        slow.deadline.wait_until(&pool.platform, || {
            // A second failure pauses first, so that even a run of them ends with the deadline.
            let is_due = !core::mem::take(&mut is_retry) && is_first(pool, &mut ticket);
            (is_due && pool.budget().is_quiet()).then_some(())
        })?;
    }
}

/// Waits for the requests that hold tickets. It takes one itself only if more keep coming, so that the queue can empty.
fn let_others_go_first<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    deadline: &mut Deadline,
) -> Result<(), Refusal> {
    let (ahead, mut ticket) = (pool.budget().queue(), None);
    if ahead.is_empty() {
        return Ok(());
    }
    deadline.wait_until(&pool.platform, || {
        let queue = pool.budget().queue();
        (queue.is_empty() || queue.start >= ahead.end && is_first(pool, &mut ticket)).then_some(())
    })
}

fn is_first<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    ticket: &mut Option<Ticket<'a, P::Lock>>,
) -> bool {
    *ticket = ticket.take().or_else(|| pool.budget().take_ticket());
    ticket.as_ref().is_some_and(Ticket::is_first)
}
