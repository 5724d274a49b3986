//! A driver for memory that was got elsewhere: a fixed range, or an embedder's segments.

use std::sync::Arc;

use couloir_core::{Backend, Capabilities, Fault, MemoryKind, Properties, Range, Stream};

use super::Allocator;
use crate::DriverError;
use crate::drivers::{Done, Driver, forward};

/// Offsets in an RDMA pool are multiples of this, as in GraphEngine.
pub(super) const FIXED_ALIGNMENT: u64 = 512;

/// Fences and copies go to `base`, a driver of the same device and type.
pub(super) struct BorrowedMemory {
    pub(super) base: Arc<dyn Driver>,
    /// Without one, the pool is given its range.
    pub(super) segments: Option<Arc<dyn Allocator>>,
}

impl Backend for BorrowedMemory {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let base = self.base.properties();
        let mut properties = Properties::new(MemoryKind::Segments);
        properties.capabilities = base.capabilities & (Capabilities::FENCES | Capabilities::CPU_ACCESS);
        (properties.alignment, properties.tail_padding) = (base.alignment, base.tail_padding);
        if self.segments.is_none() {
            // The whole of the range can be allocated. The padding after it is the base pool's.
            (properties.kind, properties.alignment) = (MemoryKind::Fixed, FIXED_ALIGNMENT);
            properties.tail_padding = 0;
        }
        properties
    }

    fn memory_info(&self) -> Option<couloir_core::MemoryInfo> {
        self.segments.as_ref().and_then(|_| self.base.memory_info())
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        self.segments.as_ref().ok_or(Fault::Unsupported)?.malloc(len).ok_or(Fault::Exhausted)
    }

    fn free_segment(&self, segment: Range) -> Done {
        // SAFETY: the pool frees each of its segments once, after its work has finished.
        unsafe { self.segments.as_ref().ok_or(Fault::Unsupported)?.free(segment.addr, segment.len) };
        Ok(())
    }

    forward!(base: fences);
}

// SAFETY: the memory is of the base driver's kind and for this pool alone, as `Allocator` and `Pool::add_range`
// demand. The fence calls are the base driver's.
unsafe impl Driver for BorrowedMemory {
    forward! { base: name() -> &'static str; is_host_memory() -> bool; survives_fork() -> bool; }

    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.read(addr, bytes) }
    }

    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.write(addr, bytes) }
    }

    unsafe fn fill(&self, range: Range, byte: u8) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.fill(range, byte) }
    }

    unsafe fn fill_on(&self, range: Range, byte: u8, stream: Stream) -> Done {
        // SAFETY: passed on from the caller.
        unsafe { self.base.fill_on(range, byte, stream) }
    }

    unsafe fn scan(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.base.scan(range, visit) }
    }
}
