use std::path::Path;
use std::process::Command;

use couloir_sim::{Config, Profile, Sim, code::*};

use crate::client::*;

#[test]
fn more_machines_than_pthread_keys_stay_apart() {
    let all: Vec<_> = (0..1100).map(|devices| Sim::new(Config::default().devices(devices % 64))).collect();
    for (devices, sim) in (0..).zip(&all) {
        assert_eq!((make!(sim, aclrtGetDeviceCount()), sim.calls()), (devices % 64, 1));
    }
}

#[test]
fn a_library_that_the_client_keeps_open_outlives_its_sim() {
    let sim = Sim::new(Config::default().devices(5));
    let mut count = 0u32;
    // SAFETY: the library is the simulator, and the type is the call's.
    unsafe {
        let library = libloading::Library::new(sim.acl_path()).unwrap();
        drop(sim);
        library.get::<unsafe extern "C" fn(&mut u32) -> i32>(b"aclrtGetDeviceCount").unwrap()(&mut count);
    }
    assert_eq!(count, 5);
}

#[test]
fn an_old_runtime_lacks_the_newer_symbols() {
    let (old, new) = (opened(Config::default().profile(Profile::Old)), Sim::default());
    // SAFETY: the functions are not called.
    let exports = |sim: &Sim, name| unsafe { sim.symbol::<unsafe extern "C" fn()>(name) }.is_some();
    for name in Profile::Old.missing_calls() {
        assert!(exports(&new, name) && !exports(&old, name), "{name}");
    }
    ok!(old, aclrtFree(make!(old, aclrtMalloc(64, 0))));
    assert!(!exports(&Sim::without_symbols(Config::default(), &["gmemFreeEager"]), "gmemFreeEager"));
}

#[test]
fn the_kth_call_of_the_client_fails_with_no_effect() {
    let (sim, mut block) = (opened(Config::default()), 0u64);
    sim.fail_nth(2);
    for _ in 0..3 {
        sim.free(sim.malloc(64));
        invoke(&sim, "aclrtMalloc", &[&raw mut block as u64, 64, 0]);
    }
    let codes: Vec<_> = sim.log().iter().map(|call| call.code).collect();
    assert_eq!(codes, [0, RT_MEMORY_ALLOCATION, 0]);
    assert_eq!((sim.count("aclrtMalloc"), sim.leaks().len(), sim.injected_failures()), (3, 2, 1));
}

#[test]
fn a_gate_holds_one_call_and_no_other() {
    let sim = Sim::default();
    let gate = sim.gate("aclrtSetDevice");
    std::thread::scope(|scope| {
        scope.spawn(|| ok!(sim, aclrtSetDevice(0)));
        gate.wait_until_reached();
        ok!(sim, aclrtSetDevice(1));
        assert_eq!((sim.device_references(0), sim.device_references(1)), (0, 1));
        gate.open();
    });
    assert_eq!(sim.device_references(0), 1);
}

#[test]
#[cfg_attr(any(sanitized, not(target_arch = "x86_64")), ignore = "needs a library that plain cc can link")]
fn a_c_program_links_runs_and_reports() {
    let sim = Sim::new(Config::default().devices(3));
    let (source, libraries) = (Path::new(env!("CARGO_MANIFEST_DIR")), sim.acl_path().parent().unwrap());
    let program = libraries.join("client");
    let mut compile = Command::new("cc");
    compile.args(["-Wall", "-Wextra", "-Werror", "-Iinclude", "tests/sim/client.c", "-lascendcl", "-L"]);
    assert!(compile.arg(libraries).arg("-o").arg(&program).current_dir(source).status().unwrap().success());
    let run = |name: &str, value: &str| {
        Command::new(&program)
            .envs(sim.env())
            .env("LD_LIBRARY_PATH", libraries)
            .env(name, value)
            .output()
            .unwrap()
    };

    let output = run("COULOIR_SIM_CAPACITY", "1G");
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("ReleaseUnderWork"));
    let report = sim.child_report();
    let figures = ["violations", "leaks", "peak_physical.2", "aclrtMalloc"].map(|name| report[name]);
    assert_eq!(figures, [1, 2, 4096, 2]);
    let gauges = ["reserved_addresses", "peak_reserved_addresses", "mappings", "peak_mappings"];
    assert_eq!(gauges.map(|name| report[name]), [4 << 20, 6 << 20, 0, 0]);

    let output = run("ASCEND_RT_VISIBLE_DEVICES", "0,2");
    assert!(String::from_utf8_lossy(&output.stderr).contains("aclrtSetDevice(2)"), "two devices are left");

    let output = run("COULOIR_SIM_CAPACITY", "lots");
    assert!(output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("capacity"));
}
