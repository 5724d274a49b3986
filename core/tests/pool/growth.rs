//! Growing, moving pages and giving them back.

use couloir_core::{
    Allocated, Capabilities, Error, MemoryKind, Mode, Platform, PoolConfig, Range, Refusal, Request, Shortage,
};

use super::device::Device;
use super::rig::{A, Family, GIB, MIB, MODES, PAGE, Rig};

#[test]
fn a_large_block_fits_again_after_small_ones_have_split_its_place() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(16 * GIB));
        rig.free(rig.busy(11_643_387_904, A));
        let _kept: Vec<_> = (0..30).map(|_| rig.busy(16_515_072, A)).collect();
        let _large = rig.busy(11_643_387_904, A);
        rig.finish();
    }
}

#[test]
fn the_whole_limit_can_be_had_after_growing_to_a_quarter() {
    for (kind, mode) in
        [MemoryKind::Pages, MemoryKind::Segments].into_iter().flat_map(|kind| MODES.map(|mode| (kind, mode)))
    {
        let rig = Rig::new(kind, mode, Some(GIB));
        let blocks: Vec<_> = [1000, MIB, 30 * MIB, 220 * MIB].map(|size| rig.busy(size, A)).into();
        blocks.into_iter().for_each(|block| rig.free(block));
        assert_eq!(rig.pool.largest_available(), GIB);
        let _all = rig.allocate(GIB);
        assert_eq!(rig.shortage(1), Shortage::Limit);
        rig.finish();
    }
}

#[test]
fn one_small_block_in_a_gibibyte_holds_one_page_after_a_trim() {
    let rig = Rig::paged(Mode::Steady, None);
    let mut blocks: Vec<_> =
        (0..2048).flat_map(|_| [512, MIB / 2 - 512]).map(|size| rig.busy(size, A)).collect();
    let _kept = blocks.swap_remove(1000);
    blocks.into_iter().for_each(|block| rig.free(block));
    assert_eq!(rig.pool.trim(0), Ok(GIB - PAGE));
    assert_eq!(rig.held(), PAGE);
    rig.finish();
}

#[test]
fn a_trim_keeps_its_target_and_the_addresses() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.allocate(20 * PAGE);
    rig.free(block);
    assert_eq!(rig.pool.trim(5 * PAGE + 1), Ok(15 * PAGE));
    assert_eq!(rig.pool.trim(5 * PAGE), Ok(0));
    assert_eq!(rig.allocate(20 * PAGE).addr(), block.addr());
    assert_eq!(rig.device.machine().count("reserve"), 1);
}

#[test]
fn a_trim_finds_idle_pages_among_thousands_of_holes() {
    let rig = Rig::paged(Mode::Steady, None);
    let blocks: Vec<_> = (0..4000).map(|_| rig.allocate(PAGE)).collect();
    blocks.into_iter().step_by(2).for_each(|block| rig.free(block));
    assert_eq!(rig.pool.trim(0), Ok(2000 * PAGE));
}

#[test]
fn idle_bytes_above_their_budget_go_back_by_themselves() {
    let mut config = PoolConfig::new(Mode::Steady);
    config.idle_budget = Some(4 * PAGE);
    let rig = Rig::on(&Device::new(MemoryKind::Pages, GIB), config, &Family::new(None));
    rig.free(rig.allocate(4 * PAGE));
    assert_eq!(rig.held(), 4 * PAGE);
    rig.free(rig.allocate(50 * PAGE));
    assert_eq!(rig.held(), 4 * PAGE);
    rig.free(rig.busy(50 * PAGE, A));
    assert_eq!((rig.held(), rig.pool.stats().host_waits), (50 * PAGE, 0), "a free never waits");
    rig.device.machine().synchronize(A.handle);
    rig.pool.stream_finished(A);
    assert_eq!(rig.held(), 4 * PAGE);
}

/// Frees ten pages in front of a block, then asks for twenty.
fn outgrow_a_hole(rig: &Rig) {
    let (first, _second) = (rig.allocate(10 * PAGE), rig.allocate(PAGE));
    rig.free(first);
    let _third = rig.allocate(20 * PAGE);
}

