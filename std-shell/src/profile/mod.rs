//! Who holds host memory: a sample of the live blocks by stack, which `COULOIR_PROFILE` turns on.
//!
//! All of it can be called inside `malloc`, on any thread and before `main`, while no heap's lock is held. So it uses no
//! thread-local, and no call of the C library that is a cancellation point. Only writing uses the global allocator.

mod chance;
mod files;
mod mappings;

mod symbols;

mod samples;

mod format;

mod writer;

mod switch;

pub(crate) use chance::calls_until_sample;
pub(crate) use samples::{remove, remove_if, remove_owned};
pub(crate) use switch::{add, add_owned, is_on, write_at_limit};
pub use switch::{write_profile, write_profile_at_exit};
pub(crate) use writer::is_writing_here;
