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
mod large_cache;
mod locked;
#[cfg(feature = "check")]
mod marks;
#[cfg(feature = "check")]
mod misuse;
mod runs;
mod self_hosted;
mod slab;
mod slab_policy;
mod state;
mod table_block;
#[cfg(target_has_atomic = "ptr")]
mod threaded;

use core::ptr::{NonNull, null_mut};

pub use locked::{Heap, HeapLock};
pub use state::HeapStats;

/// What the `couloir` crate builds its `HostHeap` from. It is not public API.
pub mod parts {
    #[cfg(target_has_atomic = "ptr")]
    pub use super::threaded::{
        ClassMap, DECAY_PERIOD, Geometry, HeapBackend, Kind, ThreadCache, ThreadedHeap, move_alignment,
        move_bytes,
    };
    pub use super::{allocator, or_null};
}

/// A block as [`GlobalAlloc`](core::alloc::GlobalAlloc) returns it.
#[inline(always)]
pub fn or_null(block: Option<NonNull<u8>>) -> *mut u8 {
    block.map_or(null_mut(), NonNull::as_ptr)
}
