//! All that a pool's lock guards, and the changes to holes that must keep placement, streams and pages in step.

use lock_api::RawMutex;

use super::gauge::Gauge;
use super::last_views::LastViews;
use super::node::{BlockData, CLAIMED, HoleData, LARGE_ZONE, OWN_ZONE, Payload, SMALL_ZONE};
use super::pins::Pins;
use super::sets::{SetState, Sets};
use super::usage::{Decay, HugePages};
use crate::budget::{Budget, Charge};
use crate::pages::{MOST_NODES_RECOUNTED, Pages};
use crate::placement::{Role, Space, Zone};
use crate::streams::uses;
use crate::streams::{
    KeptFences, NO_STREAM, Name, PendingList, PendingRanges, StreamIndex, StreamPoint, Streams,
};
use crate::table::{Id, NIL, Queue, Table};
use crate::{
    Block, Capabilities, MemoryKind, PoolConfig, PrivateSet, Properties, Range, Refusal, Stats, Stream,
    TableSource, round_up,
};

/// Blocks up to this size go to the small zone.
const SMALL_BLOCK: u64 = 512 << 10;
/// A free makes at most two pending ranges. They are set aside while the block lives, so that freeing cannot fail.
const RANGES_PER_BLOCK: u64 = 2;
/// The nodes that are looked through, on average, for each stream that is retired.
const NODES_PER_RETIRED_STREAM: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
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

pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) space: Space<Payload>,
    pub(super) streams: Streams,
    pub(super) pending: PendingRanges,
    pub(super) deferred_bytes: u64,
    pub(super) fences: KeptFences,
    /// The deferred blocks that a launch may still follow, oldest first, each with the thread that freed it.
    pub(super) latest_frees: Table<(usize, Id)>,
    /// Whose blocks with no stream are, once that is known: an owner on a device, and otherwise nobody's.
    pub(super) streamless: Option<StreamIndex>,
    pub(super) pages: Pages,
    pub(super) pins: Pins,
    pub(super) sets: Sets,
    pub(super) last_views: LastViews,
    /// The backend's, with the pool's own page size, alignment and padding.
    pub(super) properties: Properties,
    /// The properties that the pool's settings can raise, as the backend gave them.
    pub(super) backend_page_size: u64,
    pub(super) backend_alignment: u64,
    /// Larger blocks start on a backend's page, and take whole ones.
    pub(super) largest_packed: u64,
    /// The largest size that the warm path may serve. It is 0 while the budget holds more than a lowered limit.
    pub(super) largest_warm: u64,
    /// Captures that the pool has been told of without a stream.
    pub(super) captures: u32,
    /// The figures that none of the parts above keeps. [`State::stats`] has them all.
    pub(super) counters: Stats,
    /// Slow paths under way, and the addresses that they have claimed.
    pub(super) slow_paths: u32,
    pub(super) claimed_bytes: u64,
    /// The pieces of all stitched blocks.
    pub(super) pieces: u64,
    /// The pieces chosen for a request, with their holes. They mean nothing once the lock has been released.
    pub(super) chosen: Table<(Id, Range)>,
    pub(super) gauge: Gauge,
    /// Of the large zone, and of the small.
    pub(super) huge_pages: [HugePages; 2],
    pub(super) decay: Decay,
    /// The backend said that it could alias, and has since answered that it cannot.
    pub(super) has_lost_aliasing: bool,
    /// Every hole that has idle memory, and some other nodes, while it has room for all the nodes. It has none until
    /// a search by size first fails.
    pub(super) maybe_idle: Queue,
    /// How many frees in a row skip the idle budget after a try that released nothing, and how many are left to.
    pub(super) auto_trim_skips: u32,
    pub(super) auto_trim_skips_left: u32,
    pub(super) is_observed: bool,
    pub(super) next_event: u64,
    pub(super) has_undeclared_uses: bool,
    pub(super) keeps_slabs_apart: bool,
    small_block: u64,
    ranges_per_block: u64,
    /// The live blocks that the tables were sized for.
    pub(super) reserved_blocks: u64,
    /// The uses of live blocks that they were sized for, and those that there are.
    reserved_uses: u64,
    pub(super) live_uses: u64,
}

