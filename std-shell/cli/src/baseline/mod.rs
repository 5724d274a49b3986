//! Models of other allocators' policies, to show what they would have held for the same trace.
//!
//! They run on the same terms as the dry backend: the limit is the device's capacity, and work on a stream
//! finishes only when it is waited for, or at a step.

mod blocks;
mod expandable;
mod ge;
mod ge_expandable;
mod sorted;
mod torch;

use std::collections::BTreeSet;
use std::io;

use crate::layout::{Kind, Layout};
use crate::trace::{Event, Trace};
use blocks::{Block, BlockId, Blocks, Cache};
use ge_expandable::GeExpandable;

/// What to say beside the models' figures with no limit, when a trace uses blocks on several streams.
pub const STREAM_CAVEAT: &str = "A trace has no clock, so a block used on a second stream is taken to be busy until the \
    next step or wait. A real device finishes sooner, so with no limit the models can hold far more here than they would there.";

/// An allocator that can be modelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// PyTorch's caching allocator with its default settings.
    Torch,
    /// The same with `expandable_segments:True`.
    TorchExpandable,
    /// GraphEngine's caching allocator: the bins of 9.1, one cache for each stream, and the retry of r1.5.
    Ge,
    /// GraphEngine's expandable mode, which maps idle pages at a second address. One allocator for each stream.
    GeExpandable,
}

impl Policy {
    /// Every policy, in the order that they are shown.
    pub const ALL: [Self; 4] = [Self::Torch, Self::TorchExpandable, Self::Ge, Self::GeExpandable];

    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Torch => "torch",
            Self::TorchExpandable => "torch_expandable",
            Self::Ge => "ge",
            Self::GeExpandable => "ge_expandable",
        }
    }

    /// Its name for people.
    pub fn title(self) -> &'static str {
        match self {
            Self::Torch => "PyTorch default",
            Self::TorchExpandable => "PyTorch expandable",
            Self::Ge => "GE",
            Self::GeExpandable => "GE expandable",
        }
    }
}

/// The device that a model runs on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Device {
    /// Its capacity in bytes.
    pub limit: Option<u64>,
    /// Whether PyTorch is torch_npu, which adds 32 bytes to each request and aligns large expandable blocks.
    pub npu_padding: bool,
}

/// The model could not serve an allocation, even after releasing its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory;

#[derive(Clone, Copy)]
struct Live {
    block: BlockId,
    bytes: u64,
    stream: u32,
    /// Whether it has ever been in [`Model::uses`].
    shared: bool,
}

/// Held bytes: their address, what they are used for, and how many they are.
type Part = (u64, Kind, u64);

/// A policy part-way through a trace.
pub struct Model {
    policy: Policy,
    padding: u64,
    blocks: Blocks,
    /// What [`Policy::GeExpandable`] keeps beside its blocks.
    stitcher: GeExpandable,
    slots: Vec<Option<Live>>,
    /// The other streams that each slot's block is used on.
    uses: BTreeSet<(u32, u32)>,
    pending: Vec<BlockId>,
    retries: u64,
}

impl Model {
    /// A model that holds nothing yet.
    pub fn new(policy: Policy, device: Device) -> Self {
        let blocks = Blocks::new(device.limit);
        Self {
            policy,
            padding: if device.npu_padding { 32 } else { 0 },
            blocks: if policy == Policy::GeExpandable { blocks.latest_first() } else { blocks },
            stitcher: GeExpandable::default(),
            slots: Vec::new(),
            uses: BTreeSet::new(),
            pending: Vec::new(),
            retries: 0,
        }
    }

    /// Applies the next event of a trace.
    pub fn apply(&mut self, event: Event) -> Result<(), OutOfMemory> {
        match event {
            Event::Alloc { slot, bytes, stream, align_log, set, .. } => {
                // They all align to 512 bytes, and a caller who needs more asks for a larger block.
                let slack = (1_u64 << align_log).saturating_sub(512);
                return self.alloc(slot as usize, bytes, bytes + slack, Cache { stream: stream as u16, set });
            }
            Event::Free { slot } => self.free(slot),
            Event::Use { slot, stream } => {
                if let Some(Some(live)) = self.slots.get_mut(slot as usize)
                    && stream != live.stream
                {
                    live.shared = true;
                    self.uses.insert((slot, stream));
                }
            }
            Event::Withdraw { slot, stream } => _ = self.uses.remove(&(slot, stream)),
            Event::Release { set } => _ = self.blocks.kept_sets.remove(&set),
            Event::Step => self.synchronize(),
        }
        Ok(())
    }

    /// Ends a pass: frees what is left live, releases the sets, and lets all streams finish.
    pub fn end_pass(&mut self) {
        (0..self.slots.len() as u32).for_each(|slot| self.free(slot));
        self.blocks.kept_sets.clear();
        self.synchronize();
    }

    /// Waits for all streams and gives back all that it can, as `empty_cache` does.
    pub fn release_cache(&mut self) {
        self.synchronize();
        match self.policy {
            Policy::Torch | Policy::Ge => self.blocks.release_free_segments(),
            Policy::TorchExpandable => expandable::unmap_free_pages(&mut self.blocks),
            Policy::GeExpandable => self.stitcher.release_cache(&mut self.blocks),
        }
    }

    /// Changes the device's capacity.
    pub fn set_limit(&mut self, limit: u64) {
        self.blocks.limit = Some(limit);
    }

