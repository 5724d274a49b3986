//! `HostHeap` beside mimalloc.
#![allow(missing_docs)]

use std::time::Duration;

use couloir::HostHeap;
use couloir_benches::heap::{JsonRun, shared_workloads};
use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use mimalloc::MiMalloc;

static HEAP: HostHeap = HostHeap::new();

fn workloads(criterion: &mut Criterion) {
    for ((name, ours), (_, theirs)) in shared_workloads().into_iter().zip(shared_workloads()) {
        let mut group = criterion.benchmark_group(format!("host_heap/{name}"));
        // Long samples of equal length, so that starting threads is a small part of each.
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function("couloir", |bencher| bencher.iter_custom(|steps| ours(&HEAP, steps)));
        group.bench_function("mimalloc", |bencher| bencher.iter_custom(|steps| theirs(&MiMalloc, steps)));
    }
}

fn json(criterion: &mut Criterion) {
    let programs =
        [("couloir", env!("CARGO_BIN_EXE_json_couloir")), ("mimalloc", env!("CARGO_BIN_EXE_json_mimalloc"))];
    let mut group = criterion.benchmark_group("host_heap/json");
    group.sampling_mode(SamplingMode::Flat).sample_size(10).measurement_time(Duration::from_secs(8));
    for (name, program) in programs {
        let mut peaks = Vec::new();
        let mut run = |_| {
            let run = JsonRun::of(program);
            peaks.push(run.peak_resident);
            run.time
        };
        group.bench_function(name, |bencher| bencher.iter_custom(|runs| (0..runs).map(&mut run).sum()));
        peaks.sort_unstable();
        if let Some(&median) = peaks.get(peaks.len() / 2) {
            println!("{name}: median peak resident size {}", couloir::format_size(median));
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = workloads, json
}
criterion_main!(benches);
