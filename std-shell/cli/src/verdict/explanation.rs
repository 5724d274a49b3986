//! A diagnosis in words, for the terminal and for the top of the report.

use std::fmt;

use couloir::format_size as size;

use super::{Cause, Diagnosis, MIB, Verdict};
use crate::holders::{Holdings, Owner};
use crate::trace::{Evidence, Failure, Frame, Trace};
use crate::words::{counted, percent, printable};

/// Sentences of plain text.
#[derive(Debug, Default)]
pub struct Explanation {
    /// The answer. A run that did not fail has none here, nor has a file that cannot be trusted.
    pub headline: Option<String>,
    /// What it rests on. These quote names from the file.
    pub facts: Vec<String>,
    /// What to do. These quote nothing, and have code between backticks.
    pub advice: Vec<String>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.headline.iter().try_for_each(|headline| writeln!(f, "{headline}"))?;
        self.facts.iter().try_for_each(|fact| writeln!(f, "  {}", printable(fact)))?;
        if !self.advice.is_empty() {
            writeln!(f, "What to do:")?;
        }
        self.advice.iter().try_for_each(|advice| writeln!(f, "  {advice}"))
    }
}

impl Explanation {
    /// Says what the diagnosis of a trace found.
    pub fn new(trace: &Trace, diagnosis: &Diagnosis) -> Self {
        let mut explanation = Self::default();
        match (trace.evidence, &diagnosis.verdict) {
            (Evidence::Contradictory, _) => return explanation,
            (_, Some(verdict)) => {
                explanation.headline = Some(format!("Out of memory because {}.", reason(verdict)));
                explanation.describe_failure(trace, verdict);
                explanation.advise(trace, verdict);
            }
            (Evidence::FinalState, None) => explanation.describe_final_state(trace, &diagnosis.at_peak),
            (Evidence::History, None) => {}
        }
        explanation.describe_others(trace);
        explanation.describe_growth(trace, diagnosis);
        explanation
    }

    fn describe_final_state(&mut self, trace: &Trace, holdings: &Holdings) {
        let reserved = trace.recorded.as_ref().map_or(0, |recorded| recorded.peak_reserved_bytes);
        self.headline = Some(format!(
            "This dump shows a final state and not a peak: {} was live in {}, of {} reserved.",
            size(holdings.live_bytes),
            counted(holdings.blocks, "block"),
            size(reserved),
        ));
        self.describe_holder(trace, holdings);
    }

    fn describe_failure(&mut self, trace: &Trace, verdict: &Verdict) {
        let Failure { bytes, origin, live_bytes, kept_bytes, pending_bytes, held_bytes, .. } =
            verdict.failure;
        let from = if origin == 0 { String::new() } else { format!(", in {},", origin_text(trace, origin)) };
        let parts = [("kept by graphs", kept_bytes), ("in use by queued work", pending_bytes)];
        let parts = parts.into_iter().filter(|&(_, bytes)| bytes > 0);
        let parts: String = parts.map(|(name, bytes)| format!(" and {} {name}", size(bytes))).collect();
        self.facts.push(format!(
            "A request for {}{from} failed with {} live{parts}.",
            size(bytes),
            size(live_bytes)
        ));
        self.facts.push(match verdict.failure.free_bytes {
            Some(free) => {
                format!("The allocator held {}, and {} more was free.", size(held_bytes), size(free))
            }
            None => format!(
                "The allocator held {}. The file does not say how much more was free.",
                size(held_bytes)
            ),
        });
        self.describe_holder(trace, &verdict.holdings);
        let Failure { earlier, later, .. } = verdict.failure;
        if earlier > 0 {
            self.facts.push(format!("{} had failed before this one.", counted(earlier, "request")));
        }
        if later > 0 {
            self.facts.push(format!("The run went on, and allocated {} after it.", counted(later, "block")));
        }
    }

    fn describe_holder(&mut self, trace: &Trace, holdings: &Holdings) {
        self.facts.extend(holdings.holders.first().map(|holder| {
            let (owner, share) =
                (owner_text(trace, holder.owner), percent(holder.bytes, holdings.live_bytes));
            let blocks = counted(holder.blocks, "block");
            format!(
                "The largest holder was {owner}: {} in {blocks}, {share} of what was live.",
                size(holder.bytes)
            )
        }));
    }

