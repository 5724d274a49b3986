//! Short-lived blocks, in stream order.

use couloir_core::{After, Request, Stream};

use crate::manager::Result;
use crate::manager::instance::Handle;
use crate::manager::usage::Tag;

/// The caching allocator of one type. Give a [`Request`] a stream if the block is freed while work on it is queued.
#[derive(Clone, Debug)]
pub struct CachingAllocator(pub(in crate::manager) Handle);

impl CachingAllocator {
    /// Allocates a block on `device`, under the purpose `caching`. GraphEngine's `org_ptr` is [`Request::hint`].
    #[inline]
    pub fn malloc(&self, request: impl Into<Request>, device: u32) -> Result<u64> {
        let allocated = self.0.pools(device)?.pool.allocate(request.into().tag(Tag::Caching as u16));
        allocated.map_err(|error| self.0.explain(error, Tag::Caching.name(), device))
    }

    /// Frees a caching or plain block, after the work on its stream. Any other address is refused.
    #[inline]
    pub fn free(&self, addr: u64, device: u32) -> Result<()> {
        self.free_after(addr, After::OwnStream, device)
    }

    /// Frees a block, after the work that `after` names.
    #[inline]
    pub fn free_after(&self, addr: u64, after: After, device: u32) -> Result<()> {
        self.0.free(addr, after, device)
    }

    /// Says that the block around `addr` is also used on `stream`. Its free then comes after the work queued there.
    pub fn use_on(&self, addr: u64, stream: Stream, device: u32) -> Result<()> {
        self.0.at_address(addr, device, |pools| Some(&pools.pool), |pool| pool.use_on(addr, stream))
    }

    /// Gives this type's idle memory on `device` back, and returns how many bytes went.
    pub fn try_free_blocks(&self, device: u32) -> Result<u64> {
        Ok(self.0.existing(device)?.map_or(Ok(0), |pools| pools.pool.trim(0))?)
    }

    /// Waits for the work queued on `stream`, then does as [`try_free_blocks`](Self::try_free_blocks).
    pub fn free_blocks_after_synchronize(&self, stream: Stream, device: u32) -> Result<u64> {
        self.0.pools(device)?.pool.core().synchronize(stream).map_err(crate::Error::from)?;
        self.try_free_blocks(device)
    }
}
