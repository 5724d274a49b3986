//! Replays on the simulated Ascend runtime. Memory is measured by the simulator's own count.

use couloir::acl::Runtime;
use couloir::{BackendKind, Config, Mode, Pool, Stats};
use couloir_cli::baseline::{self, Device, Policy};
use couloir_cli::replay::Driver;
use couloir_cli::trace::{Event, Trace};
use couloir_sim::{Config as Machine, Profile, Sim};

use crate::support::{MIB, efficiency, mean, recorded, single_stream, snug_limit};

struct Figures {
    stats: Stats,
    /// The peak of physical memory.
    physical: u64,
    passes: Vec<Calls>,
}

/// The ACL calls of one pass.
struct Calls {
    all: u64,
    /// Those that allocate, map, unmap or free.
    of_memory: u64,
    waits: u64,
}

fn replay(trace: &Trace, machine: Machine, mode: Mode, passes: u32) -> Figures {
    let sim = Sim::new(machine);
    let mut config = Config::default();
    (config.backend, config.mode, config.use_env) = (Some(BackendKind::Acl), Some(mode), false);
    config.acl_lib = Some(sim.acl_path().into());
    let pool = Pool::open(&config).unwrap();
    let runtime = Runtime::load(Some(sim.acl_path())).unwrap();
    let streams: Vec<_> = (0..trace.summary.streams).map(|_| runtime.create_stream(0).unwrap()).collect();
    let mut driver =
        Driver::new(pool.clone(), streams.iter().map(|stream| stream.id()).collect(), &trace.summary, None);
    // An idle stream passes each fence at once. Where waits are counted, each allocation is followed by a kernel.
    let is_patient = sim.config().patience == u64::MAX;
    let busy = is_patient.then(|| (sim.adopt_stream(streams[0].as_raw() as u64), sim.malloc(8)));
    let pass = |_| {
        sim.reset_counts();
        for event in trace.events().map(Result::unwrap) {
            driver.apply(event).unwrap_or_else(|stop| panic!("{}: {stop}", trace.name));
            match (&busy, event) {
                (Some((kernels, word)), Event::Alloc { .. }) if kernels.queued() == 0 => {
                    kernels.fill(*word, 8, 0)
                }
                (Some((kernels, _)), Event::Step) => kernels.sync(),
                _ => {}
            }
        }
        busy.iter().for_each(|(kernels, _)| kernels.sync());
        driver.end_pass().unwrap();
        let count = |words: &[&str]| {
            let named =
                sim.counts().into_iter().filter(|(call, _)| words.iter().any(|word| call.contains(word)));
            named.map(|(_, count)| count).sum()
        };
        Calls {
            all: sim.calls(),
            of_memory: count(&["Physical", "MapMem", "UnmapMem"]),
            waits: count(&["Synchronize"]),
        }
    };
    let passes = (0..passes).map(pass).collect();
    let figures = Figures { stats: pool.stats(), physical: sim.physical(0).peak, passes };
    drop((driver, pool, streams));
    sim.assert_clean();
    figures
}

fn roomy() -> Machine {
    Machine::default().capacity(128 << 30)
}

fn snug(trace: &Trace) -> Machine {
    Machine::default().capacity(snug_limit(trace)).patience(u64::MAX)
}

fn moved_percent(stats: &Stats) -> f64 {
    100.0 * stats.moved_bytes as f64 / stats.cumulative_bytes as f64
}

fn model(policy: Policy, trace: &Trace) -> f64 {
    let device = Device { limit: None, npu_padding: true };
    efficiency(trace, baseline::run(policy, device, trace, 1).unwrap().peak_held_bytes.unwrap())
}

