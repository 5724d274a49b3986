//! Turns a file's ids and streams into dense numbers, and checks that its events make sense.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

use couloir::format_size;

use super::spool::Spool;
use super::{Event, Fault, Summary, Trace, limits};

/// How a file names a block or a stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Number(u64),
    Text(Box<[u8]>),
}

#[derive(Debug)]
pub(super) enum Refusal {
    AlreadyLive,
    NotLive,
    /// A limit was passed, or the spool failed.
    Other(String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AlreadyLive => "is allocated again while it is still live",
            Self::NotLive => "is not live: it was never allocated, or is already freed",
            Self::Other(cause) => cause,
        })
    }
}

fn past_limit(limit: impl fmt::Display, what: &str) -> Refusal {
    Refusal::Other(format!("the trace passes the limit of {limit} {what}"))
}

#[derive(Default)]
pub(super) struct Builder {
    /// The slot and size of each live block.
    live: HashMap<Name, (u32, u64)>,
    pub(super) live_bytes: u64,
    vacant_slots: Vec<u32>,
    streams: HashMap<Name, u32>,
    pub(super) summary: Summary,
    spool: Spool,
    pub(super) warnings: Vec<String>,
}

impl Builder {
    pub(super) fn alloc(&mut self, id: Name, bytes: u64, stream: Name) -> Result<(), Refusal> {
        if bytes > limits::LIVE_BYTES - self.live_bytes {
            return Err(past_limit(format_size(limits::LIVE_BYTES), "live at once"));
        }
        if self.live.len() == limits::LIVE_BLOCKS {
            return Err(past_limit(limits::LIVE_BLOCKS, "blocks live at once"));
        }
        let stream = self.stream(stream)?;
        let Entry::Vacant(entry) = self.live.entry(id) else { return Err(Refusal::AlreadyLive) };
        let summary = &mut self.summary;
        let slot = self.vacant_slots.pop().unwrap_or(summary.slots);
        entry.insert((slot, bytes));
        self.live_bytes += bytes;
        summary.slots = summary.slots.max(slot + 1);
        summary.allocations += 1;
        summary.allocated_bytes = summary.allocated_bytes.saturating_add(bytes);
        summary.largest_block_bytes = summary.largest_block_bytes.max(bytes);
        if self.live_bytes > summary.peak_live_bytes {
            (summary.peak_live_bytes, summary.peak_event) = (self.live_bytes, summary.events);
        }
        self.push(Event::Alloc { slot, bytes, stream })
    }

    pub(super) fn free(&mut self, id: &Name) -> Result<(), Refusal> {
        let (slot, bytes) = self.live.remove(id).ok_or(Refusal::NotLive)?;
        self.live_bytes -= bytes;
        self.vacant_slots.push(slot);
        self.push(Event::Free { slot })
    }

    pub(super) fn use_on(&mut self, id: &Name, stream: Name) -> Result<(), Refusal> {
        let &(slot, _) = self.live.get(id).ok_or(Refusal::NotLive)?;
        let stream = self.stream(stream)?;
        self.summary.uses += 1;
        self.push(Event::Use { slot, stream })
    }

    pub(super) fn step(&mut self) -> Result<(), Refusal> {
        self.summary.steps += 1;
        self.push(Event::Step)
    }

    pub(super) fn finish(mut self, name: &str) -> Result<Trace, Fault> {
        if self.summary.allocations == 0 {
            return Err("the trace holds no allocation".into());
        }
        self.summary.streams = self.streams.len() as u32;
        Ok(Trace {
            name: name.to_owned(),
            summary: self.summary,
            warnings: self.warnings,
            snapshot: None,
            spool: self.spool,
        })
    }

    fn stream(&mut self, name: Name) -> Result<u32, Refusal> {
        let next = self.streams.len() as u32;
        let stream = *self.streams.entry(name).or_insert(next);
        if self.streams.len() > limits::STREAMS {
            return Err(past_limit(limits::STREAMS, "streams"));
        }
        Ok(stream)
    }

    fn push(&mut self, event: Event) -> Result<(), Refusal> {
        if self.summary.events == limits::EVENTS {
            return Err(past_limit(limits::EVENTS, "events"));
        }
        self.summary.events += 1;
        self.spool.push(event).map_err(|error| {
            Refusal::Other(format!("a long trace needs a temporary file (set TMPDIR to move it): {error}"))
        })
    }
}
