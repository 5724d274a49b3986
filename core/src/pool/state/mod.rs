//! All that a pool's lock guards. Nothing here calls the backend or chooses a place.
//!
//! The rest of the pool can read the parts of [`State`]. Only the methods in this folder change nodes, pending ranges,
//! held pages or counters, since those must stay in step.

// Records.
mod backoff;
mod gauge;
mod journal;
mod last_views;
mod ledger;
mod node;
mod pins;
mod sets;
mod sizes;
mod usage;

// What can be done to the state.
mod blocks;
mod check;
mod checked;
mod holes;
mod latest_frees;
mod loans;
mod memory;
mod restart;
mod retirement;
mod stitched;
mod tables;
mod view_budget;
mod walk;

use backoff::Backoff;
pub use blocks::Freed;
pub(crate) use checked::{Placing, Watch};
pub(crate) use gauge::Gauge;
use journal::Journal;
pub use journal::MemoryChange;
use last_views::LastViews;
use ledger::Ledger;
pub(crate) use ledger::{Batch, Grave, List, Record, Slot};
use loans::Loans;
pub(crate) use node::{FIRST_PRIVATE_ZONE, LARGE_ZONE, MEDIUM_ZONE, OWN_ZONE, PIECE, Payload, SMALL_ZONE};
use pins::Pins;
pub(crate) use sets::SetState;
use sets::Sets;
use sizes::Sizes;
pub(crate) use stitched::Chosen;
use tables::Reserved;
use usage::Decay;
pub(crate) use usage::HugePages;

use crate::pages::{Pages, Views};
use crate::placement::{Node, Space, Zone};
use crate::streams::{KeptFences, NO_STREAM, Name, PendingRanges, StreamIndex, Streams};
use crate::table::{Id, Queue, Table};
use crate::{
    Block, Capabilities, Event, EventKind, MemoryKind, PoolConfig, Properties, Refusal, Stats, Stream,
    TableSource,
};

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
    phase: Phase,
    sizes: Sizes,
    /// The largest size that the warm path may serve. It is 0 unless the pool is running, and while it `is_over_limit`.
    largest_warm: u64,
    /// The count of allocations from which the warm path leaves every request to the checks.
    warm_until: u64,
    /// Whether a budget holds more than a lowered limit.
    is_over_limit: bool,
    /// A block of a zone below this one becomes a hole with no more ado.
    plain_zones: Zone,
    /// The figures that none of the parts below keeps. [`State::stats`] has them all.
    counters: Stats,

    space: Space<Payload>,
    pages: Pages,
    /// Every hole that has idle memory, and some other nodes, while it has room for all the nodes. It has none until
    /// a search by size first fails.
    maybe_idle: Queue,
    reserved: Reserved,
    pins: Pins,
    sets: Sets,

    streams: Streams,
    pending: PendingRanges,
    fences: KeptFences,
    deferred_bytes: u64,
    /// The deferred blocks that a launch may still follow, oldest first, each with the thread that freed it.
    latest_frees: Table<(usize, Id)>,
    /// Whose blocks with no stream are, once that is known: an owner on a device, and otherwise nobody's.
    streamless: Option<StreamIndex>,
    has_undeclared_uses: bool,

    /// What may yet become holes, beside the live blocks: the pieces of stitched blocks, those that retired ranges may cut
    /// from blocks, and the blocks in quarantine.
    pieces: u64,
    chosen: Chosen,
    /// The calls that views have taken out of their budget, and those that could not be saved up.
    spent_view_calls: u64,
    loans: Loans,
    /// What refused requests took during a capture, when nothing could go back.
    to_return: u64,
    last_views: LastViews,
    /// The backend said that it could alias, and has since answered that it cannot.
    has_lost_aliasing: bool,

    /// Slow paths under way, and the addresses that they have claimed.
    slow_paths: u32,
    claimed_bytes: u64,
    /// What the device's count of captures said when the lock was last taken for a slow path.
    is_capturing: bool,
    /// The captures in that count that this pool was told of without a stream. Those with one are in `streams`.
    announced_captures: u32,
    /// Nobody is left to wait for a capture to end.
    is_dropped: bool,

    gauge: Gauge,
    /// Of the large zone, and of the small.
    huge_pages: [HugePages; 2],
    decay: Decay,
    /// Frees skip the idle budget after a try that released nothing.
    auto_trim: Backoff,

    is_observed: bool,
    next_event: u64,
    journal: Journal,
    ledger: Ledger,
}

