//! Turns a file's ids, streams and sets into dense numbers, and checks that its events make sense.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

use couloir::format_size;

use super::occupancy::Occupancy;
use super::origins::Origins;
use super::spool::{Position, Spool};
use super::{Event, Evidence, Failure, Fault, Recorded, Summary, Trace, limits};

/// How a file names a block, a stream or a private set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Number(u64),
    Text(Box<[u8]>),
}

/// What a file says of a request.
pub(super) struct Request {
    pub(super) bytes: u64,
    pub(super) stream: Name,
    pub(super) align_log: u8,
    pub(super) set: Option<Name>,
    pub(super) origin: u32,
}

impl Request {
    pub(super) fn new(bytes: u64, stream: Name, origin: u32) -> Self {
        Self { bytes, stream, align_log: 0, set: None, origin }
    }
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

pub(super) fn past_limit(limit: impl fmt::Display, what: &str) -> Refusal {
    Refusal::Other(format!("the trace passes the limit of {limit} {what}"))
}

pub(super) fn too_many_bytes() -> Refusal {
    past_limit(format_size(limits::LIVE_BYTES), "live at once")
}

pub(super) fn too_many_blocks() -> Refusal {
    past_limit(limits::LIVE_BLOCKS, "blocks live at once")
}

pub(super) fn no_temporary_file(error: std::io::Error) -> Refusal {
    Refusal::Other(format!("a long trace needs a temporary file (set TMPDIR to move it): {error}"))
}

#[derive(Default)]
pub(super) struct Builder {
    /// The slot of each live block.
    live: HashMap<Name, u32>,
    occupancy: Occupancy,
    /// The most that was in blocks, so without what sets keep.
    peak_in_blocks: u64,
    vacant_slots: Vec<u32>,
    streams: HashMap<Name, u32>,
    /// The sets that are not released, and how many there have been.
    sets: HashMap<Name, u16>,
    set_count: u16,
    pub(super) summary: Summary,
    spool: Spool,
    /// The latest failure, with its request and where that belongs among the events.
    failure: Option<(Failure, Event, Position)>,
    step_ends: Vec<u64>,
    pub(super) origins: Origins,
    pub(super) evidence: Evidence,
    pub(super) recorded: Option<Recorded>,
    pub(super) warnings: Vec<String>,
}

impl Builder {
    pub(super) fn alloc(&mut self, id: Name, request: Request) -> Result<(), Refusal> {
        let Request { bytes, align_log, origin, .. } = request;
        if !self.has_room_for(bytes) {
            return Err(too_many_bytes());
        }
        if self.live.len() == limits::LIVE_BLOCKS {
            return Err(too_many_blocks());
        }
        let (stream, set) = (self.stream(request.stream)?, self.set(request.set)?);
        let Entry::Vacant(entry) = self.live.entry(id) else { return Err(Refusal::AlreadyLive) };
        let slot = self.vacant_slots.pop().unwrap_or(self.summary.slots);
        entry.insert(slot);
        count_allocation(&mut self.summary, slot, bytes);
        self.peak_in_blocks = self.peak_in_blocks.max(self.occupancy.live_bytes + bytes);
        self.failure.iter_mut().for_each(|(failure, ..)| failure.later += 1);
        self.push(Event::Alloc { slot, bytes, stream, align_log, set, origin })
    }

    pub(super) fn free(&mut self, id: &Name) -> Result<(), Refusal> {
        let slot = self.live.remove(id).ok_or(Refusal::NotLive)?;
        self.vacant_slots.push(slot);
        self.push(Event::Free { slot })
    }

    pub(super) fn use_on(&mut self, id: &Name, stream: Name) -> Result<(), Refusal> {
        let (slot, stream) = (self.slot(id)?, self.stream(stream)?);
        self.summary.uses += 1;
        self.push(Event::Use { slot, stream })
    }

    pub(super) fn withdraw(&mut self, id: &Name, stream: Name) -> Result<(), Refusal> {
        let (slot, stream) = (self.slot(id)?, self.stream(stream)?);
        self.push(Event::Withdraw { slot, stream })
    }

    pub(super) fn step(&mut self) -> Result<(), Refusal> {
        self.summary.steps += 1;
        self.push(Event::Step)
    }

    /// Notes the end of a step at which streams need not have finished.
    pub(super) fn mark_step(&mut self) {
        if self.step_ends.last() != Some(&self.summary.events) {
            self.summary.steps += 1;
            self.step_ends.push(self.summary.events);
        }
    }

    /// A later request that names the set gets a new one.
    pub(super) fn release(&mut self, set: &Name) -> Result<(), Refusal> {
        let Some(set) = self.sets.remove(set) else { return Ok(()) };
        self.push(Event::Release { set })
    }

    /// Notes what the real allocator has reserved from now on.
    pub(super) fn reserved(&mut self, bytes: u64) {
        let recorded = self.recorded.get_or_insert_default();
        if recorded.reserved.last().is_none_or(|&(_, last)| last != bytes) {
            recorded.reserved.push((self.summary.events, bytes));
            recorded.peak_reserved_bytes = recorded.peak_reserved_bytes.max(bytes);
        }
    }

    /// Notes a failed request. `state` has what the file says of the allocator and the device, and this adds the rest.
    pub(super) fn fail(&mut self, request: Request, state: Failure) -> Result<(), Refusal> {
        let Request { bytes, align_log, origin, .. } = request;
        let (stream, set) = (self.stream(request.stream)?, self.set(request.set)?);
        let ever_held = self.recorded.as_ref().map_or(0, |recorded| recorded.peak_reserved_bytes);
        let failure = Failure {
            bytes,
            origin,
            event: self.summary.events,
            is_replayed: self.has_room_for(bytes),
            earlier: self.failure.map_or(0, |(earlier, ..)| earlier.earlier + 1),
            live_bytes: self.occupancy.live_bytes,
            kept_bytes: state.kept_bytes.max(self.occupancy.kept_from(set)),
            peak_held_bytes: state.peak_held_bytes.max(state.held_bytes).max(ever_held),
            ..state
        };
        let slot = self.vacant_slots.last().copied().unwrap_or(self.summary.slots);
        let request = Event::Alloc { slot, bytes, stream, align_log, set, origin };
        self.failure = Some((failure, request, self.spool.position()));
        Ok(())
    }

