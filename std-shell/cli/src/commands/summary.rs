//! What `couloir replay` prints, for people and as JSON.

use std::fmt;

use couloir::{Stats, format_size as size};
use couloir_cli::baseline::{Device, Outcome, Policy, STREAM_CAVEAT};
use couloir_cli::trace::{Evidence, Trace};
use couloir_cli::verdict::{Diagnosis, Explanation};
use couloir_cli::words::{count, counted, percent, printable};
use serde_json::{Map, json};

pub(super) struct Pass {
    pub(super) driver_calls: u64,
    pub(super) host_waits: u64,
    pub(super) seconds: f64,
}

pub(super) struct Replay<'a> {
    pub(super) trace: &'a Trace,
    pub(super) backend: &'static str,
    pub(super) mode: &'static str,
    pub(super) device: Device,
    pub(super) stats: Stats,
    pub(super) peak_resident_bytes: Option<u64>,
    pub(super) verified: bool,
    pub(super) error: Option<&'a str>,
    pub(super) passes: Vec<Pass>,
    pub(super) baselines: Vec<(Policy, Outcome)>,
    pub(super) diagnosis: Diagnosis,
}

impl Replay<'_> {
    pub(super) fn json(&self) -> String {
        let Self { trace, stats, .. } = self;
        let efficiency =
            |held: Option<u64>| held.map(|held| trace.summary.peak_live_bytes as f64 / held as f64);
        let baseline = |&(policy, Outcome { peak_held_bytes, driver_calls, retries }): &(Policy, Outcome)| {
            let figures = json!({
                "peak_held_bytes": peak_held_bytes,
                "efficiency": efficiency(peak_held_bytes),
                "driver_calls": driver_calls,
                "retries": retries,
            });
            (policy.key().to_owned(), figures)
        };
        let pass = |pass: &Pass| json!({ "driver_calls": pass.driver_calls, "host_waits": pass.host_waits, "seconds": pass.seconds });
        let snapshot = trace.recorded.as_ref().map(|recorded| {
            json!({
                "device": recorded.device,
                "peak_reserved_bytes": recorded.peak_reserved_bytes,
                "inherited_blocks": recorded.inherited_blocks,
            })
        });
        let failed_request = self.diagnosis.verdict.as_ref().map(|verdict| {
            json!({ "bytes": verdict.failure.bytes, "live_bytes": verdict.failure.live_bytes, "served": verdict.served })
        });
        let object = json!({
            "version": 1,
            "trace": trace.name,
            "warnings": trace.warnings,
            "events": trace.summary.events,
            "steps": trace.summary.steps,
            "streams": trace.summary.streams,
            "allocated_bytes": trace.summary.allocated_bytes,
            "backend": self.backend,
            "mode": self.mode,
            "limit_bytes": self.device.limit,
            "npu_padding": self.device.npu_padding,
            "completed": self.error.is_none(),
            "error": self.error,
            "verified": self.verified,
            "peak_live_bytes": trace.summary.peak_live_bytes,
            "peak_held_bytes": stats.peak_held_bytes,
            "peak_resident_bytes": self.peak_resident_bytes,
            "efficiency": efficiency(self.peak_held()),
            "driver_calls": stats.driver_calls,
            "moved_bytes": stats.moved_bytes,
            "stitched_bytes": stats.stitched_bytes,
            "host_waits": stats.host_waits,
            "seconds": self.seconds(),
            "passes": self.passes.iter().map(pass).collect::<Vec<_>>(),
            "baselines": self.baselines.iter().map(baseline).collect::<Map<_, _>>(),
            "snapshot": snapshot,
            "failed_request": failed_request,
        });
        format!("{object:#}\n")
    }

    fn peak_held(&self) -> Option<u64> {
        self.error.is_none().then_some(self.stats.peak_held_bytes)
    }

    fn seconds(&self) -> f64 {
        self.passes.iter().map(|pass| pass.seconds).sum()
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, cells: [String; 3]| {
            let [held, efficiency, calls] = cells;
            writeln!(f, "{}", format!("{name:<29}{held:>14}{efficiency:>12}{calls:>14}").trim_end())
        };
        let figures = |live: u64, held: Option<u64>, calls: String, otherwise: &str| match held {
            Some(held) => [size(held), percent(live, held), calls],
            None => [otherwise.to_owned(), String::new(), String::new()],
        };
        let live = self.trace.summary.peak_live_bytes;
        row("", ["peak held", "efficiency", "driver calls"].map(str::to_owned))?;
        let cause = if self.stats.failures > 0 { "out of memory" } else { "failed" };
        let ours = figures(live, self.peak_held(), count(self.stats.driver_calls), cause);
        row(&format!("couloir ({}, {})", self.backend, self.mode), ours)?;
        for (policy, outcome) in &self.baselines {
            let theirs = figures(live, outcome.peak_held_bytes, count(outcome.driver_calls), "out of memory");
            row(&format!("{} (model)", policy.title()), theirs)?;
        }
        self.trace.recorded.iter().try_for_each(|recorded| {
            let held = Some(recorded.peak_reserved_bytes).filter(|&held| held > 0);
            row(
                "Real allocator (recorded)",
                figures(recorded.peak_live_bytes, held, String::new(), "unknown"),
            )
        })
    }
}

