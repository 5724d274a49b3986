//! The Chrome trace of `torch.profiler`, read one event at a time.

use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufReader, Read};

use couloir::format_size;
use indexmap::IndexSet;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_bytes::ByteBuf;
use serde_json::Value;
use serde_json::error::Category;

use super::collect::Log;
use super::{Kind, Record, Source};
use crate::trace::builder::Builder;
use crate::trace::column::quoted;
use crate::trace::origins::Frame;
use crate::trace::{Fault, limits, unusable};

/// PyTorch's numbers for kinds of device.
const CPU: i64 = 0;
const NPU: i64 = 20;

/// Names are bytes because the profiler copies them from Python without checking that they are text.
#[derive(Deserialize, Default)]
#[serde(default, expecting = "an event")]
struct Event {
    name: ByteBuf,
    cat: ByteBuf,
    pid: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Deserialize, Default)]
#[serde(default, expecting = "an event's arguments")]
struct Arguments {
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Device Type")]
    device_type: Value,
    #[serde(rename = "Device Id")]
    device: Value,
    #[serde(rename = "Total Allocated")]
    allocated: Value,
    #[serde(rename = "Total Reserved")]
    reserved: Value,
}

pub(in crate::trace) fn read(source: impl Read, device: Option<usize>) -> Result<Builder, Fault> {
    let allowance = &Cell::new(limits::JSON_EVENT_BYTES);
    let mut reader = Reader {
        allowance,
        log: Log::default(),
        threads: IndexSet::new(),
        optimizer: None,
        has_events: false,
    };
    let source = BufReader::with_capacity(1 << 16, Bounded { source, allowance });
    let mut json = serde_json::Deserializer::from_reader(source);
    match (&mut reader).deserialize(&mut json).and_then(|()| json.end()) {
        Err(error) if error.classify() == Category::Eof => {
            Err(Fault::at(error.line() as u64, "the JSON is cut short here, and its events are in no order"))
        }
        Err(error) if error.classify() == Category::Data && !reader.has_events => {
            Err(unusable::OTHER_JSON.into())
        }
        Err(error) => Err(error.into()),
        Ok(()) if !reader.has_events => Err(unusable::OTHER_JSON.into()),
        Ok(()) => reader.log.finish(device, unusable::NO_MEMORY_EVENTS),
    }
}

/// Fails once its allowance is spent, since the parser keeps any one string whole.
struct Bounded<'a, R> {
    source: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64).ok_or_else(|| {
            let limit = format_size(limits::JSON_EVENT_BYTES);
            io::Error::other(format!("the JSON goes on past the limit of {limit} with no event"))
        })?;
        self.allowance.set(left);
        Ok(count)
    }
}

struct Reader<'a> {
    allowance: &'a Cell<u64>,
    log: Log,
    threads: IndexSet<[u64; 2]>,
    /// The first optimizer that took a step. Only its steps count.
    optimizer: Option<ByteBuf>,
    has_events: bool,
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

/// A trace is a list of events, or an object with that list under `traceEvents`.
impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<ByteBuf>()? {
            match &key[..] {
                b"traceEvents" => members.next_value_seed(&mut *self)?,
                _ => members.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        for _ in 0..=limits::EVENTS {
            let Some(event) = events.next_element::<Event>()? else { return Ok(()) };
            if !event.name.is_empty() {
                self.allowance.set(limits::JSON_EVENT_BYTES);
                self.has_events = true;
            }
            self.event(event).map_err(de::Error::custom)?;
        }
        Err(de::Error::custom(format!("past the limit of {} events", limits::EVENTS)))
    }
}

