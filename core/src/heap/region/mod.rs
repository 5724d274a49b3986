//! The firmware heap: one lock, over regions that the caller lends, with its tables inside them.

mod cache;
mod large_cache;
mod locked;
#[cfg(feature = "check")]
mod marks;
#[cfg(feature = "check")]
mod misuse;
mod runs;
mod self_hosted;
mod slab_policy;
mod state;
mod table_block;

pub use locked::Heap;
pub use state::HeapStats;
