//! Blocks known by their address alone, as C and the frameworks know them. None of these calls can release or
//! change a block that a [`Buffer`](super::Buffer) owns.

use couloir_core::{After, Allocated, Block, BlockInfo, Freed, Range, Request, Stream};

use super::Pool;
use crate::Result;
use crate::record::Note;

impl Pool {
    /// Allocates a block and returns its address. It lives until it is [freed](Self::free).
    #[inline(always)]
    pub fn allocate(&self, request: impl Into<Request>) -> Result<u64> {
        Ok(self.allocate_in_detail(request.into().addressed(true))?.block.addr())
    }

    /// Like [`allocate`](Self::allocate), with the block's padding and rounding in the length.
    #[inline(always)]
    pub fn allocate_range(&self, request: Request) -> Result<Range> {
        let Allocated { block, len, .. } = self.allocate_in_detail(request.addressed(true))?;
        Ok(Range::new(block.addr(), len))
    }

    /// Like [`allocate`](Self::allocate), for a block of host memory that reads as zero. What is not resident stays so.
    pub fn allocate_zeroed(&self, request: impl Into<Request>) -> Result<u64> {
        self.ensure_host_memory()?;
        // No earlier owner's work may still be writing to it.
        let request = request.into();
        let (stream, request) = (request.stream(), request.declared().addressed(true).overwritten(true));
        let Allocated { block, zeros, .. } = self.allocate_in_detail(request)?;
        let used = stream.map_or(Ok(()), |stream| self.use_on(block.addr(), stream));
        let _pin = used.and_then(|()| self.pin_block(block)).inspect_err(|_| {
            self.forget_sample(block.addr());
            let _ = self.core().free(block);
        })?;
        // A stale address in another thread's hands could have shrunk it before the pin.
        let size = self.core().info(block)?.size.min(request.size());
        for dirty in self.core().clear(Range::new(block.addr(), size), zeros) {
            // SAFETY: this is host memory in a pinned block that nobody has been told of.
            unsafe {
                std::ptr::with_exposed_provenance_mut::<u8>(dirty.addr as usize)
                    .write_bytes(0, dirty.len as usize)
            };
        }
        Ok(block.addr())
    }

    /// Frees the block at `addr`, after the work queued so far on its stream, or on any if it has none.
    #[inline(always)]
    pub fn free(&self, addr: u64) -> Result<()> {
        self.free_after(addr, After::OwnStream)
    }

    /// Frees the block at `addr`, after the work that `after` names.
    #[inline(always)]
    pub fn free_after(&self, addr: u64, after: After) -> Result<()> {
        self.forget_sample(addr);
        Ok(self.core().free_address(addr, after)?)
    }

    /// Like [`free`](Self::free), for an owner that cannot try again, such as a destructor. A block that is pinned or
    /// exported is freed when that ends.
    #[inline(always)]
    pub fn give_up(&self, addr: u64) -> Result<Freed> {
        self.forget_sample(addr);
        Ok(self.core().give_up_address(addr)?)
    }

    /// Changes the size of the block at `addr` and keeps its address and contents, or refuses with
    /// [`Refusal::NoRoom`](couloir_core::Refusal::NoRoom).
    pub fn resize(&self, addr: u64, size: u64) -> Result<()> {
        self.core().resize(self.core().block_at(addr)?.block, size).map_err(|error| self.explain(error))?;
        self.forget_sample(addr);
        self.sample(addr, size);
        Ok(())
    }

    /// Says that the block around `addr` is also used on `stream`. Its free then comes after the work queued there.
    pub fn use_on(&self, addr: u64, stream: Stream) -> Result<()> {
        Ok(self.core().use_on(self.block_containing(addr)?.block, stream)?)
    }

    /// Like [`use_on`](Self::use_on), for a stream that only reads the block. A queued copy from the block then does not
    /// wait for that stream.
    pub fn read_on(&self, addr: u64, stream: Stream) -> Result<()> {
        Ok(self.core().read_on(self.block_containing(addr)?.block, stream)?)
    }

