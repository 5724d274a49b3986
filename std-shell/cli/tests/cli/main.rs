//! Tests of the `couloir` program and its parts.

mod baselines;
mod support;
