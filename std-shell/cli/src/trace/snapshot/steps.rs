//! Tells where a snapshot's steps end. It has no entry for that, and a loop over layers looks much like a loop over
//! steps, so only the profiler and the optimizer count as signs.

use std::collections::HashMap;

use super::entry::Action;
use super::history::History;
use super::pickle::Pickle;
use crate::trace::origins::Origins;

/// How many entries come before the end of each step, in order. `of_entries` has each entry's origin.
pub(super) fn ends(pickle: &Pickle, history: &History, of_entries: &[u32], origins: &Origins) -> Vec<usize> {
    let annotated =
        [&b"ProfilerStep#"[..], b"Optimizer.step#"].map(|prefix| annotated(pickle, history, prefix));
    annotated
        .into_iter()
        .find(|ends| !ends.is_empty())
        .unwrap_or_else(|| after_optimizer(history, of_entries, origins))
}

/// The ends of the annotations whose names begin with `prefix`. Of several optimizers, the first counts.
fn annotated(pickle: &Pickle, history: &History, prefix: &[u8]) -> Vec<usize> {
    let mut optimizer = None;
    let end_time = |&id| {
        let [name, stage, device, time] = pickle.fields(id, ["name", "stage", "device", "time_us"]);
        let rest = pickle.text(name)?.strip_prefix(prefix)?;
        let is_same = rest.iter().all(u8::is_ascii_digit) || *optimizer.get_or_insert(rest) == rest;
        let is_ours = pickle.number(device).is_none_or(|device| device == history.device as u64);
        pickle.number(time).filter(|_| is_same && is_ours && pickle.text(stage) == Some(b"END"))
    };
    let annotations = pickle.list(pickle.fields(pickle.root, ["external_annotations"])[0]);
    let recorded = &history.entries[history.inherited..];
    let entries_before = |time| recorded.partition_point(|entry| entry.time <= time);
    let has_times = recorded.first().is_some_and(|entry| entry.time > 0);
    let mut ends: Vec<_> = annotations.iter().filter_map(end_time).map(entries_before).collect();
    ends.retain(|&count| has_times && count > 0);
    ends.sort_unstable();
    ends.into_iter().map(|count| history.inherited + count).collect()
}

/// Each allocation that follows one from an optimizer's `step`, and is not from there itself.
fn after_optimizer(history: &History, of_entries: &[u32], origins: &Origins) -> Vec<usize> {
    let (mut known, mut was_inside) = (HashMap::new(), false);
    let allocations =
        (history.inherited..of_entries.len()).filter(|&index| history.entries[index].action == Action::Alloc);
    let follows_step = |&index: &usize| {
        let is_inside = *known.entry(of_entries[index]).or_insert_with_key(|&origin| {
            origins.frames(origin).any(|frame| frame.name == "step" && frame.file.contains("optim"))
        });
        std::mem::replace(&mut was_inside, is_inside) && !is_inside
    };
    allocations.filter(follows_step).collect()
}
