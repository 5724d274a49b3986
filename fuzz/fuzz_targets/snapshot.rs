//! Any pickle is refused, or gives a consistent trace and a map of no more than was reserved.
#![no_main]

use couloir_cli::trace::Trace;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let Ok(trace) = Trace::read("fuzz", &[b"\x80\x04", body].concat()[..], None) else { return };
    trace.assert_consistent();
    let snapshot = trace.snapshot.unwrap();
    assert!(snapshot.layout.totals().iter().sum::<u64>() <= snapshot.peak_reserved_bytes);
});
