use std::path::Path;

use couloir::acl::{Ascend, DeviceAllocator, Lender, Runtime};
use couloir::backend::MemoryKind;
use couloir::{BackendKind, Config, Error, LoadError, Pool};

use crate::support::*;

#[track_caller]
fn load_error<T: std::fmt::Debug>(result: couloir::Result<T>) -> LoadError {
    match result {
        Err(Error::Load(error)) => error,
        other => panic!("expected a load error, got {other:?}"),
    }
}

/// A toolkit whose library, under the traditional name, is the file at `library`.
fn toolkit(library: &Path) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("lib64")).unwrap();
    std::os::unix::fs::symlink(library, root.path().join("lib64/libascendcl.so")).unwrap();
    root
}

/// The search cannot be kept from a toolkit that is installed. All that holds there is that the host never stands in.
fn check_beside_real_toolkit() -> bool {
    let is_installed = Path::new("/usr/local/Ascend/cann").exists()
        || Path::new("/usr/local/Ascend/ascend-toolkit").exists();
    assert!(!is_installed || !Pool::open(&Config::default()).is_ok_and(|pool| pool.is_host_memory()));
    is_installed
}

#[test]
fn without_acl_the_default_is_the_host_and_naming_it_lists_the_search() {
    if check_beside_real_toolkit() || !in_child(|child| child.env("ASCEND_HOME_PATH", "/no/toolkit")) {
        return;
    }
    assert_eq!(Pool::open(&Config::default()).unwrap().backend_name(), "host");
    let mut config = Config::default();
    config.backend = Some(BackendKind::Acl);
    let error = load_error(Pool::open(&config));
    assert!(!error.is_installed());
    for tried in ["libacl_rt.so: not found", "/no/toolkit/lib64/libascendcl.so", "/usr/local/Ascend/cann"] {
        assert!(error.to_string().contains(tried), "{error}");
    }
    assert!(Ascend::global().is_err());
}

#[test]
fn the_toolkit_is_found_by_its_variable_and_registered_once() {
    let sim = Sim::new(Machine::default());
    let root = toolkit(sim.acl_path());
    if in_child(|child| child.env("ASCEND_TOOLKIT_HOME", root.path())) {
        assert_eq!(Pool::open(&Config::default()).unwrap().backend_name(), "acl");
        let first = Ascend::global().unwrap();
        assert!(first.runtime().path().ends_with("lib64/libascendcl.so"));
        let again = Ascend::register(&config_for(&sim)).unwrap();
        again.free(first.malloc(64, None).unwrap()).unwrap();
        assert!(std::ptr::eq(Lender::global().unwrap(), Lender::global().unwrap()));
    }
}

#[test]
fn an_installed_but_broken_acl_is_an_error_and_not_the_host() {
    let root = toolkit(&Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"));
    if !check_beside_real_toolkit() && in_child(|child| child.env("ASCEND_HOME_PATH", root.path())) {
        let error = load_error(Pool::open(&Config::default()));
        assert!(error.is_installed() && error.to_string().contains("ELF"), "{error}");
    }
}

#[test]
fn a_named_library_never_falls_back() {
    let error = load_error(Runtime::load(Some(Path::new("/no/such.so"))));
    assert!(error.is_installed());
    assert_eq!(error.attempts().collect::<Vec<_>>(), [(Path::new("/no/such.so"), "not found")]);

    let sim = Sim::without_symbols(Machine::default(), &["aclrtFree"]);
    assert!(load_error(Pool::open(&config_for(&sim))).to_string().contains("it has no aclrtFree"));
}

#[test]
fn a_library_without_devices_is_an_error() {
    let sim = Sim::new(Machine::default());
    sim.fail_next("aclrtGetDeviceCount", 207_004);
    let error = Pool::open(&config_for(&sim)).unwrap_err();
    assert!(error.to_string().contains("ACL_ERROR_RT_NO_DEVICE"), "{error}");
    assert_eq!(Runtime::load(Some(sim.acl_path())).unwrap().device_count(), 2);
}

#[test]
fn a_driver_error_names_the_call_the_code_and_the_drivers_reason() {
    let rig = Rig::new();
    rig.pool(0);
    for (code, name) in [(507_899, "ACL_ERROR_RT_DRV_INTERNAL_ERROR"), (123, "")] {
        rig.sim.fail_next("aclrtMapMem", code);
        let Err(Error::Driver(error)) = rig.ascend.malloc(MIB, None) else { panic!() };
        assert_eq!((error.call, error.code, error.name), ("aclrtMapMem", code.into(), name));
        assert!(error.message.is_some());
    }
    rig.finish();
}

#[test]
fn a_driver_that_refuses_virtual_memory_gets_less_of_it_or_segments() {
    let refusing = |call| {
        let sim = Sim::new(Machine::default());
        sim.fail_always(call, 207_000);
        sim
    };
    for (sim, kind) in [
        (Sim::new(Machine::default().max_reservation(64 * MIB)), MemoryKind::Pages),
        (Sim::new(Machine::default().granularity_query(false)), MemoryKind::Pages),
        (Sim::new(Machine::default().virtual_memory(false)), MemoryKind::Segments),
        (Sim::new(Machine::default().profile(Profile::Old)), MemoryKind::Segments),
        (Sim::without_symbols(Machine::default(), &["aclrtMapMem"]), MemoryKind::Segments),
        (Sim::without_symbols(Machine::default(), &["aclrtFreePhysical"]), MemoryKind::Segments),
        (refusing("aclrtReserveMemAddress"), MemoryKind::Segments),
        (refusing("aclrtMallocPhysical"), MemoryKind::Segments),
    ] {
        let rig = Rig::with(sim, |_| {});
        assert_eq!(rig.pool(0).properties().kind, kind);
        for seed in 0..6 {
            let end = rig.ascend.malloc(40 * MIB, None).unwrap() + 40 * MIB - 64;
            rig.upload(&pattern(64, seed), end).unwrap();
            assert_eq!(rig.download(end, 64).unwrap(), pattern(64, seed));
        }
        rig.finish();
    }
}

#[test]
fn a_failure_at_start_up_never_means_segments() {
    for call in ["aclrtReserveMemAddress", "aclrtMallocPhysical", "aclrtMapMem", "aclrtUnmapMem"] {
        let rig = Rig::new();
        rig.sim.fail_next(call, 500_000);
        assert_eq!(rig.pool(0).properties().kind, MemoryKind::Pages, "{call}");

        rig.sim.fail_always(call, 500_000);
        assert!(matches!(rig.ascend.malloc(64, Some(1)), Err(Error::Driver(error)) if error.call == call));
        rig.sim.stop_failing();
        assert_eq!(rig.pool(1).properties().kind, MemoryKind::Pages, "{call}");
        rig.ascend.clear().unwrap();
        rig.finish();
    }
}

#[test]
fn a_device_that_is_full_when_probed_still_gets_pages() {
    let rig = Rig::new();
    rig.sim.other_process_takes(0, u64::MAX);
    assert_eq!(rig.pool(0).properties().kind, MemoryKind::Pages);
    rig.finish();
}
