use couloir::acl::DeviceAllocator;
use couloir::{Error, Mode, Range, Refusal};

use crate::support::*;

#[test]
fn copies_stay_inside_our_blocks() {
    let rig = Rig::new();
    let [small, large] = [100, 200].map(|size| rig.ascend.malloc(size, Some(0)).unwrap());
    let is_outside = |result| matches!(result, Err(Error::OutOfBounds { .. }));
    rig.upload(&[7; 90], small + 10).unwrap();
    rig.upload(&[], small).unwrap();
    assert!(is_outside(rig.upload(&[0; 91], small + 10)));
    assert!(is_outside(rig.download(small + 100, 1).map(drop)));
    assert!(is_outside(rig.copy(large, small, 101)));
    assert!(matches!(refusal(rig.copy(large, large + 8, 16)), Refusal::BadRange(_)));
    assert!(matches!(refusal(rig.upload(&[0], 0)), Refusal::BadRange(_)));

    let host = rig.ascend.malloc_host(16).unwrap().as_ptr();
    // SAFETY: all the memory is the allocator's.
    unsafe {
        assert!(is_outside(rig.ascend.copy_to_host(large, host, 17, None)));
        assert!(is_outside(rig.ascend.copy_between(Range::new(large, 9), Range::new(small, 8), None, None)));
        let elsewhere = rig.ascend.copy_to_host(large, host, 16, Some(1));
        assert!(matches!(elsewhere, Err(Error::WrongDevice { device: 0, named: 1, .. })));
    }
    assert_eq!(rig.download(small + 10, 90).unwrap(), [7; 90]);
    rig.ascend.free(large).unwrap();
    assert_eq!(refusal(rig.upload(&[0], large)), Refusal::NotAllocated(large));
    rig.finish();
}

#[test]
fn a_blocking_copy_comes_after_the_kernel_that_fills_its_source() {
    let rig = Rig::new();
    rig.sim.set_device(0);
    let (stream, kernels) = rig.stream(0);
    let blocks = [rig.ascend.malloc(64, None), rig.ascend.malloc_on(64, &stream), Ok(rig.sim.malloc(64))];
    for addr in blocks.map(Result::unwrap) {
        kernels.fill(addr, 64, u64::MAX);
        assert_eq!(rig.download(addr, 64).unwrap(), [0xff; 64]);
        kernels.check(addr, 64, u64::MAX);
        rig.upload(&[0; 64], addr).unwrap();
    }
    drop(stream);
    rig.finish();
}

#[test]
fn a_blocking_copy_of_a_streams_block_ignores_a_stalled_neighbour() {
    let rig = Rig::new();
    let ((ours, _), (theirs, stalled)) = (rig.stream(0), rig.stream(0));
    stalled.stall();
    stalled.fill(rig.ascend.malloc_on(64, &theirs).unwrap(), 64, 1);
    rig.upload(&[1; 64], rig.ascend.malloc_on(64, &ours).unwrap()).unwrap();
    assert_eq!(stalled.queued(), 1);
    stalled.release();
    drop((ours, theirs));
    rig.finish();
}

#[test]
fn copies_cross_devices_directly_or_through_the_host() {
    const LEN: u64 = 9 * MIB + 3;
    for (sim, is_direct) in [
        (Sim::new(Machine::default()), true),
        (Sim::new(Machine::default().profile(Profile::Old)), true),
        (Sim::new(Machine::default().peer_access(false)), false),
        (Sim::without_symbols(Machine::default(), &["aclrtMemSetAccess"]), false),
    ] {
        let rig = Rig::with(sim, |_| {});
        let context = rig.sim.create_context(0);
        let (stream, _) = rig.stream(1);
        let [here, there, back] = [0, 1, 0].map(|device| rig.ascend.malloc(LEN, Some(device)).unwrap());
        rig.sim.reset_counts();
        rig.upload(&pattern(LEN, 1), here).unwrap();
        rig.copy(here, there, LEN).unwrap();
        // SAFETY: both blocks are the allocator's.
        unsafe { rig.ascend.copy_on(there, back, LEN, &stream) }.unwrap();
        assert!(rig.download(back, LEN).unwrap() == pattern(LEN, 1));

        assert_eq!(rig.sim.count("aclrtMemcpyAsync"), if is_direct { 2 } else { 0 });
        assert!(rig.sim.count("aclrtDeviceEnablePeerAccess") <= 2);
        assert_eq!(rig.sim.current_context(), Some(context));
        drop(stream);
        rig.finish();
    }
}

