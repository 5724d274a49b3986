//! Taking slabs and blocks from the pool, and giving them back; and the large blocks that stop in a cache on the way.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;

use super::alone::LEAST_ALONE;
use super::bins::Bins;
use super::guard::BadFree;
use super::moving::move_alignment;
use super::{Class, HeapBackend, HeapPlatform, ThreadCache, ThreadedHeap};
use crate::{After, Range, Request};

pub(super) const SMALLEST_OS_PAGE: usize = 4096;

impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// A span or a large block of `len` bytes, and the part of it that is known to be zero.
    pub(super) fn take_block(
        &self,
        cache: Option<&ThreadCache>,
        len: usize,
        align: usize,
    ) -> Option<(NonNull<u8>, Range)> {
        if self.is_mapped_alone(len) {
            let block = self.with_room(cache, || self.map_alone(len, align, 0))?;
            return Some((block, Range::new(block.addr().get() as u64, len as u64)));
        }
        let take = |align| {
            let (block, zeros) = self.take_from_pool(len, align)?;
            self.list(block, len)
                .map(|()| (block, zeros))
                .or_else(|| self.return_to_pool(block, len).and(None))
        };
        let page = move_alignment(self.pool.backend(), len, align >= SMALLEST_OS_PAGE);
        take(align.max(page.unwrap_or(1))).or_else(|| {
            self.flush_all_caches(cache, true);
            take(align)
        })
    }

    /// A large block from a cache. If none fits, the others go back first, since the pool may then need no more memory.
    pub(super) fn take_large(&self, bins: &mut Bins, len: usize, align: usize) -> Option<NonNull<u8>> {
        let block = bins.large.take(len, align);
        block.is_none().then(|| self.drain_large(bins));
        block
    }

    pub(super) fn drain_large(&self, bins: &mut Bins) {
        bins.large.drain().for_each(|(block, len)| self.release(block, len));
    }

    /// The warm path does not count large blocks, so none is cached while a profile is taken.
    pub(super) fn free_large(&self, cache: Option<&ThreadCache>, block: NonNull<u8>, len: usize) {
        let is_listed = || self.classes.is_none() || len < LEAST_ALONE || self.len_alone(block).is_none();
        let kept = self.with_bins(cache.filter(|_| !self.is_sampling), |bins| {
            let room = bins.spare(self.allowance(bins.is_cramped()));
            let push = |bins: &mut Bins| bins.large.push(block, len).then_some(());
            (len <= room && is_listed()).then(|| {
                push(bins).or_else(|| {
                    bins.large.widen(len, room, |block, len| self.release(block, len));
                    push(bins)
                })
            })?
        });
        kept.unwrap_or_else(|| self.release(block, len));
    }

    /// Gives a span or a large block of `len` bytes back.
    pub(super) fn release(&self, block: NonNull<u8>, len: usize) {
        if !self.unmap_alone(block, len) {
            self.list(block, 0);
            self.return_to_pool(block, len)
                .unwrap_or_else(|| self.pool.platform().stop(BadFree::NoBlock, block));
        }
    }

    /// Gives a block of the pool the length `new`, if that can be done where it is.
    pub(super) fn resize_in_pool(&self, block: NonNull<u8>, new: usize) -> bool {
        let Ok(info) = self.pool.block_at(block.addr().get() as u64) else { return false };
        if self.pool.resize(info.block, new as u64).is_err() {
            return false;
        }
        self.used.fetch_add(new.saturating_sub(info.size as usize), Relaxed);
        self.note_released((info.size as usize).saturating_sub(new));
        self.list(block, new);
        true
    }

    pub(super) fn take_slab(&self, class: Class, size: usize) -> Option<NonNull<u8>> {
        let (slab, _) = self.take_from_pool(size, size)?;
        self.list_slab(slab, size, Some(class))
            .map(|()| slab)
            .or_else(|| self.return_to_pool(slab, size).and(None))
    }

    pub(super) fn release_slab(&self, slab: NonNull<u8>, size: usize) {
        self.list_slab(slab, size, None);
        self.return_to_pool(slab, size);
    }

    fn take_from_pool(&self, size: usize, align: usize) -> Option<(NonNull<u8>, Range)> {
        let request = Request::new(size as u64).align(align as u64).addressed(true);
        let crate::Allocated { block, zeros, .. } = self.pool.allocate_in_detail(request).ok()?;
        self.used.fetch_add(size, Relaxed);
        Some((NonNull::new(ptr::with_exposed_provenance_mut(block.addr() as usize))?, zeros))
    }

    /// `None` if the pool has no such block.
    fn return_to_pool(&self, block: NonNull<u8>, size: usize) -> Option<()> {
        self.pool
            .free_address(block.addr().get() as u64, After::OwnStream)
            .ok()
            .map(|_| self.note_released(size))
    }

    fn list(&self, block: NonNull<u8>, len: usize) -> Option<()> {
        self.classes.map_or(Some(()), |(map, tables)| map.set_block(block.addr().get(), len, tables))
    }

    fn list_slab(&self, slab: NonNull<u8>, size: usize, class: Option<Class>) -> Option<()> {
        self.classes.map_or(Some(()), |(map, tables)| map.set_slab(slab.addr().get(), size, class, tables))
    }
}
