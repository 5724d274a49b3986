//! Anonymous mappings, straight from the kernel. Nothing here calls the global allocator.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use couloir_core::{Range, TableSource};

use super::limits::os_page;
use crate::DriverError;

pub(crate) fn pointer(addr: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(addr as usize)
}

/// Maps `len` bytes of private zeros that cost nothing until they are touched, at `hint` if that is vacant. `flags`
/// must not include `MAP_FIXED`.
pub(crate) fn map_anonymous(hint: u64, len: u64, flags: c_int) -> Result<Range, DriverError> {
    let size = usize::try_from(len).unwrap_or(usize::MAX);
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: without `MAP_FIXED`, a new mapping disturbs nothing.
    match unsafe { libc::mmap(pointer(hint), size, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) } {
        libc::MAP_FAILED => Err(DriverError::last_os("mmap")),
        base => Ok(Range::new(base.expose_provenance() as u64, len)),
    }
}

/// Like [`map_anonymous`], on a multiple of `align`, which is one of the OS page.
pub(crate) fn map_aligned(len: u64, align: u64, flags: c_int) -> Result<Range, DriverError> {
    let wide = map_anonymous(0, len + (align - os_page()), flags)?;
    let aligned = Range::new(wide.addr.next_multiple_of(align), len);
    for end in [Range::between(wide.addr, aligned.addr), Range::between(aligned.end(), wide.end())] {
        // SAFETY: the ends of a mapping that nobody has seen yet. If they stay, they are only addresses.
        let _ = unsafe { unmap(end) };
    }
    Ok(aligned)
}

/// # Safety
///
/// `range` must be part of a mapping of ours that nothing uses any more.
pub(crate) unsafe fn unmap(range: Range) -> Result<(), DriverError> {
    // SAFETY: the caller's promise.
    let failed = range.len > 0 && unsafe { libc::munmap(pointer(range.addr), range.len as usize) } != 0;
    if failed { Err(DriverError::last_os("munmap")) } else { Ok(()) }
}

/// Bookkeeping memory with which a pool never calls the global allocator under its lock.
pub(crate) struct OsTables;

// SAFETY: each table gets a mapping of its own, which is aligned to an OS page.
unsafe impl TableSource for OsTables {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        let mapping =
            (layout.align() as u64 <= os_page()).then(|| map_anonymous(0, layout.size() as u64, 0))?;
        NonNull::new(pointer(mapping.ok()?.addr).cast())
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller is done with this mapping. If it cannot go, it is only leaked.
        let _ = unsafe { unmap(Range::new(ptr.as_ptr().expose_provenance() as u64, layout.size() as u64)) };
    }
}
