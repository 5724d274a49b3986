//! The messages of pprof's `profile.proto`.

use std::collections::BTreeMap;

use prost::Message;

use super::chance::PERIOD;
use super::samples::Holder;
use super::{mappings, symbols};
use crate::os::threads::now;
use crate::stacks::interpreter;

/// `pprof` leaves out these functions and all that they call. This covers a couloir that is linked into the program.
const ALLOCATORS: &str = "(_?\\$LT\\$|<)?(\\$RF\\$|&)?couloir(_core|_ffi)?(::|\\.\\.).*|couloir_(pool_)?alloc.*\
    |(__rustc.*::)?__rust_(alloc|alloc_zeroed|realloc)|<?alloc::(alloc|raw_vec)::.*";

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "7")]
    drop_frames: u64,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comment: Vec<u64>,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    kind: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    memory_start: u64,
    #[prost(uint64, tag = "3")]
    memory_limit: u64,
    #[prost(uint64, tag = "4")]
    file_offset: u64,
    #[prost(uint64, tag = "5")]
    filename: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "3")]
    system_name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}

impl Profile {
    fn string(&mut self, text: &str) -> u64 {
        self.string_table.push(text.into());
        self.string_table.len() as u64 - 1
    }

    fn source_line(&mut self, line: &interpreter::Line) -> Line {
        let (name, filename) = (self.string(&line.function), self.string(&line.file));
        self.line(Function { name, filename, ..Function::default() }, line.number)
    }

    /// `pprof` demangles a name that is also the system's.
    fn symbol(&mut self, name: &str) -> Line {
        let name = self.string(name);
        self.line(Function { name, system_name: name, ..Function::default() }, 0)
    }

    /// `pprof` merges the functions of one name and file.
    fn line(&mut self, function: Function, line: u32) -> Line {
        let id = self.function.len() as u64 + 1;
        self.function.push(Function { id, ..function });
        Line { function_id: id, line }
    }

    fn value_type(&mut self, kind: &str, unit: &str) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }
}

/// A return address can belong to the line, or the function, after the call.
fn call_before(frame: usize) -> u64 {
    frame as u64 - 1
}

/// `occasion` says when the profile was taken.
pub(super) fn encode(holders: &[Holder], occasion: &str) -> Vec<u8> {
    let mut profile =
        Profile { string_table: vec![String::new()], period: PERIOD as u64, ..Profile::default() };
    profile.time_nanos = now(libc::CLOCK_REALTIME).as_nanos() as u64;
    profile.sample_type =
        vec![profile.value_type("inuse_objects", "count"), profile.value_type("inuse_space", "bytes")];
    profile.period_type = Some(profile.value_type("space", "bytes"));
    profile.drop_frames = profile.string(ALLOCATORS);
    profile.comment = vec![profile.string(&format!("couloir: process {}, {occasion}", std::process::id()))];

    let code = mappings::of_code();
    let index_of = |address: u64| code.iter().position(|mapping| mapping.addresses.contains(&address));
    let native = holders.iter().filter(|holder| !holder.stack.is_interpreted);
    let mut names = symbols::Names::new();
    names.extend(native.flat_map(|holder| holder.stack.frames()).map(|&frame| (call_before(frame), None)));
    for (id, mapping) in (1..).zip(&code) {
        let (memory_start, memory_limit) = (mapping.addresses.start, mapping.addresses.end);
        let (file_offset, filename) = (mapping.offset, profile.string(&mapping.path));
        let has_functions = symbols::find(mapping, &mut names).is_some();
        profile.mapping.push(Mapping {
            id,
            memory_start,
            memory_limit,
            file_offset,
            filename,
            has_functions,
        });
    }
    let mut ids = BTreeMap::new();
    for Holder { stack, blocks, bytes, .. } in holders {
        let is_ours = |frame| index_of(call_before(frame)).is_some_and(|index| code[index].is_ours());
        let mut location_id = Vec::new();
        for &frame in stack.frames().iter().skip_while(|&&frame| !stack.is_interpreted && is_ours(frame)) {
            location_id.push(*ids.entry(frame).or_insert_with(|| {
                let mut location = Location { id: profile.location.len() as u64 + 1, ..Location::default() };
                if stack.is_interpreted {
                    location.line.extend(interpreter::line(frame).map(|line| profile.source_line(&line)));
                } else {
                    location.address = call_before(frame);
                    location.mapping_id = index_of(location.address).map_or(0, |index| index as u64 + 1);
                    location.line.extend(names[&location.address].as_ref().map(|name| profile.symbol(name)));
                }
                profile.location.push(location);
                profile.location.len() as u64
            }));
        }
        let value = [blocks, bytes].map(|estimate| (estimate + 0.5) as u64).into();
        profile.sample.push(Sample { location_id, value });
    }
    profile.encode_to_vec()
}
