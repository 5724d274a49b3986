//! Tells a recording what the core's events leave out.

use couloir_core::{Allocated, OutOfMemory, Request};

use super::Pool;
use crate::record::{Details, Failure, Note};
use crate::{DriverError, Error, Result};

impl Pool {
    /// Every block that a caller asks the handle for comes from here. A plain request that succeeds needs no more than
    /// the core's event, and where the compiler sees that it is plain, it costs nothing here.
    #[inline(always)]
    pub(super) fn allocate_in_detail(&self, request: Request) -> Result<Allocated> {
        let (stream, size) = (request.stream(), request.size());
        let allocated = if !Details::is_plain(request) && self.is_recording() {
            self.allocate_recorded(request)?
        } else {
            self.core()
                .allocate_in_detail(request)
                .map_err(|error| self.refused(error, |size| Request::new(size).on(stream)))?
        };
        self.sample(allocated.block.addr(), size);
        Ok(allocated)
    }

    #[cold]
    #[inline(never)]
    fn allocate_recorded(&self, request: Request) -> Result<Allocated> {
        let outcome = Details::of(request).during(|| self.core().allocate_in_detail(request));
        outcome.map_err(|error| self.refused(error, |_| request))
    }

    /// Records an `error` that is a lack of memory. `request` makes the request from its size.
    #[cold]
    #[inline(never)]
    fn refused(
        &self,
        error: couloir_core::Error<DriverError>,
        request: impl FnOnce(u64) -> Request,
    ) -> Error {
        let error = self.explain(error);
        if let Error::OutOfMemory(shortage) = &error
            && self.is_recording()
        {
            self.note(Note::Failure(Box::new(self.failure(request(shortage.requested), shortage))));
        }
        if self.0.is_profiled && matches!(error, Error::OutOfMemory(_)) {
            crate::profile::write_at_limit();
        }
        error
    }

    fn failure(&self, request: Request, shortage: &OutOfMemory) -> Failure {
        let OutOfMemory { held_bytes: held, pending_bytes: pending, held_by_siblings, limit, .. } = *shortage;
        let under_limit =
            limit.map(|limit| (limit.saturating_sub(held + held_by_siblings), held_by_siblings));
        // The core leaves the figure out where the driver may not be asked, as during a capture.
        let on_device = shortage
            .device_free
            .and_then(|_| self.driver().memory_info())
            .map(|device| (device.free, device.total.saturating_sub(device.free).saturating_sub(held)));
        let tightest = under_limit.into_iter().chain(on_device).min();
        Failure {
            request,
            held,
            peak_held: self.stats().peak_held_bytes.min(limit.unwrap_or(u64::MAX)),
            pending,
            free: tightest.map(|(free, _)| free),
            outside: tightest.map_or(held_by_siblings, |(_, outside)| outside),
        }
    }

    /// Gives the pool the name that tags its blocks in recordings.
    #[cfg(feature = "acl")]
    pub(crate) fn set_name(&self, name: &str) {
        self.note(Note::Name(self.0.name.get_or_init(|| name.into()).clone()));
    }

    pub(super) fn note(&self, note: Note) {
        if self.is_recording()
            && let Some(recorder) = self.recorder()
        {
            recorder.note(note);
        }
    }
}
