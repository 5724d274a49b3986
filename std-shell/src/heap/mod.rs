//! A global allocator for the host. The policy is the core's; here are threads, forks and system calls.

mod engine;
mod threads;

use std::alloc::{GlobalAlloc, Layout};
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};

use couloir_core::Range;
use couloir_core::heap_parts::{Geometry, ThreadCache, or_null};
use engine::Engine;
use once_cell::race::OnceNonZeroUsize;

use crate::os::lock::InitLock;

/// A [`GlobalAlloc`] and `allocator-api2` allocator over the host's memory, with a cache for each thread.
///
/// It works before `main`, in thread-local destructors and in a forked child. Freed pages go back to the system as
/// a peak passes; [`trim`](Self::trim) returns the rest. Dropping it frees all its blocks.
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
}

enum Source {
    Host { limit: Option<u64> },
    Given { start: NonNull<u8>, len: usize },
    Deferred { map: fn(usize) -> *mut u8, len: usize, start: OnceNonZeroUsize, mapping: InitLock },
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
    /// In large blocks and slabs, the free slots of those slabs included.
    pub used_bytes: usize,
    /// In the pages taken from the system, or in the given mapping. This is what a limit counts.
    pub held_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: usize,
}

impl HostHeap {
    /// A heap with no limit.
    #[must_use]
    pub const fn new() -> Self {
        Self::of(u64::MAX, Source::Host { limit: None })
    }

    /// A heap that holds at most `bytes` of pages, and returns null beyond that. Its tables come on top.
    #[must_use]
    pub const fn with_limit(bytes: usize) -> Self {
        Self::of(bytes as u64, Source::Host { limit: Some(bytes as u64) })
    }

