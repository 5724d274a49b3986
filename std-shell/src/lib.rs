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

// Each group uses only those above it.
mod error;
mod host_memory;
#[cfg(feature = "acl")]
mod library;
mod os;
mod size;

mod budget;
mod config;
mod logging;
mod stacks;

mod drivers;

mod checks;
mod devices;
mod profile;

mod heap;
mod record;

mod pool;

mod session;
mod snapshot;

#[cfg(feature = "acl")]
mod ascend;
#[cfg(feature = "gmem")]
pub mod gmem;
pub mod manager;

pub use budget::Budget;
pub use checks::catch_memory_bugs;
pub use config::{BackendKind, Config};
pub use couloir_core::{
    After, ArenaConfig, ArenaStats, Block, BlockInfo, Check, Corruption, Extent, ExtentKind, Freed, KeyInfo,
    Mark, MemoryChange, Mode, Pressure, PrivateSet, Range, Refusal, Request, Shortage, Stats, Stream,
    round_down, round_up,
};
pub use devices::Device;
#[cfg(feature = "acl")]
pub use drivers::acl::sharing::exports::ProcessId;
pub use error::{DriverError, DriverErrorKind, Error, OutOfMemory, Result};
pub use heap::{HostHeap, HostHeapStats};
pub use host_memory::{HostMemory, HugePages};
#[cfg(feature = "acl")]
pub use library::LoadError;
pub use pool::{Buffer, Contents, Pin, Pool, Slice, SliceMut, check_memory, explain_address};
#[cfg(feature = "acl")]
pub use pool::{Export, Import};
pub use profile::write_profile;
pub use session::{Arena, BlockMut, HostArena, Keyed};
pub use size::{ParseSizeError, format_size, parse_size};

/// Ascend devices, through ACL, which is loaded at run time.
///
/// - [`Ascend`](acl::Ascend) caches the memory of every device, and pinned host memory. It hands out raw addresses, as a
///   [`DeviceAllocator`](acl::DeviceAllocator), and typed buffers that cannot be freed under a copy.
/// - [`Lender`](acl::Lender) lends its pools to ACL, for the workspaces of operators.
/// - [`Runtime`](acl::Runtime) is the loaded library, and makes [`Stream`](acl::Stream)s.
///
/// ```no_run
/// let ascend = couloir::acl::Ascend::global()?;
/// let stream = ascend.runtime().create_stream(0)?;
/// let mut on_device = ascend.device_buffer::<f32>(3, &stream)?;
/// on_device.upload(ascend.pinned_copy(&[1.0, 2.0, 3.0])?, &stream)?;
/// let back = on_device.download(ascend.pinned_buffer(3)?, &stream)?.wait()?;
/// assert_eq!(*back, [1.0, 2.0, 3.0]);
/// # Ok::<(), couloir::Error>(())
/// ```
///
/// All of this has run on a simulator, and none of it on Ascend hardware yet.
#[cfg(feature = "acl")]
pub mod acl {
    pub use crate::ascend::*;
}

/// What couloir's other crates share with this one. It is not public API.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "fuzzing")]
    pub use crate::drivers::acl::sharing::message::check_export_parser;
    pub use couloir_core::Operand;

    pub use crate::checks::{enter_operator, leave_operator};
    pub use crate::heap::{AddressHeap, NO_CACHE, ThreadState};
    pub use crate::logging::{LONG_WAIT, log_message, log_to_stderr, named_log_level};
    pub use crate::os::complain;
    pub use crate::os::fork::{Process, on_fork};
    pub use crate::os::loader::stay_loaded;
    pub use crate::os::threads::{barrier, wait_until};
    pub use crate::pool::{check_at_exit, note_operator};
    pub use crate::profile::write_profile_at_exit;
    pub use crate::stacks::{Frame, as_unwinder, set_interpreter};
}

/// What it takes to put a [`Pool`] on memory of your own.
pub mod backend {
    pub use couloir_core::{
        Backend, Capabilities, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties,
    };

    pub use crate::drivers::{Backup, Driver, Part};
}
