//! The program, as a user runs it.

use std::io::{Seek, Write};

use serde_json::Value;

use crate::csv_files::CLEAN;
use crate::snapshots::begun_mid_run;
use crate::support::{FRAGMENTED, MIB, assert_says, gzip, recorded_path};

pub(crate) struct Run {
    pub(crate) status: i32,
    pub(crate) output: String,
    pub(crate) errors: String,
}

impl Run {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap_or_else(|error| panic!("{error}: {}", self.errors))
    }
}

/// Runs the program with `input` on its standard input.
pub(crate) fn couloir(arguments: &str, variables: &[(&str, &str)], input: impl AsRef<[u8]>) -> Run {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_ref()).and_then(|()| file.rewind()).unwrap();
    let mut command = crate::child::command(env!("CARGO_BIN_EXE_couloir"));
    for name in ["COULOIR_MODE", "COULOIR_LIMIT", "COULOIR_TRACE", "COULOIR_STITCH", "COULOIR_HEADROOM"] {
        command.env_remove(name);
    }
    let run =
        command.args(arguments.split(' ')).envs(variables.iter().copied()).stdin(file).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run { status: run.status.code().unwrap(), output: text(run.stdout), errors: text(run.stderr) }
}

#[test]
fn standard_input_replays_many_times_as_json() {
    let run = couloir("replay - --json --repeat 3 --verify", &[], gzip(CLEAN));
    let json = run.json();
    assert_eq!((run.status, &*run.errors), (0, ""));
    assert_eq!((&json["backend"], &json["mode"]), (&"dry".into(), &"steady".into()));
    assert_eq!(json["peak_live_bytes"], 1_050_624);
    assert!([2 * MIB, 4 * MIB].contains(&json["peak_held_bytes"].as_u64().unwrap()));
    assert_eq!(json["passes"].as_array().unwrap().len(), 3);
    assert_eq!(json["passes"][2]["driver_calls"], 0);
    assert_eq!(json["baselines"]["torch"]["peak_held_bytes"], 4 * MIB);
    assert_eq!(json["verified"], true);
}

#[test]
fn the_host_backend_keeps_contents_and_stays_near_the_live_bytes() {
    let trace = std::fs::read(recorded_path("mobilenet_edge")).unwrap();
    let json = couloir("replay - --backend host --verify --json", &[], trace).json();
    assert_eq!((&json["verified"], &json["mode"]), (&true.into(), &"tight".into()));
    if crate::child::is_emulated() {
        return println!("skipped: the resident size is the emulator's");
    }
    let (live, resident) = (574_105_360, json["peak_resident_bytes"].as_u64().unwrap());
    assert!((live..live * 103 / 100 + 64 * MIB).contains(&resident), "{resident}");
}

#[test]
fn running_out_of_memory_exits_with_one_and_still_prints() {
    let trace = "op,id,bytes\nalloc,0,3000000\nalloc,1,9000000\n";
    let run = couloir("replay - --json --limit 8m", &[], trace);
    assert_eq!((run.status, &run.json()["completed"]), (1, &false.into()));
    assert_says(&run.errors, "event 2 of 2: out of memory");

    let run = couloir("replay - --json", &[("COULOIR_LIMIT", "14 MB"), ("COULOIR_MODE", "tight")], trace);
    let json = run.json();
    assert_eq!((run.status, &json["mode"], &json["limit_bytes"]), (0, &"tight".into(), &(14 * MIB).into()));
    assert_eq!(json["baselines"]["torch"].get("peak_held_bytes"), Some(&Value::Null));
}

#[test]
fn bad_input_and_usage_exit_with_two() {
    for (arguments, input, cause) in [
        ("replay -", "op,id,bytes\nfree,7,\n", "standard input: line 2: the id \"7\" is not live"),
        ("replay absent.csv", "", "absent.csv: No such file"),
        ("replay - --limit 1,5G", CLEAN, "comma"),
        ("replay - --limit -1", CLEAN, "no sign"),
        ("replay - --repeat 0", CLEAN, "--repeat"),
        ("replay - --stitch=maybe", CLEAN, "--stitch"),
        ("replay - --device 1", CLEAN, "--device"),
        ("report - -o absent/report.html", CLEAN, "cannot write absent/report.html"),
    ] {
        let run = couloir(arguments, &[], input);
        assert_eq!((run.status, &*run.output), (2, ""), "{arguments}");
        assert_says(&run.errors, cause);
    }
}

#[test]
fn no_output_overwrites_the_input() {
    for run in [
        couloir("report - -o /dev/stdin", &[], CLEAN),
        couloir("replay -", &[("COULOIR_TRACE", "/dev/stdin")], CLEAN),
    ] {
        assert_eq!(run.status, 2);
        assert_says(&run.errors, "would overwrite it");
    }
}

#[test]
fn a_cut_trace_replays_with_a_warning() {
    let run = couloir("replay -", &[], format!("{CLEAN}alloc,9,10"));
    assert_eq!(run.status, 0);
    assert_says(&run.errors, "warning: standard input: line 9: the file is cut short");
}

