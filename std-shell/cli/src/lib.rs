//! The parts of the `couloir` program. Not a public API.

pub mod baseline;
pub mod dry;
pub mod layout;
pub mod trace;
