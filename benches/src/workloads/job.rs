//! A trace on one stream, as it is being written.

use couloir_cli::trace::{Event, Summary};

pub(super) const MIB: u64 = 1 << 20;
pub(super) const GIB: u64 = 1 << 30;

/// A live block.
#[derive(Clone, Copy)]
pub(super) struct Tensor {
    slot: u32,
    pub(super) bytes: u64,
}

/// The allocations and frees of one program.
pub struct Job {
    /// In order.
    pub events: Vec<Event>,
    /// Its slots, streams, allocations and peak.
    pub summary: Summary,
    /// What it did, for a report.
    pub phases: Vec<String>,
    pub(super) live: u64,
    pub(super) chance: fastrand::Rng,
    vacant: Vec<u32>,
}

impl Job {
    pub(super) fn new(seed: u64) -> Self {
        let (summary, chance) =
            (Summary { streams: 1, ..Summary::default() }, fastrand::Rng::with_seed(seed));
        Self { events: Vec::new(), summary, phases: Vec::new(), live: 0, chance, vacant: Vec::new() }
    }

    pub(super) fn take(&mut self, bytes: u64) -> Tensor {
        let summary = &mut self.summary;
        let slot = self.vacant.pop().unwrap_or(summary.slots);
        self.events.push(Event::alloc(slot, bytes, 0));
        self.live += bytes;
        (summary.slots, summary.allocations) = (summary.slots.max(slot + 1), summary.allocations + 1);
        summary.peak_live_bytes = summary.peak_live_bytes.max(self.live);
        Tensor { slot, bytes }
    }

    pub(super) fn free(&mut self, tensors: impl IntoIterator<Item = Tensor>) {
        for Tensor { slot, bytes } in tensors {
            self.events.push(Event::Free { slot });
            self.vacant.push(slot);
            self.live -= bytes;
        }
    }

    /// Takes all of these, and then frees them.
    pub(super) fn scratch<const N: usize>(&mut self, sizes: [u64; N]) {
        let tensors = sizes.map(|bytes| self.take(bytes));
        self.free(tensors);
    }

    /// The job as a trace that `couloir replay` reads.
    #[must_use]
    pub fn to_csv(&self) -> String {
        let rows = self.events.iter().map(|event| match event {
            Event::Alloc { slot, bytes, .. } => format!("alloc,{slot},{bytes},0\n"),
            Event::Free { slot } => format!("free,{slot},,\n"),
            _ => "step,,,\n".to_owned(),
        });
        std::iter::once("op,id,bytes,stream\n".to_owned()).chain(rows).collect()
    }

    pub(super) fn step(&mut self) {
        self.events.push(Event::Step);
    }
}
