//! Streams that are safe to hold.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use couloir_core::{Backend, Fault, Fence, Refusal};

use crate::drivers::acl::api::{Api, Handle};
use crate::drivers::acl::code::{self, clean_up};
use crate::drivers::acl::device::{Context, RawStream, current_context};
use crate::drivers::acl::{fences::Fences, runtime::Runtime};
use crate::{DriverError, Error};

/// An ACL stream. Clones share it, and any thread may use it under any context.
///
/// Dropping the last clone waits for its work, retires it from every pool that couloir opened and, unless
/// it was adopted, destroys it. A later stream at the same address inherits nothing.
#[derive(Clone, derive_more::Debug)]
#[debug("Stream({:p} on device {})", self.as_raw(), self.device())]
pub struct Stream(Arc<StreamState>);

struct StreamState {
    runtime: Runtime,
    id: crate::Stream,
    raw: Arc<RawStream>,
    fences: Fences,
    owned: bool,
}

impl Runtime {
    /// A new stream in the default context of `device`.
    pub fn create_stream(self, device: u32) -> Result<Stream, Error> {
        let (fences, context) = (Fences::new(self, device, false)?, self.device(device)?.default_context()?);
        let mut handle = 0;
        context.run(|api| api.create_stream(&mut handle))?;
        // SAFETY: the stream is new, and only `StreamState` destroys it.
        Ok(Stream::new(self, unsafe { RawStream::new(context, handle) }, fences, true))
    }

    /// Wraps someone else's `aclrtStream`, which belongs to the calling thread's current context. Null is
    /// that context's default stream.
    ///
    /// # Safety
    /// The stream and its context must outlive the result and its clones.
    pub unsafe fn adopt_stream(self, stream: *mut c_void) -> Result<Stream, Error> {
        let context = self.callers_context()?;
        let fences = Fences::new(self, context.device.id, false)?;
        // SAFETY: passed on from the caller.
        Ok(Stream::new(self, unsafe { RawStream::new(context, stream as Handle) }, fences, false))
    }

    pub(super) fn callers_context(self) -> Result<Context, Error> {
        let device = self.device(self.current_device()?)?;
        let default = device.default_context()?;
        // SAFETY: the context is current, and those who keep the value vouch for its life.
        Ok(current_context(self.api())?.map_or(default, |handle| unsafe { Context::new(device, handle) }))
    }
}

impl Stream {
    fn new(runtime: Runtime, raw: Arc<RawStream>, fences: Fences, owned: bool) -> Self {
        Self(Arc::new(StreamState { runtime, id: raw.open(), raw, fences, owned }))
    }

    /// The name by which a [`Pool`](crate::Pool) knows this stream. It is harmless once the stream is gone.
    #[inline]
    #[must_use]
    pub fn id(&self) -> crate::Stream {
        self.0.id
    }

    /// The `aclrtStream`, for launching kernels.
    #[must_use]
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.handle as *mut c_void
    }

    /// The device that runs its work.
    #[inline]
    #[must_use]
    pub fn device(&self) -> u32 {
        self.context().device.id
    }

    /// Blocks until the work queued so far has finished.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.0.runtime.check_process()?;
        if self.0.raw.synchronize(None)? { Ok(()) } else { Err(Refusal::TimedOut.into()) }
    }

    /// Orders this stream's later work after the work queued on `other` so far. The host does not wait,
    /// unless the two are on different devices.
    pub fn wait_for(&self, other: &Self) -> Result<(), Error> {
        self.check_runtime(other.0.runtime)?;
        self.wait_for_id(other.id())
    }

    fn wait_for_id(&self, other: crate::Stream) -> Result<(), Error> {
        if other == self.id() {
            return Ok(());
        }
        let fence = self.fence_on(other)?;
        match self.0.fences.stream_wait(self.id(), fence.fence) {
            Ok(()) => Ok(()),
            Err(Fault::Failed(error)) => Err(error.into()),
            Err(_) => fence.wait(Duration::MAX),
        }
    }

    pub(super) fn is_capturing(&self) -> Result<bool, Error> {
        self.0.runtime.check_process()?;
        Ok(self.0.raw.is_capturing()?)
    }

    /// Orders this stream, which is not capturing, after `other`, without being drawn into a capture there.
    pub(super) fn follow(&self, other: crate::Stream) -> Result<(), Error> {
        if self.0.fences.is_capturing(other)? {
            Err(Refusal::Capturing.into())
        } else {
            self.wait_for_id(other)
        }
    }

    pub(super) fn runtime(&self) -> Runtime {
        self.0.runtime
    }

    /// A fence after the work queued so far.
    pub(super) fn fence(&self) -> Result<OwnedFence, Error> {
        self.fence_on(self.id())
    }

    fn fence_on(&self, stream: crate::Stream) -> Result<OwnedFence, Error> {
        self.0.runtime.check_process()?;
        Ok(OwnedFence { fence: self.0.fences.record_now(stream)?, stream: self.clone() })
    }

    /// Runs `calls` under the stream's context.
    pub(super) fn run(
        &self,
        calls: impl FnOnce(&Api, Handle) -> Result<(), DriverError>,
    ) -> Result<(), Error> {
        self.0.runtime.check_process()?;
        let gone = || code::error("aclrtSynchronizeStream", code::INVALID_HANDLE, "the stream was destroyed");
        Ok(self.0.raw.run(calls)?.ok_or_else(gone)?)
    }

    #[inline]
    pub(super) fn context(&self) -> Context {
        self.0.raw.context
    }

    #[inline]
    pub(super) fn check_runtime(&self, runtime: Runtime) -> Result<(), Error> {
        let foreign = Refusal::Unsupported("the stream belongs to another ACL library");
        if self.0.runtime == runtime { Ok(()) } else { Err(foreign.into()) }
    }

    /// Never touches an adopted stream again, since its owner turns out to have destroyed it.
    pub(super) fn abandon(&self) {
        self.0.raw.close(self.id());
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if self.runtime.check_process().is_err() {
            return;
        }
        // Closing it would tell the pools that its work has finished. An adopted one cannot be kept, though.
        if !clean_up(|| self.raw.synchronize(None).map(drop)) && self.owned {
            return;
        }
        self.raw.close(self.id);
        self.runtime.pools().iter().for_each(|pool| pool.forget_stream(self.id));
        if self.owned {
            // SAFETY: the stream is ours, and nothing can find it any more.
            clean_up(|| self.raw.context.run(|api| unsafe { api.destroy_stream(self.raw.handle) }));
        }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

/// A fence that discards itself.
pub(super) struct OwnedFence {
    stream: Stream,
    fence: Fence,
}

impl OwnedFence {
    pub(super) fn has_passed(&self) -> Result<bool, Error> {
        self.stream.0.runtime.check_process()?;
        Ok(self.stream.0.fences.has_passed(self.fence)?)
    }

    pub(super) fn wait(&self, timeout: Duration) -> Result<(), Error> {
        self.stream.0.runtime.check_process()?;
        if self.stream.0.fences.wait_for(self.fence, timeout)? {
            Ok(())
        } else {
            Err(Refusal::TimedOut.into())
        }
    }
}

impl Drop for OwnedFence {
    fn drop(&mut self) {
        if self.stream.0.runtime.check_process().is_ok() {
            self.stream.0.fences.discard(self.fence);
        }
    }
}
