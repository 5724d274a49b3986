//! The ACL and GMem backends, through the real loading code, against the simulator.

mod allocator;
mod buffers;
mod bursts;
mod capture;
mod checks;
#[path = "../../../tests/support/child.rs"]
mod child;
mod copies;
mod defaults;
mod device;
mod failures;
mod gmem;
mod guest;
mod lender;
mod loading;
mod logging;
mod random;
mod releases;
mod sharing;
mod sleep;
mod stitching;
mod support;
mod timeouts;
mod vendor;
