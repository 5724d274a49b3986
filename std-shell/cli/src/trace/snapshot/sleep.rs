//! Blocks whose memory is unmapped while they live, as when a region sleeps.

use std::collections::BTreeMap;

use super::entry::{Action, Entry};
use super::ranges::Ranges;
use crate::trace::builder::past_limit;
use crate::trace::limits;

/// Frees each block for as long as its first byte is unmapped, since it needs no memory then. Returns how
/// many of the `inherited` blocks, which are the first entries, begin awake.
pub(super) fn free_while_unmapped(
    entries: &mut Vec<Entry>,
    inherited: usize,
    at_start: &Ranges,
) -> Result<usize, String> {
    let mut recorded = std::mem::take(entries).into_iter().map(|entry| (entry.address, entry));
    let (mut awake, mut asleep): (BTreeMap<_, _>, BTreeMap<_, _>) =
        recorded.by_ref().take(inherited).partition(|&(address, _)| at_start.contains(address));
    entries.extend(awake.values());
    let (inherited, mut woken) = (awake.len(), 0);
    for (address, entry) in recorded {
        match entry.action {
            Action::Alloc => _ = awake.insert(address, entry),
            Action::Free if asleep.remove(&address).is_some() => continue,
            Action::Free => _ = awake.remove(&address),
            Action::Release => entries.extend(transfer(&mut awake, &mut asleep, &entry, Action::Free)),
            _ => {}
        }
        entries.push(entry);
        if entry.action == Action::Reserve {
            let blocks = transfer(&mut asleep, &mut awake, &entry, Action::Wake);
            woken += blocks.len();
            entries.extend(blocks);
        }
        if woken > limits::WAKINGS {
            return Err(past_limit(limits::WAKINGS, "blocks woken from sleep").to_string());
        }
    }
    Ok(inherited)
}

/// Moves the blocks that begin in a segment entry's range, and returns an entry of `action` for each.
fn transfer(
    from: &mut BTreeMap<u64, Entry>,
    to: &mut BTreeMap<u64, Entry>,
    segment: &Entry,
    action: Action,
) -> Vec<Entry> {
    let blocks = from.range(segment.address..segment.address.saturating_add(segment.size));
    let moved: Vec<_> = blocks.map(|(_, &block)| Entry { action, time: segment.time, ..block }).collect();
    to.extend(moved.iter().filter_map(|block| from.remove_entry(&block.address)));
    moved
}
