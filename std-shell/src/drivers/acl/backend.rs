//! ACL as a pool's backend: device pages, device segments, or pinned host segments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use couloir_core::{
    Backend, Capabilities, Fault, MemoryInfo, MemoryKind, MoveFault, Properties, Range, Refusal, Stream,
};

use super::api::{Api, Direction};
use super::backup::{Copies, PinnedBackup};
use super::captures::beside_captures;
use super::card::{Card, MemoryType, is_capturing};
use super::fences::{Fences, queue_failed};
use super::pages::Stranded;
use super::runtime::Runtime;
use super::sharing::exports::{Calls, ProcessId};
use super::sharing::message::Memory;
use super::{aliasing, code, introduction};
use crate::drivers::{Backup, Done, Driver, fill_from_host, forward, scan_from_host};
use crate::logging::say;
use crate::os::lock::Mutex;
use crate::{Config, DriverError, DriverErrorKind, Error};

/// Kernels may touch this many bytes past a block's end.
pub(crate) const TAIL: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AclMemory {
    Pages { size: u64, may_alias: bool },
    Segments(MemoryType),
    Pinned,
}

pub(crate) struct AclBackend {
    pub(crate) runtime: Runtime,
    pub(crate) device: &'static Card,
    memory: AclMemory,
    has_p2p_pages: bool,
    fences: Fences,
    copies: Arc<Copies>,
    stranded: Stranded,
    /// The lengths of the pool's reservations or segments, by address, in case it fails to close.
    regions: Mutex<BTreeMap<u64, u64>>,
}

impl AclBackend {
    /// Pinned memory is for every device, and is allocated under the context of `device`.
    pub(crate) fn new(
        runtime: Runtime,
        device: u32,
        memory: AclMemory,
        config: &Config,
    ) -> Result<Self, Error> {
        let mut fences = Fences::new(runtime, device, memory == AclMemory::Pinned)?;
        let timeout = config.timeout;
        (fences.timeout, fences.is_for_framework) = (timeout, config.undeclared_uses);
        let (device, (stranded, regions)) = (runtime.device(device)?, Default::default());
        let (copies, has_p2p_pages) = (Copies::new(device, timeout), config.p2p_pages);
        Ok(Self { runtime, device, memory, has_p2p_pages, fences, copies, stranded, regions })
    }

    /// Main memory: pages, or segments if the driver says that it has no virtual memory.
    pub(crate) fn paged(runtime: Runtime, device: u32, config: &Config) -> Result<Self, Error> {
        let mut backend = Self::new(runtime, device, AclMemory::Segments(MemoryType::Hbm), config)?;
        let probed = backend.device.pages.probe();
        match probed {
            Ok(size) => {
                // A trial that cannot be made now is made before the first alias.
                let verdict = || aliasing::verdict(backend.device, size);
                let may_alias = config.stitch != Some(false) && verdict().is_none_or(Result::is_ok);
                backend.memory = AclMemory::Pages { size, may_alias };
            }
            Err(error) if error.kind != DriverErrorKind::Unsupported => return Err(error.into()),
            Err(_) => {}
        }
        if !backend.device.is_introduced.swap(true, Relaxed) {
            introduction::log(runtime, backend.device, &probed, config);
        }
        Ok(backend)
    }

    /// Exports the pages or the segment under `range`, and returns them with the address at which they start.
    ///
    /// # Safety
    /// `range` must lie in a block that stays allocated during the call.
    pub(crate) unsafe fn export(&self, range: Range, to: &[ProcessId]) -> Result<(u64, Memory), Error> {
        let (exports, run) = (&self.device.pages.exports, &|calls: &mut Calls| self.device.run(calls));
        match self.memory {
            AclMemory::Pages { .. } => {
                let (start, pages) = self.device.pages.under(range);
                // SAFETY: the pages under a live block stay.
                Ok((start, unsafe { exports.pages(&pages, to, run) }?))
            }
            AclMemory::Segments(_) => {
                let around =
                    self.regions.lock().range(..=range.addr).next_back().map(|(&addr, &len)| (addr, len));
                let (addr, len) = around.ok_or(Refusal::ForeignAddress(range.addr))?;
                // SAFETY: so does its segment, of which the older call allocates all but the tail.
                Ok((addr, unsafe { exports.segment(Range::new(addr, len - TAIL), to, run) }?))
            }
            AclMemory::Pinned => Err(Refusal::Unsupported("exporting pinned host memory").into()),
        }
    }

