//! Typed buffers, whose safe calls cannot free or touch memory under a copy in flight.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::time::Duration;

use bytemuck::Pod;
use couloir_core::{Refusal, Request};

use super::copy::join_users;
use super::stream::{OwnedFence, Stream};
use super::{Ascend, MemoryType, Runtime};
use crate::{Buffer, Error, Pin, Result};

/// `len` values on a device. Dropping it frees the memory after the work on every stream that has used it.
#[derive(derive_more::Debug)]
#[debug("DeviceBuffer({len} values at {:#x} on device {device})", buffer.addr())]
pub struct DeviceBuffer<T> {
    ascend: Ascend,
    buffer: Buffer,
    device: u32,
    len: usize,
    values: PhantomData<T>,
}

/// `len` values in pinned host memory, which it dereferences to.
#[derive(derive_more::Debug)]
#[debug("PinnedBuffer({len} values at {:#x})", buffer.addr())]
pub struct PinnedBuffer<T> {
    /// Keeps the pool from closing under a slice. It comes first, since a pinned block cannot be freed.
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
fn request<T>(len: usize) -> Result<Request> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    Ok(Request::new(bytes.ok_or(Refusal::TooLarge(u64::MAX))?.max(1) as u64).align(align_of::<T>() as u64))
}

impl Ascend {
    /// Allocates `len` values on the device of `stream`, in its order. They start out arbitrary.
    pub fn device_buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<DeviceBuffer<T>> {
        stream.check_runtime(self.runtime())?;
        let device = stream.device();
        let buffer = self.pool(device, MemoryType::Hbm)?.buffer(request::<T>(len)?.on(stream.id()))?;
        Ok(DeviceBuffer { ascend: self.clone(), buffer, device, len, values: PhantomData })
    }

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
}

impl<T: Pod> DeviceBuffer<T> {
    /// How many values it holds.
    #[must_use]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that it is on.
    #[must_use]
    pub fn device(&self) -> u32 {
        self.device
    }

    /// The address, for a kernel that is about to be queued on `stream`. That stream is ordered after the work
    /// on the other streams that have used the buffer, and the buffer's free after the work on that stream.
    pub fn addr_on(&self, stream: &Stream) -> Result<u64> {
        stream.check_runtime(self.ascend.runtime())?;
        let (addr, pool) = (self.buffer.addr(), self.buffer.pool());
        if stream.device() != self.device {
            return Err(Error::WrongDevice { addr, device: self.device, named: stream.device() });
        }
        join_users(pool, &pool.core().info(self.buffer.block())?, stream).map(|()| addr)
    }

    /// Queues a copy of all of `from` to the start of this buffer.
    pub fn upload(&mut self, from: PinnedBuffer<T>, stream: &Stream) -> Result<Transfer<T>> {
        let len = self.check_fits(from.len)?;
        // SAFETY: the transfer owns the source, and the pools hold both blocks until the copy is done.
        self.transfer(from, stream, |host| unsafe {
            self.ascend.upload_on(host, self.buffer.addr(), len, stream)
        })
    }

    /// Queues a copy that fills `to` from the start of this buffer.
    pub fn download(&self, to: PinnedBuffer<T>, stream: &Stream) -> Result<Transfer<T>> {
        let len = self.check_fits(to.len)?;
        // SAFETY: the transfer owns the destination, and the pools hold both blocks until the copy is done.
        self.transfer(to, stream, |host| unsafe {
            self.ascend.download_on(self.buffer.addr(), host, len, stream)
        })
    }

    /// Queues a copy of all of `from`, which may be on another device, to the start of this buffer.
    pub fn copy_from(&mut self, from: &Self, stream: &Stream) -> Result<()> {
        let len = self.check_fits(from.len)?;
        if !from.ascend.is(&self.ascend) {
            return Err(Refusal::ForeignAddress(from.buffer.addr()).into());
        }
        let _open = (self.check_open()?, from.check_open()?);
        // SAFETY: the pools hold both blocks until the copy is done, and order it against other copies.
        unsafe { self.ascend.copy_on(from.buffer.addr(), self.buffer.addr(), len, stream) }
    }

    /// Waits for the work on the buffer, then overwrites its start with `values`.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.buffer.write(0, bytemuck::cast_slice(values))
    }

    /// Waits for the work on the buffer, then reads it.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.buffer.read(0, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// The bytes in `len` values, if the buffer has room for them.
    fn check_fits(&self, len: usize) -> Result<u64> {
        let [len, size] = [len, self.len].map(|values| (values * size_of::<T>()) as u64);
        crate::error::check_bounds(0, len, size).map(|()| len)
    }

    /// A closed pool's address would pass for someone else's memory.
    fn check_open(&self) -> Result<Pin> {
        self.buffer.pool().pin_block(self.buffer.block())
    }

    fn transfer(
        &self,
        host: PinnedBuffer<T>,
        stream: &Stream,
        queue: impl FnOnce(*mut u8) -> Result<()>,
    ) -> Result<Transfer<T>> {
        let _open = self.check_open()?;
        // A graph would repeat the copy when the host buffer has long been given back.
        if stream.is_capturing()? {
            return Err(Refusal::Capturing.into());
        }
        // The host buffer may be another allocator's, which the copy would not tell.
        stream.check_runtime(host.runtime)?;
        host.buffer.use_on(stream.id())?;
        queue(host.start().cast())?;
        Ok(Transfer { done: stream.fence()?, host, timeout: self.ascend.config().timeout })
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
