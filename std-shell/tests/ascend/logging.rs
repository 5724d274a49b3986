//! What reaches standard error, in a program that has no logger.

use couloir::acl::DeviceAllocator;
use couloir::{Config, Pool};

use crate::child::test_named;
use crate::support::*;

#[test]
#[ignore = "the other tests run it"]
fn program() {
    for device in [0, 0, 1] {
        let mut config = Config::default();
        config.device = Some(device);
        Pool::open(&config).unwrap();
    }
}

fn said(sim: Option<&Sim>, variables: &[(&str, &str)]) -> Vec<String> {
    let mut program = test_named("logging::program");
    let output =
        program.envs(sim.into_iter().flat_map(Sim::env)).envs(variables.iter().copied()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap().lines().map(String::from).collect()
}

#[test]
fn a_device_that_works_is_silent_and_has_one_line_at_info() {
    let sim = Sim::new(Machine::default());
    assert_eq!(said(Some(&sim), &[]), [""; 0]);
    let lines = said(Some(&sim), &[("COULOIR_LOG", "INFO"), ("COULOIR_LIMIT", "8g")]);
    assert_eq!(lines.len(), 2, "{lines:?}");
    for part in [
        "couloir: info: device 1",
        env!("CARGO_PKG_VERSION"),
        "Ascend910B1",
        "limit 8.00 GiB",
        "stitching on",
    ] {
        assert!(lines[1].contains(part), "{}", lines[1]);
    }
}

#[test]
fn a_device_that_cannot_stitch_says_so_once_unless_the_log_is_off() {
    for machine in [Machine::default().aliasing(false), Machine::default().virtual_memory(false)] {
        let sim = Sim::new(machine);
        let lines = said(Some(&sim), &[]);
        assert!(
            lines.len() == 2
                && lines[0].starts_with("couloir: warning: device 0")
                && lines[0].contains("stitch")
        );
        assert_eq!(said(Some(&sim), &[("COULOIR_LOG", "off")]), [""; 0]);
        let mistaken = said(Some(&sim), &[("COULOIR_LOG", "loud")]);
        assert!(
            mistaken.len() == 3 && mistaken[0].contains("expected off, warn, info or debug"),
            "{mistaken:?}"
        );
    }
}

#[test]
fn host_memory_that_stands_in_for_a_device_is_said_once_unless_it_was_asked_for() {
    let lines = said(None, &[]);
    assert!(lines.len() == 1 && lines[0].contains("host memory stands in"), "{lines:?}");
    assert_eq!(said(None, &[("COULOIR_BACKEND", "host")]), [""; 0]);
}

#[test]
#[ignore = "the next test runs it"]
fn program_with_one_trouble_many_times() {
    let rig = Rig::new();
    rig.sim.fail_always("aclrtFreePhysical", 507_899);
    for _ in 0..100 {
        rig.pool(0).free(rig.ascend.malloc(MIB, Some(0)).unwrap()).unwrap();
        let _ = rig.pool(0).trim(0);
    }
}

#[test]
fn a_warning_that_keeps_coming_does_not_fill_the_log() {
    let errors = test_named("logging::program_with_one_trouble_many_times").output().unwrap().stderr;
    let errors = String::from_utf8(errors).unwrap();
    assert!(errors.lines().count() == 18 && errors.ends_with("(64 such messages so far)\n"), "{errors}");
}
