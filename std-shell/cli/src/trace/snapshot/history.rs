//! One device's history in a snapshot, completed with the blocks that were live before it began.

use std::collections::{HashMap, HashSet};

use super::pickle::{Id, Pickle};

const NO_HISTORY: &str = "the snapshot has no history of allocations. To record one, call \
    torch.cuda.memory._record_memory_history() before the workload and \
    torch.cuda.memory._dump_snapshot(\"snapshot.pickle\") after it (on Ascend, torch_npu.npu.memory has the same calls)";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Alloc,
    Free,
    /// The allocator took a segment or pages from the device.
    Reserve,
    Release,
    /// A request failed. The entry's address is the device's free bytes.
    OutOfMemory,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) action: Action,
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) stream: u64,
    pub(super) frames: Option<Id>,
}

/// Every `Free` in it matches an `Alloc`, and no live address is allocated.
pub(super) struct History {
    pub(super) device: usize,
    pub(super) entries: Vec<Entry>,
    /// How many of the first entries stand for blocks that were live before the recording.
    pub(super) inherited: usize,
    /// The address and size of each segment when the snapshot was taken.
    pub(super) segments: Vec<(u64, u64)>,
}

impl History {
    pub(super) fn read(
        pickle: &Pickle,
        device: Option<usize>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let [segments, traces] = pickle.fields(pickle.root, ["segments", "device_traces"]);
        if segments.is_none() && traces.is_none() {
            // torch.cuda.memory_snapshot() gives the segments alone.
            let first = pickle.list(Some(pickle.root)).first();
            let is_segments = first.is_some_and(|&id| pickle.fields(id, ["total_size"])[0].is_some());
            let other =
                "the pickle is not a PyTorch memory snapshot: it has no `segments` or `device_traces`";
            return Err(if is_segments { NO_HISTORY } else { other }.to_owned());
        }
        let traces = pickle.list(traces);
        let device = choose_device(pickle, traces, device, warnings)?;
        let mut history = Self { device, entries: Vec::new(), inherited: 0, segments: Vec::new() };

        let (mut seen, mut live, mut inherited, mut unmatched) =
            (HashSet::new(), HashMap::new(), Vec::new(), 0);
        for (index, &id) in pickle.list(Some(traces[device])).iter().enumerate() {
            let entry =
                read_entry(pickle, id).map_err(|cause| format!("device {device}, entry {index}: {cause}"))?;
            let Some(entry) = entry else { continue };
            match entry.action {
                Action::Alloc => {
                    seen.insert(entry.address);
                    if let Some(earlier) = live.insert(entry.address, entry) {
                        history.entries.push(Entry { action: Action::Free, ..earlier });
                        unmatched += 1;
                    }
                }
                Action::Free if seen.insert(entry.address) => {
                    // Its frames say where it was freed, which would mislead.
                    inherited.push(Entry { action: Action::Alloc, frames: None, ..entry });
                }
                Action::Free if live.remove(&entry.address).is_none() => {
                    unmatched += 1;
                    continue;
                }
                _ => {}
            }
            history.entries.push(entry);
        }
        if unmatched > 0 {
            warnings.push(format!(
                "the history has gaps: {unmatched} allocations or frees lack their other half"
            ));
        }

        for (index, &id) in pickle.list(segments).iter().enumerate() {
            let blocks =
                history.read_segment(pickle, id).map_err(|cause| format!("segment {index}: {cause}"))?;
            inherited.extend(blocks.into_iter().filter(|block| seen.insert(block.address)));
        }
        inherited.sort_unstable_by_key(|block| block.address);
        history.inherited = inherited.len();
        history.entries.splice(..0, inherited);
        Ok(history)
    }

    /// Notes a segment of our device, and returns its live blocks.
    fn read_segment(&mut self, pickle: &Pickle, id: Id) -> Result<Vec<Entry>, String> {
        let [device, address, size, stream, blocks] =
            pickle.fields(id, ["device", "address", "total_size", "stream", "blocks"]);
        if pickle.number(device).unwrap_or(0) != self.device as u64 {
            return Ok(Vec::new());
        }
        let mut next = required(pickle, address, "address")?;
        self.segments.push((next, required(pickle, size, "total_size")?));
        let (stream, mut live) = (pickle.bits(stream).unwrap_or(0), Vec::new());
        for &block in pickle.list(blocks) {
            let [address, size, requested, state, frames] =
                pickle.fields(block, ["address", "size", "requested_size", "state", "frames"]);
            // Older releases give no address, since blocks tile their segment.
            let (address, whole) = (pickle.number(address).unwrap_or(next), required(pickle, size, "size")?);
            next = address.saturating_add(whole);
            let size = pickle.number(requested).filter(|&requested| requested > 0).unwrap_or(whole);
            if pickle.text(state) == Some(b"active_allocated") && size > 0 {
                live.push(Entry { action: Action::Alloc, address, size, stream, frames });
            }
        }
        Ok(live)
    }
}

fn required(pickle: &Pickle, field: Option<Id>, key: &str) -> Result<u64, String> {
    pickle.number(field).ok_or_else(|| format!("`{key}` is missing, or is not a number from 0 to 2^64"))
}

/// `None` for an entry that changes nothing here, such as an action that we do not know.
fn read_entry(pickle: &Pickle, id: Id) -> Result<Option<Entry>, String> {
    let [action, address, size, stream, frames, device_free] =
        pickle.fields(id, ["action", "addr", "size", "stream", "frames", "device_free"]);
    let action = match pickle.text(action).ok_or("it has no `action`")? {
        b"alloc" => Action::Alloc,
        b"free_requested" => Action::Free,
        b"segment_alloc" | b"segment_map" => Action::Reserve,
        b"segment_free" | b"segment_unmap" => Action::Release,
        b"oom" => Action::OutOfMemory,
        _ => return Ok(None),
    };
    let address = match action {
        Action::OutOfMemory => pickle.number(device_free).unwrap_or(0),
        _ => required(pickle, address, "addr")?,
    };
    let (size, stream) = (required(pickle, size, "size")?, pickle.bits(stream).unwrap_or(0));
    Ok((size > 0).then_some(Entry { action, address, size, stream, frames }))
}

/// The device that was asked for, or else the one with the longest history.
fn choose_device(
    pickle: &Pickle,
    traces: &[Id],
    wanted: Option<usize>,
    warnings: &mut Vec<String>,
) -> Result<usize, String> {
    let length = |device: usize| pickle.list(Some(traces[device])).len();
    let is_block_event = |&id: &Id| {
        !matches!(pickle.text(pickle.fields(id, ["action"])[0]), Some(b"snapshot" | b"workspace_snapshot"))
    };
    let recorded: Vec<usize> = (0..traces.len())
        .filter(|&device| pickle.list(Some(traces[device])).iter().any(is_block_event))
        .collect();
    let longest = *recorded.iter().rev().max_by_key(|&&device| length(device)).ok_or(NO_HISTORY)?;
    let names: Vec<String> = recorded.iter().take(64).map(usize::to_string).collect();
    let names = names.join(", ");
    match wanted {
        Some(device) if recorded.contains(&device) => Ok(device),
        Some(device) => Err(format!("the snapshot has no history for device {device}, only for {names}")),
        None => {
            if recorded.len() > 1 {
                warnings.push(format!(
                    "devices {names} have a history; this is device {longest}, and --device chooses another"
                ));
            }
            Ok(longest)
        }
    }
}
