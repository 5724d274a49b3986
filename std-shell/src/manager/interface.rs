//! The eight calls that GraphEngine's embedders make.

use super::{MemManager, MemType, MemoryAllocator, Result};

/// GraphEngine's `MemoryManager` interface. [`MemManager`] implements it; code that takes the trait can be given
/// a stand-in.
pub trait MemoryManager: Send + Sync {
    /// Allocates a block on `device`. `purpose` is what [usage](MemManager::usage) lists it under.
    fn malloc_memory(&self, memory: MemType, purpose: &str, size: u64, device: u32) -> Result<u64>;

    /// Frees a block from [`malloc_memory`](Self::malloc_memory), whose work must have finished.
    fn free_memory(&self, memory: MemType, addr: u64, device: u32) -> Result<()>;

    /// Counts one more user of `key`, allocating its block if the key is new to this type and device. A known key
    /// is refused if `size` is larger than its block.
    fn malloc_keyed(&self, memory: MemType, purpose: &str, key: &[u8], size: u64, device: u32)
    -> Result<u64>;

    /// Counts one user of `key` fewer. The last one frees the block.
    fn free_keyed(&self, memory: MemType, key: &[u8], device: u32) -> Result<()>;

    /// The address of the block under `key`. The count does not change.
    fn get_memory_addr(&self, memory: MemType, key: &[u8], device: u32) -> Result<u64>;

    /// For [`MemType::RDMA_HBM`], the base of the device's RDMA pool. For any other type, the address under `key`.
    fn get_memory_base(&self, memory: MemType, key: &[u8], device: u32) -> Result<u64>;

    /// Allocates from the RDMA pool. Free the block through [`MemManager::rdma_pool_instance`].
    fn get_rdma_pool_memory(&self, memory: MemType, size: u64, device: u32) -> Result<u64>;

    /// Allocates ordinary host memory. Free it through [`MemManager::host_mem_instance`].
    fn get_host_pool_memory(&self, memory: MemType, size: u64) -> Result<u64>;
}

impl MemoryManager for MemManager {
    #[inline]
    fn malloc_memory(&self, memory: MemType, purpose: &str, size: u64, device: u32) -> Result<u64> {
        self.handle(memory, device)?.malloc(purpose, size.into(), device)
    }

    #[inline]
    fn free_memory(&self, memory: MemType, addr: u64, device: u32) -> Result<()> {
        self.handle(memory, device)?.free(addr, crate::After::OwnStream, device)
    }

    fn malloc_keyed(
        &self,
        memory: MemType,
        purpose: &str,
        key: &[u8],
        size: u64,
        device: u32,
    ) -> Result<u64> {
        Ok(MemoryAllocator(self.handle(memory, device)?).malloc_keyed(purpose, key, size, device)?.addr())
    }

    fn free_keyed(&self, memory: MemType, key: &[u8], device: u32) -> Result<()> {
        MemoryAllocator(self.handle(memory, device)?).free_keyed(key, device).map(drop)
    }

    fn get_memory_addr(&self, memory: MemType, key: &[u8], device: u32) -> Result<u64> {
        Ok(MemoryAllocator(self.handle(memory, device)?).get_keyed(key, device)?.addr())
    }

    fn get_memory_base(&self, memory: MemType, key: &[u8], device: u32) -> Result<u64> {
        match memory {
            MemType::RDMA_HBM => Ok(self.rdma_pool_instance(memory)?.range(device)?.addr),
            _ => self.get_memory_addr(memory, key, device),
        }
    }

    fn get_rdma_pool_memory(&self, memory: MemType, size: u64, device: u32) -> Result<u64> {
        self.rdma_pool_on(memory, device)?.malloc(size, device)
    }

    fn get_host_pool_memory(&self, memory: MemType, size: u64) -> Result<u64> {
        self.host_mem_instance(memory)?.malloc(size)
    }
}
