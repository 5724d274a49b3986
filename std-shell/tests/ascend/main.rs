//! The ACL and GMem backends, through the real loading code, against the simulator.

mod allocator;
mod buffers;
mod capture;
#[path = "../../../tests/support/child.rs"]
mod child;
mod copies;
mod failures;
mod gmem;
mod guest;
mod lender;
mod loading;
mod random;
mod sleep;
mod support;
