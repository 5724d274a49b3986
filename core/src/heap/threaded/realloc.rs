//! Giving a block another size: in place, else by moving its pages, else by copying.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::alone::LEAST_ALONE;
use super::geometry::Served;
use super::large::SMALLEST_OS_PAGE;
use super::moving::{drain_bytes, move_alignment, move_bytes};
use super::{HeapBackend, HeapPlatform, Kind, ThreadCache, ThreadedHeap};
use crate::Range;

/// A block that shrinks below this, and by more than half, is copied. In place it would keep pages in use that it hardly touches, and
/// leave a hole that is too short for the next block of its first size.
const MOVED_WHEN_SHRUNK: usize = 4 << 20;

impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// Gives a block of `kind`, of which `len` bytes matter, the size of `new`. The block has the alignment of `new`.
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
        if new_kind == kind {
            return Some(block);
        }
        // The warm path would not notice the free of a sampled span that has become one in place.
        let can_stay = |kind: Kind| {
            matches!(kind.0, Served::Large(_)) || matches!(kind.0, Served::Span(_)) && !self.is_sampling
        };
        let (old, wanted, kept) = (kind.size(), new_kind.size(), len.min(new.size()));
        let may_stay = can_stay(kind) && can_stay(new_kind);
        let had_better_move = wanted < MOVED_WHEN_SHRUNK.min(old / 2) && self.os_page > 0;
        // SAFETY: the caller's promise. Both blocks are ours, distinct, and hold `kept` bytes. A block that is large enough to move
        // is large at either alignment.
        unsafe {
            let resize = || {
                self.resampling(block, (old, wanted), || self.resize(cache, block, old, wanted, new.align()))
            };
            let resize_if = |is_due: bool| (may_stay && is_due).then(resize)?;
            let copy = || {
                let movable = move_alignment(self.pool.backend(), new.size(), true)
                    .and(new.align_to(SMALLEST_OS_PAGE).ok());
                let target = self.allocate(cache, movable.unwrap_or(new), false)?;
                // Moved pages would split a mapping, which could then not be resized.
                match self.is_mapped_alone(wanted) {
                    true => drain_bytes(self.pool.backend(), block, target, kept),
                    false => move_bytes(self.pool.backend(), block, target, kept),
                }
                self.free(cache, block, kind);
                Some(target)
            };
            let grow_alone = || {
                self.resampling(block, (old, wanted), || {
                    self.grow_alone(cache, (block, old, kept), wanted, new.align())
                })
            };
            (resize_if(!had_better_move).or_else(copy).or_else(|| resize_if(had_better_move)))
                .or_else(|| (may_stay && wanted > old).then(grow_alone)?)
                // With a map a block need not have the kind of its size, so shrinking cannot fail.
                .or((self.classes.is_some() && wanted < old).then_some(block))
        }
    }

    /// # Safety
    ///
    /// The block must be the caller's, no slot, and have `old` bytes.
    unsafe fn resize(
        &self,
        cache: Option<&ThreadCache>,
        block: NonNull<u8>,
        old: usize,
        new: usize,
        align: usize,
    ) -> Option<NonNull<u8>> {
        if old >= LEAST_ALONE && self.len_alone(block).is_some() {
            // SAFETY: the caller's promise.
            return (new >= LEAST_ALONE)
                .then(|| self.with_room(cache, || unsafe { self.resize_alone(block, old, new, align) }))?;
        }
        (!self.is_mapped_alone(new) && self.resize_in_pool(block, new)).then_some(block)
    }

    /// The last resort under a limit that has no room for both sizes: the block goes to a mapping of its own, and its old pages go
    /// back as they are copied.
    ///
    /// # Safety
    ///
    /// The block must be the caller's and have `old` bytes, of which `kept` matter.
    unsafe fn grow_alone(
        &self,
        cache: Option<&ThreadCache>,
        (block, old, kept): (NonNull<u8>, usize, usize),
        new: usize,
        align: usize,
    ) -> Option<NonNull<u8>> {
        let page = self.pool.backend().remap_unit().filter(|_| old >= LEAST_ALONE)?;
        let freed = Range::new(block.addr().get() as u64, old as u64).shrink_to(page as u64)?.len;
        let target = self.with_room(cache, || self.map_alone(new, align, freed as usize))?;
        // No other thread is to take the room that the old pages leave.
        let mut owed = self.budgets().force(freed);
        // SAFETY: the caller's promise, and the target is new and longer.
        unsafe { drain_bytes(self.pool.backend(), block, target, kept) };
        self.release(block, old);
        let _ = self.pool.trim(0);
        owed.keep(freed);
        Some(target)
    }

    /// Runs `change`, which takes a large block from `old` bytes to `new`, and lets the profile draw again for it.
    fn resampling(
        &self,
        block: NonNull<u8>,
        (old, new): (usize, usize),
        change: impl FnOnce() -> Option<NonNull<u8>>,
    ) -> Option<NonNull<u8>> {
        let platform = self.pool.platform();
        // Another thread may be given the address before `change` returns.
        let was_sampled = self.is_sampling && platform.remove_sample(block);
        let changed = change();
        // A large block is freed in the same way whether or not it has been recorded.
        let _ = match changed {
            Some(block) => {
                self.is_sampling && platform.calls_until_sample(new) == 0 && platform.add_sample(block, new)
            }
            None => was_sampled && platform.add_sample(block, old),
        };
        changed
    }
}
