//! Workloads for anything that is a [`GlobalAlloc`](std::alloc::GlobalAlloc).

mod churn;
mod lent;

pub use churn::{Churn, Mix, Sizes, live_at_first_failure};
pub use lent::{Lent, LockedTlsf, OverRegion, SpinHeap, SpinTalc};
