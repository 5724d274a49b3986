//! A memory manager for Huawei Ascend accelerators and their hosts.

mod size;

pub use size::{ParseSizeError, format_size, parse_size};
