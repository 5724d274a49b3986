//! A block that frees itself.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use couloir_core::{Block, Range, Request, Stream};

use super::{Pin, Pool};
use crate::Result;

/// A block that is freed, after the work on its streams, when this is dropped and no pin or export is left. Its
/// contents start out arbitrary.
#[derive(Debug)]
pub struct Buffer {
    pool: Pool,
    block: Block,
    size: u64,
}

impl Pool {
    /// Allocates a block that frees itself, after the work on its stream, when it is dropped.
    #[inline]
    pub fn buffer(&self, request: impl Into<Request>) -> Result<Buffer> {
        let request = request.into().addressed(false);
        Ok(Buffer {
            block: self.allocate_in_detail(request)?.block,
            pool: self.clone(),
            size: request.size(),
        })
    }
}

impl Buffer {
    /// The first address.
    #[inline]
    #[must_use]
    pub fn addr(&self) -> u64 {
        self.block.addr()
    }

    /// The bytes asked for.
    #[inline]
    #[must_use]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The pool that it came from.
    #[must_use]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Says that the buffer is also used on `stream`. Its free then comes after the work queued there.
    pub fn use_on(&self, stream: Stream) -> Result<()> {
        Ok(self.pool.core().use_on(self.block, stream)?)
    }

    /// Changes the size and keeps the address and contents, or refuses with
    /// [`Refusal::NoRoom`](couloir_core::Refusal::NoRoom).
    pub fn resize(&mut self, size: u64) -> Result<()> {
        self.pool.core().resize(self.block, size).map_err(|error| self.pool.explain(error))?;
        self.size = size;
        self.pool.forget_sample(self.addr());
        self.pool.sample(self.addr(), size);
        Ok(())
    }

    /// Waits for the work on the buffer's streams, then copies from `offset` into `bytes`. Work that another thread
    /// queues during the call is not waited for, so `bytes` may show part of it.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let _pin = self.pool.access(self.block, self.size, offset, bytes.len())?;
        // SAFETY: the range is inside a pinned block, and the CPU writes to it only through `&mut self`.
        Ok(unsafe { self.pool.driver().read(self.addr() + offset, bytes) }?)
    }

    /// Waits for the work on the buffer's streams, then copies `bytes` to `offset`.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _pin = self.pool.access(self.block, self.size, offset, bytes.len())?;
        // SAFETY: the range is inside a pinned block, and `&mut self` excludes other uses.
        Ok(unsafe { self.pool.driver().write(self.addr() + offset, bytes) }?)
    }

    /// The bytes of a buffer in host memory, once the work on its streams has finished. The pool refuses to
    /// suspend or close while they are borrowed.
    pub fn slice(&self) -> Result<Slice<'_>> {
        self.pool.ensure_host_memory()?;
        let start = std::ptr::with_exposed_provenance_mut(self.addr() as usize);
        let bytes = std::ptr::slice_from_raw_parts_mut(start, self.size as usize);
        Ok(Slice { bytes, _pin: self.pool.access(self.block, self.size, 0, 0)?, buffer: PhantomData })
    }

    /// Like [`slice`](Self::slice), for writing.
    pub fn slice_mut(&mut self) -> Result<SliceMut<'_>> {
        self.slice().map(SliceMut)
    }

    #[cfg(feature = "acl")]
    #[inline]
    pub(crate) fn block(&self) -> Block {
        self.block
    }
}

impl From<&Buffer> for Range {
    fn from(buffer: &Buffer) -> Self {
        Self::new(buffer.addr(), buffer.size)
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        self.pool.forget_sample(self.addr());
        // A closed or forked pool has nothing left to free.
        let _ = self.pool.core().give_up(self.block);
    }
}

/// The borrowed bytes of a [`Buffer`].
#[derive(Debug)]
pub struct Slice<'a> {
    /// Not a reference, which would have to outlive the pin in a function that takes the slice and drops it.
    bytes: *mut [u8],
    _pin: Pin,
    buffer: PhantomData<&'a Buffer>,
}

// SAFETY: it stands for a reference to bytes.
unsafe impl Send for Slice<'_> {}
// SAFETY: as above.
unsafe impl Sync for Slice<'_> {}

/// The mutably borrowed bytes of a [`Buffer`].
#[derive(Debug)]
pub struct SliceMut<'a>(Slice<'a>);

impl Deref for Slice<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pin keeps the memory backed, and the borrow of the buffer keeps writers away.
        unsafe { &*self.bytes }
    }
}

impl Deref for SliceMut<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for SliceMut<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pin keeps the memory backed, and `slice_mut` borrowed the buffer exclusively.
        unsafe { &mut *self.0.bytes }
    }
}
