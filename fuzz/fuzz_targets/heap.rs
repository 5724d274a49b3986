//! Any list of actions on a heap over lent regions, checked against the model of its property test.
#![no_main]

#[path = "../../core/tests/heap/actions.rs"]
mod actions;
#[path = "../../core/tests/heap/lent.rs"]
mod lent;

libfuzzer_sys::fuzz_target!(|input: &[u8]| lent::run(input));
