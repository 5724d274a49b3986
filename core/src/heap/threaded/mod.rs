//! The policy of a heap for many threads, over a [`Pool`]. The shell adds thread-local storage and system calls.
//!
//! A block is freed into the cache of the thread that frees it, whoever allocated it, and goes back to its slab
//! when that cache overflows. Slabs belong to shards, not threads, so an exit strands nothing. A thread refills
//! from its own shard, so that threads rarely share a lock or a cache line.
//!
//! Locks, in order: the list of caches, then the retention or one class of one shard, or the pool.

mod geometry;
mod handshake;
mod large;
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
use core::ptr::NonNull;
use core::time::Duration;

pub use geometry::Geometry;
use lock_api::Mutex;
use retention::Retention;
use thread_cache::CacheList;
pub use thread_cache::ThreadCache;

use super::classes::CLASSES;
use super::slab::Slabs;
use crate::{Backend, Platform, Pool};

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
struct Shard<L>([Mutex<L, Slabs>; CLASSES]);

/// A heap that threads use through their own [`ThreadCache`]s. Its address is the key of those caches.
///
/// In each unsafe method, `cache` must be the calling thread's and have [joined](Self::join) this heap, and `block`
/// must be live in this heap with the given layout. No layout may be empty.
pub struct ThreadedHeap<B: HeapBackend, P: Platform> {
    pool: Pool<B, P>,
    geometry: Geometry,
    caches: Mutex<P::Lock, CacheList>,
    retention: Mutex<P::Lock, Retention>,
    shards: [Shard<P::Lock>; SHARDS],
}

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Makes a heap where it will stay. It is too large to be built on a small stack.
    ///
    /// # Safety
    ///
    /// `place` must be valid for writes.
    pub unsafe fn init(place: *mut Self, pool: Pool<B, P>, geometry: Geometry) {
        // SAFETY: every field is written, inside `place`.
        unsafe {
            (&raw mut (*place).pool).write(pool);
            (&raw mut (*place).geometry).write(geometry);
            (&raw mut (*place).caches).write(Mutex::new(CacheList::EMPTY));
            (&raw mut (*place).retention).write(Mutex::default());
            for shard in 0..SHARDS {
                (&raw mut (*place).shards[shard]).write(Shard([const { Mutex::new(Slabs::EMPTY) }; CLASSES]));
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
        unsafe { caches.add(cache) };
        cache.handshake.open(self.key());
    }

    /// Takes back all that a cache holds, and forgets it. Returns whether it was the last of a closed heap.
    pub unsafe fn leave(&self, cache: &ThreadCache) -> bool {
        let mut caches = self.caches.lock();
        if !caches.closed {
            // SAFETY: this is its owner, and the list's lock keeps flushers out.
            self.flush_all(unsafe { &mut *cache.slots.get() });
        }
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
        let Some(class) = self.geometry.class_of(layout) else {
            return self.allocate_large(cache, layout, zeroed);
        };
        let shard = cache.map_or(0, |cache| cache.shard.get());
        let cached =
            self.with_slots(cache, |slots| slots.pop(class).or_else(|| self.refill(slots, shard, class)));
        let slot = cached.or_else(|| self.take_one(shard, class)).or_else(|| {
            self.flush_all_caches(cache);
            self.take_one(shard, class)
        })?;
        if zeroed {
            // SAFETY: the slot is ours, and holds the layout.
            unsafe { slot.write_bytes(0, layout.size()) };
        }
        Some(slot)
    }

    /// Frees.
    #[inline]
    pub unsafe fn free(&self, cache: Option<&ThreadCache>, block: NonNull<u8>, layout: Layout) {
        match self.geometry.class_of(layout) {
            // SAFETY: the block is a slot of this class, and the caller gives it up.
            Some(class) => unsafe { self.free_slot(cache, class, block) },
            None => self.release(block),
        }
    }

    /// Gives every cached slot and idle page back, and returns the bytes that went to the backend.
    pub unsafe fn trim(&self, cache: Option<&ThreadCache>) -> u64 {
        let before = self.pool.stats().held_bytes;
        self.flush_all_caches(cache);
        // What cannot be given back stays usable, and shows in the result.
        let _ = self.pool.trim(0);
        before.saturating_sub(self.pool.stats().held_bytes)
    }

    /// Takes every lock and keeps it, so that a forked child gets a consistent copy.
    pub fn before_fork(&self) {
        core::mem::forget((self.caches.lock(), self.retention.lock()));
        self.shards.iter().flat_map(|shard| &shard.0).for_each(|slabs| core::mem::forget(slabs.lock()));
        self.pool.before_fork();
        self.pool.platform().budget().before_fork();
    }

    /// Undoes [`before_fork`](Self::before_fork), which this thread must have called.
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: this thread holds every lock, and their guards were forgotten.
        unsafe {
            self.pool.platform().budget().after_fork(in_child);
            self.pool.after_fork(in_child, true);
            self.shards.iter().flat_map(|shard| &shard.0).for_each(|slabs| slabs.force_unlock());
            self.retention.force_unlock();
            let mut caches = self.caches.make_guard_unchecked();
            if in_child {
                caches.remove_busy();
            }
        }
    }

    fn key(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Runs `work` on the calling thread's cache, unless it has none or another thread is flushing it.
    #[inline(always)]
    fn with_slots<T>(
        &self,
        cache: Option<&ThreadCache>,
        work: impl FnOnce(&mut Cache) -> Option<T>,
    ) -> Option<T> {
        let cache = cache?;
        // SAFETY: every caller passes its own cache, and the owner is inside its handshake.
        cache.handshake.pass(self.key(), || work(unsafe { &mut *cache.slots.get() }))
    }

    /// Empties every thread's cache; only the caller's where the platform has no barrier.
    #[cold]
    fn flush_all_caches(&self, own: Option<&ThreadCache>) {
        let caches = self.caches.lock();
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
                self.flush_all(unsafe { &mut *cache.slots.get() });
            }
            cache.handshake.open(self.key());
        }
    }
}
