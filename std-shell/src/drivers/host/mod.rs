//! The Linux host as a backend: reserved addresses, pages that fault in when touched, and moves by `mremap`.
//!
//! Nothing here allocates, so the global allocator can stand on it.

mod ddr;
mod moves;

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use couloir_core::internal::HeapBackend;
use couloir_core::{Backend, Capabilities, Fault, MemoryKind, MoveFault, Properties, Range, Refusal};

use crate::drivers::{Done, Driver};
use crate::os::limits::{self, os_page};
use crate::os::memory::{self, pointer};
use crate::{DriverError, HostMemory, HugePages};

/// The default page: one transparent huge page where OS pages are 4 KiB.
pub(crate) const HOST_PAGE: u64 = 2 << 20;
/// A cache line, and what vector code expects of a tensor.
const ALIGNMENT: u64 = 64;

/// Its methods trust their addresses, so it must stay private, and be called only by a pool.
pub(crate) struct HostBackend {
    /// `None` for a pool that is given its memory as a fixed range.
    page: Option<u64>,
    memory: HostMemory,
    /// One more than a node that was chosen later, or 0.
    later_node: AtomicU32,
    /// Whether the kernel has failed to say what is resident. Every page then looks dense, and none has earned anything.
    is_blind: AtomicBool,
    /// The memory that was taken up front, and how much of it is the pool's.
    up_front: Option<(ddr::Mapping, u64)>,
}

impl HostBackend {
    pub(crate) const fn fixed() -> Self {
        Self {
            page: None,
            memory: HostMemory::new(),
            later_node: AtomicU32::new(0),
            is_blind: AtomicBool::new(false),
            up_front: None,
        }
    }

    /// A page that is not a power of two, or is below the OS page, is left for the pool to refuse.
    pub(crate) fn new(page: u64, mut memory: HostMemory, limit: Option<u64>) -> Result<Self, Refusal> {
        ddr::check_node(memory)?;
        if memory.is_hugetlb || memory.is_locked {
            let limit = limit
                .ok_or(Refusal::BadConfig("locked and hugetlb memory need a limit, which is their size"))?;
            return Ok(Self {
                memory,
                up_front: Some((ddr::Mapping::up_front(limit, memory)?, limit)),
                ..Self::fixed()
            });
        }
        let page = if page.is_power_of_two() { page.max(os_page()) } else { os_page() };
        // A huge page larger than ours (512 MiB, with 64 KiB OS pages) would make eager free meaningless.
        memory.huge_pages =
            if page < limits::huge_page() { Some(HugePages::Never) } else { memory.huge_pages };
        Ok(Self { page: Some(page), memory, ..Self::fixed() })
    }

    /// Takes the pages that are mapped from now on from `node`.
    pub(crate) fn set_node(&self, node: u32) -> Result<(), Refusal> {
        self.page.ok_or(Refusal::Unsupported("another node for memory that was taken up front"))?;
        Self::check_node(node).map(|()| self.later_node.store(node + 1, Relaxed))
    }

    pub(crate) fn check_node(node: u32) -> Result<(), Refusal> {
        ddr::check_node(HostMemory::new().on_node(node))
    }

    fn new_memory(&self) -> HostMemory {
        HostMemory { node: self.later_node.load(Relaxed).checked_sub(1).or(self.memory.node), ..self.memory }
    }

    /// The range that its pool is to be given, if the memory was taken up front.
    pub(crate) fn fixed_range(&self) -> Option<Range> {
        self.up_front.as_ref().map(|(mapping, len)| Range::new(mapping.0.addr, *len))
    }

    /// Makes any access to mapped `pages` fault, or undoes that. Returns whether it did.
    ///
    /// # Safety
    ///
    /// They must be whole pages of this backend that no live block touches.
    pub(crate) unsafe fn seal(&self, pages: Range, is_sealed: bool) -> bool {
        let access = if is_sealed { libc::PROT_NONE } else { memory::READ_WRITE };
        let is_allowed = self.page.is_some() && (!is_sealed || moves::may_split_mappings());
        // SAFETY: the caller's promise.
        is_allowed && unsafe { libc::mprotect(pointer(pages.addr), pages.len as usize, access) } == 0
    }

    pub(crate) fn is_ordinary(&self) -> bool {
        self.page.is_some() && self.memory.node.is_none()
    }

    fn chooses_huge_pages(&self) -> bool {
        self.page.is_some() && self.memory.huge_pages.unwrap_or_default() == HugePages::Auto
    }
}

fn whole_pages(len: usize) -> u64 {
    (len as u64).next_multiple_of(os_page())
}

/// Emulators and debuggers refuse a large mapping with EINVAL; locked memory gives EAGAIN.
fn fault(error: DriverError) -> Fault<DriverError> {
    let exhausted = [libc::ENOMEM, libc::EAGAIN, libc::EINVAL].map(i64::from);
    if exhausted.contains(&error.code) { Fault::Exhausted } else { error.into() }
}

