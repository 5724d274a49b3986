//! The ACL and GMem backends, through the real loading code, against the simulator.

mod allocator;
mod support;
