//! A global allocator for the host. The policy is the core's; here are threads, forks and system calls.

mod by_address;
mod checker;
mod engine;
mod settings;
mod shared;
mod threads;
mod warm;

use std::alloc::{GlobalAlloc, Layout};
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use by_address::AddressHeap;
use couloir_core::internal::{ClassMap, DECAY_PERIOD, Geometry, HeapPlatform, Kind, ThreadCache, or_null};
use couloir_core::{Platform, Range, Refusal};
use engine::Engine;
use once_cell::race::OnceNonZeroUsize;
pub use threads::{NO_CACHE, ThreadState};
use warm::Warm;

use crate::os::{complain, lock::InitLock};
use crate::{HostMemory, Result};

/// A [`GlobalAlloc`] and `allocator-api2` allocator over the host's memory, with a cache for each thread.
///
/// It works before `main`, in thread-local destructors and in a forked child. Freed pages go back to the system as
/// a peak passes, and the rest on a later call once they have been idle for 10 s, or at a [`trim`](Self::trim). Dropping
/// it frees all its blocks.
///
/// ```
/// #[global_allocator]
/// static HEAP: couloir::HostHeap = couloir::HostHeap::new();
///
/// fn main() {
///     let bytes = vec![1u8; 100 << 20];
///     assert!(HEAP.stats().used_bytes >= bytes.len());
///     drop(bytes);
///     HEAP.trim();
///     assert!(HEAP.stats().held_bytes < 16 << 20);
/// }
/// ```
pub struct HostHeap {
    /// The exposed address of the engine, which the first call makes.
    engine: OnceNonZeroUsize,
    geometry: Geometry,
    source: Source,
    /// Only for an [`AddressHeap`].
    classes: Option<&'static ClassMap>,
    /// Whether the limit in the environment is meant for it.
    is_bounded: AtomicBool,
    has_complained: AtomicBool,
    /// Held while a given mapping is made and claimed.
    starting: InitLock,
}

enum Source {
    Host { limit: Option<u64>, memory: HostMemory },
    Given { start: NonNull<u8>, len: usize },
    Deferred { map: fn(usize) -> *mut u8, len: usize, start: OnceNonZeroUsize },
}

/// Stands for the start of a deferred mapping whose `map` returned null.
const NOT_MAPPED: NonZeroUsize = NonZeroUsize::MAX;

// SAFETY: the only pointer is to a mapping that the heap owns, and the engine is `Sync`.
unsafe impl Send for HostHeap {}
// SAFETY: as above.
unsafe impl Sync for HostHeap {}

/// A [`HostHeap`]'s figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostHeapStats {
    /// In large blocks and slabs, the free slots of those slabs and the blocks in threads' caches included.
    pub used_bytes: usize,
    /// In the pages taken from the system, resident or not, or in the given mapping. This is what a limit counts.
    pub held_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: usize,
}

impl HostHeap {
    /// A heap with no limit of its own. It takes `COULOIR_LIMIT` and `COULOIR_NUMA_NODE`, if those are set.
    #[must_use]
    pub const fn new() -> Self {
        Self::with_memory(HostMemory::new(), None)
    }

    /// A heap that holds at most `bytes` of pages, and returns null beyond that. Its tables come on top.
    #[must_use]
    pub const fn with_limit(bytes: usize) -> Self {
        Self::with_memory(HostMemory::new(), Some(bytes))
    }

    /// A heap of such `memory`, with a `limit` as for [`with_limit`](Self::with_limit). If the system cannot give that
    /// memory, [`start`](Self::start) says why; an allocation returns null, and says it on standard error.
    #[must_use]
    pub const fn with_memory(memory: HostMemory, limit: Option<usize>) -> Self {
        match limit {
            Some(bytes) => Self::of(bytes as u64, Source::Host { limit: Some(bytes as u64), memory }),
            None => Self::of(u64::MAX, Source::Host { limit: None, memory }),
        }
    }

    /// A heap whose blocks all lie in `mapping`, such as a hugetlbfs file or a reserved DDR region. Its pages are
    /// never moved or given back.
    ///
    /// A shared mapping serves one process: the first to allocate. In a child that it forks, allocations fail with a message
    /// and frees do nothing.
    ///
    /// # Safety
    ///
    /// The mapping must be readable and writable, and nothing else may use it until the heap is dropped.
    #[must_use]
    pub const unsafe fn over(mapping: NonNull<[u8]>) -> Self {
        Self::of(mapping.len() as u64, Source::Given { start: mapping.cast(), len: mapping.len() })
    }