    /// Withdraws a [use](Self::use_on) of the block at `addr` by `stream`, and passes it on to `waiter`. If that is the
    /// block's own stream, it can then reuse the block as soon as that is freed. The block may have been freed already.
    /// Where there is no such use, nothing happens.
    ///
    /// # Safety
    ///
    /// `waiter` must have been made to wait for all the work of `stream` on the block that is at `addr` now.
    pub unsafe fn withdraw_use(&self, addr: u64, stream: Stream, waiter: Stream) -> Result<()> {
        self.core().withdraw_use(addr, stream, waiter)?;
        self.note(Note::Withdrawal { addr, stream, waiter });
        Ok(())
    }

    /// The live block around `addr`, its padding included: in O(1) for the address that `allocate` gave, else O(log n).
    pub fn block_containing(&self, addr: u64) -> Result<BlockInfo> {
        Ok(self.core().block_containing(addr)?)
    }

    /// Never hands out the memory behind `range` again: what is free at once, and what a block has from its free on. The
    /// pool keeps those pages until it closes. See [`couloir_core::Pool::retire_range`] for what is refused.
    pub fn retire_range(&self, range: Range) -> Result<()> {
        Ok(self.core().retire_range(range)?)
    }

    /// Whether `addr` lies in memory or addresses that the pool holds.
    #[must_use]
    pub fn owns(&self, addr: u64) -> bool {
        self.core().owns(addr)
    }

    /// Keeps the block around `addr` from being freed or resized, and the pool from being suspended or closed,
    /// until the pin is dropped.
    pub fn pin(&self, addr: u64) -> Result<Pin> {
        self.pin_block(self.block_containing(addr)?.block)
    }

    /// Waits for the work on the block around `addr`, then copies from there into `bytes`.
    ///
    /// # Safety
    ///
    /// Nothing may write to those bytes meanwhile, or hold a mutable slice of them.
    pub unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<()> {
        let info = self.block_containing(addr)?;
        let _pin = self.access(info.block, info.size, addr - info.block.addr(), bytes.len())?;
        // SAFETY: the range is inside a pinned block, and the caller vouches that it is not written to.
        Ok(unsafe { self.driver().read(addr, bytes) }?)
    }

    /// Waits for the work on the block around `addr`, then copies `bytes` there.
    ///
    /// # Safety
    ///
    /// Nothing may use those bytes meanwhile, or hold a slice of them.
    pub unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<()> {
        let info = self.block_containing(addr)?;
        let _pin = self.access(info.block, info.size, addr - info.block.addr(), bytes.len())?;
        // SAFETY: the range is inside a pinned block, and the caller vouches that it is not in use.
        Ok(unsafe { self.driver().write(addr, bytes) }?)
    }

    pub(crate) fn pin_block(&self, block: Block) -> Result<Pin> {
        self.core().pin(block)?;
        Ok(Pin { pool: self.clone(), block })
    }

    /// Checks that `len` bytes at `offset` are inside a block of `size` bytes, pins it, and waits for its work.
    pub(crate) fn access(&self, block: Block, size: u64, offset: u64, len: usize) -> Result<Pin> {
        crate::error::check_bounds(offset, len as u64, size)?;
        let pin = self.pin_block(block)?;
        self.core().wait_for_block(block)?;
        Ok(pin)
    }

    pub(crate) fn ensure_host_memory(&self) -> Result<()> {
        let refusal = couloir_core::Refusal::Unsupported("the CPU cannot touch this memory: copy it instead");
        if self.is_host_memory() { Ok(()) } else { Err(refusal.into()) }
    }
}

/// Keeps a block allocated and backed while it lives; see [`Pool::pin`].
#[derive(Debug)]
#[must_use = "the block is unpinned when this is dropped"]
pub struct Pin {
    pool: Pool,
    block: Block,
}

impl Drop for Pin {
    fn drop(&mut self) {
        // It fails only in a forked child, where a device pool is out of use anyway.
        let _ = self.pool.core().unpin(self.block);
    }
}
