//! Replays and `couloir doctor` on the simulated Ascend runtime. Memory is measured by the simulator's own count.

use couloir::acl::Runtime;
use couloir::{BackendKind, Config, Mode, Pool, Stats};
use couloir_cli::baseline::{self, Device, Policy};
use couloir_cli::driver::Driver;
use couloir_cli::trace::{Event, Trace};
use couloir_sim::{Config as Machine, Profile, Sim};

use crate::commands::{Run, couloir};
use crate::support::{MIB, assert_says, efficiency, mean, recorded, single_stream, snug_limit};

/// A replay's counters, the peak of physical memory, and the ACL calls of its last pass.
fn replay(trace: &Trace, machine: Machine, mode: Mode, passes: u32) -> (Stats, u64, u64) {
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
    for _ in 0..passes {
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
        driver.end_pass().unwrap();
    }
    let figures = (pool.stats(), sim.physical(0).peak, sim.calls());
    drop((driver, pool, streams));
    sim.assert_clean();
    figures
}

fn roomy() -> Machine {
    Machine::default().capacity(128 << 30)
}

fn moved_percent(stats: &Stats) -> f64 {
    100.0 * stats.moved_bytes as f64 / stats.cumulative_bytes as f64
}

fn model(policy: Policy, trace: &Trace) -> f64 {
    let device = Device { limit: None, npu_padding: true };
    efficiency(trace, baseline::run(policy, device, trace, 1).unwrap().peak_held_bytes.unwrap())
}

#[test]
fn tight_takes_little_more_of_the_device_than_is_live() {
    let mean = mean(recorded().iter().map(|trace| {
        let (stats, physical, _) = replay(trace, roomy(), Mode::Tight, 1);
        let (efficiency, moved) = (efficiency(trace, physical), moved_percent(&stats));
        println!("{}: {efficiency:.2}%, moved {moved:.2}%", trace.name);
        assert!(efficiency >= 98.0 || physical - stats.peak_live_bytes <= 16 * MIB);
        assert!(moved <= 8.0);
        efficiency
    }));
    println!("tight: {mean:.2}%");
    assert!(mean >= 99.0);
}

#[test]
fn steady_matches_expandable_segments_and_then_makes_no_call() {
    let ours = mean(single_stream().map(|trace| {
        assert_eq!(replay(trace, roomy(), Mode::Steady, 3).2, 0, "{}", trace.name);
        efficiency(trace, replay(trace, roomy(), Mode::Steady, 1).1)
    }));
    let theirs = mean(single_stream().map(|trace| model(Policy::TorchExpandable, trace)));
    println!("steady: {ours:.2}% against {theirs:.2}%");
    assert!(ours >= theirs - 0.5);
}

#[test]
fn every_trace_completes_on_a_device_with_two_percent_to_spare() {
    let mut host_waits = 0;
    for trace in recorded() {
        let (stats, ..) =
            replay(trace, Machine::default().capacity(snug_limit(trace)).patience(u64::MAX), Mode::Steady, 1);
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
    let physical = |trace| replay(trace, roomy().profile(Profile::Old), Mode::Steady, 1).1;
    let ours = mean(recorded().iter().map(|trace| efficiency(trace, physical(trace))));
    let theirs = mean(recorded().iter().map(|trace| model(Policy::Torch, trace)));
    println!("segments: {ours:.2}% against {theirs:.2}%");
    assert!(ours > theirs);
}

fn run_on(sim: &Sim, arguments: &str) -> Run {
    let variables = sim.env();
    let variables: Vec<_> =
        variables.iter().map(|(name, value)| (&**name, value.to_str().unwrap())).collect();
    couloir(arguments, &variables, "")
}

#[test]
fn doctor_tests_each_device_and_times_the_calls() {
    let sim = Sim::new(Machine::default());
    let run = run_on(&sim, "doctor");
    assert_eq!(run.status, 0, "{}", run.output);
    for part in [
        "Device 1",
        "yes, in pages of 2.00 MiB",
        "copy to device 1",
        "aclrtMapMem",
        "gmemFreeEager",
        "libhccl",
    ] {
        assert_says(&run.output, part);
    }
    let host_moves = couloir::Pool::host()
        .unwrap()
        .properties()
        .capabilities
        .contains(couloir::backend::Capabilities::MOVE);
    assert_says(&run.output, if host_moves { "All 31" } else { "All 30" });
    let report = sim.child_report();
    assert_eq!((report["violations"], report["leaks"]), (0, 0));

    let run = run_on(&sim, "doctor --device 2");
    assert_eq!(run.status, 2);
    assert_says(&run.errors, "there is no device 2");
}

/// The name and result of each check in a section of `doctor --json`.
fn checks_in<'a>(report: &'a serde_json::Value, section: &str) -> Vec<(&'a str, &'a str)> {
    let section = report["sections"].as_array().unwrap().iter().find(|one| one["name"] == section).unwrap();
    let checks = section["checks"].as_array().unwrap().iter();
    checks.map(|check| (check["name"].as_str().unwrap(), check["result"].as_str().unwrap())).collect()
}

