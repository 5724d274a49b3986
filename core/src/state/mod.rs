//! Everything that a pool's lock guards, and every decision made under it. Nothing here calls the backend.
#![forbid(unsafe_code)]

mod check;
mod claim;
mod idle;
mod page_map;
mod plan;
mod release;
mod sets;
mod spot;
mod walk;
mod warm;

pub(crate) use idle::{Backoff, Idle};
pub(crate) use page_map::PageMap;
pub(crate) use plan::{Effort, Progress, Step, Want};
pub use sets::PrivateSet;

use crate::placement::{Node, Space, Zone};
use crate::streams::{MarkList, NO_STREAM, Slot, Timeline};
use crate::table::{Id, NIL, Table};
use crate::{
    Capabilities, Event, EventKind, MemoryKind, PoolConfig, Properties, Range, Refusal, Stats, Stream,
    TableSource,
};

/// Blocks up to this size get addresses of their own, so that they do not pin the pages of large holes.
pub(crate) const SMALL_BLOCK: u64 = 512 << 10;
pub(crate) const LARGE_ZONE: Zone = 0;
pub(crate) const SMALL_ZONE: Zone = 1;
/// This zone and those above it belong to private sets.
pub(crate) const FIRST_PRIVATE_ZONE: Zone = 2;

/// A free makes at most two marks. They are set aside while the block lives, so that freeing cannot fail.
const MARKS_PER_BLOCK: u64 = 2;

/// What a pool keeps with each node: a [`Hole`] or a [`Tenant`], in the same sixteen bytes.
#[derive(Clone, Copy)]
pub(crate) struct Extra(u64, u32, u32);

/// The contents of a hole, or of a claim.
#[derive(Clone, Copy)]
pub(crate) struct Hole {
    /// How many bytes from its start are backed. The warm path needs no page record because of it.
    pub(crate) backed: u64,
    pub(crate) marks: MarkList,
}

/// The contents of a live or deferred block.
#[derive(Clone, Copy)]
pub(crate) struct Tenant {
    pub(crate) size: u64,
    /// The other streams that use it, and its pins.
    pub(crate) uses: Id,
    /// The low half of the epoch in its own lane that covers its earlier owners' work.
    pub(crate) inherited: u32,
}

impl From<Hole> for Extra {
    #[inline]
    fn from(hole: Hole) -> Self {
        Self(hole.backed, hole.marks.first, hole.marks.last)
    }
}

impl From<Tenant> for Extra {
    #[inline]
    fn from(tenant: Tenant) -> Self {
        Self(tenant.size, tenant.uses, tenant.inherited)
    }
}

impl Extra {
    #[inline]
    pub(crate) fn hole(self) -> Hole {
        Hole { backed: self.0, marks: MarkList { first: self.1, last: self.2 } }
    }

    #[inline]
    pub(crate) fn tenant(self) -> Tenant {
        Tenant { size: self.0, uses: self.1, inherited: self.2 }
    }
}

/// A block keeps its slot and tag in the link that only holes need.
impl Node<Extra> {
    #[inline]
    pub(crate) fn slot(&self) -> Slot {
        self.back as Slot
    }

    pub(crate) fn tag(&self) -> u16 {
        (self.back >> 16) as u16
    }

    #[inline]
    fn label(&mut self, slot: Slot, tag: u16) {
        self.back = u32::from(tag) << 16 | u32::from(slot);
    }
}

/// What a pool keeps with each region.
pub(crate) struct Supply {
    /// The segment or reservation exactly as the backend gave it.
    pub(crate) grant: Range,
    /// The pages that are backed, or will be again on resuming. Empty unless the pool is paged.
    pub(crate) backed: PageMap,
    /// From a suspend to the end of the resume, the pages that really are.
    pub(crate) resident: Option<PageMap>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The backend's properties have not been read yet.
    New,
    Running,
    /// A suspend or resume is under way.
    Changing,
    /// Until its work has finished, blocks can still be freed.
    Closing,
    Suspended,
    Closed,
    Forked,
}

