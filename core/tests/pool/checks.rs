//! What the quarantine costs a right program: how much it keeps, and when a request waits for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use couloir_core::{Check, FindingKind, MemoryKind, Mode, PoolConfig, Request, Shortage, Stream};

use super::device::Device;
use super::rig::{A, B, Family, GIB, MIB, PAGE, Rig};
use super::threads::gate;

fn checked(limit: u64, set_up: impl FnOnce(&mut PoolConfig)) -> Rig {
    let (mut device, mut config) = (Device::new(MemoryKind::Pages, u64::MAX), PoolConfig::new(Mode::Steady));
    device.check.0 = Check::Blocks;
    set_up(&mut config);
    Rig::on(&device, config, &Family::new(Some(limit)))
}

fn clock(rig: &Rig) -> Duration {
    rig.device.machine().clock
}

#[test]
fn a_stream_with_a_backlog_is_waited_for_rather_than_poison_the_next_block() {
    let rig = checked(10 * PAGE, |_| {});
    let first = rig.busy(8 * PAGE, A);
    rig.device.machine().order(B.handle, A.handle);
    rig.free(first);
    rig.device.machine().wait_time = Duration::from_secs(8);
    let second = rig.allocate(Request::new(8 * PAGE).on(A));
    // B is ordered after all the program's work, but not after the poison.
    rig.disown(second);
    rig.device.machine().hand_out(second.addr(), second.addr() + 8 * PAGE, Some(B.handle), None);
    rig.free(second);
    rig.finish();
}

