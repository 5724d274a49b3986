//! The policy of a heap for many threads, over a [`Pool`]. The shell adds thread-local storage and system calls.
//!
//! A block is freed into the cache of the thread that frees it, whoever allocated it, and goes back to its slab
//! when that cache overflows. Slabs belong to shards, not threads, so an exit strands nothing. A thread refills
//! from its own shard, so that threads rarely share a lock or a cache line.
//!
//! Locks, in order: the list of caches, then the retention, the mappings or one class of one shard, or the pool.

mod alone;
mod bins;
mod class_map;
mod decay;
mod dormant;
mod geometry;
mod guard;
mod handshake;
mod large;
mod large_bins;
mod moving;
mod realloc;
mod retention;
mod small;
mod system;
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
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use core::time::Duration;

use bins::Bins;
pub use class_map::ClassMap;
pub use decay::DECAY_PERIOD;
use geometry::Served;
pub use geometry::{Geometry, Kind};
pub use guard::BadFree;
use guard::FreeMark;
use lock_api::Mutex;
pub use moving::{move_alignment, move_bytes};
use retention::Retention;
use small::ClassSlabs;
pub use system::{HeapBackend, HeapPlatform};
pub use thread_cache::ThreadCache;
use thread_cache::{CacheList, mark_live};

use super::classes::CLASSES;
use crate::table::Table;
use crate::{Pool, Range, TableSource};

type Class = super::classes::Class<CLASSES>;

const SHARDS: usize = 32;
/// A sampled block is never a slot, and starts on a multiple of this. So a free seldom has to ask whether it is one.
const SAMPLE_ALIGNMENT: usize = 4096;
/// How long a flushing thread waits for a thread that is inside its cache.
const FLUSH_PAUSES: u32 = 100;
const FLUSH_PAUSE: Duration = Duration::from_micros(100);

#[repr(align(128))]
struct Shard<L> {
    slabs: [Mutex<L, ClassSlabs>; CLASSES],
    /// The bins of a thread that has exited, for the next to join. They are locked only under the list of caches.
    parked: Mutex<L, Bins>,
}

