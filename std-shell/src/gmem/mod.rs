//! GMem, the openEuler kernel feature that gives host and accelerator one address space, backed on demand.
//!
//! [`Adapter`] makes its calls directly. For a pool whose idle pages go back through `gmemFreeEager`, name
//! the `gmem` backend in a [`Config`](crate::Config), or set `MS_ENABLE_GMEM=1`.

mod adapter;
mod backend;

pub use adapter::{Adapter, Mapping};
pub(crate) use backend::open_pool;

/// The unit in which GMem backs and drops memory.
pub const PAGE_SIZE: u64 = 2 << 20;

/// `size` rounded up to whole pages, or `None` if that overflows.
#[must_use]
pub const fn round_up(size: u64) -> Option<u64> {
    size.checked_next_multiple_of(PAGE_SIZE)
}

/// `size` rounded down to whole pages.
#[must_use]
pub const fn round_down(size: u64) -> u64 {
    size - size % PAGE_SIZE
}
