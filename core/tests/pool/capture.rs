//! Graph captures and their private sets.

use couloir_core::{MemoryKind, Mode, PoolConfig, Refusal, Request, Shortage};

use super::device::Device;
use super::rig::{A, B, C, Family, GIB, MIB, MODES, PAGE, Rig};

#[test]
fn a_capture_that_runs_short_makes_no_wait_query_or_unmap() {
    for (kind, mode) in
        [MemoryKind::Pages, MemoryKind::Segments].into_iter().flat_map(|kind| MODES.map(|mode| (kind, mode)))
    {
        let rig = Rig::new(kind, mode, Some(20 * PAGE));
        let (pending, idle) = (rig.busy(5 * PAGE, B), rig.allocate(5 * PAGE));
        [pending, idle].into_iter().for_each(|block| rig.free(block));
        let set = rig.pool.create_private_set().unwrap();
        rig.pool.begin_capture(A, set).unwrap();
        let before = rig.calls();
        rig.free(rig.busy(8 * PAGE, A));
        assert_eq!(rig.shortage(Request::new(15 * PAGE).on(A)), Shortage::Limit);
        assert_eq!(rig.shortage(11 * PAGE), Shortage::Limit);
        let refusals = [rig.pool.trim(0).map(drop), rig.pool.close(), rig.pool.retire_stream(B)];
        assert!(refusals.iter().all(|refusal| *refusal == Err(Refusal::Capturing.into())));
        assert!(
            rig.device.machine().calls[before..]
                .iter()
                .all(|call| ["reserve", "map", "allocate_segment"].contains(call))
        );

        rig.pool.end_capture(A).unwrap();
        rig.pool.release_private_set(set).unwrap();
        let _all = rig.allocate(20 * PAGE);
        rig.finish();
    }
}

#[test]
fn what_a_graph_freed_goes_only_to_graphs_that_share_its_set() {
    let rig = Rig::paged(Mode::Tight, Some(10 * PAGE));
    let set = rig.pool.create_private_set().unwrap();
    rig.pool.begin_capture(A, set).unwrap();
    let (temporary, output) = (rig.busy(6 * PAGE, A), rig.busy(MIB, A));
    rig.free(temporary);
    rig.pool.end_capture(A).unwrap();

    assert_eq!(rig.pool.trim(0), Ok(0));
    let elsewhere = rig.allocate(Request::new(PAGE).on(A).hint(temporary.addr()));
    assert_ne!(elsewhere.addr(), temporary.addr());
    assert!(rig.try_allocate(3 * PAGE).is_err());

    rig.pool.begin_capture(B, set).unwrap();
    let shared = rig.busy(6 * PAGE, B);
    assert_eq!(shared.addr(), temporary.addr());
    rig.free(shared);
    rig.pool.end_capture(B).unwrap();

    rig.pool.release_private_set(set).unwrap();
    assert_eq!(rig.pool.trim(0), Ok(6 * PAGE));
    rig.free(output);
    rig.finish();
}

#[test]
fn captures_and_sets_refuse_misuse() {
    let rig = Rig::paged(Mode::Steady, None);
    let set = rig.pool.create_private_set().unwrap();
    assert_eq!(rig.pool.end_capture(A), Err(Refusal::NotCapturing));
    rig.pool.begin_capture(A, set).unwrap();
    assert_eq!(rig.pool.begin_capture(A, set), Err(Refusal::Capturing.into()));
    rig.pool.end_capture(A).unwrap();
    rig.pool.release_private_set(set).unwrap();
    assert_ne!(rig.pool.create_private_set(), Ok(set));
    assert_eq!(rig.pool.begin_capture(A, set), Err(Refusal::UnknownSet.into()));
    assert_eq!(rig.pool.release_private_set(set), Err(Refusal::UnknownSet));
}

#[test]
fn a_pool_that_is_dropped_in_an_abandoned_capture_leaks_nothing() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    rig.free(rig.busy(3 * PAGE, A));
    rig.finish();
}

#[test]
fn a_set_abandoned_during_a_capture_is_released_when_the_last_one_ends() {
    let rig = Rig::paged(Mode::Tight, Some(10 * PAGE));
    let (old, new) = (rig.pool.create_private_set().unwrap(), rig.pool.create_private_set().unwrap());
    rig.pool.begin_capture(A, old).unwrap();
    rig.free(rig.busy(8 * PAGE, A));
    rig.pool.end_capture(A).unwrap();

    rig.pool.begin_capture(A, new).unwrap();
    rig.pool.begin_capture(B, new).unwrap();
    rig.pool.release_private_set(old).unwrap();
    rig.pool.end_capture(A).unwrap();
    assert!(rig.try_allocate(8 * PAGE).is_err());
    rig.pool.end_capture(B).unwrap();
    let _reused = rig.allocate(8 * PAGE);
    assert_eq!(rig.pool.begin_capture(A, old), Err(Refusal::UnknownSet.into()));
    rig.finish();
}

