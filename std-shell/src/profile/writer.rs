//! Writing profiles, one thread at a time.

use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::io::{Errno, Result};

use super::files::{self, Target};
use super::{format, samples};
use crate::os::complain;
use crate::os::fork::Member;
use crate::os::threads::{current, now, wait_until};

/// A program that lives at its limit writes about this often.
const PAUSE_AT_LIMIT: Duration = Duration::from_secs(1);

pub(super) static WRITER: Writer = Writer {
    thread: AtomicUsize::new(0),
    state: UnsafeCell::new(State {
        process: 0,
        target: Target::new(),
        at_limit: AtLimit::NEVER,
        has_failed: false,
        has_exited: false,
    }),
};

/// A lock that is not held across a fork, since its holder allocates: the child takes it over.
pub(super) struct Writer {
    thread: AtomicUsize,
    state: UnsafeCell<State>,
}

// SAFETY: only the thread that `thread` names touches the state.
unsafe impl Sync for Writer {}

pub(super) struct State {
    /// Whose state it is. Not every fork runs the handlers.
    process: u32,
    target: Target,
    at_limit: AtLimit,
    has_failed: bool,
    has_exited: bool,
}

/// The profiles that were written at a limit.
struct AtLimit {
    count: u32,
    /// The time and the number of samples taken, at the latest.
    last: (Duration, u64),
}

impl AtLimit {
    const NEVER: Self = Self { count: 0, last: (Duration::ZERO, 0) };
}

/// Whether the calling thread is writing a profile. Its allocations are then to pass any limit.
#[inline]
pub(crate) fn is_writing_here() -> bool {
    WRITER.thread.load(Ordering::Relaxed) == current()
}

impl Writer {
    /// Waits its turn, since the caller may be about to end the process. Refuses a thread that is writing already.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        if is_writing_here() {
            return None;
        }
        let enter = || self.thread.compare_exchange(0, current(), Ordering::Acquire, Ordering::Relaxed).ok();
        wait_until(Duration::from_secs(30), enter).ok()?;
        // SAFETY: this thread has the lock.
        let state = unsafe { &mut *self.state.get() };
        if std::mem::replace(&mut state.process, std::process::id()) != state.process {
            state.target.leave_to_parent();
            (state.at_limit, state.has_exited) = (AtLimit::NEVER, false);
        }
        let result = work(state);
        self.thread.store(0, Ordering::Release);
        Some(result)
    }
}

impl Member for Writer {
    fn before_fork(&self) {}

    unsafe fn after_fork(&self, in_child: bool) {
        if in_child {
            self.thread.store(0, Ordering::Relaxed);
        }
    }
}

impl State {
    pub(super) fn open(&mut self, name: &CStr) {
        if let Err(error) = self.target.open(name) {
            self.fail(name, error);
        }
    }

    pub(super) fn write_at_limit(&mut self) {
        /// How many need no pause. The hit that ends a program often follows a few that it got over.
        const PROMPT: u32 = 16;
        let (AtLimit { count, last }, time) = (&self.at_limit, now(libc::CLOCK_MONOTONIC));
        let is_due = *count < PROMPT || time.saturating_sub(last.0) >= PAUSE_AT_LIMIT;
        if *count == 0 || (is_due && samples::added() != last.1) {
            let count = count.saturating_add(1);
            self.write_next("limit", "at a limit", count <= 2);
            self.at_limit = AtLimit { count, last: (now(libc::CLOCK_MONOTONIC), samples::added()) };
        }
    }

    pub(super) fn write_at_exit(&mut self) {
        // A script's many small programs leave no files.
        let is_wanted = self.target.is_owned() || !samples::is_empty();
        if !std::mem::replace(&mut self.has_exited, true) && is_wanted {
            self.write_next("exit", "at exit", false);
        }
    }

    fn write_next(&mut self, label: &str, occasion: &str, is_announced: bool) {
        if !self.target.is_open() {
            return;
        }
        match self.target.next(label).map(|path| (write(&path, occasion), path)) {
            Ok((Ok(()), path)) if is_announced => {
                complain(format_args!("the profile {occasion} is in {}", path.display()));
            }
            Ok((Ok(()), _)) => {}
            Ok((Err(error), path)) => self.fail(&path, error),
            Err(error) => self.fail(&self.target.path().to_owned(), error),
        }
    }

    /// It does not allocate.
    fn fail(&mut self, path: &(impl std::fmt::Debug + ?Sized), error: Errno) {
        if !std::mem::replace(&mut self.has_failed, true) {
            complain(format_args!("COULOIR_PROFILE: {}: cannot write {path:?}", error.kind()));
        }
    }
}

pub(super) fn write(path: &Path, occasion: &str) -> Result<()> {
    files::write(path, &format::encode(&samples::holders().ok_or(Errno::NOMEM)?, occasion))
}
