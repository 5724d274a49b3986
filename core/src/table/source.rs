//! Where tables get their memory.

use core::alloc::Layout;
use core::ptr::NonNull;

/// Memory for bookkeeping.
///
/// It is called with a pool's lock held, and only when a table grows or is dropped. So it must not block
/// for long, panic, or allocate from the pool that it serves.
///
/// # Safety
///
/// `allocate` must return memory that fits `layout`, and that nothing else uses until it is deallocated.
pub unsafe trait TableSource: Sync {
    /// Memory for `layout`, whose size is not zero, or `None` if there is no more.
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>>;

    /// Takes memory back.
    ///
    /// # Safety
    ///
    /// `ptr` must come from `allocate` on this source with this `layout`, and is not used again.
    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout);
}
