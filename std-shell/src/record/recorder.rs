//! Puts a pool's events back in order, and writes them down.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use couloir_core::{Event, EventKind, Extent};
use once_cell::race::OnceBox;
use rustix_futex_sync::MutexGuard;

use super::files;
use super::note::{Details, Note};
use super::rows::Rows;
use crate::Result;
use crate::os::fork::Process;
use crate::os::lock::{ForkLock, Mutex};
use crate::os::threads::wait_until;

/// The recordings to finish when the process exits, since pools in statics, in C and in Python are seldom dropped.
static OPEN: OnceBox<ForkLock<Vec<Weak<Recorder>>>> = OnceBox::new();

extern "C" fn finish_all() {
    let open = OPEN.get().map(|open| std::mem::take(&mut *open.lock())).unwrap_or_default();
    open.iter().filter_map(Weak::upgrade).for_each(|recorder| recorder.finish_unless_inherited());
}

/// How many events may wait for an earlier one before their threads wait too.
const EARLY_EVENTS: usize = 4096;

pub(crate) struct Recorder {
    path: PathBuf,
    opened_by: Process,
    state: Mutex<State>,
}

pub(crate) struct State {
    /// Gone once the file is finished or has failed.
    rows: Option<Rows>,
    failure: Option<io::Error>,
    /// The sequence number of the next event to write.
    next: u64,
    /// Events that came ahead of their turn, each with the notes that came after it.
    early: BTreeMap<u64, (EventKind, Details, Vec<Note>)>,
    stopping: bool,
}

impl Recorder {
    pub(crate) fn new(path: PathBuf, file: std::fs::File) -> Arc<Self> {
        let state = State {
            rows: Some(Rows::new(file)),
            failure: None,
            next: 0,
            early: BTreeMap::new(),
            stopping: false,
        };
        let recorder = Arc::new(Self { path, opened_by: Process::current(), state: Mutex::new(state) });
        let open = OPEN.get_or_init(|| {
            // SAFETY: the handler is a plain function of this library, and does no harm if it runs twice.
            unsafe { libc::atexit(finish_all) };
            Box::default()
        });
        open.lock().retain(|recorder| recorder.strong_count() > 0);
        open.lock().push(Arc::downgrade(&recorder));
        recorder
    }

    /// Whether this is a forked child's copy. The file is the parent's, and the lock may be held for ever.
    pub(crate) fn is_inherited(&self) -> bool {
        self.opened_by.has_forked()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Writes the blocks that were live just before the event numbered `next`.
    pub(crate) fn begin(
        &self,
        state: &mut State,
        name: Option<Box<str>>,
        (extents, next): (Vec<Extent>, u64),
    ) {
        state.next = next;
        name.into_iter().for_each(|name| self.write(state, |rows| rows.add_note(Note::Name(name))));
        self.write(state, |rows| rows.begin(&extents));
    }

    pub(crate) fn observe(&self, event: Event) {
        if self.is_inherited() {
            return;
        }
        let mut state =
            self.lock_when(|state| event.sequence <= state.next || state.early.len() < EARLY_EVENTS);
        if event.sequence > state.next {
            state.early.insert(event.sequence, (event.kind, Details::current(), Vec::new()));
        } else if event.sequence == state.next {
            let mut due = Some((event.kind, Details::current(), Vec::new()));
            while let Some((kind, details, notes)) = due {
                self.write(&mut state, |rows| rows.add_event(kind, details));
                notes.into_iter().for_each(|note| self.write(&mut state, |rows| rows.add_note(note)));
                let next = state.next + 1;
                (state.next, due) = (next, state.early.remove(&next));
            }
        }
    }

    /// Puts a note after every event so far, and so after all of the calling thread's.
    pub(crate) fn note(&self, note: Note) {
        let mut state = self.lock();
        match state.early.values_mut().next_back() {
            Some((.., notes)) => notes.push(note),
            None => self.write(&mut state, |rows| rows.add_note(note)),
        }
    }

    /// Turns the pool's events off, waits for those on their way, and finishes the file. `None` if another
    /// thread is already doing so.
    pub(crate) fn stop(&self, turn_off: impl FnOnce() -> u64) -> Option<Result<()>> {
        if std::mem::replace(&mut self.lock().stopping, true) {
            return None;
        }
        let end = turn_off();
        let mut state = self.lock_when(|state| state.next >= end);
        self.finish(&mut state);
        Some(state.failure.take().map_or(Ok(()), |error| Err(files::error("write", &self.path, &error))))
    }

    fn finish(&self, state: &mut State) {
        if let Some(Err(error)) = state.rows.take().map(Rows::finish) {
            self.fail(state, error);
        }
    }

    fn finish_unless_inherited(&self) {
        if !self.is_inherited() {
            self.finish(&mut self.lock());
        }
    }

    fn lock_when(&self, is_ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        wait_until(Duration::MAX, || Some(self.lock()).filter(|state| is_ready(state)))
            .unwrap_or_else(|_| self.lock())
    }

    fn write(&self, state: &mut State, add: impl FnOnce(&mut Rows) -> io::Result<()>) {
        if let Some(Err(error)) = state.rows.as_mut().map(add) {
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
        self.finish_unless_inherited();
    }
}
