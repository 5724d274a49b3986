//! A stalled stream makes each wait time out, and nothing is lost by that.

use std::time::Duration;

use couloir::acl::{DeviceAllocator, GraphMemory};
use couloir::{Contents, Refusal};

use crate::support::*;

fn impatient(sim: Sim) -> Rig {
    Rig::with(sim, |config| config.timeout = Duration::from_millis(5))
}

#[test]
fn waits_for_a_whole_device_time_out() {
    for lacks in [&[][..], &["aclrtSynchronizeDeviceWithTimeout"]] {
        let rig = impatient(Sim::without_symbols(Machine::default(), lacks));
        let (stream, kernels) = rig.stream(0);
        let [live, idle] = [64, 4 * MIB].map(|size| rig.ascend.malloc(size, Some(0)).unwrap());
        rig.ascend.free(idle).unwrap();
        kernels.stall();
        kernels.fill(live, 64, u64::MAX);
        assert_eq!(refusal(rig.download(live, 64)), Refusal::TimedOut);
        assert_eq!(refusal(rig.ascend.clear()), Refusal::TimedOut);
        assert_eq!(refusal(rig.pool(0).suspend(Contents::Save)), Refusal::TimedOut);
        assert_eq!(refusal(rig.pool(0).close()), Refusal::TimedOut);

        kernels.release();
        assert_eq!(rig.download(live, 64).unwrap(), [0xff; 64]);
        drop(stream);
        rig.finish();
    }
}

#[test]
fn waits_for_a_stream_time_out() {
    let rig = impatient(Sim::new(Machine::default().peer_access(false)));
    let ((stalled, kernels), (far, _)) = (rig.stream(0), rig.stream(1));
    let [from, to] = [&stalled, &far].map(|stream| rig.ascend.malloc_on(64, stream).unwrap());
    kernels.stall();
    kernels.fill(from, 64, 1);
    assert_eq!(refusal(stalled.synchronize()), Refusal::TimedOut);
    assert_eq!(refusal(far.wait_for(&stalled)), Refusal::TimedOut);
    for stream in [&stalled, &far] {
        // SAFETY: both blocks are the allocator's.
        assert_eq!(refusal(unsafe { rig.ascend.copy_on(from, to, 64, stream) }), Refusal::TimedOut);
    }
    kernels.release();
    drop((stalled, far));
    rig.finish();
}

#[test]
fn a_stalled_stream_and_its_graph_outlive_their_owners() {
    let rig = impatient(Sim::new(Machine::default().capacity(32 * MIB)));
    let (stream, kernels) = rig.stream(0);
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap();
    let addr = rig.ascend.malloc_on(24 * MIB, &stream).unwrap();
    kernels.fill(addr, 24 * MIB, 1);
    rig.ascend.free(addr).unwrap();
    let graph = capture.finish().unwrap();
    kernels.stall();
    // SAFETY: the graph uses only its own memory.
    unsafe { graph.launch(&stream) }.unwrap();
    rig.sim.reset_counts();
    drop((graph, stream));
    assert!(rig.ascend.malloc(24 * MIB, Some(0)).is_err());
    assert_eq!((rig.sim.count("aclmdlRIDestroy"), rig.sim.count("aclrtDestroyStream")), (0, 0));

    kernels.release();
    rig.ascend.clear().unwrap();
    rig.ascend.malloc(24 * MIB, Some(0)).unwrap();
    rig.finish();
}