#[test]
fn tight_moves_before_it_grows_and_steady_only_at_the_limit() {
    for (mode, limit, held, moves) in
        [(Mode::Tight, None, 21, 10), (Mode::Steady, None, 31, 0), (Mode::Steady, Some(24 * PAGE), 24, 7)]
    {
        let rig = Rig::paged(mode, limit);
        outgrow_a_hole(&rig);
        let stats = rig.pool.stats();
        assert_eq!(
            (stats.peak_held_bytes, stats.moves, stats.moved_bytes),
            (held * PAGE, moves, moves * PAGE)
        );
        assert_eq!(stats.driver_calls, rig.calls() as u64);
        rig.finish();
    }
}

#[test]
fn a_backend_that_cannot_move_drops_pages_before_it_takes_more() {
    let mut device = Device::new(MemoryKind::Pages, GIB);
    device.properties.capabilities = Capabilities::RUNS;
    let rig = Rig::on(&device, PoolConfig::new(Mode::Tight), &Family::new(None));
    outgrow_a_hole(&rig);
    assert_eq!((rig.pool.stats().peak_held_bytes, device.machine().count("unmap")), (21 * PAGE, 1));
}

#[test]
fn larger_pages_take_fewer_calls() {
    let mut device = Device::new(MemoryKind::Pages, 2 * GIB);
    let mut config = PoolConfig::new(Mode::Steady);
    (device.page, config.page_size) = (64 * MIB, Some(64 * MIB));
    let rig = Rig::on(&device, config, &Family::new(None));
    let _block = rig.allocate(GIB + 1);
    assert_eq!((rig.held(), device.machine().count("map")), (GIB + 64 * MIB, 17));
    rig.finish();
}

#[test]
fn a_pool_reserves_less_when_refused_and_more_when_it_runs_out() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.device.machine().largest_reservation = 100 * MIB;
    let _blocks: Vec<_> = (0..10).map(|_| rig.allocate(60 * MIB)).collect();
    assert_eq!(rig.pool.stats().regions, 10);
    assert_eq!(rig.shortage(101 * MIB), Shortage::Addresses);
    rig.finish();
}

#[test]
fn empty_reservations_make_way_for_a_larger_one() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.device.machine().address_space = 200 * MIB;
    let blocks = [120 * MIB, 60 * MIB].map(|size| rig.busy(size, A));
    blocks.into_iter().for_each(|block| rig.free(block));
    let _all = rig.allocate(200 * MIB);
    rig.finish();
}

#[test]
fn a_full_device_is_not_called_fragmentation_and_is_not_hoarded() {
    for kind in [MemoryKind::Pages, MemoryKind::Segments] {
        let rig = Rig::on(&Device::new(kind, GIB), PoolConfig::new(Mode::Steady), &Family::new(None));
        let _block = rig.allocate(100 * MIB);
        rig.device.machine().capacity = 150 * MIB;
        let Err(Error::OutOfMemory(figures)) = rig.try_allocate(60 * MIB) else { panic!("it fitted") };
        assert_eq!(
            figures.to_string(),
            "out of memory for 60.00 MiB: the device is full (live 100.00 MiB, held 100.00 MiB, pending 0 B, device free 50.00 MiB)"
        );
        let before = rig.calls();
        assert_eq!(rig.shortage(1 << 50), Shortage::DeviceFull);
        assert!(rig.calls() - before < 20, "an impossible request is refused at once");
        assert_eq!(rig.pool.stats().failures, 2);
    }
}

#[test]
fn fragmentation_is_named_where_pages_cannot_help() {
    let rig = Rig::new(MemoryKind::Fixed, Mode::Steady, None);
    rig.pool.add_range(Range::new(0, 4096)).unwrap();
    let blocks = [1024; 4].map(|size| rig.allocate(size));
    rig.free(blocks[0]);
    rig.free(blocks[2]);
    assert_eq!((rig.shortage(2048), rig.shortage(2049)), (Shortage::Fragmentation, Shortage::Limit));
}

