//! The simulator serves right clients and catches wrong ones. Clients call the real shared libraries.

mod aliases;
mod capture;
mod card;
mod client;
mod collectives;
mod devices;
mod frameworks;
mod gauges;
mod harness;
mod host;
mod ipc_events;
mod keys;
mod memory;
mod operators;
mod ordering;
mod processes;
mod runtime;
mod shareable;
