//! Lists of actions on a pool, with streams and injected failures, against the model device.
#![no_main]
#![allow(dead_code)]

#[path = "../../core/tests/pool/device.rs"]
mod device;
#[path = "../../core/tests/pool/inspector.rs"]
mod inspector;
#[path = "../../core/tests/pool/program.rs"]
mod program;
#[path = "../../core/tests/pool/rig.rs"]
mod rig;

use couloir_core::MemoryKind;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&kind, actions)) = bytes.split_first() {
        let kinds = [MemoryKind::Fixed, MemoryKind::Segments, MemoryKind::Pages, MemoryKind::Pages];
        program::run(kinds[usize::from(kind) % kinds.len()], actions);
    }
});
