//! A heap over lent regions, without its lock: cache, then slabs, then the placer.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::cache::Cache;
use super::self_hosted::SelfHostedPlacer;
use super::slab::{self, Slabs};
use crate::{Corruption, Range, Refusal};

/// The classes up to 1,024 bytes. Beyond them a record costs less than a slab's rounding and slack.
const CLASSES: usize = 44;
type Class = super::classes::Class<CLASSES>;

/// A slab is this fraction of the heap, within these sizes, so that one for each class is a small part of it.
const SLABS_PER_HEAP: u64 = 256;
const SMALLEST_SLAB: u64 = 512;
const LARGEST_SLAB: u64 = 16 << 10;
/// Nor is it larger than it takes to hold this many slots, or 8 KiB.
const AMPLE_SLOTS: usize = 32;
/// A class gets no slabs that would have fewer slots.
const FEWEST_SLOTS: usize = 6;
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
    /// In holes, which can serve any size.
    pub free_bytes: usize,
    /// The largest block that can be allocated now, at an alignment of up to 16.
    pub largest_available: usize,
}

/// The slabs of one class.
struct ClassSlabs {
    slabs: Slabs,
    count: u32,
    /// Live blocks of the class that the placer holds directly, because no slab could be had.
    unslabbed: u32,
    /// The size of them all. It follows the heap's size whenever there are none.
    slab_size: u16,
    largest_batch: u16,
}

pub(super) struct State {
    cache: Cache<CLASSES>,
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

            classes: [const {
                ClassSlabs { slabs: Slabs::EMPTY, count: 0, unslabbed: 0, slab_size: 0, largest_batch: 0 }
            }; CLASSES],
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
        Some(block)
    }

    /// # Safety
    ///
    /// `block` must be live, from this heap, and have this layout.
    #[inline(always)]
    pub(super) unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        self.live -= layout.size();
        match Class::of(layout, usize::MAX) {
            Some(class) if self.classes[class.index()].unslabbed > 0 && self.free_unslabbed(class, block) => {
            }
            // SAFETY: a small block that the placer does not hold is a slot of its class.
            Some(class) => unsafe {
                if !self.cache.push(class, block) {
                    self.flush_and_push(class, block);
                }
            },
            None => self.free_large(block),
        }
    }

    /// Gives a block of layout `old` the size of `new` where it is, if it can. A block that shrinks to a small size
    /// is better off in a slab, so it stays only if `must_stay`.
    #[inline]
    pub(super) fn resize(&mut self, block: NonNull<u8>, old: Layout, new: Layout, must_stay: bool) -> bool {
        let (from, to) = (Class::of(old, usize::MAX), Class::of(new, usize::MAX));
        let Some(placer) = self.placer.as_mut() else { return false };
        let resized =
            if from.is_some_and(|class| self.classes[class.index()].unslabbed == 0 || !placer.holds(block)) {
                from == to
            } else if (to.is_none() || must_stay) && placer.resize(block, new.size()) {
                from.inspect(|class| self.classes[class.index()].unslabbed -= 1);
                to.inspect(|class| self.classes[class.index()].unslabbed += 1);
                true
            } else {
                false
            };
        if resized {
            self.count(old.size(), new.size());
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
        let (table_bytes, placer) = (placer.table_bytes() as usize, placer.placer());
        let (capacity, used) = (placer.capacity() as usize, placer.used() as usize);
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
    fn place(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        self.placer.as_mut()?.allocate(size, align)
    }

    #[inline(never)]
    fn allocate_large(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let reused = self.placer.as_mut().and_then(|placer| placer.reuse(layout));
        reused
            .or_else(|| self.place(layout.size(), layout.align()))
            .or_else(|| self.reclaim_and_place(layout))
    }

    #[cold]
    fn reclaim_and_place(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.drain();
        self.placer()?.allocate(layout.size(), layout.align()).or_else(|| {
            self.placer()?.shrink();
            self.place(layout.size(), layout.align())
        })
    }

    #[inline(never)]
    fn free_large(&mut self, block: NonNull<u8>) {
        if let Some(placer) = &mut self.placer {
            placer.cache_or_free(block);
        }
    }

    /// Frees `block` if it lies in no slab.
    #[inline(never)]
    fn free_unslabbed(&mut self, class: Class, block: NonNull<u8>) -> bool {
        let freed = self.release(block);
        self.classes[class.index()].unslabbed -= u32::from(freed);
        freed
    }

    fn release(&mut self, block: NonNull<u8>) -> bool {
        self.placer.as_mut().is_some_and(|placer| placer.free(block))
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
        let share = self.placer()?.placer().capacity() / SLABS_PER_HEAP;
        let of_class = &mut self.classes[class.index()];
        if of_class.count == 0 {
            let ample = (class.size() * AMPLE_SLOTS).max(8 << 10) as u64;
            of_class.slab_size = 1 << share.min(ample).clamp(SMALLEST_SLAB, LARGEST_SLAB).ilog2();
        }
        let size = usize::from(of_class.slab_size);
        let slots = Some(slab::capacity(class, size)).filter(|&slots| slots >= FEWEST_SLOTS)?;
        let base = self.place(size, size)?;
        let of_class = &mut self.classes[class.index()];
        of_class.count += 1;
        of_class.largest_batch = slots.min(LARGEST_BATCH) as u16;
        // SAFETY: the block is new, aligned to its size, and has room for slots.
        unsafe { of_class.slabs.add(class, base, size, 0) };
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
                self.release(empty);
            }
        }
    }

    /// Empties both caches, so that every slab with no live block goes back.
    fn drain(&mut self) {
        Class::all().for_each(|class| self.flush(class));
        self.placer.iter_mut().for_each(SelfHostedPlacer::flush_cache);
    }
}
