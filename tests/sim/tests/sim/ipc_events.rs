//! Events that order the work of different processes.

use couloir_sim::{Config, Profile, Rule, Sim, code::*};

use crate::client::*;

const IPC: u32 = 0x40;

fn exported_event(sim: &Sim) -> (u64, EventHandle) {
    let (event, mut handle) = (make!(sim, aclrtCreateEventExWithFlag(IPC)), EventHandle([0; 8]));
    ok!(sim, aclrtIpcGetEventHandle(event, &raw mut handle));
    (event, handle)
}

/// One event, as each of two processes has it.
fn shared_event(owner: &Sim, other: &Sim) -> (u64, u64) {
    let (event, handle) = exported_event(owner);
    (event, open_event(other, handle).unwrap())
}

/// One page, at its address in each of two processes.
fn shared_page(owner: &Sim, other: &Sim) -> (u64, u64) {
    let home = reserve(owner, 1);
    (home, map_import(other, export(owner, map_page(owner, home), 1).unwrap()).1)
}

#[test]
fn only_a_reader_that_waits_sees_the_writers_work() {
    for waits in [false, true] {
        let [writer, reader] = on_one_card(Config::default());
        let ((home, view), (event, opened)) = (shared_page(&writer, &reader), shared_event(&writer, &reader));
        let (writing, reading) = (writer.stream(), reader.stream());
        writing.fill(home, 64, 7);
        ok!(writer, aclrtRecordEvent(event, writing.address()));
        if waits {
            ok!(reader, aclrtStreamWaitEvent(reading.address(), opened));
        }
        ok!(reader, aclrtDestroyEvent(opened));
        reading.check(view, 64, 7);
        reading.sync();
        assert_eq!(reader.broken_rules(), Vec::from_iter((!waits).then_some(Rule::WrongData)));
    }
}

#[test]
fn the_host_can_poll_and_wait_for_a_record_of_either_process() {
    let [owner, other] = on_one_card(Config::default().patience(0));
    let ((event, opened), stream) = (shared_event(&owner, &other), other.stream());
    assert!(has_passed(&owner, event), "nothing is recorded");
    stream.fill(other.malloc(8), 8, 1);
    stream.stall();
    ok!(other, aclrtRecordEvent(opened, stream.address()));
    assert!(!has_passed(&owner, event));
    assert_eq!(call!(owner, aclrtSynchronizeEventWithTimeout(event, 1)), RT_EVENT_SYNC_TIMEOUT);
    stream.release();
    ok!(owner, aclrtSynchronizeEvent(event));
    assert!(has_passed(&owner, event) && stream.queued() == 0);
}

#[test]
fn an_order_that_passes_through_another_process_is_no_race() {
    for relayed in [false, true] {
        let [sim, relay] = on_one_card(Config::default());
        let ((out, out_there), (back, back_there)) = (shared_event(&sim, &relay), shared_event(&sim, &relay));
        let (first, second, between, block) = (sim.stream(), sim.stream(), relay.stream(), sim.malloc(8));
        first.fill(block, 8, 1);
        ok!(sim, aclrtRecordEvent(out, first.address()));
        between.fill(relay.malloc(8), 8, 0);
        if relayed {
            ok!(relay, aclrtStreamWaitEvent(between.address(), out_there));
        }
        ok!(relay, aclrtRecordEvent(back_there, between.address()));
        ok!(sim, aclrtStreamWaitEvent(second.address(), back));
        second.fill(block, 8, 2);
        second.sync();
        assert_eq!(sim.broken_rules(), Vec::from_iter((!relayed).then_some(Rule::Race)));
        assert_eq!(first.queued() == 0, relayed);
    }
}

#[test]
fn a_handle_is_for_other_processes_while_the_event_lives() {
    let [owner, early, late] = on_one_card(Config::default());
    let (event, handle) = exported_event(&owner);
    assert_eq!(open_event(&owner, handle), Err(RT_DRV_INTERNAL_ERROR));
    ok!(early, aclrtDestroyEvent(open_event(&early, handle).unwrap()));
    let opened = open_event(&early, handle).unwrap();
    ok!(owner, aclrtDestroyEvent(event));
    assert_eq!(open_event(&late, handle), Err(RT_DRV_INTERNAL_ERROR));
    assert!(has_passed(&early, opened));
    assert_eq!((early.leaks().len(), early.count("aclrtIpcOpenEventHandle")), (1, 2));
}

#[test]
fn only_an_ex_event_with_the_flag_alone_on_a_910b_is_shared() {
    let ([sim], [older]) =
        (on_one_card(Config::default()), on_one_card(Config::default().profile(Profile::Ascend310P)));
    let mut out = [0u64; 8];
    assert_eq!(call!(sim, aclrtCreateEventExWithFlag(&raw mut out, IPC | 1)), RT_PARAM_INVALID);
    assert_eq!(call!(sim, aclrtCreateEventWithFlag(&raw mut out, IPC)), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(call!(older, aclrtCreateEventExWithFlag(&raw mut out, IPC)), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(call!(sim, aclrtIpcGetEventHandle(record(&sim, 0), &raw mut out)), RT_PARAM_INVALID);
}

#[test]
fn it_cannot_be_reset_timed_or_captured() {
    let [sim] = on_one_card(Config::default());
    let ((event, _), stream, mut time) = (exported_event(&sim), sim.stream(), 0f32);
    ok!(sim, aclrtRecordEvent(event, stream.address()));
    assert_ne!(call!(sim, aclrtResetEvent(event, stream.address())), 0);
    assert_eq!(call!(sim, aclrtEventElapsedTime(&raw mut time, event, event)), RT_PARAM_INVALID);
    stream.begin_capture();
    assert_eq!(call!(sim, aclrtRecordEvent(event, stream.address())), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(call!(sim, aclrtStreamWaitEvent(stream.address(), event)), RT_FEATURE_NOT_SUPPORT);
    assert_eq!(sim.broken_rules(), [Rule::DuringCapture; 2]);
}
