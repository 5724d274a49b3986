//! The workloads of the benchmarks, as plain functions, and the peers that they run on.

pub mod engine;
pub mod heap;
pub mod manager;
pub mod workloads;
