//! GMem, the openEuler kernel feature that gives host and accelerator one address space, backed on demand.
//!
//! [`Adapter`] makes its calls directly. For a pool whose idle pages go back through `gmemFreeEager`, name
//! the `gmem` backend in a [`Config`](crate::Config), or set `MS_ENABLE_GMEM=1`.

pub use crate::drivers::gmem::adapter::{Adapter, Mapping, PAGE_SIZE, round_down, round_up};
