//! The simulator serves right clients and catches wrong ones. Clients call the real shared libraries.

mod aliases;
mod capture;
mod client;
mod devices;
mod harness;
mod host;
mod memory;
mod ordering;
mod runtime;
