//! What the driver refuses to take back is remembered, and released later.

use couloir::acl::{Ascend, DeviceAllocator, GraphMemory, Lender};

use crate::support::*;

#[test]
fn a_refused_page_counts_as_held_by_its_own_pool_until_it_is_released() {
    let rig = Rig::new();
    let other = rig.ascend.named_pool(0, "other").unwrap();
    rig.ascend.free(rig.ascend.malloc(59 * MIB, Some(0)).unwrap()).unwrap();
    rig.sim.fail_always("aclrtFreePhysical", 507_899);
    rig.ascend.clear().unwrap();
    assert_eq!((rig.pool(0).stats().held_bytes, other.stats().held_bytes), (60 * MIB, 0));
    assert_eq!((rig.ascend.budget(0).unwrap().held(), rig.sim.physical(0).now), (60 * MIB, 60 * MIB));

    rig.sim.stop_failing();
    assert_eq!(rig.ascend.clear(), Ok(60 * MIB));
    assert_eq!((rig.ascend.budget(0).unwrap().held(), rig.sim.physical(0).now), (0, 0));
    drop(other);
    rig.finish();
}

#[test]
fn the_refused_pages_of_a_closed_pool_serve_the_next_request() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let closed = rig.ascend.named_pool(0, "closed").unwrap();
    closed.allocate(24 * MIB).unwrap();
    rig.pool(0);
    rig.sim.fail_always("aclrtFreePhysical", 507_899);
    closed.close().unwrap();
    assert_eq!(rig.sim.physical(0).now, 26 * MIB);
    rig.sim.stop_failing();
    rig.ascend.malloc(24 * MIB, Some(0)).unwrap();
    drop(closed);
    rig.finish();
}

#[test]
fn whatever_cannot_be_released_when_it_is_dropped_is_released_by_clear() {
    for call in [
        "aclrtDestroyEvent",
        "aclrtDestroyStream",
        "aclmdlRIDestroy",
        "aclmdlRICaptureEnd",
        "aclrtAllocatorDestroyDesc",
        "aclrtAllocatorUnregister",
        "aclrtUnmapMem",
        "aclrtFreePhysical",
        "aclrtReleaseMemAddress",
        "aclrtFreeHost",
        "aclrtSynchronizeStreamWithTimeout",
        "aclrtSynchronizeDeviceWithTimeout",
    ] {
        let rig = Rig::new();
        let ascend = Ascend::new(&config_for(&rig.sim)).unwrap();
        let (stream, kernels) = rig.stream(0);
        kernels.fill(ascend.malloc_on(MIB, &stream).unwrap(), MIB, 1);
        let memory = GraphMemory::new(ascend.pool(0, Default::default()).unwrap()).unwrap();
        let graph = memory.capture(&stream).unwrap().finish().unwrap();

        rig.sim.fail_always(call, 507_899);
        let (lender, mut buffer) = (Lender::new(&ascend), ascend.device_buffer::<u8>(8, &stream).unwrap());
        lender.register(&stream).unwrap();
        buffer.upload(ascend.pinned_buffer(8).unwrap(), &stream).unwrap();
        drop((graph, buffer, lender));
        drop(memory.capture(&stream).unwrap());
        drop((memory, stream, ascend));
        assert!(!rig.sim.leaks().is_empty(), "{call}");

        rig.sim.stop_failing();
        rig.ascend.clear().unwrap();
        assert_eq!((rig.sim.violations(), rig.sim.leaks()), (vec![], vec![]), "{call}");
    }
}

#[test]
fn an_adopted_stream_that_cannot_be_waited_for_keeps_its_memory_until_the_device_has_finished() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    rig.sim.set_device(0);
    let theirs = rig.sim.stream();
    // SAFETY: the stream is never destroyed.
    let stream = unsafe { rig.ascend.runtime().adopt_stream(theirs.raw()) }.unwrap();
    let addr = rig.ascend.malloc_on(24 * MIB, &stream).unwrap();
    theirs.fill(addr, 24 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    rig.sim.fail_always("aclrtSynchronizeStream", 507_899);
    rig.sim.fail_always("aclrtSynchronizeStreamWithTimeout", 507_899);
    drop(stream);
    rig.sim.stop_failing();

    rig.sim.reset_counts();
    rig.ascend.malloc(24 * MIB, Some(0)).unwrap();
    assert_eq!((theirs.queued(), rig.sim.count("aclrtRecordEvent")), (0, 0));
    rig.finish();
}
