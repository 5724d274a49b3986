//! What could not be given back to the driver yet, kept to be tried again.

use std::collections::VecDeque;

use super::code::{FORKED, retry_thrice};
use crate::DriverError;
use crate::logging::say;
use crate::os::lock::Mutex;

type Release = Box<dyn FnMut() -> Result<(), DriverError> + Send>;

/// A queue of releases. Each owns what it releases, and is never called again once it has worked.
#[derive(Default)]
pub(crate) struct Leftovers(Mutex<VecDeque<Release>>);

impl Leftovers {
    /// Calls `release` now, and keeps it if the driver refuses.
    pub(crate) fn release(&self, mut release: impl FnMut() -> Result<(), DriverError> + Send + 'static) {
        if let Err(error) = retry_thrice(&mut release) {
            self.keep(&error, release);
        }
    }

    /// Keeps `release` for later, because of `error`.
    pub(crate) fn keep(
        &self,
        error: &DriverError,
        release: impl FnMut() -> Result<(), DriverError> + Send + 'static,
    ) {
        // A forked child owns nothing of the driver's, and may have inherited the lock held.
        if error.code != FORKED {
            say!(Warn, "a release is put off: {error}");
            self.0.lock().push_back(Box::new(release));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Tries each release once, and says whether any worked.
    pub(crate) fn retry_all(&self) -> bool {
        self.retry(usize::MAX)
    }

    /// Like [`retry_all`](Self::retry_all), for frequent use: it stops early while the driver still refuses.
    pub(crate) fn retry_some(&self) -> bool {
        self.retry(4)
    }

    fn retry(&self, most_refusals: usize) -> bool {
        let (count, mut refusals, mut any_worked) = (self.0.lock().len(), 0, false);
        for _ in 0..count {
            // The lock is not held during a release, which may add another.
            let Some(mut release) = self.0.lock().pop_front() else { break };
            if release().is_ok() {
                any_worked = true;
                continue;
            }
            self.0.lock().push_back(release);
            refusals += 1;
            if refusals == most_refusals {
                break;
            }
        }
        any_worked
    }
}
