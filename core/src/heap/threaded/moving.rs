//! Carrying a block's bytes to another block without holding them twice.

use core::ptr::NonNull;

use super::HeapBackend;
use crate::Range;

/// A block that spans this many pages starts on one, so that its pages can move if it grows. The gap that this may
/// leave is an eighth of the block at most.
const PAGES_WORTH_ALIGNING: usize = 8;
/// So does a block of this size that has had to move once. Below it, copying is cheaper than faulting in the pages that
/// a move leaves missing.
const WORTH_MOVING: usize = 2 << 20;

/// The alignment that lets the pages of a block of `size` bytes move, if that is worth having.
#[inline]
pub fn move_alignment(backend: &impl HeapBackend, size: usize, has_moved: bool) -> Option<usize> {
    let page = (size >= WORTH_MOVING).then(|| backend.remap_unit())??;
    (has_moved || size / PAGES_WORTH_ALIGNING >= page).then_some(page)
}

/// Puts the `len` bytes at `from` at `to`, and may leave zeros at `from`. Whole pages move if both start on one.
///
/// # Safety
///
/// The caller must own both ranges, which are disjoint memory of `backend`.
pub unsafe fn move_bytes(backend: &impl HeapBackend, from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    let page = backend.remap_unit().filter(|_| len >= WORTH_MOVING);
    let aligned = page.filter(|&page| (from.addr().get() | to.addr().get()) & (page - 1) == 0);
    // SAFETY: the caller's promise. Each part that is purged has been copied.
    unsafe {
        let mut done = aligned.map_or(0, |page| backend.remap(from, to, len & !(page - 1)));
        let drains = page.filter(|_| len - done >= WORTH_MOVING * PAGES_WORTH_ALIGNING / 2);
        while done < len {
            let start = from.addr().get() + done;
            let step = drains.map_or(len, |page| page.max(WORTH_MOVING) - start % page).min(len - done);
            from.add(done).copy_to_nonoverlapping(to.add(done), step);
            let copied = drains.and_then(|page| Range::new(start as u64, step as u64).shrink_to(page as u64));
            copied.map(|pages| backend.purge(pages));
            done += step;
        }
    }
}
