//! Allocation traces: reading the files that people bring, and replaying them any number of times.
//!
//! A file is read and checked once. Its events go to a compact spool, on disk once it is large, so memory
//! follows the number of live blocks, and standard input replays like any other file.

mod builder;
mod column;
mod folder;
mod header;
mod input;
pub mod limits;
mod log;
mod native;
mod occupancy;
mod open;
mod origins;
mod snapshot;
mod spool;
mod table;
mod unusable;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

pub use folder::Files;
pub use occupancy::Occupancy;
pub use origins::{Frame, Origins};
pub use spool::Events;

use crate::layout::Layout;

/// One line of a trace. Every block is above 0 bytes, and every `Free`, `Use` and `Withdraw` names a live block.
///
/// A `slot` stands for the file's id: it is below [`Summary::slots`], and is reused after a free. A `stream`
/// is below [`Summary::streams`]; streams are numbered as they first appear. So are private sets, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Event {
    /// Allocates a block on a stream, at a multiple of `1 << align_log`. It comes from a private `set` unless that
    /// is 0, and `origin` is its number in [`Trace::origins`].
    Alloc { slot: u32, bytes: u64, stream: u32, align_log: u8, set: u16, origin: u32 },
    /// Frees a block, in the order of the stream that allocated it.
    Free { slot: u32 },
    /// The block is also used on this stream.
    Use { slot: u32, stream: u32 },
    /// The block's free need no longer wait for this stream.
    Withdraw { slot: u32, stream: u32 },
    /// An iteration ends, and all streams have finished.
    Step,
    /// A private set no longer keeps its memory. No later `Alloc` names it.
    Release { set: u16 },
}

impl Event {
    /// An allocation with no alignment, set or origin.
    pub const fn alloc(slot: u32, bytes: u64, stream: u32) -> Self {
        Self::Alloc { slot, bytes, stream, align_log: 0, set: 0, origin: 0 }
    }
}

/// What is known of a trace without any allocator. A failed request counts as an `Alloc` and a `Free`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Events of all kinds.
    pub events: u64,
    /// `Alloc` events.
    pub allocations: u64,
    /// `Use` events.
    pub uses: u64,
    /// `Step` events, and [`Trace::step_ends`].
    pub steps: u64,
    /// The most blocks that are live at once.
    pub slots: u32,
    /// Distinct streams.
    pub streams: u32,
    /// The sum of all allocations.
    pub allocated_bytes: u64,
    /// The largest allocation.
    pub largest_block_bytes: u64,
    /// The most bytes that are live at once, with those that private sets keep: see [`Occupancy`].
    pub peak_live_bytes: u64,
    /// The index of the first event that reaches that peak.
    pub peak_event: u64,
}

/// A checked trace.
#[derive(Debug)]
pub struct Trace {
    /// The file's name, for messages.
    pub name: String,
    /// Its totals.
    pub summary: Summary,
    /// What was wrong with the file but did not stop it being read.
    pub warnings: Vec<String>,
    /// What its figures are good for.
    pub evidence: Evidence,
    /// What the real allocator did, unless the file is in couloir's own format.
    pub recorded: Option<Recorded>,
    /// The last request that the real allocator failed.
    pub failure: Option<Failure>,
    /// Where its blocks came from.
    pub origins: Origins,
    /// How many events come before each end of a step, in a file that has no `Step` events.
    pub step_ends: Vec<u64>,
    spool: spool::Spool,
}

/// What a file's figures are good for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Evidence {
    /// They follow a run.
    #[default]
    History,
    /// They show one moment, which need not be the peak.
    FinalState,
    /// They cannot all be true. A warning says why.
    Contradictory,
}

/// What a snapshot or a profiler's log says beyond its events.
#[derive(Debug, Default)]
pub struct Recorded {
    /// The device whose history this is.
    pub device: usize,
    /// Whether the blocks are the host's, and no device's.
    pub is_host: bool,
    /// Whether the device is known to be an NPU.
    pub is_npu: bool,
    /// Whether torch_npu's 32 bytes have yet to be added to each size.
    pub npu_padding: bool,
    /// Whether the allocator is known to have had expandable segments.
    pub is_expandable: bool,
    /// Blocks that were live before the recording began. They are the first events.
    pub inherited_blocks: usize,
    /// The bytes that were reserved from each of these events on.
    pub reserved: Vec<(u64, u64)>,
    /// The most that was reserved; 0 if the file does not say.
    pub peak_reserved_bytes: u64,
    /// The most that was really live, so without the failed request.
    pub peak_live_bytes: u64,
    /// The reserved memory when live bytes peak, if the file has addresses for it. Rounding and pending blocks
    /// look like holes.
    pub layout: Option<Layout>,
    /// The most that others held on the device, by name, largest first.
    pub others: Vec<(String, u64)>,
}

