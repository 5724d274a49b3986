//! A heap for callers that keep no layout, as those of `malloc` do.

use std::alloc::Layout;
use std::ptr::{NonNull, null_mut};

use couloir_core::internal::{ClassMap, Geometry, Kind};

use super::{HostHeap, ThreadState, Warm};

/// A library has one such heap, so that its map needs no look-up and takes no room in the file.
static CLASSES: ClassMap = ClassMap::new();
static HEAP: HostHeap = {
    let mut heap = HostHeap::new();
    heap.classes = Some(&CLASSES);
    heap
};
const GEOMETRY: Geometry = Geometry::new(u64::MAX);

/// A [`HostHeap`] whose blocks are known by their address alone, as one thread sees it. It is not public API.
///
/// Each `try_` method is a warm path, which makes no system call. Where it declines, the method without that prefix is
/// to be called. In each unsafe method, `block` must be live. The library must be linked so that it is never unloaded.
#[derive(Clone, Copy)]
pub struct AddressHeap<'a>(pub &'a ThreadState);

#[allow(missing_docs, clippy::missing_safety_doc, reason = "the type says it once")]
impl<'a> AddressHeap<'a> {
    pub fn heap() -> &'static HostHeap {
        &HEAP
    }

    pub(crate) fn heap_if_used() -> Option<&'static HostHeap> {
        HEAP.engine().map(|_| &HEAP)
    }

    #[inline(always)]
    fn warm(self) -> Warm<'a> {
        Warm { thread: self.0, key: ClassMap::HEAP_KEY }
    }

    /// It declines all but the smallest blocks, in the fewest steps. `align` must be a power of two.
    #[inline(always)]
    pub fn try_allocate_slot(self, size: usize, align: usize) -> Option<NonNull<u8>> {
        self.warm().allocate(GEOMETRY.kind_of_slot(size, align))
    }

    #[inline(always)]
    pub fn try_allocate(self, layout: Layout) -> Option<NonNull<u8>> {
        self.warm().allocate(GEOMETRY.kind_of(layout))
    }

    #[inline(always)]
    pub fn try_allocate_zeroed(self, layout: Layout) -> Option<NonNull<u8>> {
        self.warm().allocate_zeroed(GEOMETRY.kind_of(layout), layout.size())
    }

    /// An empty layout gets a block too.
    #[inline]
    pub fn allocate(self, layout: Layout, zeroed: bool) -> *mut u8 {
        let layout = Layout::from_size_align(layout.size().max(1), layout.align());
        layout.map_or(null_mut(), |layout| HEAP.allocate_slowly(self.0, layout, zeroed))
    }

    /// Null is declined.
    #[inline(always)]
    pub unsafe fn try_free(self, block: *mut u8) -> bool {
        let kind = CLASSES.kind_at(block.addr());
        // SAFETY: the caller vouches for the block, and null is of no class.
        kind != Kind::LARGE && unsafe { self.warm().free(NonNull::new_unchecked(block), kind) }
    }

    #[inline]
    pub unsafe fn free(self, block: NonNull<u8>) {
        // SAFETY: the caller vouches for the block.
        unsafe { HEAP.free_slowly(self.0, block, CLASSES.kind_at(block.addr().get()), None) }
    }

    /// The block must have the alignment of `new`. The old one's free can take the slow path.
    #[inline(always)]
    pub unsafe fn try_reallocate(self, block: NonNull<u8>, new: Layout) -> Option<NonNull<u8>> {
        let old = (block, CLASSES.kind_at(block.addr().get()));
        // SAFETY: the caller vouches for the block.
        unsafe { self.warm().reallocate(old, (GEOMETRY.kind_of(new), new.size()), || self.free(block)) }
    }

    /// The block must have the alignment of `new`, which is not empty.
    #[inline]
    pub unsafe fn reallocate(self, block: NonNull<u8>, new: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the block.
        unsafe { HEAP.reallocate_slowly(self.0, (block, CLASSES.kind_at(block.addr().get()), None), new) }
    }

    /// The bytes of the live slot or span at `block`. Any other allocator's block has `None`.
    #[inline]
    pub fn class_size(block: *const u8) -> Option<usize> {
        CLASSES.kind_at(block.addr()).size()
    }

    /// The bytes of any live block.
    #[inline]
    pub fn usable_size(block: NonNull<u8>) -> Option<usize> {
        // SAFETY: the engine is never dropped.
        Self::class_size(block.as_ptr()).or_else(|| unsafe { HEAP.engine()?.as_ref() }.heap.large_size(block))
    }

    pub fn trim(self) -> usize {
        HEAP.trim_on(self.0)
    }
}
