//! Tests of the `couloir` program and its parts.

mod baselines;
mod csv_files;
mod mutations;
mod pickles;
mod snapshots;
mod support;
