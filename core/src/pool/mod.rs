//! The pool: its lock, and the calls to the backend that are made with that lock released.

mod allocate;
mod capture;
mod errand;
mod fences;
mod inspect;
mod lifecycle;
mod paging;
mod supply;
mod suspend;
mod trim;

pub use inspect::Walk;
use lock_api::{Mutex, MutexGuard};

use crate::state::{LARGE_ZONE, Phase, State};
use crate::table::Id;
use crate::{
    After, Backend, Block, Error, Event, EventKind, MemoryKind, Platform, PoolConfig, Range, Refusal,
    Request, Stream, TableSource,
};

type Guard<'a, P> = MutexGuard<'a, <P as Platform>::Lock, State>;

/// A caching allocator over a [`Backend`]. With a paged backend, an allocation succeeds whenever the pages that
/// live blocks touch fit.
///
/// A warm call takes the lock once and calls nothing. A slow one claims what it needs under the lock, calls the
/// backend with the lock released, then commits or rolls back; other threads carry on meanwhile.
///
/// Dropping the pool [closes](Self::close) it.
pub struct Pool<B: Backend, P: Platform> {
    state: Mutex<P::Lock, State>,
    config: PoolConfig,
    backend: B,
    platform: P,
}

impl<B: Backend, P: Platform> Pool<B, P> {
    /// A pool that holds nothing yet. It calls the backend, and checks `config`, when it is first used or
    /// [started](Self::start).
    pub const fn new(backend: B, platform: P, config: PoolConfig, tables: &'static dyn TableSource) -> Self {
        Self { state: Mutex::new(State::new(tables)), config, backend, platform }
    }

    /// Reads the backend's properties and checks the settings, unless that has been done.
    pub fn start(&self) -> Result<(), Refusal> {
        self.started().map(drop)
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// The platform.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// The settings.
    pub fn config(&self) -> &PoolConfig {
        &self.config
    }

    /// Adds memory to a pool of [fixed ranges](MemoryKind::Fixed). Blocks never span two ranges.
    pub fn add_range(&self, range: Range) -> Result<(), Refusal> {
        let mut state = self.started()?;
        state.ensure_running()?;
        if state.properties.kind != MemoryKind::Fixed {
            return Err(Refusal::Unsupported("adding a range to a pool whose backend supplies the memory"));
        }
        let budget = self.platform.budget();
        if budget.charge(range.len, range.len) < range.len {
            return Err(Refusal::BadConfig("the range is larger than the limit allows"));
        }
        state.add_region(range, LARGE_ZONE).map(drop).inspect_err(|_| budget.refund(range.len))
    }

    /// Sizes the tables for `blocks` more live blocks with a hole beside each, so that they need not grow later.
    pub fn reserve(&self, blocks: u32) -> Result<(), Refusal> {
        self.started()?.reserve_blocks(blocks)
    }

    /// Allocates a block.
    #[inline(always)]
    pub fn allocate(&self, request: impl Into<Request>) -> Result<Block, Error<B::Error>> {
        self.allocate_noting_zeros(request).map(|(block, _)| block)
    }

    /// Allocates a block, and also returns a part of it, often empty, that is known to read as zero.
    #[inline(always)]
    #[doc(hidden)]
    pub fn allocate_noting_zeros(
        &self,
        request: impl Into<Request>,
    ) -> Result<(Block, Range), Error<B::Error>> {
        let request = request.into();
        let mut state = self.state.lock();
        let Some(block) = state.allocate_warm(&request) else {
            drop(state);
            return self.allocate_slowly(request);
        };
        self.unlock_and_emit(state, || EventKind::Allocated {
            addr: block.addr,
            size: request.size,
            stream: request.stream,
        });
        Ok((block, Range::new(block.addr, 0)))
    }

    /// Frees a block, after the work queued so far on its stream. That stream may reuse it at once.
    #[inline]
    pub fn free(&self, block: Block) -> Result<(), Refusal> {
        self.free_after(block, After::OwnStream)
    }

    /// Frees a block, after the work that `after` names.
    #[inline]
    pub fn free_after(&self, block: Block, after: After) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let id = state.space.resolve(block)?;
        state.free(id, after)?;
        self.conclude_free(state, block.addr);
        Ok(())
    }

    /// Frees the [addressed](Request::addressed) block that starts at `addr`.
    #[inline(always)]
    pub fn free_address(&self, addr: u64, after: After) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let id = state.space.unlist(addr).ok_or_else(|| state.space.why_unlisted(addr))?;
        state.free(id, after).inspect_err(|_| state.space.list(id))?;
        self.conclude_free(state, addr);
        Ok(())
    }

    /// Says that a block is also used on `stream`. Its free then comes after the work queued there by that time.
    pub fn use_on(&self, block: Block, stream: Stream) -> Result<(), Refusal> {
        let (mut state, id) = self.resolve(block)?;
        state.use_on(id, stream)?;
        self.unlock_and_emit(state, || EventKind::Used { addr: block.addr, stream });
        Ok(())
    }

    /// Pins a block, counting. Until it is unpinned it cannot be freed or resized, nor the pool suspended or
    /// closed. Live memory never moves, pinned or not.
    pub fn pin(&self, block: Block) -> Result<(), Refusal> {
        let (mut state, id) = self.resolve(block)?;
        state.ensure_running()?;
        state.pin(id)
    }

    /// Removes one pin.
    pub fn unpin(&self, block: Block) -> Result<(), Refusal> {
        let (mut state, id) = self.resolve(block)?;
        state.unpin(id)
    }

    /// Turns [`Platform::emit`] on or off, and returns the sequence number that the next event will have.
    pub fn observe(&self, on: bool) -> u64 {
        let mut state = self.state.lock();
        state.observed = on;
        state.sequence
    }

    #[inline(always)]
    fn conclude_free(&self, state: Guard<'_, P>, addr: u64) {
        let idle = state.stats.idle_bytes;
        self.unlock_and_emit(state, || EventKind::Freed { addr });
        self.keep_idle_budget(idle);
    }

    fn resolve(&self, block: Block) -> Result<(Guard<'_, P>, Id), Refusal> {
        let state = self.state.lock();
        state.ensure_open()?;
        let id = state.space.resolve(block)?;
        Ok((state, id))
    }

    fn started(&self) -> Result<Guard<'_, P>, Refusal> {
        let state = self.state.lock();
        if state.phase != Phase::New {
            return Ok(state);
        }
        drop(state);
        let properties = self.backend.properties();
        let mut state = self.state.lock();
        state.start(properties, &self.config)?;
        Ok(state)
    }

    #[inline(always)]
    fn unlock_and_emit(&self, mut state: Guard<'_, P>, kind: impl FnOnce() -> EventKind) {
        let event: Option<Event> = state.event(kind);
        drop(state);
        if let Some(event) = event {
            self.platform.emit(event);
        }
    }

    /// The backend, for one counted call. The lock must not be held.
    fn driver(&self) -> &B {
        self.state.lock().stats.driver_calls += 1;
        &self.backend
    }
}