#[test]
fn a_request_that_misses_the_limit_by_parts_of_pages_is_not_called_fragmentation() {
    let rig = Rig::paged(Mode::Steady, Some(10 * PAGE));
    let _small = rig.allocate(1);
    rig.free(rig.allocate(9 * PAGE));
    let _large = rig.allocate(PAGE + 1);
    assert_eq!(rig.shortage(8 * PAGE + MIB), Shortage::Limit);
}

#[test]
fn a_fixed_pool_finds_the_one_hole_that_fits_among_many_of_its_class() {
    let rig = Rig::new(MemoryKind::Fixed, Mode::Steady, None);
    let sizes = [MIB + 64].into_iter().chain([MIB; 100]);
    rig.pool.add_range(Range::new(0, sizes.clone().map(|size| size + 64).sum())).unwrap();
    let blocks: Vec<_> = sizes.map(|size| (rig.allocate(size), rig.allocate(64)).0).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    assert_eq!(rig.allocate(MIB + 64).addr(), 0);
}

#[test]
fn small_blocks_use_the_pages_of_large_ones_only_as_a_last_resort() {
    let rig = Rig::paged(Mode::Steady, Some(3 * PAGE));
    let large = rig.allocate(PAGE + MIB);
    let small = [MIB / 2; 5].map(|size| rig.allocate(size).addr());
    assert_eq!(small.map(|addr| addr == large.addr() + PAGE + MIB), [false, false, false, false, true]);
}

#[test]
fn a_hint_is_honoured_inside_a_hole_and_ignored_when_taken() {
    let rig = Rig::paged(Mode::Steady, None);
    let blocks = [4 * MIB; 3].map(|size| rig.busy(size, A));
    blocks.into_iter().for_each(|block| rig.free(block));
    let request = Request::new(3 * MIB).on(A).hint(blocks[1].addr());
    assert_eq!(rig.allocate(request).addr(), blocks[1].addr());
    assert_eq!(rig.allocate(request).addr(), blocks[0].addr());
    let _anywhere = rig.allocate(request.hint(7));
    rig.finish();
}

#[test]
fn a_block_grows_and_shrinks_in_place() {
    let rig = Rig::paged(Mode::Steady, Some(10 * PAGE));
    let block = rig.allocate(2 * PAGE);
    rig.pool.resize(block, 8 * PAGE).unwrap();
    assert!(matches!(rig.pool.resize(block, 11 * PAGE), Err(Error::OutOfMemory(_))));
    rig.pool.resize(block, 3 * PAGE).unwrap();
    assert_eq!(rig.allocate(2 * PAGE).addr(), block.addr() + 3 * PAGE);
    assert_eq!(rig.pool.resize(block, 3 * PAGE + 1), Err(Refusal::NoRoom.into()));
    let stats = rig.pool.stats();
    assert_eq!((stats.live_bytes, stats.peak_live_bytes, stats.held_bytes), (5 * PAGE, 8 * PAGE, 8 * PAGE));
    rig.pool.reset_peaks();
    assert_eq!(rig.pool.stats().peak_live_bytes, 5 * PAGE);
}

#[test]
fn only_newly_mapped_pages_are_reported_as_zero() {
    let mut device = Device::new(MemoryKind::Pages, GIB);
    device.properties.capabilities |= Capabilities::ZEROED;
    let rig = Rig::on(&device, PoolConfig::new(Mode::Tight), &Family::new(None));
    let Allocated { block: first, zeros, .. } = rig.pool.allocate_in_detail(3 * PAGE - 1).unwrap();
    assert_eq!(zeros, Range::new(first.addr(), 3 * PAGE - 1));
    rig.pool.free(first).unwrap();
    let Allocated { block: second, zeros, .. } = rig.pool.allocate_in_detail(5 * PAGE).unwrap();
    assert_eq!(zeros, Range::new(first.addr() + 3 * PAGE, 2 * PAGE));
    rig.pool.free(second).unwrap();
    assert_eq!(rig.pool.allocate_in_detail(4 * PAGE).unwrap().zeros.len, 0);
}

