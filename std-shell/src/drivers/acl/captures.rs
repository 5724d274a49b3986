//! Keeps captures apart from the calls that would spoil them: waits for a whole device, and blocking copies.

use std::mem::ManuallyDrop;
use std::time::Duration;

use couloir_core::Refusal;

use super::leftovers::Leftovers;
use crate::DriverError;
use crate::os::{lock::Mutex, threads::wait_until};

thread_local! {
    /// Captures that the driver refused to end, which only this thread can. Never dropped, so that nothing calls ACL
    /// as a thread exits.
    static ABANDONED: ManuallyDrop<Leftovers> = ManuallyDrop::default();
}

/// Keeps `end`, which the driver has refused with `error`, for [`end_abandoned`].
pub(crate) fn end_later(error: &DriverError, end: impl FnMut() -> Result<(), DriverError> + Send + 'static) {
    ABANDONED.with(|abandoned| abandoned.keep(error, end));
}

/// Tries again to end the captures that this thread has abandoned, and says whether none is left.
pub(crate) fn end_abandoned() -> bool {
    ABANDONED.with(|abandoned| {
        abandoned.retry_all();
        abandoned.is_empty()
    })
}

/// It knows only of the captures that couloir itself begins.
#[derive(Default)]
pub(crate) struct CaptureGate(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    captures: usize,
    waits: usize,
}

/// Refuses waits for the whole device until it is dropped.
pub(crate) struct CaptureGuard(&'static CaptureGate);

impl CaptureGate {
    /// Lets the waits that are under way end first.
    pub(crate) fn begin_capture(&'static self, timeout: Duration) -> Result<CaptureGuard, Refusal> {
        self.0.lock().captures += 1;
        let guard = CaptureGuard(self);
        wait_until(timeout, || (self.0.lock().waits == 0).then_some(())).map(|()| guard)
    }

    /// Runs `wait`, unless a capture is under way.
    pub(crate) fn unless_capturing<T>(&self, wait: impl FnOnce() -> T) -> Option<T> {
        let mut counts = self.0.lock();
        if counts.captures > 0 {
            return None;
        }
        counts.waits += 1;
        drop(counts);
        let result = wait();
        self.0.lock().waits -= 1;
        Some(result)
    }
}

impl Drop for CaptureGuard {
    fn drop(&mut self) {
        self.0.0.lock().captures -= 1;
    }
}
