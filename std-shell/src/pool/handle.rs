//! The handle to a pool, with the calls that concern the pool as a whole.

use std::any::Any;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use couloir_core::{
    Corruption, Extent, MemoryChange, Mode, PrivateSet, Properties, Range, Refusal, Stats, Stream,
};

use super::state::{CorePool, PoolState};
use crate::budget::{AnyPool, Budget};
use crate::drivers::Driver;
use crate::os::fork::Registered;
use crate::record::{self, Note, Recorder};
use crate::{Device, DriverError, Error, Result};

const ALREADY_RECORDING: Refusal = Refusal::BadConfig("the pool is already recording: stop that first");

/// A thread-safe caching allocator for one device's or the host's memory. Clones are the same pool, and it gives
/// everything back when the last clone and the last [`Buffer`](crate::Buffer) are gone.
///
/// ```
/// let pool = couloir::Pool::host()?;
/// let mut buffer = pool.buffer(3 << 20)?;
/// buffer.slice_mut()?.fill(7);
/// drop(buffer);
/// assert_eq!(pool.trim(0)?, 4 << 20);
/// # Ok::<(), couloir::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Pool {{ backend: {:?}, stats: {:?} }}", self.backend_name(), self.stats())]
pub struct Pool(pub(super) Arc<Registered<PoolState>>);

impl Pool {
    /// Adds memory to a pool whose driver has [fixed ranges](couloir_core::MemoryKind::Fixed).
    ///
    /// # Safety
    ///
    /// The range must be memory that the driver can read and write (initialised, if it is host memory), and that
    /// nothing else uses until the pool is closed or dropped.
    pub unsafe fn add_range(&self, range: Range) -> Result<()> {
        Ok(self.core().add_range(range)?)
    }

