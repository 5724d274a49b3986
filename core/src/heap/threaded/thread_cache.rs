//! One thread's cache, and a heap's list of them.

use core::cell::{Cell, UnsafeCell};
use core::ptr::{NonNull, null};

use super::bins::Bins;
use super::class_map::ClassMap;
use super::geometry::Served;
use super::guard::FreeMark;
use super::handshake::{CLOSED, Handshake};
use super::sync::{AtomicBool, AtomicUsize};
use super::{Kind, SHARDS};

/// The free blocks that one thread keeps for one heap.
#[repr(C)]
pub struct ThreadCache {
    pub(super) handshake: Handshake,
    /// Guarded by the handshake.
    pub(super) bins: UnsafeCell<Bins>,
    /// Written only by the owner, as it joins.
    pub(super) shard: Cell<u8>,
    /// Guarded by the lock of the list.
    prev: Cell<*const ThreadCache>,
    next: Cell<*const ThreadCache>,
}

// SAFETY: no safe method reaches the cells, and each says what guards it.
unsafe impl Sync for ThreadCache {}

impl ThreadCache {
    /// A cache of no heap, which serves nothing. Any number of threads may share it while it stays so.
    #[must_use]
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self {
            handshake: Handshake { busy: AtomicBool::new(false), key: AtomicUsize::new(CLOSED) },
            bins: UnsafeCell::new(Bins::new()),
            shard: Cell::new(0),
            prev: Cell::new(null()),
            next: Cell::new(null()),
        }
    }

    /// Whether its owner is in the middle of a call on it.
    pub fn is_in_use(&self) -> bool {
        !self.handshake.owner_is_out()
    }

    /// The warm path of allocation, for the heap at the address `heap`, which has these `classes`.
    ///
    /// # Safety
    ///
    /// The cache must be this thread's, or of no heap. `kind` must be that of a layout with this `align`.
    #[inline(always)]
    pub unsafe fn allocate(
        &self,
        heap: usize,
        classes: Option<&ClassMap>,
        kind: Kind,
        align: usize,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the owner is inside its handshake.
        let bins = || unsafe { &mut *self.bins.get() };
        let block = self.handshake.pass(
            heap,
            #[inline(always)]
            || match kind.0 {
                Served::Slot(class) => bins().pop(class, 1),
                Served::Span(class) => bins().pop(class, align),
                Served::Large(len) => bins().large.pop(len, align),
            },
        )?;
        // SAFETY: the block is ours, and of that kind.
        classes.inspect(|map| unsafe { mark_live(map, block, kind) });
        Some(block)
    }

    /// Whether a block that a map says is of this kind passes the checks of a free. It may say no in error.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), in a heap that has a map.
    #[inline(always)]
    pub unsafe fn looks_live(&self, heap: usize, block: NonNull<u8>, kind: Kind) -> bool {
        // SAFETY: the owner is inside its handshake, and the map has that kind there.
        let check = || unsafe {
            let bins = &*self.bins.get();
            match kind.0 {
                Served::Slot(class) => bins.looks_live(class, block.as_ptr()),
                Served::Span(_) => !bins.mark.of_spans().is_on(block),
                Served::Large(_) => true,
            }
            .then_some(())
        };
        self.handshake.pass(heap, check).is_some()
    }

    /// The warm path of a free. Returns whether it took the block. It leaves a bad or a sampled one to the slow path.
    ///
    /// # Safety
    ///
    /// As for [`allocate`](Self::allocate). `block` must be of this kind, and live unless there are `classes`.
    #[inline(always)]
    pub unsafe fn free(
        &self,
        heap: usize,
        classes: Option<&ClassMap>,
        block: NonNull<u8>,
        kind: Kind,
    ) -> bool {
        let addr = block.addr().get();
        // SAFETY: the owner is inside its handshake, and the block is of this kind. It is marked before a flusher can have it.
        let kept = self.handshake.pass(
            heap,
            #[inline(always)]
            || unsafe {
                let bins = &mut *self.bins.get();
                let (mark, may_keep) =
                    (bins.mark.of_spans(), |bins: &Bins, class| addr as u32 & bins.starts(class).mask != 0);
                match (kind.0, classes) {
                    (Served::Slot(class), Some(_)) => bins.push_marked(class, block.as_ptr()).then_some(()),
                    (Served::Span(class), Some(_)) => {
                        (may_keep(bins, class) && !mark.is_on(block) && bins.push(class, block))
                            .then(|| mark.put_on(block))
                    }
                    (Served::Slot(class) | Served::Span(class), None) => {
                        (may_keep(bins, class) && bins.push(class, block)).then_some(())
                    }
                    (Served::Large(len), _) => bins
                        .large
                        .push(block, len)
                        .then(|| classes.into_iter().for_each(|map| map.set_free(addr, true))),
                }
            },
        );
        kept.is_some()
    }

    /// The same in the fewest steps, for any address. It declines all but a slot of the heap that has the `map`.
    ///
    /// # Safety
    ///
    /// The cache must be this thread's, or of no heap. If a live slot starts there, the caller gives it up.
    #[inline(always)]
    pub unsafe fn free_slot(&self, map: &ClassMap, block: *mut u8) -> bool {
        let Some(class) = map.class_at(block.addr()) else { return false };
        // SAFETY: the owner is inside its handshake, and the class is the map's.
        self.handshake
            .pass(
                ClassMap::HEAP_KEY,
                #[inline(always)]
                || unsafe { (*self.bins.get()).push_marked(class, block) }.then_some(()),
            )
            .is_some()
    }
}

