//! Kernels with memory bugs, under the checks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use couloir::{After, ArenaConfig, Check, Error, Pool, Request};

use crate::child::is_emulated;
use crate::support::{MIB, Machine, Rig, Sim};

const POISON: u64 = u64::MAX;

/// `None` under QEMU, which a backtrace crashes.
fn rig(check: Check, machine: Machine) -> Option<Rig> {
    (!is_emulated()).then(|| Rig::with(Sim::new(machine), |config| config.check = Some(check)))
}

#[track_caller]
fn report(pool: &Pool) -> String {
    match pool.check_memory() {
        Err(Error::MemoryBug(report)) => report.into(),
        other => panic!("expected a memory bug, got {other:?}"),
    }
}

#[test]
fn a_write_beyond_what_a_kernel_may_touch_is_found_in_every_kind_of_block() {
    for machine in [Machine::default(), Machine::default().virtual_memory(false)] {
        let Some(rig) = rig(Check::Blocks, machine) else { return };
        let (pool, (stream, kernels)) = (rig.pool(0), rig.stream(0));
        let request = Request::new(100).on(stream.id());
        let mut config = ArenaConfig::new();
        config.stream = Some(stream.id());
        let (buffer, arena, keyed) =
            (pool.buffer(request).unwrap(), pool.arena(config).unwrap(), pool.keyed());
        let in_arena = [(); 2].map(|()| arena.allocate(100).unwrap().addr());
        let others = [
            pool.allocate(request).unwrap(),
            buffer.addr(),
            keyed.acquire("weights", request).unwrap().addr(),
        ];
        for addr in others.into_iter().chain(in_arena) {
            kernels.check(addr, 96, POISON);
            kernels.fill(addr, 160, 7);
            assert_eq!(pool.check_memory(), Ok(()));
            kernels.fill(addr + 160, 8, 7);
            let report = report(pool);
            assert!(
                report.starts_with("something wrote past the end of a block of 100 bytes, at offset 160\n")
            );
            let (_, allocated) = report.split_once("Allocated at:\n").unwrap();
            assert!(allocated.lines().take(3).any(|call| call.contains("a_write_beyond")), "{report}");
            assert!(!allocated.contains("run_test"), "{report}");
        }
        drop((buffer, arena, keyed, stream));
        rig.finish();
    }
}

#[test]
fn a_freed_block_is_poisoned_in_stream_order_and_a_late_write_names_its_streams() {
    let Some(rig) = rig(Check::Blocks, Machine::default()) else { return };
    let (pool, (own, kernels), (side, side_kernels)) = (rig.pool(0), rig.stream(0), rig.stream(0));
    let [shared, late] = [(); 2].map(|()| pool.allocate(Request::new(MIB).on(own.id())).unwrap());
    side_kernels.fill(shared, MIB, 1);
    side_kernels.check(shared, MIB, 1);
    pool.use_on(shared, side.id()).unwrap();
    kernels.fill(late, MIB, 2);
    kernels.check(late, MIB, 2);
    [shared, late].into_iter().for_each(|addr| pool.free(addr).unwrap());
    kernels.check(late, MIB, POISON);
    kernels.fill(late + 4096, 8, 0);
    let report = report(pool);
    assert!(
        report.starts_with("something wrote to a block of 1048576 bytes after its free, at offset 4096\n")
    );
    assert!(report.contains(&format!("on stream {:#x}", own.id().handle)) && report.contains("Freed at:"));
    kernels.check(shared, MIB, POISON);
    kernels.sync();
    assert!(pool.free(late).is_err() && pool.block_containing(shared).is_err());
    drop((own, side));
    rig.finish();
}

#[test]
fn a_program_that_says_its_stream_has_finished_does_not_cut_the_poison_short() {
    let Some(rig) = rig(Check::Blocks, Machine::default().capacity(64 * MIB)) else { return };
    let (pool, (stream, kernels)) = (rig.pool(0), rig.stream(0));
    for round in 0..50 {
        let addr = pool.allocate(Request::new(3 * MIB).on(stream.id())).unwrap();
        kernels.fill(addr, 3 * MIB, round);
        kernels.sync();
        pool.free(addr).unwrap();
        // SAFETY: all of the program's work has finished.
        unsafe { pool.stream_finished(stream.id()) };
    }
    assert_eq!(pool.check_memory(), Ok(()));
    drop(stream);
    rig.finish();
}

#[test]
fn a_pool_takes_the_quarantine_of_its_sibling_rather_than_fail() {
    let Some(rig) = rig(Check::Blocks, Machine::default().capacity(256 * MIB)) else { return };
    let (pool, (stream, kernels)) = (rig.pool(0), rig.stream(0));
    let addr = pool.allocate(Request::new(30 * MIB).on(stream.id())).unwrap();
    kernels.fill(addr, 30 * MIB, 1);
    pool.free(addr).unwrap();
    let sibling = rig.ascend.named_pool(0, "cache").unwrap();
    drop(sibling.buffer(250 * MIB).unwrap());
    assert_eq!(rig.ascend.device(0).unwrap().budget().stats().failures, 0);
    drop((stream, sibling));
    rig.finish();
}