    /// Gives idle memory back until at most `keep` idle bytes remain, waiting for the work on it if need be.
    /// Returns the bytes that went. On the host, keeping none also gives back the free OS pages inside used pages, which
    /// still count as held.
    pub fn trim(&self, keep: u64) -> Result<u64> {
        #[cfg(feature = "acl")]
        self.unmap_dropped_imports();
        self.heap_beside().filter(|_| keep == 0).map(crate::HostHeap::trim);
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

    /// Begins a grace period, ahead of a wait of your own for all the work of the device, and returns its number for
    /// [`grace_ended`](Self::grace_ended). Other threads may go on meanwhile. One that never ends does no harm.
    pub fn grace_begins(&self) -> u64 {
        self.core().grace_begins()
    }

    /// Tells the pool that all the work queued before `grace` began has finished. What had been freed by then with no
    /// stream, or with undeclared uses, can now serve anybody.
    ///
    /// # Safety
    ///
    /// That must be true, of every stream of the device. Otherwise memory is reused or unmapped under running work.
    pub unsafe fn grace_ended(&self, grace: u64) -> Result<()> {
        Ok(self.core().grace_ended(grace)?)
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
    /// Until every capture has ended no pool of the device makes a wait, query or unmap. One that stitches can still use its idle
    /// pages whose work is known to have finished. Any other can only grow: [`trim`](Self::trim) it first.
    pub fn begin_capture(&self, stream: Stream, set: PrivateSet) -> Result<()> {
        Ok(self.core().begin_capture(stream, set).map(|()| self.note(Note::Capture(stream, Some(set))))?)
    }

    /// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
    pub fn end_capture(&self, stream: Stream) -> Result<()> {
        Ok(self.core().end_capture(stream).map(|()| self.note(Note::Capture(stream, None)))?)
    }

    /// Tells the pool that a capture is about to begin, for a caller that chooses each block's set itself, with
    /// [`Request::in_set`](crate::Request::in_set). It is otherwise like [`begin_capture`](Self::begin_capture). Calls
    /// count, and a suspended pool takes them too.
    pub fn capture_begins(&self) -> Result<()> {
        Ok(self.core().capture_begins()?)
    }

    /// Undoes one [`capture_begins`](Self::capture_begins).
    pub fn capture_ended(&self) -> Result<()> {
        Ok(self.core().capture_ended()?)
    }

    /// Gives a set's memory to the rest of the pool, once its graphs will never be launched again. It does not wait, so the
    /// memory comes free at the next grace period: at a trim, when memory runs short, or when you say that
    /// [all streams have finished](Self::all_streams_finished).
    pub fn release_private_set(&self, set: PrivateSet) -> Result<()> {
        Ok(self.core().release_private_set(set).map(|()| self.note(Note::Release(set)))?)
    }

    /// Lets the requests of one stream have a set's free memory rather than run out, or with `None` stops that. It is for a
    /// set that no graph uses.
    pub fn lend_private_set(&self, set: PrivateSet, to: Option<Stream>) -> Result<()> {
        Ok(self.core().lend_private_set(set, to)?)
    }

    /// Gives a set's memory to the rest of the pool at once. Its graphs must have finished.
    #[cfg(feature = "acl")]
    pub(crate) fn release_finished_set(&self, set: PrivateSet) -> Result<()> {
        Ok(self.core().release_finished_set(set).map(|()| self.note(Note::Release(set)))?)
    }

    /// Waits for queued work and gives everything back, live blocks included. Later calls are refused. It is
    /// itself refused while memory is borrowed or pinned, or a capture is under way.
    pub fn close(&self) -> Result<()> {
        let closed = self.core().close();
        self.0.gone.fetch_or(self.core().ensure_open().is_err(), Ordering::Relaxed);
        closed?;
        self.0.forget_samples();
        self.drop_backup();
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

    /// The backend's kind of memory, and the pool's page size, alignment and padding.
    #[must_use]
    pub fn properties(&self) -> Properties {
        // The pool was started when it was made.
        self.core().properties().unwrap_or_else(|_| self.driver().properties())
    }

    /// What the pool gives up in order to hold less.
    #[must_use]
    pub fn mode(&self) -> Mode {
        self.core().config().mode
    }

    /// The budget that the pool draws on.
    #[must_use]
    pub fn budget(&self) -> &Budget {
        &self.core().platform().budget
    }

    /// The device that it is on. A pool of the host, or on a driver of your own, has none.
    #[must_use]
    pub fn device(&self) -> Option<&Device> {
        self.core().platform().device.as_ref()
    }

    /// What a named pool is called.
    #[must_use]
    pub fn name(&self) -> Option<&str> {
        self.0.name()
    }

    /// Starts or stops a journal of the addresses at which memory comes and goes. It grows until it is
    /// [read](Self::next_memory_change).
    pub fn keep_journal(&self, on: bool) {
        self.core().keep_journal(on);
    }

    /// Takes the oldest entry out of the journal.
    #[must_use]
    pub fn next_memory_change(&self) -> Option<MemoryChange> {
        self.core().next_memory_change()
    }

    /// Starts recording to `path`, as a trace for `couloir replay` and `couloir report`. It begins with the blocks
    /// that are live now.
    ///
    /// The file is finished by [`stop_recording`](Self::stop_recording), or when the pool is closed or dropped, or
    /// when the process exits. If a write fails, the recording stops and says so on standard error, and the pool
    /// goes on. A forked child does not write to its parent's file.
    ///
    /// # Errors
    ///
    /// The pool is already recording, the file cannot be made, or another recording is writing to it.
    pub fn record(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if self.recorder().is_some() {
            return Err(ALREADY_RECORDING.into());
        }
        self.record_to(path.to_owned(), record::open(path)?)
    }

    /// Marks the end of an iteration in the recording, if there is one. It does not change the pool, but a replay
    /// takes all streams to have finished here. [`all_streams_finished`](Self::all_streams_finished) marks one too.
    pub fn mark_step(&self) {
        self.note(Note::Step);
    }

    /// Finishes the recording, if there is one.
    ///
    /// # Errors
    ///
    /// A write failed, now or earlier. The file replays up to that point.
    pub fn stop_recording(&self) -> Result<()> {
        let Some(outcome) = self.recorder().and_then(|recorder| recorder.stop(|| self.core().observe(false)))
        else {
            return Ok(());
        };
        self.0.is_recording.store(false, Ordering::Relaxed);
        let _stopped = self.core().platform().recorder.lock().take();
        outcome
    }

    pub(super) fn record_to(&self, path: PathBuf, file: File) -> Result<()> {
        let recorder = Recorder::new(path, file);
        // Held from before anybody can reach the recorder, so that its first rows are the live blocks.
        let mut state = recorder.lock();
        let mut slot = self.core().platform().recorder.lock();
        if slot.as_ref().is_some_and(|current| !current.is_inherited()) {
            return Err(ALREADY_RECORDING.into());
        }
        *slot = Some(recorder.clone());
        drop(slot);
        self.0.is_recording.store(true, Ordering::Relaxed);
        self.core().observe(true);
        recorder.begin(&mut state, self.0.name.get().cloned(), self.walk_at());
        Ok(())
    }

    pub(super) fn recorder(&self) -> Option<Arc<Recorder>> {
        self.core().platform().recorder.lock().clone().filter(|recorder| !recorder.is_inherited())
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

    /// Refuses if the pool is closed, or was lost in a fork.
    #[inline]
    pub fn ensure_not_gone(&self) -> Result<()> {
        if self.is_gone() { Ok(self.core().ensure_open()?) } else { Ok(()) }
    }

    /// The handle of a pool from one of the lists of pools.
    pub(crate) fn from_list(pool: Arc<dyn AnyPool>) -> Option<Self> {
        (pool as Arc<dyn Any + Send + Sync>).downcast().ok().map(Self)
    }

    /// The number of the device that its settings name, even if it does not count as that device's.
    #[cfg(feature = "acl")]
    pub(crate) fn device_number(&self) -> Option<u32> {
        self.0.number
    }

    /// The caller's error for one of the core's. Out-of-memory names the device and its regions.
    #[cold]
    pub(crate) fn explain(&self, error: couloir_core::Error<DriverError>) -> Error {
        let mut error = Error::from(error);
        if let (Error::OutOfMemory(shortage), Some(device)) = (&mut error, self.device()) {
            (shortage.device, shortage.regions) = (Some(device.number()), device.regions());
        }
        error
    }

    pub(crate) fn downgrade(&self) -> Weak<dyn AnyPool> {
        self.core().platform().this.clone()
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

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Pool {}
