//! A warm pass over each recorded trace: placement alone and the whole pool, beside `offset-allocator`.
#![allow(missing_docs)]

use std::time::{Duration, Instant};

use couloir_benches::engine::{Contender, LockedPool, Offset, Pass, Placement, Replay, name_of, trace_files};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};

/// Runs the benchmark, and returns the median time of a pass, unless a filter left it out.
fn time<C: Contender>(criterion: &mut Criterion, trace: &str, pass: &Pass) -> Option<f64> {
    let (mut replay, mut samples) = (Replay::<C>::warm(pass), Vec::new());
    let mut group = criterion.benchmark_group(format!("engine/{trace}"));
    group.throughput(Throughput::Elements(pass.events.len() as u64)).bench_function(C::NAME, |bencher| {
        bencher.iter_custom(|passes| {
            let started = Instant::now();
            (0..passes).for_each(|_| replay.run(pass));
            let took = started.elapsed();
            samples.push(took.as_secs_f64() / passes as f64);
            took
        });
    });
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

fn traces(criterion: &mut Criterion) {
    let mut ratios = Vec::new();
    for path in trace_files() {
        let (name, pass) = (name_of(&path), Pass::load(&path));
        let times =
            [time::<Offset>, time::<Placement>, time::<LockedPool>].map(|time| time(criterion, &name, &pass));
        if let [Some(peer), Some(placer), Some(pool)] = times {
            ratios.push([placer / peer, pool / peer]);
        }
    }
    for (index, name) in
        [Placement::NAME, LockedPool::NAME].into_iter().enumerate().filter(|_| !ratios.is_empty())
    {
        let mean = (ratios.iter().map(|ratio| ratio[index].ln()).sum::<f64>() / ratios.len() as f64).exp();
        println!("{name}: {mean:.2} × {}'s time, geometric mean over {} traces", Offset::NAME, ratios.len());
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(600));
    targets = traces
}
criterion_main!(benches);