    /// Warns of figures that cannot be true.
    pub(super) fn doubt(&mut self, reason: String) {
        self.evidence = Evidence::Contradictory;
        self.warnings
            .push(format!("{reason}, which cannot be true, so no conclusion is drawn from this file"));
    }

    pub(super) fn finish(mut self, name: &str) -> Result<Trace, Fault> {
        self.check_against_reserved();
        self.replay_failure()?;
        if self.summary.allocations == 0 {
            let unreplayed = self.failure.and(self.warnings.pop());
            return Err(unreplayed.as_deref().unwrap_or("the trace holds no allocation").into());
        }
        if self.origins.is_full {
            let limit = limits::ORIGINS;
            self.warnings.push(format!("past the limit of {limit} stacks, blocks are grouped by size"));
        }
        Ok(Trace {
            name: name.to_owned(),
            summary: Summary { streams: self.streams.len() as u32, ..self.summary },
            warnings: self.warnings,
            evidence: self.evidence,
            recorded: self.recorded,
            failure: self.failure.map(|(failure, ..)| failure),
            origins: self.origins,
            step_ends: self.step_ends,
            spool: self.spool,
        })
    }

    fn check_against_reserved(&mut self) {
        let at_peak = self.recorded.as_mut().map(|recorded| {
            recorded.peak_live_bytes = self.summary.peak_live_bytes;
            (self.peak_in_blocks, recorded.peak_reserved_bytes)
        });
        let at_failure = self.failure.map(|(failure, ..)| (failure.live_bytes, failure.held_bytes));
        let excess =
            [at_peak, at_failure].into_iter().flatten().find(|&(live, held)| (1..live).contains(&held));
        if let Some((live, held)) = excess {
            self.doubt(format!("{} is live in {} of reserved memory", format_size(live), format_size(held)));
        }
    }

    /// Puts the last failed request among the events, as a block that is freed at once. Only now is it known which
    /// one is the last.
    fn replay_failure(&mut self) -> Result<(), Fault> {
        let Some((failure, request @ Event::Alloc { slot, bytes, .. }, position)) = self.failure else {
            return Ok(());
        };
        if !failure.is_replayed {
            let (size, limit) = (format_size(bytes), format_size(limits::LIVE_BYTES));
            let warning =
                format!("the failed request of {size} is not replayed: the limit is {limit} live at once");
            self.warnings.push(warning);
            return Ok(());
        }
        self.spool.insert(position, [request, Event::Free { slot }]);
        count_allocation(&mut self.summary, slot, bytes);
        let reserved =
            self.recorded.iter_mut().flat_map(|recorded| &mut recorded.reserved).map(|(from, _)| from);
        reserved
            .chain(&mut self.step_ends)
            .filter(|index| **index > failure.event)
            .for_each(|index| *index += 2);

        // In a private set the request stays kept, which can move a later peak too.
        (self.occupancy, self.summary.peak_live_bytes, self.summary.events) = Default::default();
        for event in self.spool.events() {
            count_event(&mut self.summary, &mut self.occupancy, event?);
        }
        Ok(())
    }

    fn has_room_for(&self, bytes: u64) -> bool {
        bytes <= limits::LIVE_BYTES - self.occupancy.total()
    }

    fn slot(&self, id: &Name) -> Result<u32, Refusal> {
        self.live.get(id).copied().ok_or(Refusal::NotLive)
    }

    fn stream(&mut self, name: Name) -> Result<u32, Refusal> {
        let next = self.streams.len() as u32;
        let stream = *self.streams.entry(name).or_insert(next);
        if self.streams.len() > limits::STREAMS {
            return Err(past_limit(limits::STREAMS, "streams"));
        }
        Ok(stream)
    }

    fn set(&mut self, name: Option<Name>) -> Result<u16, Refusal> {
        match name.map(|name| self.sets.entry(name)) {
            None => Ok(0),
            Some(Entry::Occupied(entry)) => Ok(*entry.get()),
            Some(_) if self.set_count == limits::SETS => Err(past_limit(limits::SETS, "private sets")),
            Some(Entry::Vacant(entry)) => {
                self.set_count += 1;
                Ok(*entry.insert(self.set_count))
            }
        }
    }

    fn push(&mut self, event: Event) -> Result<(), Refusal> {
        if self.summary.events == limits::EVENTS {
            return Err(past_limit(limits::EVENTS, "events"));
        }
        count_event(&mut self.summary, &mut self.occupancy, event);
        self.spool.push(event).map_err(no_temporary_file)
    }
}

fn count_allocation(summary: &mut Summary, slot: u32, bytes: u64) {
    summary.slots = summary.slots.max(slot + 1);
    summary.allocations += 1;
    summary.allocated_bytes = summary.allocated_bytes.saturating_add(bytes);
    summary.largest_block_bytes = summary.largest_block_bytes.max(bytes);
}

fn count_event(summary: &mut Summary, occupancy: &mut Occupancy, event: Event) {
    occupancy.apply(event);
    if occupancy.total() > summary.peak_live_bytes {
        (summary.peak_live_bytes, summary.peak_event) = (occupancy.total(), summary.events);
    }
    summary.events += 1;
}
