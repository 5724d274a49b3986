//! Why a recorded run ran out of memory, and which allocators would have served its request.

mod explanation;

use couloir::Mode;

use crate::allocator::Allocator;
use crate::baseline::{Device, Policy};
use crate::holders::{self, Growth, Holdings};
use crate::replay::Stop;
use crate::trace::{Evidence, Failure, Trace};
pub use explanation::{Explanation, callers, owner_text};

const MIB: u64 = 1 << 20;

/// What the memory that the request lacked was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It was live.
    TooMuchLive,
    /// It was free, in pieces.
    Fragmented,
    /// It was freed, and queued work still used it.
    QueuedWork,
    /// It was free in the private pools of graphs.
    Graphs,
    /// Others held it, outside the allocator: at least this many bytes.
    Outside(u64),
    /// The device had it free, and the allocator did not take it.
    Capped,
}

/// The judgement of a [`Failure`].
#[derive(Debug)]
pub struct Verdict {
    /// What is judged. Its parts add up to no more than it says was held.
    pub failure: Failure,
    /// Why it failed.
    pub cause: Cause,
    /// The memory that the real allocator is known to have had within reach.
    pub capacity: u64,
    /// Whether couloir serves the request in that much.
    pub served: bool,
    /// Whether the model of PyTorch's expandable segments does, where the run could turn them on.
    pub served_by_expandable: bool,
    /// Who held memory then.
    pub holdings: Holdings,
}

/// What can be told of a trace without a search for the smallest device.
#[derive(Debug)]
pub struct Diagnosis {
    /// `None` if no request failed.
    pub verdict: Option<Verdict>,
    /// The holders at the peak.
    pub at_peak: Holdings,
    /// The holders that grow from step to step.
    pub growth: Vec<Growth>,
}

impl Diagnosis {
    /// Replays the trace as far as its failure, if it has one.
    pub fn new(trace: &Trace, npu_padding: bool) -> Result<Self, Stop> {
        Ok(Self {
            verdict: trace.failure.map(|failure| Verdict::new(trace, failure, npu_padding)).transpose()?,
            at_peak: holders::holdings(trace, trace.summary.peak_event + 1)?,
            growth: holders::growth(trace)?,
        })
    }
}

impl Verdict {
    fn new(trace: &Trace, failure: Failure, npu_padding: bool) -> Result<Self, Stop> {
        let failure = reconciled(failure);
        let Failure { bytes, held_bytes, peak_held_bytes, free_bytes, .. } = failure;
        // No allocator that was free to grow fails with this much left, so the device's figure was not its limit.
        let is_capped = free_bytes.is_some_and(|free| free / (20 * MIB) >= bytes.div_ceil(20 * MIB));
        let capacity = free_bytes
            .filter(|_| !is_capped)
            .map_or(held_bytes.max(peak_held_bytes), |free| held_bytes.saturating_add(free));
        let cause = cause(trace, &failure, capacity, is_capped);

        // The real allocator waits for queued work before it gives up, so this work could not be waited for.
        let may_fit =
            failure.is_replayed && cause != Cause::QueuedWork && trace.evidence != Evidence::Contradictory;
        let may_expand = trace.recorded.as_ref().is_some_and(|recorded| !recorded.is_expandable);
        let device = Device { limit: Some(capacity.max(peak_held_bytes)), npu_padding };
        let serves = |allocator| serves(allocator, trace, &failure, capacity);
        let served = may_fit && serves(Allocator::pool(Mode::Steady, device, &trace.summary)?)?;
        let served_by_expandable =
            may_fit && may_expand && serves(Allocator::model(Policy::TorchExpandable, device))?;
        let holdings = holders::holdings(trace, failure.event)?;
        let verdict = Self { failure, cause, capacity, served, served_by_expandable, holdings };
        // Every allocator rounds, so a device that is 99% full is full.
        let is_full = !served && !served_by_expandable && verdict.needed() >= capacity - capacity / 100;
        Ok(if cause == Cause::Fragmented && is_full {
            Self { cause: Cause::TooMuchLive, ..verdict }
        } else {
            verdict
        })
    }

    /// The bytes that had to be in memory together.
    pub fn needed(&self) -> u64 {
        let Failure { bytes, live_bytes, kept_bytes, pending_bytes, .. } = self.failure;
        [live_bytes, kept_bytes, pending_bytes].into_iter().fold(bytes, u64::saturating_add)
    }
}

/// Fills in what was held where the file does not say, and counts no byte as both pending and kept.
fn reconciled(failure: Failure) -> Failure {
    let Failure { live_bytes, kept_bytes, pending_bytes, held_bytes, .. } = failure;
    let in_use = live_bytes.saturating_add(kept_bytes).saturating_add(pending_bytes);
    let held_bytes = if held_bytes == 0 { in_use } else { held_bytes.max(live_bytes) };
    let kept_bytes = kept_bytes.min(held_bytes - live_bytes);
    Failure {
        held_bytes,
        kept_bytes,
        pending_bytes: pending_bytes.min(held_bytes - live_bytes - kept_bytes),
        ..failure
    }
}

fn cause(trace: &Trace, failure: &Failure, capacity: u64, is_capped: bool) -> Cause {
    let Failure { bytes, live_bytes, kept_bytes, pending_bytes, .. } = *failure;
    let Some(spare) = (capacity - live_bytes).checked_sub(bytes) else {
        let lacking = bytes - (capacity - live_bytes);
        let outside = outside(trace, failure, capacity);
        let is_outside = outside >= lacking.saturating_add(kept_bytes);
        return match (is_capped, is_outside) {
            (true, _) => Cause::Capped,
            (false, true) => Cause::Outside(outside),
            (false, false) => Cause::TooMuchLive,
        };
    };
    match kept_bytes + pending_bytes {
        unusable if unusable <= spare => Cause::Fragmented,
        _ if pending_bytes > kept_bytes => Cause::QueuedWork,
        _ => Cause::Graphs,
    }
}

/// The bytes that others can be blamed for: those that the allocator once had, or all that they hold if that is a
/// tenth of the device. Less is what the driver and its libraries always need.
fn outside(trace: &Trace, failure: &Failure, capacity: u64) -> u64 {
    let named = trace.recorded.iter().flat_map(|recorded| &recorded.others).map(|&(_, bytes)| bytes);
    let known = named.fold(failure.outside_bytes, u64::saturating_add);
    failure.peak_held_bytes.saturating_sub(capacity).max(if known >= capacity / 9 { known } else { 0 })
}

/// Whether an allocator gets as far as the failed request, and then holds that too in `capacity` bytes.
fn serves(mut allocator: Allocator, trace: &Trace, failure: &Failure, capacity: u64) -> Result<bool, Stop> {
    for (index, event) in (0..=failure.event).zip(trace.events()) {
        if index == failure.event && failure.peak_held_bytes > capacity {
            allocator.release_cache()?;
            allocator.set_limit(capacity);
        }
        if !allocator.apply(event?)? {
            return Ok(false);
        }
    }
    Ok(allocator.held_bytes() <= capacity)
}
