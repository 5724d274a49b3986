//! Tests of the `couloir` program and its parts.

mod ascend;
mod baselines;
#[path = "../../../../tests/support/child.rs"]
mod child;
mod commands;
mod csv_files;
mod doctor;
mod dumps;
mod efficiency;
mod growth;
mod logs;
mod mutations;
mod pickles;
mod recording;
mod report;
mod snapshots;
mod stored;
mod support;
mod verdicts;
mod verifying;
