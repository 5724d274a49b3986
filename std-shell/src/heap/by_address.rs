//! A heap for callers that keep no layout, as those of `malloc` do.

use std::alloc::Layout;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use couloir_core::internal::{ClassMap, Geometry, Kind};

use super::checker::HAS_WARM_PATH;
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
/// to be called. In each unsafe method, `block` must be live, though most others stop the program. No alignment may be below 16. The library must be linked so that it is never unloaded.
#[derive(Clone, Copy)]
pub struct AddressHeap<'a>(pub &'a ThreadState);

#[allow(missing_docs, clippy::missing_safety_doc, reason = "the type says it once")]
impl<'a> AddressHeap<'a> {
    pub fn heap() -> &'static HostHeap {
        &HEAP
    }

    /// For a heap that only serves beside a pool, which has the limit. It must come before the first allocation.
    pub fn ignore_limit_in_environment() {
        HEAP.is_bounded.store(false, Relaxed);
    }

    pub(crate) fn heap_if_used() -> Option<&'static HostHeap> {
        HEAP.engine().map(|_| &HEAP)
    }

    #[inline(always)]
    fn warm(self) -> Warm<'a> {
        Warm { thread: self.0, key: ClassMap::HEAP_KEY, classes: Some(&CLASSES) }
    }

    /// It declines all but the smallest blocks, in the fewest steps. `align` must be a power of two.
    #[inline(always)]
    pub fn try_allocate_slot(self, size: usize, align: usize) -> Option<NonNull<u8>> {
        self.warm().allocate(GEOMETRY.kind_of_slot(size, align)?, align)
    }

    #[inline(always)]
    pub fn try_allocate(self, layout: Layout) -> Option<NonNull<u8>> {
        self.warm().allocate(GEOMETRY.kind_of(layout), layout.align())
    }

    #[inline(always)]
    pub fn try_allocate_zeroed(self, layout: Layout) -> Option<NonNull<u8>> {
        self.warm().allocate_zeroed(GEOMETRY.kind_of(layout), layout)
    }

    /// An empty layout gets a block too.
    #[inline]
    pub fn allocate(self, layout: Layout, zeroed: bool) -> *mut u8 {
        let layout = Layout::from_size_align(layout.size().max(1), layout.align());
        layout.map_or(null_mut(), |layout| HEAP.allocate_slowly(self.0, layout, zeroed))
    }

    /// It declines null, and all but the smallest blocks.
    #[inline(always)]
    pub unsafe fn try_free_slot(self, block: *mut u8) -> bool {
        // SAFETY: the cache is this thread's, and the caller vouches for the block.
        HAS_WARM_PATH && unsafe { self.0.current().free_slot(&CLASSES, block) }
    }

    #[inline(always)]
    pub unsafe fn try_free(self, block: NonNull<u8>) -> bool {
        // SAFETY: the block is of that kind.
        CLASSES.kind_at(block.addr().get()).is_ok_and(|kind| unsafe { self.warm().free(block, kind) })
    }

    #[inline]
    pub unsafe fn free(self, block: NonNull<u8>) {
        // SAFETY: the heap knows its blocks by address.
        unsafe { HEAP.free_slowly(self.0, block, None) }
    }

    /// The block must have the alignment of `new`. If the cache has no room for it once it has been copied, it goes to `free`.
    #[inline(always)]
    pub unsafe fn try_reallocate(
        self,
        block: NonNull<u8>,
        new: Layout,
        free: impl FnOnce(),
    ) -> Option<NonNull<u8>> {
        let kind = CLASSES.kind_at(block.addr().get()).ok()?;
        // SAFETY: the block is of that kind, the cache is this thread's, and the caller vouches for the rest.
        unsafe {
            self.0.current().looks_live(ClassMap::HEAP_KEY, block, kind).then_some(())?;
            self.warm().reallocate((block, kind), (GEOMETRY.kind_of(new), new.align(), new.size()), free)
        }
    }

    /// The block must have the alignment of `new`, which is not empty.
    #[inline]
    pub unsafe fn reallocate(self, block: NonNull<u8>, new: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the block.
        unsafe { HEAP.reallocate_slowly(self.0, block, None, new) }
    }

    /// The bytes of the live block at `block`, unless that has a mapping of its own. Any other allocator's block has `None`.
    #[inline]
    pub fn listed_size(block: *const u8) -> Option<usize> {
        CLASSES.kind_at(block.addr()).ok().map(Kind::size)
    }

    /// The bytes of any live block.
    #[inline]
    pub unsafe fn usable_size(block: NonNull<u8>) -> Option<usize> {
        // SAFETY: the engine is never dropped, and the caller vouches for the block.
        Self::listed_size(block.as_ptr())
            .or_else(|| unsafe { HEAP.engine()?.as_ref().heap.kind_at(block) }.ok().map(Kind::size))
    }

    /// Returns whether there was anything to give back.
    pub fn trim(self) -> bool {
        HEAP.trim_on(self.0).is_some()
    }

    pub fn live_bytes(self) -> usize {
        HEAP.live_bytes_on(self.0)
    }

    /// How many blocks have a mapping of their own, and their bytes.
    pub fn alone() -> (usize, usize) {
        // SAFETY: the engine is never dropped.
        HEAP.engine().map_or((0, 0), |engine| unsafe { engine.as_ref() }.heap.alone())
    }

    pub fn set_limit(self, limit: Option<usize>) {
        HEAP.set_limit_on(self.0, limit);
    }

    pub fn set_numa_node(self, node: u32) -> crate::Result<()> {
        HEAP.set_numa_node_on(self.0, node)
    }
}
