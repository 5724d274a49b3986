//! Events, in the three kinds that the three ways of making one give.

use std::time::Instant;

use crate::args::{Args, Outcome, Stop, refuse, require};
use crate::capture::CapturedPoint;
use crate::card::Name;
use crate::code::*;
use crate::context::Context;
use crate::ipc_event::{IPC, Latest};
use crate::queue::{Point, Work};
use crate::report::{Resource, Rule};
use crate::state::{State, calls};

const SYNC: u32 = 0x1;
const TIME_LINE: u32 = 0x8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    WithFlag,
    Ex,
}

#[derive(Clone)]
enum Record {
    Never,
    At(Point),
    Captured(CapturedPoint),
    /// The number of a record that another process has queued.
    Elsewhere(u64),
}

#[derive(Clone)]
pub(crate) struct Event {
    kind: Kind,
    flags: u32,
    context: u64,
    device: usize,
    record: Record,
    /// Work takes no time here, so an event has the host's time of its record.
    recorded_at: Option<Instant>,
    queries: u64,
    /// What an interprocess event is on the card, which then knows its latest record.
    pub(crate) object: Option<u64>,
}

impl Event {
    fn new(kind: Kind, flags: u32, context: Context) -> Self {
        let Context { handle: context, device, .. } = context;
        Self {
            kind,
            flags,
            context,
            device,
            record: Record::Never,
            recorded_at: None,
            queries: 0,
            object: None,
        }
    }

    /// Such an event holds one of the device's slots for life, and is reset between uses.
    fn is_resettable(&self) -> bool {
        self.kind == Kind::WithFlag && self.flags & SYNC != 0
    }
}

