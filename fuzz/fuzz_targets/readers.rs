//! What the targets of the readers have in common.

use couloir_cli::trace::Trace;
use couloir_cli::verdict::{Diagnosis, Explanation};

/// A file is refused, or gives a consistent trace that can be explained.
pub fn read(file: &[u8]) -> Option<Trace> {
    let trace = Trace::read("fuzz", file, None).ok()?;
    trace.assert_consistent();
    // Mapping terabytes page by page would take all the fuzzer's time.
    if trace.summary.allocated_bytes < 1 << 32 {
        let diagnosis = Diagnosis::new(&trace, true).expect("the replay fails only for lack of memory");
        let _ = Explanation::new(&trace, &diagnosis).to_string();
    }
    Some(trace)
}
