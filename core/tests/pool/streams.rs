//! Stream-ordered reuse. The device panics on any race, so every allocation here is also a check.

use std::time::Duration;

use couloir_core::{
    After, Capabilities, Error, MemoryKind, Mode, PoolConfig, Refusal, Request, Shortage, Stream,
};

use super::device::Device;
use super::rig::{A, B, C, Family, GIB, MIB, MODES, PAGE, Rig};

#[test]
fn a_stream_reuses_its_own_frees_with_no_driver_call() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.free(rig.busy(3 * MIB, A));
    let before = (rig.calls(), rig.pool.stats().table_bytes);
    for _ in 0..1_000_000 {
        rig.pool.free(rig.pool.allocate(Request::new(3 * MIB).on(A)).unwrap()).unwrap();
    }
    assert_eq!((rig.calls(), rig.pool.stats().table_bytes), before);
}

#[test]
fn a_stalled_stream_does_not_hold_back_the_frees_of_a_finished_one() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.device.machine().stalled.insert(A.handle);
    // The two streams' blocks alternate, so all end up in one hole.
    let blocks: Vec<_> = (0..1000).flat_map(|_| [A, B]).map(|stream| rig.busy(64 << 10, stream)).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    rig.device.machine().run(B.handle);
    let held = rig.held();
    let _reused: Vec<_> = (0..1000).map(|_| rig.busy(64 << 10, C)).collect();
    let stats = rig.pool.stats();
    assert_eq!((stats.held_bytes, stats.pending_bytes), (held, 1000 * (64 << 10)));
    assert_eq!(stats.host_waits, 0);
    rig.device.machine().stalled.clear();
}

#[test]
fn a_loop_that_outruns_the_device_waits_only_at_the_limit() {
    for (mode, size) in MODES.into_iter().flat_map(|mode| [(mode, 4096), (mode, MIB), (mode, 8 * MIB)]) {
        let rig = Rig::paged(mode, Some(16 * MIB));
        for round in 0..3 * 16 * MIB / size {
            let block = rig.allocate(Request::new(size).on(A));
            rig.share(block, B);
            rig.free(block);
            assert_eq!(rig.pool.stats().host_waits > 0, round >= 16 * MIB / size);
        }
        rig.finish();
    }
}

#[test]
fn a_stream_grows_rather_than_wait_for_another_until_it_must() {
    let rig = Rig::paged(Mode::Steady, Some(20 * PAGE));
    let first = rig.busy(8 * PAGE, A);
    rig.free(first);
    let _second = rig.busy(8 * PAGE, B);
    assert_eq!((rig.held(), rig.pool.stats().host_waits), (16 * PAGE, 0));
    assert_eq!(rig.busy(4 * PAGE + MIB, B).addr(), first.addr());
    let _more = rig.busy(3 * PAGE, B);
    assert_eq!(rig.pool.stats().host_waits, 1, "one wait covers all earlier frees");
}

#[test]
fn the_host_gets_only_memory_whose_work_has_finished() {
    let mut pinned = Device::new(MemoryKind::Pages, GIB);
    pinned.properties.capabilities |= Capabilities::CPU_ACCESS;
    for (device, stream) in [(Device::new(MemoryKind::Pages, GIB), None), (pinned, Some(A))] {
        let rig = Rig::on(&device, PoolConfig::new(Mode::Tight), &Family::new(Some(4 * PAGE)));
        let first = rig.busy(4 * PAGE, A);
        rig.free(first);
        assert_eq!(rig.allocate(Request::new(4 * PAGE).on(stream)).addr(), first.addr());
        assert_eq!(rig.pool.stats().host_waits, 1);
    }
}

#[test]
fn a_block_that_was_never_used_still_carries_its_last_owners_work() {
    for after in [After::Nothing, After::Stream(B)] {
        let rig = Rig::paged(Mode::Steady, None);
        rig.free(rig.busy(4 * PAGE, A));
        let unused = rig.allocate(Request::new(4 * PAGE).on(A));
        rig.disown(unused);
        rig.pool.free_after(unused, after).unwrap();
        assert_ne!(rig.busy(4 * PAGE, B).addr(), unused.addr());
    }
}

#[test]
fn a_free_on_another_stream_or_on_none_hands_the_block_over_at_once() {
    for (after, stream) in [(After::Nothing, None), (After::Stream(B), Some(B))] {
        let rig = Rig::paged(Mode::Steady, None);
        let block = rig.allocate(Request::new(4 * PAGE).on(A));
        let before = rig.calls();
        rig.disown(block);
        rig.pool.free_after(block, after).unwrap();
        assert_eq!(
            (rig.allocate(Request::new(4 * PAGE).on(stream)).addr(), rig.calls()),
            (block.addr(), before)
        );
    }
}

