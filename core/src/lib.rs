//! The engine of couloir: every policy, and no platform call. It needs neither `std` nor a global
//! allocator, and never reads or writes the device memory that it manages.
//!
//! - [`Placer`] hands out blocks from fixed address ranges, in bounded time.
//! - [`Pool`] adds pages, streams, a budget and a lock, over a [`Backend`] that supplies memory and fences.
//! - [`Arena`] and [`Keyed`] draw on a pool, for blocks that are freed together and blocks that are shared by name.
#![no_std]

mod arena;
mod backend;
mod budget;
mod config;
mod deadline;
mod error;
mod extent;
mod handle;
mod heap;
mod keyed;
mod lock;
mod pages;
mod placement;
mod placer;
mod platform;
mod pool;
mod private_set;
mod range;
mod sibling;
mod stats;
mod streams;
mod table;

pub use arena::{Arena, ArenaBlock, ArenaConfig, ArenaStats, Mark};
pub use backend::{
    Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties, Stream,
};
pub use budget::Budget;
pub use config::{After, Mode, PoolConfig, Request};
pub use deadline::Awaited;
pub use error::{Bytes, Corruption, Error, OutOfMemory, Refusal, Shortage};
pub use extent::{BlockInfo, Extent, ExtentKind};
pub use handle::PoolHandle;
#[doc(hidden)]
pub use heap::parts as heap_parts;
pub use heap::{Heap, HeapLock, HeapStats};
pub use keyed::{KeyInfo, Keyed};
#[cfg(feature = "critical-section")]
pub use lock::masking::CriticalSection;
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub use lock::spin::Spin;
pub use placement::Block;
pub use placer::Placer;
pub use platform::{Event, EventKind, Platform, Standalone};
#[doc(hidden)]
pub use pool::Allocated;
pub use pool::{Pool, Walk};
pub use private_set::PrivateSet;
pub use range::{Range, round_down, round_up};
pub use sibling::Sibling;
pub use stats::Stats;
pub use table::{LentTables, TableSource};