    /// A heap whose blocks all lie in `mapping`, such as a hugetlbfs file or a reserved DDR region. Its pages are
    /// never moved or given back.
    ///
    /// # Safety
    ///
    /// The mapping must be readable and writable, and nothing else may use it until the heap is dropped. If it is a
    /// shared mapping, that includes a forked child.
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
        Self::of(
            len as u64,
            Source::Deferred { map, len, start: OnceNonZeroUsize::new(), mapping: InitLock::new() },
        )
    }

    const fn of(capacity: u64, source: Source) -> Self {
        Self { engine: OnceNonZeroUsize::new(), geometry: Geometry::new(capacity), source }
    }

    /// Empties every thread's cache, gives all idle pages back to the system, and returns how many bytes went.
    pub fn trim(&self) -> usize {
        // SAFETY: the cache is this thread's, for this heap.
        self.enter().map_or(0, |(engine, cache)| unsafe { engine.heap.trim(cache) }) as usize
    }

    /// The figures.
    pub fn stats(&self) -> HostHeapStats {
        // SAFETY: the engine lives as long as the heap.
        let stats =
            self.engine().map(|engine| unsafe { engine.as_ref() }.heap.pool().stats()).unwrap_or_default();
        HostHeapStats {
            used_bytes: stats.block_bytes as usize,
            held_bytes: stats.held_bytes as usize,
            peak_held_bytes: stats.peak_held_bytes as usize,
        }
    }

    /// What this heap's thread caches are known by.
    #[inline(always)]
    fn key(&self) -> usize {
        self.engine.get().map_or(0, NonZeroUsize::get)
    }

    #[inline]
    fn engine(&self) -> Option<NonNull<Engine>> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.key()))
    }

    /// Threads may race to start, so that a fork catches no lock held. They wait only for `map`, under a lock that a
    /// child takes over.
    #[cold]
    fn start(&self) -> Option<NonNull<Engine>> {
        let (limit, given) = match self.source {
            Source::Host { limit } => (limit, None),
            Source::Given { start, len } => (None, Some((start.as_ptr().expose_provenance(), len))),
            Source::Deferred { map, len, ref start, ref mapping } => {
                let _turn = mapping.enter().ok()?;
                let start = start
                    .get_or_init(|| NonZeroUsize::new(map(len).expose_provenance()).unwrap_or(NOT_MAPPED));
                (None, Some(((start != NOT_MAPPED).then_some(start.get())?, len)))
            }
        };
        let given = given.map(|(start, len)| Range::new(start as u64, len as u64));
        let engine = Engine::create(self.geometry, limit, given)?;
        engine.as_ptr().expose_provenance();
        if self.engine.set(engine.addr()).is_err() {
            // SAFETY: nobody else has seen it.
            unsafe { Engine::destroy(engine) };
        }
        self.engine()
    }

    #[inline]
    fn enter(&self) -> Option<(&Engine, Option<&ThreadCache>)> {
        let engine = self.engine().or_else(|| self.start())?;
        // SAFETY: the engine is open until the heap is dropped, and callers keep the cache for one call.
        Some(unsafe { (engine.as_ref(), threads::cache_for(engine)) })
    }

    #[inline(always)]
    fn allocate_cached(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the current cache is this thread's, or of no heap.
        unsafe { (*threads::current()).allocate(self.key(), self.geometry, layout) }
    }

    #[inline(never)]
    fn allocate_slowly(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        // SAFETY: the cache is this thread's, for this heap.
        or_null(
            self.enter().and_then(|(engine, cache)| unsafe { engine.heap.allocate(cache, layout, zeroed) }),
        )
    }

    /// # Safety
    ///
    /// As for [`GlobalAlloc::dealloc`].
    #[inline(never)]
    unsafe fn free_slowly(&self, block: NonNull<u8>, layout: Layout) {
        if let Some((engine, cache)) = self.enter() {
            // SAFETY: the cache is this thread's, for this heap, and the block is live.
            unsafe { engine.heap.free(cache, block, layout) };
        }
    }

    /// # Safety
    ///
    /// As for [`GlobalAlloc::realloc`], with the new size in `new`.
    #[inline(never)]
    unsafe fn reallocate_slowly(&self, block: NonNull<u8>, old: Layout, new: Layout) -> *mut u8 {
        // SAFETY: the cache is this thread's, for this heap, and the block is live.
        or_null(
            self.enter()
                .and_then(|(engine, cache)| unsafe { engine.heap.reallocate(cache, block, old, new) }),
        )
    }
}

impl Default for HostHeap {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for HostHeap {
    fn drop(&mut self) {
        let Some(engine) = self.engine() else { return };
        // SAFETY: no call is under way, and none can follow. If no thread has a cache, nothing else points to it.
        unsafe {
            if engine.as_ref().heap.close() {
                Engine::destroy(engine);
            }
        }
        threads::leave_closed_heaps();
    }
}

// SAFETY: live blocks are disjoint parts of the pool's memory that fit their layouts, and nothing unwinds.
unsafe impl GlobalAlloc for HostHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocate_cached(layout).map_or_else(|| self.allocate_slowly(layout, false), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(slot) = self.allocate_cached(layout) else { return self.allocate_slowly(layout, true) };
        // SAFETY: the slot is ours, and holds the layout.
        unsafe { slot.write_bytes(0, layout.size()) };
        slot.as_ptr()
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live block with its layout. The current cache is this thread's, or of no heap.
        unsafe {
            let block = NonNull::new_unchecked(block);
            if !(*threads::current()).free(self.key(), self.geometry, block, layout) {
                self.free_slowly(block, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller passes a live block with its layout, and a valid size. A new slot is distinct from it.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if self.geometry.same_slot(old, new) {
                return block;
            }
            let Some(slot) = self.allocate_cached(new) else {
                return self.reallocate_slowly(NonNull::new_unchecked(block), old, new);
            };
            block.copy_to_nonoverlapping(slot.as_ptr(), old.size().min(size));
            self.dealloc(block, old);
            slot.as_ptr()
        }
    }
}

couloir_core::allocator_from_global!([] HostHeap);