impl Reader<'_> {
    fn event(&mut self, event: Event) -> Result<(), String> {
        match (&event.name[..], &event.cat[..]) {
            (b"[memory]" | b"[OutOfMemory]", _) => self.memory(&event),
            // A built-in function has an address in its name, which would tell equal stacks apart.
            (name, b"python_function") if name.starts_with(b"<built-in") => Ok(()),
            (_, b"cpu_op" | b"Operator" | b"user_annotation" | b"python_function") => self.call(event),
            _ => Ok(()),
        }
    }

    fn memory(&mut self, event: &Event) -> Result<(), String> {
        let lacks = |key| format!("a memory event has no number for `{key}`");
        let arguments = event.args.as_ref().ok_or_else(|| lacks("Bytes"))?;
        let bytes = integer(&arguments.bytes, "Bytes")?.ok_or_else(|| lacks("Bytes"))?;
        let unsigned = |value, key| {
            integer(value, key).map(|number| number.and_then(|number| u64::try_from(number).ok()))
        };
        let kind = match bytes {
            0 => return Ok(()),
            _ if &event.name[..] == b"[OutOfMemory]" => Kind::Fail,
            1.. => Kind::Alloc,
            _ => Kind::Free,
        };
        let device_type =
            integer(&arguments.device_type, "Device Type")?.ok_or_else(|| lacks("Device Type"))?;
        let device = unsigned(&arguments.device, "Device Id")?.unwrap_or(0) as usize;
        let device = (device_type != CPU).then_some(device);
        let (process, is_npu) = (identity(&event.pid), device_type == NPU);
        let record = Record {
            time: nanoseconds(&event.ts).ok_or_else(|| lacks("ts"))?,
            kind,
            id: match arguments.address.as_u64() {
                None => integer(&arguments.address, "Addr")?.map(i64::cast_unsigned),
                address => address,
            },
            bytes: bytes.unsigned_abs(),
            thread: self.thread(event),
            allocated: unsigned(&arguments.allocated, "Total Allocated")?,
            // The CPU's allocator keeps no cache, and always says 0.
            reserved: unsigned(&arguments.reserved, "Total Reserved")?.filter(|&bytes| bytes > 0),
            ..Record::default()
        };
        self.log.push(Source { rank: 0, allocator: "PyTorch", process, device, is_npu }, record)
    }

    fn call(&mut self, event: Event) -> Result<(), String> {
        let Some((start, length)) = nanoseconds(&event.ts).zip(nanoseconds(&event.dur)) else {
            return Ok(());
        };
        let (name, end, process) = (&event.name, start.saturating_add(length), identity(&event.pid));
        if name.starts_with(b"ProfilerStep#") {
            return self.log.push_step(end, process, 0);
        }
        if name.starts_with(b"Optimizer.step#") && self.optimizer.get_or_insert_with(|| name.clone()) == name
        {
            self.log.push_step(end, process, 1)?;
        }
        match (self.thread(&event), self.log.builder.origins.frame(Frame::parse(name))) {
            (thread @ 1.., Some(frame)) => {
                self.log.push_span([start, end], thread, frame, name.starts_with(b"aten::"))
            }
            _ => Ok(()),
        }
    }

    /// 0 once there are too many. Such a thread's blocks have no stack.
    fn thread(&mut self, event: &Event) -> u16 {
        let thread = [&event.pid, &event.tid].map(identity);
        if self.threads.len() < limits::SOURCES - 1 {
            self.threads.insert(thread);
        }
        self.threads.get_index_of(&thread).map_or(0, |index| index as u16 + 1)
    }
}

/// A script that loads and saves a trace may write `512.0`, which is exact below 2^53.
fn integer(value: &Value, key: &str) -> Result<Option<i64>, String> {
    let exact = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 2f64.powi(53));
    match value.as_i64().or(exact.map(|number| number as i64)) {
        None if !value.is_null() => Err(format!(
            "`{key}` is {}, and not a whole number with all its digits",
            quoted(value.to_string().as_bytes())
        )),
        number => Ok(number),
    }
}

/// A process or thread, which some releases write as a string.
fn identity(name: &Value) -> u64 {
    let number = name.as_u64().or_else(|| name.as_str()?.parse().ok());
    number.unwrap_or_else(|| BuildHasherDefault::<DefaultHasher>::default().hash_one(name))
}

fn nanoseconds(microseconds: &Value) -> Option<u64> {
    let exact = microseconds.as_u64().map(|whole| whole.saturating_mul(1000));
    exact.or_else(|| {
        microseconds.as_f64().filter(|&time| time >= 0.0).map(|time| (time * 1000.0).round() as u64)
    })
}
