//! Events, in the three kinds that the three ways of making one give.

use std::sync::Arc;
use std::time::Instant;

use crate::args::{Args, Outcome, Stop, refuse, require};
use crate::capture::CapturedPoint;
use crate::code::*;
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
}

impl Event {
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
    fn event(&mut self, handle: u64) -> Outcome<&mut Event> {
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
        let valid = matches!(flags, 0x10 | 0x20 | 0x40) || (flags != 0 && flags & !0xB == 0);
        require(valid, RT_PARAM_INVALID, "bad event flags")?;
        let device = context.device;
        let event = Event {
            kind,
            flags,
            context: context.handle,
            device,
            record: Record::Never,
            recorded_at: None,
            queries: 0,
        };
        if event.is_resettable() {
            require(self.has_event_slot(device), RT_NO_EVENT_RESOURCE, "the device has no more events")?;
            self.devices[device].event_slots += 1;
        }
        self.devices[device].events.add(1);
        let handle = self.new_handle();
        self.events.insert(handle, event);
        self.hold(Resource::Event, handle, 0);
        out.put(handle)
    }

    fn destroy_event(&mut self, handle: u64) -> Outcome {
        let Some(event) = self.events.remove(&handle) else { return self.stale("event", handle) };
        self.devices[event.device].events.now -= 1;
        self.devices[event.device].event_slots -= u64::from(event.is_resettable());
        self.let_go(Resource::Event, handle);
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

    /// The point that the host would be asking about, if the event has been recorded.
    fn recorded_point(&mut self, handle: u64) -> Outcome<Option<Point>> {
        match self.event(handle)?.record.clone() {
            Record::Never => Ok(None),
            Record::At(point) => Ok(Some(point)),
            Record::Captured(point) => self.forbid_captured_event(point.graph),
        }
    }

    fn query_event(&mut self, handle: u64) -> Outcome<bool> {
        let Some(point) = self.recorded_point(handle)? else {
            return Ok(self.event(handle)?.kind == Kind::Ex);
        };
        let event = self.event(handle)?;
        event.queries += 1;
        if event.queries > self.config.patience {
            let _ = self.run_to(point.stream, point.position);
        }
        Ok(self.has_passed(point.stream, point.position))
    }

    fn event_time(&mut self, handle: u64) -> Outcome<Instant> {
        require(self.event(handle)?.flags & TIME_LINE != 0, RT_PARAM_INVALID, "the event keeps no time")?;
        match (self.recorded_point(handle)?, self.event(handle)?.recorded_at) {
            (Some(point), Some(time)) if self.has_passed(point.stream, point.position) => Ok(time),
            _ => refuse(RT_EVENT_NOT_COMPLETE, "the event has not happened"),
        }
    }

    fn synchronize_event(&mut self, handle: u64) -> Outcome {
        let Some(point) = self.recorded_point(handle)? else { return Ok(()) };
        self.run_to(point.stream, point.position)?;
        self.report_fault(point.stream)
    }

    fn wait_event(&mut self, address: u64, handle: u64) -> Outcome {
        let (id, event) = (self.own_stream(address)?, self.event(handle)?.clone());
        require(event.flags & SYNC != 0, RT_PARAM_INVALID, "a stream can wait only for a SYNC event")?;
        match event.record {
            Record::Captured(point) => self.wait_in_capture(id, point),
            _ if self.capture_of(id).is_some() => {
                let detail = format!("event {handle:#x} was not recorded in the capture");
                self.misuse(Rule::DuringCapture, RT_CAPTURE_DEPENDENCY, detail)
            }
            Record::At(point @ Point { stream, position, .. }) if !self.has_passed(stream, position) => {
                let mut merged = point.merged_with(&self.streams[&id].clock);
                merged.retain(|&other, &mut seen| !self.has_passed(other, seen));
                self.stream(id).clock = Arc::new(merged);
                self.enqueue(id, Work::Wait { stream, position });
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
