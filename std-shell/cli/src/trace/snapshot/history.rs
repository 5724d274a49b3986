//! One device's history in a snapshot, completed with the blocks that were live before it began.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::entry::{Action, DEFAULT_POOL, Entry};
use super::pickle::{Id, Pickle};
use super::ranges::Ranges;
use super::segments::{Segments, device_of};
use super::sleep::free_while_unmapped;

const HOW_TO_RECORD: &str = "To record one, call torch.cuda.memory._record_memory_history() before the workload and \
    torch.cuda.memory._dump_snapshot(\"snapshot.pickle\") after it (on Ascend, torch_npu.npu.memory has the same calls)";

/// Every `Free` in it matches an `Alloc` or a `Wake`, and no live address is allocated.
pub(super) struct History {
    pub(super) device: usize,
    pub(super) entries: Vec<Entry>,
    /// How many of the first entries stand for blocks that were live before the recording.
    pub(super) inherited: usize,
    /// What was reserved then.
    pub(super) at_start: Ranges,
    /// The freed bytes that queued work still used at the last failure.
    pub(super) pending_at_failure: u64,
    /// Whether too little was recorded to show a peak.
    pub(super) is_final_state: bool,
    pub(super) is_expandable: bool,
    /// Whether segments came and went with no entry for it, so that only the last ones are known.
    pub(super) omits_segments: bool,
    pub(super) pool_streams: HashMap<u64, u64>,
}

impl History {
    pub(super) fn read(
        pickle: &Pickle,
        device: Option<usize>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let (segments, traces) = parts(pickle)?;
        let device = choose_device(pickle, segments, traces, device, warnings)?;
        let mut recorded = Vec::new();
        for (index, &id) in pickle.list(traces.get(device).copied()).iter().enumerate() {
            recorded.extend(
                Entry::read(pickle, id)
                    .map_err(|cause| format!("device {device}, entry {index}: {cause}"))?,
            );
        }
        let end = Segments::read(pickle, segments, device)?;
        let pending_at_failure = pending_at_failure(&recorded, &end.pending);
        let (mut entries, mut inherited, unmatched) = complete(&recorded, &end.live);

        let is_final_state = !end.live.is_empty() && is_too_short(&entries, inherited);
        let has_failed = has(&recorded, Action::OutOfMemory);
        if is_final_state {
            let cause = if recorded.is_empty() {
                "there is no history"
            } else {
                "the history is too short to show a peak"
            };
            warnings.push(format!("{cause}, so this is only the final state. {HOW_TO_RECORD}"));
        }
        if is_final_state && !has_failed {
            (entries, inherited, _) = complete(&[], &end.live);
        } else if unmatched > 0 {
            warnings.push(format!(
                "the history has gaps: {unmatched} allocations or frees lack their other half"
            ));
        }
        if !has_failed && !has(&entries, Action::Alloc) {
            return Err(no_history());
        }

        // The snapshot lists the segments at the end, so those at the start come from undoing the history. Older
        // releases name a pool only there.
        let (mut ranges, mut remapped) = (end.ranges, BTreeSet::new());
        for entry in entries.iter_mut().rev() {
            if entry.pool == DEFAULT_POOL && entry.action != Action::OutOfMemory {
                entry.pool = ranges.pool_at(entry.address);
            }
            ranges.apply(entry, Action::Release);
            match entry.action {
                Action::Reserve => _ = remapped.insert(entry.pool),
                // A pool that maps again at once is stitching, so this must not count as its end.
                Action::Release if remapped.contains(&entry.pool) => entry.pool = DEFAULT_POOL,
                Action::Release => {}
                _ => remapped.clear(),
            }
        }
        let has_segment_entries = has(&entries, Action::Reserve) || has(&entries, Action::Release);
        if has_segment_entries {
            inherited = free_while_unmapped(&mut entries, inherited, &ranges)?;
        }
        let Segments { is_expandable, pool_streams, .. } = end;
        let is_outside = |entry: &Entry| entry.action == Action::Alloc && !ranges.contains(entry.address);
        Ok(Self {
            omits_segments: !has_segment_entries && entries.iter().any(is_outside),
            device,
            entries,
            inherited,
            at_start: ranges,
            pending_at_failure,
            is_final_state,
            is_expandable,
            pool_streams,
        })
    }
}

fn has(entries: &[Entry], action: Action) -> bool {
    entries.iter().any(|entry| entry.action == action)
}

fn no_history() -> String {
    format!("the snapshot has no history of allocations. {HOW_TO_RECORD}")
}

/// The segments, and each device's entries.
fn parts(pickle: &Pickle) -> Result<(&[Id], &[Id]), String> {
    let [segments, traces] = pickle.fields(pickle.root, ["segments", "device_traces"]);
    if segments.is_some() || traces.is_some() {
        return Ok((pickle.list(segments), pickle.list(traces)));
    }
    // torch.cuda.memory_snapshot() gives the segments alone.
    match pickle.list(Some(pickle.root)) {
        segments @ [first, ..] if pickle.fields(*first, ["total_size"])[0].is_some() => Ok((segments, &[])),
        _ => {
            Err("the pickle is not a PyTorch memory snapshot: it has no `segments` or `device_traces`"
                .to_owned())
        }
    }
}

