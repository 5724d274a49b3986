//! Recording a pool's events to a trace file.

mod files;
mod recorder;
mod rows;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use couloir_core::Refusal;
pub(crate) use files::error as file_error;
pub(crate) use recorder::Recorder;

use crate::{Pool, Result};

const ALREADY_RECORDING: Refusal = Refusal::BadConfig("the pool is already recording: stop that first");

impl Pool {
    /// Starts recording to `path`, as a trace for `couloir replay` and `couloir report`. It begins with the blocks
    /// that are live now.
    ///
    /// The file is finished by [`stop_recording`](Self::stop_recording), or when the pool is closed or dropped, or
    /// when the process exits. If a write fails, the recording stops and says so on standard error, and the pool
    /// goes on. A forked child does not write to its parent's file.
    ///
    /// # Errors
    ///
    /// The pool is already recording, the file cannot be made, or another recording is writing to it.
    pub fn record(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if self.recorder().is_some() {
            return Err(ALREADY_RECORDING.into());
        }
        self.record_to(
            path.to_owned(),
            files::create(path).map_err(|error| file_error("open", path, &error))?,
        )
    }

    /// Marks the end of an iteration in the recording, if there is one. It does not change the pool, but a replay
    /// takes all streams to have finished here. [`all_streams_finished`](Self::all_streams_finished) marks one too.
    pub fn mark_step(&self) {
        self.recorder().inspect(|recorder| recorder.step());
    }

    /// Finishes the recording, if there is one.
    ///
    /// # Errors
    ///
    /// A write failed, now or earlier. The file replays up to that point.
    pub fn stop_recording(&self) -> Result<()> {
        let Some(outcome) = self.recorder().and_then(|recorder| recorder.stop(self)) else { return Ok(()) };
        let _stopped = self.core().platform().recorder.lock().take();
        outcome
    }

    /// Starts the recording that a new pool's settings ask for.
    pub(crate) fn record_as_configured(&self, path: &Path) -> Result<()> {
        match files::create_unique(path) {
            Ok((path, file)) => self.record_to(path, file),
            Err(error)
                if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) =>
            {
                let _ = writeln!(io::stderr(), "couloir: cannot record to {}: {error}", path.display());
                Ok(())
            }
            Err(error) => Err(file_error("opening the trace file", path, &error)),
        }
    }

    fn record_to(&self, path: PathBuf, file: File) -> Result<()> {
        let recorder = Arc::new(Recorder::new(path, rows::Rows::new(file)));
        files::finish_at_exit(&recorder);
        // Held from before anybody can reach the recorder, so that its first rows are the live blocks.
        let mut state = recorder.lock();
        let mut slot = self.core().platform().recorder.lock();
        if slot.as_ref().is_some_and(|current| !current.is_inherited()) {
            return Err(ALREADY_RECORDING.into());
        }
        *slot = Some(recorder.clone());
        drop(slot);
        recorder.begin(&mut state, self);
        Ok(())
    }

    fn recorder(&self) -> Option<Arc<Recorder>> {
        self.core().platform().recorder.lock().clone().filter(|recorder| !recorder.is_inherited())
    }
}
