//! Blocks that have a mapping to themselves. Such a block takes no more addresses than it has bytes, gives them back at its free, and
//! grows without ever needing room for both sizes. But its memory is always new.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;

use super::class_map::LONGEST_LISTED;
use super::{HeapBackend, HeapPlatform, ThreadCache, ThreadedHeap, retention};
use crate::Range;
use crate::budget::Budgets;

/// The heap would not keep the memory of a block of this size for reuse anyway.
const ALWAYS_ALONE: usize = retention::LARGEST_ALLOWANCE as usize;
/// Nor does glibc keep one of this size, so a program that has capped its addresses may count on that.
const ALONE_IF_SHORT: usize = 32 << 20;
/// No shorter block is ever alone.
pub(super) const LEAST_ALONE: usize = 1 << 20;
const _: () = assert!(ALWAYS_ALONE <= LONGEST_LISTED);

impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// Whether a new block of `len` bytes gets a mapping of its own.
    pub(super) fn is_mapped_alone(&self, len: usize) -> bool {
        let is_short = || self.pool.backend().is_short_of_addresses();
        self.os_page > 0 && (len >= ALWAYS_ALONE || len >= ALONE_IF_SHORT && is_short())
    }

    /// The bytes of the block at `block`, if that is alone.
    pub(super) fn len_alone(&self, block: NonNull<u8>) -> Option<usize> {
        let mappings = self.mappings.lock();
        index_of(&mappings, block).map(|index| mappings[index].len as usize)
    }

    /// Tries `take` again once the heap has given back all that it can.
    pub(super) fn with_room<T>(
        &self,
        cache: Option<&ThreadCache>,
        take: impl Fn() -> Option<T>,
    ) -> Option<T> {
        take().or_else(|| {
            self.flush_all_caches(cache, true);
            let _ = self.pool.trim(0);
            take()
        })
    }

    /// A new block. Its first `owed` bytes are left for the caller to [charge](Self::budgets).
    pub(super) fn map_alone(&self, len: usize, align: usize, owed: usize) -> Option<NonNull<u8>> {
        let due = (len - owed) as u64;
        let mut charge = self.budgets().charge_whole(due)?;
        self.reserve_entry()?;
        let block = self.pool.backend().map_alone(len, align);
        self.use_entry(block.map(|block| (block, len)));
        block.inspect(|_| charge.keep(due))
    }

    /// Returns whether the block, which has `len` bytes, was alone.
    pub(super) fn unmap_alone(&self, block: NonNull<u8>, len: usize) -> bool {
        let is_alone = len >= LEAST_ALONE && self.forget_mapping(block, len);
        if is_alone {
            // SAFETY: it was listed, so it is such a mapping, and its owner has given it up.
            unsafe { self.pool.backend().unmap_alone(block, len) };
            drop(self.budgets().take_charge(len as u64));
        }
        is_alone
    }

    /// Gives a block that is alone another length, and perhaps another address.
    ///
    /// # Safety
    ///
    /// The block must be the caller's, and have `old` bytes.
    pub(super) unsafe fn resize_alone(
        &self,
        block: NonNull<u8>,
        old: usize,
        new: usize,
        align: usize,
    ) -> Option<NonNull<u8>> {
        let (backend, due) = (self.pool.backend(), new.saturating_sub(old) as u64);
        let mut charge = self.budgets().charge_whole(due)?;
        // It leaves the list first, since another thread may be given its address at once.
        self.reserve_entry()?;
        self.forget_mapping(block, old);
        // SAFETY: the caller's promise.
        let moved = unsafe { backend.resize_alone(block, old, new, align <= self.os_page) };
        self.use_entry(Some(moved.map_or((block, old), |moved| (moved, new))));
        moved.inspect(|_| {
            charge.keep(due);
            drop(self.budgets().take_charge(old.saturating_sub(new) as u64));
        })
    }

    pub(super) fn budgets(&self) -> Budgets<'_, P::Lock> {
        let own = self.pool.platform().budget();
        Budgets { own, device: own }
    }

    /// Calls `visit` with each range of addresses that blocks can lie in. No other call may be under way.
    pub fn for_each_region(&self, mut visit: impl FnMut(Range)) {
        (0..).map_while(|index| self.mapping(index)).for_each(&mut visit);
        (0..).map_while(|index| self.pool.region(index)).for_each(visit);
    }

    /// The mapping with this index, in the order of addresses.
    pub(super) fn mapping(&self, index: usize) -> Option<Range> {
        self.mappings.lock().get(index).copied()
    }

    /// Makes sure that one more mapping can be listed, whatever other threads do.
    fn reserve_entry(&self) -> Option<()> {
        let mut mappings = self.mappings.lock();
        let wanted = mappings.len() + self.reserved_entries.load(Relaxed) + 1;
        mappings.reserve(wanted).ok().map(|()| _ = self.reserved_entries.fetch_add(1, Relaxed))
    }

    fn use_entry(&self, mapping: Option<(NonNull<u8>, usize)>) {
        let mut mappings = self.mappings.lock();
        self.reserved_entries.fetch_sub(1, Relaxed);
        let Some((addr, len)) = mapping.map(|(block, len)| (block.addr().get() as u64, len)) else { return };
        let index = mappings.partition_point(|it| it.addr < addr);
        let _has_room = mappings.insert(index, Range::new(addr, len as u64));
        self.used.fetch_add(len, Relaxed);
    }

    fn forget_mapping(&self, block: NonNull<u8>, len: usize) -> bool {
        let mut mappings = self.mappings.lock();
        index_of(&mappings, block)
            .and_then(|index| mappings.remove(index))
            .inspect(|_| _ = self.used.fetch_sub(len, Relaxed))
            .is_some()
    }
}

fn index_of(mappings: &[Range], block: NonNull<u8>) -> Option<usize> {
    mappings.binary_search_by_key(&(block.addr().get() as u64), |it| it.addr).ok()
}
