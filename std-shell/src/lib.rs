//! A memory manager for Huawei Ascend accelerators and their hosts.
//!
//! Wherever the driver has virtual memory, an allocation succeeds if the pages that live blocks touch fit.
//!
//! ```
//! let pool = couloir::Pool::open(&couloir::Config::default())?; // Ascend if it is there, otherwise the host.
//! pool.buffer(64 << 20)?.write(0, b"weights")?; // A buffer is freed on drop, in stream order.
//! pool.trim(0)?; // Idle memory goes back to the driver.
//! assert_eq!(pool.stats().held_bytes, 0);
//! # Ok::<(), couloir::Error>(())
//! ```
//!
//! Most programs need only those calls. A [`Request`] names a stream, and a [`Config`] sets a limit. Beyond that:
//! [`Arena`] frees many blocks together, [`Keyed`] shares blocks by name, [`HostHeap`] is a global allocator, and
//! `acl::Ascend` has several devices, typed buffers and copies.
//!
//! **For porting only:** [`manager`], `gmem::Adapter`, `acl::DeviceAllocator` and `acl::Lender` have the shapes of
//! GraphEngine's, MindSpore's and ACL's own interfaces. Policy lives in [`couloir_core`], which needs no `std`.

#[cfg(feature = "acl")]
pub mod acl;
mod budget;
mod config;
mod devices;
mod driver;
mod drivers;
mod error;
#[cfg(feature = "gmem")]
pub mod gmem;
mod heap;
mod host_memory;
#[cfg(feature = "acl")]
mod library;
pub mod manager;
mod os;
mod pool;
mod record;
mod session;
mod size;
mod snapshot;

pub use budget::Budget;
pub use config::{BackendKind, Config};
pub use couloir_core::{
    After, ArenaConfig, ArenaStats, Block, BlockInfo, Corruption, Extent, ExtentKind, KeyInfo, Mark, Mode,
    OutOfMemory, PrivateSet, Range, Refusal, Request, Shortage, Stats, Stream, round_down, round_up,
};
#[cfg(feature = "acl")]
pub use drivers::acl::sharing::{exports::ProcessId, message::check_export_parser};
pub use error::{DriverError, Error, Result};
#[doc(hidden)]
pub use heap::{AddressHeap, ThreadState};
pub use heap::{HostHeap, HostHeapStats};
pub use host_memory::{HostMemory, HugePages};
#[cfg(feature = "acl")]
pub use library::LoadError;
pub use pool::{Buffer, Contents, Pin, Pool, Slice, SliceMut};
#[cfg(feature = "acl")]
pub use pool::{Export, Import};
pub use session::{Arena, BlockMut, HostArena, Keyed};
pub use size::{ParseSizeError, format_size, parse_size};

/// What the C shell shares with this crate. It is not public API.
#[doc(hidden)]
pub mod os_parts {
    pub use crate::os::complain;
    pub use crate::os::fork::{Process, on_fork};
    pub use crate::os::loader::stay_loaded;
    pub use crate::os::threads::{barrier, wait_until};
}

/// What it takes to put a [`Pool`] on memory of your own.
pub mod backend {
    pub use couloir_core::{
        Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties,
    };

    pub use crate::driver::Driver;
}
