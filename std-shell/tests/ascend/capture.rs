use couloir::acl::{DeviceAllocator, GraphMemory};
use couloir::{Contents, Refusal, Request};

use crate::support::*;

#[test]
fn a_graphs_temporaries_stay_private_through_sleep_until_it_is_dropped() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let (stream, kernels) = rig.stream(0);
    let memory = GraphMemory::new(rig.pool(0)).unwrap();
    let [(first, temporary), (second, shared)] = [1, 2].map(|word| {
        let capture = memory.capture(&stream).unwrap();
        let temporary = rig.ascend.malloc_on(20 * MIB, &stream).unwrap();
        kernels.fill(temporary, 20 * MIB, word);
        kernels.check(temporary, 20 * MIB, word);
        rig.ascend.free(temporary).unwrap();
        (capture.finish().unwrap(), temporary)
    });
    assert_eq!(temporary, shared);
    drop(memory);

    rig.ascend.clear().unwrap();
    shortage(rig.ascend.malloc_on(20 * MIB, &stream));
    rig.pool(0).suspend(Contents::Discard).unwrap();
    assert_eq!(rig.sim.physical(0).now, 0);
    rig.pool(0).resume().unwrap();
    // SAFETY: the graphs use only their own memory.
    unsafe { first.launch(&stream).and_then(|()| second.launch(&stream)) }.unwrap();
    drop((first, second));
    kernels.fill(rig.ascend.malloc_on(20 * MIB, &stream).unwrap(), 20 * MIB, 3);
    drop(stream);
    rig.finish();
}

#[test]
fn running_short_in_a_capture_makes_no_unmap_wait_or_query() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let (stream, kernels) = rig.stream(0);
    let (plain, idle) =
        (rig.ascend.malloc(64, Some(0)).unwrap(), rig.ascend.malloc_on(24 * MIB, &stream).unwrap());
    let mut typed = rig.ascend.device_buffer::<u8>(8, &stream).unwrap();
    let host = rig.ascend.pinned_buffer(8).unwrap();
    kernels.fill(idle, 24 * MIB, 1);
    rig.ascend.free(idle).unwrap();
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap();

    rig.sim.reset_counts();
    shortage(rig.ascend.malloc_on(30 * MIB, &stream));
    assert_eq!(refusal(rig.ascend.clear()), Refusal::Capturing);
    assert_eq!(refusal(rig.pool(0).suspend(Contents::Save)), Refusal::Capturing);
    assert_eq!(refusal(rig.download(plain, 64)), Refusal::Capturing);
    assert_eq!(refusal(typed.upload(host, &stream)), Refusal::Capturing);
    let is_forbidden =
        |call: &String| ["Unmap", "Synchronize", "Query", "Wait"].iter().any(|word| call.contains(word));
    assert!(!rig.sim.counts().keys().any(is_forbidden), "{:?}", rig.sim.counts());

    drop(capture);
    rig.ascend.malloc_on(24 * MIB, &stream).unwrap();
    drop((typed, stream));
    rig.finish();
}

#[test]
fn a_pool_that_was_not_told_of_a_capture_does_not_spoil_it() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    rig.sim.set_device(0);
    let (stream, kernels) = rig.stream(0);
    let pool = rig.ascend.named_pool(0, "other").unwrap();
    let addr = pool.allocate(Request::new(24 * MIB).on(stream.id())).unwrap();
    kernels.fill(addr, 24 * MIB, 1);
    pool.free(addr).unwrap();

    kernels.begin_capture();
    shortage(pool.allocate(24 * MIB));
    kernels.end_capture().unwrap();
    pool.allocate(24 * MIB).unwrap();
    assert_eq!(kernels.queued(), 0);
    drop((stream, pool));
    rig.finish();
}

#[test]
fn a_runtime_that_cannot_capture_leaves_the_pool_as_it_was() {
    let rig = Rig::on(Machine::default().profile(Profile::Old));
    let (stream, _) = rig.stream(0);
    let error = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap_err();
    assert!(error.to_string().contains("aclmdlRICaptureBegin"), "{error}");
    rig.pool(0).trim(0).unwrap();
    drop(stream);
    rig.finish();
}

#[test]
fn a_copy_on_another_stream_is_not_drawn_into_a_capture() {
    let rig = Rig::new();
    let ((captured, _), (other, _)) = (rig.stream(0), rig.stream(0));
    let buffer = rig.ascend.device_buffer::<u8>(8, &captured).unwrap();
    let host = rig.ascend.pinned_buffer(8).unwrap();
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&captured).unwrap();
    assert_eq!(refusal(buffer.download(host, &other)), Refusal::Capturing);
    drop((capture.finish().unwrap(), buffer, captured, other));
    rig.finish();
}

#[test]
fn a_graph_dropped_during_the_next_capture_gives_its_memory_back() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let (stream, _kernels) = rig.stream(0);
    let mut previous = None;
    for _ in 0..8 {
        rig.pool(0).trim(0).unwrap();
        let memory = GraphMemory::new(rig.pool(0)).unwrap();
        let capture = memory.capture(&stream).unwrap();
        rig.ascend.free(rig.ascend.malloc_on(10 * MIB, &stream).unwrap()).unwrap();
        drop(previous.replace(memory));
        drop(capture.finish().unwrap());
    }
    drop((previous, stream));
    rig.finish();
}

#[test]
fn another_pool_does_not_wait_for_the_device_during_a_capture() {
    let rig = Rig::new();
    let ((stream, _), other) = (rig.stream(0), rig.ascend.named_pool(0, "other").unwrap());
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap();
    assert!(other.suspend(Contents::Discard).unwrap_err().to_string().contains("capture"));
    drop(capture.finish().unwrap());
    other.suspend(Contents::Discard).unwrap();
    drop((stream, other));
    rig.finish();
}

#[test]
fn a_capture_that_acl_refused_to_end_is_ended_before_the_threads_next_blocking_copy() {
    let rig = Rig::new();
    let ((stream, _), far) = (rig.stream(0), rig.ascend.malloc(8, Some(1)).unwrap());
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap();
    rig.sim.fail_always("aclmdlRICaptureEnd", 507_899);
    capture.finish().unwrap_err();
    assert!(rig.upload(&[1; 8], far).unwrap_err().to_string().contains("capture"));
    rig.sim.stop_failing();
    rig.upload(&[1; 8], far).unwrap();
    rig.pool(0).trim(0).unwrap();
    drop(stream);
    rig.finish();
}
