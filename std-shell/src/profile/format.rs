//! The messages of pprof's `profile.proto`. A profile has addresses, and `pprof` finds their names in the mapped files.

use std::collections::BTreeMap;

use prost::Message;

use super::chance::PERIOD;
use super::mappings;
use super::samples::Holder;
use crate::os::threads::now;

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
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(uint64, tag = "3")]
    address: u64,
}

impl Profile {
    fn string(&mut self, text: &str) -> u64 {
        self.string_table.push(text.into());
        self.string_table.len() as u64 - 1
    }

    fn value_type(&mut self, kind: &str, unit: &str) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }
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
    for (id, mappings::Mapping { addresses, offset, path }) in (1..).zip(&code) {
        let (memory_start, memory_limit, filename) = (addresses.start, addresses.end, profile.string(path));
        profile.mapping.push(Mapping { id, memory_start, memory_limit, file_offset: *offset, filename });
    }
    let index_of = |address: u64| code.iter().position(|mapping| mapping.addresses.contains(&address));
    let mut ids = BTreeMap::new();
    for holder in holders {
        // A return address can belong to the line, or the function, after the call.
        let calls = holder.stack.frames().iter().map(|&frame| frame as u64 - 1);
        let calls = calls.skip_while(|&call| index_of(call).is_some_and(|index| code[index].is_ours()));
        let locate = |address| {
            *ids.entry(address).or_insert_with(|| {
                let id = profile.location.len() as u64 + 1;
                let mapping_id = index_of(address).map_or(0, |index| index as u64 + 1);
                profile.location.push(Location { id, mapping_id, address });
                id
            })
        };
        let value = [holder.blocks, holder.bytes].map(|estimate| (estimate + 0.5) as u64).into();
        profile.sample.push(Sample { location_id: calls.map(locate).collect(), value });
    }
    profile.encode_to_vec()
}
