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
        assert!(page.is_some() || pages < 2600);
        rig.finish();
    }
}

#[test]
fn a_named_pool_of_60_gib_fills_sleeps_and_wakes_in_a_few_hundred_calls() {
    let rig = Rig::new();
    let pool = rig.ascend.named_pool(0, "cache").unwrap();
    let cold = calls(&rig, || (0..60).for_each(|_| assert!(pool.allocate(GIB - 32).is_ok())));
    let suspend = calls(&rig, || pool.suspend(Contents::Discard).unwrap());
    let resume = calls(&rig, || pool.resume().unwrap());
    println!("a named pool: cold start {cold}, suspend {suspend}, resume {resume}");
    assert_eq!(rig.sim.physical(0).now, 60 * GIB);
    assert!([cold, suspend, resume].iter().all(|&calls| calls <= 300));
    drop(pool);
    rig.finish();
}

#[test]
fn only_live_bytes_are_saved_and_neighbours_share_a_queued_copy() {
    let rig = Rig::new();
    let pool = rig.ascend.named_pool(0, "weights").unwrap();
    let sizes = [3 * MIB, 40 * MIB, 5 * MIB, 1000, 1000, 1000];
    let blocks = sizes.map(|size| pool.allocate(size).unwrap());
    (0..6).for_each(|index| rig.upload(&pattern(sizes[index], index as u64), blocks[index]).unwrap());
    pool.free(blocks[1]).unwrap();
    rig.sim.reset_counts();
    pool.suspend(Contents::Save).unwrap();
    assert!((8 * MIB + 3000..8 * MIB + 4096).contains(&rig.sim.copied().to_host));
    assert_eq!(["aclrtMemcpy", "aclrtMemcpyAsync"].map(|call| rig.sim.count(call)), [0, 2]);

    pool.free(blocks[2]).unwrap();
    pool.resume().unwrap();
    assert!((3 * MIB + 3000..3 * MIB + 4096).contains(&rig.sim.copied().to_device));
    for index in [0, 3, 4, 5] {
        assert!(rig.download(blocks[index], sizes[index]).unwrap() == pattern(sizes[index], index as u64));
    }
    drop(pool);
    rig.finish();
}

#[test]
fn a_kept_backup_is_pinned_in_advance_and_only_once() {
    let rig = Rig::new();
    let pool = rig.pool(0);
    pool.allocate(9 * MIB).unwrap();
    pool.keep_backup(true).unwrap();
    assert_eq!(rig.sim.pinned().now, 9 * MIB);
    for _ in 0..3 {
        pool.suspend(Contents::Save).and_then(|()| pool.resume()).unwrap();
    }
    assert_eq!(rig.sim.count("aclrtMallocHost"), 1);

    pool.allocate(MIB).unwrap();
    pool.suspend(Contents::Save).unwrap();
    pool.keep_backup(false).unwrap();
    assert!(rig.sim.pinned().now >= 10 * MIB);
    pool.resume().unwrap();
    assert_eq!(rig.sim.pinned().now, 0);
    rig.finish();
}

#[test]
fn contents_go_to_ordinary_memory_when_too_little_can_be_pinned() {
    let rig = Rig::on(Machine::default().max_pinned(MIB));
    let (block, bytes) = (rig.pool(0).allocate(3 * MIB).unwrap(), pattern(3 * MIB, 1));
    rig.upload(&bytes, block).unwrap();
    rig.pool(0).suspend(Contents::Save).and_then(|()| rig.pool(0).resume()).unwrap();
    assert!(rig.download(block, 3 * MIB).unwrap() == bytes);
    rig.finish();
}

#[test]
fn no_memory_goes_under_copies_whose_wait_failed() {
    const TIMED_OUT: i32 = 507_046;
    let rig = Rig::new();
    let (pool, bytes) = (rig.pool(0), pattern(3 * MIB, 1));
    let [kept, freed] = [(); 2].map(|()| pool.allocate(3 * MIB).unwrap());
    rig.upload(&bytes, kept).unwrap();
    rig.sim.fail_always("aclrtSynchronizeStreamWithTimeout", TIMED_OUT);
    assert!(pool.suspend(Contents::Save).is_err() && !pool.is_suspended());
    pool.free(freed).unwrap();
    assert!(pool.trim(0).is_err());
    rig.sim.assert_no_violations();

    rig.sim.stop_failing();
    pool.suspend(Contents::Save).and_then(|()| pool.resume()).unwrap();
    assert!(rig.download(kept, 3 * MIB).unwrap() == bytes);
    rig.finish();
}

#[test]
fn blocks_that_may_be_lost_are_not_saved_and_their_neighbours_are() {
    let rig = Rig::new();
    let (stream, kernels) = rig.stream(0);
    let blocks = [0; 3].map(|_| rig.pool(0).allocate(3 * MIB).unwrap());
    blocks.iter().for_each(|&block| kernels.fill(block, 3 * MIB, 7));
    rig.pool(0).suspend_discarding([blocks[1], blocks[2] + 8, 1]).unwrap();
    assert_eq!(rig.sim.pinned().now, 6 * MIB);
    rig.pool(0).resume().unwrap();
    [blocks[0], blocks[2]].iter().for_each(|&block| kernels.check(block, 3 * MIB, 7));
    drop(stream);
    rig.finish();
}
