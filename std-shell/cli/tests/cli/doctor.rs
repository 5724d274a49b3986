//! `couloir doctor` on the simulated Ascend runtime, and with none.

use std::os::unix::fs::PermissionsExt;

use couloir_sim::{Config as Machine, Profile, Sim};

use crate::commands::{Run, couloir};
use crate::support::{MIB, assert_says};

fn run_on(sim: &Sim, arguments: &str) -> Run {
    run_with(sim, arguments, &[])
}

fn run_with(sim: &Sim, arguments: &str, more: &[(&str, &str)]) -> Run {
    let variables = sim.env();
    let variables: Vec<_> =
        variables.iter().map(|(name, value)| (&**name, value.to_str().unwrap())).collect();
    couloir(arguments, &[&variables, more].concat(), "")
}

#[test]
fn it_tests_each_device_and_times_the_calls() {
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
    assert_says(&run.output, if host_moves { "All 34" } else { "All 33" });
    let report = sim.child_report();
    assert_eq!((report["violations"], report["leaks"]), (0, 0));

    let run = run_on(&sim, "doctor --device 2");
    assert_eq!(run.status, 2);
    assert_says(&run.errors, "there is no device 2");
}

#[test]
fn it_shares_memory_with_a_child_where_the_device_can() {
    let segments = Machine::default().virtual_memory(false);
    for (sim, result) in [
        (Sim::on_new_card(Machine::default()), "ok"),
        (Sim::on_new_card(segments), "ok"),
        (Sim::new(Machine::default()), "skipped"),
    ] {
        let run = run_on(&sim, "doctor --device 1 --json");
        let report = serde_json::from_str(&run.output).unwrap();
        assert!(checks_in(&report, "Device 1").contains(&("share with a child", result)), "{}", run.output);
        assert_eq!((run.status, sim.child_report()["violations"]), (0, 0));
    }
}

/// The name and result of each check in a section of `doctor --json`.
fn checks_in<'a>(report: &'a serde_json::Value, section: &str) -> Vec<(&'a str, &'a str)> {
    let section = report["sections"].as_array().unwrap().iter().find(|one| one["name"] == section).unwrap();
    let checks = section["checks"].as_array().unwrap().iter();
    checks.map(|check| (check["name"].as_str().unwrap(), check["result"].as_str().unwrap())).collect()
}

