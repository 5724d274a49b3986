//! Session arenas beside `bumpalo`, keyed look-ups among few and many keys, and two devices beside one.
#![allow(missing_docs)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use couloir::manager::{MemType, MemoryManager};
use couloir::{ArenaConfig, Pool};
use couloir_benches::manager::{BLOCKS, Bump, manager, on_devices, run_session, session, with_keys};
use criterion::{Criterion, criterion_group, criterion_main};

/// Runs a benchmark, and returns the median nanoseconds of a round, unless a filter left it out.
fn time(criterion: &mut Criterion, name: &str, mut rounds: impl FnMut(u64) -> Duration) -> Option<f64> {
    let mut samples = Vec::new();
    criterion.bench_function(&format!("manager/{name}"), |bencher| {
        bencher.iter_custom(|count| {
            let took = rounds(count);
            samples.push(took.as_nanos() as f64 / count as f64);
            took
        });
    });
    // The first calls are criterion's warm-up, which starts from a single round.
    let mut samples = samples.split_off(samples.len().saturating_sub(SAMPLES));
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

const SAMPLES: usize = 30;

fn repeated(mut round: impl FnMut()) -> impl FnMut(u64) -> Duration {
    move |count| {
        let started = Instant::now();
        (0..count).for_each(|_| round());
        started.elapsed()
    }
}

fn per_block(criterion: &mut Criterion, name: &str, largest: usize, mut arena: impl Bump) -> Option<f64> {
    let session = session(largest);
    let round = repeated(|| run_session(&mut arena, &session));
    time(criterion, &format!("session/{largest}/{name}"), round).map(|time| time / BLOCKS as f64)
}

fn arenas(criterion: &mut Criterion) {
    let (pool, config) = (Pool::host().unwrap(), ArenaConfig::new());
    for largest in [256, 16 << 10] {
        let peer = per_block(criterion, "bumpalo", largest, bumpalo::Bump::new());
        let ours = [
            ("Arena", per_block(criterion, "Arena", largest, pool.arena(config).unwrap())),
            ("HostArena", per_block(criterion, "HostArena", largest, pool.host_arena(config).unwrap())),
        ];
        for (name, (ours, peer)) in ours.into_iter().filter_map(|(name, ours)| Some((name, ours.zip(peer)?)))
        {
            println!(
                "{name}, blocks up to {largest} B: {ours:.2} ns a block, {:.2} × bumpalo's",
                ours / peer
            );
        }
    }
}

fn keys(criterion: &mut Criterion) {
    let times = [10, 10_000].map(|count| {
        let (manager, keys) = with_keys(count);
        let mut keys = keys.iter().cycle().map(String::as_bytes);
        let look_up =
            || _ = black_box(manager.get_memory_addr(MemType::HBM, keys.next().unwrap(), 0).unwrap());
        time(criterion, &format!("keys/{count}"), repeated(look_up))
    });
    if let [Some(few), Some(many)] = times {
        println!("a look-up among 10,000 keys: {many:.0} ns, {:.2} × one among 10", many / few);
    }
}

fn devices(criterion: &mut Criterion) {
    let manager = manager();
    let times = [1, 2].map(|count| {
        time(criterion, &format!("devices/{count}"), |rounds| on_devices(&manager, count, rounds))
    });
    if let [Some(one), Some(two)] = times {
        println!(
            "two threads on two devices: {:.2} × the throughput of one, at {one:.0} ns a pair",
            2.0 * one / two
        );
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(SAMPLES).warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(600));
    targets = arenas, keys, devices
}
criterion_main!(benches);