impl State {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            phase: Phase::New,
            sizes: Sizes::UNKNOWN,
            largest_warm: 0,
            warm_until: u64::MAX,
            is_over_limit: false,
            plain_zones: node::VIEW_ZONE,
            counters: Stats::ZERO,
            space: Space::new(0, source),
            pages: Pages::new(MemoryKind::Fixed, 1, source),
            maybe_idle: Queue::new(source),
            reserved: Reserved::NONE,
            pins: Pins::new(source),
            sets: Sets::new(source),
            streams: Streams::new(source),
            pending: PendingRanges::new(source),
            fences: KeptFences::new(source),
            deferred_bytes: 0,
            latest_frees: Table::new(source),
            streamless: None,
            has_undeclared_uses: false,
            pieces: 0,
            spent_view_calls: 0,
            loans: Loans::NONE,
            to_return: 0,
            chosen: Table::new(source),
            last_views: LastViews::new(source),
            has_lost_aliasing: false,
            slow_paths: 0,
            claimed_bytes: 0,
            is_capturing: false,
            announced_captures: 0,
            is_dropped: false,
            gauge: Gauge::UNREAD,
            huge_pages: [HugePages::NONE_EARNED; 2],
            decay: Decay::NEW,
            auto_trim: Backoff::NONE,
            is_observed: false,
            next_event: 0,
            journal: Journal::new(source),
            ledger: Ledger::new(source),
        }
    }

    pub(crate) fn start(&mut self, backend: Properties, config: &PoolConfig) -> Result<(), Refusal> {
        if self.phase != Phase::New {
            return Ok(());
        }
        self.sizes = Sizes::new(backend, config)?;
        let Properties { kind, page_size, alignment, .. } = *self.properties();
        self.pages = Pages::new(kind, page_size, self.space.nodes.source());
        self.space.set_unit(alignment);
        let has_fences = self.can(Capabilities::FENCES);
        self.has_undeclared_uses = config.undeclared_uses && has_fences;
        self.streamless = (!has_fences || self.can(Capabilities::CPU_ACCESS)).then_some(NO_STREAM);
        self.reserved = Reserved::new(has_fences);
        self.set_phase(Phase::Running);
        Ok(())
    }

    // Its parts, to read.

    #[inline(always)]
    pub(crate) fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    #[inline(always)]
    pub(crate) fn counters(&self) -> &Stats {
        &self.counters
    }

    #[inline(always)]
    pub(crate) fn space(&self) -> &Space<Payload> {
        &self.space
    }

    #[inline(always)]
    pub(crate) fn pages(&self) -> &Pages {
        &self.pages
    }

    #[inline(always)]
    pub(crate) fn sets(&self) -> &Sets {
        &self.sets
    }

    #[inline(always)]
    pub(crate) fn streams(&self) -> &Streams {
        &self.streams
    }

    #[inline(always)]
    pub(crate) fn pending(&self) -> &PendingRanges {
        &self.pending
    }

    #[inline(always)]
    pub(crate) fn last_views(&self) -> &LastViews {
        &self.last_views
    }

    #[inline(always)]
    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    #[inline(always)]
    pub(crate) fn deferred_bytes(&self) -> u64 {
        self.deferred_bytes
    }

    #[inline(always)]
    pub(crate) fn has_undeclared_uses(&self) -> bool {
        self.has_undeclared_uses
    }

    #[inline(always)]
    pub(crate) fn has_lost_aliasing(&self) -> bool {
        self.has_lost_aliasing
    }

    #[inline(always)]
    pub(crate) fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    #[inline(always)]
    pub(crate) fn next_event(&self) -> u64 {
        self.next_event
    }

    /// The backend's, with the pool's own page size, alignment and padding.
    #[inline(always)]
    pub(crate) fn properties(&self) -> &Properties {
        self.sizes.properties()
    }

    #[inline]
    pub(crate) fn can(&self, capability: Capabilities) -> bool {
        self.properties().capabilities.contains(capability)
    }

    #[inline(always)]
    pub(crate) fn node(&self, id: Id) -> &Node<Payload> {
        &self.space.nodes[id]
    }

    pub(crate) fn views(&self) -> &Views {
        &self.pages.views
    }

    // The parts that keep their own invariants, to change.

    pub(crate) fn streams_mut(&mut self) -> &mut Streams {
        &mut self.streams
    }

    pub(crate) fn fences_mut(&mut self) -> &mut KeptFences {
        &mut self.fences
    }

    pub(crate) fn sets_mut(&mut self) -> &mut Sets {
        &mut self.sets
    }

    pub(crate) fn gauge_mut(&mut self) -> &mut Gauge {
        &mut self.gauge
    }

    pub(crate) fn auto_trim_mut(&mut self) -> &mut Backoff {
        &mut self.auto_trim
    }

    pub(crate) fn views_mut(&mut self) -> &mut Views {
        &mut self.pages.views
    }

    pub(crate) fn huge_pages_mut(&mut self, zone: Zone) -> &mut HugePages {
        &mut self.huge_pages[usize::from(zone == SMALL_ZONE)]
    }

    // What the pool may do.

    pub(crate) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
        self.update_largest_warm();
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.is_over_limit
    }

    pub(crate) fn set_over_limit(&mut self, is_over: bool) {
        self.is_over_limit = is_over;
        self.update_largest_warm();
    }

    fn update_largest_warm(&mut self) {
        let is_open = self.phase == Phase::Running && !self.is_over_limit;
        self.largest_warm = if is_open { self.sizes.largest_packed() } else { 0 };
    }

    /// From now on, blocks up to `len` are not put on the pages of large ones.
    pub(crate) fn raise_medium_block(&mut self, len: u64) {
        self.sizes.raise_medium_block(len);
    }

    pub(crate) fn add_to_return(&mut self, bytes: u64) {
        self.to_return += bytes;
    }

    pub(crate) fn take_to_return(&mut self) -> u64 {
        core::mem::take(&mut self.to_return)
    }

    pub(crate) fn lose_aliasing(&mut self) {
        self.has_lost_aliasing = true;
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

    /// Whether the pool may use fences, and so move or give back memory.
    pub(crate) fn may_wait(&self) -> bool {
        self.ensure_may_wait().is_ok()
    }

    /// Whether the pool is awake and open, and [may wait](Self::may_wait).
    pub(crate) fn may_give_back(&self) -> bool {
        self.phase == Phase::Running && self.may_wait()
    }

    pub(crate) fn ensure_may_wait(&self) -> Result<(), Refusal> {
        if self.is_capturing() { Err(Refusal::Capturing) } else { Ok(()) }
    }

    /// The node of a live block.
    #[inline]
    pub(crate) fn resolve(&self, block: Block) -> Result<Id, Refusal> {
        self.ensure_open()?;
        self.space.resolve(block).or_else(|stale| self.resolve_checked(block).ok_or(stale))
    }

    /// Likewise, but it refuses a checked block.
    #[inline]
    pub(crate) fn resolve_unchecked(&self, block: Block) -> Result<Id, Refusal> {
        self.ensure_open()?;
        self.space.resolve(block)
    }

    /// The stream whose order lets a block on `stream` reuse pending memory. The CPU is on none.
    #[inline]
    pub(crate) fn reuser(&self, stream: StreamIndex) -> StreamIndex {
        if self.can(Capabilities::CPU_ACCESS) { NO_STREAM } else { stream }
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.streams.pending_for(NO_STREAM) + self.deferred_bytes
    }

    #[inline]
    pub(crate) fn note_captures(&mut self, device_is_capturing: bool) {
        self.is_capturing = device_is_capturing && !self.is_dropped;
    }

    pub(crate) fn announce_capture(&mut self) {
        self.announced_captures += 1;
    }

    pub(crate) fn retract_capture(&mut self) -> Result<(), Refusal> {
        self.announced_captures = self.announced_captures.checked_sub(1).ok_or(Refusal::NotCapturing)?;
        Ok(())
    }

    pub(crate) fn begin_slow_path(&mut self) {
        self.slow_paths += 1;
    }

    pub(crate) fn end_slow_path(&mut self) {
        self.slow_paths = self.slow_paths.saturating_sub(1);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.slow_paths == 0
    }

    /// In a forked child, the other threads are gone. What they had claimed stays so, which is safe.
    pub(crate) fn enter_child(&mut self, memory_survives: bool) {
        self.slow_paths = 0;
        self.end_all_reading();
        self.ledger.enter_child();
        if !memory_survives || matches!(self.phase, Phase::Changing | Phase::Closing) {
            self.set_phase(Phase::Forked);
        }
    }

    /// Nobody is left to unpin, or to end a capture. Returns how many captures were this pool's.
    pub(crate) fn note_drop(&mut self) -> u32 {
        (self.is_dropped, self.pins) = (true, Pins::new(self.space.nodes.source()));
        let streams = &mut self.streams;
        self.announced_captures
            + streams.indices().filter_map(|stream| streams.set_private_zone(stream, None)).count() as u32
    }

    // Streams.

    /// The index that blocks allocated on `stream` belong to.
    pub(crate) fn register_own(&mut self, stream: Option<Stream>) -> Result<StreamIndex, Refusal> {
        match (stream, self.streamless) {
            (Some(stream), _) => self.register(self.own_name(stream)),
            (None, Some(index)) => Ok(index),
            (None, None) => self.register(Name::Owner(None)).inspect(|&index| self.streamless = Some(index)),
        }
    }

    #[inline(always)]
    pub(crate) fn own_name(&self, stream: Stream) -> Name {
        if self.has_undeclared_uses { Name::Owner(Some(stream)) } else { Name::Stream(stream) }
    }

    /// Like [`register_own`](Self::register_own), but only if that has been done.
    #[inline(always)]
    pub(crate) fn find_own(&self, stream: Option<Stream>) -> Option<StreamIndex> {
        match stream {
            Some(stream) if self.can(Capabilities::FENCES) => self.streams.find(self.own_name(stream)),
            _ => self.streamless,
        }
    }

    #[inline]
    pub(crate) fn zone_for(&self, len: u64, stream: StreamIndex) -> Zone {
        self.streams.private_zone(stream).unwrap_or(self.sizes.public_zone(len))
    }

    // Figures and events.

    pub(crate) fn stats(&mut self) -> Stats {
        let idle_bytes = self.idle_bytes();
        let streams = self.streams.table_bytes()
            + self.pending.table_bytes()
            + self.fences.table_bytes()
            + self.latest_frees.bytes()
            + self.journal.table_bytes();
        let table_bytes = self.space.table_bytes()
            + self.maybe_idle.table_bytes()
            + self.chosen.bytes()
            + streams
            + self.sets.table_bytes()
            + self.last_views.table_bytes()
            + self.ledger.table_bytes()
            + self.pins.table_bytes();
        self.pages.complete(Stats {
            pending_bytes: self.pending_bytes() + self.ledger.quarantined_bytes,
            idle_bytes,
            table_bytes,
            retired_bytes: self.space.retired.done_bytes(),
            retiring_bytes: self.space.retired.due_bytes(),
            peak_block_bytes: self.counters.peak_block_bytes.max(self.decay.earlier_peak()),
            ..self.counters
        })
    }

    pub(crate) fn reset_peaks(&mut self) {
        let counters = &mut self.counters;
        (counters.peak_live_bytes, counters.peak_block_bytes) = (counters.live_bytes, counters.block_bytes);
        self.decay.reset_peak();
        self.pages.reset_peak();
    }

    pub(crate) fn count_driver_call(&mut self) {
        self.counters.driver_calls += 1;
    }

    pub(crate) fn count_host_wait(&mut self) {
        self.counters.host_waits += 1;
    }

    pub(crate) fn count_failure(&mut self) {
        self.counters.failures += 1;
    }

    /// The request that has just failed is being tried again.
    pub(crate) fn uncount_failure(&mut self) {
        self.counters.failures = self.counters.failures.saturating_sub(1);
    }

    pub(crate) fn observe(&mut self, on: bool) {
        self.is_observed = on;
    }

    /// The next event, if the pool is observed.
    #[inline(always)]
    pub(crate) fn event(&mut self, kind: impl FnOnce() -> EventKind) -> Option<Event> {
        self.is_observed.then(|| {
            self.next_event += 1;
            Event { sequence: self.next_event - 1, kind: kind() }
        })
    }
}
