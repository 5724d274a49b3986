//! Keeps a device's captures apart from waits for the whole device, which would spoil them.

use std::time::Duration;

use couloir_core::Refusal;

use crate::os::{lock::Mutex, threads::wait_until};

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
