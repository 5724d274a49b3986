//! A driver for memory that was got elsewhere: a fixed range, or an embedder's segments.

use std::sync::Arc;
use std::time::Duration;

use couloir_core::{Backend, Capabilities, Fault, Fence, MemoryKind, Properties, Range, Stream};

use super::Allocator;
use crate::{Driver, DriverError, Pool};

/// Offsets in an RDMA pool are multiples of this, as in GraphEngine.
pub(super) const FIXED_ALIGNMENT: u64 = 512;

/// Fences and copies go to the driver of `base`, a pool of the same device and type.
pub(super) struct Overlay {
    pub(super) base: Pool,
    /// Without one, the pool is given its range.
    pub(super) segments: Option<Arc<dyn Allocator>>,
}

type Outcome<T = ()> = Result<T, Fault<DriverError>>;

impl Backend for Overlay {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let base = self.base.properties();
        let mut properties = Properties::new(MemoryKind::Segments);
        properties.capabilities =
            base.capabilities & (Capabilities::FENCES | Capabilities::STREAM_WAIT | Capabilities::CPU_ACCESS);
        (properties.alignment, properties.tail_padding) = (base.alignment, base.tail_padding);
        if self.segments.is_none() {
            // The whole of the range can be allocated. The padding after it is the base pool's.
            (properties.kind, properties.alignment) = (MemoryKind::Fixed, FIXED_ALIGNMENT);
            properties.tail_padding = 0;
        }
        properties
    }

    fn memory_info(&self) -> Option<couloir_core::MemoryInfo> {
        self.segments.as_ref().and_then(|_| self.base.driver().memory_info())
    }

    fn allocate_segment(&self, len: u64) -> Outcome<u64> {
        self.segments.as_ref().ok_or(Fault::Unsupported)?.malloc(len).ok_or(Fault::Exhausted)
    }

    fn free_segment(&self, segment: Range) -> Outcome {
        // SAFETY: the pool frees each of its segments once, after its work has finished.
        unsafe { self.segments.as_ref().ok_or(Fault::Unsupported)?.free(segment.addr, segment.len) };
        Ok(())
    }

    fn record(&self, stream: Stream) -> Outcome<Fence> {
        self.base.driver().record(stream)
    }

    fn query(&self, fence: Fence) -> Outcome<bool> {
        self.base.driver().query(fence)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Outcome<bool> {
        self.base.driver().wait(fence, timeout)
    }

    fn stream_wait(&self, stream: Stream, fence: Fence) -> Outcome {
        self.base.driver().stream_wait(stream, fence)
    }

    fn discard(&self, fence: Fence) {
        self.base.driver().discard(fence);
    }

    fn quiesce(&self) -> Outcome {
        self.base.driver().quiesce()
    }
}

// SAFETY: the memory is of the base driver's kind and for this pool alone, as `Allocator` and `Pool::add_range`
// demand. The fence calls are the base driver's.
unsafe impl Driver for Overlay {
    fn name(&self) -> &'static str {
        self.base.backend_name()
    }

    fn is_host_memory(&self) -> bool {
        self.base.is_host_memory()
    }

    fn survives_fork(&self) -> bool {
        self.base.driver().survives_fork()
    }

    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.driver().read(addr, bytes) }
    }

    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.driver().write(addr, bytes) }
    }
}
