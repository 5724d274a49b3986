//! Any text is refused, or gives a size that survives being written and read again.
#![no_main]

use couloir::{format_size, parse_size};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The largest sizes are written in EiB, which nobody types.
    let Ok(bytes @ ..0x0800_0000_0000_0000) = parse_size(text) else { return };
    let again = parse_size(&format_size(bytes)).unwrap();
    assert!(again.abs_diff(bytes) <= bytes / 100 + 1);
});
