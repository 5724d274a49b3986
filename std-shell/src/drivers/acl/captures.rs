//! Keeping out of the way of captures, and ending those that were abandoned.

use std::mem::ManuallyDrop;

use super::api::Api;
use super::code::insist_or_warn;
use super::leftovers::Leftovers;
use crate::DriverError;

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

/// Runs `calls`, which touch no captured stream, in the mode in which they cannot spoil a capture that is under way.
pub(super) fn beside_captures<T>(api: &Api, calls: impl FnOnce() -> T) -> T {
    const RELAXED: u32 = 2;
    let mut mode = RELAXED;
    let is_relaxed = api.swap_capture_mode(&mut mode).is_ok();
    let done = calls();
    if is_relaxed {
        insist_or_warn(|| api.swap_capture_mode(&mut mode));
    }
    done
}
