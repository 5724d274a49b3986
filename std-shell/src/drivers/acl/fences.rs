//! Fences, as pooled ACL events.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use couloir_core::{Backend, Capabilities, Fence, MemoryKind, Properties, Stream};

use super::api::{Api, Handle};
use super::card::{Card, Context, is_capturing};
use super::code::{self, milliseconds};
use super::event_queue::EventQueue;
use super::runtime::Runtime;
use crate::drivers::Done;
use crate::os::{lock::Mutex, threads::wait_until};
use crate::{DriverError, DriverErrorKind, Error};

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
    /// If it is a framework's: the queue that has it, and its stream.
    queued: Option<(&'static dyn EventQueue, Handle)>,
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
    /// Fences on streams that are being captured or are orphans, by serial number.
    postponed: BTreeMap<u64, Postponed>,
    serial: u64,
}

/// The fences of one pool, on the streams of any device.
pub(crate) struct Fences {
    runtime: Runtime,
    home: &'static Card,
    /// Whether every device can reach the pool's memory, and not only `home`.
    is_shared: bool,
    /// For waits on whole devices. It starts as the runtime's.
    pub(crate) timeout: Duration,
    /// Whether the pool takes its fences from the runtime's event queue, if there is one.
    pub(crate) is_for_framework: bool,
    events: Mutex<Events>,
}

impl Fences {
    /// Opens `device`, whose default context owns the raw streams that name no other.
    pub(crate) fn new(runtime: Runtime, device: u32, is_shared: bool) -> Result<Self, Error> {
        let home = runtime.device(device)?;
        home.default_context()?;
        Ok(Self {
            runtime,
            home,
            is_shared,
            timeout: runtime.timeout(),
            is_for_framework: false,
            events: Mutex::default(),
        })
    }

    /// The fence that stands for `fence`, or `None` while it cannot be recorded.
    fn resolve(&self, fence: Fence) -> Result<Option<Fence>, DriverError> {
        let postponed = self.events.lock().postponed.get(&fence.0).copied();
        match postponed {
            None => Ok(Some(fence)),
            Some(Postponed::Recorded(recorded)) => Ok(Some(recorded)),
            Some(Postponed::Waiting(stream)) => {
                let Some(recorded) = self.try_record(stream)? else { return Ok(None) };
                let mut events = self.events.lock();
                if let Some(&Postponed::Recorded(first)) = events.postponed.get(&fence.0) {
                    // Another thread has been quicker.
                    drop(events);
                    self.discard(recorded);
                    return Ok(Some(first));
                }
                events.postponed.insert(fence.0, Postponed::Recorded(recorded));
                Ok(Some(recorded))
            }
        }
    }

    /// Records a fence, even into a capture.
    pub(crate) fn record_now(&self, stream: Stream) -> Result<Fence, DriverError> {
        let Some(raw) = self.runtime.find_stream(self.home, stream)? else { return Ok(PASSED) };
        // SAFETY: `run` keeps the stream alive.
        Ok(raw.run(|api, stream| unsafe { self.record_event(api, raw.context, stream) })?.unwrap_or(PASSED))
    }

    /// Records a fence, unless the stream is being captured or is an orphan.
    pub(crate) fn try_record(&self, stream: Stream) -> Result<Option<Fence>, DriverError> {
        let Some(raw) = self.runtime.find_stream(self.home, stream)? else { return Ok(Some(PASSED)) };
        // SAFETY: `run` keeps the stream alive.
        let recorded = raw.run(|api, stream| unsafe {
            (!is_capturing(api, stream)?).then(|| self.record_event(api, raw.context, stream)).transpose()
        });
        match recorded {
            Err(_) if raw.is_orphan() => Ok(None),
            recorded => Ok(recorded?.unwrap_or(Some(PASSED))),
        }
    }

