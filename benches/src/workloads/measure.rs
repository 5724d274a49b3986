//! couloir's default beside the model of expandable segments, on the dry backend with Ascend's padding.

use couloir::{Mode, Stats};
use couloir_cli::baseline::{Device, Model, Policy};
use couloir_cli::replay::Driver;
use couloir_cli::trace::{Event, Summary};

const MIB: u64 = 1 << 20;

/// The peak held, and the driver calls.
type Run = (u64, u64);

/// What became of one trace. A *snug* device has 1.03 times the peak of the live bytes, and 8 MiB.
#[derive(Debug)]
pub struct Figures {
    /// The peak of the live bytes.
    pub live: u64,
    /// couloir with no limit.
    pub ours: Run,
    /// Expandable segments with no limit.
    pub theirs: Run,
    /// couloir's host waits with no limit.
    pub waits: u64,
    /// couloir's calls on a snug device, if it completes.
    pub our_snug_calls: Option<u64>,
    /// Those of expandable segments.
    pub their_snug_calls: Option<u64>,
    /// couloir fails on a snug device, and on the smallest that is enough for expandable segments.
    pub needs_more: bool,
}

/// Replays `events` on both.
#[must_use]
pub fn measure(events: &[Event], summary: &Summary) -> Figures {
    let live = summary.peak_live_bytes;
    let [roomy, snug] =
        [None, Some(live + live * 3 / 100 + 8 * MIB)].map(|limit| Device { limit, npu_padding: true });
    let ours = |device| -> Option<Stats> {
        let mut driver = Driver::dry(Mode::Steady, device, summary).ok()?;
        events.iter().try_for_each(|&event| driver.apply(event)).ok().map(|()| driver.stats())
    };
    let theirs = |device| -> Option<Run> {
        let mut model = Model::new(Policy::TorchExpandable, device);
        events.iter().try_for_each(|&event| model.apply(event)).ok()?;
        Some((model.outcome().peak_held_bytes?, model.outcome().driver_calls))
    };
    let (stats, their_run) = (ours(roomy).expect("room"), theirs(roomy).expect("room"));
    let our_snug_calls = ours(snug).map(|stats| stats.driver_calls);
    let limited = |limit| Device { limit: Some(limit), ..roomy };
    let needs_more = our_snug_calls.is_none() && {
        let (mut fails, mut completes) = (live - 1, their_run.0);
        while completes - fails > 2 * MIB {
            let limit = fails.midpoint(completes);
            *if theirs(limited(limit)).is_some() { &mut completes } else { &mut fails } = limit;
        }
        Some(completes) <= snug.limit || ours(limited(completes)).is_none()
    };
    Figures {
        needs_more,
        live,
        ours: (stats.peak_held_bytes, stats.driver_calls),
        theirs: their_run,
        waits: stats.host_waits,
        our_snug_calls,
        their_snug_calls: theirs(snug).map(|(_, calls)| calls),
    }
}

impl Figures {
    /// The promises that couloir has broken, on a trace with one stream.
    #[must_use]
    pub fn losses(&self) -> Vec<&'static str> {
        let ((held, calls), (their_held, their_calls)) = (self.ours, self.theirs);
        let promises = [
            (self.our_snug_calls.is_some(), "a snug device is enough"),
            (calls <= 2 * their_calls + 5000, "at most twice the calls, and 5,000"),
            (held <= their_held + their_held / 50, "at most 2% more held"),
            (!self.needs_more, "no larger a device"),
            (self.waits == 0, "no waits with room"),
        ];
        promises.into_iter().filter(|&(is_kept, _)| !is_kept).map(|(_, promise)| promise).collect()
    }
}
