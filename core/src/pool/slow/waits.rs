//! Blocking the host: for a grace period, where the caller asked for it, and rather than run out of memory.

use super::fences;
use super::parts::{Parts, Reach};
use super::path::{Outcome, SlowPath, Stop};
use crate::deadline::Deadline;
use crate::pool::state::{Phase, State};
use crate::sibling::{Stage, Waited};
use crate::streams::{Name, StreamIndex, Streams};
use crate::{Backend, Capabilities, Error, Platform, Refusal};

/// Other threads can free memory for ever, so a request waits for all of it only this often.
const MOST_ROUNDS: u32 = 4;

/// A grace period: waits for all the work of the device, that of streams unknown to the pool included. What owners had
/// freed, and the sets that had been abandoned, are then anybody's.
pub(crate) fn wait_for_device<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<(), B> {
    let (pool, mut state) = (slow.pool, slow.pool.lock());
    state.ensure_may_wait()?;
    let (grace, indices) = (state.streams_mut().begin_grace(), state.streams().indices());
    // A framework's stream may have been destroyed, unless its fence is already there.
    let is_any_wanted = !state.has_undeclared_uses();
    drop(state);
    for stream in indices {
        if !pool.lock().streams().is_owner(stream) {
            fences::wait_for_stream(slow, stream, |streams| is_any_wanted || streams.is_awaited(stream))?;
        }
    }
    fences::quiesce(pool, pool.lock())?;
    Ok(pool.lock().end_grace(grace)?)
}

/// Blocks until the work so far of a stream or an owner has finished.
pub(crate) fn wait_for<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    stream: StreamIndex,
) -> Outcome<(), B> {
    let state = slow.pool.lock();
    let (is_owner, is_awaited) = (state.streams().is_owner(stream), state.streams().is_awaited(stream));
    let is_fenced = is_awaited && state.has_undeclared_uses();
    drop(state);
    if is_owner {
        return wait_for_device(slow);
    }
    fences::wait_for_stream(slow, stream, |streams| !is_fenced || streams.is_awaited(stream))
}

/// Blocks until the work of each stream and owner that `is_wanted` has finished.
pub(crate) fn wait_for_each<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    is_wanted: impl Fn(&State, StreamIndex) -> bool,
) -> Outcome<(), B> {
    let pool = slow.pool;
    let indices = pool.lock().streams().indices();
    indices.filter(|&stream| is_wanted(&pool.lock(), stream)).try_for_each(|stream| wait_for(slow, stream))
}

/// Blocks until the work that `name` stands for has finished. A stream that the pool does not know is waited for only if
/// `even_unknown`, and stays unknown.
pub(crate) fn synchronize<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    name: Name,
    even_unknown: bool,
    deadline: &mut Deadline,
) -> Result<(), Error<B::Error>> {
    let state = pool.lock_started()?;
    state.ensure_open()?;
    let known = state.streams().find(name);
    if known.is_none() && !(even_unknown && state.can(Capabilities::FENCES)) {
        return Ok(());
    }
    state.ensure_may_wait()?;
    SlowPath::run(pool, state, deadline, |slow| match (name, known) {
        (Name::Owner(_), _) => wait_for_device(slow),
        (Name::Stream(_), Some(stream)) => fences::wait_for_stream(slow, stream, |_| true),
        (Name::Stream(handle), None) => fences::wait_for_unknown(slow, handle),
    })
}

/// Whether only a grace period can free some of the pool's memory.
pub(crate) fn needs_grace(state: &State) -> bool {
    let streams = state.streams();
    state.sets().any_abandoned()
        || streams.indices().any(|stream| streams.is_owner(stream) && streams.is_awaited(stream))
}

/// The waits of a request that has tried everything else.
///
/// It holds no claim and no turn meanwhile, since the work may be waiting for another thread of the program. Nor does it
/// block on one stream while another could do.
pub(crate) struct LastResort {
    reuser: StreamIndex,
    stage: Stage,
    round: Waited,
    rounds_left: u32,
    /// Whether it tries once more when there is nothing left to wait for.
    has_last_try: bool,
}

