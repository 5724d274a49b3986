use std::sync::{Arc, Mutex};
use std::time::Duration;

use couloir::acl::{DeviceAllocator, DeviceBuffer, Stream};
use couloir::{Contents, Error, Refusal};
use couloir_sim::Stream as Kernels;

use crate::support::*;

#[test]
fn values_pass_through_three_streams_and_two_devices() {
    let rig = Rig::new();
    let ((copier, _), (adder, kernels), (remote, _)) = (rig.stream(0), rig.stream(0), rig.stream(1));
    let mut input = rig.ascend.device_buffer::<f32>(3, &copier).unwrap();
    let sum = rig.ascend.device_buffer::<f32>(3, &adder).unwrap();
    let mut far = rig.ascend.device_buffer::<f32>(3, &remote).unwrap();
    input.upload(rig.ascend.pinned_copy(&[1.0, 2.0, 3.0]).unwrap(), &copier).unwrap();
    let term = input.addr_on(&adder).unwrap();
    kernels.add(sum.addr_on(&adder).unwrap(), term, term, 3);
    far.copy_from(&sum, &remote).unwrap();
    assert!(matches!(sum.addr_on(&remote), Err(Error::WrongDevice { .. })));
    drop((input, sum));

    let back = far.download(rig.ascend.pinned_buffer(3).unwrap(), &remote).unwrap().wait().unwrap();
    assert_eq!((&*back, far.to_vec().unwrap()), (&[2.0, 4.0, 6.0][..], vec![2.0, 4.0, 6.0]));
    drop((back, far, copier, adder, remote));
    rig.finish();
}

#[test]
fn memory_under_a_copy_is_not_reused_however_the_transfer_ends() {
    let rig = Rig::with(Sim::new(Machine::default()), |config| config.timeout = Duration::from_millis(10));
    let (stream, kernels) = rig.stream(0);
    let mut buffers = [(); 3].map(|()| rig.ascend.device_buffer::<u8>(4096, &stream).unwrap());
    kernels.stall();
    let [dropped, forgotten, timed_out] = (buffers.each_mut())
        .map(|buffer| buffer.upload(rig.ascend.pinned_copy(&[7; 4096]).unwrap(), &stream).unwrap());
    assert_eq!(dropped.is_done(), Ok(false));
    drop(dropped);
    std::mem::forget(forgotten);
    let unfinished = timed_out.wait().unwrap_err();
    assert_eq!(unfinished.error, Refusal::TimedOut.into());

    let _scribbled = [(); 8].map(|()| rig.ascend.pinned_copy(&[9_u8; 4096]).unwrap());
    kernels.release();
    assert_eq!(*unfinished.transfer.wait().unwrap(), [7; 4096]);
    buffers.iter().for_each(|buffer| assert_eq!(buffer.to_vec().unwrap(), [7; 4096]));
    rig.sim.assert_no_violations();
}

#[test]
fn sizes_are_checked_and_pinned_buffers_start_as_zeros() {
    let rig = Rig::new();
    let (stream, _) = rig.stream(0);
    drop(rig.ascend.pinned_copy(&[u32::MAX; 5]).unwrap());
    let host = rig.ascend.pinned_buffer::<u32>(5).unwrap();
    assert_eq!(*host, [0; 5]);
    let mut buffer = rig.ascend.device_buffer::<u32>(4, &stream).unwrap();
    assert!(matches!(buffer.upload(host, &stream), Err(Error::OutOfBounds { len: 20, size: 16, .. })));
    assert!(matches!(buffer.write(&[0; 5]), Err(Error::OutOfBounds { .. })));
    assert!(matches!(refusal(rig.ascend.device_buffer::<u64>(usize::MAX, &stream)), Refusal::TooLarge(_)));

    let empty = rig.ascend.device_buffer::<u32>(0, &stream).unwrap();
    assert!(
        empty.download(rig.ascend.pinned_buffer(0).unwrap(), &stream).unwrap().wait().unwrap().is_empty()
    );
    drop((buffer, empty, stream));
    rig.finish();
}

