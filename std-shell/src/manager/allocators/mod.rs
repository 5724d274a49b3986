//! The handles to a type's allocators. Each is cheap to clone, and gives errors once its manager is finalized.

mod caching;
mod host;
mod plain;
mod rdma;
mod session;

pub use caching::CachingAllocator;
pub use host::HostMemAllocator;
pub use plain::MemoryAllocator;
pub use rdma::RdmaPoolAllocator;
pub use session::SessionScopeMemAllocator;
