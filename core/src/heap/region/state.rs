//! A heap over lent regions, without its lock: cache, then slabs, then the placer.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::cache::Cache;
use super::self_hosted::{SelfHostedPlacer, Use};
use super::slab_policy::{CLASSES, Class, ClassSlabs};
#[cfg(feature = "check")]
use super::{marks, misuse::Misuse};
use crate::{Corruption, Range, Refusal};

const LARGEST_BATCH: usize = 32;

/// A heap's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapStats {
    /// All the regions.
    pub capacity_bytes: usize,
    /// Asked for and not freed.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: usize,
    /// In blocks, slabs and bookkeeping.
    pub used_bytes: usize,
    /// The part of `used_bytes` that is the placement tables.
    pub table_bytes: usize,
    /// In no block or slab, and so able to serve any size.
    pub free_bytes: usize,
    /// The largest hole: a block of this size can be allocated now, at an alignment of up to 16.
    pub largest_available: usize,
}

pub(super) struct State {
    cache: Cache,
    live: usize,
    peak_live: usize,

    classes: [ClassSlabs; CLASSES],
    placer: Option<SelfHostedPlacer>,
    /// A region from a `const` context, where it could not be written to yet.
    promised: Option<(NonNull<u8>, usize)>,
}

// SAFETY: the state owns its regions, the promised one too.
unsafe impl Send for State {}

impl State {
    /// # Safety
    ///
    /// As for [`add_region`](Self::add_region).
    pub(super) const unsafe fn new(promised: Option<(NonNull<u8>, usize)>) -> Self {
        Self {
            cache: Cache::new(),
            live: 0,
            peak_live: 0,

            classes: [const { ClassSlabs::EMPTY }; CLASSES],
            placer: None,
            promised,
        }
    }

    /// # Safety
    ///
    /// The memory must be the heap's alone for as long as the heap or any of its blocks is used.
    pub(super) unsafe fn add_region(&mut self, start: *mut u8, len: usize) -> Result<(), Refusal> {
        let region = Range::new(start.expose_provenance() as u64, len as u64);
        if start.is_null() {
            return Err(Refusal::BadRange(region));
        }
        // SAFETY: the caller's promise, and the provenance is exposed.
        unsafe {
            match self.placer() {
                Some(placer) => placer.add_region(region),
                None => SelfHostedPlacer::new(region).map(|placer| self.placer = Some(placer)),
            }
        }
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let block = match Class::of(layout, usize::MAX) {
            Some(class) => self.cache.pop(class).or_else(|| self.allocate_small(class, layout)),
            None => self.allocate_large(layout),
        }?;
        self.count(0, layout.size());
        self.mark(block, Some(layout));
        Some(block)
    }

