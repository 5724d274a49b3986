//! A typed buffer on a device, which orders the streams that use it.

use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use couloir_core::Range;

use super::copy::{join_users, users};
use super::pools::Ascend;
use super::stream::{OwnedFence, Stream};
use super::transfer::{PinnedBuffer, Transfer, request};
use crate::drivers::acl::card::MemoryType;
use crate::os::lock::Mutex;
use crate::{Buffer, Error, Pin, Result};

/// `len` values on a device. Dropping it frees the memory after the work on every stream that has used it.
#[derive(derive_more::Debug)]
#[debug("DeviceBuffer({len} values at {:#x} on device {device})", buffer.addr())]
pub struct DeviceBuffer<T> {
    ascend: Ascend,
    buffer: Buffer,
    device: u32,
    len: usize,
    /// Never held across a call that records a fence or waits: the launch hook may use this very buffer.
    reads: Mutex<Reads>,
    values: PhantomData<T>,
}

/// What has happened to a buffer since it was last written to.
#[derive(Default)]
struct Reads {
    /// Counts the writes, so that a reader can tell whether another came while it was recording or waiting.
    write: u64,
    /// Fences after that write, which the first reader records. Each goes once the host has seen it pass.
    written: Option<Arc<[Weak<OwnedFence>]>>,
    /// The streams that have waited for those.
    ordered: Vec<crate::Stream>,
}

impl Reads {
    fn note_write(&mut self) {
        *self = Self { write: self.write + 1, ..Self::default() };
    }
}

impl Ascend {
    /// Allocates `len` values on the device of `stream`, in its order. They start out arbitrary.
    pub fn device_buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<DeviceBuffer<T>> {
        stream.check_runtime(self.runtime())?;
        let device = stream.device();
        let buffer = self.pool(device, MemoryType::Hbm)?.buffer(request::<T>(len)?.on(stream.id()))?;
        Ok(DeviceBuffer {
            ascend: self.clone(),
            buffer,
            device,
            len,
            reads: Mutex::default(),
            values: PhantomData,
        })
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
        self.check_stream(stream)?;
        let pool = self.buffer.pool();
        join_users(pool, &pool.core().info(self.buffer.block())?, stream, false)?;
        self.reads.lock().note_write();
        Ok(self.buffer.addr())
    }

    /// Like [`addr_on`](Self::addr_on), for a kernel that only reads. Such streams are ordered once after the last write,
    /// and never after each other, so they can share weights without taking turns.
    pub fn addr_for_reading_on(&self, stream: &Stream) -> Result<u64> {
        self.check_stream(stream)?;
        let is_ordered = self.reads.lock().ordered.contains(&stream.id());
        // A graph cannot wait for work outside it. Whoever launches it orders that.
        if !is_ordered && !stream.is_capturing()? {
            self.order_after_write(stream)?;
        }
        Ok(self
            .buffer
            .pool()
            .core()
            .read_on(self.buffer.block(), stream.id())
            .map(|()| self.buffer.addr())?)
    }

    fn order_after_write(&self, stream: &Stream) -> Result<()> {
        let reads = self.reads.lock();
        let (write, known) = (reads.write, reads.written.clone());
        drop(reads);
        let written = known.map_or_else(|| self.fence_writers(), Ok)?;
        for fence in written.iter().filter_map(Weak::upgrade) {
            stream.wait_for_fence(&fence, self.ascend.config().timeout)?;
        }
        let mut reads = self.reads.lock();
        if reads.write != write {
            drop(reads);
            // The fences are from before the latest write, such as one that the launch hook has just queued.
            let pool = self.buffer.pool();
            return join_users(pool, &pool.core().info(self.buffer.block())?, stream, true);
        }
        reads.written = Some(written);
        reads.ordered.push(stream.id());
        Ok(())
    }

    fn fence_writers(&self) -> Result<Arc<[Weak<OwnedFence>]>> {
        let fence = |writer| self.ascend.lasting_fence(self.device, writer).transpose();
        users(self.buffer.pool(), self.buffer.block(), false)?.into_iter().filter_map(fence).collect()
    }

    /// Queues a copy of all of `from` to the start of this buffer.
    pub fn upload(&mut self, from: PinnedBuffer<T>, stream: &Stream) -> Result<Transfer<T>> {
        let _open = self.check_open()?;
        self.reads.get_mut().note_write();
        self.ascend.queue_upload(from, self.range(), stream)
    }

    /// Queues a copy that fills `to` from the start of this buffer.
    pub fn download(&self, to: PinnedBuffer<T>, stream: &Stream) -> Result<Transfer<T>> {
        let _open = self.check_open()?;
        self.ascend.queue_download(self.range(), to, stream)
    }

    /// Queues a copy of all of `from`, which may be on another device, to the start of this buffer.
    pub fn copy_from(&mut self, from: &Self, stream: &Stream) -> Result<()> {
        stream.check_runtime(from.ascend.runtime())?;
        let _open = (self.check_open()?, from.check_open()?);
        self.reads.get_mut().note_write();
        self.ascend.queue_copy(from.range(), self.range(), stream)
    }

    /// Waits for the work on the buffer, then overwrites its start with `values`.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        self.buffer.write(0, bytemuck::cast_slice(values))?;
        *self.reads.get_mut() = Reads { written: Some(Arc::default()), ..Reads::default() };
        Ok(())
    }

    /// Waits for the work on the buffer, then reads it.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.buffer.read(0, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    fn range(&self) -> Range {
        Range::new(self.buffer.addr(), (self.len * size_of::<T>()) as u64)
    }

    /// Refuses a stream that cannot use the buffer, and a forked child, which may have inherited the lock held.
    fn check_stream(&self, stream: &Stream) -> Result<()> {
        stream.check_runtime(self.ascend.runtime()).and_then(|()| self.ascend.runtime().check_process())?;
        if stream.device() != self.device {
            return Err(Error::WrongDevice {
                addr: self.buffer.addr(),
                device: self.device,
                named: stream.device(),
            });
        }
        Ok(())
    }

    /// A closed pool's address would pass for someone else's memory.
    fn check_open(&self) -> Result<Pin> {
        self.buffer.pool().pin_block(self.buffer.block())
    }
}
