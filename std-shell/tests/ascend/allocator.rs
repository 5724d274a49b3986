use std::thread;

use couloir::acl::{DeviceAllocator, MemoryType};
use couloir::backend::MemoryKind;
use couloir::{Error, Mode, Refusal, Shortage};

use crate::support::*;

#[test]
fn blocks_are_aligned_and_own_their_tails() {
    for profile in [Profile::Ascend910B, Profile::Old] {
        let rig = Rig::on(Machine::default().profile(profile));
        let (stream, kernels) = rig.stream(0);
        let sizes = (1..200).chain([2 * MIB - 32, 2 * MIB - 31, 2 * MIB, 4 * MIB - 32]);
        let blocks: Vec<_> = sizes
            .map(|size| (rig.ascend.malloc(size, None).unwrap(), size.next_multiple_of(32) + 32))
            .collect();
        blocks.iter().for_each(|&(addr, reach)| kernels.fill(addr, reach, addr));
        for &(addr, reach) in &blocks {
            assert_eq!(addr % 64, 0);
            kernels.check(addr, reach, addr);
        }
        drop(stream);
        rig.finish();
    }
}

#[test]
fn a_warm_malloc_and_free_make_no_driver_call() {
    let rig = Rig::new();
    let (stream, _) = rig.stream(0);
    let round = |size, device| {
        rig.ascend.free(rig.ascend.malloc(size, device).unwrap()).unwrap();
        rig.ascend.free_on(rig.ascend.malloc_on(size, &stream).unwrap(), &stream).unwrap();
    };
    let held = rig.ascend.malloc_on(1, &stream).unwrap();
    let on_stream = |size| rig.ascend.free(rig.ascend.malloc_on(size, &stream).unwrap()).unwrap();
    let plain = |size, device| rig.ascend.free(rig.ascend.malloc(size, device).unwrap()).unwrap();
    round(5 * MIB, Some(1));
    rig.sim.reset_counts();
    for index in 0..1_000_000 {
        on_stream([512, 70_000, 5 * MIB][index % 3]);
        plain(5 * MIB, Some(1));
    }
    assert_eq!((rig.sim.calls(), rig.sim.events(0).peak), (0, 0));

    rig.ascend.runtime().set_device(1).unwrap();
    rig.sim.reset_counts();
    (0..10).for_each(|_| plain(5 * MIB, None));
    assert_eq!((rig.sim.calls(), rig.sim.count("aclrtGetDevice")), (10, 10));
    rig.ascend.free(held).unwrap();
    drop(stream);
    rig.finish();
}

#[test]
fn bad_sizes_devices_and_frees_are_named() {
    let rig = Rig::new();
    assert_eq!(refusal(rig.ascend.malloc(0, None)), Refusal::ZeroSize);
    assert_eq!(refusal(rig.ascend.malloc(u64::MAX, None)), Refusal::TooLarge(u64::MAX));
    assert_eq!(refusal(rig.ascend.malloc_host(0)), Refusal::ZeroSize);
    let error = rig.ascend.malloc(8, Some(2)).unwrap_err();
    assert!(matches!(error, Error::NoSuchDevice { device: 2, count: 2, .. }), "{error}");

    let addr = rig.ascend.malloc(4096, Some(1)).unwrap();
    assert!(matches!(refusal(rig.ascend.free(addr + 64)), Refusal::InteriorAddress { .. }));
    assert_eq!(refusal(rig.ascend.free(0x1000)), Refusal::ForeignAddress(0x1000));
    rig.ascend.free(0).unwrap();
    rig.ascend.free(addr).unwrap();
    assert_eq!(refusal(rig.ascend.free(addr)), Refusal::NotAllocated(addr));

    let host = rig.ascend.malloc_host(100).unwrap().as_ptr();
    assert!(matches!(refusal(rig.ascend.free(host as u64)), Refusal::ForeignAddress(_)));
    rig.ascend.free_host(host).unwrap();
    assert!(matches!(refusal(rig.ascend.free_host(host)), Refusal::NotAllocated(_)));
    assert!(matches!(refusal(rig.ascend.free_host(&mut 0)), Refusal::ForeignAddress(_)));
    rig.finish();
}

