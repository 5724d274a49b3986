//! Serving requests in turn, once memory is short.
//!
//! Requests run side by side until one runs short while others have memory in transit. That one takes a ticket of
//! the budget, later requests wait behind it, and it tries again when it is alone. So each is served, or gets a true
//! out-of-memory, after the work that was ahead of it. One that must wait for the device leaves the queue meanwhile.

use crate::budget::Ticket;
use crate::deadline::Deadline;
use crate::pool::slow::waits::LastResort;
use crate::pool::slow::{Locked, Outcome, Parts, Reach, SlowPath, Stop, explain};
use crate::pool::stitch::views;
use crate::pool::supply::{pages, reclaim};
use crate::streams::StreamIndex;
use crate::{Backend, Error, Platform, Pressure, Refusal, Shortage};

/// Runs `attempt`, which takes `requested` bytes for `reuser`, until it succeeds or its failure is final. A request that
/// `is_hopeless` whatever other threads and the device do waits for nothing.
pub(crate) fn run_in_turn<B: Backend, P: Platform, T>(
    pool: &Parts<B, P>,
    state: Locked<P>,
    (requested, reuser): (u64, StreamIndex),
    deadline: &mut Deadline,
    is_hopeless: impl Fn() -> bool,
    mut attempt: impl FnMut(&mut SlowPath<B, P>) -> Outcome<T, B>,
) -> Result<T, Error<B::Error>> {
    let mut last_resort = LastResort::new(pool, &state, reuser, true);
    let (mut slow, mut may_ask) = (SlowPath::begin(pool, state, *deadline), true);
    loop {
        let mut stop = match try_in_turn(&mut slow, &is_hopeless, &mut attempt) {
            Ok(done) => return Ok(done),
            Err(stop) => stop,
        };
        let mut is_final = matches!(stop, Stop::Error(_));
        if !is_final {
            // A capture or a suspend need not wait for this request meanwhile, only for one of its waits.
            let grown = slow.grown;
            *deadline = slow.deadline;
            drop(slow);
            let waited =
                if is_hopeless() { Ok(false) } else { last_resort.wait(pool, reach(pool, &stop), deadline) };
            let waited = waited.map(|again| {
                again || core::mem::take(&mut may_ask) && pool.platform.relieve(Pressure::Exhausted)
            });
            slow = SlowPath::begin(pool, pool.lock(), *deadline);
            slow.grown = grown;
            match waited.map_err(Stop::Error).and_then(|again| Ok(again || free_addresses(&mut slow, &stop)?))
            {
                Ok(again) => is_final = !again,
                Err(error) => (stop, is_final) = (error, true),
            }
        }
        if is_final {
            give_back(&mut slow);
            return Err(explain(pool, stop, requested));
        }
    }
}

/// Runs `attempt` for a request that has another way out, and so waits for no work and asks the program for nothing.
/// `None` if memory is short.
pub(crate) fn try_once<B: Backend, P: Platform, T>(
    pool: &Parts<B, P>,
    state: Locked<P>,
    deadline: &mut Deadline,
    mut attempt: impl FnMut(&mut SlowPath<B, P>) -> Outcome<T, B>,
) -> Result<Option<T>, Error<B::Error>> {
    SlowPath::run(pool, state, deadline, |slow| match try_in_turn(slow, || false, &mut attempt) {
        Err(Stop::Short(_)) => {
            give_back(slow);
            Ok(None)
        }
        done => done.map(Some),
    })
}

fn reach<B: Backend, P: Platform>(pool: &Parts<B, P>, stop: &Stop<B::Error>) -> Reach {
    let is_own_limit = matches!(stop, Stop::Short(Shortage::Limit)) && pool.budgets().is_own_tighter();
    if is_own_limit { Reach::OwnBudget } else { Reach::Device }
}

/// Runs `attempt` until it succeeds, or fails for a reason other than what other threads have in transit.
fn try_in_turn<B: Backend, P: Platform, T>(
    slow: &mut SlowPath<B, P>,
    is_hopeless: impl Fn() -> bool,
    attempt: &mut impl FnMut(&mut SlowPath<B, P>) -> Outcome<T, B>,
) -> Outcome<T, B> {
    let (pool, mut ticket) = (slow.pool, None);
    if !slow.is_nested {
        // If they take too long this one may still find room, so it goes on.
        let _ = let_others_go_first(pool, &mut slow.deadline);
    }
    loop {
        slow.transit = Some(pool.budgets().device.begin_transit());
        let outcome = attempt(slow);
        let was_alone = slow.transit.take().is_some_and(|transit| transit.is_alone());
        if !matches!(outcome, Err(Stop::Short(_))) || was_alone || slow.is_nested || is_hopeless() {
            return outcome;
        }
        give_back(slow);
        let mut is_retry = ticket.is_some();
        slow.deadline.wait_until(&pool.platform, || {
            // A second failure pauses first, so that a run of them leaves others time to finish.
            let is_due = !core::mem::take(&mut is_retry) && is_first(pool, &mut ticket);
            (is_due && pool.budgets().device.is_quiet()).then_some(())
        })?;
    }
}

/// Gives back as much as the request has taken, so that an impossible one does not hoard the device.
fn give_back<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) {
    let grown = core::mem::take(&mut slow.grown);
    let mut state = slow.pool.lock();
    if !state.may_wait() {
        state.add_to_return(grown);
    }
    let is_running = state.ensure_running().is_ok();
    drop(state);
    if is_running {
        // The request has an error of its own to report.
        let _ = slow.without_blocking(|slow| reclaim::release_idle(slow, grown));
        pages::release_stranded(slow.pool);
    }
}

/// If addresses ran short, waits for the work on the kept views and gives them up. Returns whether there were any.
fn free_addresses<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stop: &Stop<B::Error>,
) -> Outcome<bool, B> {
    if !matches!(stop, Stop::Short(Shortage::Addresses)) || slow.pool.lock().ensure_running().is_err() {
        return Ok(false);
    }
    slow.waits_for_work = true;
    let any = views::give_up_all(slow);
    slow.waits_for_work = false;
    any
}

/// Waits for the requests that hold tickets. It takes one itself only if more keep coming, so that the queue can empty.
fn let_others_go_first<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    deadline: &mut Deadline,
) -> Result<(), Refusal> {
    let (ahead, mut ticket) = (pool.budgets().device.queue(), None);
    if ahead.is_empty() {
        return Ok(());
    }
    deadline.wait_until(&pool.platform, || {
        let queue = pool.budgets().device.queue();
        (queue.is_empty() || queue.start >= ahead.end && is_first(pool, &mut ticket)).then_some(())
    })
}

fn is_first<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    ticket: &mut Option<Ticket<'a, P::Lock>>,
) -> bool {
    *ticket = ticket.take().or_else(|| pool.budgets().device.take_ticket());
    ticket.as_ref().is_some_and(Ticket::is_first)
}
