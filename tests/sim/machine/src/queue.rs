//! Queued work. It runs only when the host has to see it finished.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::access::Agent;
use crate::args::{Outcome, Stop};
use crate::bytes::Run;
use crate::code::*;
use crate::element::{Element, Number};
use crate::footprint::{Footprint, Touch};
use crate::report::Rule;
use crate::state::State;

/// For each stream, the last position that is known to come before some point.
pub(crate) type Clock = BTreeMap<u64, u64>;

/// The right side of a sum: memory, or a word repeated.
#[derive(Clone, Copy)]
pub(crate) enum Addend {
    At(u64),
    Word(u64),
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Fill { at: u64, len: u64, word: u64 },
    Check { at: u64, len: u64, word: u64 },
    Copy { to: u64, from: u64, len: u64 },
    Add { to: u64, left: u64, right: Addend, len: u64, element: Element, scale: Number },
    Wait { stream: u64, position: u64 },
    Record { holds_slot: bool },
    IpcWait { object: u64, record: u64 },
    IpcRecord { record: u64 },
}

impl Work {
    pub(crate) fn touches(self) -> impl Iterator<Item = Touch> {
        let (len, written, read) = match self {
            Self::Fill { at, len, .. } => (len, Some(at), [None, None]),
            Self::Check { at, len, .. } => (len, None, [Some(at), None]),
            Self::Copy { to, from, len } => (len, Some(to), [Some(from), None]),
            Self::Add { to, left, right: Addend::At(right), len, .. } => {
                (len, Some(to), [Some(left), Some(right)])
            }
            Self::Add { to, left, len, .. } => (len, Some(to), [Some(left), None]),
            Self::Wait { .. } | Self::Record { .. } | Self::IpcWait { .. } | Self::IpcRecord { .. } => {
                (0, None, [None, None])
            }
        };
        let reads = read.into_iter().flatten().map(move |start| Touch { start, len, writes: false });
        reads.chain(written.map(|start| Touch::write(start, len)))
    }
}

/// Work in order. Positions count from 1.
#[derive(Default)]
pub(crate) struct Queue {
    work: VecDeque<Work>,
    pub(crate) footprint: Footprint,
    pub(crate) finished: u64,
}

impl Queue {
    pub(crate) fn end(&self) -> u64 {
        self.finished + self.len()
    }

    pub(crate) fn len(&self) -> u64 {
        self.work.len() as u64
    }

    pub(crate) fn push(&mut self, work: Work) {
        self.work.push_back(work);
        let position = self.end();
        work.touches().for_each(|touch| self.footprint.add(touch, position));
    }

    pub(crate) fn pop(&mut self) -> Option<Work> {
        let work = self.work.pop_front()?;
        self.finished += 1;
        work.touches().for_each(|touch| self.footprint.finish(touch, self.finished));
        Some(work)
    }
}

/// Kernels that a framework has accepted and not yet given to the runtime, with the address of each's stream.
#[derive(Default)]
pub(crate) struct LaunchQueue {
    pub(crate) queue: Queue,
    pub(crate) streams: VecDeque<u64>,
}

/// A point in a stream, and everything that comes before it.
#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) stream: u64,
    pub(crate) position: u64,
    pub(crate) clock: Arc<Clock>,
}

impl Point {
    /// What a stream with this clock knows once it has waited for the point.
    pub(crate) fn merged_with(&self, clock: &Clock) -> Clock {
        let mut merged = clock.clone();
        for (&stream, &seen) in self.clock.iter().chain([(&self.stream, &self.position)]) {
            let known = merged.entry(stream).or_default();
            *known = seen.max(*known);
        }
        merged
    }
}

impl State {
    /// Refuses work whose memory is out of the agent's reach already.
    pub(crate) fn check_reach(&mut self, agent: Agent, work: Work) -> Outcome {
        match work.touches().find_map(|touch| self.resolve(agent, touch).err()) {
            Some(detail) => self.misuse(Rule::BadAccess, RT_DRV_INTERNAL_ERROR, detail),
            None => Ok(()),
        }
    }

    /// Gives work to a stream, or to the graph that the stream is capturing.
    pub(crate) fn submit(&mut self, stream: u64, work: Work) -> Outcome {
        self.check_reach(Agent::Device(self.streams[&stream].device), work)?;
        match self.capture_of(stream) {
            Some(capture) => capture.add(stream, work),
            None => self.enqueue(stream, work),
        }
        Ok(())
    }