#[test]
fn told_that_streams_have_finished_the_pool_asks_nothing() {
    let rig = Rig::paged(Mode::Steady, None);
    let blocks = [A, B].map(|stream| rig.busy(4 * PAGE, stream));
    rig.share(blocks[0], C);
    blocks.into_iter().for_each(|block| rig.free(block));
    (0..3).for_each(|stream| rig.device.machine().synchronize(stream));
    let before = rig.calls();
    let pending = [B, A].map(|stream| {
        rig.pool.stream_finished(stream);
        rig.pool.stats().pending_bytes
    });
    assert_eq!(pending, [4 * PAGE; 2]);
    rig.pool.all_streams_finished();
    assert_eq!((rig.allocate(8 * PAGE).addr(), rig.calls()), (blocks[0].addr(), before));
}

#[test]
fn queued_work_that_outlasts_the_callers_deadline_is_named_and_keeps_its_pages() {
    for mode in MODES {
        let mut config = PoolConfig::new(mode);
        config.timeout = Duration::from_secs(30);
        let rig = Rig::on(&Device::new(MemoryKind::Pages, u64::MAX), config, &Family::new(Some(10 * PAGE)));
        rig.free(rig.busy(8 * PAGE, A));
        rig.device.machine().stalled.insert(A.handle);
        assert_eq!(rig.shortage(8 * PAGE), Shortage::WorkQueued);
        assert_eq!(rig.device.machine().clock, config.timeout, "a call waits out one timeout only");
        assert_eq!(rig.pool.trim(0), Err(Error::Refused(Refusal::TimedOut)));
        assert_eq!(rig.pool.close(), Err(Error::Refused(Refusal::TimedOut)));
        assert_eq!(rig.pool.retire_stream(A), Err(Error::Refused(Refusal::TimedOut)));
        rig.device.machine().stalled.clear();
        let _block = rig.allocate(8 * PAGE);
        rig.finish();
    }
}

#[test]
fn a_thousand_streams_share_a_small_limit_and_few_fences() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(600 * PAGE));
        let streams = || (0..1000).map(Stream::new);
        for size in [MIB, 3 * MIB] {
            streams().for_each(|stream| rig.free(rig.busy(size, stream)));
        }
        let everywhere = rig.busy(MIB, A);
        streams().for_each(|stream| rig.share(everywhere, stream));
        rig.free(everywhere);
        let _all = rig.busy(600 * PAGE, B);
        assert!(rig.device.machine().most_fences < 200);
        rig.finish();
    }
}

#[test]
fn a_retired_stream_is_never_touched_again_and_its_lane_is_reused() {
    let rig = Rig::paged(Mode::Steady, None);
    let tables = [0..100, 100..5000].map(|handles| {
        for stream in handles.map(Stream::new) {
            let (freed, kept) = (rig.busy(3 * MIB, stream), rig.busy(3 * MIB, stream));
            rig.free(freed);
            rig.pool.retire_stream(stream).unwrap();
            rig.device.machine().destroyed.insert(stream.handle);
            rig.free(kept);
            assert_eq!(rig.pool.stats().pending_bytes, 0);
        }
        rig.pool.stats().table_bytes
    });
    assert_eq!((tables[0], rig.held()), (tables[1], 6 * MIB));
    rig.finish();
}

#[test]
fn waiting_for_a_block_waits_for_each_of_its_streams() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, B);
    [A, B].into_iter().for_each(|stream| rig.share(block, stream));
    assert_eq!(
        [0, 1, 2].map(|index| rig.pool.user_of(block, index, true).unwrap()),
        [Some(B), Some(A), None]
    );
    rig.pool.wait_for_block(block).unwrap();
    rig.disown(block);
    rig.hand_out(block.addr(), block.addr() + MIB, Request::new(MIB).declared());
    assert_eq!(rig.pool.stats().host_waits, 2);
}

#[test]
#[should_panic(expected = "races with work on stream 1")]
fn the_device_catches_a_use_that_the_pool_was_not_told_of() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, A);
    rig.device.machine().launch(B.handle, block.addr(), MIB);
    rig.free(block);
    let _reused = rig.busy(MIB, A);
}

#[test]
fn a_withdrawn_use_lets_the_blocks_own_stream_reuse_it_with_no_fence() {
    for is_freed_first in [false, true] {
        let rig = Rig::paged(Mode::Steady, None);
        let block = rig.busy(4 * PAGE, A);
        rig.share(block, B);
        is_freed_first.then(|| rig.free(block));
        rig.device.machine().order(A.handle, B.handle);
        rig.pool.withdraw_use(block.addr(), B, A).unwrap();
        (!is_freed_first).then(|| rig.free(block));
        let calls = rig.calls();
        assert_eq!((rig.busy(4 * PAGE, A).addr(), rig.calls()), (block.addr(), calls));
        rig.finish();
    }
}

#[test]
fn withdrawing_one_use_keeps_the_others() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(4 * PAGE, A);
    [B, C].into_iter().for_each(|stream| rig.share(block, stream));
    rig.device.machine().order(A.handle, B.handle);
    rig.pool.withdraw_use(block.addr(), B, A).unwrap();
    rig.free(block);
    assert_ne!(rig.busy(4 * PAGE, A).addr(), block.addr());
    rig.finish();
}
