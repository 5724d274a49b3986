//! Allocation traces: reading the files that people bring, and replaying them any number of times.
//!
//! A file is read and checked once. Its events go to a compact spool, on disk once it is large, so memory
//! follows the number of live blocks, and standard input replays like any other file.

mod builder;
mod cell;
mod csv;
mod input;
pub mod limits;
mod lines;
mod snapshot;
mod spool;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

pub use snapshot::{Failure, Frame, Snapshot, Stacks};
pub use spool::Events;

/// One line of a trace. Every block is above 0 bytes, and every `Free` and `Use` names a live block.
///
/// A `slot` stands for the file's id: it is below [`Summary::slots`], and is reused after a free. A `stream`
/// is below [`Summary::streams`]; streams are numbered as they first appear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Event {
    /// Allocates a block on a stream.
    Alloc { slot: u32, bytes: u64, stream: u32 },
    /// Frees a block, in the order of the stream that allocated it.
    Free { slot: u32 },
    /// The block is also used on this stream.
    Use { slot: u32, stream: u32 },
    /// An iteration ends, and all streams have finished.
    Step,
}

/// What is known of a trace without any allocator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Events of all kinds.
    pub events: u64,
    /// `Alloc` events.
    pub allocations: u64,
    /// `Use` events.
    pub uses: u64,
    /// `Step` events.
    pub steps: u64,
    /// The most blocks that are live at once.
    pub slots: u32,
    /// Distinct streams.
    pub streams: u32,
    /// The sum of all allocations.
    pub allocated_bytes: u64,
    /// The largest allocation.
    pub largest_block_bytes: u64,
    /// The most bytes that are live at once.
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
    /// What else the file says, if it is a PyTorch snapshot.
    pub snapshot: Option<Snapshot>,
    spool: spool::Spool,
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
    /// Reads a file, or standard input for `-`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::open_device(path.as_ref(), None)
    }

    /// The same, choosing among the devices of a snapshot.
    pub fn open_device(path: &Path, device: Option<usize>) -> Result<Self, TraceError> {
        if path == Path::new("-") {
            return Self::read("standard input", io::stdin().lock(), device);
        }
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| Fault::from(error).in_file(&name))?;
        Self::read(&name, file, device)
    }

    /// Reads a trace or a snapshot, plain or gzip. `name` is for messages.
    pub fn read(name: &str, source: impl Read, device: Option<usize>) -> Result<Self, TraceError> {
        let read = || {
            let input = input::decompress(source)?;
            if input.is_pickle() {
                let (builder, snapshot) = snapshot::read(BufReader::with_capacity(1 << 16, input), device)?;
                Ok(Trace { snapshot: Some(snapshot), ..builder.finish(name)? })
            } else if device.is_some_and(|device| device > 0) {
                Err("--device chooses among the devices of a snapshot, but this is a trace of one".into())
            } else {
                csv::read(input::text(input))?.finish(name)
            }
        };
        read().map_err(|fault| fault.in_file(name))
    }

    /// The events, from the first. Only reading the spool back from disk can fail.
    pub fn events(&self) -> Events<'_> {
        self.spool.events()
    }

    /// Panics unless the events keep the promises of [`Event`] and match the summary. For the fuzzers.
    pub fn assert_consistent(&self) {
        let mut sizes = vec![0; self.summary.slots as usize];
        let (mut count, mut live, mut peak) = (0, 0, 0);
        for event in self.events() {
            match event.expect("the spool is readable") {
                Event::Alloc { slot, bytes, stream } => {
                    assert!(bytes > 0 && stream < self.summary.streams);
                    assert_eq!(std::mem::replace(&mut sizes[slot as usize], bytes), 0);
                    live += bytes;
                }
                Event::Free { slot } => {
                    assert!(sizes[slot as usize] > 0);
                    live -= std::mem::take(&mut sizes[slot as usize]);
                }
                Event::Use { slot, stream } => {
                    assert!(sizes[slot as usize] > 0 && stream < self.summary.streams)
                }
                Event::Step => {}
            }
            (count, peak) = (count + 1, live.max(peak));
        }
        assert_eq!((count, peak), (self.summary.events, self.summary.peak_live_bytes));
    }
}

/// Reads a whole trace into memory, for benchmarks and tests.
pub fn load(path: impl AsRef<Path>) -> Result<(Vec<Event>, Summary), TraceError> {
    let trace = Trace::open(path)?;
    let events: io::Result<_> = trace.events().collect();
    Ok((events.map_err(|error| Fault::from(error).in_file(&trace.name))?, trace.summary))
}
