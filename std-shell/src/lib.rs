//! A memory manager for Huawei Ascend accelerators and their hosts.
//!
//! A [`Pool`] caches memory from a device or from the host. Wherever the driver has virtual memory, an allocation
//! succeeds if the pages that live blocks touch fit. Policy lives in [`couloir_core`], which needs no `std`.

#[cfg(not(target_os = "linux"))]
compile_error!("couloir needs Linux; couloir-core builds anywhere");

#[cfg(feature = "acl")]
pub mod acl;
mod budget;
mod config;
mod driver;
mod error;
mod fork;
#[cfg(feature = "gmem")]
pub mod gmem;
mod heap;
mod host;
#[cfg(feature = "acl")]
mod library;
pub mod manager;
mod pool;
mod record;
mod session;
mod size;
mod snapshot;
mod sync;

pub use budget::Budget;
pub use config::{BackendKind, Config};
pub use couloir_core::{
    After, ArenaConfig, ArenaStats, Block, BlockInfo, Corruption, Extent, ExtentKind, KeyInfo, Mark, Mode,
    OutOfMemory, PrivateSet, Range, Refusal, Request, Shortage, Stats, Stream, round_down, round_up,
};
pub use error::{DriverError, Error, Result};
pub use heap::{HostHeap, HostHeapStats};
#[cfg(feature = "acl")]
pub use library::LoadError;
pub use pool::{Buffer, Contents, Pin, Pool, Slice, SliceMut};
pub use session::{Arena, BlockMut, HostArena, Keyed};
pub use size::{ParseSizeError, format_size, parse_size};

pub(crate) use crate::driver::Driver;

/// What it takes to put a [`Pool`] on memory of your own.
pub mod backend {
    pub use couloir_core::{
        Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties,
    };

    pub use crate::driver::Driver;
}
