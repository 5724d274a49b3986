//! Fences, as pooled ACL events.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use couloir_core::{Fault, Fence, Stream};

use super::api::{Api, Handle};
use super::device::{Context, Device};
use super::queue::Queue;
use super::{Runtime, clean_up, code, lock, milliseconds};
use crate::{DriverError, Error};

/// The fence of a stream that was closed, and so has no work left.
const PASSED: Fence = Fence(0);
/// Marks a postponed fence. No event's address has this bit.
const POSTPONED: u64 = 1 << 63;
/// The 310P has 1,023 events for the whole device, so few are kept idle.
const MOST_SPARE: usize = 32;
/// `ACL_EVENT_SYNC | ACL_EVENT_CAPTURE_STREAM_PROGRESS`: streams can wait for it, and the host can query it.
const EVENT_FLAGS: u32 = 0x1 | 0x2;
const COMPLETE: u32 = 1;

#[derive(Clone, Copy)]
struct Event {
    handle: Handle,
    context: Context,
    /// It can be recorded again, and its context cannot be destroyed while it lies idle.
    reusable: bool,
}

#[derive(Clone, Copy)]
enum Postponed {
    Waiting(Stream),
    Recorded(Fence),
}

#[derive(Default)]
struct Events {
    recorded: BTreeMap<Handle, Event>,
    spare: Vec<Event>,
    /// Fences that wait for a capture to end before they are recorded, by serial number.
    postponed: BTreeMap<u64, Postponed>,
    serial: u64,
}

/// The fences of one pool, on the streams of any device.
pub(crate) struct Fences {
    runtime: Runtime,
    home: &'static Device,
    events: Mutex<Events>,
}

impl Fences {
    /// Opens `device`, whose default context owns the raw streams that name no other.
    pub(crate) fn new(runtime: Runtime, device: u32) -> Result<Self, Error> {
        let home = runtime.device(device)?;
        home.default_context()?;
        Ok(Self { runtime, home, events: Mutex::default() })
    }

    /// A fence for a pool, which may not know that the stream is being captured. An event recorded then would
    /// become part of the graph, and asking about it would spoil the capture. So the fence is recorded once the
    /// capture is over, and until then it has not passed.
    pub(crate) fn record_outside_capture(&self, stream: Stream) -> Result<Fence, DriverError> {
        if !self.is_capturing(stream)? {
            return self.record(stream);
        }
        let mut events = lock(&self.events);
        events.serial += 1;
        let name = POSTPONED | events.serial;
        events.postponed.insert(name, Postponed::Waiting(stream));
        Ok(Fence(name))
    }

    pub(super) fn is_capturing(&self, stream: Stream) -> Result<bool, DriverError> {
        Queue::find(self.runtime, self.home, stream)?.map_or(Ok(false), |queue| queue.is_capturing())
    }

    /// The fence that stands for `fence`, or `None` while its stream is being captured.
    fn resolve(&self, fence: Fence) -> Result<Option<Fence>, DriverError> {
        let postponed = lock(&self.events).postponed.get(&fence.0).copied();
        match postponed {
            None => Ok(Some(fence)),
            Some(Postponed::Recorded(recorded)) => Ok(Some(recorded)),
            Some(Postponed::Waiting(stream)) if self.is_capturing(stream)? => Ok(None),
            Some(Postponed::Waiting(stream)) => {
                let recorded = self.record(stream)?;
                lock(&self.events).postponed.insert(fence.0, Postponed::Recorded(recorded));
                Ok(Some(recorded))
            }
        }
    }

    pub(super) fn record(&self, stream: Stream) -> Result<Fence, DriverError> {
        let Some(queue) = Queue::find(self.runtime, self.home, stream)? else { return Ok(PASSED) };
        let event = queue.run(|api, stream| {
            let event = self.spare_for(queue.context).map_or_else(|| create(api, queue.context), Ok)?;
            // SAFETY: the event is ours alone, and `run` keeps the stream alive.
            unsafe { api.record_event(event.handle, stream) }.map(|()| event).inspect_err(|_| destroy(event))
        })?;
        Ok(event.map_or(PASSED, |event| {
            lock(&self.events).recorded.insert(event.handle, event);
            Fence(event.handle as u64)
        }))
    }