    /// Like [`over`](Self::over), for a global allocator, which is needed before `main` could map anything. The
    /// first allocation calls `map(len)`, once; a child forked during that call makes its own. If it returns null,
    /// the heap has no memory.
    ///
    /// # Safety
    ///
    /// `map` must not panic or use this heap, and must return null or `len` bytes that are fit for `over`.
    #[must_use]
    pub const unsafe fn over_mapped_by(len: usize, map: fn(usize) -> *mut u8) -> Self {
        Self::of(len as u64, Source::Deferred { map, len, start: OnceNonZeroUsize::new() })
    }

    const fn of(capacity: u64, source: Source) -> Self {
        Self {
            engine: OnceNonZeroUsize::new(),
            geometry: Geometry::new(capacity),
            source,
            classes: None,
            is_bounded: AtomicBool::new(true),
            has_complained: AtomicBool::new(false),
            starting: InitLock::new(),
        }
    }

    /// Takes the heap's memory now, if that is taken up front, and not at the first allocation.
    pub fn start(&self) -> Result<()> {
        Ok(self.usable_engine().map(drop)?)
    }

    /// Empties every thread's cache, gives all free OS pages back to the system, and returns by how much that lowered
    /// the held bytes.
    pub fn trim(&self) -> usize {
        ThreadState::with(|thread| self.trim_on(thread)).unwrap_or(0)
    }

    /// Changes the limit on the held bytes. Live blocks stay, and the idle memory above it goes back.
    pub fn set_limit(&self, limit: Option<usize>) -> Result<()> {
        self.start()?;
        ThreadState::with(|thread| self.set_limit_on(thread, limit));
        Ok(())
    }

    /// The limit, wherever it has come from.
    pub fn limit(&self) -> Option<usize> {
        // SAFETY: the engine lives as long as the heap.
        unsafe { self.usable_engine().ok()?.as_ref() }.heap.limit()
    }

    /// Takes memory only from this NUMA node from now on. Pages that live blocks touch stay where they are.
    pub fn set_numa_node(&self, node: u32) -> Result<()> {
        ThreadState::with(|thread| self.set_numa_node_on(thread, node))
    }

    /// Starts a thread that gives idle memory back while the program makes no call. A forked child must start its own.
    pub fn decay_in_background(&'static self) -> Result<()> {
        Ok(crate::os::threads::repeat(DECAY_PERIOD / 2, || {
            self.decay_if_due();
            true
        })?)
    }

    pub(crate) fn decay_if_due(&self) {
        let engine = self.engine().and_then(|_| self.usable_engine().ok());
        // SAFETY: the engine lives as long as the heap, and this thread is inside no cache.
        engine.map(|engine| unsafe { engine.as_ref().heap.decay_if_due(None) });
    }

    /// The bytes in live blocks, each rounded up to its size class. It stops each thread's cache for a moment.
    pub fn live_bytes(&self) -> usize {
        ThreadState::with(|thread| self.live_bytes_on(thread))
    }

    /// The held bytes that are in memory. It takes time in proportion to what is held.
    pub fn resident_bytes(&self) -> usize {
        // SAFETY: the engine lives as long as the heap.
        self.engine().map_or(0, |engine| unsafe { engine.as_ref() }.heap.resident_bytes() as usize)
    }

    /// The figures.
    pub fn stats(&self) -> HostHeapStats {
        // SAFETY: the engine lives as long as the heap.
        let heap = self.engine().map(|engine| unsafe { &engine.as_ref().heap });
        heap.map_or_else(HostHeapStats::default, |heap| {
            let budget = heap.pool().platform().budget();
            let [held_bytes, peak_held_bytes] = [budget.held(), budget.peak()].map(|bytes| bytes as usize);
            HostHeapStats { used_bytes: heap.used_bytes(), held_bytes, peak_held_bytes }
        })
    }