calls!(event_call(s, a) {
    "aclrtCreateEvent" => s.create_event(a, Kind::Plain, SYNC | TIME_LINE),
    "aclrtCreateEventWithFlag" => s.create_event(a, Kind::WithFlag, a[1] as u32),
    "aclrtCreateEventExWithFlag" => s.create_event(a, Kind::Ex, a[1] as u32),
    "aclrtDestroyEvent" => s.destroy_event(a.nonzero(0)?),
    "aclrtRecordEvent" => s.record_event(a.nonzero(0)?, a[1]),
    "aclrtResetEvent" => s.reset_event(a.nonzero(0)?, a[1]),
    "aclrtQueryEventStatus" => a.out(1)?.put(u32::from(s.query_event(a.nonzero(0)?)?)),
    "aclrtQueryEvent" => {
        require(s.event(a.nonzero(0)?)?.kind != Kind::Ex, RT_FEATURE_NOT_SUPPORT, "not for Ex events")?;
        a.out(1)?.put(u32::from(!s.query_event(a[0])?))
    },
    "aclrtSynchronizeEvent" | "aclrtSynchronizeEventWithTimeout" => s.synchronize_event(a.nonzero(0)?),
    "aclrtEventElapsedTime" => {
        let (start, end) = (s.event_time(a.nonzero(1)?)?, s.event_time(a.nonzero(2)?)?);
        a.out(0)?.put(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
    },
    "aclrtStreamWaitEvent" => s.wait_event(a[0], a.nonzero(1)?),
});

impl State {
    pub(crate) fn event(&mut self, handle: u64) -> Outcome<&mut Event> {
        if !self.events.contains_key(&handle) {
            return self.stale("event", handle);
        }
        Ok(self.events.get_mut(&handle).expect("just found"))
    }

    pub(crate) fn close_events_of(&mut self, context: u64) {
        let doomed = self.events.iter().filter(|(_, event)| event.context == context);
        for handle in doomed.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            let _ = self.destroy_event(handle);
        }
    }

    fn has_event_slot(&self, device: usize) -> bool {
        self.devices[device].event_slots < self.config.profile.event_limit()
    }

    fn create_event(&mut self, args: Args, kind: Kind, flags: u32) -> Outcome {
        let (out, context) = (args.out(0)?, self.context()?);
        let valid = matches!(flags, 0x10 | 0x20 | IPC) || (flags != 0 && flags & !0xB == 0);
        require(valid, RT_PARAM_INVALID, "bad event flags")?;
        if flags == IPC {
            require(kind == Kind::Ex, RT_FEATURE_NOT_SUPPORT, "only an Ex event can be interprocess")?;
            return out.put(self.add_ipc_event(context, self.create_ipc_object()?));
        }
        let (device, event) = (context.device, Event::new(kind, flags, context));
        if event.is_resettable() {
            require(self.has_event_slot(device), RT_NO_EVENT_RESOURCE, "the device has no more events")?;
            self.devices[device].event_slots += 1;
        }
        out.put(self.add_event(event))
    }

    pub(crate) fn add_ipc_event(&mut self, context: Context, object: u64) -> u64 {
        self.add_event(Event { object: Some(object), ..Event::new(Kind::Ex, IPC, context) })
    }

    fn add_event(&mut self, event: Event) -> u64 {
        self.devices[event.device].events.add(1);
        let handle = self.new_handle();
        self.events.insert(handle, event);
        self.hold(Resource::Event, handle, 0);
        handle
    }

    fn destroy_event(&mut self, handle: u64) -> Outcome {
        let Some(event) = self.events.remove(&handle) else { return self.stale("event", handle) };
        self.devices[event.device].events.now -= 1;
        self.devices[event.device].event_slots -= u64::from(event.is_resettable());
        self.let_go(Resource::Event, handle);
        if let Some((card, object)) = self.card.as_ref().zip(event.object) {
            card.tell(|ledger| {
                ledger.end_export(Name::of(object));
                ledger.release(object);
            });
        }
        Ok(())
    }

    /// Takes a slot for a record, running the device until one is free.
    fn take_event_slot(&mut self, device: usize) -> Outcome {
        if !self.has_event_slot(device) {
            for id in self.streams_where(|stream| stream.device == device) {
                while !self.has_event_slot(device) && self.streams[&id].queue.len() > 0 {
                    if self.run_to(id, self.streams[&id].queue.finished + 1).is_err() {
                        break;
                    }
                }
            }
        }
        if !self.has_event_slot(device) {
            return Err(Stop::Blocked);
        }
        self.devices[device].event_slots += 1;
        Ok(())
    }

    fn record_event(&mut self, handle: u64, address: u64) -> Outcome {
        let (id, event) = (self.own_stream(address)?, self.event(handle)?.clone());
        if event.device != self.streams[&id].device {
            let detail = format!("event {handle:#x} belongs to device {}", event.device);
            return self.misuse(Rule::WrongContext, RT_STREAM_CONTEXT, detail);
        }
        if let Some(object) = event.object {
            self.event(handle)?.queries = 0;
            return self.record_ipc_event(object, id);
        }
        let needs_reset = event.is_resettable() && !matches!(event.record, Record::Never);
        require(!needs_reset, RT_PARAM_INVALID, "the event must be reset before it is recorded again")?;
        let record = match self.capture_of(id) {
            Some(capture) => Record::Captured(capture.point(id)),
            None => {
                if self.streams[&id].stalled || self.streams[&id].queue.len() > 0 {
                    let holds_slot = event.kind != Kind::WithFlag;
                    if holds_slot {
                        self.take_event_slot(event.device)?;
                    }
                    self.enqueue(id, Work::Record { holds_slot });
                }
                let stream = &self.streams[&id];
                Record::At(Point { stream: id, position: stream.queue.end(), clock: stream.clock.clone() })
            }
        };
        *self.event(handle)? = Event { record, recorded_at: Some(Instant::now()), queries: 0, ..event };
        Ok(())
    }

    fn reset_event(&mut self, handle: u64, address: u64) -> Outcome {
        self.own_stream(address)?;
        let event = self.event(handle)?;
        require(event.is_resettable(), RT_FEATURE_NOT_SUPPORT, "this kind of event cannot be reset")?;
        event.record = Record::Never;
        Ok(())
    }

    fn record_of(&mut self, handle: u64) -> Outcome<Record> {
        let event = self.event(handle)?;
        let Some(object) = event.object else { return Ok(event.record.clone()) };
        Ok(match self.latest_record(object)? {
            Latest::None => Record::Never,
            Latest::Here(point) => Record::At(point),
            Latest::Elsewhere(record) => Record::Elsewhere(record),
        })
    }

    /// As `record_of`, for the host, which may not ask about a captured record.
    fn record_for_host(&mut self, handle: u64) -> Outcome<Record> {
        match self.record_of(handle)? {
            Record::Captured(point) => self.forbid_captured_event(point.graph),
            record => Ok(record),
        }
    }

    fn query_event(&mut self, handle: u64) -> Outcome<bool> {
        let (record, patience) = (self.record_for_host(handle)?, self.config.patience);
        let event = self.event(handle)?;
        event.queries += 1;
        let due = event.queries > patience;
        match record {
            Record::At(point) => {
                if due {
                    let _ = self.run_to(point.stream, point.position);
                }
                Ok(self.has_passed(point.stream, point.position))
            }
            Record::Elsewhere(record) => Ok(due && matches!(self.demand_record(record), Ok(true))),
            _ => {
                event.queries = 0;
                Ok(event.kind == Kind::Ex)
            }
        }
    }

    fn event_time(&mut self, handle: u64) -> Outcome<Instant> {
        require(self.event(handle)?.flags & TIME_LINE != 0, RT_PARAM_INVALID, "the event keeps no time")?;
        match (self.record_for_host(handle)?, self.event(handle)?.recorded_at) {
            (Record::At(point), Some(time)) if self.has_passed(point.stream, point.position) => Ok(time),
            _ => refuse(RT_EVENT_NOT_COMPLETE, "the event has not happened"),
        }
    }

    fn synchronize_event(&mut self, handle: u64) -> Outcome {
        match self.record_for_host(handle)? {
            Record::At(point) => {
                self.run_to(point.stream, point.position)?;
                self.report_fault(point.stream)
            }
            Record::Elsewhere(record) => {
                require(self.demand_record(record)?, RT_EVENT_SYNC_TIMEOUT, "the recording process has died")
            }
            _ => Ok(()),
        }
    }

    fn wait_event(&mut self, address: u64, handle: u64) -> Outcome {
        let (id, event) = (self.own_stream(address)?, self.event(handle)?.clone());
        require(
            event.flags & (SYNC | IPC) != 0,
            RT_PARAM_INVALID,
            "a stream can wait only for a SYNC event",
        )?;
        if event.object.is_some() {
            self.forbid_ipc_event_in_capture(id)?;
        }
        match self.record_of(handle)? {
            Record::Captured(point) => self.wait_in_capture(id, point),
            _ if self.capture_of(id).is_some() => {
                let detail = format!("event {handle:#x} was not recorded in the capture");
                self.misuse(Rule::DuringCapture, RT_CAPTURE_DEPENDENCY, detail)
            }
            Record::At(point @ Point { stream, position, .. }) if !self.has_passed(stream, position) => {
                self.set_clock(id, point.merged_with(&self.streams[&id].clock));
                self.enqueue(id, Work::Wait { stream, position });
                Ok(())
            }
            Record::Elsewhere(record) => {
                self.wait_for_process(id, event.object.expect("only the card has such records"), record)
            }
            _ => Ok(()),
        }
    }
}