#[test]
fn any_thread_frees_by_address_alone() {
    let rig = Rig::new();
    let named = rig.ascend.named_pool(1, "weights").unwrap().allocate(64).unwrap();
    let ddr = rig.ascend.pool(0, MemoryType::Ddr).unwrap().allocate(64).unwrap();
    let blocks = [(rig.ascend.malloc(64, Some(1)).unwrap(), 1), (named, 1), (ddr, 0)];
    thread::scope(|scope| {
        scope.spawn(|| {
            for (addr, device) in blocks {
                assert_eq!(rig.ascend.device_of(addr + 8), Ok(device));
                rig.ascend.free(addr).unwrap();
            }
        });
    });
    rig.ascend.clear().unwrap();
    assert_eq!((rig.sim.physical(0).now, rig.sim.physical(1).now), (0, 0));
    rig.finish();
}

#[test]
fn clear_keeps_live_blocks_and_outwaits_an_early_free() {
    let rig = Rig::new();
    let (stream, kernels) = rig.stream(0);
    let [kept, hasty] = [512, 8 * MIB].map(|size| rig.ascend.malloc(size, Some(0)).unwrap());
    rig.upload(&pattern(512, 1), kept).unwrap();
    rig.ascend.free_host(rig.ascend.malloc_host(MIB).unwrap().as_ptr()).unwrap();
    kernels.fill(hasty, 8 * MIB, 7);
    rig.ascend.free(hasty).unwrap();

    assert!(rig.ascend.clear().unwrap() >= 11 * MIB);
    assert_eq!((rig.sim.physical(0).now, rig.sim.pinned().now), (2 * MIB, 0));
    assert_eq!(rig.download(kept, 512).unwrap(), pattern(512, 1));
    drop(stream);
    rig.finish();
}

#[test]
fn a_block_that_a_side_stream_reads_is_not_overwritten() {
    for mode in [Mode::Tight, Mode::Steady] {
        let rig =
            Rig::with(Sim::new(Machine::default().capacity(8 * MIB)), |config| config.mode = Some(mode));
        let ((main, on_main), (side, on_side)) = (rig.stream(0), rig.stream(0));
        let first = rig.ascend.malloc_on(7 * MIB, &main).unwrap();
        on_main.fill(first, 7 * MIB, 1);
        side.wait_for(&main).unwrap();
        on_side.check(first, 7 * MIB, 1);
        rig.ascend.use_on(first, &side).unwrap();
        rig.ascend.free(first).unwrap();

        let second = rig.ascend.malloc_on(7 * MIB, &main).unwrap();
        assert_eq!(second, first);
        on_main.fill(second, 7 * MIB, 2);
        main.synchronize().unwrap();
        drop((main, side));
        rig.finish();
    }
}

#[test]
fn idle_pages_move_so_that_what_fits_succeeds() {
    let rig = Rig::on(Machine::default().capacity(64 * MIB).profile(Profile::NoAlias));
    let (stream, kernels) = rig.stream(0);
    let size = 8 * MIB - 32;
    let blocks: Vec<_> = (0..8).map(|_| rig.ascend.malloc_on(size, &stream).unwrap()).collect();
    blocks.iter().for_each(|&addr| kernels.fill(addr, size, addr));
    blocks.iter().step_by(2).for_each(|&addr| rig.ascend.free(addr).unwrap());

    let large = rig.ascend.malloc_on(32 * MIB - 32, &stream).unwrap();
    kernels.fill(large, 32 * MIB, 0);
    blocks.iter().skip(1).step_by(2).for_each(|&addr| kernels.check(addr, size, addr));
    assert!(rig.pool(0).stats().moves > 0);
    drop(stream);
    rig.finish();
}

#[test]
fn the_pools_of_a_device_share_one_limit() {
    let rig = Rig::with(Sim::new(Machine::default()), |config| config.limit = Some(32 * MIB));
    let [ddr, p2p] = [MemoryType::Ddr, MemoryType::P2p].map(|memory| rig.ascend.pool(0, memory).unwrap());
    assert_eq!(ddr.properties().kind, MemoryKind::Segments);
    for pool in [ddr, p2p, rig.pool(0)] {
        pool.free(pool.allocate(30 * MIB).unwrap()).unwrap();
    }
    rig.ascend.malloc(30 * MIB, Some(0)).unwrap();
    assert_eq!(shortage(ddr.allocate(30 * MIB)), Shortage::Limit);
    rig.ascend.malloc(30 * MIB, Some(1)).unwrap();
    rig.finish();
}

