//! Workloads that do not repeat: they have phases, blocks that outlive their phase, and sizes that never recur. They are
//! written from the dimensions of real models, and are not recordings.

mod job;

mod measure;
mod phases;

mod catalogue;

pub use catalogue::{NAMED, composed};
pub use job::Job;
pub use measure::{Figures, measure};
