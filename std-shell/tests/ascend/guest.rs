//! Living in a process that a framework owns.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use couloir::acl::DeviceAllocator;
use couloir::{Error, Mode, Pool, Refusal, Request, Shortage, Stream};

use crate::support::*;

#[test]
fn nothing_is_finalized_or_reset_and_references_do_not_pile_up() {
    let sim = Sim::new(Machine::default());
    sim.init();
    sim.set_device(0);
    for _ in 0..3 {
        let rig = Rig::with(sim.clone(), |_| {});
        thread::scope(|scope| {
            for device in [0, 1, 0, 1] {
                let rig = &rig;
                scope.spawn(move || rig.upload(&[1], rig.ascend.malloc(1, Some(device)).unwrap()).unwrap());
            }
        });
        drop(Pool::open(&config_for(&sim)).unwrap());
        rig.finish();
    }
    assert_eq!([0, 1].map(|device| sim.device_references(device)), [2, 1]);
    assert!(!sim.counts().keys().any(|call| call.contains("Finalize") || call.contains("Reset")));
}

#[test]
fn a_thread_without_a_context_gets_device_zero() {
    let rig = Rig::new();
    assert_eq!(rig.sim.current_device(), None);
    assert_eq!((rig.ascend.current_device(), rig.sim.current_device()), (Ok(0), Some(0)));
    rig.sim.set_device(1);
    assert_eq!(rig.ascend.device_of(rig.ascend.malloc(64, None).unwrap()), Ok(1));
}

#[test]
fn trimming_another_device_waits_for_it_and_leaves_the_context_alone() {
    let rig = Rig::new();
    let context = rig.sim.create_context(0);
    let (stream, kernels) = rig.stream(1);
    let addr = rig.ascend.malloc_on(8 * MIB, &stream).unwrap();
    kernels.fill(addr, 8 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    rig.pool(1).trim(0).unwrap();
    assert_eq!((kernels.queued(), rig.sim.physical(1).now), (0, 0));
    drop(stream);
    assert_eq!(rig.sim.current_context(), Some(context));
    rig.finish();
}

#[test]
fn fences_are_recorded_under_the_streams_own_context() {
    for is_adopted in [true, false] {
        let rig = Rig::new();
        let (runtime, context) = (rig.ascend.runtime(), rig.sim.create_context(0));
        let theirs = rig.sim.stream();
        // SAFETY: the stream and its context live until the stream has been retired and dropped.
        let adopted = is_adopted.then(|| unsafe { runtime.adopt_stream(theirs.raw()) }.unwrap());
        let id = adopted.as_ref().map(|stream| stream.id()).unwrap_or_else(|| {
            // SAFETY: as above.
            unsafe { runtime.trust_raw_streams() };
            Stream { handle: theirs.address(), context }
        });
        rig.sim.set_device(1);
        let addr = rig.pool(0).allocate(Request::new(4 * MIB).on(id)).unwrap();
        theirs.fill(addr, 4 * MIB, 1);
        rig.pool(0).free(addr).unwrap();
        assert!(rig.pool(0).trim(0).unwrap() > 0);
        // SAFETY: no other thread uses the stream.
        unsafe { rig.pool(0).retire_stream(id) }.unwrap();
        drop(adopted);

        assert_eq!(rig.sim.current_device(), Some(1));
        rig.sim.destroy_context(context);
        rig.finish();
    }
}

#[test]
fn a_forged_or_stale_stream_never_reaches_acl() {
    let rig = Rig::new();
    let stale = rig.stream(0).0.id();
    rig.pool(0).free(rig.pool(0).allocate(Request::new(4 * MIB).on(stale)).unwrap()).unwrap();
    assert!(rig.pool(0).trim(0).unwrap() > 0);

    let forged = Stream::new(0xdead_beef);
    rig.pool(0).free(rig.pool(0).allocate(Request::new(4 * MIB).on(forged)).unwrap()).unwrap();
    assert!(rig.pool(0).trim(0).unwrap_err().to_string().contains("does not know this stream"));
    assert_eq!(rig.sim.count("aclrtRecordEvent"), 0);
    rig.sim.assert_no_violations();
}

#[test]
fn a_new_stream_at_a_recycled_address_inherits_nothing() {
    let rig = Rig::new();
    let (old, kernels) = rig.stream(0);
    let (address, id) = (old.as_raw(), old.id());
    let addr = rig.ascend.malloc_on(4 * MIB, &old).unwrap();
    kernels.fill(addr, 4 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    drop(old);
    assert_eq!(rig.pool(0).stats().pending_bytes, 0);

    let (new, _) = rig.stream(0);
    assert!(new.as_raw() == address && new.id() != id);
    drop(new);
    rig.finish();
}

#[test]
fn the_launch_hook_uncovers_queued_kernels_before_any_fence() {
    static CAN_DRAIN: AtomicBool = AtomicBool::new(false);
    let rig = Rig::on(Machine::default().launch_queue(true));
    rig.sim.set_device(0);
    let (theirs, pool, runtime) = (rig.sim.stream(), rig.pool(0).clone(), rig.ascend.runtime());
    let (sim, reentered) = (rig.sim.clone(), pool.clone());
    runtime.set_launch_hook(move |_, _| {
        reentered.free(reentered.allocate(64).unwrap()).unwrap();
        CAN_DRAIN.load(SeqCst).then(|| sim.drain_launch_queue()).is_some()
    });
    // SAFETY: the simulator's stream is never destroyed.
    unsafe { runtime.trust_raw_streams() };
    pool.allocate(64).unwrap();
    let addr = pool.allocate(Request::new(8 * MIB).on(Stream::new(theirs.address()))).unwrap();
    theirs.fill(addr, 8 * MIB, 1);
    pool.free(addr).unwrap();

    assert!(matches!(pool.trim(0), Err(Error::Driver(_))));
    CAN_DRAIN.store(true, SeqCst);
    assert!(pool.trim(0).unwrap() >= 8 * MIB);
    theirs.sync();
    runtime.set_launch_hook(|_, _| true);
    drop(pool);
    rig.finish();
}

#[test]
fn a_stalled_stream_times_out_on_new_and_old_runtimes() {
    for profile in [Profile::Ascend910B, Profile::Old] {
        let rig = Rig::with(Sim::new(Machine::default().capacity(32 * MIB).profile(profile)), |config| {
            (config.timeout, config.mode) = (Duration::from_millis(20), Some(Mode::Tight));
        });
        let (stream, kernels) = rig.stream(0);
        let addr = rig.ascend.malloc_on(24 * MIB, &stream).unwrap();
        kernels.stall();
        kernels.fill(addr, 64, 1);
        rig.ascend.free(addr).unwrap();
        assert_eq!(shortage(rig.ascend.malloc(24 * MIB, Some(0))), Shortage::WorkQueued);
        kernels.release();
        rig.ascend.malloc(24 * MIB, Some(0)).unwrap();
        drop(stream);
        rig.finish();
    }
}

#[test]
fn a_forked_child_gets_a_named_error_and_calls_no_driver() {
    let rig = Rig::new();
    let (stream, _) = rig.stream(0);
    let (addr, host) = (rig.ascend.malloc(64, Some(0)).unwrap(), rig.ascend.pinned_buffer::<u8>(8).unwrap());
    // SAFETY: the child makes only calls that are meant to work after a fork, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let results = [
            rig.ascend.malloc(64, Some(0)).map(drop),
            rig.ascend.malloc(64, Some(1)).map(drop),
            rig.ascend.malloc(64, None).map(drop),
            rig.ascend.malloc_host(64).map(drop),
            rig.ascend.free(addr),
            rig.ascend.clear().map(drop),
            rig.upload(&[1], addr),
            stream.synchronize(),
        ];
        drop((stream, host, rig.ascend));
        let wrong = results.iter().position(|result| *result != Err(Refusal::Forked.into()));
        // SAFETY: it ends the child at once.
        unsafe { libc::_exit(wrong.map_or(0, |index| index as i32 + 1)) };
    }
    let mut status = 0;
    // SAFETY: the child is ours.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    rig.ascend.free(addr).unwrap();
    drop((stream, host));
    rig.finish();
}

