//! GMem as a pool's backend. A page is backed by being touched and dropped by an eager free; it cannot move.

use std::ptr;

use couloir_core::{Backend, Capabilities, Fault, MemoryKind, Properties, Range};

use super::adapter::{Adapter, PAGE_SIZE};
use crate::drivers::acl::{backend::TAIL, fences::Fences, runtime::Runtime};
use crate::drivers::host::HostBackend;
use crate::drivers::{Done, Driver, forward};
use crate::{DriverError, Error, Result};

pub(crate) struct GmemBackend {
    adapter: Adapter,
    fences: Box<dyn Backend<Error = DriverError> + Send + Sync>,
}

impl GmemBackend {
    /// Where ACL is not installed there is no `runtime`, and no stream can exist.
    pub(crate) fn new(adapter: Adapter, runtime: Option<Runtime>, device: u32) -> Result<Self> {
        let fences = runtime.map(|runtime| Fences::new(runtime, device, true)).transpose()?;
        Ok(Self { adapter, fences: fences.map_or(Box::new(HostBackend::fixed()), |fences| Box::new(fences)) })
    }
}

fn fault(error: Error) -> Fault<DriverError> {
    match error {
        Error::Driver(error) if error.kind != crate::DriverErrorKind::OutOfMemory => Fault::Failed(error),
        // The pool's other calls are valid, so only a size can have been refused.
        _ => Fault::Exhausted,
    }
}

impl Backend for GmemBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.capabilities = Capabilities::RUNS | self.fences.properties().capabilities;
        properties.page_size = PAGE_SIZE;
        properties.tail_padding = TAIL;
        properties
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        self.adapter.allocate(len).map(|mapping| mapping.into_raw().addr).map_err(fault)
    }

    fn release(&self, reservation: Range) -> Done {
        // SAFETY: the pool releases each of its reservations once, when it is empty.
        unsafe { self.adapter.unmap(reservation.addr, reservation.len) }.map_err(fault)
    }

    fn map(&self, _: Range) -> Done {
        Ok(())
    }

    fn unmap(&self, pages: Range) -> Done {
        // SAFETY: the pool gives pages back only after their work has finished.
        unsafe { self.adapter.eager_free(pages.addr, pages.len) }.map(drop).map_err(fault)
    }

    forward!(fences: fences);
}

// SAFETY: `Fences` takes any stream. The pool treats the memory as a device's, so that a stream reuses its own
// holes at once, and lends no slices of it.
unsafe impl Driver for GmemBackend {
    fn name(&self) -> &'static str {
        "gmem"
    }

    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        // SAFETY: the CPU can reach GMem, and the caller vouches for the range.
        unsafe { ptr::copy(ptr::with_exposed_provenance(addr as usize), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        // SAFETY: as for `read`.
        unsafe { ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(addr as usize), bytes.len()) };
        Ok(())
    }
}
