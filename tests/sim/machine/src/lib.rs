//! A strict model of an Ascend machine: the ACL runtime, GMem and HCCL.
//!
//! The shared libraries and the test harness are thin faces of one [`Machine`]. Every call enters by its C
//! name through [`Machine::call`], which counts it, injects failures and takes the lock; the other modules
//! each implement one family of calls on the locked state.

mod access;
mod addresses;
mod alias;
mod allocator;
mod args;
mod busy;
mod bytes;
mod capture;
mod card;
pub mod code;
mod collective;
mod config;
mod context;
mod control;
mod copy;
mod costs;
mod element;
mod event;
#[doc(hidden)]
pub mod export;
mod footprint;
mod hccl;
mod host;
mod identity;
mod ipc_event;
mod keys;
mod machine;
mod memory;
mod operator;
mod options;
mod order;
mod queue;
mod report;
mod shareable;
mod sharing;
mod state;
mod stream;
mod virtual_memory;

pub use config::{Config, Profile};
pub use machine::{Caller, Failure, Machine};
pub use report::{CallRecord, Copied, Leak, Resource, Rule, Usage, Violation};
