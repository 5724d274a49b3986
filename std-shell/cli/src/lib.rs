//! The parts of the `couloir` program. Not a public API.

mod allocator;
pub mod baseline;
pub mod dry;
pub mod holders;
pub mod layout;
pub mod replay;
pub mod report;
pub mod trace;
pub mod verdict;
pub mod words;
