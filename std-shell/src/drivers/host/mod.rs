//! The Linux host as a backend: reserved addresses, pages that fault in when touched, and moves by `mremap`.
//!
//! Nothing here allocates, so the global allocator can stand on it.

mod moves;

use std::ptr::NonNull;

use couloir_core::heap_parts::HeapBackend;
use couloir_core::{Backend, Capabilities, Fault, MemoryKind, MoveFault, Properties, Range};

use crate::DriverError;
use crate::driver::{Done, Driver};
use crate::os::limits::{self, os_page};
use crate::os::memory::{self, pointer};

/// The default page: one transparent huge page where OS pages are 4 KiB.
pub(crate) const HOST_PAGE: u64 = 2 << 20;
/// A cache line, and what vector code expects of a tensor.
const ALIGNMENT: u64 = 64;

/// Its methods trust their addresses, so it must stay private, and be called only by a pool.
pub(crate) struct HostBackend {
    /// `None` for a pool that is given its memory as a fixed range.
    page: Option<u64>,
}

impl HostBackend {
    pub(crate) const FIXED: Self = Self { page: None };

    /// A page that is not a power of two, or is below the OS page, is left for the pool to refuse.
    pub(crate) fn paged(page: u64) -> Self {
        Self { page: Some(if page.is_power_of_two() { page.max(os_page()) } else { os_page() }) }
    }
}

impl Backend for HostBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let Some(page) = self.page else { return Properties::new(MemoryKind::Fixed) };
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.capabilities = Capabilities::RUNS | Capabilities::CPU_ACCESS | Capabilities::ZEROED;
        properties.capabilities.set(Capabilities::MOVE, moves::are_possible());
        properties.alignment = ALIGNMENT;
        properties.page_size = page;
        properties.reservation = limits::reservation();
        properties.largest_region = limits::largest_block();
        properties
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        let page = self.page.ok_or(Fault::Unsupported)?;
        // Emulators and debuggers refuse a large mapping with EINVAL; locked memory gives EAGAIN.
        let exhausted = [libc::ENOMEM, libc::EAGAIN, libc::EINVAL].map(i64::from);
        let aligned = memory::map_aligned(len, page, 0)
            .map_err(|error| if exhausted.contains(&error.code) { Fault::Exhausted } else { error.into() })?;
        // A huge page larger than ours (512 MiB, with 64 KiB OS pages) would make eager free meaningless.
        let advice = if page >= limits::huge_page() { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // SAFETY: advice on our own mapping. A kernel without huge pages refuses it, which is fine.
        unsafe { libc::madvise(pointer(aligned.addr), len as usize, advice) };
        Ok(aligned.addr)
    }

    fn release(&self, reservation: Range) -> Done {
        // SAFETY: the pool releases only a reservation of ours with no block in it.
        Ok(unsafe { memory::unmap(reservation) }?)
    }

    fn map(&self, _: Range) -> Done {
        // The first touch does the work.
        Ok(())
    }

    fn unmap(&self, pages: Range) -> Done {
        // SAFETY: the pool unmaps only pages of ours that no block touches.
        let failed =
            unsafe { libc::madvise(pointer(pages.addr), pages.len as usize, libc::MADV_DONTNEED) } != 0;
        if failed { Err(DriverError::last_os("madvise").into()) } else { Ok(()) }
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: the pool moves only between pages of ours that no block touches.
        if unsafe { moves::remap(from, to) } {
            return Ok(());
        }
        // Dropping the page and faulting another in is slower, and comes to the same.
        self.unmap(from).map_err(|fault| MoveFault::new(fault, false))
    }
}

// SAFETY: reservations are exposed private mappings, and `HostHeap::over` demands as much of a fixed range.
unsafe impl HeapBackend for HostBackend {
    fn barrier(&self) -> bool {
        crate::os::threads::barrier()
    }

    fn milliseconds(&self) -> u64 {
        crate::os::threads::now(libc::CLOCK_MONOTONIC_COARSE).as_millis() as u64
    }

    fn remap_unit(&self) -> Option<usize> {
        self.page.map(|page| page as usize)
    }

    unsafe fn remap(&self, from: NonNull<u8>, to: NonNull<u8>, len: usize) -> usize {
        let (from, to, page) =
            (from.addr().get() as u64, to.addr().get() as u64, self.page.unwrap_or(HOST_PAGE));
        // SAFETY: both are whole pages of the pool, which the caller owns.
        let moved = |&offset: &u64| unsafe { moves::remap(Range::new(from + offset, page), to + offset) };
        (0..len as u64).step_by(page as usize).take_while(moved).count() * page as usize
    }
}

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
