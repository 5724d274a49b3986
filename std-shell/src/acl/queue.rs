//! The streams that couloir may touch.
//!
//! A pool's [`Stream`] is plain data: safe code can forge one, or keep it after the stream is gone. So it
//! is never given to ACL as it stands. Its `context` field holds a generation, by which the real stream is
//! looked up, and a generation that is no longer listed names a stream whose work has finished.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use couloir_core::Stream;

use super::api::{Api, Handle};
use super::device::{Context, Device};
use super::{Runtime, code, lock, milliseconds};
use crate::DriverError;

/// A generation has this bit, which no context's address has, then its device, then a serial number.
const GENERATION: u64 = 1 << 63;
const DEVICE_SHIFT: u32 = 48;

/// An ACL stream with its context.
pub(super) struct Queue {
    pub(super) context: Context,
    pub(super) handle: Handle,
    /// Read while a call uses the handle, so that the stream is not destroyed under it.
    alive: RwLock<bool>,
}

impl Queue {
    /// # Safety
    /// `handle` must be a stream of `context` until [`Queue::close`], or for as long as the value is used.
    pub(super) unsafe fn new(context: Context, handle: Handle) -> Arc<Self> {
        Arc::new(Self { context, handle, alive: RwLock::new(true) })
    }

    /// Lists the stream, and returns the name by which pools know it.
    pub(super) fn open(self: &Arc<Self>) -> Stream {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let device = self.context.device;
        let generation = GENERATION | u64::from(device.id) << DEVICE_SHIFT | SERIAL.fetch_add(1, Relaxed);
        lock(&device.queues).insert(generation, Arc::clone(self));
        Stream { handle: self.handle as u64, context: generation }
    }

    /// Takes the stream off the list. Its work must have finished.
    pub(super) fn close(&self, id: Stream) {
        lock(&self.context.device.queues).remove(&id.context);
        *self.alive.write().unwrap_or_else(PoisonError::into_inner) = false;
    }

    /// The stream that a pool of the device `home` calls `id`, or `None` if it has been closed.
    pub(super) fn find(
        runtime: Runtime,
        home: &'static Device,
        id: Stream,
    ) -> Result<Option<Arc<Self>>, DriverError> {
        if id.context & GENERATION != 0 {
            let device = runtime.devices().get(((id.context & !GENERATION) >> DEVICE_SHIFT) as usize);
            return Ok(device.and_then(|device| lock(&device.queues).get(&id.context).cloned()));
        }
        if !runtime.trusts_raw_streams() {
            let hint = "couloir does not know this stream: make or adopt it through acl::Runtime";
            return Err(code::error("aclrtRecordEvent", code::INVALID_HANDLE, hint));
        }
        let context = match id.context {
            0 => home.default_context()?,
            // SAFETY: whoever called `trust_raw_streams` vouches for the context.
            raw => unsafe { runtime.context_from_raw(home, raw as Handle)? },
        };
        // SAFETY: and for the stream.
        Ok(Some(unsafe { Self::new(context, id.handle as Handle) }))
    }

    pub(super) fn is_default(&self) -> bool {
        self.context.is_default()
    }

    /// Runs `calls` under the stream's own context, after the launches that a framework still holds back.
    /// `None` if the stream has been closed.
    pub(super) fn run<T>(
        &self,
        calls: impl FnOnce(&Api, Handle) -> Result<T, DriverError>,
    ) -> Result<Option<T>, DriverError> {
        self.context.device.drain_launches(Some(self.handle))?;
        let alive = self.alive.read().unwrap_or_else(PoisonError::into_inner);
        alive.then(|| self.context.run(|api| calls(api, self.handle))).transpose()
    }

    /// Whether the stream's work goes into a graph, even one that has been spoiled.
    pub(super) fn is_capturing(&self) -> Result<bool, DriverError> {
        let mut status = 0;
        // SAFETY: `run` keeps the stream alive.
        match self.run(|api, stream| unsafe { api.capture_status(stream, &mut status, &mut 0) }) {
            Err(error) if code::is_unsupported(&error) => Ok(false),
            result => result.map(|_| status != 0),
        }
    }

    /// Waits for the stream's work, and says whether it finished in time.
    pub(super) fn synchronize(&self, timeout: Option<Duration>) -> Result<bool, DriverError> {
        // SAFETY: `run` keeps the stream alive.
        let result = self.run(|api, stream| unsafe {
            match timeout.map(|timeout| api.wait_stream(stream, milliseconds(timeout))) {
                Some(Err(error)) if code::is_unsupported(&error) => api.synchronize_stream(stream),
                Some(result) => result,
                None => api.synchronize_stream(stream),
            }
        });
        match result {
            Err(error) if code::is_timeout(&error) => Ok(false),
            result => result.map(|_| true),
        }
    }
}

impl Runtime {
    /// Finds out which device a context belongs to.
    ///
    /// # Safety
    /// `handle` must be a context whenever the result is used.
    pub(super) unsafe fn context_from_raw(
        self,
        guess: &'static Device,
        handle: Handle,
    ) -> Result<Context, DriverError> {
        let mut id = 0;
        // SAFETY: the caller vouches for the context, and switching to it does not depend on the device.
        unsafe { Context::new(guess, handle) }.run(|api| api.get_device(&mut id))?;
        let device = self.devices().get(id as usize).unwrap_or(guess);
        device.default_context()?;
        // SAFETY: as above, and ACL has named its device.
        Ok(unsafe { Context::new(device, handle) })
    }
}
