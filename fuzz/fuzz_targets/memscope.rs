//! Any rows of memscope's CSV.
#![no_main]

mod readers;

const HEADER: &[u8] =
    b"Event,Event Type,Name,Timestamp(ns),Process Id,Device Id,Ptr,Attr,Call Stack(Python)\n";

libfuzzer_sys::fuzz_target!(|rows: &[u8]| {
    readers::read(&[HEADER, rows].concat());
});
