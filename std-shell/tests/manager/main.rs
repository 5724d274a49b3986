//! The memory manager, its sessions, RDMA pools and shared variables, on the host and on the simulator.

mod allocators;
#[path = "../../../tests/support/child.rs"]
mod child;
mod hooks;
mod lifecycle;
mod rdma;
mod sessions;
mod support;
mod variables;
