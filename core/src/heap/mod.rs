//! Heaps: memory that the CPU touches, handed out by pointer and freed with its layout.
//!
//! ```text
//!                 warm call            batches of slots    slabs and large blocks
//!  Heap           one cache         →  slabs            →  a placer over lent regions
//!  ThreadedHeap   a cache a thread  →  slabs in shards  →  a pool over the OS
//! ```

pub mod allocator;
mod cache;
mod classes;
mod ledger;
mod lock;
mod locked;
mod slab;
mod stash;
mod state;
mod threaded;

use core::ptr::{NonNull, null_mut};

#[cfg(feature = "critical-section")]
pub use lock::CriticalSection;
pub use lock::HeapLock;
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub use lock::Spin;
pub use locked::Heap;
pub use state::HeapStats;

/// What the `couloir` crate builds its `HostHeap` from. It is not public API.
pub mod parts {
    pub use super::threaded::{Geometry, HeapBackend, ThreadCache, ThreadedHeap};
    pub use super::{allocator, or_null};
}

/// A block as [`GlobalAlloc`](core::alloc::GlobalAlloc) returns it.
#[inline(always)]
pub fn or_null(block: Option<NonNull<u8>>) -> *mut u8 {
    block.map_or(null_mut(), NonNull::as_ptr)
}
