//! The core heap beside `talc` and `rlsf`, under the same spin lock.
#![allow(missing_docs)]

use std::time::Duration;

use couloir_benches::heap::{
    Churn, Lent, LockedTlsf, Mix, OverRegion, Sizes, SpinHeap, SpinTalc, live_at_first_failure,
};
use criterion::{Criterion, criterion_group, criterion_main};

fn time<A: OverRegion>(criterion: &mut Criterion, mix: Mix) {
    let heap = Lent::<A>::new(64 << 20);
    let mut churn = Churn::new(&*heap, mix, 1);
    criterion
        .bench_function(&format!("heap/{}/{}", mix.name, A::NAME), |bencher| bencher.iter(|| churn.step()));
}

fn speed(criterion: &mut Criterion) {
    for mix in Mix::ALL {
        time::<SpinHeap>(criterion, mix);
        time::<SpinTalc>(criterion, mix);
        time::<LockedTlsf>(criterion, mix);
    }
}

fn fullness<A: OverRegion>(sizes: Sizes) -> String {
    const REGION: usize = 16 << 20;
    const SEEDS: u64 = 8;
    let live: usize =
        (0..SEEDS).map(|seed| live_at_first_failure(&*Lent::<A>::new(REGION), sizes, seed)).sum();
    format!("{} {:.1}%", A::NAME, 100.0 * live as f64 / SEEDS as f64 / REGION as f64)
}

fn efficiency(_: &mut Criterion) {
    println!("live bytes at the first failure, as a share of 16 MiB:");
    let uniform = [128, 512, 1024, 2048, 4096, 16 << 10, 64 << 10].map(Sizes::Uniform);
    for sizes in uniform.into_iter().chain([4096, 64 << 10].map(Sizes::Octaves)) {
        let shares = [fullness::<SpinHeap>, fullness::<SpinTalc>, fullness::<LockedTlsf>].map(|of| of(sizes));
        println!("  {:16} {}", format!("{sizes:?}"), shares.join("  "));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = speed, efficiency
}
criterion_main!(benches);