#[test]
fn doctor_passes_with_renumbered_devices_and_busy_pages_and_says_so_in_json() {
    let sim = Sim::new(Machine::default().devices(4).visible_devices(vec![1, 3]).busy_unmaps(2));
    let run = run_on(&sim, "doctor --json");
    assert_eq!(run.status, 0, "{}", run.output);
    let report: serde_json::Value = serde_json::from_str(&run.output).unwrap();
    for check in ["default stream", "unaligned copy", "unmap after a copy"] {
        assert!(checks_in(&report, "Device 1").contains(&(check, "ok")), "{check}");
    }
    assert_eq!(
        checks_in(&report, "Between devices"),
        [("copy to device 1", "ok"), ("copy to device 0", "ok")]
    );
    assert!(checks_in(&report, "GMem").contains(&("move a page", "skipped")));
    assert_eq!((&report["failed"], &report["sections"][1]["facts"]["devices"]), (&0.into(), &"2".into()));
    let maps = report["calls"].as_array().unwrap().iter().find(|call| call["name"] == "aclrtMapMem").unwrap();
    assert!(maps["count"].as_u64() > Some(0) && maps["mean_seconds"].is_f64());
    assert_eq!(sim.child_report()["violations"], 0);
}

#[test]
fn doctor_fails_when_peers_copy_through_the_host() {
    let renumbered = Machine::default().devices(4).visible_devices(vec![2, 3]);
    let run = run_on(&Sim::without_symbols(renumbered, &["aclrtGetLogicDevIdByUserDevId"]), "doctor --json");
    let report: serde_json::Value = serde_json::from_str(&run.output).unwrap();
    assert_eq!((run.status, &report["failed"]), (1, &2.into()), "{}", run.output);
    assert_eq!(checks_in(&report, "Between devices")[0], ("copy to device 1", "failed"));
    assert_says(&run.output, "went through the host");

    let run = run_on(&Sim::new(Machine::default().peer_access(false)), "doctor");
    assert_eq!(run.status, 0, "{}", run.output);
}

#[test]
fn doctor_says_what_an_old_runtime_lacks() {
    let sim = Sim::new(Machine::default().profile(Profile::Old));
    let run = run_on(&sim, "doctor --device 1");
    assert_eq!(run.status, 0, "{}", run.output);
    for part in ["no, so pools use segments", "aclrtMallocPhysical", "skipped: it needs virtual memory"] {
        assert_says(&run.output, part);
    }
    assert!(!run.output.contains("Device 0"));
}

#[test]
fn doctor_fails_on_a_broken_library_or_a_full_device() {
    let run = couloir("doctor", &[("COULOIR_ACL_LIB", "/no/such/libascendcl.so")], "");
    assert_eq!(run.status, 1);
    assert_says(&run.output, "/no/such/libascendcl.so: not found");

    let run = run_on(&Sim::new(Machine::default().capacity(2 * MIB)), "doctor");
    assert_eq!(run.status, 1);
    assert_says(&run.output, "the device is full");
}
