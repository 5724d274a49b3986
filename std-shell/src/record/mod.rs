//! Recording a pool's events to a trace file.

mod files;
mod note;
mod recorder;
mod rows;

pub(crate) use files::{error as file_error, open, open_configured};
pub(crate) use note::{Details, Failure, Note};
pub(crate) use recorder::Recorder;
