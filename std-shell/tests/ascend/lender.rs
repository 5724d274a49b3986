use std::thread;

use couloir::Shortage;
use couloir::acl::{DeviceAllocator, Lender};

use crate::support::*;

#[test]
fn workspaces_come_from_the_pool_in_stream_order() {
    let rig = Rig::new();
    let (lender, (first, on_first), (second, on_second)) =
        (Lender::new(&rig.ascend), rig.stream(0), rig.stream(0));
    thread::scope(|scope| {
        for stream in [&first, &second, &first, &second] {
            scope.spawn(|| lender.register(stream).unwrap());
        }
    });
    assert_eq!(rig.sim.count("aclrtAllocatorRegister"), 2);

    let workspace = on_first.run_operator(3 * MIB, None).unwrap();
    rig.sim.reset_counts();
    assert_eq!((on_first.run_operator(3 * MIB, None), rig.sim.calls()), (Ok(workspace), 0));
    on_second.run_operator(3 * MIB, None).unwrap();
    assert_eq!(rig.pool(0).stats().live_blocks, 0);
    drop((first, second, lender));
    rig.finish();
}

#[test]
fn advice_is_taken_when_the_address_is_free() {
    let rig = Rig::new();
    let (lender, (stream, kernels)) = (Lender::new(&rig.ascend), rig.stream(0));
    lender.register(&stream).unwrap();
    let hint = kernels.run_operator(16 * MIB, None).unwrap() + 4 * MIB;
    assert_eq!(kernels.run_operator(2 * MIB, Some(hint)), Ok(hint));

    let taken = rig.ascend.malloc_on(2 * MIB, &stream).unwrap();
    for hint in [taken, 0x40, hint + 1] {
        assert_ne!(kernels.run_operator(2 * MIB, Some(hint)).unwrap(), hint);
    }
    drop((stream, lender));
    rig.finish();
}

#[test]
fn a_callback_that_fails_or_panics_answers_null() {
    let rig = Rig::on(Machine::default().capacity(16 * MIB));
    let (lender, (stream, kernels), (other, _)) = (Lender::new(&rig.ascend), rig.stream(0), rig.stream(0));
    lender.register(&stream).unwrap();
    assert!(kernels.run_operator(GIB, None).is_err());
    assert_eq!(shortage(Err::<(), _>(lender.take_error(stream.as_raw()).unwrap())), Shortage::DeviceFull);

    rig.ascend.free(rig.ascend.malloc_on(12 * MIB, &other).unwrap()).unwrap();
    rig.ascend.runtime().set_launch_hook(|_, _| panic!("a framework's fault"));
    assert!(kernels.run_operator(12 * MIB, None).is_err());
    rig.ascend.runtime().set_launch_hook(|_, _| true);
    kernels.run_operator(12 * MIB, None).unwrap();
}

#[test]
fn a_registration_that_fails_is_reported_and_leaves_nothing() {
    let rig = Rig::new();
    let (lender, (stream, kernels)) = (Lender::new(&rig.ascend), rig.stream(0));
    for call in ["aclrtAllocatorSetFreeFuncToDesc", "aclrtAllocatorRegister"] {
        rig.sim.fail_next(call, 100_000);
        assert!(lender.register(&stream).unwrap_err().to_string().contains(call));
        assert!(!rig.sim.has_allocator(kernels.address()));
    }
    // SAFETY: null is the default stream, which is never destroyed.
    assert!(unsafe { lender.register_raw(std::ptr::null_mut()) }.is_err());

    lender.register(&stream).unwrap();
    rig.sim.fail_next("aclrtAllocatorUnregister", 500_000);
    assert!(lender.unregister(stream.as_raw()).is_err());
    kernels.run_operator(MIB, None).unwrap();
    assert_eq!([(); 2].map(|()| lender.unregister(stream.as_raw())), [Ok(true), Ok(false)]);
    drop((stream, lender));
    rig.finish();
}

#[test]
fn a_stream_that_takes_an_old_ones_address_gets_its_own_allocator() {
    for unregisters in [true, false] {
        let rig = Rig::new();
        let (lender, mut addresses) = (Lender::new(&rig.ascend), Vec::new());
        // Opening a device makes a stream too, which would take the address.
        rig.sim.set_device(1);
        let streams = [0, 1].map(|device| {
            rig.sim.set_device(device);
            let theirs = rig.sim.stream();
            addresses.push(theirs.address());
            // SAFETY: the stream is unregistered, or its successor registered before the pool is used.
            unsafe { lender.register_raw(theirs.raw()).and_then(|()| lender.register_raw(theirs.raw())) }
                .unwrap();
            assert!(rig.pool(device).owns(theirs.run_operator(MIB, None).unwrap()));
            if unregisters {
                lender.unregister(theirs.raw()).unwrap();
            }
            if device == 0 {
                theirs.destroy()
            }
        });
        assert_eq!(
            (addresses[0], rig.sim.count("aclrtAllocatorRegister")),
            (addresses[1], streams.len() as u64)
        );
        drop(lender);
        rig.finish();
    }
}

#[test]
fn a_block_may_be_freed_through_a_later_registration() {
    let rig = Rig::new();
    let (lender, (stream, kernels)) = (Lender::new(&rig.ascend), rig.stream(0));
    let register = || {
        lender.register(&stream).unwrap();
        let mut found = [0_usize; 4];
        let [descriptor, object, alloc, free] = found.each_mut().map(|out| std::ptr::from_mut(out) as u64);
        let arguments = [kernels.address(), descriptor, object, alloc, free, 0, 0];
        // SAFETY: each output is a word or null, and the two that are cast are those callbacks.
        unsafe {
            assert_eq!(rig.sim.raw("aclrtAllocatorGetByStream", &arguments), 0);
            let alloc = std::mem::transmute::<usize, unsafe extern "C" fn(usize, usize) -> usize>(found[2]);
            (found[1], alloc, std::mem::transmute::<usize, unsafe extern "C" fn(usize, usize)>(found[3]))
        }
    };
    let (first, alloc, free) = register();
    // SAFETY: each object is registered when it is called, or is the source of the block.
    unsafe {
        let [late, moved] = [(); 2].map(|()| alloc(first, 64));
        lender.unregister(stream.as_raw()).unwrap();
        free(first, late);
        free(register().0, moved);
    }
    kernels.run_operator(64, None).unwrap();
    assert_eq!((rig.pool(0).stats().live_blocks, lender.take_error(stream.as_raw())), (0, None));
}