    pub(crate) fn enqueue(&mut self, stream: u64, work: Work) {
        self.check_order(work, Some(stream));
        self.stream(stream).queue.push(work);
        self.busy_streams.insert(stream);
    }

    /// Takes the next work off a stream, without doing it.
    pub(crate) fn dequeue(&mut self, id: u64) -> Option<Work> {
        let stream = self.stream(id);
        let (work, device) = (stream.queue.pop()?, stream.device);
        if stream.queue.len() == 0 {
            self.busy_streams.remove(&id);
        }
        if let Work::Record { holds_slot: true } = work {
            self.devices[device].event_slots -= 1;
        }
        self.finish_ipc_work(work);
        Some(work)
    }

    /// Gives a stream a clock, less what has run.
    pub(crate) fn set_clock(&mut self, id: u64, mut clock: Clock) {
        clock
            .retain(|&other, &mut seen| !self.has_passed(other, seen) || self.ipc.waits.contains_key(&other));
        self.stream(id).clock = Arc::new(clock);
    }

    pub(crate) fn has_passed(&self, stream: u64, position: u64) -> bool {
        self.streams.get(&stream).is_none_or(|stream| stream.queue.finished >= position)
    }

    /// Runs a stream up to a position, and of other streams only what that waits for.
    pub(crate) fn run_to(&mut self, id: u64, position: u64) -> Outcome {
        while !self.has_passed(id, position) {
            let stream = &self.streams[&id];
            if stream.stalled {
                return Err(Stop::Blocked);
            }
            let (work, device, address) = (stream.queue.work[0], stream.device, stream.address);
            match work {
                Work::Wait { stream, position } => self.run_to(stream, position)?,
                Work::IpcWait { record, .. } if !self.demand_record(record)? => {
                    self.stream(id).abandoned = true
                }
                _ => {}
            }
            self.dequeue(id);
            if let Err(detail) = self.perform(Agent::Device(device), work) {
                self.violation(Rule::BadAccess, &format!("work on stream {address:#x} faulted: {detail}"));
                self.stream(id).faulted = true;
            }
        }
        Ok(())
    }

    pub(crate) fn run_all(&mut self, id: u64) -> Outcome {
        self.run_to(id, self.streams[&id].queue.end())?;
        if self.streams[&id].stalled { Err(Stop::Blocked) } else { Ok(()) }
    }

    pub(crate) fn perform(&mut self, agent: Agent, work: Work) -> Result<(), String> {
        match work {
            Work::Fill { at, len, word } => self.store(agent, at, &[Run::repeat(word, len)]),
            Work::Copy { to, from, len } => self.copy(agent, to, from, len),
            Work::Check { at, len, word } => self.check_pattern(agent, at, Run::repeat(word, len)),
            Work::Add { to, left, right, len, element, scale } => {
                let right = match right {
                    Addend::At(at) => self.load_bytes(agent, at, len)?,
                    Addend::Word(word) => word.to_le_bytes().into(),
                };
                let mut sums = self.load_bytes(agent, left, len)?;
                element.add(&mut sums, &right, scale);
                self.store(agent, to, &[Run::of(&sums)])
            }
            Work::Wait { .. } | Work::Record { .. } | Work::IpcWait { .. } | Work::IpcRecord { .. } => Ok(()),
        }
    }

    fn load_bytes(&self, agent: Agent, at: u64, len: u64) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        for run in self.load(agent, at, len)? {
            let start = bytes.len();
            bytes.resize(start + run.len as usize, 0);
            run.copy_to(&mut bytes[start..]);
        }
        Ok(bytes)
    }

    fn check_pattern(&mut self, agent: Agent, at: u64, pattern: Run) -> Result<(), String> {
        let mut offset = 0;
        for run in self.load(agent, at, pattern.len)? {
            if let Some(index) = run.first_difference(&pattern.slice(offset, run.len)) {
                let detail = format!("{at:#x}+{} differs at byte {}", pattern.len, offset + index);
                self.violation(Rule::WrongData, &detail);
                break;
            }
            offset += run.len;
        }
        Ok(())
    }
}
