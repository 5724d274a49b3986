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
mod ascend;
mod buffer;
mod copy;
mod graph;
mod lender;
mod stream;

pub use allocator::DeviceAllocator;
pub use ascend::Ascend;
pub use buffer::{DeviceBuffer, PinnedBuffer, Transfer, Unfinished};
pub use graph::{Capture, Graph, GraphMemory};
pub use lender::Lender;
pub use stream::Stream;

pub use crate::drivers::acl::device::MemoryType;
pub use crate::drivers::acl::runtime::Runtime;
#[doc(hidden)]
pub use crate::drivers::acl::{event_queue::EventQueue, registration::HostRegistration, timing::CallTime};
