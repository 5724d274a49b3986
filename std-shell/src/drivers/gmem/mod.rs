//! GMem, loaded at run time: its calls, and the backend made of them.

pub(crate) mod adapter;
pub(crate) mod backend;
