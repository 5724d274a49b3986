//! Moving slots and spans between a thread's bins and the slabs or the pool.

use core::ptr::NonNull;

use lock_api::Mutex;

use super::bins::Bins;
use super::dormant::{Dormant, Shape};
use super::guard::{FreeMark, SlotStarts};
use super::large_bins::LargeBins;
use super::{Class, HeapBackend, HeapPlatform, SAMPLE_ALIGNMENT, ThreadCache, ThreadedHeap};
use crate::Range;
use crate::heap::slab::{Chain, Slabs};

/// Linking new slots writes to them, so a refill takes no more than will still be in the CPU's cache when used.
const REFILL_BYTES: usize = 8 << 10;
const FEWEST_REFILLED: u32 = 4;

/// The slabs of one class in one shard.
pub(super) struct ClassSlabs {
    slabs: Slabs,
    dormant: Dormant,
    /// Whether they may have free OS pages that have not been given back.
    has_changed: bool,
    /// Their bytes that no block or cache has.
    pub(super) spare: usize,
}

impl ClassSlabs {
    pub(super) const EMPTY: Self =
        Self { slabs: Slabs::EMPTY, dormant: Dormant::EMPTY, has_changed: false, spare: 0 };

    /// # Safety
    ///
    /// `class` and `shape` must be those of the slabs.
    unsafe fn take(
        &mut self,
        class: Class,
        shape: impl FnOnce() -> Shape,
        wanted: u32,
        most: u32,
    ) -> Option<(Chain, u32)> {
        // SAFETY: the caller's promise.
        let (slots, count) = unsafe {
            self.dormant.wake(&mut self.slabs, shape);
            self.slabs.take(class, wanted, most)
        };
        self.spare -= count as usize * class.size();
        (count > 0).then_some((slots, count))
    }
}

impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// Takes a slot for a bin that is empty, and puts more in the bin.
    pub(super) fn refill(&self, bins: &mut Bins, shard: u8, class: Class) -> Option<NonNull<u8>> {
        self.widen(bins, class);
        let limit = bins.limit(class);
        let wanted = (limit / 2).min((class.slots_in(REFILL_BYTES) as u32).max(FEWEST_REFILLED));
        let (mut slots, count) = self.take(shard, class, wanted + 1, limit + 1)?;
        let first = slots.pop();
        bins.fill(class, slots, count - 1);
        first
    }

    /// A span from a bin, which gets wider if it has none. One that is not aligned makes way for one that is.
    pub(super) fn take_span(&self, bins: &mut Bins, class: Class, align: usize) -> Option<NonNull<u8>> {
        match bins.take(class) {
            Some(span) if span.addr().get() & (align - 1) == 0 => return Some(span),
            Some(span) => self.release_span(span, class),
            None => self.widen(bins, class),
        }
        None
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
            let push = |bins: &mut Bins| unsafe { bins.push(class, block) }.then_some(());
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
            None => self.release_span(block, class),
        }
    }

    /// For a span that has been freed, and so marked.
    fn release_span(&self, span: NonNull<u8>, class: Class) {
        // SAFETY: the span is ours.
        self.classes.inspect(|_| unsafe { FreeMark::take_off(span) });
        self.release(span, class.size());
    }

    fn widen(&self, bins: &mut Bins, class: Class) {
        let starts = || match self.classes {
            Some(_) if self.geometry.is_slot(class) => self.slot_starts(class),
            _ if self.is_sampling => SlotStarts { mask: SAMPLE_ALIGNMENT as u32 - 1, negated_inverse: 0 },
            _ => SlotStarts { mask: u32::MAX, negated_inverse: 0 },
        };
        let is_cramped = bins.is_cramped();
        bins.widen((class, starts), || self.allowance(is_cramped), |other, blocks| self.give(other, blocks));
    }

    pub(super) fn flush(&self, bins: &mut Bins) {
        self.drain_large(bins);
        (bins.large, bins.refusals) = (LargeBins::EMPTY, 0);
        if !bins.is_unused() {
            Class::all().for_each(|class| self.give(class, bins.narrow(class)));
        }
    }

    /// Gives back the OS pages that lie wholly in the free parts of slabs. Returns whether there were any.
    pub(super) fn purge_slabs(&self) -> bool {
        let mut any = false;
        for (class, slabs) in self.all_slabs().filter(|_| self.os_page > 0) {
            // The lock keeps those parts free meanwhile.
            let ClassSlabs { slabs, dormant, has_changed, .. } = &mut *slabs.lock();
            let purge = |addr, len| any |= self.pool.backend().purge(Range::new(addr as u64, len as u64));
            // SAFETY: these are the slabs of that class.
            core::mem::take(has_changed).then(|| unsafe { dormant.purge(slabs, self.shape(class), purge) });
        }
        any
    }

    /// Gives the pool the slabs that only their dormant slots have kept.
    pub(super) fn release_dormant_slabs(&self) {
        for (class, slabs) in self.all_slabs() {
            let (shape, mut open) = (self.shape(class), slabs.lock());
            let ClassSlabs { slabs: list, dormant, .. } = &mut *open;
            // SAFETY: these are the slabs of that class.
            let mut empty = unsafe { dormant.take_empty(list, shape) };
            drop(open);
            while let Some(slab) = empty.pop() {
                slabs.lock().spare -= shape.slab();
                self.release_slab(slab, shape.slab());
            }
        }
    }

    pub(super) fn slot_starts(&self, class: Class) -> SlotStarts {
        SlotStarts::new(class.size(), self.geometry.slab_size(class))
    }

    fn shape(&self, class: Class) -> Shape {
        Shape::new(class, self.geometry.slab_size(class), self.os_page)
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
        unsafe { self.slabs(shard, class).lock().take(class, || self.shape(class), wanted, most) }
    }

    fn take(&self, shard: u8, class: Class, wanted: u32, most: u32) -> Option<(Chain, u32)> {
        self.take_open(shard.into(), class, wanted, most).or_else(|| {
            let (shape, size) = (self.shape(class), self.geometry.slab_size(class));
            let base = self.take_slab(class, size)?;
            // SAFETY: the block is new and aligned to its size, which holds several slots. Its first page is
            // faulted in before the lock is taken.
            unsafe {
                Dormant::prepare(base);
                let mut open = self.slabs(shard.into(), class).lock();
                // Every thread that found none has come with a slab, and one will do.
                if let Some(taken) = open.take(class, || shape, wanted, most) {
                    drop(open);
                    self.release_slab(base, size);
                    return Some(taken);
                }
                open.slabs.add(class, base, size, shard, shape.capacity());
                (open.spare, open.has_changed) = (open.spare + size, true);
                open.take(class, || shape, wanted, most)
            }
        })
    }

    /// Returns spans to the pool, or slots to their slabs. A lock is kept for as long as those go to the same shard.
    fn give(&self, class: Class, mut blocks: Chain) {
        if !self.geometry.is_slot(class) {
            return core::iter::from_fn(|| blocks.pop()).for_each(|span| self.release_span(span, class));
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
            (open.spare, open.has_changed) = (open.spare - emptied.map_or(0, |_| size), true);
            drop(open);
            emptied.inspect(|&slab| self.release_slab(slab, size));
        }
    }
}