#[test]
fn a_device_that_another_process_fills_is_reported_as_full() {
    for virtual_memory in [true, false] {
        let rig = Rig::on(Machine::default().capacity(256 * MIB).virtual_memory(virtual_memory));
        rig.ascend.malloc(16 * MIB, None).unwrap();
        rig.sim.other_process_takes(0, 200 * MIB);
        assert_eq!(shortage(rig.ascend.malloc(100 * MIB, None)), Shortage::DeviceFull);
        rig.sim.other_process_takes(0, 0);
        rig.ascend.malloc(100 * MIB, None).unwrap();
        rig.finish();
    }
}

#[test]
fn pinned_memory_is_split_bounded_and_taken_in_several_regions() {
    let rig = Rig::on(Machine::default().max_pinned(8 * MIB));
    let pool = rig.ascend.pinned_pool().unwrap();
    assert!(pool.budget().limit().is_some());
    pool.budget().set_limit(Some(64 * MIB));
    let blocks: Vec<_> = (0..8).map(|_| rig.ascend.malloc_host(7 * MIB).unwrap().as_ptr()).collect();
    assert!(rig.sim.pinned().now >= 56 * MIB && blocks.iter().all(|block| block.addr() % 64 == 0));
    rig.sim.configure(|machine| machine.max_pinned = GIB);
    assert_eq!(shortage(rig.ascend.malloc_host(16 * MIB)), Shortage::Limit);

    blocks.into_iter().for_each(|block| rig.ascend.free_host(block).unwrap());
    rig.sim.reset_counts();
    (0..24).for_each(|_| assert!(rig.ascend.malloc_host(2 * MIB).is_ok()));
    assert_eq!(rig.sim.calls(), 0);
    rig.finish();
}

#[test]
fn a_device_held_in_the_driver_does_not_hold_up_another() {
    let rig = Rig::new();
    rig.pool(0);
    let gate = rig.sim.gate("aclrtMapMem");
    thread::scope(|scope| {
        scope.spawn(|| rig.ascend.malloc(MIB, Some(0)).unwrap());
        gate.wait_until_reached();
        rig.ascend.free(rig.ascend.malloc(MIB, Some(1)).unwrap()).unwrap();
        gate.open();
    });
    rig.finish();
}

#[test]
fn many_streams_stay_within_the_events_of_a_310p() {
    let machine = Machine::default().profile(Profile::Ascend310P).capacity(16 * MIB);
    let rig = Rig::on(machine);
    let streams: Vec<_> = (0..16).map(|_| rig.stream(0)).collect();
    for (turn, (stream, kernels)) in streams.iter().cycle().take(3000).enumerate() {
        let addr = rig.ascend.malloc_on(3 * MIB, stream).unwrap();
        kernels.fill(addr, 64, turn as u64);
        rig.ascend.free(addr).unwrap();
    }
    assert!((1..=64).contains(&rig.sim.events(0).peak));
    drop(streams);
    rig.finish();
}

#[test]
fn a_pool_opened_by_itself_forgets_a_stream_that_is_dropped() {
    let rig = Rig::new();
    let pool = couloir::Pool::open(&config_for(&rig.sim)).unwrap();
    let (stream, kernels) = rig.stream(0);
    let addr = pool.allocate(couloir::Request::new(MIB).on(stream.id())).unwrap();
    kernels.fill(addr, MIB, 1);
    pool.free(addr).unwrap();
    assert!(pool.stats().pending_bytes > 0);
    drop(stream);
    assert_eq!(pool.stats().pending_bytes, 0);
    drop(pool);
    rig.finish();
}

#[test]
fn ddr_is_main_memory_with_its_figures() {
    let rig =
        Rig::with(Sim::new(Machine::default().capacity(64 * MIB)), |config| config.headroom = Some(16 * MIB));
    let ddr = rig.ascend.pool(0, MemoryType::Ddr).unwrap();
    rig.ascend.malloc(39 * MIB, Some(0)).unwrap();
    assert_eq!(shortage(ddr.allocate(32 * MIB)), Shortage::DeviceFull);
    let asks_for_ddr = |call: &couloir_sim::CallRecord| &*call.name == "aclrtGetMemInfo" && call.args[0] == 0;
    assert!(!rig.sim.log().iter().any(asks_for_ddr));
    rig.finish();
}

#[test]
fn a_zeroed_block_is_freed_after_the_stream_that_it_was_asked_for_on() {
    let rig = Rig::new();
    let ((stream, _kernels), pinned) = (rig.stream(0), rig.ascend.pinned_pool().unwrap());
    pinned.free(pinned.allocate_zeroed(couloir::Request::new(MIB).on(stream.id())).unwrap()).unwrap();
    assert_eq!(pinned.stats().pending_bytes, MIB);
    drop(stream);
    rig.finish();
}
