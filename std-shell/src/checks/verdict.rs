//! What follows a finding: it ends the process, unless the program catches it.

use std::cell::RefCell;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::os::lock::ForkLock;

/// A loop can make a finding in each round.
const MOST_KEPT: usize = 16;

static IS_CATCHING: AtomicBool = AtomicBool::new(false);
static CAUGHT: LazyLock<ForkLock<Vec<String>>> = LazyLock::new(ForkLock::default);

thread_local! {
    /// The reports of the call that this thread is making for them, if it is.
    static ASKED_FOR: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// With `true`, a memory bug that a [check](crate::Check) finds no longer ends the process. It is still written to standard
/// error, and the next [`check_memory`](crate::check_memory) returns it. Returns the previous choice.
pub fn catch_memory_bugs(is_catching: bool) -> bool {
    LazyLock::force(&CAUGHT);
    IS_CATCHING.swap(is_catching, Relaxed)
}

pub(super) fn is_catching() -> bool {
    IS_CATCHING.load(Relaxed)
}

/// Runs `work`, and returns the reports of what it finds instead of ending the process.
pub(crate) fn catching<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let outer = ASKED_FOR.replace(Some(Vec::new()));
    (work(), ASKED_FOR.replace(outer).unwrap_or_default())
}

/// The reports that [`catch_memory_bugs`] has kept.
pub(crate) fn take_caught() -> Vec<String> {
    std::mem::take(&mut CAUGHT.lock())
}

/// Writes to standard error, whatever logger the program has: the process may be about to end.
pub(crate) fn tell(text: impl std::fmt::Display) {
    // This takes no lock, which a forked child might find held.
    struct Raw;
    impl Write for Raw {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            Ok(rustix::io::write(std::io::stderr(), bytes)?)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    // One write keeps the reports of several ranks apart.
    let _ = Raw.write_all(format!("couloir: {text}").as_bytes());
}

pub(super) fn pronounce(report: String) {
    tell(format_args!("memory bug: {report}"));
    let keep =
        |reports: &mut Vec<String>| reports.extend((reports.len() < MOST_KEPT).then(|| report.clone()));
    if ASKED_FOR.try_with(|asked| asked.borrow_mut().as_mut().map(keep)).is_ok_and(|kept| kept.is_some()) {
        return;
    }
    if !is_catching() {
        std::process::abort();
    }
    keep(&mut CAUGHT.lock());
}