    /// # Safety
    ///
    /// `block` must be live, from this heap, and have this layout.
    #[inline(always)]
    pub(super) unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        self.live -= layout.size();
        self.mark(block, None);
        match Class::of(layout, usize::MAX) {
            Some(class)
                if self.classes[class.index()].unslabbed > 0
                    // SAFETY: the caller's promise.
                    && unsafe { self.free_unslabbed(class, block, layout.size()) } => {}
            // SAFETY: a small block that the placer does not hold is a slot of its class.
            Some(class) => unsafe {
                if !self.cache.push(class, block) {
                    self.flush_and_push(class, block);
                }
            },
            // SAFETY: the caller's promise.
            None => unsafe { self.free_placed(block, layout.size()) },
        }
    }

    /// Gives a block of layout `old` the size of `new` where it is, if it can. A block whose new size has slabs
    /// is better off in one, so it stays only if `must_stay`.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), with the layout `old`.
    #[inline]
    pub(super) unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
        must_stay: bool,
    ) -> bool {
        let (from, to) = (Class::of(old, usize::MAX), Class::of(new, usize::MAX));
        let has_slab = |class: Class| self.classes[class.index()].count > 0;
        let resized = if from.is_some_and(|class| self.is_slot(class, block)) {
            from == to
        } else if (must_stay || !to.is_some_and(has_slab))
            // SAFETY: the caller's promise, and the block is in no slab.
            && self.placer.as_mut().is_some_and(|placer| unsafe { placer.resize(block, old.size(), new.size()) })
        {
            from.inspect(|class| self.classes[class.index()].unslabbed -= 1);
            to.inspect(|class| self.classes[class.index()].unslabbed += 1);
            true
        } else {
            false
        };
        if resized {
            self.count(old.size(), new.size());
            self.mark(block, Some(new));
        }
        resized
    }

    pub(super) fn reserve(&mut self, blocks: u32) -> Result<(), Refusal> {
        self.placer().ok_or(Refusal::TablesFull)?.reserve(blocks)
    }

    pub(super) fn stats(&mut self) -> HeapStats {
        self.drain();
        let (live, peak_live) = (self.live, self.peak_live);
        let Some(placer) = self.placer() else { return HeapStats::default() };
        if placer.is_empty() {
            placer.shrink();
        }
        let (table_bytes, used, placer) =
            (placer.table_bytes() as usize, placer.used() as usize, placer.placer());
        let capacity = placer.capacity() as usize;
        HeapStats {
            capacity_bytes: capacity,
            live_bytes: live,
            peak_live_bytes: peak_live,
            used_bytes: used,
            table_bytes,
            free_bytes: capacity - used,
            largest_available: placer.largest_available().min(isize::MAX as u64 - 15) as usize,
        }
    }

    pub(super) fn check(&mut self) -> Result<(), Corruption> {
        self.placer().map_or(Ok(()), |placer| placer.check())
    }

    /// Checks that a live block of this layout starts at `block`.
    #[cfg(feature = "check")]
    pub(super) fn verify(&mut self, block: *mut u8, layout: Layout) -> Result<(), Misuse> {
        marks::verify(self.placer().ok_or(Misuse::Foreign { addr: block.addr() })?, block.addr(), layout)
    }

    #[inline(always)]
    fn mark(&mut self, _block: NonNull<u8>, _layout: Option<Layout>) {
        #[cfg(feature = "check")]
        self.placer.iter_mut().for_each(|placer| marks::set(placer, _block, _layout));
    }

    #[inline(always)]
    fn count(&mut self, freed: usize, allocated: usize) {
        self.live = self.live - freed + allocated;
        self.peak_live = self.peak_live.max(self.live);
    }

    fn placer(&mut self) -> Option<&mut SelfHostedPlacer> {
        if let Some((start, len)) = self.promised.take() {
            // SAFETY: promised in `new`. A region too small to use leaves the heap empty.
            let _ = unsafe { self.add_region(start.as_ptr(), len) };
        }
        self.placer.as_mut()
    }

    #[inline(never)]
    fn place(&mut self, size: usize, align: usize, purpose: Use) -> Option<NonNull<u8>> {
        self.placer.as_mut()?.allocate(size, align, purpose)
    }

    #[inline(never)]
    fn allocate_large(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let reused = self.placer.as_mut().and_then(|placer| placer.reuse(layout));
        reused
            .or_else(|| self.place(layout.size(), layout.align(), Use::Block))
            .or_else(|| self.reclaim_and_place(layout))
    }

    #[cold]
    fn reclaim_and_place(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        if let Some(block) = self.placer()?.allocate_in_gap(layout.size(), layout.align()) {
            return Some(block);
        }
        self.drain();
        self.place(layout.size(), layout.align(), Use::Block)
            .or_else(|| self.placer.as_mut()?.allocate_at_any_cost(layout.size(), layout.align()))
    }

    /// Whether a live block of `class` lies in a slab.
    #[inline(always)]
    fn is_slot(&self, class: Class, block: NonNull<u8>) -> bool {
        let of_class = &self.classes[class.index()];
        let base = block.addr().get() & usize::from(of_class.slab_size).wrapping_neg();
        let in_slab = |placer: &SelfHostedPlacer| placer.is_slab(base, of_class.slab_size.into());
        of_class.unslabbed == 0 || (of_class.count > 0 && self.placer.as_ref().is_some_and(in_slab))
    }

    /// # Safety
    ///
    /// `block` must be live, from this heap, in no slab, and have this size.
    #[inline(never)]
    unsafe fn free_placed(&mut self, block: NonNull<u8>, size: usize) {
        if let Some(placer) = &mut self.placer {
            // SAFETY: the caller's promise.
            unsafe { placer.free(block, size) }
        }
    }

    /// Frees `block` if it lies in no slab, and returns whether it did.
    ///
    /// # Safety
    ///
    /// `block` must be live, from this heap, and have this class and size.
    #[inline(never)]
    unsafe fn free_unslabbed(&mut self, class: Class, block: NonNull<u8>, size: usize) -> bool {
        if self.is_slot(class, block) {
            return false;
        }
        // SAFETY: the caller's promise.
        unsafe { self.free_placed(block, size) };
        let of_class = &mut self.classes[class.index()];
        of_class.unslabbed -= 1;
        of_class.turnover = of_class.turnover.saturating_add(1);
        true
    }

    #[inline(never)]
    fn allocate_small(&mut self, class: Class, layout: Layout) -> Option<NonNull<u8>> {
        self.refill(class).or_else(|| self.add_slab(class).and_then(|()| self.refill(class))).or_else(|| {
            let block = self.allocate_large(layout)?;
            self.classes[class.index()].unslabbed += 1;
            Some(block)
        })
    }

    fn refill(&mut self, class: Class) -> Option<NonNull<u8>> {
        let of_class = &mut self.classes[class.index()];
        let batch = self.cache.widen(class, of_class.largest_batch.into());
        // SAFETY: these are the slabs of `class`.
        let (slots, count) = unsafe { of_class.slabs.take(class, batch, batch) };
        self.cache.fill(class, slots, count);
        self.cache.pop(class)
    }

    fn add_slab(&mut self, class: Class) -> Option<()> {
        self.placer()?;
        let (size, slots) = self.classes[class.index()].plan(class, self.placer.as_ref()?)?;
        let base = self.place(size, size, Use::Slab)?;
        let of_class = &mut self.classes[class.index()];
        of_class.count += 1;
        of_class.largest_batch = slots.min(LARGEST_BATCH) as u16;
        // SAFETY: the block is new, aligned to its size, and has room for the planned slots.
        unsafe {
            of_class.slabs.add(class, base, size, 0, slots);
            #[cfg(feature = "check")]
            marks::add_slab(self.placer.as_mut()?, base, class, size);
        }
        Some(())
    }

    /// # Safety
    ///
    /// `slot` must be a slot of `class` that the caller gives up.
    #[inline(never)]
    unsafe fn flush_and_push(&mut self, class: Class, slot: NonNull<u8>) {
        self.cache.widen(class, self.classes[class.index()].largest_batch.into());
        self.flush(class);
        // SAFETY: the caller's promise. An emptied bin has room.
        unsafe { self.cache.push(class, slot) };
    }

    fn flush(&mut self, class: Class) {
        let mut slots = self.cache.empty(class);
        while let Some(run) = slots.pop_run(self.classes[class.index()].slab_size.into()) {
            let of_class = &mut self.classes[class.index()];
            // SAFETY: cached slots come from the slabs of their class, which all have this size.
            if let Some(empty) = unsafe { of_class.slabs.give(run) } {
                of_class.count -= 1;
                self.placer.iter_mut().for_each(|placer| placer.release(empty));
            }
        }
    }

    /// Empties both caches, so that every slab with no live block goes back.
    fn drain(&mut self) {
        Class::all().for_each(|class| self.flush(class));
        self.placer.iter_mut().for_each(SelfHostedPlacer::flush_cache);
    }
}
