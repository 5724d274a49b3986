//! Taking blocks from the pool and giving them back, and `realloc`.

use core::alloc::Layout;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;

use super::class_map::GRANULE;
use super::moving::{move_alignment, move_bytes};
use super::{HeapBackend, Kind, ThreadCache, ThreadedHeap};
use crate::{After, Platform, Range, Request};

const SMALLEST_OS_PAGE: usize = 4096;

impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Gives a block of `kind`, of which `len` bytes matter, the size of `new`: in place, else by moving its pages, else
    /// by copying. The block has the alignment of `new`.
    ///
    /// # Safety
    ///
    /// See the type.
    pub unsafe fn reallocate(
        &self,
        cache: Option<&ThreadCache>,
        (block, kind, len): (NonNull<u8>, Kind, usize),
        new: Layout,
    ) -> Option<NonNull<u8>> {
        let new_kind = self.geometry.kind_of(new);
        let is_in_pool = |kind: Kind| kind.0.is_none_or(|class| !self.geometry.is_slot(class));
        if is_in_pool(kind)
            && is_in_pool(new_kind)
            && self.resize(block, self.pool_size(new, new_kind), new_kind)
        {
            return Some(block);
        }
        let movable =
            move_alignment(self.pool.backend(), new.size(), true).and(new.align_to(SMALLEST_OS_PAGE).ok());
        // SAFETY: the caller's promise. Both blocks are ours, distinct, and hold that many bytes. A block that is large
        // enough to move is large at either alignment.
        unsafe {
            let target = self.allocate(cache, movable.unwrap_or(new), false)?;
            move_bytes(self.pool.backend(), block, target, len.min(new.size()));
            self.free(cache, block, kind);
            Some(target)
        }
    }

    /// The bytes in the large block at `block`.
    pub fn large_size(&self, block: NonNull<u8>) -> Option<usize> {
        self.pool.block_at(block.addr().get() as u64).ok().map(|info| info.size as usize)
    }

    /// A span or a large block, and the part of it that is known to be zero.
    pub(super) fn allocate_in_pool(
        &self,
        cache: Option<&ThreadCache>,
        layout: Layout,
        kind: Kind,
    ) -> Option<(NonNull<u8>, Range)> {
        let (size, align) = (self.pool_size(layout, kind), layout.align());
        let page = move_alignment(self.pool.backend(), size, align >= SMALLEST_OS_PAGE);
        self.take_from_pool(size, align.max(page.unwrap_or(1)), kind, 1).or_else(|| {
            self.flush_all_caches(cache);
            self.take_from_pool(size, align, kind, 1)
        })
    }

    fn pool_size(&self, layout: Layout, kind: Kind) -> usize {
        kind.size().unwrap_or(layout.size().max(self.classes.map_or(0, |_| GRANULE)))
    }

    /// A block from the pool, and the part of it that is known to be zero. Blocks of `kind` start in its first `marked`
    /// bytes.
    pub(super) fn take_from_pool(
        &self,
        size: usize,
        align: usize,
        kind: Kind,
        marked: usize,
    ) -> Option<(NonNull<u8>, Range)> {
        let request = Request::new(size as u64).align(align as u64).addressed(true);
        let crate::Allocated { block, zeros, .. } = self.pool.allocate_in_detail(request).ok()?;
        let block = NonNull::new(ptr::with_exposed_provenance_mut(block.addr() as usize))?;
        self.used.fetch_add(size, Relaxed);
        if self.mark(block, marked, kind).is_none() {
            self.release(block, size, marked);
            return None;
        }
        Some((block, zeros))
    }

    /// Gives a block of `size` bytes back to the pool. Blocks of a class started in its first `marked`.
    pub(super) fn release(&self, block: NonNull<u8>, size: usize, marked: usize) {
        self.mark(block, marked, Kind::LARGE);
        if self.pool.free_address(block.addr().get() as u64, After::OwnStream).is_ok() {
            self.note_released(size);
        }
    }

    fn mark(&self, block: NonNull<u8>, len: usize, kind: Kind) -> Option<()> {
        self.classes.map_or(Some(()), |(map, tables)| map.set(block.addr().get(), len, kind, tables))
    }

    fn resize(&self, block: NonNull<u8>, size: usize, kind: Kind) -> bool {
        let Ok(info) = self.pool.block_at(block.addr().get() as u64) else { return false };
        if self.pool.resize(info.block, size as u64).is_err() {
            return false;
        }
        self.used.fetch_add(size.saturating_sub(info.size as usize), Relaxed);
        self.note_released((info.size as usize).saturating_sub(size));
        // With no memory for the map it counts as a large block, which it can be freed as.
        self.mark(block, 1, kind);
        true
    }
}
