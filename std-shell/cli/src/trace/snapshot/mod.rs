//! Memory snapshots from PyTorch and torch_npu.

mod entry;
mod history;
mod pickle;
mod ranges;
mod segments;
mod sleep;
mod stacks;
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;

use super::builder::{Builder, Name, Refusal, Request};
use super::{Evidence, Failure, Fault, Recorded, Trace};
use crate::layout::{Kind, Layout};
use entry::{Action, DEFAULT_POOL, Entry};
use history::History;
use pickle::Pickle;
use ranges::Ranges;
use stacks::Stacks;

pub(super) fn read(source: impl BufRead, device: Option<usize>, name: &str) -> Result<Trace, Fault> {
    let pickle = Pickle::read(source)?;
    let converted = convert(&pickle, device, name);
    if pickle.is_exhausted() {
        return Err("the pickle repeats its own parts far more than a snapshot does".into());
    }
    converted
}

fn convert(pickle: &Pickle, device: Option<usize>, name: &str) -> Result<Trace, Fault> {
    let mut builder = Builder::default();
    let history = History::read(pickle, device, &mut builder.warnings)?;
    let (mut stacks, entries) = (Stacks::default(), &history.entries);
    let origins: Vec<u32> =
        entries.iter().map(|entry| stacks.origin(pickle, entry, &mut builder.origins)).collect();
    let mut step_ends = steps::ends(pickle, &history, &origins, &builder.origins).into_iter().peekable();

    let is_npu = is_padded(&entries[history.inherited..]).unwrap_or(builder.origins.mention("torch_npu"));
    builder.recorded = Some(Recorded {
        device: history.device,
        is_npu,
        npu_padding: is_npu,
        is_expandable: history.is_expandable,
        inherited_blocks: history.inherited,
        ..Recorded::default()
    });
    if history.is_final_state {
        builder.evidence = Evidence::FinalState;
    }
    if !history.omits_segments {
        builder.reserved(history.at_start.bytes);
    }

    let last_failure = entries.iter().rposition(|entry| entry.action == Action::OutOfMemory);
    let mut player =
        Player { builder, history: &history, segments: history.at_start.clone(), pools: BTreeMap::new() };
    // How many events come before each entry.
    let mut starts = Vec::with_capacity(entries.len());
    if history.inherited == 0 {
        player.keep_pools()?;
    }
    for (index, entry) in entries.iter().enumerate() {
        while step_ends.next_if(|&end| end <= index).is_some() {
            player.builder.mark_step();
        }
        starts.push(player.builder.summary.events);
        (player.play(entry, origins[index], Some(index) == last_failure))
            .map_err(|refusal| format!("the block at {:#x}: {refusal}", entry.address))?;
        if index + 1 == history.inherited {
            player.keep_pools()?;
        }
    }
    if step_ends.next().is_some() {
        player.builder.mark_step();
    }

    let mut trace = player.builder.finish(name)?;
    let (peak, failed) = (trace.summary.peak_event, trace.failure.filter(|failure| failure.is_replayed));
    let until_peak = match failed.zip(last_failure) {
        Some((failure, index)) if failure.event == peak => index,
        Some((failure, _)) if failure.event < peak => starts.partition_point(|&start| start + 2 <= peak),
        _ => starts.partition_point(|&start| start <= peak),
    };
    trace.recorded.get_or_insert_default().layout =
        (!history.omits_segments).then(|| layout_after(history.at_start, &entries[..until_peak]));
    Ok(trace)
}

/// Makes events of a history's entries. Each of PyTorch's private pools becomes a private set.
struct Player<'a> {
    builder: Builder,
    history: &'a History,
    segments: Ranges,
    /// The size of each live block, by address, of each pool that is not released.
    pools: BTreeMap<u64, HashMap<u64, u64>>,
}

impl Player<'_> {
    fn play(&mut self, entry: &Entry, origin: u32, is_last_failure: bool) -> Result<(), Refusal> {
        let Entry { address, size, stream, pool, .. } = *entry;
        let set = (pool != DEFAULT_POOL).then_some(Name::Number(pool));
        let request = Request { set, ..Request::new(size, Name::Number(stream), origin) };
        match entry.action {
            Action::Alloc | Action::Wake => {
                if pool != DEFAULT_POOL {
                    self.pools.entry(pool).or_default().insert(address, size);
                }
                self.builder.alloc(Name::Number(address), request)
            }
            Action::Free => {
                self.pools.get_mut(&pool).map(|live| live.remove(&address));
                self.builder.free(&Name::Number(address))
            }
            Action::Reserve | Action::Release => {
                self.segments.apply(entry, Action::Reserve);
                self.builder.reserved(self.segments.bytes);
                // PyTorch gives back a pool's memory only once its graphs are gone.
                let is_released = entry.action == Action::Release && self.pools.remove(&pool).is_some();
                if is_released { self.builder.release(&Name::Number(pool)) } else { Ok(()) }
            }
            Action::OutOfMemory => {
                let mut state = Failure {
                    held_bytes: self.segments.bytes,
                    free_bytes: Some(address),
                    ..Failure::default()
                };
                if is_last_failure {
                    let others = self.free_in_pools().into_iter().filter(|&(other, _)| other != pool);
                    state.kept_bytes = others.map(|(_, bytes)| bytes).sum();
                    state.pending_bytes = self.history.pending_at_failure;
                }
                self.builder.fail(request, state)
            }
            Action::Complete => Ok(()),
        }
    }

    /// Has each pool keep what it had reserved before the history began, as if a block had been freed there.
    fn keep_pools(&mut self) -> Result<(), Refusal> {
        self.segments.by_pool().into_keys().for_each(|pool| _ = self.pools.entry(pool).or_default());
        for (pool, bytes) in self.free_in_pools().into_iter().filter(|&(_, bytes)| bytes > 0) {
            let (id, stream) =
                (Name::Text(Box::default()), self.history.pool_streams.get(&pool).copied().unwrap_or(0));
            let request =
                Request { set: Some(Name::Number(pool)), ..Request::new(bytes, Name::Number(stream), 0) };
            self.builder.alloc(id.clone(), request)?;
            self.builder.free(&id)?;
        }
        Ok(())
    }

    /// The reserved bytes that are not live, in each pool that is not released.
    fn free_in_pools(&self) -> Vec<(u64, u64)> {
        let free = |(pool, bytes): (u64, u64)| {
            Some((pool, bytes.saturating_sub(self.pools.get(&pool)?.values().sum())))
        };
        self.segments.by_pool().into_iter().filter_map(free).collect()
    }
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
            Action::Alloc | Action::Wake => live.insert(entry.address, entry.size),
            Action::Free => live.remove(&entry.address),
            _ => None,
        };
    }
    let mut layout = Layout::default();
    // A block of an expandable segment can reach over several of its mapped runs.
    let mut live_until = 0;
    for (start, end, pool) in segments.iter() {
        let (hole, idle) =
            if pool == DEFAULT_POOL { (Kind::Hole, Kind::Idle) } else { (Kind::Kept, Kind::Kept) };
        let mut next = live_until.clamp(start, end);
        layout.push(Kind::Live, next - start);
        for (&address, &size) in live.range(start..end) {
            live_until = live_until.max(address.saturating_add(size));
            layout.push(hole, address.saturating_sub(next));
            layout.push(Kind::Live, live_until.min(end) - address.max(next));
            next = live_until.min(end);
        }
        layout.push(if next == start { idle } else { hole }, end - next);
    }
    layout
}