/// Undoes what marks a block as free.
///
/// # Safety
///
/// The block must be the caller's, and of this kind. A slot must have two words.
#[inline(always)]
pub(super) unsafe fn mark_live(map: &ClassMap, block: NonNull<u8>, kind: Kind) {
    match kind.0 {
        // SAFETY: the caller's promise.
        Served::Slot(_) | Served::Span(_) => unsafe { FreeMark::take_off(block) },
        Served::Large(_) => map.set_free(block.addr().get(), false),
    }
}

/// The caches of a heap.
pub(super) struct CacheList {
    first: *const ThreadCache,
    members: [u32; SHARDS],
    /// Whether the heap has gone, and with it the memory of the slots in these caches.
    pub(super) closed: bool,
}

// SAFETY: the caches are `Sync`, and stay alive while they are listed.
unsafe impl Send for CacheList {}

impl CacheList {
    pub(super) const EMPTY: Self = Self { first: null(), members: [0; SHARDS], closed: false };

    pub(super) fn is_finished(&self) -> bool {
        self.closed && self.first.is_null()
    }

    /// Lists a cache, in the first of the least used shards: so a new thread takes up the slabs of one that left.
    ///
    /// # Safety
    ///
    /// The cache must be this thread's and in no list, and stay where it is until it is removed.
    pub(super) unsafe fn add(&mut self, cache: &ThreadCache, shards: usize) {
        let shard = (0..shards).min_by_key(|&shard| self.members[shard]).unwrap_or(0);
        self.members[shard] += 1;
        cache.shard.set(shard as u8);
        cache.prev.set(null());
        cache.next.set(self.first);
        self.iter().take(1).for_each(|first| first.prev.set(cache));
        self.first = cache;
    }

    /// # Safety
    ///
    /// The cache must be in this list.
    pub(super) unsafe fn remove(&mut self, cache: &ThreadCache) {
        self.members[usize::from(cache.shard.get()) % SHARDS] -= 1;
        let (prev, next) = (cache.prev.get(), cache.next.get());
        // SAFETY: its neighbours are listed, so alive.
        unsafe {
            prev.as_ref().map_or_else(|| self.first = next, |prev| prev.next.set(next));
            next.as_ref().inspect(|next| next.prev.set(prev));
        }
    }

    /// In a forked child: forgets the caches that other threads were in the middle of changing.
    pub(super) fn remove_busy(&mut self) {
        let mut at = self.first;
        // SAFETY: listed caches are alive.
        while let Some(cache) = unsafe { at.as_ref() } {
            at = cache.next.get();
            if !cache.handshake.owner_is_out() {
                // SAFETY: it is listed.
                unsafe { self.remove(cache) };
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ThreadCache> {
        // SAFETY: listed caches are alive, and removing one needs `&mut self`.
        core::iter::successors(unsafe { self.first.as_ref() }, |cache| unsafe { cache.next.get().as_ref() })
    }
}