/// A request that the real allocator failed, and how things stood then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failure {
    /// What was asked for.
    pub bytes: u64,
    /// Where from.
    pub origin: u32,
    /// How many events come before it.
    pub event: u64,
    /// Whether it is the next two events, which it is unless that would pass the limit on live bytes.
    pub is_replayed: bool,
    /// How many requests failed before it. They are not replayed, since the run got over them.
    pub earlier: u64,
    /// How many blocks were allocated after it.
    pub later: u64,
    /// Bytes in live blocks.
    pub live_bytes: u64,
    /// Free bytes that private sets kept from it.
    pub kept_bytes: u64,
    /// Freed bytes that queued work still used.
    pub pending_bytes: u64,
    /// What the allocator held; 0 if the file does not say.
    pub held_bytes: u64,
    /// The most that it had held until then.
    pub peak_held_bytes: u64,
    /// What more it could have had, if the file says.
    pub free_bytes: Option<u64>,
    /// What others are known to have held.
    pub outside_bytes: u64,
}

/// Why a file is not a trace.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct TraceError {
    /// The file's name.
    pub file: String,
    /// The line, from 1, where the cause has one.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
}

/// A [`TraceError`] before it has its file's name.
#[derive(Debug)]
struct Fault {
    line: Option<u64>,
    cause: String,
}

impl Fault {
    fn at(line: u64, cause: impl Into<String>) -> Self {
        Self { line: Some(line), cause: cause.into() }
    }

    fn in_file(self, file: &str) -> TraceError {
        TraceError { file: file.to_owned(), line: self.line, cause: self.cause }
    }
}

impl<T: ToString> From<T> for Fault {
    fn from(cause: T) -> Self {
        Self { line: None, cause: cause.to_string() }
    }
}

impl Trace {
    /// The events, from the first. Only reading the spool back from disk can fail.
    pub fn events(&self) -> Events<'_> {
        self.spool.events()
    }

    /// Panics unless the events keep the promises of [`Event`] and match the summary. For the fuzzers.
    ///
    /// It must not count with [`Occupancy`], which made the figures that it checks.
    pub fn assert_consistent(&self) {
        let mut blocks = vec![None; self.summary.slots as usize];
        // The bytes that are live in each set and the most that have been, until it is released.
        let (mut sets, mut released) = (HashMap::<u16, (u64, u64)>::new(), HashSet::new());
        let (mut count, mut live, mut peak) = (0, 0, 0);
        for event in self.events() {
            let failure = self.failure.filter(|failure| failure.event == count);
            failure.inspect(|failure| assert_eq!(failure.live_bytes, live));
            match event.expect("the spool is readable") {
                Event::Alloc { slot, bytes, stream, origin, set, .. } => {
                    assert!(bytes > 0 && stream < self.summary.streams && !released.contains(&set));
                    assert!(failure.is_none_or(|failure| !failure.is_replayed || failure.bytes == bytes));
                    assert_eq!(self.origins.frames(origin).next().is_some(), origin > 0);
                    assert_eq!(blocks[slot as usize].replace((bytes, set)), None);
                    live += bytes;
                    if set > 0 {
                        let (in_set, most) = sets.entry(set).or_default();
                        *in_set += bytes;
                        *most = (*most).max(*in_set);
                    }
                }
                Event::Free { slot } => {
                    let (bytes, set) = blocks[slot as usize].take().expect("the block is live");
                    live -= bytes;
                    sets.entry(set).and_modify(|(in_set, _)| *in_set -= bytes);
                }
                Event::Use { slot, stream } | Event::Withdraw { slot, stream } => {
                    assert!(blocks[slot as usize].is_some() && stream < self.summary.streams)
                }
                Event::Release { set } => _ = (sets.remove(&set), released.insert(set)),
                Event::Step => {}
            }
            let kept: u64 = sets.values().map(|(in_set, most)| most - in_set).sum();
            (count, peak) = (count + 1, peak.max(live + kept));
        }
        assert_eq!((count, peak), (self.summary.events, self.summary.peak_live_bytes));
        assert!(self.step_ends.is_sorted() && self.step_ends.iter().all(|&end| end <= count));
    }
}

/// Reads a whole trace into memory, for benchmarks and tests.
pub fn load(path: impl AsRef<Path>) -> Result<(Vec<Event>, Summary), TraceError> {
    let trace = Trace::open(path)?;
    let events: io::Result<_> = trace.events().collect();
    Ok((events.map_err(|error| Fault::from(error).in_file(&trace.name))?, trace.summary))
}