#[test]
fn it_passes_with_renumbered_devices_and_busy_pages_and_says_so_in_json() {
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
fn it_stitches_under_queued_work_in_little_memory() {
    for patience in [0, u64::MAX] {
        let sim = Sim::new(Machine::default().capacity(40 * MIB).patience(patience));
        let run = run_on(&sim, "doctor --device 0 --json");
        assert_eq!(run.status, 0, "{}", run.output);
        assert_eq!(run.json()["sections"][2]["facts"]["second mappings"], "yes, so pools stitch");
        assert!(checks_in(&run.json(), "Device 0").contains(&("stitch", "ok")));
        let report = sim.child_report();
        assert_eq!((report["violations"], report["leaks"]), (0, 0));
    }
}

#[test]
fn it_says_why_pools_do_not_stitch_and_still_passes() {
    let (no, refused) = ("no, so pools do not stitch", "this device cannot map a page twice");
    for (machine, variable, fact, reason) in [
        (Machine::default().profile(Profile::NoAlias), "", no, refused),
        (Machine::default().coherent_aliases(false), "", no, refused),
        (Machine::default().device_aliases(false), "", no, refused),
        (Machine::default().profile(Profile::Old), "", no, "it needs virtual memory"),
        (Machine::default(), "0", "yes, but COULOIR_STITCH turns stitching off", "stitching is turned off"),
    ] {
        let sim = Sim::new(machine);
        let run = run_with(&sim, "doctor --device 0 --json", &[("COULOIR_STITCH", variable)]);
        assert_eq!(run.status, 0, "{}", run.output);
        let device = &run.json()["sections"][2];
        let check =
            device["checks"].as_array().unwrap().iter().find(|check| check["name"] == "stitch").unwrap();
        assert_eq!(
            [&device["facts"]["second mappings"], &check["result"], &check["reason"]],
            [fact, "skipped", reason]
        );
    }
}

#[test]
fn it_fails_when_peers_copy_through_the_host() {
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
fn it_says_what_an_old_runtime_lacks() {
    let sim = Sim::new(Machine::default().profile(Profile::Old));
    let run = run_on(&sim, "doctor --device 1");
    assert_eq!(run.status, 0, "{}", run.output);
    for part in ["no, so pools use segments", "aclrtMallocPhysical", "skipped: it needs virtual memory"] {
        assert_says(&run.output, part);
    }
    assert!(!run.output.contains("Device 0"));
}

#[test]
fn it_fails_on_a_broken_library_or_a_full_device() {
    let run = couloir("doctor", &[("COULOIR_ACL_LIB", "/no/such/libascendcl.so")], "");
    assert_eq!(run.status, 1);
    assert_says(&run.output, "/no/such/libascendcl.so: not found");

    let run = run_on(&Sim::new(Machine::default().capacity(2 * MIB)), "doctor");
    assert_eq!(run.status, 1);
    assert_says(&run.output, "the device is full");
}

fn last_line(text: &str) -> &str {
    text.lines().last().unwrap_or_default()
}

#[test]
fn the_last_line_says_which_devices_were_really_checked() {
    let run = couloir("doctor", &[], "");
    assert!(
        run.status == 0 && last_line(&run.output).starts_with("No Ascend device was checked."),
        "{}",
        run.output
    );
    let run = couloir("doctor --require acl --json", &[], "");
    assert_eq!((run.status, run.json()["devices_checked"].as_array().unwrap().len()), (1, 0));
    assert_says(last_line(&run.errors), "No Ascend device was checked.");

    let run = run_on(&Sim::new(Machine::default()), "doctor --require acl");
    assert_eq!(run.status, 0);
    assert_says(last_line(&run.output), "Checked devices 0, 1 (Ascend910B1), with stitching on. All");
    let run = run_on(&Sim::new(Machine::default().aliasing(false)), "doctor --device 1");
    assert_says(last_line(&run.output), "Checked device 1 (Ascend910B1), with stitching off for device 1.");
    for machine in [Machine::default().devices(0), Machine::default().capacity(0)] {
        let run = run_on(&Sim::new(machine), "doctor --require acl");
        assert_eq!(run.status, 1);
        assert_says(last_line(&run.errors), "No Ascend device was checked.");
    }
}

#[test]
fn the_json_has_the_machine_the_settings_and_the_log() {
    let sim = Sim::new(Machine::default().device_aliases(false));
    let run = run_with(&sim, "doctor --device 0 --json", &[("COULOIR_LIMIT", "1g"), ("API_TOKEN", "secret")]);
    let (report, host) = (run.json(), &run.json()["sections"][0]["facts"]);
    assert_eq!(host["couloir"], env!("CARGO_PKG_VERSION"));
    assert_says(host["variables"].as_str().unwrap(), "COULOIR_LIMIT=1g");
    assert_says(&report["log"].to_string(), "a second mapping reads stale data");
    assert!(!run.output.contains("secret") && run.errors.is_empty(), "{}", run.errors);
    assert_eq!(
        report["devices_checked"],
        serde_json::json!([{"device": 0, "chip": "Ascend910B1", "stitching": false}])
    );
}

#[test]
fn calls_are_timed_at_each_size_of_page_in_a_small_share_of_the_device() {
    for (capacity, counts) in
        [(64 << 30, [Some(256), Some(64), Some(3)]), (4 << 30, [Some(192), Some(12), None])]
    {
        let sim = Sim::new(Machine::default().capacity(capacity));
        let report = run_on(&sim, "doctor --device 0 --json").json();
        let count = |page: u64, step: &str, call: &str| {
            let is_it = |it: &&serde_json::Value| {
                it["page_bytes"] == page && it["step"] == step && it["name"] == call
            };
            report["timings"].as_array().unwrap().iter().find(is_it).and_then(|it| it["count"].as_u64())
        };
        for (page, pages) in [2 * MIB, 32 * MIB, 1024 * MIB].into_iter().zip(counts) {
            assert_eq!(count(page, "grow", "aclrtMallocPhysical"), pages);
            assert_eq!(count(page, "reuse", "aclrtMapMem"), pages.map(|pages| pages.div_ceil(2)));
            assert_eq!(count(page, "release", "aclrtFreePhysical"), pages);
        }
        let machine = sim.child_report();
        assert!(machine["peak_physical.0"] <= capacity / 8 + 2 * MIB && machine["aclrtMemsetAsync"] > 8);
    }
}

#[test]
fn a_quota_cuts_the_timing_short_and_fails_nothing() {
    let run = run_on(&Sim::new(Machine::default().quota(1024 * MIB)), "doctor --device 0 --json");
    assert_eq!(checks_in(&run.json(), "Device 0 under queued work"), [("timing", "skipped")]);
    assert!(run.status == 0 && run.json()["timings"].to_string().contains("aclrtMapMem"));
}

#[test]
fn a_pair_that_is_refused_peer_access_still_passes() {
    let run = run_on(&Sim::new(Machine::default().peer_enabling(false)), "doctor --json");
    assert_eq!(run.status, 0, "{}", run.output);
    assert_eq!(checks_in(&run.json(), "Between devices")[0], ("copy to device 1", "skipped"));
}

#[test]
fn what_python_finds_is_reported_and_so_is_its_death() {
    let folder = tempfile::tempdir().unwrap();
    let python = folder.path().join("python");
    let lines =
        [r#"{"fact":"torch","text":"2"}"#, r#"{"begin":"shim"}"#, r#""passed""#, r#"{"begin":"graph"}"#];
    let script = lines.map(|line| format!("echo 'couloir: {line}'; echo chatter\n")).concat();
    std::fs::write(&python, format!("#!/bin/sh\n{script}echo 'a last word' >&2; kill -9 $$\n")).unwrap();
    std::fs::set_permissions(&python, PermissionsExt::from_mode(0o755)).unwrap();
    let run = run_on(
        &Sim::new(Machine::default()),
        &format!("doctor --device 1 --json --python {}", python.display()),
    );
    assert_eq!(checks_in(&run.json(), "torch_npu on device 1"), [("shim", "ok"), ("graph", "failed")]);
    assert!(run.status == 1 && run.output.contains("a last word") && run.output.contains("SIGKILL"));
}
