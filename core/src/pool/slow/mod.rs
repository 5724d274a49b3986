//! The frame of every call that needs the backend: the lock beside it, what such a call may do, and how it waits.

mod parts;
pub(crate) mod policy;
mod request;

mod path;

pub(crate) mod fences;

pub(crate) mod waits;

pub(crate) use parts::{Locked, Parts, Reach};
pub(crate) use path::{Outcome, SlowPath, Stop, explain};
pub(crate) use request::ResolvedRequest;
