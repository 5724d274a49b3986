//! The calls for Ascend devices, which users know as [`acl`](crate::acl).

mod allocator;
mod buffer;
mod copy;
mod graph;
mod lender;
mod pools;
mod stream;
mod transfer;

pub use allocator::DeviceAllocator;
pub use buffer::DeviceBuffer;
pub use graph::{Capture, Graph, GraphMemory};
pub use lender::Lender;
pub use pools::Ascend;
pub use stream::Stream;
pub use transfer::{PinnedBuffer, Transfer, Unfinished};

pub use crate::drivers::acl::card::MemoryType;
pub use crate::drivers::acl::runtime::Runtime;
pub use crate::drivers::acl::{event_queue::EventQueue, timing::CallTime};
