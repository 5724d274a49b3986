//! The handles to a type's allocators. Each is cheap to clone, and gives errors once its manager is finalized.

mod caching;
mod host;
mod plain;
mod session;

pub use caching::CachingAllocator;
pub use host::HostMemAllocator;
pub(super) use host::HostPlace;
pub use plain::MemoryAllocator;
pub use session::SessionScopeMemAllocator;
pub(super) use session::Sessions;
