//! What the core's checks need from the host: a way into the memory, stacks, and words for what they find.

mod sites;

mod report;

mod verdict;

mod inspector;

pub(crate) use inspector::OsInspector;
pub(crate) use report::{Fault, Told};
pub(crate) use sites::here;
pub use sites::{enter_operator, leave_operator};
pub use verdict::catch_memory_bugs;
pub(crate) use verdict::{catching, take_caught, tell};
