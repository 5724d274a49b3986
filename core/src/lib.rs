//! The engine of couloir: every policy, and no platform call. It needs neither `std` nor a global
//! allocator, and never reads or writes the device memory that it manages.
//!
//! - [`Placer`] hands out blocks from fixed address ranges, in bounded time.
//! - A [`Backend`] supplies memory and fences.
#![no_std]

mod backend;
mod error;
mod heap;
mod placement;
mod range;
mod table;

pub use backend::{
    Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties, Stream,
};
pub use error::{Bytes, Corruption, Error, OutOfMemory, Refusal, Shortage};
#[cfg(feature = "critical-section")]
pub use heap::CriticalSection;
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub use heap::Spin;
#[doc(hidden)]
pub use heap::parts as heap_parts;
pub use heap::{Heap, HeapLock, HeapStats};
pub use placement::{Block, Extent, ExtentKind, Placer};
pub use range::{Range, round_down, round_up};
pub use table::{LentTables, TableSource};