impl State {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            phase: Phase::New,
            space: Space::new(0, source),
            streams: Streams::new(source),
            pending: PendingRanges::new(source),
            deferred_bytes: 0,
            fences: KeptFences::new(source),
            latest_frees: Table::new(source),
            streamless: None,
            pages: Pages::new(MemoryKind::Fixed, 1, source),
            pins: Pins::new(source),
            sets: Sets::new(source),
            last_views: LastViews::new(source),
            properties: Properties::new(MemoryKind::Fixed),
            backend_page_size: 0,
            backend_alignment: 0,
            largest_packed: u64::MAX,
            largest_warm: 0,
            captures: 0,
            counters: Stats::ZERO,
            slow_paths: 0,
            claimed_bytes: 0,
            pieces: 0,
            chosen: Table::new(source),
            gauge: Gauge::UNREAD,
            huge_pages: [HugePages::NONE_EARNED; 2],
            decay: Decay::NEW,
            has_lost_aliasing: false,
            maybe_idle: Queue::new(source),
            auto_trim_skips: 0,
            auto_trim_skips_left: 0,
            is_observed: false,
            next_event: 0,
            has_undeclared_uses: false,
            keeps_slabs_apart: false,
            small_block: 0,
            ranges_per_block: 0,
            reserved_blocks: 0,
            reserved_uses: 0,
            live_uses: 0,
        }
    }

    pub(super) fn start(&mut self, backend: Properties, config: &PoolConfig) -> Result<(), Refusal> {
        if self.phase != Phase::New {
            return Ok(());
        }
        self.properties = config.apply_to(backend)?;
        let Properties { kind, page_size, alignment, .. } = self.properties;
        (self.backend_page_size, self.backend_alignment) = (backend.page_size, backend.alignment);
        self.pages = Pages::new(kind, page_size, self.space.nodes.source());
        self.space.set_unit(alignment);
        self.has_undeclared_uses = config.undeclared_uses && self.can(Capabilities::FENCES);
        let is_device = self.can(Capabilities::FENCES) && !self.can(Capabilities::CPU_ACCESS);
        self.streamless = (!is_device).then_some(NO_STREAM);
        let has_one_zone = kind == MemoryKind::Fixed;
        self.keeps_slabs_apart = config.keeps_slabs_apart && !has_one_zone;
        self.small_block =
            if has_one_zone || self.keeps_slabs_apart { 0 } else { SMALL_BLOCK.min(page_size / 4) };
        if config.align_large_blocks && kind == MemoryKind::Pages {
            // The large zone then has only whole pages, so none of its holes starts inside one.
            (self.largest_packed, self.small_block) = (backend.page_size / 2, backend.page_size - 1);
        }
        self.ranges_per_block = if self.can(Capabilities::FENCES) { RANGES_PER_BLOCK } else { 0 };
        (self.largest_warm, self.phase) = (self.largest_packed, Phase::Running);
        Ok(())
    }

    #[inline]
    pub(super) fn can(&self, capability: Capabilities) -> bool {
        self.properties.capabilities.contains(capability)
    }

    #[inline]
    pub(super) fn stitches(&self) -> bool {
        self.can(Capabilities::ALIAS)
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.largest_warm == 0
    }

    pub(super) fn set_over_limit(&mut self, is_over: bool) {
        self.largest_warm = if is_over { 0 } else { self.largest_packed };
    }

    pub(super) fn makes_views(&self) -> bool {
        self.stitches() && !self.has_lost_aliasing
    }

    /// Refuses unless blocks can be allocated.
    pub(super) fn ensure_running(&self) -> Result<(), Refusal> {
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
    pub(super) fn ensure_open(&self) -> Result<(), Refusal> {
        if matches!(self.phase, Phase::Closed | Phase::Forked) { Err(self.why_not_open()) } else { Ok(()) }
    }

    #[cold]
    fn why_not_open(&self) -> Refusal {
        if self.phase == Phase::Closed { Refusal::Closed } else { Refusal::Forked }
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.captures > 0 || self.streams.has_private_zones()
    }

    /// Whether the pool may use fences, and so move or give back memory.
    pub(super) fn may_wait(&self) -> bool {
        self.ensure_may_wait().is_ok()
    }

    pub(super) fn ensure_may_wait(&self) -> Result<(), Refusal> {
        if self.is_capturing() { Err(Refusal::Capturing) } else { Ok(()) }
    }

    /// The node of a live block.
    #[inline]
    pub(super) fn resolve(&self, block: Block) -> Result<Id, Refusal> {
        self.ensure_open()?;
        self.space.resolve(block)
    }

    /// The index that blocks allocated on `stream` belong to.
    pub(super) fn register_own(&mut self, stream: Option<Stream>) -> Result<StreamIndex, Refusal> {
        match (stream, self.streamless) {
            (Some(stream), _) => self.register(self.own_name(stream)),
            (None, Some(index)) => Ok(index),
            (None, None) => self.register(Name::Owner(None)).inspect(|&index| self.streamless = Some(index)),
        }
    }

    #[inline(always)]
    pub(super) fn own_name(&self, stream: Stream) -> Name {
        if self.has_undeclared_uses { Name::Owner(Some(stream)) } else { Name::Stream(stream) }
    }

    /// The index of `name`. A backend without fences does its work at once, so its streams need none.
    pub(super) fn register(&mut self, name: Name) -> Result<StreamIndex, Refusal> {
        if !self.can(Capabilities::FENCES) {
            return Ok(NO_STREAM);
        }
        // One pass over the nodes serves many streams. Tables that were sized up front must not grow instead.
        let records = self.space.nodes.len() + self.streams.indices().len();
        let enough = if self.reserved_blocks > 0 { 1 } else { 1 + records / NODES_PER_RETIRED_STREAM };
        if self.streams.worth_recycling() >= enough && self.streams.find(name).is_none() {
            self.recycle_streams();
        }
        self.streams.register(name).or_else(|refusal| {
            (self.streams.worth_recycling() > 0).then(|| self.recycle_streams()).ok_or(refusal)?;
            self.streams.register(name)
        })
    }

    /// Takes forgotten streams off the live blocks that name them, so that a new stream can have their index.
    #[cold]
    fn recycle_streams(&mut self) {
        for id in 0..self.space.nodes.len() as Id {
            let node = &mut self.space.nodes[id];
            if node.role.is_live() {
                let (block, streams) = (node.block(), &self.streams);
                node.set_block(BlockData { stream: streams.unless_forgotten(block.stream), ..block });
                let count = uses::count(&self.pending, block.uses);
                let uses = uses::drop_forgotten(&mut self.pending, streams, block.uses);
                self.replace_uses(id, count, uses);
            }
        }
        self.streams.recycle();
    }

    /// The stream whose order lets a block on `stream` reuse pending memory. The CPU is on none.
    #[inline]
    pub(super) fn reuser(&self, stream: StreamIndex) -> StreamIndex {
        if self.can(Capabilities::CPU_ACCESS) { NO_STREAM } else { stream }
    }

    #[inline]
    pub(super) fn zone_for(&self, len: u64, stream: StreamIndex) -> Zone {
        self.streams.private_zone(stream).unwrap_or(self.public_zone(len))
    }

    #[inline]
    pub(super) fn public_zone(&self, len: u64) -> Zone {
        if len <= self.small_block { SMALL_ZONE } else { LARGE_ZONE }
    }

    /// The addresses that a block of `size` bytes takes.
    #[inline]
    pub(super) fn len_for(&self, size: u64) -> Result<u64, Refusal> {
        let len = self.space.len_for(size, self.properties.tail_padding)?;
        if size <= self.largest_packed {
            return Ok(len);
        }
        round_up(len, self.backend_page_size).ok_or(Refusal::TooLarge(size))
    }

    /// The pending ranges to keep spare for the live blocks, their pieces, `more` others and the uses still to come.
    #[inline]
    pub(super) fn ranges_needed(&self, more: u64) -> u64 {
        self.ranges_for_frees(more) + self.reserved_uses.saturating_sub(self.live_uses)
    }

    /// Makes room for one claim or block to be cut from the middle of a hole.
    pub(super) fn reserve_cut(&mut self) -> Result<(), Refusal> {
        self.space.reserve(2)?;
        self.watch_if_large();
        self.pending.reserve(self.ranges_needed(2), false)
    }

    /// Makes room for a live block to be declared on one more stream.
    pub(super) fn reserve_use(&mut self) -> Result<(), Refusal> {
        self.pending.reserve(self.ranges_for_frees(0) + 1, false)
    }

    /// The pending ranges without which the live blocks, and `more` others, could not be freed.
    #[inline]
    pub(super) fn ranges_for_frees(&self, more: u64) -> u64 {
        (self.counters.live_blocks + self.pieces + more) * self.ranges_per_block
    }

    /// Gives a live block another list of uses. The old one had `old_count`.
    pub(super) fn replace_uses(&mut self, id: Id, old_count: u64, uses: Id) {
        self.live_uses = self.live_uses - old_count + uses::count(&self.pending, uses);
        let node = &mut self.space.nodes[id];
        node.set_block(BlockData { uses, ..node.block() });
    }

    /// Makes room for `blocks` more live blocks with a hole beside each, for `streams` streams and for `uses` more uses. It
    /// takes each table in one step, with nothing to spare.
    pub(super) fn reserve_tables(&mut self, blocks: u32, streams: u16, uses: u32) -> Result<(), Refusal> {
        const FOR_CLAIMS_AND_EDGES: u32 = 8;
        self.space.grow(blocks.saturating_mul(2).saturating_add(FOR_CLAIMS_AND_EDGES), true)?;
        self.watch_if_large();
        // Firmware without streams has the least room, and pays for these two only if it uses them.
        if self.can(Capabilities::FENCES) {
            self.space.reserve_index()?;
            self.pins.reserve(self.space.nodes.len())?;
            // Index 0 is no stream's, and blocks with no stream take one.
            self.streams.cover(usize::from(streams) * (1 + usize::from(self.has_undeclared_uses)) + 2)?;
            self.fences.reserve(streams.into())?;
            let (blocks, uses) = (u64::from(blocks), u64::from(uses));
            // Each hole has room for one pending range.
            self.pending.reserve(self.ranges_for_frees(blocks + 2) + blocks + uses, true)?;
            self.reserved_uses = self.live_uses + uses;
        }
        self.reserved_blocks = self.counters.live_blocks + u64::from(blocks);
        Ok(())
    }

    /// Whether [`State::reserve_cut`] would leave the tables as they are.
    pub(super) fn has_room_for_cut(&self) -> bool {
        self.space.spare_records() >= 2 && self.pending.spare_records() >= self.ranges_needed(2)
    }

    /// Frees the records of the pending ranges that have passed, which otherwise stay until they are met.
    pub(super) fn drop_passed_ranges(&mut self) {
        for id in 0..self.space.nodes.len() as Id {
            let node = &mut self.space.nodes[id];
            if node.role.is_hole() {
                let pending = self.pending.drop_passed(&self.streams, node.hole().pending);
                node.set_hole(HoleData { pending, ..node.hole() });
            }
        }
    }

    pub(super) fn pending_bytes(&self) -> u64 {
        self.streams.pending_for(NO_STREAM) + self.deferred_bytes
    }

    /// The bytes of the pages or segments that lie wholly inside public holes.
    #[inline]
    pub(super) fn idle_bytes(&mut self) -> u64 {
        let least = self.least_idle();
        self.pages.watch_idle(&self.space, || public_holes(&self.space, least, usize::MAX))
    }

    /// The memory in the holes of private sets. It goes through all of those, so it is for explaining a failure.
    pub(super) fn bytes_kept_by_sets(&self) -> u64 {
        let holes = self.sets.zones().flat_map(|zone| self.space.holes_rising(zone, 0, usize::MAX));
        let ranges = holes.map(|id| self.space.nodes[id].range());
        ranges.map(|range| range.len.saturating_sub(self.pages.missing(range))).sum()
    }

    fn watch_if_large(&mut self) {
        if self.space.nodes.len() > MOST_NODES_RECOUNTED {
            self.idle_bytes();
        }
    }

    pub(super) fn stats(&mut self) -> Stats {
        let idle_bytes = self.idle_bytes();
        let streams = self.streams.table_bytes()
            + self.pending.table_bytes()
            + self.fences.table_bytes()
            + self.latest_frees.bytes();
        let table_bytes = self.space.table_bytes()
            + self.maybe_idle.table_bytes()
            + self.chosen.bytes()
            + streams
            + self.sets.table_bytes()
            + self.last_views.table_bytes()
            + self.pins.table_bytes();
        self.pages.complete(Stats {
            pending_bytes: self.pending_bytes(),
            idle_bytes,
            table_bytes,
            peak_block_bytes: self.counters.peak_block_bytes.max(self.decay.earlier_peak_block_bytes),
            ..self.counters
        })
    }

    /// Notes that the block or piece `id`, which was used at `used_at`, is giving up what it has beyond `len` bytes.
    #[inline(always)]
    pub(super) fn note_last_use(&mut self, id: Id, len: u64, used_at: u64) {
        let node = &self.space.nodes[id];
        if node.is_private() && len < node.len {
            self.last_views.note_free(node.zone, Range::between(node.addr + len, node.end()), used_at + len);
        }
    }

    /// Turns a block's addresses, which are all backed, into a hole that is pending behind `point`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn make_hole(&mut self, id: Id, point: Option<StreamPoint>) {
        let range = self.space.nodes[id].range();
        let (merged, backed, [below, above]) = self.merge_addresses(id, range.len, range.len);
        let pending = match point {
            Some(point) => self.pending.join_around(&mut self.streams, below, range, point, above),
            None => self.pending.join(&self.streams, below, above),
        };
        self.space.nodes[merged].set_hole(HoleData { backed, pending });
        self.add_idle(merged, range, true);
    }

    /// Makes a hole of what a block or piece has beyond `len` bytes. Needs [`State::reserve_cut`] first.
    #[inline(never)]
    pub(super) fn free_tail(&mut self, id: Id, len: u64, point: Option<StreamPoint>) {
        if len < self.space.nodes[id].len {
            let tail = if len == 0 { id } else { self.space.edit().split(id, len) };
            self.make_hole(tail, point);
        }
    }

    /// Merges a node that is not a hole yet, and that `hole` describes, with the holes beside it.
    fn merge(&mut self, id: Id, hole: HoleData) -> Id {
        let (merged, backed, [below, above]) =
            self.merge_addresses(id, self.space.nodes[id].len, hole.backed);
        let pending = self.pending.join(&self.streams, hole.pending, above);
        let pending = self.pending.join(&self.streams, below, pending);
        self.space.nodes[merged].set_hole(HoleData { backed, pending });
        merged
    }

    /// Merges a node of `len` bytes, whose first `backed` are backed, with the holes beside it. Returns the hole, the same
    /// figure for it, and the pending lists that the hole below and the hole above had.
    #[inline(always)]
    fn merge_addresses(&mut self, id: Id, len: u64, backed: u64) -> (Id, u64, [PendingList; 2]) {
        let none = HoleData { backed: 0, pending: PendingList::EMPTY };
        let (mut above, mut below, mut below_len) = (none, none, 0);
        let merged = self.space.edit().release_noting(
            id,
            |hole| above = hole.hole(),
            |hole| (below, below_len) = (hole.hole(), hole.len),
        );
        let backed = backed + if backed == len { above.backed } else { 0 };
        (
            merged,
            below.backed + if below.backed == below_len { backed } else { 0 },
            [below.pending, above.pending],
        )
    }

    #[inline(always)]
    fn add_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if self.pages.idle_bytes().is_some() || self.maybe_idle.ids() > 0 {
            self.add_watched_idle(hole, part, backed);
        }
    }

    #[inline(never)]
    fn add_watched_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if !self.space.nodes[hole].is_private() {
            if self.pages.idle_bytes().is_some() {
                self.pages.add_idle(&self.space, hole, part, backed);
            }
            self.note_idle(hole);
        }
    }

    pub(super) fn note_idle(&mut self, hole: Id) {
        if self.space.nodes[hole].len >= self.least_idle() {
            self.maybe_idle.push(hole);
        }
    }

    /// No shorter hole has idle memory.
    pub(super) fn least_idle(&self) -> u64 {
        self.properties.page_size.saturating_sub(self.space.unit())
    }

    #[inline(always)]
    pub(super) fn remove_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if self.pages.idle_bytes().is_some() {
            self.remove_watched_idle(hole, part, backed);
        }
    }

    #[inline(never)]
    fn remove_watched_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if !self.space.nodes[hole].is_private() {
            self.pages.remove_idle(&self.space, hole, part, backed);
        }
    }

    /// Sets `range` of `hole` aside with its pending ranges, so that no other thread takes it while the lock is
    /// released. Needs [`State::reserve_cut`] first, unless it is the whole hole.
    pub(super) fn claim(&mut self, hole: Id, range: Range) -> Id {
        self.remove_idle(hole, range, false);
        let (whole, HoleData { backed, pending }) =
            (self.space.nodes[hole].range(), self.space.nodes[hole].hole());
        let (pending_below, pending) = self.pending.split(pending, range.addr);
        let (pending, pending_above) = self.pending.split(pending, range.end());
        let (gap, above) = (range.addr - whole.addr, Range::between(range.end(), whole.end()));

        let below = (gap > 0).then(|| self.space.edit().carve(hole, gap));
        let claim = self.space.edit().carve(hole, range.len);
        self.space.nodes[claim].role = CLAIMED;
        self.claimed_bytes += range.len;
        self.space.nodes[claim].set_hole(HoleData { backed: 0, pending });
        if above.len > 0 {
            let backed =
                backed.checked_sub(gap + range.len).unwrap_or_else(|| self.pages.backed_prefix(above));
            self.space.nodes[hole].set_hole(HoleData { backed, pending: pending_above });
        }
        if let Some(below) = below {
            let below = self.merge(below, HoleData { backed: backed.min(gap), pending: pending_below });
            self.note_idle(below);
        }
        claim
    }

    /// Ends a claim, and returns the hole that it is now part of.
    pub(super) fn unclaim(&mut self, claim: Id) -> Id {
        let (range, pending) = (self.space.nodes[claim].range(), self.space.nodes[claim].hole().pending);
        self.claimed_bytes -= range.len;
        let merged = self.merge(claim, HoleData { backed: self.pages.backed_prefix(range), pending });
        self.add_idle(merged, range, false);
        merged
    }

    /// Ends a claim by giving it another `role`. Drops its pending ranges, and returns whether any had yet to pass.
    pub(super) fn consume_claim(&mut self, claim: Id, role: Role) -> bool {
        let node = &mut self.space.nodes[claim];
        let mut pending = node.hole().pending;
        node.role = role;
        self.claimed_bytes -= node.len;
        self.pending.consume(&mut self.streams, &mut pending, node.end())
    }

    /// Takes in a fixed range, a segment or a reservation with the `charge` for it, and returns its one hole.
    pub(super) fn add_region(
        &mut self,
        backend_range: Range,
        zone: Zone,
        charge: &mut Charge<'_, impl RawMutex>,
    ) -> Result<Id, Refusal> {
        let memory = self.pages.prepare_region(backend_range)?;
        let hole = self.space.add_region(memory.usable, zone)?;
        self.pages.add_region(memory, charge);
        let range = self.space.nodes[hole].range();
        self.space.nodes[hole]
            .set_hole(HoleData { backed: self.pages.backed_prefix(range), pending: PendingList::EMPTY });
        self.add_idle(hole, range, false);
        Ok(hole)
    }

    /// Forgets the region that `hole` fills. That comes before the backend hears of it, since the backend may at once
    /// give the same addresses to another thread.
    pub(super) fn remove_region<'a, L: RawMutex>(
        &mut self,
        hole: Id,
        budget: &'a Budget<L>,
    ) -> Option<(Range, Charge<'a, L>)> {
        let range = self.space.nodes[hole].range();
        let claim = self.claim(hole, range);
        self.consume_claim(claim, Role::OWNED);
        self.space.remove_region(claim)?;
        self.pages.remove_region(range.addr, budget)
    }

    /// Gives a node another zone, which has been added, and returns the node that it is then part of.
    fn rezone(&mut self, id: Id, zone: Zone) -> Id {
        let node = &self.space.nodes[id];
        let claim = node.role.is_hole().then(|| node.range()).map(|range| self.claim(id, range));
        self.space.nodes[id].zone = zone;
        claim.map_or(id, |claim| self.unclaim(claim))
    }

    /// Makes all that `set`, whose state is `from`, has ordinary memory, with any blocks that are live in it. Its graphs
    /// must have finished.
    pub(super) fn release_set(&mut self, set: PrivateSet, from: SetState) -> Result<(), Refusal> {
        self.space.add_zone(LARGE_ZONE)?;
        let zone = self.sets.change(set, from, SetState::Released)?;
        self.last_views.forget(zone);
        for index in 0..self.space.regions.len() {
            let edge = self.space.regions.get(index).map_or(NIL, |region| region.edge);
            // An edge keeps the zone that its region was made for.
            let owner = self.space.nodes[edge].zone;
            // A private zone has whole regions, or in a pool that stitches parts of public ones.
            if owner != zone && !self.stitches() {
                continue;
            }
            let public = if owner == zone { LARGE_ZONE } else { owner };
            let mut id = self.space.nodes[edge].next;
            while self.space.nodes[id].role != Role::EDGE {
                if self.space.nodes[id].zone == zone {
                    id = self.rezone(id, public);
                }
                id = self.space.nodes[id].next;
            }
        }
        for view in self.pages.views.iter_mut() {
            view.captured_by.take_if(|owner| *owner == zone);
        }
        Ok(())
    }
}

/// The holes of at least `len` bytes that no private zone has, those missed least first, among the first `per_class` of each class.
pub(super) fn public_holes(space: &Space<Payload>, len: u64, per_class: usize) -> impl Iterator<Item = Id> {
    [OWN_ZONE, SMALL_ZONE, LARGE_ZONE]
        .into_iter()
        .flat_map(move |zone| space.holes_rising(zone, len, per_class))
}
