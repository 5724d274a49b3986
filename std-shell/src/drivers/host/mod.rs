//! The Linux host as a backend: reserved addresses, pages that fault in when touched, and moves by `mremap`.
//!
//! Nothing here allocates, so the global allocator can stand on it.

mod limits;
mod moves;
mod tables;

use std::ptr;

use couloir_core::{Backend, Capabilities, Fault, MemoryKind, MoveFault, Properties, Range};
pub(crate) use limits::os_page;
pub(crate) use tables::OsTables;

use crate::{Driver, DriverError};

/// The default page: one transparent huge page where OS pages are 4 KiB.
pub(crate) const HOST_PAGE: u64 = 2 << 20;

/// Its methods trust their addresses, so it must stay private, and be called only by a pool.
pub(crate) struct HostBackend {
    page: u64,
    alignment: u64,
}

impl HostBackend {
    /// A backend for a pool with pages of `page` bytes and blocks aligned to `alignment`.
    pub(crate) const fn new(page: u64, alignment: u64) -> Self {
        Self { page, alignment }
    }

    /// A page that is not a power of two, or is below the OS page, is left for the pool to refuse.
    fn page(&self) -> u64 {
        if self.page.is_power_of_two() { self.page.max(os_page()) } else { os_page() }
    }
}

fn pointer(addr: u64) -> *mut libc::c_void {
    ptr::with_exposed_provenance_mut(addr as usize)
}

/// Maps `len` bytes of private zeros that cost nothing until they are touched.
fn map_anonymous(len: u64) -> Result<u64, Fault<DriverError>> {
    let len = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    if base != libc::MAP_FAILED {
        return Ok(base.expose_provenance() as u64);
    }
    let error = DriverError::last_os("mmap");
    // Emulators and debuggers refuse a large mapping with EINVAL; locked memory gives EAGAIN.
    let exhausted = [libc::ENOMEM, libc::EAGAIN, libc::EINVAL].map(i64::from).contains(&error.code);
    Err(if exhausted { Fault::Exhausted } else { error.into() })
}

/// # Safety
///
/// `range` must be part of a mapping of ours that nothing uses any more.
unsafe fn unmap_addresses(range: Range) -> Result<(), DriverError> {
    // SAFETY: the caller's promise.
    let failed = range.len > 0 && unsafe { libc::munmap(pointer(range.addr), range.len as usize) } != 0;
    if failed { Err(DriverError::last_os("munmap")) } else { Ok(()) }
}

impl Backend for HostBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.capabilities = Capabilities::RUNS | Capabilities::CPU_ACCESS | Capabilities::ZEROED;
        properties.capabilities.set(Capabilities::MOVE, moves::are_possible());
        properties.alignment = self.alignment;
        properties.page_size = self.page();
        properties.reservation = limits::reservation();
        properties.largest_region = limits::largest_block();
        properties
    }

    fn reserve(&self, len: u64) -> Result<u64, Fault<DriverError>> {
        let (page, slack) = (self.page(), self.page() - os_page());
        let base = map_anonymous(len + slack)?;
        let aligned = Range::new(base.next_multiple_of(page), len);
        for end in [Range::between(base, aligned.addr), Range::between(aligned.end(), base + len + slack)] {
            // SAFETY: the ends of a mapping that nobody has seen yet. If they stay, they are only addresses.
            let _ = unsafe { unmap_addresses(end) };
        }
        // A huge page larger than ours (512 MiB, with 64 KiB OS pages) would make eager free meaningless.
        let advice = if page >= limits::huge_page() { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // SAFETY: advice on our own mapping. A kernel without huge pages refuses it, which is fine.
        unsafe { libc::madvise(pointer(aligned.addr), len as usize, advice) };
        Ok(aligned.addr)
    }

    fn release(&self, reservation: Range) -> Result<(), Fault<DriverError>> {
        // SAFETY: the pool releases only a reservation of ours with no block in it.
        Ok(unsafe { unmap_addresses(reservation) }?)
    }

    fn map(&self, _: Range) -> Result<(), Fault<DriverError>> {
        // The first touch does the work.
        Ok(())
    }

    fn unmap(&self, pages: Range) -> Result<(), Fault<DriverError>> {
        // SAFETY: the pool unmaps only pages of ours that no block touches.
        let failed =
            unsafe { libc::madvise(pointer(pages.addr), pages.len as usize, libc::MADV_DONTNEED) } != 0;
        if failed { Err(DriverError::last_os("madvise").into()) } else { Ok(()) }
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: the pool moves only between pages of ours that no block touches.
        if unsafe { remap(from, to) } {
            return Ok(());
        }
        // Dropping the page and faulting another in is slower, and comes to the same.
        self.unmap(from).map_err(|fault| MoveFault::new(fault, false))
    }
}

pub(crate) use moves::remap;

// SAFETY: reservations are private anonymous mappings, which only the pool knows. There are no fences.
unsafe impl Driver for HostBackend {
    fn name(&self) -> &'static str {
        "host"
    }

    fn is_host_memory(&self) -> bool {
        true
    }

    fn survives_fork(&self) -> bool {
        true
    }
}
