//! Work that the pool is not told of: on blocks with no stream, and under a framework. The device panics on any race.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use couloir_core::{After, Block, Mode, PoolConfig, Request, Stream};

use super::device::{Device, Heir};
use super::rig::{A, B, Family, MIB, PAGE, Rig};

const UNKNOWN: Stream = Stream::new(9);

fn framework(limit: Option<u64>) -> Rig {
    let mut config = PoolConfig::new(Mode::Steady);
    config.undeclared_uses = true;
    Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(limit))
}

fn waits(rig: &Rig) -> usize {
    rig.device.machine().count("quiesce")
}

#[test]
fn a_block_with_no_stream_serves_the_next_such_request_at_once_and_others_after_a_grace_period() {
    let rig = Rig::stitching(Some(8 * PAGE));
    let first = rig.allocate(Request::new(4 * PAGE));
    rig.use_undeclared(first, UNKNOWN);
    rig.free(first);
    let (calls, second) = (rig.calls(), rig.allocate(Request::new(4 * PAGE)));
    assert_eq!((second.addr(), rig.calls()), (first.addr(), calls));
    // Its own work is done, but not that of the first.
    rig.disown(second);
    rig.pool.free_after(second, After::Nothing).unwrap();
    assert_ne!(rig.busy(4 * PAGE, A).addr(), first.addr());
    assert_eq!(waits(&rig), 0);
    assert_eq!((rig.busy(4 * PAGE, A).addr(), waits(&rig)), (first.addr(), 1));
    rig.finish();
}

#[test]
fn the_host_touches_a_block_with_no_stream_only_after_all_work() {
    let rig = Rig::stitching(None);
    let first = rig.allocate(Request::new(MIB));
    rig.use_undeclared(first, UNKNOWN);
    rig.free(first);
    assert_ne!(rig.allocate(Request::new(MIB).declared()).addr(), first.addr());
    let second = rig.allocate(Request::new(MIB));
    assert_eq!(rig.pool.has_unknown_users(second), Ok(true));
    rig.pool.wait_for_block(second).unwrap();
    assert_eq!(rig.pool.has_unknown_users(second), Ok(false));
    rig.disown(second);
    rig.hand_out(second.addr(), second.addr() + MIB, Request::new(MIB).declared());
}

#[test]
fn the_callers_own_wait_is_a_grace_period_for_what_was_freed_before_it() {
    let rig = framework(None);
    let (early, late) = (rig.busy(4 * PAGE, A), rig.busy(4 * PAGE, A));
    rig.use_undeclared(early, UNKNOWN);
    rig.free(early);
    let grace = rig.pool.grace_begins();
    [A, UNKNOWN].iter().for_each(|stream| rig.device.machine().synchronize(stream.handle));
    rig.use_undeclared(late, UNKNOWN);
    rig.free(late);
    // Another thread's, which has not ended.
    let later = rig.pool.grace_begins();
    assert!(rig.pool.grace_ended(later + 1).is_err());
    rig.pool.grace_ended(grace).unwrap();
    assert_eq!(rig.busy(4 * PAGE, B).addr(), early.addr());
    assert_ne!(rig.busy(4 * PAGE, B).addr(), late.addr());
    assert_eq!(waits(&rig), 0);
    rig.finish();
}

#[test]
fn a_frameworks_block_leaves_its_stream_only_when_memory_is_short() {
    let rig = framework(Some(8 * PAGE));
    let first = rig.busy(4 * PAGE, A);
    rig.use_undeclared(first, UNKNOWN);
    rig.free(first);
    rig.device.machine().synchronize(A.handle);
    rig.pool.stream_finished(A);
    assert_ne!(rig.busy(4 * PAGE, B).addr(), first.addr());
    assert_eq!((rig.busy(4 * PAGE, B).addr(), waits(&rig)), (first.addr(), 1));
    assert_eq!(rig.device.machine().count("record"), 0, "a framework's stream may have been destroyed");
    rig.finish();
}

#[test]
fn a_declared_use_is_fenced_at_its_free_and_not_behind_later_work() {
    let rig = framework(Some(4 * PAGE));
    let block = rig.busy(4 * PAGE, A);
    rig.share(block, B);
    rig.free(block);
    rig.device.machine().run(B.handle);
    rig.device.machine().stalled.insert(B.handle);
    rig.device.machine().launch(B.handle, 0, 1);
    rig.device.machine().destroyed.insert(B.handle);
    assert_eq!((rig.busy(4 * PAGE, A).addr(), rig.pool.stats().host_waits), (block.addr(), 0));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn the_fences_of_frees_are_bounded() {
    let rig = framework(None);
    let blocks: Vec<_> = (0..1000).map(|_| rig.busy(4096, A)).collect();
    for block in blocks {
        rig.share(block, B);
        rig.free(block);
    }
    assert!(rig.device.machine().most_fences <= 65);
    assert_eq!(rig.pool.trim(0), Ok(2 * PAGE));
    rig.finish();
}

/// Frees `workspace` on thread 1, runs `meanwhile` on thread 2, and then launches the kernel.
fn in_the_gap(rig: &Rig, workspace: Block, meanwhile: impl FnOnce()) {
    let size = rig.pool.info(workspace).unwrap().size;
    rig.device.machine().thread = 1;
    rig.free(workspace);
    rig.device.machine().thread = 2;
    meanwhile();
    let mut machine = rig.device.machine();
    machine.hand_out(workspace.addr(), workspace.addr() + size, Some(A.handle), Some(Heir(Some(A.handle))));
    assert!(machine.is_backed(workspace.addr(), workspace.addr() + size));
    machine.live.remove(&workspace.addr());
}

#[test]
fn a_launch_may_follow_the_free_while_another_thread_runs_short_or_trims() {
    let rig = framework(Some(9 * PAGE));
    let [workspace, _weights, older] = [4, 1, 4].map(|pages| rig.busy(pages * PAGE, A));
    rig.device.machine().thread = 2;
    rig.free(older);
    in_the_gap(&rig, workspace, || {
        rig.free(rig.busy(4 * PAGE, B));
        assert_eq!(rig.pool.trim(0), Ok(4 * PAGE));
    });
    rig.finish();
}

#[test]
fn the_last_frees_of_an_idle_thread_cost_neither_growth_nor_a_failure() {
    for stream in [A, B] {
        let rig = framework(Some(4 * PAGE));
        let block = rig.busy(4 * PAGE, A);
        rig.free(block);
        rig.device.machine().thread = 1;
        assert_eq!(
            (rig.busy(4 * PAGE, stream).addr(), waits(&rig)),
            (block.addr(), usize::from(stream != A))
        );
        rig.finish();
    }
}

#[test]
fn a_wait_does_not_depend_on_the_thread_that_has_the_streams_fence() {
    let rig = framework(Some(8 * PAGE));
    let block = rig.busy(8 * PAGE, A);
    rig.share(block, B);
    rig.free(block);
    // The first thread stays in the backend until the second has been served.
    let (other, is_first) = (rig.clone(), AtomicBool::new(true));
    rig.device.machine().hook = Some(Arc::new(move |call| {
        if call == "wait" && is_first.swap(false, Relaxed) {
            std::thread::scope(|scope| _ = scope.spawn(|| other.busy(4 * PAGE, A)));
        }
    }));
    let _served = rig.busy(4 * PAGE, A);
    rig.device.machine().hook = None;
    assert_eq!((rig.pool.stats().live_blocks, waits(&rig)), (2, 1));
    rig.finish();
}
