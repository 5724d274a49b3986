use std::ffi::CStr;
use std::sync::Mutex;

use couloir_sim::{Config, Rule, Sim, code::*};

use crate::client::*;

#[test]
fn a_fresh_thread_has_no_context() {
    let sim = opened(Config::default());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut out = 77u64;
            assert_eq!(call!(sim, aclrtGetDevice(&raw mut out)), RT_CONTEXT_NULL);
            assert_eq!(call!(sim, aclrtMalloc(&raw mut out, 64, 0)), RT_CONTEXT_NULL);
            assert_eq!((out, sim.current_context()), (77, None));
            assert_eq!(call!(sim, aclrtSetCurrentContext(0)), INVALID_PARAM);
        });
    });
}

#[test]
fn the_last_reset_takes_the_devices_memory() {
    let sim = opened(Config::default());
    let block = sim.malloc(64);
    ok!(sim, aclrtSetDevice(0));
    assert_eq!(sim.device_references(0), 2);
    ok!(sim, aclrtResetDevice(0));
    assert!(sim.is_mapped(block));
    ok!(sim, aclrtResetDevice(0));
    assert!(!sim.is_mapped(block));
    assert_ne!(call!(sim, aclrtResetDevice(0)), 0);
    assert_eq!(call!(sim, aclrtSetDevice(2)), RT_INVALID_DEVICEID);
}

#[test]
fn errors_pile_up_newest_first_until_fetched() {
    let sim = Sim::default();
    sim.init();
    assert_eq!(call!(sim, aclInit(0)), REPEAT_INITIALIZE);
    ok!(sim, aclFinalize());
    assert_eq!(call!(sim, aclrtSetDevice(0)), UNINITIALIZE);
    // SAFETY: errors are pending, so the call returns a string.
    let text = unsafe { CStr::from_ptr(invoke(&sim, "aclGetRecentErrMsg", &[]) as _) }.to_str().unwrap();
    assert!(text.starts_with("aclrtSetDevice") && text.contains("\naclInit"), "{text}");
    assert_eq!(invoke(&sim, "aclGetRecentErrMsg", &[]), 0);
}

#[test]
fn recording_under_another_context_or_on_a_dead_stream_is_caught() {
    let sim = opened(Config::default());
    let (stream, event) = (sim.stream(), make!(sim, aclrtCreateEvent()));
    let (address, other) = (stream.address(), sim.create_context(0));
    assert_eq!(call!(sim, aclrtRecordEvent(event, address)), RT_STREAM_CONTEXT);
    stream.destroy();
    assert_eq!(sim.current_context(), Some(other));
    assert_eq!(call!(sim, aclrtRecordEvent(event, address)), RT_INVALID_HANDLE);
    assert_eq!(sim.broken_rules(), [Rule::WrongContext, Rule::StaleHandle]);
}

#[test]
fn an_operator_borrows_from_whatever_is_registered_at_its_streams_address() {
    struct Lender {
        sim: Sim,
        freed: Mutex<Vec<u64>>,
    }
    extern "C" fn alloc(lender: &Lender, size: u64) -> u64 {
        make!(lender.sim, aclrtMalloc(size, 0))
    }
    extern "C" fn advise(_: &Lender, _: u64, hint: u64) -> u64 {
        hint
    }
    extern "C" fn free(lender: &Lender, block: u64) {
        lender.freed.lock().unwrap().push(block);
    }
    extern "C" fn address_of(block: u64) -> u64 {
        block
    }
    let sim = opened(Config::default());
    let (lender, old) = (Lender { sim: sim.clone(), freed: Mutex::default() }, sim.stream());
    let descriptor = invoke(&sim, "aclrtAllocatorCreateDesc", &[]);
    ok!(sim, aclrtAllocatorSetObjToDesc(descriptor, &raw const lender));
    ok!(sim, aclrtAllocatorSetAllocFuncToDesc(descriptor, alloc as *const ()));
    ok!(sim, aclrtAllocatorSetAllocAdviseFuncToDesc(descriptor, advise as *const ()));
    ok!(sim, aclrtAllocatorSetFreeFuncToDesc(descriptor, free as *const ()));
    assert_eq!(call!(sim, aclrtAllocatorRegister(old.address(), descriptor)), INVALID_PARAM);
    ok!(sim, aclrtAllocatorSetGetAddrFromBlockFuncToDesc(descriptor, address_of as *const ()));
    assert_eq!(call!(sim, aclrtAllocatorRegister(0, descriptor)), INVALID_PARAM);
    ok!(sim, aclrtAllocatorRegister(old.address(), descriptor));
    ok!(sim, aclrtAllocatorDestroyDesc(descriptor));

    old.destroy();
    let stream = sim.stream();
    let workspace = stream.run_operator(4096, None).unwrap();
    assert_eq!(stream.run_operator(64, Some(workspace)), Ok(workspace));
    assert_eq!(*lender.freed.lock().unwrap(), [workspace; 2]);
    ok!(sim, aclrtFree(workspace));
    assert_eq!(sim.broken_rules(), [Rule::ReleaseUnderWork]);
    ok!(sim, aclrtAllocatorUnregister(stream.address()));
    assert_eq!(stream.run_operator(64, None), Err(INVALID_PARAM));
}

#[test]
fn a_call_in_a_forked_child_fails_and_the_parent_hears_of_it() {
    let sim = opened(Config::default());
    // SAFETY: the type is the call's. The child makes one call, which takes no lock, and exits.
    let status = unsafe {
        let set_device: unsafe extern "C" fn(i32) -> i32 = sim.symbol("aclrtSetDevice").unwrap();
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(i32::from(set_device(0) != RT_DRV_INTERNAL_ERROR));
        }
        libc::waitpid(child, &raw mut status, 0);
        status
    };
    assert_eq!((status, sim.broken_rules()), (0, vec![Rule::CallAfterFork]));
}
