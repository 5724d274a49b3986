//! Memory snapshots from PyTorch and torch_npu.

mod history;
mod pickle;
mod stacks;

use std::collections::BTreeMap;
use std::io::BufRead;

use super::Fault;
use super::builder::{Builder, Name};
use crate::layout::{Kind, Layout};
use history::{Action, Entry, History};
use pickle::Pickle;
pub use stacks::{Frame, Stacks};

/// What a snapshot says beyond its events: what the real allocator did.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// The device whose history this is.
    pub device: usize,
    /// Whether the allocator added torch_npu's 32 bytes to each request.
    pub npu_padding: bool,
    /// Blocks that were live before the recording began. They are the first events.
    pub inherited_blocks: usize,
    /// The bytes that were reserved from each of these events on. The first is event 0.
    pub reserved: Vec<(u64, u64)>,
    /// The most that was reserved.
    pub peak_reserved_bytes: u64,
    /// The reserved memory when live bytes peak. Rounding and pending blocks look like holes.
    pub layout: Layout,
    /// The last request that the real allocator failed.
    pub failure: Option<Failure>,
    /// Where each allocation came from.
    pub stacks: Stacks,
}

/// An out-of-memory error in the recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// What was asked for.
    pub requested_bytes: u64,
    /// What was live then.
    pub live_bytes: u64,
    /// What the allocator held then.
    pub reserved_bytes: u64,
    /// What the device had left.
    pub device_free_bytes: u64,
}

pub(super) fn read(source: impl BufRead, device: Option<usize>) -> Result<(Builder, Snapshot), Fault> {
    let pickle = Pickle::read(source)?;
    let converted = convert(&pickle, device);
    if pickle.is_exhausted() {
        return Err("the pickle repeats its own parts far more than a snapshot does".into());
    }
    Ok(converted?)
}

fn convert(pickle: &Pickle, device: Option<usize>) -> Result<(Builder, Snapshot), String> {
    let mut builder = Builder::default();
    let history = History::read(pickle, device, &mut builder.warnings)?;
    let allocations = || history.entries.iter().filter(|entry| entry.action == Action::Alloc);
    let stacks = Stacks::read(pickle, allocations().map(|entry| entry.frames));

    // The snapshot lists the segments at the end, so those at the start come from undoing the history.
    let mut segments = Ranges::default();
    history.segments.iter().for_each(|&(address, size)| segments.insert(address, size));
    history.entries.iter().rev().for_each(|entry| segments.apply(entry, Action::Release));
    let at_start = segments.clone();

    let mut snapshot = Snapshot {
        device: history.device,
        npu_padding: is_padded(&history.entries[history.inherited..]).unwrap_or(stacks.mention("torch_npu")),
        inherited_blocks: history.inherited,
        reserved: vec![(0, segments.bytes)],
        stacks,
        ..Snapshot::default()
    };
    let mut peak_entry = 0;
    for (index, entry) in history.entries.iter().enumerate() {
        let (id, before) = (Name::Number(entry.address), builder.summary);
        let outcome = match entry.action {
            Action::Alloc => builder.alloc(id, entry.size, Name::Number(entry.stream)),
            Action::Free => builder.free(&id),
            Action::Reserve | Action::Release => {
                segments.apply(entry, Action::Reserve);
                snapshot.reserved.push((before.events, segments.bytes));
                Ok(())
            }
            Action::OutOfMemory => {
                snapshot.failure = Some(Failure {
                    requested_bytes: entry.size,
                    live_bytes: builder.live_bytes,
                    reserved_bytes: segments.bytes,
                    device_free_bytes: entry.address,
                });
                Ok(())
            }
        };
        outcome.map_err(|refusal| format!("the block at {:#x}: {refusal}", entry.address))?;
        if builder.summary.peak_live_bytes > before.peak_live_bytes {
            peak_entry = index + 1;
        }
    }
    snapshot.peak_reserved_bytes = snapshot.reserved.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0);
    snapshot.layout = layout_after(at_start, &history.entries[..peak_entry]);
    Ok((builder, snapshot))
}

/// Tells torch_npu's pad from the distance between neighbours, if any were allocated in turn.
fn is_padded(entries: &[Entry]) -> Option<bool> {
    let mut padded = None;
    for pair in entries.windows(2).filter(|pair| pair.iter().all(|entry| entry.action == Action::Alloc)) {
        match pair[1]
            .address
            .checked_sub(pair[0].address)
            .and_then(|distance| distance.checked_sub(pair[0].size))
        {
            Some(0..32) => return Some(false),
            Some(512) if pair[0].size.is_multiple_of(512) => padded = Some(true),
            _ => {}
        }
    }
    padded
}

fn layout_after(mut segments: Ranges, entries: &[Entry]) -> Layout {
    let mut live = BTreeMap::new();
    for entry in entries {
        segments.apply(entry, Action::Reserve);
        match entry.action {
            Action::Alloc => live.insert(entry.address, entry.size),
            Action::Free => live.remove(&entry.address),
            _ => None,
        };
    }
    let mut layout = Layout::default();
    // A block of an expandable segment can reach over several of its mapped runs.
    let mut live_until = 0;
    for (&start, &end) in &segments.ends {
        let mut next = live_until.clamp(start, end);
        layout.push(Kind::Live, next - start);
        for (&address, &size) in live.range(start..end) {
            live_until = live_until.max(address.saturating_add(size));
            layout.push(Kind::Hole, address.saturating_sub(next));
            layout.push(Kind::Live, live_until.min(end) - address.max(next));
            next = live_until.min(end);
        }
        layout.push(if next == start { Kind::Idle } else { Kind::Hole }, end - next);
    }
    layout
}

/// Ranges that do not overlap. Neighbours stay apart, as segments do.
#[derive(Clone, Default)]
struct Ranges {
    ends: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Ranges {
    /// Adds the range of a segment entry if its action is `adding`, and removes it if it is the opposite.
    fn apply(&mut self, entry: &Entry, adding: Action) {
        match entry.action {
            action if action == adding => self.insert(entry.address, entry.size),
            Action::Reserve | Action::Release => self.remove(entry.address, entry.size),
            _ => {}
        }
    }

    fn insert(&mut self, start: u64, size: u64) {
        self.remove(start, size);
        self.put(start, start.saturating_add(size));
    }

    fn remove(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size);
        while let Some((&low, &high)) = self.ends.range(..end).next_back().filter(|&(_, &high)| high > start)
            && start < end
        {
            self.ends.remove(&low);
            self.bytes -= high - low;
            self.put(low, start);
            self.put(end, high);
        }
    }

    fn put(&mut self, start: u64, end: u64) {
        if start < end {
            self.ends.insert(start, end);
            self.bytes += end - start;
        }
    }
}
