//! Workloads for anything that is a [`GlobalAlloc`](std::alloc::GlobalAlloc).

mod churn;
mod json;
mod lent;
mod threads;

pub use churn::{Churn, Mix, Sizes, live_at_first_failure};
pub use json::{JsonRun, status_bytes};
pub use lent::{Lent, LockedTlsf, OverRegion, SpinHeap, SpinTalc};
pub use threads::{build_and_drop, churn_on_threads, producer_and_consumer, shared_workloads};
