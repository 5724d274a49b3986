//! The policy of a heap for many threads, over a [`Pool`]. The shell adds thread-local storage and system calls.
//!
//! A block is freed into the cache of the thread that frees it, whoever allocated it, and goes back to its slab
//! when that cache overflows. Slabs belong to shards, not threads, so an exit strands nothing. A thread refills
//! from its own shard, so that threads rarely share a lock or a cache line.
//!
//! Locks, in order: the list of caches, then the retention or one class of one shard, or the pool.

mod bins;
mod class_map;
mod decay;
mod geometry;
mod handshake;
mod large;
mod moving;
mod retention;
mod small;
mod thread_cache;

mod sync {
    pub(super) use core::sync::atomic::{AtomicBool, AtomicUsize};

    #[inline(always)]
    pub(super) fn owner_fence() {
        core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    }
}

use core::alloc::Layout;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::time::Duration;

use bins::Bins;
pub use class_map::ClassMap;
pub use decay::DECAY_PERIOD;
pub use geometry::{Geometry, Kind};
use lock_api::Mutex;
pub use moving::{move_alignment, move_bytes};
use retention::Retention;
use small::ClassSlabs;
use thread_cache::CacheList;
pub use thread_cache::ThreadCache;

use super::classes::CLASSES;
use crate::{Backend, Platform, Pool, Range, TableSource};

type Class = super::classes::Class<CLASSES>;
type Cache = super::cache::Cache<CLASSES>;

const SHARDS: usize = 32;
/// How long a flushing thread waits for a thread that is inside its cache.
const FLUSH_PAUSES: u32 = 100;
const FLUSH_PAUSE: Duration = Duration::from_micros(100);

/// A backend of memory that the CPU touches, with the other services that a heap needs.
///
/// # Safety
///
/// The addresses that a pool gets from it or is given must be exposed, writable memory while they are mapped, its
/// capabilities true, and each method must do what it says.
pub unsafe trait HeapBackend: Backend {
    /// Runs a full memory barrier on every thread of the process, or returns `false`.
    fn barrier(&self) -> bool;

    /// How many threads can run at once.
    fn cpus(&self) -> usize;

    /// A clock that never goes back.
    fn milliseconds(&self) -> u64;

    /// What addresses must be multiples of for [`remap`](Self::remap), or `None` if it cannot work.
    fn remap_unit(&self) -> Option<usize>;

    /// Puts the pages behind up to `len` bytes at `from` behind `to`, and returns how many leading bytes it moved.
    /// Both ranges stay usable.
    ///
    /// # Safety
    ///
    /// The caller must own both ranges, which are whole units and disjoint.
    unsafe fn remap(&self, from: NonNull<u8>, to: NonNull<u8>, len: usize) -> usize;
}

#[repr(align(128))]
struct Shard<L> {
    slabs: [Mutex<L, ClassSlabs>; CLASSES],
    /// Those of the last thread to leave, for the next to join. They are locked only under the list of caches.
    left: Mutex<L, Bins>,
}

