//! Heaps: memory that the CPU touches, handed out by pointer and freed with its layout.
//!
//! ```text
//!                 warm call            batches of slots    slabs and large blocks
//!  Heap           one cache         →  slabs            →  a placer over lent regions
//!  ThreadedHeap   a cache a thread  →  slabs in shards  →  a pool over the OS
//! ```
//!
//! The first is in `region/`, for firmware, and the second in `threaded/`, for hosts. The files here serve both.

mod classes;
mod slab;

pub mod allocator;

mod region;
#[cfg(target_has_atomic = "ptr")]
pub(crate) mod threaded;

use core::ptr::{NonNull, null_mut};

pub use region::{Heap, HeapStats};

/// A block as [`GlobalAlloc`](core::alloc::GlobalAlloc) returns it.
#[inline(always)]
pub fn or_null(block: Option<NonNull<u8>>) -> *mut u8 {
    block.map_or(null_mut(), NonNull::as_ptr)
}