pub(crate) struct State {
    pub(crate) phase: Phase,
    pub(crate) space: Space<Extra, Supply>,
    pub(crate) timeline: Timeline,
    /// The backend's, but for `page_size`, which is the pool's.
    pub(crate) properties: Properties,
    /// How much more than the backend's alignment a reservation needs to start on a page.
    pub(crate) page_slack: u64,
    /// Only the fields that change with each call are kept up to date; see [`State::stats`].
    pub(crate) stats: Stats,
    /// Blocks larger than this go to the large zone.
    small_block: u64,
    marks_per_block: u64,
    /// A list of freed blocks that more than one stream still uses.
    deferred: Id,
    deferred_blocks: u32,
    deferred_bytes: u64,
    /// Where the last long search for idle pages stopped.
    rover: Id,
    pub(crate) shedding: Backoff,
    sets: Table<sets::Entry>,
    /// Streams that are capturing.
    pub(crate) captures: u32,
    pub(crate) pins: u64,
    /// Slow paths under way.
    pub(crate) errands: u32,
    /// Fences that lanes keep for polling, and the lane that was polled last.
    pub(crate) kept_fences: u32,
    pub(crate) last_polled: Slot,
    pub(crate) observed: bool,
    pub(crate) sequence: u64,
}

impl State {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            phase: Phase::New,
            space: Space::new(0, Extra(0, NIL, NIL), source),
            timeline: Timeline::new(source),
            properties: Properties::new(MemoryKind::Fixed),
            page_slack: 0,
            stats: Stats::ZERO,
            small_block: 0,
            marks_per_block: 0,
            deferred: NIL,
            deferred_blocks: 0,
            deferred_bytes: 0,
            rover: NIL,
            shedding: Backoff::NONE,
            sets: Table::new(source),
            captures: 0,
            pins: 0,
            errands: 0,
            kept_fences: 0,
            last_polled: NO_STREAM,
            observed: false,
            sequence: 0,
        }
    }

    pub(crate) fn start(&mut self, backend: Properties, config: &PoolConfig) -> Result<(), Refusal> {
        if self.phase != Phase::New {
            return Ok(());
        }
        let page_size = config.page_size.unwrap_or(backend.page_size);
        let fixed = backend.kind == MemoryKind::Fixed;
        let rules = [
            (backend.alignment.is_power_of_two(), "the backend's alignment is not a power of two"),
            (
                backend.alignment.max(backend.tail_padding) <= 1 << 32,
                "the alignment or tail padding is above 4 GiB",
            ),
            (
                page_size.is_power_of_two() && backend.page_size.is_power_of_two(),
                "the page size is not a power of two",
            ),
            (page_size >= backend.page_size, "the page size is below the backend's"),
            (page_size <= backend.largest_region.min(1 << 40), "the page size is too large"),
            (fixed || page_size >= backend.alignment, "the page size is below the alignment"),
        ];
        if let Some(&(_, broken)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(Refusal::BadConfig(broken));
        }
        self.properties = Properties { page_size, ..backend };
        self.page_slack = page_size - backend.page_size;
        self.space.set_unit(backend.alignment);
        self.small_block = if fixed { 0 } else { SMALL_BLOCK.min(page_size / 4) };
        self.marks_per_block = if self.can(Capabilities::FENCES) { MARKS_PER_BLOCK } else { 0 };
        self.phase = Phase::Running;
        Ok(())
    }

    #[inline]
    pub(crate) fn can(&self, capability: Capabilities) -> bool {
        self.properties.capabilities.contains(capability)
    }

    #[inline]
    pub(crate) fn page(&self) -> u64 {
        self.properties.page_size
    }

    pub(crate) fn is_paged(&self) -> bool {
        self.properties.kind == MemoryKind::Pages
    }

    /// Refuses unless blocks can be allocated.
    pub(crate) fn ensure_running(&self) -> Result<(), Refusal> {
        self.ensure_open()?;
        match self.phase {
            Phase::Changing | Phase::Suspended => Err(Refusal::Suspended),
            // Not `Closed`, which callers take as final: the close can still fail.
            Phase::Closing => Err(Refusal::Busy),
            _ => Ok(()),
        }
    }

    /// Refuses unless blocks can be freed.
    #[inline]
    pub(crate) fn ensure_open(&self) -> Result<(), Refusal> {
        if matches!(self.phase, Phase::Closed | Phase::Forked) { Err(self.why_not_open()) } else { Ok(()) }
    }

    #[cold]
    fn why_not_open(&self) -> Refusal {
        if self.phase == Phase::Closed { Refusal::Closed } else { Refusal::Forked }
    }

    pub(crate) fn ensure_no_capture(&self) -> Result<(), Refusal> {
        if self.captures > 0 { Err(Refusal::Capturing) } else { Ok(()) }
    }

    /// Refuses unless the memory under live blocks may be taken away.
    pub(crate) fn ensure_releasable(&self) -> Result<(), Refusal> {
        self.ensure_no_capture()?;
        if self.pins > 0 { Err(Refusal::Pinned) } else { Ok(()) }
    }

    /// The slot for `stream`. A backend without fences does its work at once, so it needs none.
    pub(crate) fn enrol(&mut self, stream: Option<Stream>) -> Result<Slot, Refusal> {
        match stream {
            Some(stream) if self.can(Capabilities::FENCES) => self.timeline.lanes.enrol(stream),
            _ => Ok(NO_STREAM),
        }
    }

    /// The lane whose order lets a block on `slot` reuse pending memory. The CPU is on none.
    #[inline]
    fn taker(&self, slot: Slot) -> Slot {
        if self.can(Capabilities::CPU_ACCESS) { NO_STREAM } else { slot }
    }

    #[inline]
    fn zone_for(&self, len: u64, slot: Slot) -> Zone {
        let private = (self.captures > 0).then(|| self.timeline.lanes.get(slot).capture).flatten();
        private.unwrap_or(if len <= self.small_block { SMALL_ZONE } else { LARGE_ZONE })
    }

    /// Makes room for one claim or block to be cut from the middle of a hole.
    pub(crate) fn reserve_cut(&mut self) -> Result<(), Refusal> {
        self.space.reserve(2)?;
        self.timeline.reserve((self.stats.live_blocks + 2) * self.marks_per_block, false)
    }

    /// Makes room for `blocks` live blocks with a hole beside each, in one step and with nothing to spare.
    pub(crate) fn reserve_blocks(&mut self, blocks: u32) -> Result<(), Refusal> {
        const FOR_CLAIMS_AND_EDGES: u32 = 8;
        self.space.grow(blocks.saturating_mul(2).saturating_add(FOR_CLAIMS_AND_EDGES), true)?;
        let marked = self.stats.live_blocks + 2 * u64::from(blocks) + 2;
        self.timeline.reserve(marked * self.marks_per_block, true)
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.timeline.lanes.pending + self.deferred_bytes
    }

    pub(crate) fn stats(&self) -> Stats {
        let page_maps = self.stats.table_bytes;
        Stats {
            pending_bytes: self.pending_bytes(),
            idle_bytes: self.stats.idle_bytes.min(self.stats.held_bytes),
            regions: self.space.regions.len() as u64,
            table_bytes: page_maps + self.space.table_bytes() + self.timeline.bytes() + self.sets.bytes(),
            ..self.stats
        }
    }

    /// Numbers an event, if anybody is observing.
    #[inline]
    pub(crate) fn event(&mut self, kind: impl FnOnce() -> EventKind) -> Option<Event> {
        self.observed.then(|| {
            self.sequence += 1;
            Event { sequence: self.sequence - 1, kind: kind() }
        })
    }
}
