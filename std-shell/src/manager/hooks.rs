//! The traits that an embedder implements.

use std::sync::Arc;

use super::{MemType, Result};
use crate::DriverError;

/// An embedder's hooks into a manager's life, and its own source of memory. A hook that calls back to initialize,
/// finalize or open something in the manager is refused as busy.
#[allow(unused_variables)]
pub trait AllocatorManager: Send + Sync {
    /// Called before `types` can be used. An error fails the call that caused it.
    fn initialize(&self, types: &[MemType]) -> Result<(), DriverError> {
        Ok(())
    }

    /// Called once for each type and device, when it is first used. The plain, keyed, caching and session
    /// allocators then draw on the allocator, and so does the RDMA pool. `None` leaves them on the driver.
    fn create_allocator(&self, device: u32, memory: MemType) -> Option<Arc<dyn Allocator>> {
        None
    }

    /// Called after the device's idle memory has gone back to its allocators.
    fn release_resource(&self, device: u32) {}

    /// Called last, when the manager is finalized.
    fn finalize(&self) {}
}

/// A source of segments, each a multiple of 2 MiB, which the manager cuts into blocks.
///
/// # Safety
///
/// A segment must be memory of the device and type that the allocator was made for, which nothing else uses until
/// it is freed, even after [`AllocatorManager::finalize`]. Memory that the CPU can touch must be initialised.
pub unsafe trait Allocator: Send + Sync {
    /// The address of `size` bytes, or `None` if there is no room.
    fn malloc(&self, size: u64) -> Option<u64>;

    /// Takes back a segment whose work has finished.
    ///
    /// # Safety
    ///
    /// The segment must come from this allocator's `malloc`, and is not used again.
    unsafe fn free(&self, addr: u64, size: u64);
}
