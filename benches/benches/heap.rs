//! The core heap beside `talc` and `rlsf`, under the same spin lock.
#![allow(missing_docs)]

use std::time::Duration;

use couloir_benches::heap::{Churn, Growth, Lent, LockedTlsf, Mix, OverRegion, Sizes, SpinHeap, SpinTalc};
use criterion::{Criterion, criterion_group, criterion_main};

fn time<A: OverRegion>(criterion: &mut Criterion, region: usize, mix: Mix) {
    let heap = Lent::<A>::new(region);
    let mut churn = Churn::new(&*heap, mix, 1);
    criterion
        .bench_function(&format!("heap/{}/{}", mix.name, A::NAME), |bencher| bencher.iter(|| churn.step()));
}

fn speed(criterion: &mut Criterion) {
    let small = [
        (64 << 10, Mix { name: "64k_20_percent_live", blocks: 50, ..Mix::SMALL }),
        (1 << 20, Mix { name: "1m_12_percent_live", blocks: 500, ..Mix::SMALL }),
        (1 << 20, Mix { name: "1m_61_percent_live", blocks: 2500, ..Mix::SMALL }),
    ];
    for (region, mix) in Mix::ALL.map(|mix| (64 << 20, mix)).into_iter().chain(small) {
        time::<SpinHeap>(criterion, region, mix);
        time::<SpinTalc>(criterion, region, mix);
        time::<LockedTlsf>(criterion, region, mix);
    }
}

/// The mean share of a region that is live at the first failure, in percent.
fn fill<A: OverRegion>(region: usize, growth: Growth) -> f64 {
    let seeds = ((64 << 20) / region).clamp(8, 200);
    let live = (0..seeds as u64).map(|seed| growth.live_at_first_failure(&*Lent::<A>::new(region), seed));
    100.0 * live.sum::<usize>() as f64 / (seeds * region) as f64
}

fn print_fill(label: &str, region: usize, growth: Growth) {
    let [ours, talc, rlsf] =
        [fill::<SpinHeap>, fill::<SpinTalc>, fill::<LockedTlsf>].map(|of| of(region, growth));
    println!("  {label:16} couloir {ours:.1}%  talc {talc:.1}%  rlsf {rlsf:.1}%");
}

fn efficiency(_: &mut Criterion) {
    println!("live bytes at the first failure, as a share of 16 MiB:");
    let uniform = [128, 512, 1024, 2048, 4096, 16 << 10, 64 << 10].map(Sizes::Uniform);
    for sizes in uniform.into_iter().chain([4096, 64 << 10].map(Sizes::Octaves)) {
        print_fill(&format!("{sizes:?}"), 16 << 20, Growth::plain(sizes));
    }
    let by_region = |title: &str, growth: fn(usize) -> Growth| {
        println!("by the region's size, {title}:");
        for kib in [8, 16, 32, 64, 128, 256, 1024, 4096, 16 << 10] {
            print_fill(&format!("{kib} KiB"), kib << 10, growth(kib << 10));
        }
    };
    by_region("with reallocations, sizes below 1/32 of the region and 10,000", |region| {
        Growth::with_reallocs(Sizes::Uniform((region / 32).min(10_000)))
    });
    by_region("with reallocations, sizes by octave below 1,024", |_| {
        Growth::with_reallocs(Sizes::Octaves(1024))
    });
    by_region("with no reallocations, sizes below 512", |_| Growth::plain(Sizes::Uniform(512)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = speed, efficiency
}
criterion_main!(benches);
