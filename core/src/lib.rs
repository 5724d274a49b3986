//! The engine of couloir: every policy, and no platform call. It needs neither `std` nor a global
//! allocator, and never reads or writes the device memory that it manages.
//!
//! - [`Placer`] hands out blocks from fixed address ranges, in bounded time.
//! - [`Pool`] adds pages, streams, a budget and a lock, over a [`Backend`] that supplies memory and fences.
//! - [`Arena`] and [`Keyed`] draw on a pool, for blocks that are freed together and blocks that are shared by name.
#![no_std]

// Each group uses only those above it.
mod backend;
mod config;
mod deadline;
mod error;
mod extent;
mod inspector;
mod inventory;
mod lock;
mod placement;
mod private_set;
mod range;
mod stats;
mod table;

mod budget;
mod placer;
mod sibling;
mod streams;

mod pages;
mod platform;

mod pool;

mod arena;
mod handle;
mod heap;
mod keyed;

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
pub use heap::{Heap, HeapStats};
pub use inspector::{Check, Finding, FindingKind, Inspector, Moment, Operand, Site, Story};
pub use inventory::{Entry, Inventory, Restored};
pub use keyed::{KeyInfo, Keyed};
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
pub use lock::Spin;
#[cfg(feature = "critical-section")]
pub use lock::masking::CriticalSection;
pub use placement::Block;
pub use placer::Placer;
pub use platform::{Event, EventKind, Platform, Pressure, Standalone};
pub use pool::{Allocated, Freed, MemoryChange, Pool, Walk};
pub use private_set::PrivateSet;
pub use range::{Range, round_down, round_up};
pub use sibling::Sibling;
pub use stats::Stats;
pub use table::{LentTables, TableSource};

/// What the `couloir` crate builds its `HostHeap` from. It is not public API.
#[doc(hidden)]
pub mod internal {
    #[cfg(target_has_atomic = "ptr")]
    pub use crate::heap::threaded::{
        BadFree, ClassMap, DECAY_PERIOD, Geometry, HeapBackend, HeapPlatform, Kind, ThreadCache,
        ThreadedHeap, move_alignment, move_bytes,
    };
    pub use crate::heap::{allocator, or_null};
}
