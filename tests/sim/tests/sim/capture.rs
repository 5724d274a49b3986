use couloir_sim::{Config, Rule, code::*};

use crate::client::*;

#[test]
fn a_graph_runs_later_and_needs_its_memory() {
    let sim = opened(Config::default());
    let (stream, side, block) = (sim.stream(), sim.stream(), sim.malloc(4));
    sim.write(block, &1f32.to_ne_bytes());
    stream.begin_capture();
    side.wait_for(&stream);
    side.add(block, block, block, 1);
    stream.wait_for(&side);
    let graph = stream.end_capture().unwrap();
    sim.sync_device();
    assert_eq!(sim.read(block, 4), 1f32.to_ne_bytes());
    (0..3).for_each(|_| stream.execute(&graph).unwrap());
    stream.sync();
    assert_eq!(sim.read(block, 4), 8f32.to_ne_bytes());
    sim.free(block);
    sim.assert_no_violations();
    assert!(stream.execute(&graph).is_err());
    assert_eq!(sim.broken_rules(), [Rule::BadAccess]);
}

#[test]
fn waits_and_queries_are_refused_and_spoil_the_capture() {
    let sim = opened(Config::default());
    let (stream, mut status) = (sim.stream(), 0u32);
    let earlier = record(&sim, stream.address());
    stream.begin_capture();
    let captured = record(&sim, stream.address());
    assert_eq!(call!(sim, aclrtStreamWaitEvent(stream.address(), earlier)), RT_CAPTURE_DEPENDENCY);
    assert_eq!(call!(sim, aclrtQueryEventStatus(captured, &raw mut status)), RT_EVENT_CAPTURED);
    assert_eq!(call!(sim, aclrtSynchronizeStream(stream.address())), RT_STREAM_CAPTURED);
    assert_eq!(call!(sim, aclrtSynchronizeDevice()), RT_STREAM_CAPTURED);
    ok!(sim, aclmdlRICaptureGetInfo(stream.address(), &raw mut status, 0));
    assert_eq!((status, stream.end_capture().unwrap_err()), (2, RT_STREAM_CAPTURE_INVALIDATED));
    assert_eq!(sim.broken_rules(), [Rule::DuringCapture; 4]);
    stream.sync();
}

#[test]
fn a_blocking_fill_needs_the_relaxed_mode() {
    let sim = opened(Config::default());
    let (stream, block, mut mode) = (sim.stream(), sim.malloc(8), 2i32);
    stream.begin_capture();
    assert_eq!(call!(sim, aclrtMemset(block, 8, 0, 8)), RT_CAPTURE_MODE_NOT_SUPPORT);
    ok!(sim, aclmdlRICaptureThreadExchangeMode(&raw mut mode));
    ok!(sim, aclrtMemset(block, 8, 0, 8));
    assert_eq!(mode, 0);
}

#[test]
fn a_side_stream_has_to_rejoin() {
    let sim = opened(Config::default());
    let (stream, side) = (sim.stream(), sim.stream());
    stream.begin_capture();
    side.wait_for(&stream);
    side.fill(sim.malloc(8), 8, 1);
    assert_eq!(stream.end_capture().unwrap_err(), RT_STREAM_UNJOINED);
}

#[test]
fn the_default_stream_cannot_be_asked_about() {
    let (sim, mut status) = (opened(Config::default()), 0u32);
    assert_eq!(call!(sim, aclmdlRICaptureGetInfo(0, &raw mut status, 0)), INVALID_PARAM);
}
