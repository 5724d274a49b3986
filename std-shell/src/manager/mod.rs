//! For porting: GraphEngine's `MemManager`, with keyed memory, sessions, the RDMA pool and shared host variables.
//!
//! ```
//! use couloir::manager::{MemManager, MemType, MemoryManager};
//!
//! let manager = MemManager::instance();
//! manager.initialize(&[MemType::HBM])?;
//! let weights = manager.malloc_keyed(MemType::HBM, "weights", b"bert", 64 << 20, 0)?;
//! assert_eq!(manager.get_memory_addr(MemType::HBM, b"bert", 0)?, weights);
//!
//! manager.session_scope_mem_instance(MemType::HBM)?.malloc(4096, 7, 0)?;
//! manager.free_session_memory(7, 0)?;
//!
//! let report = manager.finalize()?;
//! assert_eq!(report.live.by_purpose()["weights"], 64 << 20);
//! # Ok::<(), couloir::manager::Error>(())
//! ```

mod allocators;
mod borrowed;
mod error;
#[cfg(feature = "hccl")]
mod hccl;
mod hooks;
mod instance;
mod interface;
mod kind;
mod mem_manager;
mod pools;
mod register;
mod sessions;
mod teardown;
mod transport;
mod types;
mod usage;
mod variables;

pub use allocators::{
    CachingAllocator, HostMemAllocator, MemoryAllocator, RdmaPoolAllocator, SessionScopeMemAllocator,
};
pub use error::{Error, OutOfMemory, Result};
#[cfg(feature = "hccl")]
pub use hccl::find_hccl;
pub use hooks::{Allocator, AllocatorManager};
pub use interface::MemoryManager;
pub use mem_manager::{ManagerConfig, MemManager};
pub use teardown::Finalized;
pub use transport::{Region, Transport};
pub use types::{MemStorageType, MemType};
pub use usage::{Holding, Owner, Usage};
pub use variables::{DataType, TensorInfo, Variable, VariableOptions};