    fn describe_others(&mut self, trace: &Trace) {
        let others = trace.recorded.iter().flat_map(|recorded| &recorded.others).take(4);
        let others: Vec<_> = others.map(|(name, bytes)| format!("{name} {}", size(*bytes))).collect();
        if !others.is_empty() {
            self.facts.push(format!(
                "Outside the allocator, the largest holders had up to: {}.",
                others.join(", ")
            ));
        }
    }

    fn describe_growth(&mut self, trace: &Trace, diagnosis: &Diagnosis) {
        // The table of growth has them all. The opening names those that would fill the device in a long run.
        let is_notable = |gain: u64| gain >= trace.summary.peak_live_bytes / 10_000;
        let notable = diagnosis.growth.iter().filter(|growth| is_notable(growth.gained / growth.steps));
        let count = self.facts.len();
        self.facts.extend(notable.take(3).map(|growth| {
            let (owner, gain) = (owner_text(trace, growth.owner), size(growth.gained / growth.steps));
            format!(
                "Memory held by {owner} grew by {gain} a step, {} in a row.",
                counted(growth.steps, "step")
            )
        }));
        if self.facts.len() > count {
            let advice = "Unless that growth is a cache that is meant to fill, it is a leak, which no allocator cures. \
                Look for a list or a running sum that keeps tensors from each step.";
            self.advice.insert(0, advice.to_owned());
        }
    }

    fn advise(&mut self, trace: &Trace, verdict: &Verdict) {
        let Verdict { failure, capacity, served, served_by_expandable, .. } = *verdict;
        let mut say = |advice: &str| self.advice.push(advice.to_owned());
        if served_by_expandable {
            let is_npu = trace.recorded.as_ref().is_some_and(|recorded| recorded.is_npu);
            let (kind, or) =
                if is_npu { ("NPU", "") } else { ("CUDA", " (on Ascend, `PYTORCH_NPU_ALLOC_CONF`)") };
            say(&format!(
                "Expandable segments, as modelled, would have served the request, and need nothing installed: \
                set `PYTORCH_{kind}_ALLOC_CONF=expandable_segments:True`{or}."
            ));
        }
        match (served, &trace.recorded) {
            (false, _) => {}
            (true, None) => say(
                "A pool that stitches pages serves the request. `couloir doctor` says whether this driver can.",
            ),
            (true, Some(recorded)) => {
                let comparison = match (served_by_expandable, recorded.is_expandable) {
                    (true, _) => " too",
                    (false, true) => ", where the expandable segments that were in use did not",
                    (false, false) => ", where expandable segments would not",
                };
                say(&format!(
                    "couloir would have served it{comparison}. It runs on Ascend: call `couloir.torch_npu.install()` first."
                ));
            }
        }
        let spare = capacity.saturating_sub(verdict.needed());
        if served || served_by_expandable {
            let risk = if spare < (capacity / 50).max(2 * MIB) { "only " } else { "" };
            return say(&format!(
                "That leaves {risk}{} for whatever the run needs next, which the file cannot show.",
                size(spare)
            ));
        }
        const LESS: &str = "use a smaller batch or shorter sequences, recompute activations, or shard or offload the largest holders";
        let lacking = size(verdict.needed().saturating_sub(capacity));
        match verdict.cause {
            Cause::TooMuchLive if failure.bytes > capacity && failure.free_bytes.is_some() => {
                say(
                    "The request alone is more than that, so no allocator can serve it. Check the shapes where it is made.",
                );
            }
            Cause::TooMuchLive if failure.free_bytes.is_none() || verdict.needed() <= capacity => {
                say(&format!("Another allocator is unlikely to help: {LESS}."))
            }
            Cause::TooMuchLive => {
                say(&format!("No allocator can serve this. Keep at least {lacking} less live: {LESS}."))
            }
            Cause::Fragmented => say(&format!(
                "Neither couloir nor expandable segments would have served it, since live blocks touch too many pages: {LESS}."
            )),
            Cause::QueuedWork => say(
                "No allocator may reuse that memory sooner. Wait for the other streams before this request, or before a capture \
                that it is part of, or order them with events in place of `record_stream`.",
            ),
            Cause::Graphs => say(
                "A graph or a `MemPool` keeps its freed temporaries under any allocator. Capture fewer graphs, the largest first \
                and all into one pool, and delete those that are no longer used.",
            ),
            Cause::Outside(_) => say(
                "No allocator can take that back. See who has it with `npu-smi info`: another process, HCCL's buffers \
                (`HCCL_BUFFSIZE`), operators' workspaces, or other pools of this process.",
            ),
            Cause::Capped => say(
                "No allocator gets past a cap. Raise or remove `set_per_process_memory_fraction`, or see with `npu-smi info` \
                whether another process took the memory for a moment.",
            ),
        }
        if verdict.cause == Cause::TooMuchLive && failure.free_bytes.is_some() && trace.recorded.is_some() {
            say(&format!(
                "If the device has much more than {}, the rest was held outside the allocator: `npu-smi info` shows by which process.",
                size(capacity)
            ));
        }
    }
}

