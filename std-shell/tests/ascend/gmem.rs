use std::path::Path;

use couloir::gmem::{self, Adapter, PAGE_SIZE};
use couloir::{BackendKind, Config, Error, Mode, Pool, Refusal, Request};

use crate::support::*;

fn adapter() -> (Adapter, Sim) {
    let sim = Sim::new(Machine::default());
    (Adapter::load(Some(sim.gmem_path())).unwrap(), sim)
}

#[test]
fn rounding_does_not_overflow() {
    assert_eq!(
        [0, 1, PAGE_SIZE, u64::MAX].map(gmem::round_up),
        [Some(0), Some(PAGE_SIZE), Some(PAGE_SIZE), None]
    );
    assert_eq!([PAGE_SIZE - 1, PAGE_SIZE + 1].map(gmem::round_down), [0, PAGE_SIZE]);
}

#[test]
fn a_library_that_loads_proves_nothing() {
    for (sim, reason) in [
        (Sim::new(Machine::default().gmem(false)), "it loads, but gmemFreeEager failed"),
        (Sim::without_symbols(Machine::default(), &["gmemFreeEager"]), "it has no gmemFreeEager"),
    ] {
        let mut config = config_for(&sim);
        config.backend = Some(BackendKind::Gmem);
        let error = Pool::open(&config).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn without_its_device_file_the_library_is_not_even_opened() {
    let sim = Sim::new(Machine::default());
    let directory = sim.gmem_path().parent().unwrap();
    let wanted = |child: &mut std::process::Command| {
        child.env("MS_ENABLE_GMEM", "1").env("LD_LIBRARY_PATH", directory);
    };
    if !Path::new("/dev/gmem").exists() && in_child(|child| (wanted(child), child).1) {
        assert!(!Adapter::global().is_eager_free_enabled());
        for error in [Adapter::global().allocate(1).unwrap_err(), Pool::open(&Config::default()).unwrap_err()]
        {
            assert!(error.to_string().contains("/dev/gmem"), "{error}");
        }
    }
}

#[test]
fn mindspores_switch_selects_gmem() {
    let sim = Sim::new(Machine::default());
    if in_child(|child| child.env("COULOIR_GMEM_LIB", sim.gmem_path()).env("MS_ENABLE_GMEM", "1")) {
        assert!(Adapter::global().is_eager_free_enabled());
        assert_eq!(Pool::open(&Config::default()).unwrap().backend_name(), "gmem");
    }
}

#[test]
fn any_other_value_leaves_it_off() {
    let sim = Sim::new(Machine::default());
    if in_child(|child| child.envs(sim.env()).env("MS_ENABLE_GMEM", "true")) {
        assert!(matches!(refusal(Adapter::global().allocate(1)), Refusal::Unsupported(_)));
        assert_eq!(Pool::open(&Config::default()).unwrap().backend_name(), "acl");
    }
}

#[test]
fn eager_free_drops_whole_pages_and_tells_nothing_from_failure() {
    let (adapter, sim) = adapter();
    let mut mapping = adapter.allocate(3 * PAGE_SIZE - 5).unwrap();
    assert_eq!((mapping.range().addr % PAGE_SIZE, mapping.range().len), (0, 3 * PAGE_SIZE));
    let firsts = [0, 1, 2].map(|page| mapping.as_ptr().wrapping_add(page * PAGE_SIZE as usize + 1));
    // SAFETY: the bytes are in the mapping.
    firsts.iter().for_each(|byte| unsafe { byte.write(7) });

    sim.reset_counts();
    assert_eq!((mapping.eager_free(1, PAGE_SIZE), sim.calls()), (Ok(0), 0));
    assert_eq!(mapping.eager_free(1, 3 * PAGE_SIZE - 2), Ok(PAGE_SIZE));
    // SAFETY: as above.
    assert_eq!(firsts.map(|byte| unsafe { byte.read() }), [7, 0, 7]);

    sim.fail_next("gmemFreeEager", -22);
    assert!(matches!(mapping.eager_free(0, PAGE_SIZE), Err(Error::Driver(error)) if error.code == -22));
    assert!(matches!(mapping.eager_free(1, 3 * PAGE_SIZE), Err(Error::OutOfBounds { .. })));
    assert!(matches!(mapping.eager_free(u64::MAX, 2), Err(Error::OutOfBounds { .. })));
}

#[test]
fn a_hint_is_taken_only_where_nothing_is_mapped() {
    if !in_child(|child| child) {
        return;
    }
    let (adapter, _sim) = adapter();
    assert_eq!(refusal(adapter.allocate(0)), Refusal::ZeroSize);
    assert_eq!(refusal(adapter.allocate(u64::MAX)), Refusal::TooLarge(u64::MAX));
    let first = adapter.allocate(1).unwrap().into_raw();
    assert_ne!(adapter.map(1, Some(first.addr)).unwrap().range(), first);
    // SAFETY: the range is ours, and unused.
    unsafe { adapter.unmap(first.addr, 1) }.unwrap();
    assert_eq!(adapter.map(1, Some(first.addr)).unwrap().range(), first);
}

#[test]
fn a_pool_frees_each_idle_page_once_and_after_its_work() {
    let rig = Rig::new();
    let mut config = config_for(&rig.sim);
    (config.backend, config.mode) = (Some(BackendKind::Gmem), Some(Mode::Steady));
    let (pool, (stream, kernels)) = (Pool::open(&config).unwrap(), rig.stream(0));
    let probed = rig.sim.eagerly_freed();
    let mut kept = pool.buffer(64).unwrap();
    kept.write(0, &[7; 64]).unwrap();
    let first = pool.allocate(Request::new(8 * MIB - 32).on(stream.id())).unwrap();
    share_with_device(&rig.sim, first, 8 * MIB);
    kernels.fill(first, 8 * MIB, 1);
    pool.free(first).unwrap();

    assert_eq!([pool.trim(0), pool.trim(0)], [Ok(8 * MIB), Ok(0)]);
    assert_eq!((rig.sim.eagerly_freed() - probed, kernels.queued()), (8 * MIB, 0));
    assert_eq!((pool.allocate(8 * MIB - 32), pool.stats().regions), (Ok(first), 2));
    pool.suspend(couloir::Contents::Save).and_then(|()| pool.resume()).unwrap();
    let mut found = [0; 64];
    kept.read(0, &mut found).unwrap();
    assert_eq!(found, [7; 64]);
    drop((kept, pool, stream));
    rig.finish();
}

fn share_with_device(sim: &Sim, addr: u64, len: u64) {
    // SAFETY: the range is mapped.
    assert_eq!(unsafe { sim.raw("couloirSimShareHost", &[addr, len]) }, 0);
}