    /// Calls `take`, and once more if the device is full and memory that was refused earlier can now be freed.
    fn take_memory<T>(&self, take: impl Fn() -> Result<T, DriverError>) -> Done<T> {
        match take() {
            Err(error) if error.kind == DriverErrorKind::OutOfMemory && self.device.refused.retry_some() => {
                take()
            }
            result => result,
        }
        .map_err(code::allocation_fault)
    }

    fn add_region(&self, addr: u64, len: u64) -> u64 {
        self.regions.lock().insert(addr, len);
        addr
    }

    fn return_region(&self, region: Range) -> Done {
        // It leaves the list first, since another thread may be given its address at once.
        self.regions.lock().remove(&region.addr);
        // SAFETY: the pool returns each of its regions once, after its work has finished.
        let returned = unsafe { release_region(self.device, self.memory, region) };
        Ok(returned.inspect_err(|_| _ = self.add_region(region.addr, region.len))?)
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

/// # Safety
/// The region must be the caller's, and nothing may use it any more.
unsafe fn release_region(device: &'static Card, memory: AclMemory, region: Range) -> Result<(), DriverError> {
    // SAFETY: passed on from the caller.
    unsafe {
        match memory {
            AclMemory::Pages { .. } => device.pages.release_with_pages(region),
            AclMemory::Segments(_) => {
                device.pages.exports.close_segment(region.addr, &|calls| device.run(calls))?;
                device.api.free(region.addr as usize)
            }
            // On a thread with no context, the call would open the default device.
            AclMemory::Pinned => device.run(|api| api.free_host(region.addr as usize)),
        }
    }
}

/// Leaves to the device whatever a pool that failed to close still holds.
impl Drop for AclBackend {
    fn drop(&mut self) {
        let (runtime, device, memory) = (self.runtime, self.device, self.memory);
        if device.api.is_forked() {
            return;
        }
        device.refused.retry_some();
        let mut regions = std::mem::take(self.regions.get_mut());
        if regions.is_empty() {
            return;
        }
        let why = code::error("closing a pool", code::FAILURE, "its memory was not given back");
        device.unfinished.keep(&why, move || {
            // The pool may have failed to wait for its work, which a peer's streams may have too.
            for device in runtime.devices().iter().filter(|device| device.is_open()) {
                if device.has_hidden_work.load(Relaxed) {
                    return Err(code::timed_out("aclrtSynchronizeDeviceWithTimeout"));
                }
                device.synchronize(Duration::ZERO)?;
            }
            while let Some((&addr, &len)) = regions.first_key_value() {
                // SAFETY: the pool is gone, and all work has finished.
                unsafe { release_region(device, memory, Range::new(addr, len)) }?;
                regions.pop_first();
            }
            Ok(())
        });
    }
}

fn malloc(api: &Api, len: usize, memory: MemoryType) -> Result<usize, DriverError> {
    let mut addr = 0;
    match api.malloc_exact(&mut addr, len, memory.policy()) {
        // The older call adds a tail of its own, which would spill into one more huge page.
        Err(error) if error.kind == DriverErrorKind::Unsupported => {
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
        properties.capabilities |= Capabilities::SHARED;
        match self.memory {
            AclMemory::Pages { size, may_alias } => {
                properties.kind = MemoryKind::Pages;
                properties.capabilities |= Capabilities::MOVE;
                properties.capabilities.set(Capabilities::ALIAS, may_alias);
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
        (self.memory != AclMemory::Pinned).then(|| self.device.memory_info().ok()).flatten()
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        let size = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
        let allocate = |api: &Api| match self.memory {
            AclMemory::Segments(memory) => malloc(api, size, memory),
            AclMemory::Pages { .. } => malloc(api, size, MemoryType::Hbm),
            AclMemory::Pinned => {
                let mut addr = 0;
                api.malloc_host(&mut addr, size).map(|()| addr)
            }
        };
        self.take_memory(|| self.device.run(allocate)).map(|addr| self.add_region(addr as u64, len))
    }

    fn free_segment(&self, segment: Range) -> Done {
        self.return_region(segment)
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        self.device.pages.reserve(len).map(|addr| self.add_region(addr, len))
    }

    fn release(&self, reservation: Range) -> Done {
        self.return_region(reservation)
    }

    fn is_short_of_addresses(&self) -> bool {
        self.device.api.addresses.is_short()
    }

    fn map(&self, page: Range) -> Done {
        self.take_memory(|| self.device.pages.map(page, self.has_p2p_pages, &self.stranded))
    }

    fn unmap(&self, page: Range) -> Done {
        self.copies.settle()?;
        // SAFETY: the pool unmaps a page only after its work has finished.
        let unmap = || unsafe { self.device.pages.unmap(page.addr, &self.stranded) };
        Ok(match unmap() {
            Err(error) if error.kind == DriverErrorKind::Busy => {
                self.device.recycle_copies();
                unmap()
            }
            result => result,
        }?)
    }

    fn alias(&self, page: Range, to: u64) -> Done {
        let AclMemory::Pages { size, may_alias: true } = self.memory else { return Err(Fault::Unsupported) };
        match aliasing::verdict(self.device, size) {
            Some(Ok(())) => self.device.pages.alias(page, to).map_err(code::allocation_fault),
            Some(Err(_)) => Err(Fault::Unsupported),
            None => Err(Fault::Exhausted),
        }
    }

    fn unalias(&self, alias: Range) -> Done {
        self.unmap(alias)
    }

    fn release_stranded(&self) -> u64 {
        self.device.refused.retry_some();
        self.stranded.load(Relaxed)
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        self.copies.settle().map_err(|error| MoveFault::new(Fault::Failed(error), false))?;
        // SAFETY: the pool moves only idle pages whose work has finished.
        let move_page = || unsafe { self.device.pages.move_page(from, to, &self.stranded) };
        match move_page() {
            Err(MoveFault { fault: Fault::Failed(error), .. }) if error.kind == DriverErrorKind::Busy => {
                self.device.recycle_copies();
                move_page()
            }
            result => result,
        }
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

    unsafe fn fill(&self, range: Range, byte: u8) -> Result<(), DriverError> {
        let (addr, len) = (range.addr as usize, range.len as usize);
        // SAFETY: passed on from the caller.
        unsafe {
            if self.is_host_memory() {
                return fill_from_host(self, range, byte);
            }
            self.device.run(|api| beside_captures(api, || api.fill(addr, len, byte.into(), len)))
        }
    }

    unsafe fn fill_on(&self, range: Range, byte: u8, stream: Stream) -> Done {
        let (addr, len) = (range.addr as usize, range.len as usize);
        let raw = self.runtime.find_stream(self.device, stream)?;
        let raw = raw.filter(|raw| !self.is_host_memory() && raw.context.device.id == self.device.id);
        let raw = raw.ok_or(Fault::Unsupported)?;
        // SAFETY: passed on from the caller.
        let in_framework =
            self.fences.framework_queue().map(|queue| unsafe { queue.fill(raw.handle, range, byte) });
        if in_framework.unwrap_or(Some(false)).ok_or_else(queue_failed)? {
            return Ok(());
        }
        // SAFETY: `run` keeps the stream alive, and the caller vouches for the range. A graph must not get the fill.
        let queue = |api: &Api, stream| unsafe {
            (!is_capturing(api, stream)?)
                .then(|| api.fill_async(addr, len, byte.into(), len, stream))
                .transpose()
        };
        raw.run(queue)?.flatten().ok_or(Fault::Unsupported)
    }

    unsafe fn scan(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        beside_captures(self.device.api, || unsafe { scan_from_host(self, range, visit) })
    }

    fn backup(&self, len: u64) -> Option<Box<dyn Backup>> {
        let pinned = PinnedBackup::new(&self.copies, len);
        let pinned = pinned.inspect_err(|error| say!(Warn, "a pool is saved to ordinary memory: {error}"));
        Some(Box::new(pinned.ok()?))
    }
}