impl fmt::Display for Replay<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { trace, stats, .. } = self;
        let (summary, explanation) = (&trace.summary, Explanation::new(trace, &self.diagnosis).to_string());
        if !explanation.is_empty() {
            writeln!(f, "{explanation}")?;
        }
        let (events, steps) = (counted(summary.events, "event"), counted(summary.steps, "step"));
        writeln!(
            f,
            "{}: {events}, {steps}, {}",
            printable(&trace.name),
            counted(summary.streams.into(), "stream")
        )?;
        let moment =
            if trace.evidence == Evidence::FinalState && trace.failure.is_none() { "final" } else { "peak" };
        write!(f, "{moment} live {}", size(summary.peak_live_bytes))?;
        if trace.failure.is_some_and(|failure| failure.is_replayed && failure.event == summary.peak_event) {
            write!(f, " with the failed request")?;
        }
        self.device.limit.map_or(Ok(()), |limit| write!(f, ", limit {}", size(limit)))?;
        writeln!(f, "{}\n", if self.device.npu_padding { ", with the NPU's 32-byte pad" } else { "" })?;
        self.table(f)?;

        writeln!(f)?;
        let stitched = Some(("stitched", stats.stitched_bytes)).filter(|&(_, bytes)| bytes > 0);
        for (verb, bytes) in stitched.into_iter().chain([("moved", stats.moved_bytes)]) {
            let share = percent(bytes, stats.cumulative_bytes);
            writeln!(f, "{verb:<10}{} of idle pages, {share} of the bytes allocated", size(bytes))?;
        }
        writeln!(f, "waits     {} on the host", count(stats.host_waits))?;
        if let [_, .., last] = &self.passes[..] {
            writeln!(
                f,
                "passes    {}, the last with {}",
                self.passes.len(),
                counted(last.driver_calls, "driver call")
            )?;
        }
        self.peak_resident_bytes.map_or(Ok(()), |bytes| writeln!(f, "resident  {} at most", size(bytes)))?;
        if self.verified {
            let result = if self.backend == "dry" { "none overlapped" } else { "all kept their contents" };
            writeln!(f, "verified  {}, {result}", counted(stats.allocations, "block"))?;
        }
        writeln!(f, "time      {:.3} s", self.seconds())?;
        if summary.uses > 0 && summary.streams > 1 && self.device.limit.is_none() {
            writeln!(f, "\n{STREAM_CAVEAT} Compare them with --limit.")?;
        }
        Ok(())
    }
}
