//! Any pickle is refused, or gives a consistent trace and a map of no more than was reserved.
#![no_main]

mod readers;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let Some(trace) = readers::read(&[b"\x80\x04", body].concat()) else { return };
    let snapshot = trace.recorded.unwrap();
    assert!(snapshot.layout.unwrap().totals().iter().sum::<u64>() <= snapshot.peak_reserved_bytes);
});
