//! The memory that a pool leaves to others on a shared device.

use couloir_core::{Capabilities, MemoryKind, Mode, PoolConfig, Shortage};

use super::device::Device;
use super::rig::{A, B, Family, GIB, MIB, PAGE, Rig};

/// A steady pool on a shared device of 4 GiB: one that stitches, one that moves pages, and one of segments.
fn rigs(headroom: Option<u64>) -> [Rig; 3] {
    let others = [MemoryKind::Pages, MemoryKind::Segments].map(|kind| Device::new(kind, 4 * GIB));
    let [pages, segments] = others;
    [Device::aliasing(4 * GIB), pages, segments].map(|mut device| {
        let mut config = PoolConfig::new(Mode::Steady);
        config.headroom = headroom;
        device.properties.capabilities |= Capabilities::SHARED;
        Rig::on(&device, config, &Family::new(None))
    })
}

#[test]
fn the_headroom_stays_free_while_idle_memory_can_serve_and_is_used_when_it_cannot() {
    for (setting, headroom) in [(None, 256 * MIB), (Some(GIB), GIB)] {
        for rig in rigs(setting) {
            let mut kept = Vec::new();
            for size in (100..700).step_by(20).map(|size| size * MIB) {
                let outgrown = rig.busy(size, A);
                rig.device.machine().run(A.handle);
                kept.push(rig.busy(size + PAGE, A));
                rig.free(outgrown);
                rig.free(kept.swap_remove(0));
                rig.device.machine().run(A.handle);
                kept.push(rig.busy(PAGE, A));
                rig.device.machine().run(A.handle);
                assert!(rig.held() <= 4 * GIB - headroom);
            }
            kept.into_iter().for_each(|block| rig.free(block));
            let _everything = rig.busy(4 * GIB, A);
            rig.finish();
        }
    }
}

#[test]
fn small_blocks_take_idle_memory_before_the_headroom() {
    let [rig, ..] = rigs(None);
    rig.free(rig.allocate(4 * GIB - 256 * MIB));
    (0..2000).for_each(|_| _ = rig.allocate(MIB / 4));
    assert!(rig.held() <= 4 * GIB - 256 * MIB && rig.pool.stats().host_waits == 0);
    rig.finish();
}

#[test]
fn the_headroom_is_taken_rather_than_wait_for_a_stream() {
    let [_, rig, _] = rigs(Some(2 * GIB));
    rig.free(rig.busy(128 * MIB, B));
    let _filler = rig.allocate(2 * GIB - 128 * MIB);
    rig.device.machine().stalled.insert(B.handle);
    (0..8).for_each(|_| _ = rig.allocate(64 * MIB));
    assert_eq!(rig.pool.stats().host_waits, 0);
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn a_full_device_is_asked_for_memory_only_as_the_last_resort() {
    for rig in rigs(Some(0)) {
        let count = |rig: &Rig| ["map", "allocate_segment"].map(|call| rig.device.machine().count(call));
        let _all = rig.allocate(4 * GIB - 8 * PAGE);
        rig.device.machine().capacity -= 8 * PAGE;
        let before: usize = count(&rig).iter().sum();
        assert_eq!(rig.shortage(4 * PAGE), Shortage::DeviceFull);
        assert!(count(&rig).iter().sum::<usize>() - before <= 2);

        rig.device.machine().capacity += 8 * PAGE;
        let _served = rig.allocate(8 * PAGE);
        rig.finish();
    }
}

#[test]
fn siblings_give_what_they_have_ready_and_no_more_than_is_needed() {
    let (mut device, family) = (Device::aliasing(4 * GIB), Family::new(None));
    device.properties.capabilities |= Capabilities::SHARED;
    let [rig, sibling] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let _filler = rig.allocate(GIB);
    [sibling.allocate(GIB), sibling.busy(2 * GIB - 256 * MIB, B)]
        .into_iter()
        .for_each(|block| sibling.free(block));
    device.machine().stalled.insert(B.handle);
    let _served = rig.allocate(256 * MIB);
    assert!((2540 * MIB..=2560 * MIB).contains(&sibling.held()));
    let _in_the_headroom = rig.allocate(GIB - 64 * MIB);
    assert_eq!(sibling.pool.stats().host_waits, 0);
    device.machine().stalled.clear();
    sibling.pool.close().unwrap();
    rig.finish();
}

#[test]
fn siblings_that_take_turns_in_the_headroom_settle() {
    let (mut device, family) = (Device::aliasing(4 * GIB), Family::new(None));
    device.properties.capabilities |= Capabilities::SHARED;
    let rigs = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let _weights = rigs[0].allocate(3700 * MIB);
    let step = || rigs.iter().for_each(|rig| rig.free(rig.allocate(120 * MIB)));
    (0..4).for_each(|_| step());
    let calls = rigs[0].calls();
    (0..20).for_each(|_| step());
    assert_eq!(rigs[0].calls(), calls);
}

#[test]
fn siblings_that_take_turns_with_most_of_the_device_leave_the_headroom() {
    let (mut device, family) = (Device::aliasing(4 * GIB), Family::new(None));
    device.properties.capabilities |= Capabilities::SHARED;
    let rigs = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    for rig in rigs.iter().cycle().take(6) {
        let blocks: Vec<_> = (0..48).map(|_| rig.allocate(64 * MIB)).collect();
        assert!(device.machine().used <= 4 * GIB - 256 * MIB);
        blocks.into_iter().for_each(|block| rig.free(block));
    }
}
