//! Queued copies that safe code can make, and the pinned buffers that they own meanwhile.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::time::Duration;

use bytemuck::Pod;
use couloir_core::{Range, Refusal, Request};

use super::copy::{PinnedBlock, pin_range};
use super::pools::Ascend;
use super::stream::{OwnedFence, Stream};
use crate::drivers::acl::runtime::Runtime;
use crate::error::check_bounds;
use crate::{Buffer, Error, Pin, Result};

/// `len` values in pinned host memory, which it dereferences to.
#[derive(derive_more::Debug)]
#[debug("PinnedBuffer({len} values at {:#x})", buffer.addr())]
pub struct PinnedBuffer<T> {
    /// Keeps the pool from closing under a slice.
    _pin: Pin,
    buffer: Buffer,
    runtime: Runtime,
    len: usize,
    values: PhantomData<T>,
}

/// A copy in flight, which owns its host buffer. Dropping it does not wait: the buffer goes back to its pool,
/// which reuses it only after the copy.
#[derive(derive_more::Debug)]
#[debug("Transfer({:?})", self.host)]
pub struct Transfer<T> {
    host: PinnedBuffer<T>,
    done: OwnedFence,
    timeout: Duration,
}

/// An empty buffer still gets a block, so that it has an address.
pub(super) fn request<T>(len: usize) -> Result<Request> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    Ok(Request::new(bytes.ok_or(Refusal::TooLarge(u64::MAX))?.max(1) as u64).align(align_of::<T>() as u64))
}

impl Ascend {
    /// Allocates `len` zeroed values of pinned host memory.
    pub fn pinned_buffer<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let mut buffer = self.stale_pinned_buffer(len)?;
        bytemuck::fill_zeroes(&mut buffer);
        Ok(buffer)
    }

    /// A copy of `values` in pinned host memory.
    pub fn pinned_copy<T: Pod>(&self, values: &[T]) -> Result<PinnedBuffer<T>> {
        let mut buffer = self.stale_pinned_buffer(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    fn stale_pinned_buffer<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let buffer = self.pinned_pool()?.buffer(request::<T>(len)?)?;
        let pin = buffer.pool().pin_block(buffer.block())?;
        Ok(PinnedBuffer { _pin: pin, buffer, runtime: self.runtime(), len, values: PhantomData })
    }

    /// Queues a copy of all of `from` to the start of `to`: a [`&Buffer`](Buffer), a block of an arena or a key, or a
    /// [`Range`] of any live block on a device. It comes after the work on the streams that use that block, whose memory is not
    /// reused until the copy is done.
    pub fn queue_upload<T: Pod>(
        &self,
        from: PinnedBuffer<T>,
        to: impl Into<Range>,
        stream: &Stream,
    ) -> Result<Transfer<T>> {
        let (to, len) = (to.into(), size_of_val(&*from) as u64);
        let _pin = self.pin_on_device(to, len)?;
        // SAFETY: the transfer owns the source, and the destination is a device's block that is held until the copy is done.
        self.transfer(from, stream, |host| unsafe { self.upload_on(host, to.addr, len, stream) })
    }

    /// Likewise, for a copy that fills `to` from the start of `from`.
    pub fn queue_download<T: Pod>(
        &self,
        from: impl Into<Range>,
        to: PinnedBuffer<T>,
        stream: &Stream,
    ) -> Result<Transfer<T>> {
        let (from, len) = (from.into(), size_of_val(&*to) as u64);
        let _pin = self.pin_on_device(from, len)?;
        // SAFETY: the transfer owns the destination, and the source is a device's block that is held until the copy is done.
        self.transfer(to, stream, |host| unsafe { self.download_on(from.addr, host, len, stream) })
    }

    /// Likewise, for a copy of all of `from` to the start of `to`, on one device or between two.
    pub fn queue_copy(&self, from: impl Into<Range>, to: impl Into<Range>, stream: &Stream) -> Result<()> {
        let (from, to) = (from.into(), to.into());
        let _pins = (self.pin_on_device(from, from.len)?, self.pin_on_device(to, from.len)?);
        // SAFETY: both are devices' blocks, which are held until the copy is done.
        unsafe { self.copy_on(from.addr, to.addr, from.len, stream) }
    }

    /// Pins the block of the first `len` bytes of `range`. No Rust reference can point into a device's memory, so a copy
    /// there cannot break safe code.
    fn pin_on_device(&self, range: Range, len: u64) -> Result<PinnedBlock> {
        check_bounds(0, len, range.len)?;
        let held = self.with_any_pool(range.addr, Self::likely_device(), |pool| {
            pin_range(pool, Range::new(range.addr, len))
        })?;
        let on_host = Refusal::Unsupported("a safe queued copy on memory that the CPU can touch");
        if held.pool.is_host_memory() { Err(on_host.into()) } else { Ok(held) }
    }

    fn transfer<T>(
        &self,
        host: PinnedBuffer<T>,
        stream: &Stream,
        queue: impl FnOnce(*mut u8) -> Result<()>,
    ) -> Result<Transfer<T>> {
        // A graph would repeat the copy when the host buffer has long been given back.
        if stream.is_capturing()? {
            return Err(Refusal::Capturing.into());
        }
        // The host buffer may be another runtime's, which the copy would not tell.
        stream.check_runtime(host.runtime)?;
        queue(host.start().cast())?;
        Ok(Transfer { done: stream.fence()?, host, timeout: self.config().timeout })
    }
}

impl<T> Transfer<T> {
    /// Whether the copy is done, without blocking.
    pub fn is_done(&self) -> Result<bool> {
        self.done.has_passed()
    }

    /// Waits for the copy, and gives the host buffer back.
    ///
    /// # Errors
    /// The wait failed, or the [`timeout`](crate::Config::timeout) that you set ran out. The error has the transfer, which
    /// can be waited for again.
    pub fn wait(self) -> Result<PinnedBuffer<T>, Unfinished<T>> {
        match self.done.wait(self.timeout) {
            Ok(()) => Ok(self.host),
            Err(error) => Err(Unfinished { error, transfer: Box::new(self) }),
        }
    }
}

/// A [`Transfer`] that was not seen to finish. It converts into its [`Error`].
#[derive(derive_more::Debug, thiserror::Error)]
#[debug("Unfinished({error:?})")]
#[error("{error}")]
#[non_exhaustive]
pub struct Unfinished<T> {
    /// Why the wait ended.
    pub error: Error,
    /// The transfer, with its buffer.
    pub transfer: Box<Transfer<T>>,
}

impl<T> From<Unfinished<T>> for Error {
    fn from(unfinished: Unfinished<T>) -> Self {
        unfinished.error
    }
}

impl<T> PinnedBuffer<T> {
    fn start(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.buffer.addr() as usize)
    }
}

impl<T: Pod> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block is aligned, pinned and ours; any bytes are a `T`; and a copy would own `self`.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}
