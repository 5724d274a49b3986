//! Any events of a Chrome trace.
#![no_main]

mod readers;

libfuzzer_sys::fuzz_target!(|events: &[u8]| {
    readers::read(&[b"{\"traceEvents\":[", events, b"]}"].concat());
});