    #[inline(always)]
    fn engine(&self) -> Option<NonNull<Engine>> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.engine.get()?.get()))
    }

    /// Runs `work` for the calling thread. The engine's address is the key of its caches.
    #[inline(always)]
    fn with_warm<T>(&self, work: impl FnOnce(Warm) -> T) -> T {
        let key = self.engine.get().map_or(0, NonZeroUsize::get);
        ThreadState::with(|thread| work(Warm { thread, key, classes: None }))
    }

    /// Threads may race to start, so that a fork catches no lock held. They wait only for a given mapping, under a lock that a
    /// child takes over.
    #[cold]
    fn make_engine(&self) -> Result<NonNull<Engine>, Refusal> {
        const UNLIMITED: (Option<u64>, HostMemory) = (None, HostMemory::new());
        let _turn =
            (!matches!(self.source, Source::Host { .. })).then(|| self.starting.enter()).transpose()?;
        if let Some(engine) = self.engine() {
            return Ok(engine);
        }
        let (host, given) = match self.source {
            Source::Host { limit, memory } if self.is_bounded.load(Relaxed) => {
                (settings::resolve(limit, memory), None)
            }
            Source::Host { limit, memory } => ((limit, settings::resolve(limit, memory).1), None),
            Source::Given { start, len } => (UNLIMITED, Some((start.as_ptr().expose_provenance(), len))),
            Source::Deferred { map, len, ref start } => {
                let start = start
                    .get_or_init(|| NonZeroUsize::new(map(len).expose_provenance()).unwrap_or(NOT_MAPPED));
                let start = (start != NOT_MAPPED).then_some(start.get());
                (UNLIMITED, Some((start.ok_or(Refusal::BadConfig("the heap's `map` returned null"))?, len)))
            }
        };
        let given = given.map(|(start, len)| Range::new(start as u64, len as u64));
        // The winner of a race may have taken the memory that this one lacks.
        let engine = match Engine::create(
            self.geometry,
            host,
            given,
            self.classes,
            (ThreadState::forget_current, ThreadState::is_inside),
        ) {
            Err(refusal) => return self.engine().ok_or(refusal),
            Ok(engine) => engine,
        };
        engine.as_ptr().expose_provenance();
        if self.engine.set(engine.addr()).is_err() {
            // SAFETY: nobody else has seen it.
            unsafe { Engine::destroy(engine) };
        }
        // A thread may exit after a `dlclose`, and deleting its key then would race with that. `malloc` may be inside the
        // loader, and is linked so that it stays.
        self.classes.is_none().then(crate::os::loader::stay_loaded);
        self.engine().ok_or(Refusal::Busy)
    }

    #[cold]
    fn complain_once(&self, refusal: Refusal) {
        let is_worth_saying = matches!(self.source, Source::Host { .. }) || refusal == shared::TAKEN;
        if is_worth_saying && !self.has_complained.swap(true, Relaxed) {
            complain(format_args!("a heap has no memory: {refusal}"));
        }
    }

    /// The engine, which is made if need be, unless its memory is another process's.
    #[inline]
    fn usable_engine(&self) -> Result<NonNull<Engine>, Refusal> {
        let engine = self.engine().map_or_else(|| self.make_engine(), Ok)?;
        // SAFETY: the engine lives as long as the heap.
        if unsafe { engine.as_ref() }.is_lost() { Err(shared::TAKEN) } else { Ok(engine) }
    }

    /// Runs a slow path with this thread's cache, if it can have one.
    #[inline(always)]
    fn with_engine<T>(
        &self,
        thread: &ThreadState,
        is_free: bool,
        work: impl FnOnce(&Engine, Option<&ThreadCache>) -> T,
    ) -> Option<T> {
        thread.inside(|| {
            let engine = self
                .usable_engine()
                .inspect_err(|&why| _ = (!is_free).then(|| self.complain_once(why)))
                .ok()?;
            // SAFETY: the engine is open until the heap is dropped, and the cache is kept for one call.
            Some(unsafe { work(engine.as_ref(), thread.cache_for(engine, is_free)) })
        })
    }

    /// `None` if there was nothing to give back.
    fn trim_on(&self, thread: &ThreadState) -> Option<usize> {
        // SAFETY: the cache is this thread's, for this heap.
        self.with_engine(thread, false, |engine, cache| unsafe { engine.heap.trim(cache) })?
            .map(|bytes| bytes as usize)
    }

    fn set_limit_on(&self, thread: &ThreadState, limit: Option<usize>) {
        // SAFETY: the cache is this thread's, for this heap.
        self.with_engine(thread, false, |engine, cache| unsafe { engine.heap.set_limit(cache, limit) });
    }

    fn set_numa_node_on(&self, thread: &ThreadState, node: u32) -> Result<()> {
        // SAFETY: the engine lives as long as the heap.
        unsafe { self.usable_engine()?.as_ref() }.heap.pool().backend().set_node(node)?;
        self.trim_on(thread);
        Ok(())
    }

    fn live_bytes_on(&self, thread: &ThreadState) -> usize {
        // SAFETY: the cache is this thread's, for this heap.
        self.with_engine(thread, false, |engine, cache| unsafe { engine.heap.live_bytes(cache) }).unwrap_or(0)
    }

    #[inline(never)]
    fn allocate_slowly(&self, thread: &ThreadState, layout: Layout, zeroed: bool) -> *mut u8 {
        let allocate = |engine: &Engine, cache: Option<&ThreadCache>| {
            // SAFETY: the cache is this thread's, for this heap.
            let block =
                engine.reporting(layout.size(), || unsafe { engine.heap.allocate(cache, layout, zeroed) });
            block.inspect(|&block| engine.checker.add(block, layout))
        };
        or_null(self.with_engine(thread, false, allocate).flatten())
    }

    /// The kind of a block that is about to be freed or resized, and what a checking build knew of it.
    ///
    /// # Safety
    ///
    /// With a `layout`, the block must be live and have that. Without, the heap must know its blocks by address.
    #[inline(always)]
    unsafe fn check_out(
        &self,
        engine: &Engine,
        block: NonNull<u8>,
        layout: Option<Layout>,
    ) -> (Kind, Layout) {
        let checked = engine.check_out(block, layout);
        // SAFETY: the caller's promise.
        let kind = layout.map_or_else(
            || unsafe { engine.heap.kind_at(block) },
            |layout| Ok(self.geometry.kind_of(layout)),
        );
        (kind.unwrap_or_else(|why| engine.heap.pool().platform().stop(why, block)), checked)
    }

    /// # Safety
    ///
    /// As for [`check_out`](Self::check_out).
    #[inline(never)]
    unsafe fn free_slowly(&self, thread: &ThreadState, block: NonNull<u8>, layout: Option<Layout>) {
        // SAFETY: the cache is this thread's, for this heap, and the caller vouches for the block.
        self.with_engine(thread, true, |engine, cache| unsafe {
            engine.heap.free(cache, block, self.check_out(engine, block, layout).0);
        });
    }

    /// # Safety
    ///
    /// As for [`check_out`](Self::check_out). The block must have the alignment of `new`, which is not empty.
    #[inline(never)]
    unsafe fn reallocate_slowly(
        &self,
        thread: &ThreadState,
        block: NonNull<u8>,
        layout: Option<Layout>,
        new: Layout,
    ) -> *mut u8 {
        // SAFETY: the cache is this thread's, for this heap, and the block is live with that many bytes.
        let reallocate = |engine: &Engine, cache: Option<&ThreadCache>| unsafe {
            let (kind, checked) = self.check_out(engine, block, layout);
            let len = layout.map_or(kind.size(), |layout| layout.size());
            let moved =
                engine.reporting(new.size(), || engine.heap.reallocate(cache, (block, kind, len), new));
            engine.checker.add(moved.unwrap_or(block), moved.map_or(checked, |_| new));
            moved
        };
        or_null(self.with_engine(thread, false, reallocate).flatten())
    }
}

