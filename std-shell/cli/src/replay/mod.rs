//! Plays a trace's events on a real pool. Beyond the pool, it keeps 24 bytes for each live block.

mod verify;

use std::collections::{BTreeMap, HashSet};
use std::io;

use couloir::backend::MemoryKind;
use couloir::{Config, Extent, ExtentKind, Mode, Pool, PrivateSet, Request, Stats, Stream};

use crate::baseline::Device;
use crate::dry::{Dry, LongPages};
use crate::layout::{Kind, Layout};
use crate::trace::{Event, Summary};
pub use verify::Verifier;

/// Why a replay ended early.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    /// An allocation did not fit.
    #[error("{0}")]
    OutOfMemory(String),
    /// A check, the driver or the spool failed.
    #[error("{0}")]
    Failed(String),
}

impl From<couloir::Error> for Stop {
    fn from(error: couloir::Error) -> Self {
        match error {
            couloir::Error::OutOfMemory(_) => Self::OutOfMemory(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(format!("cannot read the trace back from its temporary file: {error}"))
    }
}

/// A live block, or a vacant slot if it has no bytes.
#[derive(Clone, Copy, Default)]
struct Block {
    addr: u64,
    bytes: u64,
    /// Tells its marks from those of every other block.
    serial: u64,
}

/// A pool part-way through a trace.
pub struct Driver {
    pool: Pool,
    streams: Vec<Stream>,
    blocks: Vec<Block>,
    /// By the trace's number, from their first block until they are released.
    sets: BTreeMap<u16, PrivateSet>,
    allocations: u64,
    verifier: Option<Verifier>,
    long_pages: LongPages,
}

/// A pool on the dry backend.
pub fn dry_pool(config: &Config, npu_padding: bool) -> couloir::Result<Pool> {
    Pool::with_driver(dry_backend(npu_padding), config)
}

fn dry_backend(npu_padding: bool) -> Dry {
    Dry::new(MemoryKind::Pages, if npu_padding { 32 } else { 0 })
}

/// Streams for a backend that takes any number for one.
pub fn numbered_streams(summary: &Summary) -> Vec<Stream> {
    (0..summary.streams.into()).map(Stream::new).collect()
}

impl Driver {
    /// Drives a pool that nothing else uses, with one of `streams` for each of the trace's.
    pub fn new(pool: Pool, streams: Vec<Stream>, summary: &Summary, verifier: Option<Verifier>) -> Self {
        Self {
            pool,
            streams,
            blocks: vec![Block::default(); summary.slots as usize],
            sets: BTreeMap::new(),
            allocations: 0,
            verifier,
            long_pages: LongPages::default(),
        }
    }

    /// Drives a new pool on the dry backend, whatever the environment says.
    pub fn dry(mode: Mode, device: Device, summary: &Summary) -> Result<Self, Stop> {
        let mut config = Config::default();
        (config.mode, config.limit, config.use_env) = (Some(mode), device.limit, false);
        let backend = dry_backend(device.npu_padding);
        let (long_pages, pool) = (backend.long_pages(), Pool::with_driver(backend, &config)?);
        Ok(Self { long_pages, ..Self::new(pool, numbered_streams(summary), summary, None) })
    }

    /// The pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The pool's counters, less the waits and driver calls of the verifier's own copies.
    pub fn stats(&self) -> Stats {
        let mut stats = self.pool.stats();
        if let Some(verifier) = &self.verifier {
            stats.driver_calls -= verifier.driver_calls;
            stats.host_waits -= verifier.host_waits;
        }
        stats
    }

    /// Applies the next event of the trace.
    #[inline]
    pub fn apply(&mut self, event: Event) -> Result<(), Stop> {
        match event {
            Event::Alloc { slot, bytes, stream, align_log, set, .. } => {
                let request = Request::new(bytes).on(self.streams[stream as usize]);
                let addr = match (align_log, set) {
                    (0, 0) => self.pool.allocate(request)?,
                    _ => self.allocate_with(request.align(1 << align_log), set)?,
                };
                self.allocations += 1;
                let block = Block { addr, bytes, serial: self.allocations };
                self.blocks[slot as usize] = block;
                self.verifier.as_mut().map_or(Ok(()), |verifier| verifier.mark(&self.pool, block))
            }
            Event::Free { slot } => {
                let block = std::mem::take(&mut self.blocks[slot as usize]);
                if let Some(verifier) = &mut self.verifier {
                    verifier.check(&self.pool, block)?;
                }
                Ok(self.pool.free(block.addr)?)
            }
            Event::Use { slot, stream } => {
                Ok(self.pool.use_on(self.blocks[slot as usize].addr, self.streams[stream as usize])?)
            }
            Event::Withdraw { slot, stream } => {
                let (addr, stream) = (self.blocks[slot as usize].addr, self.streams[stream as usize]);
                let own = self.pool.block_containing(addr)?.stream.unwrap_or(stream);
                // SAFETY: a replay queues no work on its streams.
                Ok(unsafe { self.pool.withdraw_use(addr, stream, own) }?)
            }
            Event::Release { set } => {
                Ok(self.sets.remove(&set).map_or(Ok(()), |set| self.pool.release_private_set(set))?)
            }
            Event::Step => {
                // SAFETY: a replay queues no work on its streams.
                unsafe { self.pool.all_streams_finished() };
                Ok(())
            }
        }
    }

    #[inline(never)]
    fn allocate_with(&mut self, request: Request, set: u16) -> couloir::Result<u64> {
        if set > 0 && !self.sets.contains_key(&set) {
            self.sets.insert(set, self.pool.create_private_set()?);
        }
        self.pool.allocate(request.in_set(self.sets.get(&set).copied()))
    }

    /// Ends a pass: frees what is left live, releases the sets, and lets all streams finish.
    pub fn end_pass(&mut self) -> Result<(), Stop> {
        if self.verifier.is_some() {
            self.pool.check().map_err(|corruption| Stop::Failed(corruption.to_string()))?;
        }
        for slot in 0..self.blocks.len() {
            if self.blocks[slot].bytes > 0 {
                self.apply(Event::Free { slot: slot as u32 })?;
            }
        }
        while let Some(&set) = self.sets.keys().next() {
            self.apply(Event::Release { set })?;
        }
        self.apply(Event::Step)
    }

    /// The bytes that the pool holds now.
    pub fn held_bytes(&self) -> u64 {
        self.pool.budget().held()
    }

    /// What they are used for. Only after [`Driver::dry`] does it know which pages are longer than the smallest.
    pub fn layout(&self) -> Layout {
        let (extents, page) = (self.pool.walk(), self.pool.properties().page_size);
        // A lone stream reuses its own frees at once, so to the workload they are not pending.
        let is_free =
            |kind| kind == ExtentKind::Free || (kind == ExtentKind::Pending && self.streams.len() == 1);
        let sets: HashSet<PrivateSet> = self.sets.values().copied().collect();
        let is_kept = |extent: &Extent| extent.set.is_some_and(|set| sets.contains(&set));
        let mut layout = Layout::default();
        for run in
            extents.chunk_by(|low, high| is_free(low.kind) && is_free(high.kind) && low.set == high.set)
        {
            let (start, end) = (run[0].range.addr, run[run.len() - 1].range.end());
            match run[0].kind {
                ExtentKind::Live(block) => {
                    layout.push(Kind::Live, block.size);
                    layout.push(Kind::Rounding, end - start - block.size);
                }
                ExtentKind::Free | ExtentKind::Pending if is_kept(&run[0]) => {
                    layout.push(Kind::Kept, end - start)
                }
                kind if is_free(kind) => {
                    let (low, high) = (start.next_multiple_of(page), end / page * page);
                    let first_page = self.long_pages.across(low).map_or(low, |long| long.end()).min(end);
                    let idle = self
                        .long_pages
                        .across(high)
                        .map_or(high, |long| long.addr)
                        .saturating_sub(first_page);
                    layout.push(Kind::Hole, first_page - start);
                    layout.push(Kind::Idle, idle);
                    layout.push(Kind::Hole, end - first_page - idle);
                }
                ExtentKind::Pending => layout.push(Kind::Pending, end - start),
                // A stitched block counts once, at its second address, so `Aliased` extents add nothing.
                _ => {}
            }
        }
        layout
    }
}
