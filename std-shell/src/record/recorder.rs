//! Puts a pool's events back in order, and writes them down.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use couloir_core::{Event, EventKind, ExtentKind};

use super::files;
use super::rows::Rows;
use crate::{Pool, Result, fork};

/// How many events may wait for an earlier one before their threads wait too.
const EARLY_EVENTS: usize = 4096;

pub(crate) struct Recorder {
    path: PathBuf,
    generation: u64,
    state: Mutex<State>,
    progress: Condvar,
}

pub(super) struct State {
    /// Gone once the file is finished or has failed.
    rows: Option<Rows>,
    failure: Option<io::Error>,
    /// The sequence number of the next event to write.
    next: u64,
    /// Events that came ahead of their turn, each with the number of steps marked after it.
    early: BTreeMap<u64, (EventKind, u64)>,
    stopping: bool,
}

impl Recorder {
    pub(super) fn new(path: PathBuf, rows: Rows) -> Self {
        let state =
            State { rows: Some(rows), failure: None, next: 0, early: BTreeMap::new(), stopping: false };
        Self { path, generation: fork::watch(), state: Mutex::new(state), progress: Condvar::new() }
    }

    /// Whether this is a forked child's copy. The file is the parent's, and the lock may be held for ever.
    pub(super) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Turns the pool's events on, and writes the blocks that are already live.
    pub(super) fn begin(&self, state: &mut State, pool: &Pool) {
        pool.core().observe(true);
        let extents;
        (extents, state.next) = pool.walk_at();
        for extent in extents {
            if let ExtentKind::Live(block) = extent.kind {
                let (addr, size, stream) = (extent.range.addr, block.size, block.stream);
                self.write(state, EventKind::Allocated { addr, size, stream });
            }
        }
    }

    pub(crate) fn observe(&self, event: Event) {
        if self.is_inherited() {
            return;
        }
        let mut state = self.wait_while(self.lock(), |state| {
            event.sequence > state.next && state.early.len() >= EARLY_EVENTS
        });
        if event.sequence > state.next {
            state.early.insert(event.sequence, (event.kind, 0));
        } else if event.sequence == state.next {
            let has_waiters = state.stopping || !state.early.is_empty();
            let mut due = Some((event.kind, 0));
            while let Some((kind, steps)) = due {
                self.write(&mut state, kind);
                (0..steps).for_each(|_| self.write(&mut state, EventKind::AllFinished));
                let next = state.next + 1;
                (state.next, due) = (next, state.early.remove(&next));
            }
            if has_waiters {
                self.progress.notify_all();
            }
        }
    }

    pub(super) fn step(&self) {
        let mut state = self.lock();
        match state.early.values_mut().next_back() {
            Some((_, steps)) => *steps += 1,
            None => self.write(&mut state, EventKind::AllFinished),
        }
    }

    /// Turns the pool's events off, waits for those on their way, and finishes the file. `None` if another
    /// thread is already doing so.
    pub(super) fn stop(&self, pool: &Pool) -> Option<Result<()>> {
        let mut state = self.lock();
        if std::mem::replace(&mut state.stopping, true) {
            return None;
        }
        let end = pool.core().observe(false);
        let mut state = self.wait_while(state, |state| state.next < end);
        self.finish(&mut state);
        Some(state.failure.take().map_or(Ok(()), |error| Err(files::error("write", &self.path, &error))))
    }

    pub(super) fn finish(&self, state: &mut State) {
        if let Some(Err(error)) = state.rows.take().map(Rows::finish) {
            self.fail(state, error);
        }
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        waits: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.progress.wait_while(state, waits).unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, state: &mut State, event: EventKind) {
        if let Some(Err(error)) = state.rows.as_mut().map(|rows| rows.add(event)) {
            self.fail(state, error);
        }
    }

    fn fail(&self, state: &mut State, error: io::Error) {
        // Whoever set COULOIR_TRACE has no call to get an error from, and may have no logger.
        let _ =
            writeln!(io::stderr(), "couloir: the recording to {} has stopped: {error}", self.path.display());
        (state.rows, state.failure) = (None, Some(error));
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.finish(&mut self.lock());
        }
    }
}
