//! Recording a pool's events to a trace file.

mod files;
mod recorder;
mod rows;

pub(crate) use files::{error as file_error, open, open_configured};
pub(crate) use recorder::Recorder;