#[test]
fn the_default_takes_little_more_than_is_live_in_few_calls() {
    let runs: Vec<_> =
        recorded().iter().map(|trace| (trace, replay(trace, roomy(), Mode::Steady, 1))).collect();
    let calls = mean(runs.iter().map(|(_, run)| run.passes[0].of_memory as f64));
    for (trace, Figures { physical, passes, .. }) in &runs {
        println!("{}: {:.2}% in {} calls", trace.name, efficiency(trace, *physical), passes[0].of_memory);
        assert!(passes[0].of_memory <= 8000);
    }
    let single = runs.iter().filter(|(trace, _)| trace.summary.streams == 1);
    let efficiency = mean(single.map(|(trace, Figures { stats, physical, .. })| {
        assert!(efficiency(trace, *physical) >= 97.5 || physical - stats.peak_live_bytes <= 16 * MIB);
        efficiency(trace, *physical)
    }));
    println!("default: {efficiency:.2}% in {calls:.0} calls");
    assert!(efficiency >= 98.5 && calls <= 4000.0);
}

#[test]
fn the_default_never_waits_and_settles_even_with_two_percent_to_spare() {
    for trace in recorded() {
        // Without room, memory passes from one stream to another by way of a wait.
        let snug = (trace.summary.streams == 1).then(|| snug(trace));
        for machine in snug.into_iter().chain([roomy().patience(u64::MAX)]) {
            let passes = replay(trace, machine, Mode::Steady, 5).passes;
            println!("{}: {} calls in the last pass", trace.name, passes[4].all);
            assert!(passes.iter().all(|pass| pass.waits == 0), "{}", trace.name);
            // Memory passes from one stream to another only by way of a fence.
            let calls = if trace.summary.streams == 1 { passes[4].all } else { passes[4].of_memory };
            assert!(calls <= trace.summary.allocations / 100, "{}: {calls}", trace.name);
        }
    }
}

#[test]
fn tight_takes_little_more_of_the_device_than_is_live_whether_it_stitches_or_moves() {
    for aliasing in [true, false] {
        let runs =
            recorded().iter().map(|trace| (trace, replay(trace, roomy().aliasing(aliasing), Mode::Tight, 1)));
        let (efficiencies, calls): (Vec<_>, Vec<_>) = runs
            .map(|(trace, Figures { stats, physical, passes })| {
                assert!(efficiency(trace, physical) >= 98.0 || physical - stats.peak_live_bytes <= 16 * MIB);
                assert!(moved_percent(&stats) <= 8.0 && (stats.stitched_bytes > 0) == aliasing);
                (efficiency(trace, physical), passes[0].of_memory as f64)
            })
            .unzip();
        let [efficiency, calls] = [efficiencies, calls].map(|figures| mean(figures.into_iter()));
        println!("tight, aliasing {aliasing}: {efficiency:.2}% in {calls:.0} calls");
        assert!(efficiency >= 99.0);
    }
}

#[test]
fn without_aliasing_steady_matches_expandable_segments_and_then_makes_no_call() {
    let ours = mean(single_stream().map(|trace| {
        assert_eq!(
            replay(trace, roomy().aliasing(false), Mode::Steady, 3).passes[2].all,
            0,
            "{}",
            trace.name
        );
        efficiency(trace, replay(trace, roomy().aliasing(false), Mode::Steady, 1).physical)
    }));
    let theirs = mean(single_stream().map(|trace| model(Policy::TorchExpandable, trace)));
    println!("steady: {ours:.2}% against {theirs:.2}%");
    assert!(ours >= theirs - 0.5);
}

#[test]
fn without_aliasing_every_trace_completes_on_a_device_with_two_percent_to_spare() {
    let mut host_waits = 0;
    for trace in recorded() {
        let stats = replay(trace, snug(trace).aliasing(false), Mode::Steady, 1).stats;
        if trace.summary.streams == 1 {
            assert!(moved_percent(&stats) <= 5.0, "{}: moved {:.2}%", trace.name, moved_percent(&stats));
            host_waits += stats.host_waits;
        }
    }
    println!("snug: {host_waits} host waits");
    assert!((1..=80).contains(&host_waits));
}

#[test]
fn a_runtime_without_virtual_memory_still_takes_less_than_torch() {
    let physical = |trace| replay(trace, roomy().profile(Profile::Old), Mode::Steady, 1).physical;
    let ours = mean(recorded().iter().map(|trace| efficiency(trace, physical(trace))));
    let theirs = mean(recorded().iter().map(|trace| model(Policy::Torch, trace)));
    println!("segments: {ours:.2}% against {theirs:.2}%");
    assert!(ours > theirs);
}