#[test]
fn a_snapshot_shows_what_was_really_reserved() {
    let output = couloir("replay -", &[], begun_mid_run()).output;
    assert_says(output.lines().find(|line| line.starts_with("Real allocator")).unwrap(), "6.00 KiB");
}

#[test]
fn the_device_backends_replay_on_real_streams_and_leave_nothing_behind() {
    let trace = "op,id,bytes,stream\nalloc,0,9000001,0\nalloc,1,5,1\nuse,0,,1\nfree,0,,\nalloc,2,12000000,2\nstep,,,\n";
    for backend in ["acl", "gmem"] {
        let sim = couloir_sim::Sim::new(couloir_sim::Config::default());
        let settings = sim.env();
        let variables: Vec<_> =
            settings.iter().map(|(name, value)| (&**name, value.to_str().unwrap())).collect();
        let run = couloir(
            &format!("replay - --backend {backend} --limit 16M --verify --repeat 2 --json"),
            &variables,
            trace,
        );
        assert_eq!((run.status, &*run.errors), (0, ""));
        assert_eq!((&run.json()["backend"], &run.json()["verified"]), (&backend.into(), &true.into()));
        let report = sim.child_report();
        // The trial of a second mapping has a stream of its own.
        let streams = 3 + u64::from(backend == "acl");
        assert_eq!([report["aclrtCreateStream"], report["violations"], report["leaks"]], [streams, 0, 0]);
    }
}

#[test]
fn stitching_is_on_unless_the_flag_or_else_the_variable_says_no() {
    for (flag, variable, stitches) in [
        ("", "", true),
        (" --stitch=false", "", false),
        ("", "0", false),
        (" --stitch", "0", true),
        (" --stitch=false", "1", false),
    ] {
        let json =
            couloir(&format!("replay - --json{flag}"), &[("COULOIR_STITCH", variable)], FRAGMENTED).json();
        let figures = [&json["stitched_bytes"], &json["peak_held_bytes"]];
        assert_eq!(
            figures,
            if stitches { [8 * MIB, 16 * MIB] } else { [0, 24 * MIB] }.each_ref(),
            "{flag} {variable}"
        );
    }
    assert_says(&couloir("replay -", &[], FRAGMENTED).output, "stitched  8.00 MiB of idle pages");

    let run = couloir("replay -", &[("COULOIR_STITCH", "maybe")], FRAGMENTED);
    assert_eq!((run.status, &*run.output), (2, ""));
    assert_says(&run.errors, "COULOIR_STITCH");
}

fn of_each_pass(json: &Value, key: &str) -> Vec<u64> {
    json["passes"].as_array().unwrap().iter().map(|pass| pass[key].as_u64().unwrap()).collect()
}

#[test]
fn each_pass_has_its_host_waits_which_moving_needs_and_stitching_does_not() {
    let replay = |stitch| {
        couloir(&format!("replay - --json --limit 16M --repeat 3 --stitch={stitch}"), &[], FRAGMENTED).json()
    };
    assert_eq!(of_each_pass(&replay(true), "host_waits"), [0; 3]);
    let moving = replay(false);
    let waits = of_each_pass(&moving, "host_waits");
    assert!(waits[0] > 0 && moving["host_waits"] == waits.iter().sum::<u64>(), "{waits:?}");
}

#[test]
fn verifying_on_a_device_adds_nothing_to_the_pools_waits_and_calls() {
    // Fences pass only when they are waited for, so each of the verifier's copies has to wait.
    let sim = couloir_sim::Sim::new(couloir_sim::Config::default().patience(u64::MAX));
    let settings = sim.env();
    let variables: Vec<_> = settings.iter().map(|(name, value)| (&**name, value.to_str().unwrap())).collect();
    let trace = std::fs::read(recorded_path("mobilenet_edge")).unwrap();
    let replay =
        |flag| couloir(&format!("replay - --backend acl --json --repeat 2{flag}"), &variables, &trace).json();
    let (plain, verified) = (replay(""), replay(" --verify"));
    let report = sim.child_report();
    assert!(report["aclrtRecordEvent"] > 0 && report["violations"] == 0 && report["leaks"] == 0);
    assert_eq!((&verified["verified"], &verified["host_waits"]), (&true.into(), &0.into()));
    assert_eq!(of_each_pass(&verified, "host_waits"), [0; 2]);
    assert_eq!(of_each_pass(&verified, "driver_calls"), of_each_pass(&plain, "driver_calls"));
    assert_eq!(verified["driver_calls"], plain["driver_calls"]);
    assert!(verified["stitched_bytes"].as_u64() > Some(0), "{verified}");
    assert!(verified["efficiency"].as_f64() >= Some(0.985), "{verified}");
}

#[test]
fn a_named_backend_that_is_absent_does_not_fall_back() {
    let run = couloir("replay - --backend acl", &[("COULOIR_ACL_LIB", "absent.so")], CLEAN);
    assert_eq!((run.status, &*run.output), (2, ""));
    assert_says(&run.errors, "absent.so");
}
