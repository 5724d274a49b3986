//! Any list of calls of the C API, checked against the model of its seeded test.
#![no_main]

#[path = "../../ffi-shell/tests/actions/device.rs"]
mod device;
#[path = "../../ffi-shell/tests/actions/interpreter.rs"]
mod interpreter;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    interpreter::run(input);
});
