//! Moving slots between caches and slabs.

use core::ptr::NonNull;

use lock_api::Mutex;

use super::super::slab::{Chain, Slabs};
use super::geometry::BATCH_SLOTS;
use super::{Cache, Class, HeapBackend, SHARDS, ThreadCache, ThreadedHeap};
use crate::Platform;

/// Linking new slots writes to them, so a refill takes no more than will still be in the CPU's cache when used.
const REFILL_BYTES: usize = 8 << 10;

impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Fills an empty bin and takes a slot from it.
    pub(super) fn refill(&self, cache: &mut Cache, shard: u8, class: Class) -> Option<NonNull<u8>> {
        let batch = cache.widen(class, self.geometry.largest_batch(class));
        let (slots, count) = self.take(
            shard,
            class,
            batch.min(class.slots_in(REFILL_BYTES).max(BATCH_SLOTS.0) as u32),
            2 * batch,
        )?;
        cache.fill(class, slots, count);
        cache.pop(class)
    }

    /// A slot without a cache. With no room for a new slab, any shard's will do.
    pub(super) fn take_one(&self, shard: u8, class: Class) -> Option<NonNull<u8>> {
        let anywhere = || (0..SHARDS).find_map(|shard| self.take_open(shard, class, 1, 1));
        self.take(shard, class, 1, 1).or_else(anywhere)?.0.pop()
    }

    /// # Safety
    ///
    /// `slot` must be a slot of `class` that the caller gives up, and `cache` this thread's.
    pub(super) unsafe fn free_slot(&self, cache: Option<&ThreadCache>, class: Class, slot: NonNull<u8>) {
        let kept = self.with_slots(cache, |cache| {
            // SAFETY: the caller's promise.
            while !unsafe { cache.push(class, slot) } {
                cache.widen(class, self.geometry.largest_batch(class));
                self.give(class, cache.empty(class));
            }
            Some(())
        });
        if kept.is_none() {
            // SAFETY: the caller's promise.
            self.give(class, unsafe { Chain::of_one(slot) });
        }
    }

    pub(super) fn flush_all(&self, cache: &mut Cache) {
        Class::all().for_each(|class| self.give(class, cache.empty(class)));
    }

    fn slabs(&self, shard: usize, class: Class) -> &Mutex<P::Lock, Slabs> {
        &self.shards[shard % SHARDS].0[class.index()]
    }

    fn take_open(&self, shard: usize, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        // SAFETY: these are the slabs of that class.
        Some(unsafe { self.slabs(shard, class).lock().take(class, wanted, most) })
            .filter(|&(_, count)| count > 0)
    }

    fn take(&self, shard: u8, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        self.take_open(shard.into(), class, wanted, most).or_else(|| {
            let size = self.geometry.slab_size(class);
            let (base, _) = self.take_from_pool(size, size)?;
            // SAFETY: the block is new and aligned to its size, which holds several slots. Its first page is
            // faulted in before the lock is taken.
            unsafe {
                base.write_volatile(0);
                let mut slabs = self.slabs(shard.into(), class).lock();
                slabs.add(class, base, size, shard);
                Some(slabs.take(class, wanted, most))
            }
        })
    }

    /// Returns slots to their slabs. A lock is kept for as long as they go to the same shard.
    fn give(&self, class: Class, mut slots: Chain) {
        let size = self.geometry.slab_size(class);
        let mut next = slots.pop_run(size);
        while let Some(first) = &next {
            // SAFETY: every slab of the class has this size.
            let shard = unsafe { first.shard() };
            let mut slabs = self.slabs(shard, class).lock();
            let mut emptied = None;
            // SAFETY: as above.
            while let Some(run) = next.take_if(|run| emptied.is_none() && unsafe { run.shard() } == shard) {
                // SAFETY: its slab was added to this shard.
                emptied = unsafe { slabs.give(run) };
                next = slots.pop_run(size);
            }
            drop(slabs);
            emptied.inspect(|&slab| self.release(slab));
        }
    }
}
