//! The calls that only the Python package and its shims need. They have a private header, and change freely.

pub mod checks;
pub mod events;
pub mod fork;
pub mod logging;
pub mod numpy;
pub mod profile;
pub mod settings;
pub mod sharing;
pub mod torch_npu;