    pub(crate) fn query(&self, fence: Fence) -> Result<bool, DriverError> {
        let Some(fence) = self.resolve(fence)? else { return Ok(false) };
        let Some(event) = self.event(fence) else { return Ok(true) };
        let mut status = 0;
        // SAFETY: the event lives until its fence is discarded, which never happens during another call on it.
        unsafe { self.home.api.query_event(event.handle, &mut status) }.map(|()| status == COMPLETE)
    }

    pub(crate) fn wait(&self, fence: Fence, timeout: Duration) -> Result<bool, DriverError> {
        let Some(fence) = self.resolve(fence)? else { return Ok(false) };
        let Some(event) = self.event(fence) else { return Ok(true) };
        // SAFETY: as in `query`.
        match event.context.run(|api| unsafe { api.wait_event(event.handle, milliseconds(timeout)) }) {
            Err(error) if code::is_timeout(&error) => Ok(false),
            Err(error) if code::is_unsupported(&error) => self.poll(fence, timeout),
            result => result.map(|()| true),
        }
    }

    /// Waits on a runtime whose own wait has no timeout.
    fn poll(&self, fence: Fence, timeout: Duration) -> Result<bool, DriverError> {
        let started = Instant::now();
        while !self.query(fence)? {
            let waited = started.elapsed();
            if waited >= timeout {
                return Ok(false);
            }
            std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        }
        Ok(true)
    }

    pub(crate) fn stream_wait(&self, stream: Stream, fence: Fence) -> Result<(), Fault<DriverError>> {
        let fence = self.resolve(fence)?.ok_or(Fault::Unsupported)?;
        let Some(event) = self.event(fence) else { return Ok(()) };
        // A closed stream's own fences pass at once, so the host has to wait in its place.
        let queue = Queue::find(self.runtime, self.home, stream)?.ok_or(Fault::Unsupported)?;
        if event.context.device.id != queue.context.device.id {
            return Err(Fault::Unsupported);
        }
        // SAFETY: as in `query`, and `run` keeps the stream alive.
        queue.run(|api, stream| unsafe { api.stream_wait(stream, event.handle) })?.ok_or(Fault::Unsupported)
    }

    /// A wait that is already queued keeps the record that it saw, so even a pending event can be reused.
    pub(crate) fn discard(&self, fence: Fence) {
        let mut events = lock(&self.events);
        let fence = match events.postponed.remove(&fence.0) {
            Some(Postponed::Waiting(_)) => return,
            Some(Postponed::Recorded(recorded)) => recorded,
            None => fence,
        };
        match events.recorded.remove(&(fence.0 as Handle)) {
            Some(event) if event.reusable && events.spare.len() < MOST_SPARE => events.spare.push(event),
            Some(event) => {
                drop(events);
                destroy(event);
            }
            None => {}
        }
    }

    /// Waits for all the work of the home device, or of every device that we have opened.
    pub(crate) fn quiesce(&self, everywhere: bool) -> Result<(), DriverError> {
        let wanted = |device: &&Device| device.id == self.home.id || everywhere && device.is_open();
        self.runtime.devices().iter().filter(wanted).try_for_each(Device::synchronize)
    }

    fn event(&self, fence: Fence) -> Option<Event> {
        lock(&self.events).recorded.get(&(fence.0 as Handle)).copied()
    }

    fn spare_for(&self, context: Context) -> Option<Event> {
        let spare = &mut lock(&self.events).spare;
        let fits = |event: &Event| context.is_default() && event.context.device.id == context.device.id;
        spare.iter().rposition(fits).map(|index| spare.swap_remove(index))
    }
}

impl Drop for Fences {
    fn drop(&mut self) {
        if !self.home.api.is_forked() {
            let Events { recorded, spare, .. } = std::mem::take(&mut *lock(&self.events));
            recorded.into_values().chain(spare).for_each(destroy);
        }
    }
}

/// Makes an event of `context`, which is current.
fn create(api: &Api, context: Context) -> Result<Event, DriverError> {
    let mut handle = 0;
    let reusable = match api.create_reusable_event(&mut handle, EVENT_FLAGS) {
        Err(error) if code::is_unsupported(&error) => api.create_event(&mut handle).map(|()| false),
        result => result.map(|()| context.is_default()),
    }?;
    Ok(Event { handle, context, reusable })
}

fn destroy(event: Event) {
    // SAFETY: the event is in no table, so nothing uses it again. ACL allows destroying a pending one.
    clean_up(|| event.context.run(|api| unsafe { api.destroy_event(event.handle) }));
}
