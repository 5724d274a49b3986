//! Models of other allocators' policies, to show what they would have held for the same trace.
//!
//! They run on the same terms as the dry backend: the limit is the device's capacity, and work on a stream
//! finishes only when it is waited for, or at a step.

mod blocks;
mod expandable;
mod ge;
mod torch;

use std::io;

use crate::layout::{Kind, Layout};
use crate::trace::{Event, Trace};
use blocks::{BlockId, Blocks};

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
}

impl Policy {
    /// Every policy, in the order that they are shown.
    pub const ALL: [Self; 3] = [Self::Torch, Self::TorchExpandable, Self::Ge];

    /// Its name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::Torch => "torch",
            Self::TorchExpandable => "torch_expandable",
            Self::Ge => "ge",
        }
    }

    /// Its name for people.
    pub fn title(self) -> &'static str {
        match self {
            Self::Torch => "PyTorch default",
            Self::TorchExpandable => "PyTorch expandable",
            Self::Ge => "GE",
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
    shared: bool,
}

/// A policy part-way through a trace.
pub struct Model {
    policy: Policy,
    padding: u64,
    blocks: Blocks,
    slots: Vec<Option<Live>>,
    pending: Vec<BlockId>,
    retries: u64,
}

impl Model {
    /// A model that holds nothing yet.
    pub fn new(policy: Policy, device: Device) -> Self {
        Self {
            policy,
            padding: if device.npu_padding { 32 } else { 0 },
            blocks: Blocks::new(device.limit),
            slots: Vec::new(),
            pending: Vec::new(),
            retries: 0,
        }
    }

    /// Applies the next event of a trace.
    pub fn apply(&mut self, event: Event) -> Result<(), OutOfMemory> {
        match event {
            Event::Alloc { slot, bytes, stream } => return self.alloc(slot as usize, bytes, stream),
            Event::Free { slot } => self.free(slot as usize),
            Event::Use { slot, stream } => {
                if let Some(Some(live)) = self.slots.get_mut(slot as usize) {
                    live.shared |= stream != live.stream;
                }
            }
            Event::Step => self.synchronize(),
        }
        Ok(())
    }

    /// Ends a pass: frees what is left live, and lets all streams finish.
    pub fn end_pass(&mut self) {
        (0..self.slots.len()).for_each(|slot| self.free(slot));
        self.synchronize();
    }

    /// Waits for all streams and gives back all that it can, as `empty_cache` does.
    pub fn release_cache(&mut self) {
        self.synchronize();
        match self.policy {
            Policy::Torch | Policy::Ge => self.blocks.release_free_segments(),
            Policy::TorchExpandable => expandable::unmap_free_pages(&mut self.blocks),
        }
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
        let live = self.slots.iter().flatten().map(|live| (live.block, Kind::Live, 0, live.bytes));
        let pending = self.pending.iter().map(|&id| (id, Kind::Pending, 0, self.blocks[id].size));
        let free = self.blocks.free_blocks().map(|id| {
            let (offset, length) = match self.policy {
                Policy::TorchExpandable => expandable::inner_pages(self.blocks[id]),
                _ if self.blocks.is_whole_segment(id) => (0, self.blocks[id].size),
                _ => (0, 0),
            };
            (id, Kind::Idle, offset.min(self.blocks[id].size), length)
        });
        let mut parts: Vec<_> = live.chain(pending).chain(free).collect();
        parts.sort_unstable_by_key(|part| self.blocks[part.0].address);
        let mut layout = Layout::default();
        for (id, kind, offset, length) in parts {
            let rest = if kind == Kind::Live { Kind::Rounding } else { Kind::Hole };
            layout.push(rest, offset);
            layout.push(kind, length);
            layout.push(rest, self.blocks[id].size - offset - length);
        }
        layout
    }

    /// Its totals so far.
    pub fn outcome(&self) -> Outcome {
        let Blocks { peak_held, driver_calls, .. } = self.blocks;
        Outcome { peak_held_bytes: Some(peak_held), driver_calls, retries: self.retries }
    }

    fn alloc(&mut self, slot: usize, bytes: u64, stream: u32) -> Result<(), OutOfMemory> {
        let block = self.place(bytes, stream).or_else(|| {
            self.retries += 1;
            self.release_cache();
            self.place(bytes, stream)
        });
        let block = block.ok_or(OutOfMemory)?;
        if self.slots.len() <= slot {
            self.slots.resize(slot + 1, None);
        }
        self.slots[slot] = Some(Live { block, bytes, stream, shared: false });
        Ok(())
    }

    fn place(&mut self, bytes: u64, stream: u32) -> Option<BlockId> {
        match self.policy {
            Policy::Torch => torch::place(&mut self.blocks, bytes + self.padding, stream),
            Policy::TorchExpandable => {
                expandable::place(&mut self.blocks, bytes + self.padding, stream, self.padding > 0)
            }
            Policy::Ge => ge::place(&mut self.blocks, bytes, stream),
        }
    }

    fn free(&mut self, slot: usize) {
        let Some(live) = self.slots.get_mut(slot).and_then(Option::take) else { return };
        if live.shared {
            self.pending.push(live.block);
        } else {
            self.blocks.free(live.block);
        }
    }

    fn synchronize(&mut self) {
        for block in self.pending.drain(..) {
            self.blocks.free(block);
        }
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
