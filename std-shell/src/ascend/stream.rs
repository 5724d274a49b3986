//! Streams that are safe to hold.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use couloir_core::{Backend, Fence, Refusal};

use crate::drivers::acl::api::{Api, Handle};
use crate::drivers::acl::card::{Context, RawStream, current_context};
use crate::drivers::acl::code::{self, insist};
use crate::drivers::acl::{fences::Fences, runtime::Runtime};
use crate::{DriverError, DriverErrorKind, Error};

/// An ACL stream. Clones share it, and any thread may use it under any context.
///
/// Dropping the last clone waits for its work, retires it from every pool that couloir opened and, unless
/// it was adopted, destroys it. A later stream at the same address inherits nothing.
///
/// Its waits have no deadline, unless every allocator and pool of its runtime was opened with a
/// [`timeout`](crate::Config::timeout): then the longest applies. If the wait fails when it is dropped, the memory that it
/// used is not reused until its work is seen to finish, and [`clear`](super::DeviceAllocator::clear) destroys it later.
#[derive(Clone, derive_more::Debug)]
#[debug("Stream({:p} on device {})", self.as_raw(), self.device())]
pub struct Stream(Arc<StreamState>);

struct StreamState {
    runtime: Runtime,
    id: crate::Stream,
    raw: Arc<RawStream>,
    fences: Fences,
    owned: bool,
    /// How many times an allocator has been registered for it.
    registrations: AtomicU64,
}

// As for the runtime.
impl std::panic::RefUnwindSafe for StreamState {}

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
        Self(Arc::new(StreamState { runtime, id: raw.open(), raw, fences, owned, registrations: 0.into() }))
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

    /// Blocks until the work queued so far has finished. After [`Refusal::TimedOut`] it can be repeated.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.0.runtime.check_process()?;
        match self.0.raw.wait(self.0.runtime.timeout()) {
            Err(error) if error.kind == DriverErrorKind::TimedOut => Err(Refusal::TimedOut.into()),
            result => Ok(result?),
        }
    }

    /// Waits for a copy. Only the driver's own trouble is worth more tries: a kernel's fault is reported once.
    pub(super) fn finish(&self, timeout: Duration) -> Result<(), Error> {
        code::retry_while(|error| error.code == code::DRIVER_ERROR, || self.0.raw.wait(timeout))
            .map_err(code::wait_error)
    }

    /// Orders this stream's later work after the work queued on `other` so far. The host does not wait,
    /// unless the two are on different devices.
    pub fn wait_for(&self, other: &Self) -> Result<(), Error> {
        self.check_runtime(other.0.runtime)?;
        if other == self {
            return Ok(());
        }
        self.wait_for_fence(&self.fence_on(other.id())?, self.0.runtime.timeout())
    }

    pub(super) fn wait_for_fence(&self, fence: &OwnedFence, timeout: Duration) -> Result<(), Error> {
        if fence.stream.0.fences.queue_wait(self.id(), fence.fence)? { Ok(()) } else { fence.wait(timeout) }
    }

    pub(super) fn is_capturing(&self) -> Result<bool, Error> {
        self.0.runtime.check_process()?;
        Ok(self.0.raw.is_capturing()?)
    }

    /// A fence after the work queued on `other` so far, which is not drawn into a capture there. `None` if the host has had
    /// to wait for that work instead.
    pub(super) fn fence_after(
        &self,
        other: crate::Stream,
        timeout: Duration,
    ) -> Result<Option<OwnedFence>, Error> {
        match self.0.fences.try_record(other)? {
            Some(fence) => Ok(Some(OwnedFence { fence, stream: self.clone() })),
            None if self.0.fences.wait_for_orphan(other, timeout).map_err(code::wait_error)? => Ok(None),
            None => Err(Refusal::Capturing.into()),
        }
    }

    /// The stream without its ownership, for a release that may be put off until an adopted one is gone.
    pub(super) fn raw(&self) -> &Arc<RawStream> {
        &self.0.raw
    }

    pub(super) fn is_owned(&self) -> bool {
        self.0.owned
    }

    pub(super) fn registrations(&self) -> &AtomicU64 {
        &self.0.registrations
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
        self.0.raw.close(self.id().context);
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if self.runtime.check_process().is_err() {
            return;
        }
        let (runtime, id, owned, raw) = (self.runtime, self.id, self.owned, Arc::clone(&self.raw));
        // Closing it tells the pools that its work has finished, so that must have been seen.
        let retire = move |timeout| {
            raw.wait_unless_capturing(timeout)?;
            raw.close(id.context);
            runtime.pools().iter().for_each(|pool| pool.forget_stream(id));
            let (context, handle) = (raw.context, raw.handle);
            if owned {
                // SAFETY: the stream is ours, and nothing can find it any more.
                context
                    .device
                    .refused
                    .release(move || context.run(|api| unsafe { api.destroy_stream(handle) }));
            }
            Ok(())
        };
        if let Err(error) = insist(|| retire(runtime.timeout())) {
            if !owned {
                self.raw.orphan();
            }
            self.raw.context.device.unfinished.keep(&error, move || retire(Duration::ZERO));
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
        let finished = self.stream.0.fences.wait_for(self.fence, timeout).map_err(code::wait_error)?;
        finished.then_some(()).ok_or(Refusal::TimedOut.into())
    }
}

impl Drop for OwnedFence {
    fn drop(&mut self) {
        if self.stream.0.runtime.check_process().is_ok() {
            self.stream.0.fences.discard(self.fence);
        }
    }
}
