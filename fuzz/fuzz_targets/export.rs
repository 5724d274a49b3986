//! Any bytes are refused, or give an export that lies inside its memory and survives being written and read again.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| couloir::internal::check_export_parser(bytes));
