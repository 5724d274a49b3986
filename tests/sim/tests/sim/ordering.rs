use couloir_sim::{Config, Profile, Rule, code::*};

use crate::client::*;

#[test]
fn work_runs_only_when_the_host_waits_for_it() {
    let sim = opened(Config::default());
    let (stream, block) = (sim.stream(), sim.malloc(64));
    stream.fill(block, 8, 1);
    let event = record(&sim, stream.address());
    stream.fill(block + 8, 8, 2);
    assert_eq!(sim.read(block, 1), [0xA5]);
    ok!(sim, aclrtSynchronizeEvent(event));
    assert_eq!((sim.read(block, 1), sim.read(block + 8, 1)), (vec![1], vec![0xA5]));
    sim.assert_no_violations();
}

#[test]
fn reuse_without_a_fence_is_reported_and_corrupts() {
    let sim = opened(Config::default());
    let (reader, new_owner, block) = (sim.stream(), sim.stream(), sim.malloc(4096));
    reader.fill(block, 4096, 1);
    reader.check(block, 4096, 1);
    reader.sync();
    reader.check(block, 4096, 1);
    new_owner.fill(block + 4095, 1, 2);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
    new_owner.sync();
    reader.sync();
    assert_eq!(sim.broken_rules(), [Rule::Race, Rule::WrongData]);
}

#[test]
fn a_chain_of_waits_orders_only_what_came_before_it() {
    let sim = opened(Config::default());
    let ([a, b, c], block) = ([(); 3].map(|()| sim.stream()), sim.malloc(4096));
    a.fill(block, 64, 1);
    b.wait_for(&a);
    c.wait_for(&b);
    c.check(block, 64, 1);
    b.check(block, 64, 1);
    a.fill(block + 64, 64, 2);
    sim.assert_no_violations();
    c.fill(block + 64, 64, 3);
    c.sync();
    assert_eq!((sim.broken_rules(), a.queued()), (vec![Rule::Race], 1));
}

#[test]
fn a_wait_on_the_device_does_not_make_an_unmap_safe() {
    let sim = opened(Config::default());
    let (a, b, base) = (sim.stream(), sim.stream(), reserve(&sim, 1));
    map_page(&sim, base);
    a.fill(base, PAGE, 1);
    b.wait_for(&a);
    ok!(sim, aclrtUnmapMem(base));
    assert_eq!(a.try_sync(0), Err(RT_AICORE_EXCEPTION));
    assert_eq!(sim.broken_rules(), [Rule::ReleaseUnderWork, Rule::BadAccess]);
}

#[test]
fn a_blocking_copy_waits_for_no_stream() {
    let sim = opened(Config::default());
    let (stream, block, mut word) = (sim.stream(), sim.malloc(8), 0u64);
    stream.fill(block, 8, 5);
    ok!(sim, aclrtMemcpy(&raw mut word, 8, block, 8, 2));
    assert_ne!(word, 5);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
    ok!(sim, aclrtMemcpyAsync(&raw mut word, 8, block, 8, 2, stream.address()));
    assert_eq!(word, 5, "a copy to pageable memory ends before the call does");
}

#[test]
fn a_stalled_stream_times_out_or_blocks_until_released() {
    let sim = opened(Config::default().patience(0).max_timeout_ms(1));
    let stream = sim.stream();
    stream.stall();
    let event = record(&sim, stream.address());
    assert!(!has_passed(&sim, event));
    assert_eq!(call!(sim, aclrtSynchronizeEventWithTimeout(event, 600_000)), RT_EVENT_SYNC_TIMEOUT);
    assert_eq!(stream.try_sync(1), Err(RT_STREAM_SYNC_TIMEOUT));
    std::thread::scope(|scope| {
        scope.spawn(|| ok!(sim, aclrtSynchronizeEvent(event)));
        while sim.blocked_threads() == 0 {
            std::thread::yield_now();
        }
        stream.release();
    });
    assert!(has_passed(&sim, event));
}

#[test]
fn polling_ends_once_patience_does() {
    let sim = opened(Config::default().patience(2));
    let stream = sim.stream();
    stream.fill(sim.malloc(8), 8, 1);
    let event = record(&sim, stream.address());
    assert_eq!([(); 3].map(|()| has_passed(&sim, event)), [false, false, true]);
}

#[test]
fn a_fence_misses_kernels_in_the_launch_queue() {
    for (drain, broken) in [(false, vec![Rule::ReleaseUnderWork]), (true, vec![])] {
        let sim = opened(Config::default().launch_queue(true));
        let (stream, block) = (sim.stream(), sim.malloc(64));
        stream.fill(block, 64, 1);
        if drain {
            ok!(sim, couloirSimDrainLaunchQueue());
        }
        assert_eq!(sim.launches_waiting(), u64::from(!drain));
        ok!(sim, aclrtSynchronizeEvent(record(&sim, stream.address())));
        sim.free(block);
        assert_eq!(sim.broken_rules(), broken);
    }
}

#[test]
fn the_frameworks_own_waits_see_the_launch_queue() {
    let sim = opened(Config::default().launch_queue(true));
    let (a, b, block) = (sim.stream(), sim.stream(), sim.malloc(64));
    a.fill(block, 8, 1);
    b.wait_for(&a);
    b.copy(block + 8, block, 8);
    b.sync();
    assert_eq!(sim.read(block + 8, 1), [1]);
    sim.assert_no_violations();
}

#[test]
fn the_310p_runs_out_of_events() {
    let sim = opened(Config::default().profile(Profile::Ascend310P));
    let events: Vec<_> = (0..1023).map(|_| make!(sim, aclrtCreateEventWithFlag(1))).collect();
    let mut spare = 0u64;
    assert_eq!(call!(sim, aclrtCreateEventWithFlag(&raw mut spare, 1)), RT_NO_EVENT_RESOURCE);
    ok!(sim, aclrtDestroyEvent(events[0]));
    let stream = sim.stream();
    stream.fill(sim.malloc(8), 8, 1);
    record(&sim, stream.address());
    record(&sim, stream.address());
    assert_eq!(stream.queued(), 1, "the second record had to wait for the first one's slot");
}

#[test]
fn the_kinds_of_event_differ() {
    let sim = opened(Config::default());
    let (plain, progress) = (make!(sim, aclrtCreateEvent()), make!(sim, aclrtCreateEventExWithFlag(2)));
    assert_eq!((has_passed(&sim, plain), has_passed(&sim, progress)), (false, true));
    assert_eq!(call!(sim, aclrtStreamWaitEvent(0, progress)), RT_PARAM_INVALID);
    let (flagged, mut status) = (make!(sim, aclrtCreateEventWithFlag(1)), 9u32);
    ok!(sim, aclrtRecordEvent(flagged, 0));
    ok!(sim, aclrtQueryEvent(flagged, &raw mut status));
    assert_eq!(status, 0, "the deprecated query has the opposite polarity");
    assert_eq!(call!(sim, aclrtRecordEvent(flagged, 0)), RT_PARAM_INVALID);
    ok!(sim, aclrtResetEvent(flagged, 0));
    ok!(sim, aclrtRecordEvent(flagged, 0));
}
