//! Any file is refused, or gives a consistent trace whose bytes every model accounts for.
#![no_main]

mod readers;

use couloir_cli::baseline::{Device, Model, Policy};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Some(trace) = readers::read(file) else { return };
    let limit = Some(trace.summary.peak_live_bytes + (64 << 20));
    for policy in Policy::ALL {
        let mut model = Model::new(policy, Device { limit, npu_padding: true });
        let _ = trace.events().try_for_each(|event| model.apply(event.unwrap()));
        assert_eq!(model.layout().totals().iter().sum::<u64>(), model.held_bytes());
        model.end_pass();
        model.release_cache();
        assert_eq!(model.held_bytes(), 0);
    }
});
