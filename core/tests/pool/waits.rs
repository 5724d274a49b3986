//! When the host waits, for what, and for how long.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use couloir_core::{Awaited, MemoryKind, Mode, PoolConfig, Request, Shortage, Stream};

use super::device::Device;
use super::rig::{A, B, C, Family, MIB, MODES, PAGE, Rig};

#[test]
fn a_late_stream_is_waited_for_and_named_once() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(10 * PAGE));
        rig.free(rig.busy(8 * PAGE, A));
        rig.device.machine().wait_time = Duration::from_secs(3600);
        rig.free(rig.busy(8 * PAGE, B));
        assert_eq!((rig.pool.trim(0).map(drop), rig.held()), (Ok(()), 0));
        let named = rig.pool.platform().long_waits.lock().unwrap().clone();
        assert!(matches!(named[..], [(Awaited::Stream(A), 30..35), (Awaited::Stream(B), 30)]), "{named:?}");
        rig.finish();
    }
}

#[test]
fn a_stream_that_never_finishes_holds_up_no_request_that_another_can_serve() {
    for (stalled, other) in [(A, B), (B, A)] {
        let rig = Rig::paged(Mode::Steady, Some(8 * PAGE));
        let blocks = [A, B].map(|stream| rig.busy(4 * PAGE, stream));
        blocks.into_iter().for_each(|block| rig.free(block));
        rig.device.machine().stalled.insert(stalled.handle);
        for stream in [C, other].repeat(10) {
            rig.free(rig.busy(4 * PAGE, stream));
        }
        assert!(rig.device.machine().clock < Duration::from_secs(1), "it was waited for again and again");
        rig.device.machine().stalled.clear();
        rig.finish();
    }
}

#[test]
fn a_request_that_is_waiting_takes_what_another_thread_frees() {
    let rig = Rig::paged(Mode::Steady, Some(8 * PAGE));
    let (stuck, live) = (rig.busy(4 * PAGE, A), rig.busy(4 * PAGE, B));
    rig.free(stuck);
    rig.device.machine().stalled.insert(A.handle);
    let (other, waits) = (rig.clone(), AtomicU32::new(0));
    rig.device.machine().hook = Some(Arc::new(move |call| {
        if call == "wait" && waits.fetch_add(1, Relaxed) == 5 {
            other.free(live);
        }
    }));
    assert_eq!(rig.busy(4 * PAGE, B).addr(), live.addr());
    rig.device.machine().hook = None;
    rig.device.machine().stalled.clear();
}

#[test]
fn a_siblings_late_stream_is_waited_for() {
    let (device, family) = (Device::new(MemoryKind::Pages, u64::MAX), Family::new(Some(10 * PAGE)));
    let [one, other] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let block = one.busy(8 * PAGE, A);
    one.share(block, B);
    one.free(block);
    device.machine().wait_time = Duration::from_secs(100);
    let _served = other.busy(9 * PAGE, C);
    assert_eq!(one.held(), PAGE);
}

#[test]
fn nothing_waits_for_a_view_or_for_the_headroom() {
    let mut config = PoolConfig::new(Mode::Steady);
    config.headroom = Some(4000 * PAGE);
    for config in [PoolConfig::new(Mode::Tight), config] {
        let rig = Rig::on(&Device::aliasing(4100 * PAGE), config, &Family::new(None));
        let (mut live, mut draw) = (Vec::new(), fastrand::Rng::with_seed(5));
        rig.device.machine().stalled.extend([A.handle, B.handle]);
        for round in 0..6000 {
            if live.len() == 12 {
                rig.pool.free(live.swap_remove(draw.usize(..12))).unwrap();
            }
            let stream = Stream::new(u64::from(round % 50 == 0));
            live.push(rig.pool.allocate(Request::new(draw.u64(2 * PAGE..24 * PAGE)).on(stream)).unwrap());
        }
        let stats = rig.pool.stats();
        assert!(stats.stitched_bytes > 32 * stats.held_bytes, "too few views were made to reach their bound");
        assert_eq!(stats.host_waits, 0);
        rig.device.machine().stalled.clear();
    }
}

#[test]
fn a_lowered_limit_holds_for_memory_that_is_idle_now_or_later() {
    for mode in MODES {
        let rig = Rig::paged(mode, None);
        let (idle, live) = (rig.busy(64 * PAGE, A), rig.busy(32 * PAGE, A));
        rig.free(idle);
        rig.pool.set_limit(Some(8 * PAGE));
        assert_eq!((rig.held(), rig.shortage(Request::new(MIB).on(A))), (32 * PAGE, Shortage::Limit));
        rig.free(live);
        assert_eq!(rig.shortage(Request::new(9 * PAGE).on(A)), Shortage::Limit);
        let _fits = rig.busy(6 * PAGE, A);
        assert_eq!(rig.shortage(Request::new(3 * PAGE).on(A)), Shortage::Limit);
        rig.pool.set_limit(None);
        let _large = rig.busy(64 * PAGE, A);
        rig.finish();
    }
}
