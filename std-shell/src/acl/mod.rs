//! Ascend devices, through ACL, which is loaded at run time.
//!
//! - [`Ascend`] caches the memory of every device, and pinned host memory. It hands out raw addresses, as a
//!   [`DeviceAllocator`], and typed buffers that cannot be freed under a copy.
//! - [`Lender`] lends its pools to ACL, for the workspaces of operators.
//! - [`Runtime`] is the loaded library, and makes [`Stream`]s.
//!
//! ```no_run
//! let ascend = couloir::acl::Ascend::global()?;
//! let stream = ascend.runtime().create_stream(0)?;
//! let mut on_device = ascend.device_buffer::<f32>(3, &stream)?;
//! on_device.upload(ascend.pinned_copy(&[1.0, 2.0, 3.0])?, &stream)?;
//! let back = on_device.download(ascend.pinned_buffer(3)?, &stream)?.wait()?;
//! assert_eq!(*back, [1.0, 2.0, 3.0]);
//! # Ok::<(), couloir::Error>(())
//! ```
//!
//! All of this has run on a simulator, and none of it on Ascend hardware yet.

mod allocator;
mod api;
mod ascend;
mod backend;
mod buffer;
mod code;
mod copy;
mod device;
mod fences;
mod graph;
mod lender;
mod pages;
mod queue;
mod registration;
mod runtime;
mod stream;
mod timing;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use allocator::DeviceAllocator;
pub use ascend::Ascend;
pub use backend::MemoryType;
pub(crate) use backend::open_pool;
pub use buffer::{DeviceBuffer, PinnedBuffer, Transfer};
pub use graph::{Capture, Graph, GraphMemory};
pub use lender::Lender;
#[doc(hidden)]
pub use registration::HostRegistration;
pub use runtime::Runtime;
pub use stream::Stream;
#[doc(hidden)]
pub use timing::CallTime;
#[cfg(feature = "gmem")]
pub(crate) use {backend::TAIL, fences::Fences};

use crate::DriverError;

/// No table here is left half-changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives three tries to a call that cannot be rolled back.
fn insist(mut call: impl FnMut() -> Result<(), DriverError>) -> Result<(), DriverError> {
    call().or_else(|_| call()).or_else(|_| call())
}

/// Insists on a call whose failure has nobody to go to, and says whether it worked.
fn clean_up(call: impl FnMut() -> Result<(), DriverError>) -> bool {
    let result = insist(call);
    result.as_ref().err().filter(|error| error.code != code::FORKED).inspect(|error| log::warn!("{error}"));
    result.is_ok()
}

/// A timeout as ACL takes it: never 0, and -1 for none.
fn milliseconds(timeout: Duration) -> i32 {
    timeout.as_millis().max(1).try_into().unwrap_or(-1)
}
