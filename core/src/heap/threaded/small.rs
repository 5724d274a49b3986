//! Moving slots and spans between a thread's bins and the slabs or the pool.

use core::ptr::NonNull;

use lock_api::Mutex;

use super::super::slab::{Chain, Slabs, capacity};
use super::bins::Bins;
use super::{Class, HeapBackend, Kind, ThreadCache, ThreadedHeap};
use crate::{Platform, Range};

/// Linking new slots writes to them, so a refill takes no more than will still be in the CPU's cache when used.
const REFILL_BYTES: usize = 8 << 10;
const FEWEST_REFILLED: u32 = 4;

/// The slabs of one class in one shard.
pub(super) struct ClassSlabs {
    slabs: Slabs,
    /// Their bytes that no block or cache has.
    pub(super) spare: usize,
}

impl ClassSlabs {
    pub(super) const EMPTY: Self = Self { slabs: Slabs::EMPTY, spare: 0 };

    /// # Safety
    ///
    /// `class` must be that of the slabs.
    unsafe fn take(&mut self, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        // SAFETY: the caller's promise.
        let (slots, count) = unsafe { self.slabs.take(class, wanted, most) };
        self.spare -= count as usize * class.size();
        (count > 0).then_some((slots, count))
    }
}

impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Takes a slot for a bin that is empty, and puts more in the bin. A span's bin only gets wider.
    pub(super) fn refill(&self, bins: &mut Bins, shard: u8, class: Class) -> Option<NonNull<u8>> {
        self.widen(bins, class);
        let limit = self.geometry.is_slot(class).then(|| bins.limit(class))?;
        let wanted = (limit / 2).min((class.slots_in(REFILL_BYTES) as u32).max(FEWEST_REFILLED));
        let (mut slots, count) = self.take(shard, class, wanted + 1, limit + 1)?;
        let first = slots.pop();
        bins.fill(class, slots, count - 1);
        first
    }

    /// A slot without a cache. With no room for a new slab, any shard's will do.
    pub(super) fn take_one(&self, shard: u8, class: Class) -> Option<NonNull<u8>> {
        let anywhere = || (0..self.shard_count).find_map(|shard| self.take_open(shard, class, 1, 1));
        self.take(shard, class, 1, 1).or_else(anywhere)?.0.pop()
    }

    /// # Safety
    ///
    /// `block` must be of `class` and given up by the caller, and `cache` this thread's.
    pub(super) unsafe fn free_in_class(&self, cache: Option<&ThreadCache>, class: Class, block: NonNull<u8>) {
        let kept = self.with_bins(cache, |bins| {
            // SAFETY: the caller's promise. Once a push has taken the block, no other is tried.
            let push = |bins: &mut Bins| unsafe { bins.cache.push(class, block) }.then_some(());
            let widened = |bins: &mut Bins| {
                self.widen(bins, class);
                push(bins)
            };
            push(bins).or_else(|| widened(bins)).or_else(|| {
                // Giving back many slots at once saves locks. Each span takes one anyway.
                self.geometry.is_slot(class).then(|| self.give(class, bins.empty(class)))?;
                push(bins)
            })
        });
        match kept {
            Some(()) => {}
            // SAFETY: the caller's promise.
            None if self.geometry.is_slot(class) => self.give(class, unsafe { Chain::of_one(block) }),
            None => self.release(block, class.size(), 1),
        }
    }

    fn widen(&self, bins: &mut Bins, class: Class) {
        bins.widen(class, || self.allowance(), |other, blocks| self.give(other, blocks));
    }

    pub(super) fn flush(&self, bins: &mut Bins) {
        if !bins.is_unused() {
            Class::all().for_each(|class| self.give(class, bins.narrow(class)));
        }
    }

    /// Gives back the OS pages that lie wholly in the free parts of slabs.
    pub(super) fn purge_slabs(&self) {
        let Some(os_page @ 1..) = self.pool.properties().ok().map(|it| it.os_page) else { return };
        for (class, slabs) in self.all_slabs() {
            // The lock keeps those parts free meanwhile.
            slabs.lock().slabs.for_each_unused(class.size(), os_page as usize, |addr, len| {
                let pages = Range::new(addr as u64, len as u64).shrink_to(os_page);
                pages.map(|pages| self.pool.backend().purge(pages));
            });
        }
    }

    pub(super) fn all_slabs(&self) -> impl Iterator<Item = (Class, &Mutex<P::Lock, ClassSlabs>)> {
        let classes = || Class::all().take_while(|&class| self.geometry.is_slot(class));
        (0..self.shard_count)
            .flat_map(move |shard| classes().map(move |class| (class, self.slabs(shard, class))))
    }

    fn slabs(&self, shard: usize, class: Class) -> &Mutex<P::Lock, ClassSlabs> {
        &self.shard(shard).slabs[class.index()]
    }

    fn take_open(&self, shard: usize, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        // SAFETY: these are the slabs of that class.
        unsafe { self.slabs(shard, class).lock().take(class, wanted, most) }
    }

    fn take(&self, shard: u8, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        self.take_open(shard.into(), class, wanted, most).or_else(|| {
            let size = self.geometry.slab_size(class);
            let (base, _) = self.take_from_pool(size, size, Kind(Some(class)), size)?;
            // SAFETY: the block is new and aligned to its size, which holds several slots. Its first page is
            // faulted in before the lock is taken.
            unsafe {
                base.write_volatile(0);
                let mut open = self.slabs(shard.into(), class).lock();
                // Every thread that found none has come with a slab, and one will do.
                if let Some(taken) = open.take(class, wanted, most) {
                    drop(open);
                    self.release(base, size, size);
                    return Some(taken);
                }
                open.slabs.add(class, base, size, shard, capacity(class, size));
                open.spare += size;
                open.take(class, wanted, most)
            }
        })
    }

    /// Returns spans to the pool, or slots to their slabs. A lock is kept for as long as those go to the same shard.
    fn give(&self, class: Class, mut blocks: Chain) {
        if !self.geometry.is_slot(class) {
            return core::iter::from_fn(|| blocks.pop()).for_each(|span| self.release(span, class.size(), 1));
        }
        let size = self.geometry.slab_size(class);
        let mut next = blocks.pop_run(size);
        while let Some(first) = &next {
            // SAFETY: every slab of the class has this size.
            let shard = unsafe { first.shard() };
            let mut open = self.slabs(shard, class).lock();
            let mut emptied = None;
            // SAFETY: as above.
            while let Some(run) = next.take_if(|run| emptied.is_none() && unsafe { run.shard() } == shard) {
                open.spare += run.len() * class.size();
                // SAFETY: its slab was added to this shard.
                emptied = unsafe { open.slabs.give(run) };
                next = blocks.pop_run(size);
            }
            open.spare -= emptied.map_or(0, |_| size);
            drop(open);
            emptied.inspect(|&slab| self.release(slab, size, size));
        }
    }
}