/// A heap that threads use through their own [`ThreadCache`]s. Its address is the key of those caches, unless it has a
/// [`ClassMap`].
///
/// In each unsafe method, `cache` must be the calling thread's and have [joined](Self::join) this heap, and `block`
/// must be of the given kind. It must be live too, unless the heap has a map, by which it can mostly tell. No layout may be empty, and
/// with a map none may be aligned to less than two words.
#[repr(C)]
pub struct ThreadedHeap<B: HeapBackend, P: HeapPlatform> {
    pool: Pool<B, P>,
    geometry: Geometry,
    /// Kept up only for callers that free by address alone.
    classes: Option<(&'static ClassMap, &'static dyn TableSource)>,
    shard_count: usize,
    /// 0 where the heap's memory is one fixed range.
    os_page: usize,
    is_sampling: bool,
    mark: FreeMark,
    /// A copy of the budget's, which takes no lock.
    limit: AtomicUsize,
    /// How many caches there are, and when the period of decay began.
    threads: AtomicUsize,
    period_began: AtomicUsize,
    caches: Mutex<P::Lock, CacheList>,
    retention: Mutex<P::Lock, Retention>,
    /// Those of the blocks that are [alone](alone), in address order, and how many more must fit.
    mappings: Mutex<P::Lock, Table<Range>>,
    reserved_entries: AtomicUsize,
    /// Whether anything has gone back to the pool since the last trim, and whether that has lately left much idle.
    has_released: AtomicBool,
    has_much_idle: AtomicBool,
    /// The bytes that it has of the pool or alone, and those that it has given back since the idle bytes were last looked at.
    used: AtomicUsize,
    released: AtomicUsize,
    shards: [MaybeUninit<Shard<P::Lock>>; SHARDS],
}

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// Makes a heap where it will stay. It is too large to be built on a small stack.
    ///
    /// # Safety
    ///
    /// `place` must be valid for writes. With `classes`, no other heap of the same threads may have any, the geometry must be that
    /// of a heap with no limit, and `tables` must give zeroed memory.
    pub unsafe fn init(
        place: *mut Self,
        pool: Pool<B, P>,
        geometry: Geometry,
        (classes, tables): (Option<&'static ClassMap>, &'static dyn TableSource),
    ) {
        let (limit, now) =
            (pool.platform().budget().limit().unwrap_or(u64::MAX), pool.backend().milliseconds());
        let (shard_count, classes) =
            (geometry.shards(pool.backend().cpus(), limit), classes.zip(Some(tables)));
        let (os_page, is_sampling) =
            (pool.properties().map_or(0, |it| it.os_page as usize), pool.platform().is_sampling());
        // SAFETY: every field that must be is written, inside `place`.
        unsafe {
            (&raw mut (*place).pool).write(pool);
            (&raw mut (*place).geometry).write(geometry);
            (&raw mut (*place).classes).write(classes);
            (&raw mut (*place).shard_count).write(shard_count);
            (&raw mut (*place).os_page).write(os_page);
            (&raw mut (*place).is_sampling).write(is_sampling);
            (&raw mut (*place).mark).write(FreeMark::new(place.addr() ^ now as usize));
            (&raw mut (*place).limit).write(AtomicUsize::new(limit.try_into().unwrap_or(usize::MAX)));
            (&raw mut (*place).mappings).write(Mutex::new(Table::new(tables)));
            (&raw mut (*place).reserved_entries).write(AtomicUsize::new(0));
            (&raw mut (*place).has_released).write(AtomicBool::new(false));
            (&raw mut (*place).has_much_idle).write(AtomicBool::new(false));
            (&raw mut (*place).threads).write(AtomicUsize::new(0));
            (&raw mut (*place).period_began).write(AtomicUsize::new(now as usize));
            (&raw mut (*place).caches).write(Mutex::new(CacheList::EMPTY));
            (&raw mut (*place).retention).write(Mutex::default());
            (&raw mut (*place).used).write(AtomicUsize::new(0));
            (&raw mut (*place).released).write(AtomicUsize::new(0));
            for shard in 0..shard_count {
                let slabs = [const { Mutex::new(ClassSlabs::EMPTY) }; CLASSES];
                (*place).shards[shard].write(Shard { slabs, parked: Mutex::new(Bins::new()) });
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
            self.swap_with_parked(cache);
            (*cache.bins.get()).mark = self.mark;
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
                self.swap_with_parked(cache);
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
        while let Some(Range { addr, len }) = self.mapping(0) {
            NonNull::new(ptr::with_exposed_provenance_mut(addr as usize))
                .inspect(|&block| self.release(block, len as usize));
        }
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
        let (now, kind) = (unsafe { self.decay_if_due(cache) }, self.geometry.kind_of(layout));
        let sampled =
            self.is_sample_due(cache, kind, now).then(|| self.take_sampled(cache, kind, layout.align()));
        let (block, zeros) = if let Some(taken) = sampled.flatten() {
            taken
        } else if let Some(block) = self.take_cached(cache, kind, layout.align()) {
            // SAFETY: the block is ours, and of that kind.
            self.classes.inspect(|(map, _)| unsafe { mark_live(map, block, kind) });
            (block, Range::new(block.addr().get() as u64, 0))
        } else if let Served::Slot(_) = kind.0 {
            return None;
        } else {
            self.take_block(cache, kind.size(), layout.align())?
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
        unsafe { self.decay_if_due(cache) };
        let may_be_sampled =
            block.addr().get().is_multiple_of(SAMPLE_ALIGNMENT) || matches!(kind.0, Served::Large(_));
        let is_sampled = self.is_sampling && may_be_sampled && self.pool.platform().remove_sample(block);
        match (kind.0, self.classes) {
            _ if is_sampled => return self.release(block, self.sampled_len(kind)),
            // SAFETY: with a map, a slot has two words.
            (Served::Slot(_), Some(_)) => unsafe { self.mark.put_on(block) },
            // SAFETY: so has a span.
            (Served::Span(_), Some(_)) => unsafe { self.mark.of_spans().put_on(block) },
            (_, Some((map, _))) => map.set_free(block.addr().get(), true),
            (_, None) => {}
        }
        match kind.0 {
            // SAFETY: the caller's promise.
            Served::Slot(class) | Served::Span(class) => unsafe { self.free_in_class(cache, class, block) },
            Served::Large(len) => self.free_large(cache, block, len),
        }
        self.watch_idle(cache);
    }

    /// The kind of the live block at `block`, in a heap that has a map.
    pub unsafe fn kind_at(&self, block: NonNull<u8>) -> Result<Kind, BadFree> {
        let listed = self.classes.map_or(Err(BadFree::NoBlock), |(map, _)| map.kind_at(block.addr().get()));
        let kind =
            listed.or_else(|why| self.len_alone(block).map(|len| Kind(Served::Large(len))).ok_or(why))?;
        match kind.0 {
            Served::Slot(class) if !self.slot_starts(class).includes(block.addr().get()) => {
                Err(BadFree::NoBlock)
            }
            // SAFETY: a slot of a live slab starts there.
            Served::Slot(_) if unsafe { self.mark.is_on(block) } => Err(BadFree::Double),
            // SAFETY: a span starts there.
            Served::Span(_) if unsafe { self.mark.of_spans().is_on(block) } => Err(BadFree::Double),
            _ => Ok(kind),
        }
    }

    /// The bytes in live blocks, each rounded up as its [`Kind`] is. Blocks in a cache that cannot be looked at count as live.
    pub unsafe fn live_bytes(&self, cache: Option<&ThreadCache>) -> usize {
        let mut free: usize = self.all_slabs().map(|(_, slabs)| slabs.lock().spare).sum();
        self.for_all_caches(cache, true, |bins| free += bins.cached_bytes());
        self.used_bytes().saturating_sub(free)
    }

    /// The bytes in slabs, spans and large blocks.
    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// How many blocks have a mapping of their own, and their bytes.
    pub fn alone(&self) -> (usize, usize) {
        let mappings = self.mappings.lock();
        (mappings.len(), mappings.iter().map(|mapping| mapping.len as usize).sum())
    }

    /// The held bytes that are in memory.
    pub fn resident_bytes(&self) -> u64 {
        let alone =
            (0..).map_while(|index| self.mapping(index)).map(|mapping| self.pool.backend().resident(mapping));
        self.pool.resident_bytes() + alone.sum::<u64>()
    }

    /// Changes the limit. Live blocks stay, and the idle memory above it goes back.
    pub unsafe fn set_limit(&self, cache: Option<&ThreadCache>, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Relaxed);
        self.flush_all_caches(cache, true);
        self.pool.set_limit(limit.map(|limit| limit as u64));
    }

    /// The limit.
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&limit| limit < usize::MAX)
    }

    /// Lifts the limit for a moment, for an `allocation` that reports on reaching it.
    pub fn past_limit<T>(&self, allocation: impl FnOnce() -> T) -> T {
        self.budgets().own.set_limit(None);
        let result = allocation();
        self.budgets().own.set_limit(self.limit().map(|limit| limit as u64));
        result
    }

    /// Counts an allocation towards its class's tick.
    fn is_sample_due(&self, cache: Option<&ThreadCache>, kind: Kind, now: u64) -> bool {
        let draw =
            || if self.is_sampling { self.pool.platform().calls_until_sample(kind.size()) } else { u32::MAX };
        let ticked = match kind.0 {
            Served::Slot(class) | Served::Span(class) => {
                self.with_bins(cache, |bins| Some(bins.tick(class, now, draw)))
            }
            Served::Large(_) => None,
        };
        ticked.unwrap_or_else(|| draw() == 0)
    }

    /// Only its record tells a free that such a block is no slot. So without one, as without room, there is no sample.
    fn take_sampled(
        &self,
        cache: Option<&ThreadCache>,
        kind: Kind,
        align: usize,
    ) -> Option<(NonNull<u8>, Range)> {
        let (block, zeros) = self.take_block(cache, self.sampled_len(kind), align.max(SAMPLE_ALIGNMENT))?;
        let is_recorded = self.pool.platform().add_sample(block, kind.size());
        (!is_recorded).then(|| self.release(block, self.sampled_len(kind)));
        is_recorded.then_some((block, zeros))
    }

    fn sampled_len(&self, kind: Kind) -> usize {
        kind.size().max(self.classes.map_or(0, |_| class_map::GRANULE))
    }

    /// A block that the thread's cache has, or a slot from anywhere.
    fn take_cached(&self, cache: Option<&ThreadCache>, kind: Kind, align: usize) -> Option<NonNull<u8>> {
        let shard = cache.map_or(0, |cache| cache.shard.get());
        match kind.0 {
            Served::Slot(class) => self
                .with_bins(cache, |bins| bins.take(class).or_else(|| self.refill(bins, shard, class)))
                .or_else(|| self.take_one(shard, class))
                .or_else(|| {
                    self.flush_all_caches(cache, true);
                    self.take_one(shard, class)
                }),
            Served::Span(class) => self.with_bins(cache, |bins| self.take_span(bins, class, align)),
            Served::Large(len) => self.with_bins(cache, |bins| self.take_large(bins, len, align)),
        }
    }

    /// Takes every lock and keeps it, so that a forked child gets a consistent copy.
    pub fn before_fork(&self) {
        core::mem::forget((self.caches.lock(), self.retention.lock(), self.mappings.lock()));
        (0..self.shard_count).for_each(|shard| core::mem::forget(self.shard(shard).parked.lock()));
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
            (0..self.shard_count).for_each(|shard| self.shard(shard).parked.force_unlock());
            self.mappings.force_unlock();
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
    unsafe fn swap_with_parked(&self, cache: &ThreadCache) {
        // SAFETY: the caller's promise.
        core::mem::swap(
            unsafe { &mut *cache.bins.get() },
            &mut self.shard(cache.shard.get().into()).parked.lock(),
        );
    }

    fn shard(&self, shard: usize) -> &Shard<P::Lock> {
        // SAFETY: every shard below the count has been written.
        unsafe { self.shards[shard.min(self.shard_count - 1) % SHARDS].assume_init_ref() }
    }

    fn allowance(&self, is_cramped: bool) -> usize {
        self.geometry.allowance(
            self.threads.load(Relaxed),
            self.used_bytes(),
            self.limit.load(Relaxed) as u64,
            is_cramped,
        )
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
    fn flush_all_caches(&self, own: Option<&ThreadCache>, is_asked: bool) {
        self.for_all_caches(own, is_asked, |bins| self.flush(bins));
        self.release_dormant_slabs();
    }

    /// Runs `work` on every thread's cache; only on the caller's where the platform has no barrier. The program has `is_asked` for
    /// that, or its request would fail without.
    fn for_all_caches(&self, own: Option<&ThreadCache>, is_asked: bool, mut work: impl FnMut(&mut Bins)) {
        let caches = self.caches.lock();
        (0..self.shard_count).for_each(|shard| work(&mut self.shard(shard).parked.lock()));
        let is_own = |cache: &ThreadCache| own.is_some_and(|own| core::ptr::eq(own, cache));
        caches.iter().for_each(|cache| cache.handshake.close());
        // A program that calls `malloc` was written for another allocator, and knows of this one only if it has set a limit.
        let is_needed = is_asked && (self.classes.is_none() || self.limit().is_some());
        let fenced = caches.iter().all(is_own) || self.pool.backend().barrier(is_needed);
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
