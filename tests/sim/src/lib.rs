#![doc = include_str!("../README.md")]
#![cfg_attr(sanitized, feature(link_arg_attribute))]

mod framework;
mod gate;
mod library;
mod sim;

pub use couloir_sim_machine::{
    CallRecord, Config, Copied, Failure, Leak, Machine, Profile, Resource, Rule, Usage, Violation, code,
};
pub use framework::{Graph, Stream};
pub use gate::Gate;
pub use sim::Sim;