/// Gives each block one `Alloc` and at most one `Free`. Also returns how many blocks are inherited, and how many
/// entries lacked their other half.
fn complete(recorded: &[Entry], live_at_end: &[Entry]) -> (Vec<Entry>, usize, u64) {
    let has_requests = has(recorded, Action::Free);
    let (mut seen, mut live) = (HashSet::new(), HashMap::new());
    let (mut entries, mut inherited, mut unmatched) = (Vec::new(), Vec::new(), 0);
    for &entry in recorded {
        let action = match entry.action {
            // Where requests to free are left out, completions stand for them.
            Action::Complete if !has_requests || live.contains_key(&entry.address) => Action::Free,
            Action::Complete => continue,
            action => action,
        };
        let entry = Entry { action, ..entry };
        match action {
            Action::Alloc => {
                seen.insert(entry.address);
                if let Some(earlier) = live.insert(entry.address, entry) {
                    entries.push(Entry { action: Action::Free, ..earlier });
                    unmatched += 1;
                }
            }
            Action::Free if seen.insert(entry.address) => {
                // Its frames say where it was freed, which would mislead.
                inherited.push(Entry { action: Action::Alloc, frames: None, time: 0, ..entry });
            }
            Action::Free if live.remove(&entry.address).is_none() => {
                unmatched += 1;
                continue;
            }
            _ => {}
        }
        entries.push(entry);
    }
    inherited.extend(live_at_end.iter().filter(|block| seen.insert(block.address)));
    inherited.sort_unstable_by_key(|block| block.address);
    let count = inherited.len();
    entries.splice(..0, inherited);
    (entries, count, unmatched)
}

/// A history shows no peak if it allocates nothing, or if it allocates less than a tenth of the blocks that it began
/// with and never has 1% more live than at its end.
fn is_too_short(entries: &[Entry], inherited: usize) -> bool {
    let (mut allocations, mut live, mut peak) = (0, 0_u64, 0);
    for entry in entries {
        match entry.action {
            Action::Alloc => (allocations, live) = (allocations + 1, live.saturating_add(entry.size)),
            Action::Free => live = live.saturating_sub(entry.size),
            _ => {}
        }
        peak = peak.max(live);
    }
    allocations == inherited || ((allocations - inherited) * 10 < inherited && peak - live <= live / 100)
}

fn pending_at_failure(recorded: &[Entry], pending_at_end: &HashMap<u64, u64>) -> u64 {
    let Some(failure) = recorded.iter().rposition(|entry| entry.action == Action::OutOfMemory) else {
        return 0;
    };
    // Where completions are left out, only the segments tell which frees have had none.
    let has_completions = has(recorded, Action::Complete);
    let mut pending = pending_at_end.clone();
    recorded
        .iter()
        .filter(|entry| entry.action == Action::Free)
        .for_each(|entry| _ = pending.remove(&entry.address));
    for &Entry { action, address, size, .. } in &recorded[..failure] {
        match action {
            Action::Free if has_completions || pending_at_end.contains_key(&address) => {
                pending.insert(address, size)
            }
            Action::Alloc | Action::Complete => pending.remove(&address),
            _ => None,
        };
    }
    pending.into_values().fold(0, u64::saturating_add)
}

/// The device that was asked for, or else the one that ran out of memory, has the longest history or reserves the most.
fn choose_device(
    pickle: &Pickle,
    segments: &[Id],
    traces: &[Id],
    wanted: Option<usize>,
    warnings: &mut Vec<String>,
) -> Result<usize, String> {
    let mut devices = BTreeMap::<usize, (bool, u64, u64)>::new();
    for (device, &entries) in traces.iter().enumerate() {
        let actions =
            pickle.list(Some(entries)).iter().map(|&id| pickle.text(pickle.fields(id, ["action"])[0]));
        let actions = actions.filter(|action| !matches!(action, Some(b"snapshot" | b"workspace_snapshot")));
        let (has_failed, length) = actions.fold((false, 0), |(has_failed, length), action| {
            (has_failed || action == Some(b"oom"), length + 1)
        });
        devices.extend((length > 0).then_some((device, (has_failed, length, 0))));
    }
    let names = |devices: &BTreeMap<usize, _>| {
        devices.keys().take(64).map(usize::to_string).collect::<Vec<_>>().join(", ")
    };
    let (with_history, several) = (names(&devices), devices.len() > 1);
    for &segment in segments {
        let (.., reserved) = devices.entry(device_of(pickle, segment)).or_default();
        *reserved =
            reserved.saturating_add(pickle.number(pickle.fields(segment, ["total_size"])[0]).unwrap_or(0));
    }
    let (&best, _) = devices.iter().rev().max_by_key(|&(_, rank)| rank).ok_or_else(no_history)?;
    match wanted {
        Some(device) if devices.contains_key(&device) => return Ok(device),
        Some(device) => {
            return Err(format!(
                "the snapshot has nothing for device {device}, only for {}",
                names(&devices)
            ));
        }
        None if several => warnings.push(format!("devices {with_history} have a history; {}", chosen(best))),
        None if with_history.is_empty() && devices.len() > 1 => {
            warnings.push(format!("devices {} have memory; {}", names(&devices), chosen(best)));
        }
        None => {}
    }
    Ok(best)
}

fn chosen(device: usize) -> String {
    format!("this is device {device}, and --device chooses another")
}