impl LastResort {
    pub(crate) fn new<B: Backend, P: Platform>(
        pool: &Parts<B, P>,
        state: &State,
        reuser: StreamIndex,
        includes_siblings: bool,
    ) -> Self {
        let (stage, round) = (Stage::OtherStreams, Waited::default());
        let siblings_hold = includes_siblings && pool.budgets().device.held() > state.pages().held_bytes();
        let may_be_pending = siblings_hold || state.pending_bytes() > 0 || state.sets().any_abandoned();
        let has_last_try = may_be_pending && state.can(Capabilities::FENCES);
        Self { reuser, stage, round, rounds_left: MOST_ROUNDS, has_last_try }
    }

    /// Waits until it is worth trying again, or returns `false`.
    pub(crate) fn wait<B: Backend, P: Platform>(
        &mut self,
        pool: &Parts<B, P>,
        reach: Reach,
        deadline: &mut Deadline,
    ) -> Result<bool, Error<B::Error>> {
        while self.rounds_left > 0 && deadline.may_block() && pool.lock().may_wait() {
            let stage = self.stage;
            let mut waited = take_stage(pool, stage, self.reuser, deadline)?;
            if stage > Stage::OtherStreams {
                pool.for_each_sibling(reach, |sibling| {
                    waited.join(sibling.wait_for_sibling(stage, deadline))
                });
            }
            self.round.join(waited);
            let Waited { has_advanced, is_stalled } = self.round;
            self.stage = match stage {
                Stage::OtherStreams => Stage::AllStreams,
                Stage::AllStreams => Stage::SlowStreams,
                // A grace period would not end before that stream does.
                Stage::SlowStreams if !is_stalled => Stage::Device,
                Stage::Device => Stage::LatestFrees,
                _ => {
                    self.rounds_left = if has_advanced || is_stalled { self.rounds_left } else { 1 };
                    self.rounds_left -= u32::from(!is_stalled);
                    self.round = Waited::default();
                    Stage::OtherStreams
                }
            };
            // During a stall, other threads and processes may have freed enough.
            if waited.has_advanced || waited.is_stalled {
                return Ok(true);
            }
        }
        // Another thread may have seen the work finish since the request last tried, and left nothing to wait for.
        Ok(core::mem::take(&mut self.has_last_try))
    }
}

/// Takes one stage of waiting in this pool, for a request of `reuser`.
pub(crate) fn take_stage<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    stage: Stage,
    reuser: StreamIndex,
    deadline: &mut Deadline,
) -> Result<Waited, Error<B::Error>> {
    let (thread, mut state) = (pool.platform.thread(), pool.lock());
    if state.phase() != Phase::Running || !state.may_wait() {
        return Ok(Waited::default());
    }
    state.release_latest_of_thread(thread);
    let is_due = match stage {
        Stage::OtherStreams | Stage::AllStreams | Stage::SlowStreams => state.streams().most_awaited() > 0,
        Stage::Device => needs_grace(&state),
        Stage::LatestFrees => state.release_latest_frees(),
    };
    if !is_due {
        return Ok(Waited::default());
    }
    SlowPath::run(pool, state, deadline, |slow| match stage {
        Stage::OtherStreams => {
            fences::wait_a_while(slow, |streams, one| one != reuser && !streams.is_slow(one))
        }
        Stage::AllStreams => fences::wait_a_while(slow, |streams, one| !streams.is_slow(one)),
        Stage::SlowStreams => fences::wait_a_while(slow, Streams::is_slow),
        Stage::Device | Stage::LatestFrees => {
            Ok(Waited { has_advanced: has_finished(wait_for_device(slow))?, is_stalled: false })
        }
    })
}

/// Whether a wait has seen its work finish. The caller's deadline, or a capture, may have cut it short.
pub(crate) fn has_finished<E>(waited: Result<(), Stop<E>>) -> Result<bool, Stop<E>> {
    match waited {
        Err(Stop::Error(Error::Refused(Refusal::TimedOut | Refusal::Capturing))) => Ok(false),
        waited => waited.map(|()| true),
    }
}
