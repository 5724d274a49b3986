//! The core's pool behind a shared handle, with an OS lock and any driver.

mod buffer;
mod handle;
mod raw;
mod saved;
mod sleep;
mod state;

pub use buffer::{Buffer, Slice, SliceMut};
pub use handle::Pool;
pub use raw::Pin;
pub use sleep::Contents;
pub(crate) use state::CorePool;
