//! Where a thread is in the program: its native stack, or that of its interpreter.

pub(crate) mod interpreter;

mod stack;

pub use interpreter::{Frame, set_interpreter};
pub use stack::as_unwinder;
pub(crate) use stack::{Stack, join_fork_registry};
