//! The parts of the `couloir` program. Not a public API.
