//! Serving a request that the warm path could not. [`plan`] decides each step under the lock, and [`run`] takes it.

mod search;
pub(crate) mod tables;
pub(crate) mod turns;

pub(crate) mod plan;

pub(crate) mod at_once;
pub(crate) mod run;
