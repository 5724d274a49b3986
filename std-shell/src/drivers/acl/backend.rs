//! ACL as a pool's backend: device pages, device segments, or pinned host segments.

use couloir_core::{Backend, Capabilities, Fault, MemoryInfo, MemoryKind, MoveFault, Properties, Range};

use super::api::{Api, Direction};
use super::code;
use super::device::{Device, MemoryType};
use super::fences::Fences;
use super::runtime::Runtime;
use crate::driver::{Done, Driver, forward};
use crate::{DriverError, Error};

/// Kernels may touch this many bytes past a block's end.
pub(crate) const TAIL: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AclMemory {
    Pages { size: u64 },
    Segments(MemoryType),
    Pinned,
}

pub(crate) struct AclBackend {
    device: &'static Device,
    memory: AclMemory,
    fences: Fences,
}

impl AclBackend {
    /// Pinned memory is for every device, and is allocated under the context of `device`.
    pub(crate) fn new(runtime: Runtime, device: u32, memory: AclMemory) -> Result<Self, Error> {
        let fences = Fences::new(runtime, device, memory == AclMemory::Pinned)?;
        Ok(Self { device: runtime.device(device)?, memory, fences })
    }

    /// Main memory: pages if the driver allows them, and otherwise segments.
    pub(crate) fn paged(runtime: Runtime, device: u32) -> Result<Self, Error> {
        let mut backend = Self::new(runtime, device, AclMemory::Segments(MemoryType::Hbm))?;
        match backend.device.pages.probe() {
            Ok(size) => backend.memory = AclMemory::Pages { size },
            Err(error) => log::warn!("device {device} has no virtual memory, so it uses segments: {error}"),
        }
        Ok(backend)
    }

    /// # Safety
    /// Both ranges must be valid for `len` bytes.
    unsafe fn copy(&self, from: usize, to: usize, len: usize, kind: Direction) -> Result<(), DriverError> {
        if self.memory == AclMemory::Pinned {
            // SAFETY: both are host memory, which the caller vouches for.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
            return Ok(());
        }
        // SAFETY: passed on from the caller.
        unsafe { self.device.copy(from as u64, to as u64, len as u64, kind) }
    }
}

fn malloc(api: &Api, len: usize, memory: MemoryType) -> Result<usize, DriverError> {
    let mut addr = 0;
    match api.malloc_exact(&mut addr, len, memory.policy()) {
        // The older call adds a tail of its own, which would spill into one more huge page.
        Err(error) if code::is_unsupported(&error) => {
            api.malloc(&mut addr, len - TAIL as usize, memory.policy())
        }
        result => result,
    }
    .map(|()| addr)
}

impl Backend for AclBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let mut properties = self.fences.properties();
        (properties.kind, properties.tail_padding) = (MemoryKind::Segments, TAIL);
        match self.memory {
            AclMemory::Pages { size } => {
                properties.kind = MemoryKind::Pages;
                properties.capabilities |= Capabilities::MOVE;
                properties.page_size = size;
            }
            AclMemory::Segments(_) => {}
            AclMemory::Pinned => {
                properties.capabilities = Capabilities::FENCES | Capabilities::CPU_ACCESS;
                properties.tail_padding = 0;
            }
        }
        properties
    }

    fn memory_info(&self) -> Option<MemoryInfo> {
        let memory = match self.memory {
            AclMemory::Pages { .. } => MemoryType::Hbm,
            AclMemory::Segments(memory) => memory,
            AclMemory::Pinned => return None,
        };
        let ask = |memory| self.device.memory_info(memory).ok();
        // A chip that lacks the memory type answers with zeroes, and allocates from its main memory.
        ask(memory).and_then(|info| if info.total > 0 { Some(info) } else { ask(MemoryType::Hbm) })
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        let len = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
        let mut pinned = 0;
        let addr = self.device.run(|api| match self.memory {
            AclMemory::Segments(memory) => malloc(api, len, memory),
            AclMemory::Pages { .. } => malloc(api, len, MemoryType::Hbm),
            AclMemory::Pinned => api.malloc_host(&mut pinned, len).map(|()| pinned),
        });
        addr.map(|addr| addr as u64).map_err(code::allocation_fault)
    }

    fn free_segment(&self, segment: Range) -> Done {
        let (api, addr) = (self.device.api, segment.addr as usize);
        // SAFETY: the pool frees each of its segments once, after its work has finished.
        Ok(unsafe { if self.memory == AclMemory::Pinned { api.free_host(addr) } else { api.free(addr) } }?)
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        self.device.pages.reserve(len)
    }

    fn release(&self, reservation: Range) -> Done {
        // SAFETY: the pool releases each of its reservations once, when it is empty.
        Ok(unsafe { self.device.api.release(reservation.addr as usize) }?)
    }

    fn map(&self, page: Range) -> Done {
        self.device.pages.map(page).map_err(code::allocation_fault)
    }

    fn unmap(&self, page: Range) -> Done {
        // SAFETY: the pool unmaps a page only after its work has finished.
        Ok(unsafe { self.device.pages.unmap(page.addr) }?)
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: the pool moves only idle pages whose work has finished.
        unsafe { self.device.pages.move_page(from, to) }
    }

    forward!(fences: fences);
}

// SAFETY: pinned segments are this process's own until they are freed, and `Fences` checks every stream
// unless the caller of the unsafe `trust_raw_streams` has vouched for them.
unsafe impl Driver for AclBackend {
    fn name(&self) -> &'static str {
        if self.memory == AclMemory::Pinned { "acl-pinned" } else { "acl" }
    }

    fn is_host_memory(&self) -> bool {
        self.memory == AclMemory::Pinned
    }

    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the source.
        unsafe { self.copy(addr as usize, bytes.as_mut_ptr() as usize, bytes.len(), Direction::Download) }
    }

    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the destination.
        unsafe { self.copy(bytes.as_ptr() as usize, addr as usize, bytes.len(), Direction::Upload) }
    }
}
