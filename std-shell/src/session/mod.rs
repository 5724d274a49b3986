//! The core's arenas and keyed blocks on a shared [`Pool`](crate::Pool), with no lifetime to carry.

mod arena;
mod block;
mod host_arena;
mod keyed;

pub use arena::Arena;
pub use block::BlockMut;
pub use host_arena::HostArena;
pub use keyed::Keyed;