impl Default for HostHeap {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for HostHeap {
    fn drop(&mut self) {
        // Closing would write to the slabs of a parent that shares them.
        let Some(engine) = self.engine().and_then(|_| self.usable_engine().ok()) else { return };
        // SAFETY: no call is under way, and none can follow. If no thread has a cache, nothing else points to it.
        unsafe {
            engine.as_ref().forget_samples();
            if engine.as_ref().heap.close() {
                Engine::destroy(engine);
            }
        }
        ThreadState::with(ThreadState::leave_closed_heaps);
    }
}

// SAFETY: live blocks are disjoint parts of the pool's memory that fit their layouts, and nothing unwinds.
unsafe impl GlobalAlloc for HostHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.with_warm(|warm| {
            let cached = warm.allocate(self.geometry.kind_of(layout), layout.align());
            cached.map_or_else(|| self.allocate_slowly(warm.thread, layout, false), NonNull::as_ptr)
        })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.with_warm(|warm| {
            let cached = warm.allocate_zeroed(self.geometry.kind_of(layout), layout);
            cached.map_or_else(|| self.allocate_slowly(warm.thread, layout, true), NonNull::as_ptr)
        })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live block with its layout.
        self.with_warm(|warm| unsafe {
            let (block, kind) = (NonNull::new_unchecked(block), self.geometry.kind_of(layout));
            if !warm.free(block, kind) {
                self.free_slowly(warm.thread, block, Some(layout));
            }
        });
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller passes a live block with its layout, and a valid size.
        self.with_warm(|warm| unsafe {
            let (block, new) =
                (NonNull::new_unchecked(block), Layout::from_size_align_unchecked(size, old.align()));
            let kind = self.geometry.kind_of(old);
            let free_slowly = || self.free_slowly(warm.thread, block, Some(old));
            let cached = warm.reallocate(
                (block, kind),
                (self.geometry.kind_of(new), new.align(), old.size().min(size)),
                free_slowly,
            );
            cached.map_or_else(|| self.reallocate_slowly(warm.thread, block, Some(old), new), NonNull::as_ptr)
        })
    }
}

couloir_core::allocator_from_global!([] HostHeap);
