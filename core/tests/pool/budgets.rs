//! Pools that share a budget.

use couloir_core::{Error, MemoryKind, Mode, PoolConfig, Shortage};

use super::device::Device;
use super::rig::{A, B, Family, GIB, MIB, PAGE, Rig};

#[test]
fn a_pool_takes_its_siblings_idle_memory_at_the_limit_and_on_a_full_device() {
    for kind in [MemoryKind::Pages, MemoryKind::Segments] {
        for (limit, capacity) in [(Some(100 * PAGE), u64::MAX), (None, 100 * PAGE)] {
            let (device, family) = (Device::new(kind, capacity), Family::new(limit));
            let [first, second] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
            let (_kept, shared) = (first.allocate(10 * PAGE), first.busy(70 * PAGE, A));
            first.share(shared, B);
            first.free(shared);
            let _block = second.allocate(90 * PAGE);
            assert_eq!((first.held(), family.budget.held()), (10 * PAGE, 100 * PAGE));
            let Err(Error::OutOfMemory(figures)) = second.try_allocate(MIB) else { panic!("it fitted") };
            assert_eq!((figures.held_by_siblings, figures.limit), (10 * PAGE, limit));
        }
    }
}

#[test]
fn a_lowered_limit_stops_growth_and_takes_nothing_away() {
    let family = Family::new(None);
    let rig = Rig::on(&Device::new(MemoryKind::Pages, GIB), PoolConfig::new(Mode::Steady), &family);
    let block = rig.allocate(10 * PAGE);
    family.budget.set_limit(Some(8 * PAGE));
    assert_eq!(rig.shortage(PAGE), Shortage::Limit);
    rig.free(block);
    let _block = rig.allocate(8 * PAGE);
    rig.finish();
    assert_eq!(family.budget.held(), 0);
}

#[test]
fn a_stalled_sibling_costs_one_timeout() {
    for mode in super::rig::MODES {
        let (device, family) = (Device::new(MemoryKind::Pages, u64::MAX), Family::new(Some(10 * PAGE)));
        let mut config = PoolConfig::new(mode);
        config.timeout = std::time::Duration::from_secs(30);
        let [stalled, asker] = [(); 2].map(|()| Rig::on(&device, config, &family));
        stalled.free(stalled.busy(8 * PAGE, A));
        device.machine().stalled.insert(A.handle);
        asker.shortage(8 * PAGE);
        assert_eq!(device.machine().clock, config.timeout);
        assert!(device.machine().count("map") < 8 + 2 * 3, "each try took pages again");
    }
}
