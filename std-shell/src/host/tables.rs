//! Bookkeeping memory straight from the kernel, so that a pool never calls the global allocator under its lock.

use std::alloc::Layout;
use std::ptr::NonNull;

use couloir_core::{Range, TableSource};

use super::{map_anonymous, os_page, pointer, unmap_addresses};

pub(crate) struct OsTables;

// SAFETY: each table gets a mapping of its own, which is aligned to an OS page.
unsafe impl TableSource for OsTables {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        let addr =
            (layout.align() as u64 <= os_page()).then(|| map_anonymous(layout.size() as u64).ok())??;
        NonNull::new(pointer(addr).cast())
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller is done with this mapping. If it cannot go, it is only leaked.
        let _ = unsafe {
            unmap_addresses(Range::new(ptr.as_ptr().expose_provenance() as u64, layout.size() as u64))
        };
    }
}