    /// The address of a live block. The modelled device hands out rising addresses from 0.
    pub fn address(&self, slot: u32) -> Option<u64> {
        self.slots.get(slot as usize)?.map(|live| self.blocks[live.block].address)
    }

    /// The bytes that it holds now.
    pub fn held_bytes(&self) -> u64 {
        self.blocks.held
    }

    /// What they are used for.
    pub fn layout(&self) -> Layout {
        let mut parts = self.unused();
        for live in self.slots.iter().flatten() {
            let Block { address, size, .. } = self.blocks[live.block];
            parts.extend([
                (address, Kind::Live, live.bytes),
                (address + live.bytes, Kind::Rounding, size - live.bytes),
            ]);
        }
        parts.extend(
            self.pending.iter().map(|&id| (self.blocks[id].address, Kind::Pending, self.blocks[id].size)),
        );
        parts.sort_unstable_by_key(|part| part.0);
        let mut layout = Layout::default();
        parts.into_iter().for_each(|(_, kind, bytes)| layout.push(kind, bytes));
        layout
    }

    /// Its totals so far.
    pub fn outcome(&self) -> Outcome {
        let Blocks { peak_held, driver_calls, .. } = self.blocks;
        Outcome { peak_held_bytes: Some(peak_held), driver_calls, retries: self.retries }
    }

    /// The held bytes that are in no block.
    fn unused(&self) -> Vec<Part> {
        if self.policy == Policy::GeExpandable {
            return self.stitcher.unused(&self.blocks);
        }
        let parts = |id| {
            let block @ Block { address, size, list, .. } = self.blocks[id];
            let [hole, idle] = [Kind::Hole, Kind::Idle].map(|kind| self.blocks.kind_in(list.cache, kind));
            let (offset, length) = match self.policy {
                Policy::TorchExpandable => expandable::inner_pages(block),
                _ => (0, if self.blocks.is_whole_segment(id) { size } else { 0 }),
            };
            let (start, end) = (offset.min(size), offset.min(size) + length);
            [(address, hole, start), (address + start, idle, length), (address + end, hole, size - end)]
        };
        self.blocks.free_blocks().flat_map(parts).collect()
    }

    fn alloc(&mut self, slot: usize, bytes: u64, asked: u64, cache: Cache) -> Result<(), OutOfMemory> {
        if cache.set > 0 {
            self.blocks.kept_sets.insert(cache.set);
        }
        let block = self.place(asked, cache).or_else(|| {
            self.retries += 1;
            self.release_cache();
            self.place(asked, cache)
        });
        let block = block.ok_or(OutOfMemory)?;
        if self.slots.len() <= slot {
            self.slots.resize(slot + 1, None);
        }
        self.slots[slot] = Some(Live { block, bytes, stream: cache.stream.into(), shared: false });
        Ok(())
    }

    fn place(&mut self, bytes: u64, cache: Cache) -> Option<BlockId> {
        match self.policy {
            Policy::Torch => torch::place(&mut self.blocks, bytes + self.padding, cache),
            Policy::TorchExpandable => {
                expandable::place(&mut self.blocks, bytes + self.padding, cache, self.padding > 0)
            }
            Policy::Ge => ge::place(&mut self.blocks, bytes, cache),
            Policy::GeExpandable => self.stitcher.place(&mut self.blocks, bytes, cache),
        }
    }

    fn free(&mut self, slot: u32) {
        let Some(live) = self.slots.get_mut(slot as usize).and_then(Option::take) else { return };
        let mut is_busy = false;
        while live.shared
            && let Some(&used) = self.uses.range((slot, 0)..=(slot, u32::MAX)).next()
        {
            is_busy = self.uses.remove(&used);
        }
        if is_busy {
            self.pending.push(live.block);
        } else {
            self.reuse(live.block);
        }
    }

    fn reuse(&mut self, block: BlockId) {
        match self.policy {
            Policy::GeExpandable => self.stitcher.free(&mut self.blocks, block),
            _ => self.blocks.free(block),
        }
    }

    fn synchronize(&mut self) {
        std::mem::take(&mut self.pending).into_iter().for_each(|block| self.reuse(block));
    }
}

/// How a model did on a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The most that it held, or `None` if it ran out of memory.
    pub peak_held_bytes: Option<u64>,
    /// Pages, segments and reservations that it took or gave back, and second mappings made or removed.
    pub driver_calls: u64,
    /// How often it had to wait for the device and release its cache.
    pub retries: u64,
}

/// Runs a model over a trace, `passes` times.
pub fn run(policy: Policy, device: Device, trace: &Trace, passes: u32) -> io::Result<Outcome> {
    let mut model = Model::new(policy, device);
    for _ in 0..passes {
        for event in trace.events() {
            if model.apply(event?).is_err() {
                return Ok(Outcome { peak_held_bytes: None, ..model.outcome() });
            }
        }
        model.end_pass();
    }
    Ok(model.outcome())
}

/// Runs every model, each on a thread of its own.
pub fn run_all(device: Device, trace: &Trace, passes: u32) -> io::Result<Vec<(Policy, Outcome)>> {
    std::thread::scope(|scope| {
        let threads =
            Policy::ALL.map(|policy| scope.spawn(move || Ok((policy, run(policy, device, trace, passes)?))));
        threads.into_iter().map(|thread| thread.join().expect("a model panicked")).collect()
    })
}
