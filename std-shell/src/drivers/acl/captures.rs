//! Captures that were abandoned, and that the driver refused to end.

use std::mem::ManuallyDrop;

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