#[test]
fn peer_access_survives_a_page_move() {
    let rig =
        Rig::with(Sim::new(Machine::default().aliasing(false)), |config| config.mode = Some(Mode::Tight));
    let source = rig.ascend.malloc(8 * MIB, Some(0)).unwrap();
    rig.upload(&pattern(8 * MIB, 1), source).unwrap();
    let [first, _fence_post] = [6 * MIB, 2 * MIB].map(|size| rig.ascend.malloc(size, Some(1)).unwrap());
    rig.copy(source, first, 6 * MIB).unwrap();
    let granted = rig.sim.count("aclrtMemSetAccess");
    rig.copy(source, first, 6 * MIB).unwrap();
    assert_eq!(rig.sim.count("aclrtMemSetAccess"), granted);

    rig.pool(1).free_after(first, couloir::After::Nothing).unwrap();
    let second = rig.ascend.malloc(8 * MIB, Some(1)).unwrap();
    rig.copy(source, second, 8 * MIB).unwrap();
    assert!(rig.pool(1).stats().moves > 0 && rig.sim.count("aclrtMemcpyAsync") == 3);
    assert!(rig.download(second, 8 * MIB).unwrap() == pattern(8 * MIB, 1));
    rig.finish();
}

#[test]
fn a_queued_copy_follows_its_producer_and_holds_both_blocks() {
    let rig = Rig::new();
    let ((producer, kernels), (copier, copies)) = (rig.stream(0), rig.stream(0));
    let (addr, host) = (rig.ascend.malloc_on(MIB, &producer).unwrap(), rig.ascend.malloc_host(MIB).unwrap());
    kernels.fill(addr, MIB, 1);
    copies.stall();
    // SAFETY: both blocks are the allocator's.
    unsafe { rig.ascend.download_on(addr, host.as_ptr(), MIB, &copier) }.unwrap();
    rig.ascend.free(addr).unwrap();
    rig.ascend.free_host(host.as_ptr()).unwrap();

    assert_ne!(rig.ascend.malloc_host(MIB).unwrap(), host);
    kernels.fill(rig.ascend.malloc_on(MIB, &producer).unwrap(), MIB, 2);
    copies.release();
    drop((producer, copier));
    rig.finish();
}

#[test]
fn a_blocking_copy_whose_wait_fails_never_touches_the_next_owners() {
    let rig = Rig::new();
    let [from, to] = [0, 1].map(|device| rig.ascend.malloc(4096, Some(device)).unwrap());
    rig.upload(&[1; 8], from).unwrap();
    rig.sim.fail_always("aclrtSynchronizeStream", 507_899);
    rig.sim.fail_always("aclrtSynchronizeStreamWithTimeout", 507_899);
    assert!(matches!(rig.copy(from, to, 8), Err(Error::Driver(_))));
    rig.sim.stop_failing();

    let next = [(to, 1), (from, 0)].map(|(addr, device)| {
        rig.ascend.free(addr).unwrap();
        let next = rig.ascend.malloc(4096, Some(device)).unwrap();
        rig.upload(&[2; 8], next).unwrap();
        next
    });
    assert_eq!(next.map(|addr| rig.download(addr, 8).unwrap()), [[2; 8]; 2]);
    rig.finish();
}

#[test]
fn peers_are_granted_by_the_drivers_numbers() {
    for visible in [vec![1, 0], vec![3, 2]] {
        let rig = Rig::on(Machine::default().devices(4).visible_devices(visible));
        let [from, to] = [0, 1].map(|device| rig.ascend.malloc(64, Some(device)).unwrap());
        rig.sim.reset_counts();
        rig.upload(&[5; 64], from).unwrap();
        rig.copy(from, to, 64).unwrap();
        assert_eq!((rig.download(to, 64).unwrap(), rig.sim.count("aclrtMemcpyAsync")), (vec![5; 64], 1));
        rig.finish();
    }
}

#[test]
fn a_page_that_a_finished_copy_still_holds_is_moved_and_released() {
    // The first hold ends by itself, and the second only when the copy's stream is waited for.
    for busy_unmaps in [3, u64::MAX] {
        let machine = Machine::default().busy_unmaps(busy_unmaps).aliasing(false);
        let rig = Rig::with(Sim::new(machine), |config| config.mode = Some(Mode::Tight));
        let (stream, _) = rig.stream(0);
        let upload = |size: usize| {
            let mut buffer = rig.ascend.device_buffer::<u8>(size, &stream).unwrap();
            buffer.upload(rig.ascend.pinned_buffer(8).unwrap(), &stream).unwrap().wait().unwrap();
            buffer
        };
        let [first, fence_post] = [4 << 20, 2 << 20].map(upload);
        drop(first);
        drop((upload(8 << 20), fence_post));
        assert!(rig.pool(0).stats().moves > 0);
        rig.pool(0).trim(0).unwrap();
        assert_eq!(rig.sim.physical(0).now, 0);
        assert!(rig.sim.log().iter().any(|call| &*call.name == "aclrtUnmapMem" && call.code == 507_899));
        drop(stream);
        rig.finish();
    }
}
