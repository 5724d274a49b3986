//! Looking into a pool.

use super::Pool;
use crate::{
    Backend, Block, BlockInfo, Corruption, Extent, MemoryKind, Platform, Properties, Refusal, Stats, Stream,
};

/// What [`Pool::walk`] saw, all at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Walk {
    /// How many extents the pool has, whether or not they fitted.
    pub extents: usize,
    /// The sequence number of the first event that the walk does not reflect.
    pub sequence: u64,
}

impl<B: Backend, P: Platform> Pool<B, P> {
    /// The counters.
    pub fn stats(&self) -> Stats {
        self.state.lock().stats()
    }

    /// Lowers each peak to the present value.
    pub fn reset_peaks(&self) {
        let stats = &mut self.state.lock().stats;
        stats.peak_live_bytes = stats.live_bytes;
        stats.peak_block_bytes = stats.block_bytes;
        stats.peak_held_bytes = stats.held_bytes;
    }

    /// The backend's properties, with the pool's page size.
    pub fn properties(&self) -> Result<Properties, Refusal> {
        Ok(self.started()?.properties)
    }

    /// Refuses if the pool is closed, or was lost in a fork.
    #[doc(hidden)]
    pub fn ensure_open(&self) -> Result<(), Refusal> {
        self.state.lock().ensure_open()
    }

    /// What is known of a live block.
    pub fn info(&self, block: Block) -> Result<BlockInfo, Refusal> {
        self.resolve(block).map(|(state, id)| state.info(id))
    }

    /// The [addressed](crate::Request::addressed) block that starts at `addr`, in O(1).
    pub fn block_at(&self, addr: u64) -> Result<BlockInfo, Refusal> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let id = state.space.listed(addr).ok_or_else(|| state.space.why_unlisted(addr))?;
        Ok(state.info(id))
    }

    /// The live block around `addr`, its padding included, in O(log n); in O(1) from the start of an addressed
    /// block. The first other call, or the first
    /// [hint](crate::Request::hint), builds an index in O(n).
    pub fn block_containing(&self, addr: u64) -> Result<BlockInfo, Refusal> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let id = state
            .space
            .listed(addr)
            .or_else(|| state.space.node_at(addr))
            .ok_or(Refusal::ForeignAddress(addr))?;
        state.space.nodes[id].role.is_live().then(|| state.info(id)).ok_or(Refusal::NotAllocated(addr))
    }

    /// Whether `addr` lies in one of the pool's ranges, segments or reservations.
    pub fn owns(&self, addr: u64) -> bool {
        self.state.lock().space.region_at(addr).is_some()
    }

    /// The `index`th stream that may be working on a block: first its own, then those it is used on.
    #[doc(hidden)]
    pub fn user_of(&self, block: Block, index: usize) -> Result<Option<Stream>, Refusal> {
        self.resolve(block).map(|(state, id)| state.users(id).nth(index))
    }

    /// A size that can be allocated now at the backend's alignment, if nothing else takes memory first: the
    /// largest that a bounded search finds. It counts what the pool may still take from the backend, but not its
    /// siblings' idle memory.
    pub fn largest_available(&self) -> u64 {
        let Ok(state) = self.started() else { return 0 };
        if state.ensure_running().and(state.ensure_no_capture()).is_err() {
            return 0;
        }
        let (kind, unknown) = (state.properties.kind, state.properties.reservation);
        drop(state);
        let budget = self.platform.budget();
        let info = (kind != MemoryKind::Fixed).then(|| self.backend.memory_info()).flatten();
        let offered = match (info, budget.limit()) {
            (Some(info), _) => info.free.saturating_sub(budget.headroom()),
            (None, Some(_)) => u64::MAX,
            (None, None) => unknown,
        };
        self.state.lock().largest_available(offered.min(budget.room()))
    }

    /// Fills `extents` with the regions, blocks and holes in address order, leaving out the first `skip`.
    ///
    /// It copies rather than calls back, since the lock is held throughout.
    pub fn walk(&self, skip: usize, extents: &mut [Extent]) -> Walk {
        let state = self.state.lock();
        let mut count = 0_usize;
        for extent in state.ensure_open().into_iter().flat_map(|()| state.walk()) {
            if let Some(place) = count.checked_sub(skip).and_then(|index| extents.get_mut(index)) {
                *place = extent;
            }
            count += 1;
        }
        Walk { extents: count, sequence: state.sequence }
    }

    /// Checks every invariant, in O(n log n).
    pub fn check(&self) -> Result<(), Corruption> {
        self.state.lock().check()
    }
}
