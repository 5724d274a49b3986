//! Anonymous mappings, straight from the kernel. Nothing here calls the global allocator.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use allocator_api2_of_hashbrown::alloc::{AllocError, Allocator};
use couloir_core::{Range, TableSource};

use super::file::File;
use super::limits::{kernel_page, os_page};
use crate::DriverError;

pub(crate) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub(crate) fn pointer(addr: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(addr as usize)
}

/// Maps `len` bytes of private zeros that cost nothing until they are touched, at `hint` if that is vacant. `flags`
/// must not include `MAP_FIXED`.
pub(crate) fn map_anonymous(hint: u64, len: u64, flags: c_int) -> Result<Range, DriverError> {
    // SAFETY: without `MAP_FIXED`, a new mapping disturbs nothing.
    unsafe { map(Range::new(hint, len), READ_WRITE, flags | libc::MAP_NORESERVE) }
}

/// Maps private zeros.
///
/// # Safety
///
/// With `MAP_FIXED`, the range must be ours, and nothing may use it any more.
pub(crate) unsafe fn map(at: Range, access: c_int, flags: c_int) -> Result<Range, DriverError> {
    let size = usize::try_from(at.len).unwrap_or(usize::MAX);
    // SAFETY: the caller's promise.
    match unsafe {
        libc::mmap(pointer(at.addr), size, access, flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    } {
        libc::MAP_FAILED => Err(DriverError::last_os("mmap")),
        base => Ok(Range::new(base.expose_provenance() as u64, at.len)),
    }
}

/// Maps `len` bytes on a multiple of `align`, which is one of the OS page. `flags` must not include `MAP_FIXED`.
pub(crate) fn map_aligned(len: u64, align: u64, access: c_int, flags: c_int) -> Result<Range, DriverError> {
    // SAFETY: a new mapping disturbs nothing.
    let wide = unsafe {
        map(Range::new(0, len.saturating_add(align - os_page())), access, flags | libc::MAP_NORESERVE)
    }?;
    let aligned = Range::new(wide.addr.next_multiple_of(align), len);
    for end in [Range::between(wide.addr, aligned.addr), Range::between(aligned.end(), wide.end())] {
        // SAFETY: the ends of a mapping that nobody has seen yet. If they stay, they are only addresses.
        let _ = unsafe { unmap(end) };
    }
    Ok(aligned)
}

/// # Safety
///
/// `range` must be ours, and its contents unwanted if `advice` drops them.
pub(crate) unsafe fn advise(range: Range, advice: c_int) -> Result<(), DriverError> {
    // SAFETY: the caller's promise.
    let failed = unsafe { libc::madvise(pointer(range.addr), range.len as usize, advice) } != 0;
    if failed { Err(DriverError::last_os("madvise")) } else { Ok(()) }
}

/// The bytes of these whole OS pages that are in memory, or `None` if the kernel does not say. `mincore` would be quicker, but
/// systemd's usual filter kills a service for it.
pub(crate) fn resident(range: Range) -> Option<u64> {
    const ENTRY: usize = size_of::<u64>();
    let (map, page, mut entries) = (File::open(c"/proc/self/pagemap")?, kernel_page(), [0; 512 * ENTRY]);
    let (mut at, end, mut present) = (range.addr / page, range.end() / page, 0);
    while at < end {
        let wanted = ((end - at) as usize).min(entries.len() / ENTRY) * ENTRY;
        let len = map.read_at(&mut entries[..wanted], at * ENTRY as u64).filter(|&len| len > 0)?;
        present +=
            entries[..len].as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry) >> 63).sum::<u64>();
        at += (len / ENTRY) as u64;
    }
    Some(present * page)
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
#[derive(Default)]
pub(crate) struct OsTables;

// SAFETY: each table gets a mapping of its own, which is aligned to an OS page and reads as zero.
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

// SAFETY: it passes each call on to a source whose memory does not depend on the value.
unsafe impl Allocator for OsTables {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let table = TableSource::allocate(self, layout).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(table, layout.size()))
    }

    unsafe fn deallocate(&self, table: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { TableSource::deallocate(self, table, layout) }
    }
}

/// Writes `byte` to all of `range`.
///
/// # Safety
///
/// The range must be writable memory that nothing else uses meanwhile.
pub(crate) unsafe fn fill(range: Range, byte: u8) {
    // SAFETY: the caller's promise.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(pointer(range.addr).cast::<u8>(), range.len as usize) };
    // Here `memset` takes a string instruction, which is a third slower than vectors where the bytes are in no cache.
    #[cfg(target_arch = "x86_64")]
    if range.len >= 1 << 20 {
        use std::arch::x86_64::{__m128i, _mm_set1_epi8, _mm_sfence, _mm_stream_si128};
        const BEYOND_CACHES: u64 = 24 << 20;
        // SAFETY: every x86-64 has these vectors, and any bytes are one. The fence orders the streamed stores.
        unsafe {
            let ((head, vectors, tail), value) = (bytes.align_to_mut::<__m128i>(), _mm_set1_epi8(byte as i8));
            if range.len >= BEYOND_CACHES {
                vectors.iter_mut().for_each(|vector| _mm_stream_si128(vector, value));
                _mm_sfence();
            } else {
                // Being volatile keeps the compiler from calling `memset` after all.
                vectors.iter_mut().for_each(|vector| std::ptr::write_volatile(vector, value));
            }
            return [head, tail].into_iter().for_each(|end| end.fill(byte));
        }
    }
    bytes.fill(byte);
}