    /// # Safety
    /// `stream` must be alive, and of `context`, which is current.
    unsafe fn record_event(&self, api: &Api, context: Context, stream: Handle) -> Result<Fence, DriverError> {
        let event = self.spare_for(context).map_or_else(|| create(api, context), Ok)?;
        // SAFETY: the event is ours alone, and the caller vouches for the stream.
        unsafe { api.record_event(event.handle, stream) }.inspect_err(|_| destroy(event))?;
        self.events.lock().recorded.insert(event.handle, event);
        Ok(Fence(event.handle as u64))
    }

    /// The framework's queue, if the pool is its own.
    pub(crate) fn framework_queue(&self) -> Option<&'static dyn EventQueue> {
        self.runtime.event_queue().filter(|_| self.is_for_framework)
    }

    /// Has the framework record a fence, if the pool and the stream are its own.
    fn record_in_framework(&self, stream: Stream) -> Result<Option<Fence>, DriverError> {
        let Some(queue) = self.framework_queue() else {
            return Ok(None);
        };
        let Some(raw) = self.runtime.find_stream(self.home, stream)? else { return Ok(None) };
        let handle @ 1.. = queue.record(raw.handle).ok_or_else(queue_failed)? else { return Ok(None) };
        let event =
            Event { handle, context: raw.context, reusable: false, queued: Some((queue, raw.handle)) };
        self.events.lock().recorded.insert(handle, event);
        Ok(Some(Fence(handle as u64)))
    }

    /// Makes the work queued on `stream` from now on wait for `fence`. Returns `false` if only the host can wait for it.
    pub(crate) fn queue_wait(&self, stream: Stream, fence: Fence) -> Result<bool, DriverError> {
        let Some(fence) = self.resolve(fence)? else { return Ok(false) };
        let Some(event) = self.event(fence) else { return Ok(true) };
        // A closed stream's own fences pass at once, so the host has to wait in its place.
        let raw = self.runtime.find_stream(self.home, stream)?;
        let Some(raw) = raw.filter(|raw| raw.context.device.id == event.context.device.id) else {
            return Ok(false);
        };
        // SAFETY: as in `has_passed`, and `run` keeps the stream alive.
        Ok(raw.run(|api, stream| unsafe { api.stream_wait(stream, event.handle) })?.is_some())
    }

    /// If `stream` is an orphan, waits for its whole device in its place. Says whether the stream is closed now.
    pub(crate) fn wait_for_orphan(&self, stream: Stream, timeout: Duration) -> Result<bool, DriverError> {
        let find = || self.runtime.find_stream(self.home, stream);
        if let Some(raw) = find()?.filter(|raw| raw.is_orphan() && raw.context.is_default()) {
            raw.context.device.synchronize(timeout)?;
        }
        Ok(find()?.is_none())
    }

    pub(crate) fn has_passed(&self, fence: Fence) -> Result<bool, DriverError> {
        let Some(fence) = self.resolve(fence)? else { return Ok(false) };
        let Some(event) = self.event(fence) else { return Ok(true) };
        if let Some((queue, _)) = event.queued {
            return queue.query(event.handle).ok_or_else(queue_failed);
        }
        let mut status = 0;
        // SAFETY: the event lives until its fence is discarded, which never happens during another call on it.
        unsafe { self.home.api.query_event(event.handle, &mut status) }.map(|()| status == COMPLETE)
    }

    pub(crate) fn wait_for(&self, fence: Fence, timeout: Duration) -> Result<bool, DriverError> {
        let Some(fence) = self.resolve(fence)? else {
            let postponed = self.events.lock().postponed.get(&fence.0).copied();
            // Another thread may have recorded it since.
            let Some(Postponed::Waiting(stream)) = postponed else { return self.wait_for(fence, timeout) };
            return match self.wait_for_orphan(stream, timeout) {
                Err(error) if error.kind == DriverErrorKind::TimedOut => Ok(false),
                // Nothing that this call can do would let the fence be recorded.
                Ok(false) => Err(code::capturing("aclrtSynchronizeEventWithTimeout")),
                result => result,
            };
        };
        let Some(event) = self.event(fence) else { return Ok(true) };
        event.queued.map(|(_, stream)| event.context.device.drain_launches(Some(stream))).transpose()?;
        // SAFETY: as in `has_passed`.
        match event.context.run(|api| unsafe { api.wait_event(event.handle, milliseconds(timeout)) }) {
            Err(error) if error.kind == DriverErrorKind::TimedOut => Ok(false),
            // This release's own wait has no timeout.
            Err(error) if error.kind == DriverErrorKind::Unsupported => {
                wait_until(timeout, || Some(self.has_passed(fence)).filter(|passed| *passed != Ok(false)))
                    .unwrap_or(Ok(false))
            }
            result => result.map(|()| true),
        }
    }

    fn event(&self, fence: Fence) -> Option<Event> {
        self.events.lock().recorded.get(&(fence.0 as Handle)).copied()
    }

    fn spare_for(&self, context: Context) -> Option<Event> {
        let spare = &mut self.events.lock().spare;
        let fits = |event: &Event| context.is_default() && event.context.device.id == context.device.id;
        spare.iter().rposition(fits).map(|index| spare.swap_remove(index))
    }
}

