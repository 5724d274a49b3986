//! ACL as a pool's backend: device pages, device segments, or pinned host segments.

use std::time::Duration;

use couloir_core::{
    Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties, Range, Stream,
};

use super::api::{Api, Direction};
use super::device::Device;
use super::fences::Fences;
use super::{Runtime, code, pages};
use crate::{Config, Driver, DriverError, Error, Pool};

/// Kernels may touch this many bytes past a block's end.
pub(crate) const TAIL: u64 = 32;

/// A kind of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryType {
    /// The device's main memory, which is DDR on a chip without HBM. It alone can be paged.
    #[default]
    Hbm,
    /// Low-bandwidth memory.
    Ddr,
    /// Memory for copies between devices.
    P2p,
}

impl MemoryType {
    /// The `aclrtMemMallocPolicy`.
    fn policy(self) -> u32 {
        match self {
            Self::Hbm => 0,
            Self::Ddr => 0x100,
            Self::P2p => 3,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Supply {
    Pages { size: u64 },
    Segments(MemoryType),
    Pinned,
}

pub(super) struct AclBackend {
    device: &'static Device,
    supply: Supply,
    fences: Fences,
}

type Outcome<T> = Result<T, Fault<DriverError>>;

/// A pool of one device's main memory, for a `config` that has been resolved.
pub(crate) fn open_pool(config: &Config) -> Result<Pool, Error> {
    let runtime = Runtime::for_config(config)?;
    let device = config.device.map_or_else(|| runtime.current_device(), Ok)?;
    Pool::with_driver(AclBackend::device(runtime, device, MemoryType::Hbm)?, config)
}

impl AclBackend {
    /// Pages where the memory type and the driver allow them, and segments elsewhere.
    pub(super) fn device(runtime: Runtime, device: u32, memory: MemoryType) -> Result<Self, Error> {
        let mut backend = Self::segments(runtime, device, memory)?;
        if memory == MemoryType::Hbm {
            match pages::probe(backend.device) {
                Ok(size) => backend.supply = Supply::Pages { size },
                Err(error) => {
                    log::warn!("device {device} has no virtual memory, so it uses segments: {error}")
                }
            }
        }
        Ok(backend)
    }

    /// Plain allocations, which never move.
    pub(super) fn segments(runtime: Runtime, device: u32, memory: MemoryType) -> Result<Self, Error> {
        Self::new(runtime, device, Supply::Segments(memory))
    }

    /// Pinned host memory for every device, allocated under the context of `device`.
    pub(super) fn pinned(runtime: Runtime, device: u32) -> Result<Self, Error> {
        Self::new(runtime, device, Supply::Pinned)
    }

    fn new(runtime: Runtime, device: u32, supply: Supply) -> Result<Self, Error> {
        Ok(Self { device: runtime.device(device)?, supply, fences: Fences::new(runtime, device)? })
    }

    /// # Safety
    /// Both ranges must be valid for `len` bytes.
    unsafe fn copy(&self, from: usize, to: usize, len: usize, kind: Direction) -> Result<(), DriverError> {
        if self.supply == Supply::Pinned {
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
        let mut properties = Properties::new(MemoryKind::Segments);
        properties.capabilities = Capabilities::FENCES | Capabilities::STREAM_WAIT;
        properties.tail_padding = TAIL;
        match self.supply {
            Supply::Pages { size } => {
                properties.kind = MemoryKind::Pages;
                properties.capabilities |= Capabilities::MOVE;
                properties.page_size = size;
            }
            Supply::Segments(_) => {}
            Supply::Pinned => {
                properties.capabilities = Capabilities::FENCES | Capabilities::CPU_ACCESS;
                properties.tail_padding = 0;
            }
        }
        properties
    }

    fn memory_info(&self) -> Option<MemoryInfo> {
        let memory = match self.supply {
            Supply::Pages { .. } => MemoryType::Hbm,
            Supply::Segments(memory) => memory,
            Supply::Pinned => return None,
        };
        let ask = |memory| self.device.memory_info(memory).ok();
        // A chip that lacks the memory type answers with zeroes, and allocates from its main memory.
        ask(memory).and_then(|info| if info.total > 0 { Some(info) } else { ask(MemoryType::Hbm) })
    }

    fn allocate_segment(&self, len: u64) -> Outcome<u64> {
        let len = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
        let mut pinned = 0;
        let addr = self.device.run(|api| match self.supply {
            Supply::Segments(memory) => malloc(api, len, memory),
            Supply::Pages { .. } => malloc(api, len, MemoryType::Hbm),
            Supply::Pinned => api.malloc_host(&mut pinned, len).map(|()| pinned),
        });
        addr.map(|addr| addr as u64).map_err(code::allocation_fault)
    }

    fn free_segment(&self, segment: Range) -> Outcome<()> {
        let (api, addr) = (self.device.api, segment.addr as usize);
        // SAFETY: the pool frees each of its segments once, after its work has finished.
        Ok(unsafe { if self.supply == Supply::Pinned { api.free_host(addr) } else { api.free(addr) } }?)
    }

    fn reserve(&self, len: u64) -> Outcome<u64> {
        pages::reserve(self.device, len)
    }

    fn release(&self, reservation: Range) -> Outcome<()> {
        // SAFETY: the pool releases each of its reservations once, when it is empty.
        Ok(unsafe { self.device.api.release(reservation.addr as usize) }?)
    }

    fn map(&self, page: Range) -> Outcome<()> {
        pages::map(self.device, page).map_err(code::allocation_fault)
    }

    fn unmap(&self, page: Range) -> Outcome<()> {
        // SAFETY: the pool unmaps a page only after its work has finished.
        Ok(unsafe { pages::unmap(self.device, page.addr) }?)
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: the pool moves only idle pages whose work has finished.
        unsafe { pages::move_page(self.device, from, to) }
    }

    fn record(&self, stream: Stream) -> Outcome<Fence> {
        Ok(self.fences.record_outside_capture(stream)?)
    }

    fn query(&self, fence: Fence) -> Outcome<bool> {
        Ok(self.fences.query(fence)?)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Outcome<bool> {
        Ok(self.fences.wait(fence, timeout)?)
    }

    fn stream_wait(&self, stream: Stream, fence: Fence) -> Outcome<()> {
        self.fences.stream_wait(stream, fence)
    }

    fn discard(&self, fence: Fence) {
        self.fences.discard(fence);
    }

    fn quiesce(&self) -> Outcome<()> {
        Ok(self.fences.quiesce(self.supply == Supply::Pinned)?)
    }
}

// SAFETY: pinned segments are this process's own until they are freed, and `Fences` takes any stream.
unsafe impl Driver for AclBackend {
    fn name(&self) -> &'static str {
        if self.supply == Supply::Pinned { "acl-pinned" } else { "acl" }
    }

    fn is_host_memory(&self) -> bool {
        self.supply == Supply::Pinned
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
