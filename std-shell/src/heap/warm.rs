//! The warm paths, which touch only the calling thread's cache. Each may decline.

use std::alloc::Layout;
use std::ptr::NonNull;

use couloir_core::internal::{ClassMap, Kind};

use super::ThreadState;
use super::checker::HAS_WARM_PATH;

/// A larger block may be cleared by the system, or grow in place, so the warm path leaves it alone.
const LARGEST_WRITTEN_AT_ONCE: usize = 32 << 10;

/// The calling thread's way to the heap whose caches have this `key`.
#[derive(Clone, Copy)]
pub(super) struct Warm<'a> {
    pub(super) thread: &'a ThreadState,
    pub(super) key: usize,
    pub(super) classes: Option<&'static ClassMap>,
}

impl Warm<'_> {
    #[inline(always)]
    pub(super) fn allocate(self, kind: Kind, align: usize) -> Option<NonNull<u8>> {
        HAS_WARM_PATH.then_some(())?;
        // SAFETY: the cache is this thread's.
        unsafe { self.thread.current().allocate(self.key, self.classes, kind, align) }
    }

    /// `kind` must be that of `layout`.
    #[inline(always)]
    pub(super) fn allocate_zeroed(self, kind: Kind, layout: Layout) -> Option<NonNull<u8>> {
        let size = layout.size();
        let block = (size <= LARGEST_WRITTEN_AT_ONCE).then(|| self.allocate(kind, layout.align()))??;
        // SAFETY: the block is ours, and has that many bytes.
        unsafe { block.write_bytes(0, size) };
        Some(block)
    }

    /// Returns whether the cache took the block.
    ///
    /// # Safety
    ///
    /// The block must be live and of this kind.
    #[inline(always)]
    pub(super) unsafe fn free(self, block: NonNull<u8>, kind: Kind) -> bool {
        // SAFETY: the cache is this thread's, and the caller vouches for the block.
        HAS_WARM_PATH && unsafe { self.thread.current().free(self.key, self.classes, block, kind) }
    }

    /// Gives a block of `new_kind` with the first `kept` bytes of `block`, or all that it has.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), and a block of `new_kind` must have `kept` bytes.
    #[inline(always)]
    pub(super) unsafe fn reallocate(
        self,
        (block, kind): (NonNull<u8>, Kind),
        (new_kind, align, kept): (Kind, usize, usize),
        free_slowly: impl FnOnce(),
    ) -> Option<NonNull<u8>> {
        let kept = HAS_WARM_PATH.then(|| kind.size().min(kept))?;
        if kind == new_kind {
            return Some(block);
        }
        let target = (kept <= LARGEST_WRITTEN_AT_ONCE).then(|| self.allocate(new_kind, align))??;
        // SAFETY: the two are distinct, and both have that many bytes. The caller vouches for the old one.
        unsafe {
            block.copy_to_nonoverlapping(target, kept);
            (!self.free(block, kind)).then(free_slowly);
        }
        Some(target)
    }
}