/// A backend with no memory, for others to forward their fence calls to.
impl Backend for Fences {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Fixed);
        properties.capabilities = Capabilities::FENCES;
        properties
    }

    /// The pool may not know that the stream is being captured. An event recorded then would
    /// become part of the graph, and asking about it would spoil the capture. So the fence is recorded once the
    /// capture is over, and until then it has not passed.
    fn record(&self, stream: Stream) -> Done<Fence> {
        if let Some(fence) = self.record_in_framework(stream)? {
            return Ok(fence);
        }
        if let Some(fence) = self.try_record(stream)? {
            return Ok(fence);
        }
        let mut events = self.events.lock();
        events.serial += 1;
        let name = POSTPONED | events.serial;
        events.postponed.insert(name, Postponed::Waiting(stream));
        Ok(Fence(name))
    }

    fn query(&self, fence: Fence) -> Done<bool> {
        Ok(self.has_passed(fence)?)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Done<bool> {
        self.wait_for(fence, timeout).map_err(code::wait_fault)
    }

    /// A wait that is already queued keeps the record that it saw, so even a pending event can be reused.
    fn discard(&self, fence: Fence) {
        let mut events = self.events.lock();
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
    fn quiesce(&self) -> Done {
        let wanted = |device: &&Card| device.id == self.home.id || self.is_shared && device.is_open();
        let started = Instant::now();
        let wait = |device: &'static Card| {
            device.synchronize(self.timeout.saturating_sub(started.elapsed())).map_err(code::wait_fault)
        };
        self.runtime.devices().iter().filter(wanted).try_for_each(wait)
    }
}

impl Drop for Fences {
    fn drop(&mut self) {
        if !self.home.api.is_forked() {
            let Events { recorded, spare, .. } = std::mem::take(&mut *self.events.lock());
            recorded.into_values().chain(spare).for_each(destroy);
        }
    }
}

/// Makes an event of `context`, which is current.
fn create(api: &Api, context: Context) -> Result<Event, DriverError> {
    let mut handle = 0;
    let reusable = match api.create_reusable_event(&mut handle, EVENT_FLAGS) {
        Err(error) if error.kind == DriverErrorKind::Unsupported => {
            api.create_event(&mut handle).map(|()| false)
        }
        result => result.map(|()| context.is_default()),
    }?;
    Ok(Event { handle, context, reusable, queued: None })
}

pub(super) fn queue_failed() -> DriverError {
    code::error("the event queue", code::FAILURE, "the framework could not queue its work, or query an event")
}

fn destroy(event: Event) {
    if let Some((queue, _)) = event.queued {
        return queue.release(event.handle);
    }
    // SAFETY: the event is in no table, so nothing uses it again. ACL allows destroying a pending one.
    event.context.release(move || event.context.run(|api| unsafe { api.destroy_event(event.handle) }));
}
