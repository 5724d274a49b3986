//! The core's pool behind a shared handle, with an OS lock and any driver.

mod buffer;
mod checked;
mod handle;
mod host;
mod open;
mod profiled;
mod raw;
mod recorded;
mod saved;
#[cfg(feature = "acl")]
mod sharing;
mod sleep;
mod state;

pub use buffer::{Buffer, Slice, SliceMut};
pub use checked::{check_at_exit, check_memory, explain_address, note_operator};
pub use handle::Pool;
pub use raw::Pin;
#[cfg(feature = "acl")]
pub use sharing::{Export, Import};
pub use sleep::Contents;
pub(crate) use state::CorePool;