#[test]
fn a_repeating_workload_stops_calling_the_driver() {
    for kind in [MemoryKind::Pages, MemoryKind::Segments] {
        let rig = Rig::new(kind, Mode::Steady, None);
        let calls = [(); 12].map(|()| {
            let (mut rng, before, mut live) = (fastrand::Rng::with_seed(1), rig.calls(), Vec::new());
            for _ in 0..2000 {
                let size = rng.u64(1..64 * MIB) >> rng.u32(..16);
                live.push(rig.allocate(Request::new(size + 1).on(A)));
                if live.len() > 50 {
                    rig.free(live.swap_remove(rng.usize(..50)));
                }
            }
            live.into_iter().for_each(|block| rig.free(block));
            rig.calls() - before
        });
        let settled = if kind == MemoryKind::Pages { 1 } else { 10 };
        assert!(calls[0] > 0 && calls[settled..].iter().all(|&calls| calls == 0), "{kind:?}: {calls:?}");
    }
}

#[test]
fn failing_any_one_driver_call_loses_nothing() {
    let devices: [fn() -> Device; 3] = [
        || Device::new(MemoryKind::Pages, u64::MAX),
        || Device::new(MemoryKind::Segments, u64::MAX),
        || Device::aliasing(u64::MAX),
    ];
    for (device, mode) in devices.into_iter().flat_map(|device| MODES.map(|mode| (device, mode))) {
        for failing in 0.. {
            let rig = Rig::on(&device(), PoolConfig::new(mode), &Family::new(Some(12 * PAGE)));
            rig.device.machine().failing_call = Some(failing);
            let insist = |size, stream| {
                let request = Request::new(size).on(couloir_core::Stream::new(stream));
                let block = rig.try_allocate(request).or_else(|_| rig.try_allocate(request)).unwrap();
                rig.device.machine().launch(stream, block.addr(), size);
                rig.pool.check().unwrap();
                block
            };
            let (first, _small, _second) = (insist(4 * PAGE, 0), insist(100, 0), insist(PAGE, 0));
            rig.free(first);
            rig.free(insist(9 * PAGE, 1));
            rig.free(insist(8 * PAGE, 0));
            rig.pool.trim(PAGE).or_else(|_| rig.pool.trim(PAGE)).unwrap();
            let device = rig.device.clone();
            rig.finish();
            if device.machine().calls.len() <= failing {
                let aliases = device.properties.capabilities.contains(Capabilities::ALIAS);
                assert!(failing > 15 && (device.machine().count("unalias") > 0) == aliases);
                break;
            }
        }
    }
}

#[test]
fn at_the_limit_the_place_that_touches_the_fewest_new_pages_is_taken() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(5 * PAGE));
        let [aligned, _fence, _ends_mid_page] = [2 * PAGE, PAGE, PAGE + MIB].map(|size| rig.allocate(size));
        rig.free(aligned);
        rig.pool.trim(PAGE).unwrap();
        rig.pool.platform().budget().set_limit(Some(4 * PAGE));
        // Either place lacks one page, but only the one after the last block leaves the idle page free to move.
        assert_eq!(rig.allocate(3 * MIB).addr(), aligned.addr() + 4 * PAGE + MIB);
    }
}

#[test]
fn an_idle_budget_does_not_poll_on_every_free_while_the_device_is_behind() {
    let mut config = PoolConfig::new(Mode::Steady);
    config.idle_budget = Some(0);
    let rig = Rig::on(&Device::new(MemoryKind::Pages, u64::MAX), config, &Family::new(None));
    let blocks: Vec<_> = (0..3000).map(|_| rig.busy(PAGE, A)).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    assert!(rig.device.machine().count("query") < 20);
    rig.device.machine().run(A.handle);
    (0..1100).for_each(|_| rig.free(rig.allocate(Request::new(PAGE).on(A))));
    assert!(rig.held() <= PAGE);
}
