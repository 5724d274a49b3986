//! ACL, loaded at run time: its calls, devices, streams and events, and the backend made of them.

mod addresses;
mod aliasing;
pub(crate) mod api;
pub(crate) mod backend;
mod backup;
pub(crate) mod captures;
pub(crate) mod card;
pub(crate) mod code;
pub(crate) mod event_queue;
pub(crate) mod fences;
mod introduction;
pub(crate) mod leftovers;
pub(crate) mod numbers;
pub(crate) mod pages;
pub(crate) mod runtime;
pub(crate) mod sharing;
pub(crate) mod timing;
pub(crate) mod vendor;
