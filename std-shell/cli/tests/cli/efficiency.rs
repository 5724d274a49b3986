//! What the pool must reach on the recorded traces. These are counts on the dry backend, the same on every machine.

use couloir::backend::MemoryKind;
use couloir::{Config, Mode, Pool, Range, Request, Stats};
use couloir_cli::baseline::{self, Device, Policy};
use couloir_cli::dry::Dry;
use couloir_cli::replay::{Driver, Verifier, numbered_streams};
use couloir_cli::trace::{Event, Trace};

use crate::support::{MIB, efficiency, events, mean, recorded, single_stream, snug_limit};

fn pool(kind: MemoryKind, mode: Mode, limit: Option<u64>) -> Pool {
    let mut config = Config::default();
    (config.mode, config.limit, config.use_env) = (Some(mode), limit, false);
    Pool::with_driver(Dry::new(kind, 0), &config).unwrap()
}

/// One pass, with no block overlapping another and all invariants kept.
fn replay(pool: &Pool, trace: &Trace) -> Stats {
    let streams = numbered_streams(&trace.summary);
    let mut driver = Driver::new(pool.clone(), streams, &trace.summary, Some(Verifier::of_addresses()));
    let outcome = trace.events().try_for_each(|event| driver.apply(event?)).and_then(|()| driver.end_pass());
    outcome.unwrap_or_else(|stop| panic!("{}: {stop}", trace.name));
    assert_eq!(pool.stats().peak_live_bytes, trace.summary.peak_live_bytes);
    pool.stats()
}

fn moved_percent(stats: &Stats) -> f64 {
    100.0 * stats.moved_bytes as f64 / stats.cumulative_bytes as f64
}

fn model_efficiency(policy: Policy, trace: &Trace) -> f64 {
    efficiency(trace, baseline::run(policy, Device::default(), trace, 1).unwrap().peak_held_bytes.unwrap())
}

#[test]
fn tight_holds_little_more_than_is_live_and_moves_little() {
    // With several streams it holds what is pending too, since it does not wait while there is room.
    let mean = mean(single_stream().map(|trace| {
        let stats = replay(&pool(MemoryKind::Pages, Mode::Tight, None), trace);
        let (efficiency, spare) = (100.0 * stats.efficiency(), stats.peak_held_bytes - stats.peak_live_bytes);
        assert!(efficiency >= 98.0 || spare <= 16 * MIB, "{}: {efficiency:.2}%", trace.name);
        assert!(moved_percent(&stats) <= 8.0, "{}: moved {:.2}%", trace.name, moved_percent(&stats));
        efficiency
    }));
    assert!(mean >= 99.0, "{mean:.2}%");
}

#[test]
fn steady_holds_no_more_than_expandable_segments() {
    let steady = |trace| 100.0 * replay(&pool(MemoryKind::Pages, Mode::Steady, None), trace).efficiency();
    let ours = mean(single_stream().map(steady));
    let theirs = mean(single_stream().map(|trace| model_efficiency(Policy::TorchExpandable, trace)));
    // The margin is what stitching gains: without it the two tie, at about 90%.
    assert!(ours >= 98.0 && ours >= theirs + 5.0, "{ours:.2}% against {theirs:.2}%");
}

#[test]
fn steady_settles_to_at_most_one_driver_call_for_a_hundred_allocations() {
    let settled = single_stream().filter(|trace| {
        let pool = pool(MemoryKind::Pages, Mode::Steady, None);
        let [first, _, third, fourth] = [(); 4].map(|()| replay(&pool, trace));
        let calls = fourth.driver_calls - third.driver_calls;
        assert!(calls <= first.allocations / 100, "{}: {calls}", trace.name);
        calls == 0
    });
    assert!(settled.count() + 1 >= single_stream().count());
}

#[test]
fn every_trace_completes_on_a_snug_device_with_few_waits_and_moves() {
    for mode in [Mode::Tight, Mode::Steady] {
        let mut host_waits = 0;
        for trace in recorded() {
            let stats = replay(&pool(MemoryKind::Pages, mode, Some(snug_limit(trace))), trace);
            assert!(stats.peak_held_bytes <= snug_limit(trace));
            if mode == Mode::Steady && trace.summary.streams == 1 {
                assert!(moved_percent(&stats) <= 5.0, "{}: moved {:.2}%", trace.name, moved_percent(&stats));
                host_waits += stats.host_waits;
            }
        }
        assert!(host_waits <= 80, "{host_waits} waits");
    }
}

#[test]
fn no_trace_waits_while_there_is_room() {
    for (trace, mode) in recorded().iter().flat_map(|trace| [(trace, Mode::Tight), (trace, Mode::Steady)]) {
        assert_eq!(replay(&pool(MemoryKind::Pages, mode, None), trace).host_waits, 0, "{}", trace.name);
    }
}

#[test]
fn one_fixed_range_is_filled_from_the_bottom() {
    let mean = mean(recorded().iter().map(|trace| {
        let (pool, base) = (pool(MemoryKind::Fixed, Mode::Steady, None), 1 << 44);
        // SAFETY: the dry backend never touches its addresses.
        unsafe { pool.add_range(Range::new(base, 1 << 40)) }.unwrap();
        let (mut addresses, mut highest) = (vec![0; trace.summary.slots as usize], 0);
        for event in events(trace) {
            match event {
                Event::Alloc { slot, bytes, .. } => {
                    addresses[slot as usize] = pool.allocate(Request::new(bytes)).unwrap();
                    highest = highest.max(addresses[slot as usize] + bytes - base);
                }
                Event::Free { slot } => pool.free(addresses[slot as usize]).unwrap(),
                _ => {}
            }
        }
        efficiency(trace, highest)
    }));
    assert!(mean >= 90.0, "{mean:.2}%");
}

#[test]
fn segments_alone_hold_less_than_torch() {
    let segments =
        |trace| 100.0 * replay(&pool(MemoryKind::Segments, Mode::Steady, None), trace).efficiency();
    let ours = mean(recorded().iter().map(segments));
    let theirs = mean(recorded().iter().map(|trace| model_efficiency(Policy::Torch, trace)));
    assert!(ours > theirs, "{ours:.2}% against {theirs:.2}%");
}
