//! Blocks that come straight from the pool, and `realloc`.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::{HeapBackend, ThreadCache, ThreadedHeap, retention};
use crate::{After, Platform, Range, Request};

/// A block that spans this many pages starts on one, so that its pages can move if it grows. The gap that this may
/// leave is an eighth of the block at most.
const PAGES_WORTH_ALIGNING: usize = 8;
/// So does a block of this size that has had to move once, or that is aligned to an OS page anyway. Below it,
/// copying is cheaper than faulting in the pages that a move leaves missing.
const WORTH_MOVING: usize = 2 << 20;
const SMALLEST_OS_PAGE: usize = 4096;

impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Gives a block the size of `new`, which has the alignment of `old`: in place, else by moving its pages, else
    /// by copying.
    ///
    /// # Safety
    ///
    /// See the type.
    pub unsafe fn reallocate(
        &self,
        cache: Option<&ThreadCache>,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        let both_large = self.geometry.class_of(old).or(self.geometry.class_of(new)).is_none();
        if both_large && self.resize(block, old.size(), new.size()) {
            return Some(block);
        }
        let (len, page) = (old.size().min(new.size()), self.pool.backend().remap_unit());
        let page = page.filter(|_| new.size() >= WORTH_MOVING);
        // SAFETY: the caller's promise. Both blocks are ours, distinct, and hold `len` bytes.
        unsafe {
            let target = self.allocate(
                cache,
                page.and_then(|_| new.align_to(SMALLEST_OS_PAGE).ok()).unwrap_or(new),
                false,
            )?;
            let addresses = block.addr().get() | target.addr().get();
            let moved = page
                .filter(|&page| len >= WORTH_MOVING && addresses & (page - 1) == 0)
                .map_or(0, |page| self.pool.backend().remap(block, target, len & !(page - 1)));
            block.add(moved).copy_to_nonoverlapping(target.add(moved), len - moved);
            self.free(cache, block, old);
            Some(target)
        }
    }

    pub(super) fn allocate_large(
        &self,
        cache: Option<&ThreadCache>,
        layout: Layout,
        zeroed: bool,
    ) -> Option<NonNull<u8>> {
        let size = layout.size();
        let align = layout.align();
        let page = self.pool.backend().remap_unit().filter(|&page| {
            size >= WORTH_MOVING && (align >= SMALLEST_OS_PAGE || size / PAGES_WORTH_ALIGNING >= page)
        });
        let (block, zeros) = self.take_from_pool(size, align.max(page.unwrap_or(1))).or_else(|| {
            self.flush_all_caches(cache);
            self.take_from_pool(size, align)
        })?;
        if zeroed {
            let start = zeros.addr as usize - block.addr().get();
            let end = start + zeros.len as usize;
            // SAFETY: the block is ours, and the part known to be zero lies inside it.
            unsafe {
                block.write_bytes(0, start);
                block.add(end).write_bytes(0, size - end);
            }
        }
        Some(block)
    }

    /// A block from the pool, and the part of it that is known to be zero.
    pub(super) fn take_from_pool(&self, size: usize, align: usize) -> Option<(NonNull<u8>, Range)> {
        let request = Request::new(size as u64).align(align as u64).addressed(true);
        let crate::Allocated { block, zeros, .. } = self.pool.allocate_in_detail(request).ok()?;
        Some((NonNull::new(ptr::with_exposed_provenance_mut(block.addr() as usize))?, zeros))
    }

    /// Gives a block back to the pool.
    pub(super) fn release(&self, block: NonNull<u8>) {
        if self.pool.free_address(block.addr().get() as u64, After::OwnStream).is_ok() {
            self.trim_excess();
        }
    }

    fn resize(&self, block: NonNull<u8>, old: usize, new: usize) -> bool {
        let found = self.pool.block_at(block.addr().get() as u64);
        let resized = found.is_ok_and(|info| self.pool.resize(info.block, new as u64).is_ok());
        if new < old {
            self.trim_excess();
        }
        resized || new <= old
    }

    /// Eager free.
    fn trim_excess(&self) {
        let stats = self.pool.stats();
        if stats.idle_bytes > retention::BASE {
            let now = self.pool.backend().milliseconds();
            let keep = self.retention.lock().review(now, stats.held_bytes, stats.idle_bytes);
            // Pages that cannot be given back stay usable.
            let _ = keep.map(|keep| self.pool.trim(keep));
        }
    }
}