#[test]
fn a_capture_stitches_idle_pages_which_then_stay_the_graphs_own() {
    let rig = Rig::stitching(Some(12 * PAGE));
    let blocks = [(); 6].map(|()| rig.busy(2 * PAGE, B));
    blocks.into_iter().step_by(2).for_each(|block| rig.free(block));
    let set = rig.pool.create_private_set().unwrap();
    rig.pool.begin_capture(A, set).unwrap();
    rig.device.machine().capturing = Some(0);
    let before = rig.calls();
    rig.free(rig.busy(6 * PAGE, A));
    rig.free(rig.busy(5 * PAGE, A));
    assert_eq!(
        rig.device.machine().calls[before..],
        ["reserve", "alias", "alias", "alias", "alias", "alias", "alias"]
    );
    rig.device.machine().capturing = None;
    rig.pool.end_capture(A).unwrap();

    assert_eq!((rig.pool.trim(0), rig.pool.stats().view_bytes), (Ok(0), 6 * PAGE));
    assert!(rig.try_allocate(PAGE).is_err());
    rig.pool.release_private_set(set).unwrap();
    rig.device.machine().captured.clear();
    assert_eq!((rig.pool.trim(0), rig.pool.stats().view_bytes), (Ok(6 * PAGE), 0));
    rig.finish();
}

#[test]
fn recapturing_takes_no_more_memory_or_regions_than_the_first_capture() {
    let others = [MemoryKind::Pages, MemoryKind::Segments].map(|kind| Rig::new(kind, Mode::Steady, None));
    for rig in others.into_iter().chain([Rig::stitching(None)]) {
        for _ in 0..50 {
            let set = rig.pool.create_private_set().unwrap();
            rig.pool.begin_capture(A, set).unwrap();
            rig.free(rig.busy(8 * PAGE, A));
            rig.pool.end_capture(A).unwrap();
            rig.pool.release_private_set(set).unwrap();
            rig.device.machine().synchronize(A.handle);
            rig.pool.all_streams_finished();
        }
        assert_eq!((rig.held(), rig.pool.stats().regions), (8 * PAGE, 1));
        rig.finish();
    }
}

#[test]
fn graphs_captured_smallest_first_into_one_set_hold_little_more_than_is_live() {
    for unit in [MIB, 3 * MIB + 64, 16 * MIB + 64] {
        for shape in [&[8][..], &[4, 4], &[2, 8, 2], &[1, 3, 4, 1]] {
            let rig = Rig::stitching(None);
            let set = rig.pool.create_private_set().unwrap();
            for batch in 1..=32 {
                rig.pool.begin_capture(A, set).unwrap();
                let temporaries: Vec<_> =
                    shape.iter().map(|share| rig.busy(share * batch * unit, A)).collect();
                let _output = rig.busy(batch * unit / 4, A);
                temporaries.into_iter().for_each(|block| rig.free(block));
                rig.pool.end_capture(A).unwrap();
            }
            let efficiency = rig.pool.stats().efficiency();
            assert!(efficiency >= 1.0 / 1.1, "{unit} x {shape:?}: {efficiency}");
            rig.finish();
        }
    }
}

#[test]
fn a_capture_on_a_growing_pool_packs_its_blocks_with_no_view() {
    let rig = Rig::stitching(None);
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    (0..8).for_each(|_| _ = rig.busy(5 * MIB, A));
    assert_eq!((rig.held(), rig.pool.stats().stitched_bytes), (40 * MIB, 0));
    rig.pool.end_capture(A).unwrap();
    rig.finish();
}

#[test]
fn a_capture_borrows_once_beside_a_hole_full_of_other_streams_frees() {
    let rig = Rig::stitching(Some(400 * MIB));
    let set = rig.pool.create_private_set().unwrap();
    [A, B, C].into_iter().for_each(|stream| rig.pool.begin_capture(stream, set).unwrap());
    let blocks: Vec<_> = (0..200).map(|index| rig.busy(MIB, [B, C][index % 2])).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    let _block = rig.busy(2 * PAGE, A);
    assert_eq!(rig.held(), 204 * MIB);
    rig.finish();
}

#[test]
fn a_small_capture_leaves_idle_memory_to_the_pool() {
    let limit = Some(520 * PAGE);
    let others = [MemoryKind::Pages, MemoryKind::Segments].map(|kind| Rig::new(kind, Mode::Steady, limit));
    for rig in others.into_iter().chain([Rig::stitching(limit)]) {
        rig.free(rig.allocate(512 * PAGE));
        rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
        let _kept = rig.busy(512, A);
        rig.pool.end_capture(A).unwrap();
        assert_eq!(rig.pool.trim(0), Ok(512 * PAGE));
        rig.finish();
    }
}