#[test]
fn a_stalled_stream_gets_its_own_block_back_rather_than_hang_on_its_poison() {
    let Some(rig) = rig(Check::Blocks, Machine::default().capacity(64 * MIB)) else { return };
    let (pool, (stream, kernels)) = (rig.pool(0), rig.stream(0));
    let request = Request::new(40 * MIB).on(stream.id());
    let first = pool.allocate(request).unwrap();
    kernels.stall();
    pool.free(first).unwrap();
    let second = pool.allocate(request).unwrap();
    pool.free(second).unwrap();
    assert_eq!(pool.allocate(request.at(second)), Ok(second));
    kernels.fill(second, 40 * MIB, 1);
    kernels.check(second, 40 * MIB, 1);
    kernels.release();
    assert_eq!(pool.check_memory(), Ok(()));
    drop(stream);
    rig.finish();
}

#[test]
fn a_capture_does_not_starve_other_streams_by_filling_the_quarantine() {
    let Some(rig) = rig(Check::Blocks, Machine::default().capacity(64 * MIB)) else { return };
    let (pool, (stream, _)) = (rig.pool(0), rig.stream(0));
    let request = Request::new(40 * MIB).on(stream.id());
    drop(pool.buffer(request).unwrap());
    pool.capture_begins().unwrap();
    (0..10).for_each(|_| drop(pool.buffer(request).unwrap()));
    pool.capture_ended().unwrap();
    drop(stream);
    rig.finish();
}

#[test]
fn threads_that_fit_together_find_nothing_and_never_run_out() {
    let Some(rig) = rig(Check::Blocks, Machine::default().capacity(64 * MIB)) else { return };
    let pool = rig.pool(0);
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let (stream, kernels) = rig.stream(0);
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(seed);
                for round in 0..150 {
                    let size = 8 * rng.u64(1..=MIB + MIB / 4);
                    let buffer = pool.buffer(Request::new(size).on(stream.id())).unwrap();
                    kernels.fill(buffer.addr(), size, round);
                    kernels.check(buffer.addr(), size, round);
                    match rng.u8(..20) {
                        0 => assert_eq!(pool.check_memory(), Ok(())),
                        1 => _ = pool.trim(0).unwrap(),
                        _ => {}
                    }
                }
            });
        }
    });
    assert_eq!(pool.check(), Ok(()));
    rig.finish();
}

#[test]
fn a_sample_faults_beside_its_block_and_after_its_free() {
    let Some(rig) = rig(Check::Sample, Machine::default()) else { return };
    let pool = rig.pool(0);
    let mut tries = std::iter::repeat_with(|| pool.allocate(4064).unwrap());
    let is_last_on_its_page = |&addr: &u64| {
        let is_last = !rig.sim.is_mapped(addr + 4096);
        (!is_last).then(|| pool.free_after(addr, After::Nothing).unwrap());
        is_last
    };
    let addr = tries.find(is_last_on_its_page).unwrap();
    assert!(rig.sim.is_mapped(addr + 4095) && pool.block_containing(addr + 9).unwrap().size == 4064);
    pool.free(addr).unwrap();
    pool.trim(0).unwrap();
    assert!(!rig.sim.is_mapped(addr) && pool.stats().held_bytes == 0);
    // Its addresses are not given out again.
    assert!(
        pool.owns(addr)
            && pool.buffer(Request::new(64).own_pages(true)).unwrap().addr().abs_diff(addr) > 2 * MIB
    );
    rig.finish();
}

#[test]
fn a_check_does_not_pass_where_checking_is_off() {
    let Some(rig) = rig(Check::Off, Machine::default()) else { return };
    assert_eq!(rig.pool(0).check_memory(), Err(Error::NotChecking));
    rig.finish();
}

#[test]
fn a_launch_hook_that_allocates_and_frees_is_not_called_without_end() {
    let Some(rig) = rig(Check::Blocks, Machine::default()) else { return };
    let (pool, (stream, kernels), calls) = (rig.pool(0), rig.stream(0), Arc::new(AtomicU32::new(0)));
    let (request, reentered, counted) = (Request::new(64).on(stream.id()), pool.clone(), Arc::clone(&calls));
    rig.ascend.runtime().set_launch_hook(move |_, _| {
        if counted.fetch_add(1, Relaxed) < 100 {
            reentered.free(reentered.allocate(request).unwrap()).unwrap();
        }
        true
    });
    for _ in 0..10 {
        let addr = pool.allocate(request).unwrap();
        kernels.fill(addr, 64, 1);
        pool.free(addr).unwrap();
    }
    assert!((10..100).contains(&calls.load(Relaxed)), "{calls:?}");
    rig.ascend.runtime().set_launch_hook(|_, _| true);
    pool.check_memory().unwrap();
    drop(stream);
    rig.finish();
}
