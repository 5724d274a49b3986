//! Workloads for anything that is a [`GlobalAlloc`](std::alloc::GlobalAlloc).

mod churn;
mod fill;
mod json;
mod lent;
mod threads;

pub use churn::{Churn, Mix, Sizes};
pub use fill::Growth;
pub use json::{JsonRun, status_bytes};
pub use lent::{Lent, LockedTlsf, OverRegion, SpinHeap, SpinTalc};
pub use threads::{build_and_drop, churn_on_threads, producer_and_consumer, shared_workloads};