#[test]
fn a_dropped_stream_cannot_take_memory_that_another_still_uses() {
    let rig = Rig::on(Machine::default().capacity(8 * MIB));
    let ((busy, kernels), stale) = (rig.stream(0), rig.stream(0).0.id());
    let addr = rig.ascend.malloc_on(7 * MIB, &busy).unwrap();
    kernels.fill(addr, 7 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    rig.pool(0).allocate(Request::new(7 * MIB).on(stale)).unwrap();
    assert_eq!(kernels.queued(), 0);
    drop(busy);
    rig.finish();
}

#[test]
fn the_default_stream_can_be_fenced() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    rig.sim.set_device(0);
    // SAFETY: null is the default stream, which is never destroyed.
    let stream = unsafe { rig.ascend.runtime().adopt_stream(std::ptr::null_mut()) }.unwrap();
    let (kernels, addr) = (rig.sim.adopt_stream(0), rig.ascend.malloc_on(24 * MIB, &stream).unwrap());
    kernels.fill(addr, 24 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    rig.ascend.malloc(24 * MIB, Some(0)).unwrap();
    assert_eq!(kernels.queued(), 0);

    let refused = refusal(couloir::acl::Lender::new(&rig.ascend).register(&stream));
    assert!(refused.to_string().contains("default stream"), "{refused}");
    drop(stream);
    rig.finish();
}

#[test]
fn freeing_pinned_memory_on_a_new_thread_opens_no_other_device() {
    let rig = Rig::on(Machine::default().default_device(true));
    rig.sim.set_device(1);
    rig.ascend.free_host(rig.ascend.malloc_host(MIB).unwrap().as_ptr()).unwrap();
    std::thread::scope(|scope| _ = scope.spawn(|| rig.ascend.pinned_pool().unwrap().trim(0).unwrap()));
    assert_eq!((rig.sim.pinned().now, rig.sim.device_references(0)), (0, 0));
    rig.finish();
}
