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
    let Some(page) = backend.remap_unit().filter(|_| len >= WORTH_MOVING) else {
        // SAFETY: the caller's promise.
        return unsafe { from.copy_to_nonoverlapping(to, len) };
    };
    let is_aligned = (from.addr().get() | to.addr().get()) & (page - 1) == 0;
    let drains = len >= WORTH_MOVING * PAGES_WORTH_ALIGNING / 2;
    let pages_at = |start: NonNull<u8>, len: usize| Range::new(start.addr().get() as u64, len as u64);
    let mut done = 0;
    while done < len {
        // SAFETY: the caller's promise. Only whole pages move, and each part that is purged has been copied.
        unsafe {
            let (from, to) = (from.add(done), to.add(done));
            let step = (page.max(WORTH_MOVING) - from.addr().get() % page).min(len - done);
            // Copying into memory that is resident takes no more of it, and leaves the source ready for reuse.
            let target = pages_at(to, step).widen_to(page as u64);
            let is_cold =
                (is_aligned || drains) && target.is_some_and(|it| backend.resident(it) <= it.len / 2);
            let moved = if is_aligned && is_cold { backend.remap(from, to, step & !(page - 1)) } else { 0 };
            from.add(moved).copy_to_nonoverlapping(to.add(moved), step - moved);
            let copied = pages_at(from.add(moved), step - moved).shrink_to(page as u64);
            copied.filter(|_| drains && is_cold).map(|pages| backend.purge(pages));
            done += step;
        }
    }
}

/// Copies the `len` bytes at `from` to `to`, and gives each page of the source back once it has been copied.
///
/// # Safety
///
/// As for [`move_bytes`].
pub(super) unsafe fn drain_bytes(backend: &impl HeapBackend, from: NonNull<u8>, to: NonNull<u8>, len: usize) {
    let (page, mut done) = (backend.remap_unit().unwrap_or(WORTH_MOVING), 0);
    while done < len {
        let start = from.addr().get() + done;
        let step = (page - start % page).min(len - done);
        // SAFETY: the caller's promise.
        unsafe { from.add(done).copy_to_nonoverlapping(to.add(done), step) };
        (step == page).then(|| backend.purge(Range::new(start as u64, step as u64)));
        done += step;
    }
}
