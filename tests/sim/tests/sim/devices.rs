use couloir_sim::{Config, Rule, Sim, code::*};

use crate::client::*;

#[test]
fn a_grant_names_a_device_by_the_drivers_number() {
    let sim = opened(Config::default().devices(4).visible_devices(vec![1, 3]));
    let (base, mut logic) = (reserve(&sim, 1), 0i32);
    map_page(&sim, base);
    assert_eq!(make!(sim, aclrtGetDeviceCount()), 2);
    assert_eq!(call!(sim, aclrtGetLogicDevIdByUserDevId(2, &raw mut logic)), RT_INVALID_DEVICEID);
    ok!(sim, aclrtGetLogicDevIdByUserDevId(1, &raw mut logic));
    assert_eq!(logic, 3);
    ok!(sim, aclrtDeviceEnablePeerAccess(1, 0));
    sim.set_device(1);
    ok!(sim, aclrtDeviceEnablePeerAccess(0, 0));
    let local = sim.malloc(64);
    let copy = || call!(sim, aclrtMemcpyAsync(local, 64, base, 64, 3, 0));
    let grant = |flags: u32, device: u32| {
        let description = [flags, device, 1, 0, 0, 0];
        call!(sim, aclrtMemSetAccess(base, PAGE, description.as_ptr(), 1))
    };
    // To the driver, 0 is hidden and 1 is the owner.
    assert_eq!([grant(3, 0), grant(3, 1)], [RT_INVALID_DEVICEID, 0]);
    assert_eq!([grant(0, 3), grant(1, 3)], [RT_FEATURE_NOT_SUPPORT; 2], "only reading and writing");
    assert_ne!(copy(), 0);
    assert_eq!([grant(3, 3), copy()], [0, 0]);
    assert_eq!(sim.broken_rules(), [Rule::BadAccess]);
}

#[test]
fn freeing_pinned_memory_with_no_context_opens_the_default_device() {
    for default_device in [false, true] {
        let sim = Sim::new(Config::default().default_device(default_device));
        sim.set_device(1);
        let pinned = [(); 2].map(|()| make!(sim, aclrtMallocHost(64)));
        ok!(sim, aclrtFreeHost(pinned[0]));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert_eq!(sim.current_device(), default_device.then_some(0));
                assert_eq!(sim.device_references(0), 0);
                ok!(sim, aclrtFreeHost(pinned[1]));
            });
        });
        assert_eq!(sim.device_references(0), u64::from(default_device));
    }
}

#[test]
fn a_wait_for_a_device_can_time_out() {
    let sim = opened(Config::default());
    let stream = sim.stream();
    stream.fill(sim.malloc(8), 8, 1);
    stream.stall();
    assert_eq!(call!(sim, aclrtSynchronizeDeviceWithTimeout(1)), RT_STREAM_SYNC_TIMEOUT);
    stream.release();
    ok!(sim, aclrtSynchronizeDeviceWithTimeout(1));
    assert_eq!(stream.queued(), 0);
}