#[test]
fn a_stream_that_waits_for_the_program_holds_it_up_only_once() {
    let rig = checked(10 * PAGE, |_| {});
    let first = rig.busy(8 * PAGE, A);
    rig.device.machine().stalled.insert(A.handle);
    rig.free(first);
    rig.free(rig.busy(8 * PAGE, A));
    let once = clock(&rig);
    (0..5).for_each(|_| rig.free(rig.busy(8 * PAGE, A)));
    assert!(once < Duration::from_secs(15) && clock(&rig) == once, "{once:?}, then {:?}", clock(&rig));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn a_trim_does_not_wait_for_poison_whose_block_is_live_again() {
    let rig = checked(10 * PAGE, |_| {});
    let first = rig.busy(8 * PAGE, A);
    rig.device.machine().stalled.insert(A.handle);
    rig.free(first);
    let (second, before) = (rig.busy(8 * PAGE, A), clock(&rig));
    rig.pool.trim(2 * PAGE).unwrap();
    assert_eq!(clock(&rig), before);
    rig.device.machine().stalled.clear();
    rig.free(second);
    rig.finish();
}

#[test]
fn a_request_that_cannot_fit_does_not_wait_for_the_backlog() {
    let rig = checked(80 * PAGE, |_| {});
    rig.free(rig.busy(PAGE, A));
    rig.device.machine().stalled.insert(A.handle);
    assert_eq!(rig.shortage(Request::new(81 * PAGE).on(A)), Shortage::Limit);
    assert!(clock(&rig) < Duration::from_secs(1));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn a_host_that_runs_ahead_is_held_for_no_longer_than_the_timeout() {
    let rig = checked(80 * PAGE, |config| config.timeout = Duration::from_millis(10));
    rig.free(rig.busy(20 * PAGE, A));
    rig.device.machine().stalled.insert(A.handle);
    rig.free(rig.allocate(MIB));
    assert_eq!(clock(&rig), Duration::from_millis(10));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn blocks_that_no_operator_overtakes_keep_no_more_for_all_that_is_live() {
    let rig = checked(64 * GIB, |config| config.undeclared_uses = true);
    let _weights = rig.busy(20 * GIB, A);
    (0..500).for_each(|_| rig.free(rig.busy(64 * MIB, A)));
    assert!(rig.held() < 24 * GIB, "{} MiB", rig.held() / MIB);
    rig.finish();
}

#[test]
fn a_queue_of_blocks_with_no_stream_keeps_no_more_for_its_length() {
    let rig = checked(64 * GIB, |_| {});
    let mut queue: VecDeque<_> = (0..200).map(|_| rig.allocate(Request::new(64 * MIB))).collect();
    for _ in 0..500 {
        queue.push_back(rig.allocate(Request::new(64 * MIB)));
        rig.free(queue.pop_front().unwrap());
    }
    assert!(rig.held() < 200 * 64 * MIB + 3 * GIB, "{} MiB", rig.held() / MIB);
    queue.into_iter().for_each(|block| rig.free(block));
    rig.finish();
}

#[test]
fn a_request_for_an_address_gets_it_from_a_block_that_two_streams_were_using_once_that_is_checked() {
    let rig = checked(80 * PAGE, |_| {});
    let shared = rig.busy(4 * PAGE, A);
    rig.share(shared, B);
    rig.device.machine().overwrite(shared.addr() - 1, shared.addr());
    rig.free(shared);
    let again = rig.allocate(Request::new(4 * PAGE).on(A).at(shared.addr()));
    assert_eq!(again.addr(), shared.addr());
    assert_eq!(rig.findings().iter().map(|it| it.kind).collect::<Vec<_>>(), [FindingKind::Underflow]);
    rig.free(again);
    rig.finish();
}

#[test]
fn a_request_for_an_address_does_not_wait_for_the_streams_of_other_blocks() {
    let rig = checked(80 * PAGE, |config| config.timeout = Duration::from_secs(60));
    let stalled = [100, 101].map(|handle| Stream { handle, ..B });
    let (other, shared) = (rig.busy(4 * PAGE, stalled[0]), rig.busy(4 * PAGE, A));
    rig.share(other, stalled[1]);
    rig.share(shared, B);
    rig.device.machine().stalled.extend(stalled.map(|stream| stream.handle));
    rig.free(other);
    rig.free(shared);
    let again = rig.allocate(Request::new(4 * PAGE).on(A).at(shared.addr()));
    assert!(clock(&rig) < Duration::from_secs(1), "{:?}", clock(&rig));
    rig.device.machine().stalled.clear();
    rig.free(again);
    rig.finish();
}

#[test]
fn a_request_for_an_address_gets_it_from_many_blocks_that_were_in_use() {
    let rig = checked(80 * PAGE, |_| {});
    let blocks = [(); 8].map(|()| rig.busy(2 * PAGE, A));
    for (handle, block) in (100..).zip(blocks) {
        rig.share(block, Stream { handle, ..B });
        rig.free(block);
    }
    let first = blocks.iter().map(|block| block.addr()).min().unwrap();
    let again = rig.allocate(Request::new(16 * PAGE).on(A).at(first));
    assert_eq!(again.addr(), first);
    rig.free(again);
    rig.finish();
}

#[test]
fn a_close_waits_for_both_streams_of_a_freed_block() {
    for (own, other) in [(A, B), (B, A)] {
        let rig = checked(80 * PAGE, |_| {});
        let shared = rig.busy(4 * PAGE, own);
        rig.share(shared, other);
        rig.free(shared);
        // The device objects to an unmap under work.
        rig.finish();
    }
}

#[test]
fn the_end_of_the_programs_work_is_not_the_end_of_poison_that_was_given_up_on() {
    for is_all in [false, true] {
        let rig = checked(10 * PAGE, |_| {});
        let first = rig.allocate(Request::new(8 * PAGE).on(A));
        rig.device.machine().stalled.insert(A.handle);
        rig.free(first);
        let second = rig.allocate(Request::new(3 * PAGE).on(A));
        rig.device.machine().stalled.clear();
        // The program has queued nothing, so this is true.
        if is_all {
            rig.pool.all_streams_finished()
        } else {
            rig.pool.stream_finished(A)
        }
        rig.pool.trim(0).unwrap();
        assert!(rig.held() < 8 * PAGE);
        rig.free(second);
        rig.finish();
    }
}

#[test]
fn an_unchecked_block_takes_the_quarantine_before_it_waits_for_work() {
    let rig = checked(80 * PAGE, |_| {});
    let (_weights, pending) =
        (rig.allocate(66 * PAGE), rig.allocate(Request::new(PAGE).on(A).own_pages(true)));
    rig.device.machine().launch(A.handle, pending.addr(), PAGE);
    rig.device.machine().stalled.insert(A.handle);
    rig.free(pending);
    rig.free(rig.allocate(8 * PAGE));
    rig.free(rig.busy(MIB, A));
    rig.free(rig.allocate(Request::new(8 * PAGE).declared().own_pages(true)));
    assert!(clock(&rig) < Duration::from_secs(1));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn an_unchecked_block_grows_into_what_the_quarantine_had() {
    for undeclared_uses in [false, true] {
        let rig = checked(80 * PAGE, |config| config.undeclared_uses = undeclared_uses);
        let freed = rig.allocate(8 * PAGE);
        let growing =
            rig.pool.allocate(Request::new(40 * PAGE).declared().at(freed.addr() + 16 * PAGE)).unwrap();
        rig.free(freed);
        assert_eq!(rig.pool.resize(growing, 78 * PAGE), Ok(()));
        rig.pool.free(growing).unwrap();
        rig.finish();
    }
}

#[test]
fn a_block_at_a_free_address_leaves_the_quarantine_alone() {
    let rig = checked(80 * PAGE, |config| config.undeclared_uses = true);
    let freed = rig.allocate(4 * PAGE);
    let request = Request::new(PAGE).on(A).at(freed.addr() + 8 * PAGE);
    rig.free(freed);
    rig.free(rig.allocate(request));
    assert!(rig.pool.story_of(freed.addr()).is_some());
    rig.finish();
}

#[test]
fn a_request_sees_poison_land_without_the_thread_that_is_waiting_for_it() {
    let rig = checked(10 * PAGE, |_| {});
    rig.free(rig.busy(8 * PAGE, A));
    rig.device.machine().wait_time = Duration::from_secs(8);
    let barrier = gate(&rig, "wait");
    thread::scope(|scope| {
        scope.spawn(|| rig.pool.trim(0).unwrap());
        barrier.wait();
        let block = rig.try_allocate(8 * PAGE);
        barrier.wait();
        rig.free(block.unwrap());
    });
    rig.finish();
}

#[test]
fn poison_that_got_no_fence_does_not_make_a_request_wait_for_the_whole_device() {
    let rig = checked(10 * PAGE, |_| {});
    let (block, device) = (rig.busy(8 * PAGE, A), rig.device.clone());
    rig.device.machine().stalled.insert(A.handle);
    rig.device.machine().hook = Some(Arc::new(move |call| {
        let machine = &mut *device.machine();
        machine.failing_call = (call == "record").then_some(machine.calls.len());
    }));
    rig.free(block);
    rig.device.machine().hook = None;
    rig.free(rig.busy(8 * PAGE, A));
    rig.device.machine().stalled.clear();
    rig.finish();
}

#[test]
fn a_block_that_was_being_read_at_a_fork_can_leave_the_quarantine_in_the_child() {
    for is_freed_first in [false, true] {
        let rig = checked(10 * PAGE, |_| {});
        let (block, barrier) = (rig.allocate(8 * PAGE), gate(&rig, "read"));
        let reader = rig.clone();
        thread::spawn(move || reader.pool.inspect(false));
        barrier.wait();
        is_freed_first.then(|| rig.free(block));
        rig.pool.before_fork();
        // SAFETY: this thread has just called `before_fork`. The reader never goes on, as in a child.
        unsafe { rig.pool.after_fork(true, true) };
        (!is_freed_first).then(|| rig.free(block));
        assert_eq!(rig.try_allocate(8 * PAGE).map(drop), Ok(()));
    }
}