#[test]
fn no_safe_call_takes_memory_from_under_a_buffer() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (stream, _) = rig.stream(0);
    let mut buffer = rig.ascend.device_buffer::<u8>(64, &stream).unwrap();
    let mut host = rig.ascend.pinned_buffer::<u8>(64).unwrap();
    assert!(matches!(refusal(rig.ascend.free(buffer.addr_on(&stream).unwrap())), Refusal::OwnedByHandle(_)));
    assert!(rig.ascend.free_host(host.as_mut_ptr()).is_err());
    assert_eq!(refusal(rig.ascend.pinned_pool().unwrap().close()), Refusal::Pinned);
    assert!(matches!(refusal(buffer.addr_on(&other.stream(0).0)), Refusal::Unsupported(_)));
    let foreign = other.ascend.pinned_buffer(1).unwrap();
    assert!(matches!(refusal(buffer.download(foreign, &stream)), Refusal::Unsupported(_)));

    rig.pool(0).suspend(Contents::Discard).unwrap();
    assert_eq!(refusal(buffer.upload(host, &stream)), Refusal::Suspended);
    rig.pool(0).close().unwrap();
    assert_eq!(refusal(buffer.download(rig.ascend.pinned_buffer(1).unwrap(), &stream)), Refusal::Closed);
    drop((buffer, stream));
    rig.finish();
}

#[test]
fn buffers_that_are_only_read_do_not_each_keep_an_event() {
    let rig = Rig::new();
    let [(loader, _), (reader, kernels)] = [(); 2].map(|()| rig.stream(0));
    let load = |word: u64| {
        let mut weights = rig.ascend.device_buffer::<u64>(8, &loader).unwrap();
        weights.upload(rig.ascend.pinned_copy(&[word; 8]).unwrap(), &loader).unwrap();
        kernels.check(weights.addr_for_reading_on(&reader).unwrap(), 64, word);
        reader.synchronize().unwrap();
        weights
    };
    let model: Vec<_> = (0..300).map(load).collect();
    assert!(rig.sim.events(0).now < 100, "{:?}", rig.sim.events(0));
    let (late, late_kernels) = rig.stream(0);
    late_kernels.check(model[0].addr_for_reading_on(&late).unwrap(), 64, 0);
    drop((model, loader, reader, late));
    rig.finish();
}

/// Calls `then` with a buffer of sevens, while the launch hook holds back a `kernel` that uses it on another stream.
/// The hook lets that go once it is asked about the stream that loaded the buffer.
fn with_held_back(
    kernel: fn(&DeviceBuffer<u64>, &Stream, &Kernels),
    then: impl Fn(&Rig, &Stream, &DeviceBuffer<u64>),
) {
    let rig = Rig::new();
    let [(loader, _), (queued, kernels)] = [(); 2].map(|()| rig.stream(0));
    let mut weights = rig.ascend.device_buffer::<u64>(8, &loader).unwrap();
    weights.upload(rig.ascend.pinned_copy(&[7; 8]).unwrap(), &loader).unwrap();
    let (weights, queued) = (Arc::new(weights), Arc::new(queued));
    let held_back = Arc::new(Mutex::new(Some((Arc::clone(&weights), Arc::clone(&queued), kernels))));
    let (queue, handle) = (Arc::clone(&held_back), loader.id().handle);
    rig.ascend.runtime().set_launch_hook(move |_, stream| {
        let launch = queue.lock().unwrap().take_if(|_| stream.is_some_and(|it| it as u64 == handle));
        launch.inspect(|(weights, stream, kernels)| kernel(weights, stream, kernels));
        true
    });
    then(&rig, &loader, &weights);
    assert!(held_back.lock().unwrap().is_none());
    drop((weights, loader, queued));
    rig.finish();
}

#[test]
fn a_write_is_ordered_after_a_read_that_the_launch_hook_queues() {
    with_held_back(
        |weights, stream, kernels| kernels.check(weights.addr_for_reading_on(stream).unwrap(), 64, 7),
        |rig, _, weights| {
            let (stream, kernels) = rig.stream(0);
            kernels.fill(weights.addr_on(&stream).unwrap(), 64, 8);
            stream.synchronize().unwrap();
        },
    );
}

#[test]
fn a_read_is_ordered_after_a_write_that_the_launch_hook_queues() {
    let write: fn(&DeviceBuffer<u64>, &Stream, &Kernels) =
        |weights, stream, kernels| kernels.fill(weights.addr_on(stream).unwrap(), 64, 8);
    with_held_back(write, |rig, _, weights| {
        let (stream, kernels) = rig.stream(0);
        kernels.check(weights.addr_for_reading_on(&stream).unwrap(), 64, 8);
        stream.synchronize().unwrap();
    });
    with_held_back(write, |rig, loader, weights| {
        let copy = rig.ascend.device_buffer::<u64>(8, loader).unwrap();
        let (from, to) = (weights.addr_on(loader).unwrap(), copy.addr_on(loader).unwrap());
        // SAFETY: both are blocks of ours, which nothing else uses meanwhile.
        unsafe { rig.ascend.copy_on(from, to, 64, loader) }.unwrap();
        assert_eq!(copy.to_vec().unwrap(), [8; 8]);
    });
}