/// A heap that threads use through their own [`ThreadCache`]s. Its address is the key of those caches, unless it has a
/// [`ClassMap`].
///
/// In each unsafe method, `cache` must be the calling thread's and have [joined](Self::join) this heap, and `block`
/// must be live in this heap and of the given kind. No layout may be empty.
#[repr(C)]
pub struct ThreadedHeap<B: HeapBackend, P: Platform> {
    pool: Pool<B, P>,
    geometry: Geometry,
    /// Kept up only for callers that free by address alone.
    classes: Option<(&'static ClassMap, &'static dyn TableSource)>,
    shard_count: usize,
    /// How many caches there are, and when the period of decay began.
    threads: AtomicUsize,
    period_began: AtomicUsize,
    caches: Mutex<P::Lock, CacheList>,
    retention: Mutex<P::Lock, Retention>,
    /// The bytes that it has of the pool, and those that it has given back since the idle bytes were last looked at.
    used: AtomicUsize,
    released: AtomicUsize,
    shards: [MaybeUninit<Shard<P::Lock>>; SHARDS],
}

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Makes a heap where it will stay. It is too large to be built on a small stack.
    ///
    /// # Safety
    ///
    /// `place` must be valid for writes. With `classes`, no other heap of the same threads may have any, the geometry must be that of a heap with no limit, and the
    /// source of the map's tables must give zeroed memory.
    pub unsafe fn init(
        place: *mut Self,
        pool: Pool<B, P>,
        geometry: Geometry,
        classes: Option<(&'static ClassMap, &'static dyn TableSource)>,
    ) {
        let (shard_count, now) = (geometry.shards(pool.backend().cpus()), pool.backend().milliseconds());
        // SAFETY: every field that must be is written, inside `place`.
        unsafe {
            (&raw mut (*place).pool).write(pool);
            (&raw mut (*place).geometry).write(geometry);
            (&raw mut (*place).classes).write(classes);
            (&raw mut (*place).shard_count).write(shard_count);
            (&raw mut (*place).threads).write(AtomicUsize::new(0));
            (&raw mut (*place).period_began).write(AtomicUsize::new(now as usize));
            (&raw mut (*place).caches).write(Mutex::new(CacheList::EMPTY));
            (&raw mut (*place).retention).write(Mutex::default());
            (&raw mut (*place).used).write(AtomicUsize::new(0));
            (&raw mut (*place).released).write(AtomicUsize::new(0));
            for shard in 0..shard_count {
                let slabs = [const { Mutex::new(ClassSlabs::EMPTY) }; CLASSES];
                (*place).shards[shard].write(Shard { slabs, left: Mutex::new(Bins::new()) });
            }
        }
    }

    /// The pool that slabs and large blocks come from.
    pub fn pool(&self) -> &Pool<B, P> {
        &self.pool
    }

    /// Puts a new cache to work. It must stay where it is, and so must the heap, until it [leaves](Self::leave).
    pub unsafe fn join(&self, cache: &ThreadCache) {
        let mut caches = self.caches.lock();
        // SAFETY: the caller's promise.
        unsafe {
            caches.add(cache, self.shard_count);
            self.swap_with_left(cache);
        }
        self.threads.fetch_add(1, Relaxed);
        cache.handshake.open(self.key());
    }

    /// Keeps what a cache holds for the next thread, and forgets it. Returns whether it was the last of a closed heap.
    pub unsafe fn leave(&self, cache: &ThreadCache) -> bool {
        let mut caches = self.caches.lock();
        if !caches.closed {
            // SAFETY: this is its owner, and the list's lock keeps flushers out.
            unsafe {
                self.swap_with_left(cache);
                self.flush(&mut *cache.bins.get());
            }
        }
        self.threads.fetch_sub(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { caches.remove(cache) };
        caches.is_finished()
    }

    /// Gives all memory back, live blocks included, and returns whether no cache has yet to leave. No other call may
    /// be under way or follow, apart from `leave`, `is_closed` and those around a fork.
    pub unsafe fn close(&self) -> bool {
        let mut caches = self.caches.lock();
        caches.closed = true;
        // Dropping the pool tries again.
        let _ = self.pool.close();
        caches.is_finished()
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.caches.lock().closed
    }

    /// Allocates. Before it fails, it takes back what every thread has cached.
    #[inline]
    pub unsafe fn allocate(
        &self,
        cache: Option<&ThreadCache>,
        layout: Layout,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the caller's promise.
        unsafe { self.decay_if_due(cache) };
        let (kind, shard) = (self.geometry.kind_of(layout), cache.map_or(0, |cache| cache.shard.get()));
        let from_bins = |class| {
            self.with_bins(cache, |bins| bins.cache.pop(class).or_else(|| self.refill(bins, shard, class)))
        };
        let dirty = |block: NonNull<u8>| (block, Range::new(block.addr().get() as u64, 0));
        let (block, zeros) = match (kind.0.and_then(from_bins), kind.0) {
            (Some(block), _) => dirty(block),
            (None, Some(class)) if self.geometry.is_slot(class) => {
                dirty(self.take_one(shard, class).or_else(|| {
                    self.flush_all_caches(cache);
                    self.take_one(shard, class)
                })?)
            }
            (None, _) => self.allocate_in_pool(cache, layout, kind)?,
        };
        if zeroed {
            for part in self.pool.clear(Range::new(block.addr().get() as u64, layout.size() as u64), zeros) {
                // SAFETY: the part lies in the block, which is ours.
                unsafe {
                    ptr::with_exposed_provenance_mut::<u8>(part.addr as usize)
                        .write_bytes(0, part.len as usize)
                };
            }
        }
        Some(block)
    }

    /// Frees.
    #[inline]
    pub unsafe fn free(&self, cache: Option<&ThreadCache>, block: NonNull<u8>, kind: Kind) {
        // SAFETY: the caller's promise.
        unsafe {
            self.decay_if_due(cache);
            match kind.0 {
                Some(class) => self.free_in_class(cache, class, block),
                None => self.release(block, self.large_size(block).unwrap_or(0), 0),
            }
        }
    }

    /// The bytes in live blocks, each rounded up to its class. Blocks in a cache that cannot be looked at count as live.
    pub unsafe fn live_bytes(&self, cache: Option<&ThreadCache>) -> usize {
        let mut free: usize = self.all_slabs().map(|(_, slabs)| slabs.lock().spare).sum();
        self.for_all_caches(cache, |bins| free += bins.cached_bytes());
        self.used.load(Relaxed).saturating_sub(free)
    }

    /// Takes every lock and keeps it, so that a forked child gets a consistent copy.
    pub fn before_fork(&self) {
        core::mem::forget((self.caches.lock(), self.retention.lock()));
        self.all_slabs().for_each(|(_, slabs)| core::mem::forget(slabs.lock()));
        self.pool.before_fork();
        self.pool.platform().budget().before_fork();
    }

    /// Undoes [`before_fork`](Self::before_fork), which this thread must have called.
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: this thread holds every lock, and their guards were forgotten.
        unsafe {
            self.pool.platform().budget().after_fork(in_child);
            self.pool.after_fork(in_child, true);
            self.all_slabs().for_each(|(_, slabs)| slabs.force_unlock());
            self.retention.force_unlock();
            let mut caches = self.caches.make_guard_unchecked();
            if in_child {
                caches.remove_busy();
                self.threads.store(1, Relaxed);
            }
        }
        // While the child has the idle pages too, the parent would have to copy each one that it reuses.
        if in_child {
            let _ = self.pool.trim(retention::BASE / 8);
        }
    }

    /// A short-lived thread thus starts with the room and the blocks that the last one earned.
    ///
    /// # Safety
    ///
    /// The cache must be this thread's, and the list of caches locked.
    unsafe fn swap_with_left(&self, cache: &ThreadCache) {
        // SAFETY: the caller's promise.
        core::mem::swap(
            unsafe { &mut *cache.bins.get() },
            &mut self.shard(cache.shard.get().into()).left.lock(),
        );
    }

    fn shard(&self, shard: usize) -> &Shard<P::Lock> {
        // SAFETY: every shard below the count has been written.
        unsafe { self.shards[shard.min(self.shard_count - 1) % SHARDS].assume_init_ref() }
    }

    fn allowance(&self) -> usize {
        self.geometry.allowance(self.threads.load(Relaxed), self.used.load(Relaxed))
    }

    fn key(&self) -> usize {
        self.classes.map_or(core::ptr::from_ref(self).addr(), |_| ClassMap::HEAP_KEY)
    }

    /// Runs `work` on the calling thread's cache, unless it has none or another thread is flushing it.
    #[inline(always)]
    fn with_bins<T>(
        &self,
        cache: Option<&ThreadCache>,
        work: impl FnOnce(&mut Bins) -> Option<T>,
    ) -> Option<T> {
        let cache = cache?;
        // SAFETY: every caller passes its own cache, and the owner is inside its handshake.
        cache.handshake.pass(self.key(), || work(unsafe { &mut *cache.bins.get() }))
    }

    #[cold]
    fn flush_all_caches(&self, own: Option<&ThreadCache>) {
        self.for_all_caches(own, |bins| self.flush(bins));
    }

    /// Runs `work` on every thread's cache; only on the caller's where the platform has no barrier.
    fn for_all_caches(&self, own: Option<&ThreadCache>, mut work: impl FnMut(&mut Bins)) {
        let caches = self.caches.lock();
        (0..self.shard_count).for_each(|shard| work(&mut self.shard(shard).left.lock()));
        let is_own = |cache: &ThreadCache| own.is_some_and(|own| core::ptr::eq(own, cache));
        caches.iter().for_each(|cache| cache.handshake.close());
        let fenced = caches.iter().all(is_own) || self.pool.backend().barrier();
        for cache in caches.iter() {
            let mut pauses = (0..FLUSH_PAUSES).take_while(|_| self.pool.platform().pause(FLUSH_PAUSE));
            if is_own(cache)
                || fenced
                    && (cache.handshake.owner_is_out() || pauses.any(|_| cache.handshake.owner_is_out()))
            {
                // SAFETY: the handshake keeps the owner out, and the list's lock keeps other flushers out.
                work(unsafe { &mut *cache.bins.get() });
            }
            cache.handshake.open(self.key());
        }
    }
}
