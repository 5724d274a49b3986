//! GMem as a pool's backend. A page is backed by being touched and dropped by an eager free; it cannot move.

use std::ptr;
use std::time::Duration;

use couloir_core::{Backend, Capabilities, Fault, Fence, MemoryKind, Properties, Range, Stream};

use super::{Adapter, PAGE_SIZE};
use crate::acl::{Fences, Runtime, TAIL};
use crate::{Config, Driver, DriverError, Error, Pool, Result};

struct GmemBackend {
    adapter: Adapter,
    /// Absent where ACL is not installed, so that no stream can exist.
    fences: Option<Fences>,
}

/// A pool on GMem, for a `config` that has been resolved.
pub(crate) fn open_pool(config: &Config) -> Result<Pool> {
    let adapter = Adapter::open(config.gmem_lib.clone())?;
    let fences = match Runtime::for_config(config) {
        Ok(runtime) => {
            Some(Fences::new(runtime, config.device.map_or_else(|| runtime.current_device(), Ok)?)?)
        }
        Err(Error::Load(error)) if !error.is_installed() => None,
        Err(error) => return Err(error),
    };
    Pool::with_driver(GmemBackend { adapter, fences }, config)
}

type Outcome<T> = Result<T, Fault<DriverError>>;

fn fault(error: Error) -> Fault<DriverError> {
    match error {
        Error::Driver(error) if error.call != "mmap" || error.code != libc::ENOMEM.into() => {
            Fault::Failed(error)
        }
        // The pool's other calls are valid, so only a size can have been refused.
        _ => Fault::Exhausted,
    }
}

impl GmemBackend {
    fn fences(&self) -> Outcome<&Fences> {
        self.fences.as_ref().ok_or(Fault::Unsupported)
    }
}

impl Backend for GmemBackend {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        properties.capabilities = Capabilities::RUNS;
        properties.capabilities.set(Capabilities::FENCES | Capabilities::STREAM_WAIT, self.fences.is_some());
        properties.page_size = PAGE_SIZE;
        properties.tail_padding = TAIL;
        properties
    }

    fn reserve(&self, len: u64) -> Outcome<u64> {
        self.adapter.allocate(len).map(|mapping| mapping.into_raw().addr).map_err(fault)
    }

    fn release(&self, reservation: Range) -> Outcome<()> {
        // SAFETY: the pool releases each of its reservations once, when it is empty.
        unsafe { self.adapter.unmap(reservation.addr, reservation.len) }.map_err(fault)
    }

    fn map(&self, _: Range) -> Outcome<()> {
        Ok(())
    }

    fn unmap(&self, pages: Range) -> Outcome<()> {
        // SAFETY: the pool gives pages back only after their work has finished.
        unsafe { self.adapter.eager_free(pages.addr, pages.len) }.map(drop).map_err(fault)
    }

    fn record(&self, stream: Stream) -> Outcome<Fence> {
        Ok(self.fences()?.record_outside_capture(stream)?)
    }

    fn query(&self, fence: Fence) -> Outcome<bool> {
        Ok(self.fences()?.query(fence)?)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Outcome<bool> {
        Ok(self.fences()?.wait(fence, timeout)?)
    }

    fn stream_wait(&self, stream: Stream, fence: Fence) -> Outcome<()> {
        self.fences()?.stream_wait(stream, fence)
    }

    fn discard(&self, fence: Fence) {
        self.fences.iter().for_each(|fences| fences.discard(fence));
    }

    fn quiesce(&self) -> Outcome<()> {
        Ok(self.fences.iter().try_for_each(|fences| fences.quiesce(true))?)
    }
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
