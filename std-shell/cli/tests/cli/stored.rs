//! Files that a release wrote, which every later one must open whole.

use couloir_cli::trace::{Event, Trace};

use crate::support::{MIB, events, repository};

fn stored(name: &str) -> Trace {
    let trace = Trace::open(repository().join("tests/release/stored").join(name)).unwrap();
    assert_eq!(trace.warnings, [""; 0]);
    trace
}

fn allocations(trace: &Trace) -> Vec<u64> {
    let size = |event| if let Event::Alloc { bytes, .. } = event { Some(bytes) } else { None };
    events(trace).into_iter().filter_map(size).collect()
}

/// Beside 40 MiB of weights, each of three steps used a block on two streams, and halved a small one.
#[test]
fn a_trace_of_version_1_opens_whole() {
    let trace = stored("trace.csv");
    let steps = [3, 25, 9].into_iter().flat_map(|n| [n * MIB, n * 1000, n * 500]);
    assert_eq!(allocations(&trace), [40 * MIB].into_iter().chain(steps).collect::<Vec<_>>());
    let summary = trace.summary;
    assert_eq!((summary.events, summary.uses, summary.steps, summary.streams), (22, 3, 3, 3));
    assert_eq!(summary.peak_live_bytes, 65 * MIB + 26_500);
}

/// Under torch_npu: weights, a tensor of two streams, a graph that is then dropped, and a request that fails.
#[test]
fn a_trace_of_version_2_opens_whole() {
    let trace = stored("trace-2.csv");
    assert_eq!(allocations(&trace), [40 * MIB - 32, 3 * MIB, 5 * MIB, 2000 * MIB]);
    let summary = trace.summary;
    assert_eq!((summary.events, summary.steps, summary.streams), (11, 1, 3));
}

/// It was written at the end of the trace of version 1.
#[test]
fn the_first_form_of_snapshot_opens_whole() {
    let trace = stored("snapshot.pickle");
    assert_eq!(allocations(&trace), [40 * MIB, 1500, 12_500, 4500]);
    assert_eq!(trace.recorded.unwrap().peak_reserved_bytes, 80 * MIB);
}