fn reason(verdict: &Verdict) -> String {
    let Failure { bytes, live_bytes, kept_bytes, pending_bytes, free_bytes, .. } = verdict.failure;
    let [request, needed, capacity] = [bytes, verdict.needed(), verdict.capacity].map(size);
    let lacking = size(verdict.needed().saturating_sub(verdict.capacity));
    match verdict.cause {
        Cause::TooMuchLive if verdict.needed() <= verdict.capacity => {
            format!(
                "too much was live: the run needed {needed} of the {capacity} that it could have, and rounding takes the rest"
            )
        }
        Cause::TooMuchLive if free_bytes.is_none() => {
            format!("too much was live: the run needed {needed}, up to {lacking} more than it could have")
        }
        Cause::TooMuchLive => format!(
            "too much was live: the run needed {needed}, {lacking} more than the {capacity} that it could have"
        ),
        Cause::Fragmented => {
            let free = size(verdict.capacity - live_bytes - kept_bytes - pending_bytes);
            format!("the memory was fragmented: {request} was refused while {free} was free in pieces")
        }
        Cause::QueuedWork => format!(
            "queued work still held {} of freed memory, and the request lacked {lacking}",
            size(pending_bytes)
        ),
        Cause::Graphs => format!(
            "graphs kept {} of freed memory in their pools, and the request lacked {lacking}",
            size(kept_bytes)
        ),
        Cause::Outside(outside) => format!(
            "at least {} was held outside the allocator, and the request lacked {lacking}",
            size(outside)
        ),
        Cause::Capped => {
            let free = size(free_bytes.unwrap_or(0));
            format!(
                "of a limit outside the allocator: it stopped at {capacity} and refused {request}, while the device had {free} free"
            )
        }
    }
}

/// The frames that name an origin: the innermost, which is usually in a library, and then its nearest caller in
/// the user's own code, since that is what they can change.
pub fn callers(trace: &Trace, origin: u32) -> impl Iterator<Item = &Frame> {
    let is_own = |frame: &Frame| {
        let is_library = frame.file.contains("-packages")
            || ["<", "torch/", "torch_npu/"].iter().any(|start| frame.file.starts_with(start));
        !frame.file.is_empty() && !is_library
    };
    let own = trace.origins.frames(origin).skip(1).position(is_own).map(|depth| depth + 1);
    trace
        .origins
        .frames(origin)
        .enumerate()
        .filter(move |&(depth, _)| depth == 0 || Some(depth) == own)
        .map(|(_, frame)| frame)
}

fn origin_text(trace: &Trace, origin: u32) -> String {
    let place = |frame: &Frame| match frame.place() {
        Some(place) => format!("{} ({place})", frame.name),
        None => format!("\"{}\"", frame.name),
    };
    callers(trace, origin).map(place).collect::<Vec<_>>().join(" from ")
}

/// Whose blocks they are, in a few words.
pub fn owner_text(trace: &Trace, owner: Owner) -> String {
    match (owner.origin, owner.size.map(size)) {
        (0, None) => "blocks of various sizes".to_owned(),
        (0, Some(size)) => format!("blocks of {size}"),
        (origin, None) => origin_text(trace, origin),
        (origin, Some(size)) => format!("blocks of {size} in {}", origin_text(trace, origin)),
    }
}
