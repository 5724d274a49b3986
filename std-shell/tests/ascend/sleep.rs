use couloir::acl::DeviceAllocator;
use couloir::{Contents, Refusal, Shortage};

use crate::support::*;

#[test]
fn a_sleeping_pool_gives_way_to_another_and_wakes_at_the_same_addresses() {
    let rig = Rig::on(Machine::default().capacity(64 * MIB));
    let [weights, cache] = ["weights", "cache"].map(|name| rig.ascend.named_pool(0, name).unwrap());
    let (stream, kernels) = rig.stream(0);
    let (kept, lost) = (weights.allocate(20 * MIB).unwrap(), cache.allocate(30 * MIB).unwrap());
    kernels.fill(kept, 20 * MIB, 7);
    rig.ascend.named_pool(0, "weights").unwrap().suspend(Contents::Save).unwrap();
    cache.suspend(Contents::Discard).unwrap();
    assert_eq!(rig.sim.physical(0).now, 0);
    assert_eq!(refusal(rig.download(kept, 1)), Refusal::Suspended);
    assert_eq!(rig.ascend.clear(), Ok(0));

    let training = rig.ascend.malloc(60 * MIB, Some(0)).unwrap();
    assert_eq!(shortage(weights.resume()), Shortage::DeviceFull);
    rig.ascend.free(training).unwrap();
    weights.resume().and_then(|()| cache.resume()).unwrap();
    kernels.check(kept, 20 * MIB, 7);
    kernels.fill(lost, 30 * MIB, 8);
    drop((stream, weights, cache));
    rig.finish();
}

#[test]
fn pinned_memory_and_segments_refuse_to_sleep() {
    let rig = Rig::new();
    let pin = rig.pool(0).pin(rig.ascend.malloc(MIB, Some(0)).unwrap()).unwrap();
    assert_eq!(refusal(rig.pool(0).suspend(Contents::Discard)), Refusal::Pinned);
    drop(pin);
    rig.pool(0).suspend(Contents::Discard).unwrap();
    rig.finish();

    let old = Rig::on(Machine::default().profile(Profile::Old));
    assert!(matches!(refusal(old.pool(0).suspend(Contents::Discard)), Refusal::Unsupported(_)));
}

fn calls(rig: &Rig, work: impl FnOnce()) -> u64 {
    let before = rig.sim.calls();
    work();
    rig.sim.calls() - before
}

#[test]
fn starting_and_waking_60_gib_take_two_calls_a_page() {
    for page in [None, Some(2 * MIB), Some(16 * MIB), Some(128 * MIB), Some(GIB)] {
        let rig = Rig::with(Sim::new(Machine::default()), |config| config.page_size = page);
        let pool = rig.pool(0);
        let cold = calls(&rig, || (0..60).for_each(|_| assert!(pool.allocate(GIB - 32).is_ok())));
        let pages = page.map_or(rig.sim.mappings().now, |page| 60 * GIB / page);
        let suspend = calls(&rig, || pool.suspend(Contents::Discard).unwrap());
        let resume = calls(&rig, || pool.resume().unwrap());
        println!("{pages} pages: cold start {cold}, suspend {suspend}, resume {resume}");
        assert_eq!(rig.sim.physical(0).now, 60 * GIB);
        assert!([cold, suspend, resume].iter().all(|&calls| calls <= 2 * pages + 150));
        assert!(page.is_some() || pages < 1200);
        rig.finish();
    }
}

#[test]
fn a_named_pool_of_60_gib_fills_sleeps_and_wakes_in_a_few_hundred_calls() {
    let rig = Rig::new();
    let pool = rig.ascend.named_pool(0, "cache").unwrap();
    let cold = calls(&rig, || (0..60).for_each(|_| assert!(pool.allocate(GIB).is_ok())));
    let suspend = calls(&rig, || pool.suspend(Contents::Discard).unwrap());
    let resume = calls(&rig, || pool.resume().unwrap());
    println!("a named pool: cold start {cold}, suspend {suspend}, resume {resume}");
    assert_eq!(rig.sim.physical(0).now, 60 * GIB + 2 * MIB);
    assert!([cold, suspend, resume].iter().all(|&calls| calls <= 500));
    drop(pool);
    rig.finish();
}