impl Backend for HostBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let Some(page) = self.page else { return Properties::new(MemoryKind::Fixed) };
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.capabilities = Capabilities::RUNS | Capabilities::CPU_ACCESS | Capabilities::ZEROED;
        properties.capabilities.set(Capabilities::MOVE, moves::are_possible());
        properties.alignment = ALIGNMENT;
        (properties.page_size, properties.os_page) = (page, os_page());
        properties.earns_huge_pages = self.chooses_huge_pages();
        properties.reservation = limits::reservation();
        properties.largest_region = limits::largest_block();
        properties
    }

    /// The addresses are inaccessible, so that `mlockall`, strict overcommit and core dumps do not count them as memory.
    fn reserve(&self, len: u64) -> Done<u64> {
        Ok(memory::map_aligned(len, self.page.ok_or(Fault::Unsupported)?, libc::PROT_NONE, 0)
            .map_err(fault)?
            .addr)
    }

    fn release(&self, reservation: Range) -> Done {
        // SAFETY: the pool releases only a reservation of ours with no block in it.
        Ok(unsafe { memory::unmap(reservation) }?)
    }

    fn is_short_of_addresses(&self) -> bool {
        limits::may_be_capped()
    }

    /// The first touch of each OS page brings it in.
    fn map(&self, pages: Range) -> Done {
        // SAFETY: the pool maps only pages of our reservations.
        if unsafe { libc::mprotect(pointer(pages.addr), pages.len as usize, memory::READ_WRITE) } != 0 {
            return Err(fault(DriverError::last_os("mprotect")));
        }
        ddr::prepare(pages, self.new_memory()).inspect_err(|_| _ = self.unmap(pages)).map_err(Fault::Failed)
    }

    /// A new mapping also ends whatever the last owner did to the pages, such as locking them.
    fn unmap(&self, pages: Range) -> Done {
        // SAFETY: the pool unmaps only pages of ours that no block touches.
        unsafe {
            let replace =
                || memory::map(pages, libc::PROT_NONE, libc::MAP_FIXED | libc::MAP_NORESERVE).map(drop);
            if moves::may_split_mappings() && replace().is_ok() {
                return Ok(());
            }
            Ok(memory::advise(pages, libc::MADV_DONTNEED).or_else(|_| replace())?)
        }
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: the pool moves only between pages of ours that no block touches.
        if unsafe { moves::remap(from, to) } {
            // The source is empty either way.
            let _ = self.unmap(from);
            return Ok(());
        }
        // Dropping the page and faulting another in is slower, and comes to the same.
        self.unmap(from).map_err(|fault| MoveFault::new(fault, false))?;
        self.map(Range::new(to, from.len)).map_err(|fault| MoveFault::new(fault, true))
    }

    /// Where the kernel does not say, all of it may be.
    fn resident(&self, os_pages: Range) -> u64 {
        let resident = memory::resident(os_pages);
        self.is_blind.store(resident.is_none(), Relaxed);
        resident.unwrap_or(os_pages.len)
    }

    fn purge(&self, os_pages: Range) -> bool {
        // The kernel would otherwise fill them again, to make a huge page.
        self.page.and_then(|page| os_pages.widen_to(page)).inspect(|&pages| self.advise_huge(pages, false));
        // SAFETY: the pool purges only memory of ours whose contents are not wanted.
        self.page.is_some() && unsafe { memory::advise(os_pages, libc::MADV_DONTNEED) }.is_ok()
    }

    fn advise_huge(&self, pages: Range, is_huge: bool) {
        if self.chooses_huge_pages() && !(is_huge && self.is_blind.load(Relaxed)) {
            // SAFETY: the advice keeps the contents, and a refusal does no harm.
            let _ = unsafe {
                memory::advise(pages, if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE })
            };
        }
    }
}

// SAFETY: reservations are exposed private mappings, and `HostHeap::over` demands as much of a fixed range.
unsafe impl HeapBackend for HostBackend {
    /// No other allocator makes that call, so a filter may kill the program for it.
    fn barrier(&self, is_needed: bool) -> bool {
        (is_needed || !limits::may_be_filtered()) && crate::os::threads::barrier()
    }

    fn cpus(&self) -> usize {
        crate::os::threads::cpus()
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

    fn map_alone(&self, len: usize, align: usize) -> Option<NonNull<u8>> {
        let len = Some(whole_pages(len)).filter(|&len| len <= limits::largest_block())?;
        let mapping = memory::map_aligned(len, os_page().max(align as u64), memory::READ_WRITE, 0).ok()?;
        // SAFETY: nobody else has seen the mapping.
        let undo = |_: &DriverError| _ = unsafe { memory::unmap(mapping) };
        ddr::prepare(mapping, self.new_memory()).inspect_err(undo).ok()?;
        NonNull::new(pointer(mapping.addr).cast())
    }

    unsafe fn resize_alone(
        &self,
        block: NonNull<u8>,
        old: usize,
        new: usize,
        may_move: bool,
    ) -> Option<NonNull<u8>> {
        let (old, new) =
            (whole_pages(old), Some(whole_pages(new)).filter(|&len| len <= limits::largest_block())?);
        let flags = if may_move { libc::MREMAP_MAYMOVE } else { 0 };
        // SAFETY: the caller's promise. Without `MREMAP_FIXED`, a call that fails has changed nothing.
        let moved = unsafe { libc::mremap(block.as_ptr().cast(), old as usize, new as usize, flags) };
        NonNull::new(moved.cast())
            .filter(|_| moved != libc::MAP_FAILED)
            .inspect(|moved: &NonNull<u8>| _ = moved.as_ptr().expose_provenance())
    }

    unsafe fn unmap_alone(&self, block: NonNull<u8>, len: usize) {
        // SAFETY: the caller's promise. If it cannot go, it is only leaked.
        let _ = unsafe { memory::unmap(Range::new(block.addr().get() as u64, whole_pages(len))) };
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
