//! The parts of the `couloir` program. Not a public API.

pub mod baseline;
pub mod driver;
pub mod dry;
pub mod layout;
pub mod report;
pub mod trace;
pub mod words;