#[test]
fn no_capture_waits_for_a_stalled_stream() {
    let rig = Rig::stitching(None);
    rig.free(rig.busy(PAGE, B));
    rig.device.machine().stalled.insert(B.handle);
    for _ in 0..3 {
        rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
        rig.pool.end_capture(A).unwrap();
    }
    assert_eq!(rig.pool.stats().host_waits, 0);
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn a_request_that_names_a_set_needs_no_capture_and_can_borrow_what_its_stream_freed() {
    let rig = Rig::stitching(None);
    let set = rig.pool.create_private_set().unwrap();
    rig.free(rig.busy(8 * PAGE, A));
    rig.device.machine().run(A.handle);
    let private = rig.allocate(Request::new(8 * PAGE).on(A).in_set(set));
    assert_eq!(rig.held(), 8 * PAGE);
    rig.free(private);
    assert_eq!(rig.pool.trim(0), Ok(0));
    assert_ne!(rig.busy(8 * PAGE, A).addr(), private.addr());

    rig.pool.release_private_set(set).unwrap();
    assert_eq!(rig.pool.allocate(Request::new(1).in_set(set)), Err(Refusal::UnknownSet.into()));
    rig.finish();
}

#[test]
fn captures_with_no_stream_count_and_keep_a_suspended_pool_asleep() {
    let rig = Rig::stitching(None);
    rig.pool.suspend(|| Ok(())).unwrap();
    (0..2).for_each(|_| rig.pool.capture_begins().unwrap());
    for _ in 0..2 {
        assert_eq!(rig.pool.resume(|| Ok(())), Err(Refusal::Capturing.into()));
        rig.pool.capture_ended().unwrap();
    }
    assert_eq!(rig.pool.capture_ended(), Err(Refusal::NotCapturing));
    rig.pool.resume(|| Ok(())).unwrap();
    rig.finish();
}

#[test]
fn memory_that_a_graph_keeps_is_not_called_fragmented() {
    let limit = Some(10 * PAGE);
    let kinds = [MemoryKind::Pages, MemoryKind::Segments];
    let rigs = kinds.into_iter().flat_map(|kind| MODES.map(|mode| Rig::new(kind, mode, limit)));
    for rig in rigs.chain([Rig::stitching(limit)]) {
        let set = rig.pool.create_private_set().unwrap();
        rig.pool.begin_capture(A, set).unwrap();
        rig.free(rig.busy(7 * PAGE, A));
        rig.pool.end_capture(A).unwrap();

        assert_eq!(rig.shortage(5 * PAGE), Shortage::Limit);
        rig.pool.release_private_set(set).unwrap();
        let _served = rig.allocate(5 * PAGE);
        rig.finish();
    }
}

#[test]
fn a_released_set_is_waited_for_only_when_memory_is_short() {
    let rig = Rig::stitching(Some(24 * PAGE));
    for round in 0..50 {
        let set = rig.pool.create_private_set().unwrap();
        rig.pool.begin_capture(A, set).unwrap();
        rig.free(rig.busy(8 * PAGE, A));
        rig.pool.end_capture(A).unwrap();
        rig.pool.release_private_set(set).unwrap();
        assert_eq!(rig.pool.stats().host_waits > 0, round >= 2);
    }
    rig.finish();
}

#[test]
fn what_a_refused_request_took_during_a_capture_goes_back_at_its_end() {
    let rig = Rig::on(&Device::aliasing(GIB), PoolConfig::new(Mode::Steady), &Family::new(None));
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    rig.shortage(Request::new(2 * GIB).on(A));
    rig.pool.end_capture(A).unwrap();
    assert_eq!(rig.held(), 0);
    rig.finish();
}

#[test]
fn a_capture_can_have_a_siblings_idle_memory_and_freed_pages_of_a_blocks_own() {
    let (device, family) = (Device::aliasing(GIB), Family::new(None));
    let [rig, sibling] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let own = rig.allocate(Request::new(400 * MIB).on(A).own_pages(true));
    sibling.free(sibling.allocate(600 * MIB));
    rig.free(own);
    device.machine().synchronize(A.handle);
    rig.pool.all_streams_finished();
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    let _output = rig.busy(GIB, A);
    rig.pool.end_capture(A).unwrap();
}

#[test]
fn an_announced_capture_in_a_sibling_can_have_the_announcers_idle_memory() {
    let (device, family) = (Device::aliasing(GIB), Family::new(None));
    let [rig, sibling] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    sibling.free(sibling.allocate(MIB));
    let idle = rig.allocate(Request::new(900 * MIB).declared());
    rig.free(idle);
    rig.pool.capture_begins().unwrap();
    let _output = sibling.busy(500 * MIB, A);
    rig.pool.capture_ended().unwrap();
}
