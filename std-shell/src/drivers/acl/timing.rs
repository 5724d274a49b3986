//! How long each driver call takes, measured on request.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::os::lock::Mutex;

/// The time spent in one driver call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallTime {
    /// The C symbol.
    pub call: &'static str,
    /// How often it was called.
    pub count: u64,
    /// The time of all those calls.
    pub total: Duration,
    /// The time of the slowest.
    pub longest: Duration,
}

#[derive(Default)]
pub(crate) struct Timer {
    running: AtomicBool,
    times: Mutex<BTreeMap<&'static str, CallTime>>,
}

impl Timer {
    pub(crate) fn time<T>(&self, call: &'static str, function: impl FnOnce() -> T) -> T {
        if !self.running.load(Relaxed) {
            return function();
        }
        let started = Instant::now();
        let result = function();
        let took = started.elapsed();
        let mut times = self.times.lock();
        let time =
            times.entry(call).or_insert(CallTime { call, count: 0, total: Duration::ZERO, longest: took });
        time.count += 1;
        time.total += took;
        time.longest = time.longest.max(took);
        result
    }

    /// Times the calls that any thread makes while `work` runs.
    pub(crate) fn during<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<CallTime>) {
        self.running.store(true, Relaxed);
        let result = work();
        self.running.store(false, Relaxed);
        (result, std::mem::take(&mut *self.times.lock()).into_values().collect())
    }
}
