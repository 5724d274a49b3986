//! One thread's cache, and a heap's list of them.

use core::cell::{Cell, UnsafeCell};
use core::ptr::{NonNull, null};

use super::bins::Bins;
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

    /// The warm path of allocation, for the heap at the address `heap`.
    ///
    /// # Safety
    ///
    /// The cache must be this thread's, or of no heap.
    #[inline(always)]
    pub unsafe fn allocate(&self, heap: usize, kind: Kind) -> Option<NonNull<u8>> {
        let class = kind.0?;
        // SAFETY: the owner is inside its handshake.
        self.handshake.pass(heap, || unsafe { (*self.bins.get()).cache.pop(class) })
    }

    /// The warm path of a free. Returns whether it took the block.
    ///
    /// # Safety
    ///
    /// As for [`allocate`](Self::allocate), and `block` must be live in that heap and of this kind.
    #[inline(always)]
    pub unsafe fn free(&self, heap: usize, block: NonNull<u8>, kind: Kind) -> bool {
        let Some(class) = kind.0 else { return false };
        // SAFETY: the owner is inside its handshake, and the block is of this class.
        self.handshake
            .pass(heap, || unsafe { (*self.bins.get()).cache.push(class, block).then_some(()) })
            .is_some()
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
