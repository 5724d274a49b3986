//! The core's pool behind a shared handle, with an OS lock and any driver.

mod buffer;
mod open;
mod platform;
mod raw;
mod sleep;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use buffer::{Buffer, Slice, SliceMut};
use couloir_core::{Corruption, Extent, Mode, PrivateSet, Properties, Request, Stats, Stream};
pub(crate) use platform::{CorePool, Shared};
pub use raw::Pin;
pub use sleep::Contents;

use crate::{Budget, Driver, Result};

/// A thread-safe caching allocator for one device's or the host's memory. Clones are the same pool, and it gives
/// everything back when the last clone and the last [`Buffer`] are gone.
///
/// ```
/// let pool = couloir::Pool::host()?;
/// let mut buffer = pool.buffer(3 << 20)?;
/// buffer.slice_mut()?.fill(7);
/// drop(buffer);
/// assert_eq!(pool.trim(0)?, 4 << 20);
/// # Ok::<(), couloir::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

impl Pool {
    /// Allocates a block that frees itself, after the work on its stream, when it is dropped.
    #[inline]
    pub fn buffer(&self, request: impl Into<Request>) -> Result<Buffer> {
        Buffer::new(self, request.into())
    }

    /// Gives idle memory back until at most `keep` idle bytes remain, waiting for the work on it if need be.
    /// Returns the bytes that went.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        Ok(self.core().trim(keep)?)
    }

    /// Tells the pool that all the work queued on `stream` so far has finished.
    ///
    /// # Safety
    ///
    /// That must be true, also of work queued before a free that another thread makes during the call. Otherwise
    /// memory is reused or unmapped under running work.
    pub unsafe fn stream_finished(&self, stream: Stream) {
        self.core().stream_finished(stream);
    }

    /// Tells the pool that all the work queued so far, on every stream, has finished.
    ///
    /// # Safety
    ///
    /// As for [`stream_finished`](Self::stream_finished).
    pub unsafe fn all_streams_finished(&self) {
        self.core().all_streams_finished();
    }

    /// Waits for the work queued on `stream`, then forgets the stream. Call it before destroying a stream that
    /// the pool has been told of.
    ///
    /// # Safety
    ///
    /// Nothing may queue work on the pool's memory on this stream during the call: the pool would forget that too.
    pub unsafe fn retire_stream(&self, stream: Stream) -> Result<()> {
        Ok(self.core().retire_stream(stream)?)
    }

    /// Makes an empty private set for graph captures. Graphs may share one if they never run at the same time.
    pub fn create_private_set(&self) -> Result<PrivateSet> {
        Ok(self.core().create_private_set()?)
    }

    /// From now on allocations on `stream` come from `set`, and nothing outside a capture into that set gets their
    /// memory, even once they are freed. Call it before the driver's capture begins, and for each stream that joins.
    ///
    /// Until every capture has ended the pool makes no wait, query or unmap, so it can only grow:
    /// [`trim`](Self::trim) first if memory is short.
    pub fn begin_capture(&self, stream: Stream, set: PrivateSet) -> Result<()> {
        Ok(self.core().begin_capture(stream, set)?)
    }

    /// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
    pub fn end_capture(&self, stream: Stream) -> Result<()> {
        Ok(self.core().end_capture(stream)?)
    }

    /// Gives a set's memory to the rest of the pool, once its graphs will never be launched again.
    pub fn release_private_set(&self, set: PrivateSet) -> Result<()> {
        Ok(self.core().release_private_set(set)?)
    }

    /// Waits for queued work and gives everything back, live blocks included. Later calls are refused. It is
    /// itself refused while memory is borrowed or pinned, or a capture is under way.
    pub fn close(&self) -> Result<()> {
        let closed = self.core().close();
        self.0.gone.fetch_or(self.core().ensure_open().is_err(), Ordering::Relaxed);
        closed?;
        // A recording that failed has said so, and the pool is closed all the same.
        let _ = self.stop_recording();
        Ok(())
    }

    /// The counters.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.core().stats()
    }

    /// Lowers each peak to the present value.
    pub fn reset_peaks(&self) {
        self.core().reset_peaks();
    }

    /// A size that can be allocated now, if nothing else takes memory first: the largest that a bounded search finds.
    #[must_use]
    pub fn largest_available(&self) -> u64 {
        self.core().largest_available()
    }

    /// The regions, blocks and holes at one moment, in address order.
    #[must_use]
    pub fn walk(&self) -> Vec<Extent> {
        self.walk_at().0
    }

    /// Checks every invariant, in O(n log n).
    pub fn check(&self) -> Result<(), Corruption> {
        self.core().check()
    }

    /// The backend's name, such as `host` or `acl`.
    #[must_use]
    pub fn backend_name(&self) -> &'static str {
        self.driver().name()
    }

    /// Whether the CPU can use the pool's addresses as pointers.
    #[must_use]
    pub fn is_host_memory(&self) -> bool {
        self.driver().is_host_memory()
    }

    /// The backend's kind of memory, alignment and padding, and the pool's page size.
    #[must_use]
    pub fn properties(&self) -> Properties {
        self.0.properties
    }

    /// When the pool moves idle pages.
    #[must_use]
    pub fn mode(&self) -> Mode {
        self.core().config().mode
    }

    /// The budget that the pool draws on.
    #[must_use]
    pub fn budget(&self) -> &Budget {
        &self.core().platform().budget
    }

    /// The core's pool. It frees by handle and unpins for anybody, so it must not reach users.
    #[inline]
    pub(crate) fn core(&self) -> &CorePool {
        &self.0.core
    }

    /// Whether the pool is closed, or was lost in a fork. It takes no lock.
    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.0.gone.load(Ordering::Relaxed)
    }

    #[doc(hidden)]
    #[inline]
    pub fn ensure_not_gone(&self) -> Result<()> {
        if self.is_gone() { Ok(self.core().ensure_open()?) } else { Ok(()) }
    }

    #[cfg(feature = "acl")]
    pub(crate) fn downgrade(&self) -> std::sync::Weak<Shared> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        &*self.core().backend().0
    }

    /// A walk, with the sequence number of the first event that it does not reflect.
    pub(crate) fn walk_at(&self) -> (Vec<Extent>, u64) {
        let mut extents = Vec::new();
        loop {
            let walk = self.core().walk(0, &mut extents);
            if walk.extents <= extents.len() {
                extents.truncate(walk.extents);
                return (extents, walk.sequence);
            }
            // Other threads may add some before the next try.
            extents.resize(walk.extents + walk.extents / 8 + 16, Extent::default());
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("backend", &self.backend_name()).field("stats", &self.stats()).finish()
    }
}
