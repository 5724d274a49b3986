//! What fits is served and what cannot is refused, whatever other threads, streams and the driver do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

use couloir_core::{Error, MemoryKind, Mode, PoolConfig, Refusal, Request, Shortage, Stream};

use super::device::Device;
use super::rig::{A, B, C, Family, MODES, PAGE, Rig};
use super::threads::gate;

fn rig(mode: Mode, limit: u64, timeout: Duration) -> Rig {
    let mut config = PoolConfig::new(mode);
    config.timeout = timeout;
    Rig::on(&Device::new(MemoryKind::Pages, u64::MAX), config, &Family::new(Some(limit)))
}

#[test]
fn a_large_request_is_served_among_small_ones_that_never_let_up() {
    for mode in MODES {
        let (rig, done) = (Rig::paged(mode, Some((64 + 4 * 8) * PAGE)), AtomicBool::new(false));
        rig.device.machine().hook = Some(Arc::new(|_| thread::yield_now()));
        let take_and_trim = |pages| {
            let block = rig.try_allocate(pages * PAGE).map(|block| rig.free(block));
            block.and_then(|()| rig.pool.trim(0)).map(drop)
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        take_and_trim(8).unwrap();
                    }
                });
            }
            let large = (0..100).try_for_each(|_| take_and_trim(64));
            done.store(true, Ordering::Relaxed);
            large.unwrap();
        });
        rig.finish();
    }
}

/// Runs `meanwhile` while another thread's trim has all of the pool's ten pages in transit.
fn during_a_trim(
    timeout: Duration,
    meanwhile: impl FnOnce(&Rig) -> Error<super::device::Injected>,
) -> Error<super::device::Injected> {
    let rig = rig(Mode::Steady, 10 * PAGE, timeout);
    rig.free(rig.allocate(10 * PAGE));
    let barrier: Arc<Barrier> = gate(&rig, "unmap");
    thread::scope(|scope| {
        scope.spawn(|| rig.pool.trim(0).unwrap());
        barrier.wait();
        let error = meanwhile(&rig);
        barrier.wait();
        error
    })
}

#[test]
fn a_request_that_cannot_fit_does_not_wait_for_other_threads() {
    let error = during_a_trim(Duration::MAX, |rig| rig.try_allocate(11 * PAGE).unwrap_err());
    assert!(matches!(error, Error::OutOfMemory(figures) if figures.cause == Shortage::Limit));
}

#[test]
fn one_that_fits_and_gets_no_turn_is_told_busy() {
    let error = during_a_trim(Duration::from_millis(5), |rig| rig.try_allocate(PAGE).unwrap_err());
    assert_eq!(error, Refusal::Busy.into());
}

#[test]
fn a_backend_that_allocates_and_runs_short_does_not_wait_for_its_own_caller() {
    let rig = rig(Mode::Steady, 4 * PAGE, Duration::MAX);
    let (inner, outcome) = (rig.clone(), Arc::new(Mutex::new(None)));
    let (result, armed) = (outcome.clone(), AtomicBool::new(true));
    rig.device.machine().hook = Some(Arc::new(move |call| {
        if call == "map" && armed.swap(false, Ordering::Relaxed) {
            *result.lock().unwrap() = Some(inner.shortage(2 * PAGE));
        }
    }));
    let _block = rig.allocate(3 * PAGE);
    rig.device.machine().hook = None;
    assert_eq!(*outcome.lock().unwrap(), Some(Shortage::Limit));
}

#[test]
fn the_waits_of_one_call_share_one_timeout() {
    let rig = rig(Mode::Tight, 10 * PAGE, Duration::from_secs(30));
    let blocks: Vec<_> = (0..10).map(|stream| rig.busy(PAGE, Stream::new(stream))).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    rig.device.machine().wait_time = Duration::from_secs(20);
    assert_eq!(rig.shortage(10 * PAGE), Shortage::WorkQueued);
    assert_eq!(rig.device.machine().clock, Duration::from_secs(30));
}

#[test]
fn with_room_to_grow_nobody_waits_for_a_stalled_stream() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(300 * PAGE));
        rig.free(rig.busy(200 * PAGE, A));
        rig.device.machine().stalled.insert(A.handle);
        for stream in [None, None, Some(B), None] {
            let _block = rig.allocate(Request::new(2 * PAGE).on(stream));
        }
        assert_eq!(rig.pool.stats().host_waits, 0);
        rig.device.machine().stalled.clear();
        let _block = rig.allocate(250 * PAGE);
        rig.finish();
    }
}

#[test]
fn a_block_of_a_retired_stream_belongs_to_no_later_one() {
    let rig = Rig::paged(Mode::Steady, None);
    let old = rig.busy(2 * PAGE, A);
    rig.share(old, C);
    [A, C].into_iter().for_each(|stream| rig.pool.retire_stream(stream).unwrap());
    for stream in (10..50).map(Stream::new) {
        let next = rig.allocate(Request::new(2 * PAGE).on(stream).hint(old.addr() + 2 * PAGE));
        rig.device.machine().launch(stream.handle, next.addr(), PAGE);
        rig.free(next);
        assert_eq!(rig.pool.resize(old, 4 * PAGE), Err(Refusal::NoRoom.into()));
        assert_eq!((rig.pool.info(old).unwrap().stream, rig.pool.user_of(old, 0, true)), (None, Ok(None)));
        rig.pool.retire_stream(stream).unwrap();
    }
    rig.finish();
}

#[test]
fn memory_that_the_driver_would_not_take_back_stays_held_until_it_does() {
    let rig = Rig::paged(Mode::Steady, Some(10 * PAGE));
    for by_trim in [true, false] {
        rig.free(rig.allocate(6 * PAGE));
        rig.device.machine().strands = true;
        rig.pool.trim(0).unwrap();
        assert_eq!((rig.held(), rig.shortage(5 * PAGE)), (6 * PAGE, Shortage::Limit));
        rig.pool.check().unwrap();
        rig.device.machine().strands = false;
        match by_trim {
            true => assert_eq!((rig.pool.trim(0), rig.held()), (Ok(6 * PAGE), 0)),
            false => rig.free(rig.allocate(10 * PAGE)),
        }
    }
    rig.finish();
}
