//! Several threads in one pool, and backends that block or call back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use couloir_core::{After, Capabilities, MemoryKind, Mode, PoolConfig, Request, Stream};

use super::device::Device;
use super::rig::{A, Family, MIB, MODES, PAGE, Rig};

/// Makes the next backend call of this name stop at the barrier twice: on arriving, and before going on.
pub(crate) fn gate(rig: &Rig, call: &'static str) -> Arc<Barrier> {
    let (barrier, armed) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
    let inside = barrier.clone();
    rig.device.machine().hook = Some(Arc::new(move |name| {
        if name == call && armed.swap(false, Ordering::Relaxed) {
            inside.wait();
            inside.wait();
        }
    }));
    barrier
}

#[test]
fn a_block_is_freed_by_its_address_alone_from_another_thread_after_a_trim() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.allocate(Request::new(3 * PAGE).on(A).addressed(true));
    rig.free(rig.busy(5 * PAGE, A));
    rig.pool.trim(0).unwrap();
    rig.disown(block);
    thread::scope(|scope| scope.spawn(|| rig.pool.free_address(block.addr(), After::OwnStream)).join())
        .unwrap()
        .unwrap();
    assert_eq!(
        rig.pool.stats().pending_bytes,
        3 * PAGE,
        "it is ordered on the stream that it was allocated on"
    );
    rig.finish();
}

#[test]
fn other_threads_allocate_and_grow_while_a_backend_call_blocks() {
    for call in ["reserve", "map", "wait", "move_page", "alias"] {
        let rig =
            if call == "alias" { Rig::stitching(None) } else { Rig::paged(Mode::Tight, Some(11 * PAGE)) };
        let barrier = gate(&rig, call);
        thread::scope(|scope| {
            scope.spawn(|| {
                let (first, _second) = (rig.busy(4 * PAGE, A), rig.busy(2 * PAGE, A));
                rig.free(first);
                let _third = rig.busy(8 * PAGE, A);
            });
            barrier.wait();
            rig.free(rig.allocate(100));
            rig.pool.check().unwrap();
            barrier.wait();
        });
        rig.finish();
    }
}

#[test]
fn a_backend_may_allocate_from_the_pool_that_called_it() {
    let rig = Rig::paged(Mode::Tight, None);
    let (inner, nested) = (rig.clone(), Mutex::new(()));
    rig.device.machine().hook = Some(Arc::new(move |_| {
        if let Ok(_outermost) = nested.try_lock() {
            let _block = inner.allocate(3 * MIB);
        }
    }));
    rig.free(rig.busy(4 * PAGE, A));
    let _block = rig.allocate(8 * PAGE);
    rig.pool.trim(0).unwrap();
    rig.device.machine().hook = None;
    assert!(rig.pool.stats().allocations > 6);
    rig.finish();
}

#[test]
fn running_short_waits_for_memory_that_another_thread_has_in_transit() {
    let rig = Rig::paged(Mode::Steady, Some(10 * PAGE));
    rig.free(rig.allocate(10 * PAGE));
    let barrier = gate(&rig, "unmap");
    thread::scope(|scope| {
        scope.spawn(|| rig.pool.trim(0).unwrap());
        barrier.wait();
        let (done, outcome) = mpsc::channel();
        let rig = &rig;
        scope.spawn(move || done.send(rig.try_allocate(10 * PAGE)));
        let early = outcome.recv_timeout(std::time::Duration::from_millis(50));
        barrier.wait();
        assert!(early.is_err() && outcome.recv().unwrap().is_ok());
    });
    rig.finish();
}

#[test]
fn threads_and_pools_under_one_tight_budget_never_fail_while_their_blocks_fit() {
    const THREADS: u64 = 4;
    let devices = || [Device::new(MemoryKind::Pages, u64::MAX), Device::aliasing(u64::MAX)];
    for (mode, device) in MODES.into_iter().flat_map(|mode| devices().map(|device| (mode, device))) {
        // Each thread has at most two blocks, each of which touches at most six pages at home, or seven in a view.
        let pages = if device.properties.capabilities.contains(Capabilities::ALIAS) { 14 } else { 12 };
        let family = Family::new(Some(THREADS * pages * PAGE));
        let rigs = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(mode), &family));
        device.machine().hook = Some(Arc::new(|_| thread::yield_now()));
        thread::scope(|scope| {
            for seed in 0..THREADS {
                let rigs = &rigs;
                scope.spawn(move || {
                    let (mut rng, mut previous) = (fastrand::Rng::with_seed(seed), None);
                    for _ in 0..500 {
                        let (rig, stream) = (&rigs[rng.usize(..2)], Stream::new(rng.u64(..6)));
                        let block = rig.busy(rng.u64(1..5 * PAGE), stream);
                        if rng.bool() {
                            rig.share(block, Stream::new(rng.u64(..6)));
                        }
                        previous.replace((rig, block)).into_iter().for_each(|(rig, block)| rig.free(block));
                    }
                });
            }
        });
        assert_eq!(family.budget.held(), device.machine().used);
        rigs.iter().for_each(|rig| rig.pool.check().unwrap());
    }
}

#[test]
fn a_capture_begins_only_after_another_threads_wait_is_over() {
    let rig = Rig::paged(Mode::Steady, None);
    let (block, set) = (rig.busy(MIB, A), rig.pool.create_private_set().unwrap());
    let barrier = gate(&rig, "record");
    thread::scope(|scope| {
        scope.spawn(|| rig.pool.wait_for_block(block).unwrap());
        barrier.wait();
        let capture =
            scope.spawn(|| rig.pool.begin_capture(A, set).map(|()| rig.device.machine().count("wait")));
        thread::sleep(std::time::Duration::from_millis(20));
        barrier.wait();
        assert_eq!(capture.join().unwrap(), Ok(1));
    });
}

#[test]
fn a_call_that_races_a_close_is_not_told_that_it_has_succeeded() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.free(rig.busy(MIB, A));
    let barrier = gate(&rig, "record");
    thread::scope(|scope| {
        scope.spawn(|| rig.pool.close().unwrap());
        barrier.wait();
        let raced = (rig.try_allocate(1), rig.pool.close());
        barrier.wait();
        assert_eq!(raced, (Err(couloir_core::Refusal::Busy.into()), Err(couloir_core::Refusal::Busy.into())));
    });
}
