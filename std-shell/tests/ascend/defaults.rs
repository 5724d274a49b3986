//! Programs that follow the manual and change no setting.

use std::time::Duration;

use couloir::{Pool, Request};

use crate::support::*;

#[test]
fn a_kernel_on_a_dropped_buffer_does_not_overwrite_the_next_owner() {
    let rig = Rig::new();
    let ((stream, kernels), pool) = (rig.stream(0), Pool::open(&config_for(&rig.sim)).unwrap());
    let (first, mut read) = (pool.buffer(MIB).unwrap(), [0]);
    kernels.fill(first.addr(), MIB, u64::MAX);
    drop(first);
    let mut second = pool.buffer(MIB).unwrap();
    second.write(0, &[7]).unwrap();
    stream.synchronize().unwrap();
    second.read(0, &mut read).unwrap();
    assert_eq!(read, [7]);
    drop((second, pool, stream));
    rig.finish();
}

#[test]
fn a_long_kernel_is_no_error() {
    // Any wait with a deadline misses it.
    let rig = Rig::on(Machine::default().capacity(32 * MIB).max_timeout_ms(1));
    let ((slow, kernels), (other, _)) = (rig.stream(0), rig.stream(0));
    let buffer = rig.ascend.device_buffer::<u8>(8, &slow).unwrap();
    let addr = buffer.addr_on(&slow).unwrap();
    let outlast = |wait: &dyn Fn()| {
        std::thread::scope(|scope| {
            kernels.stall();
            kernels.fill(addr, 8, u64::MAX);
            scope.spawn(|| (std::thread::sleep(Duration::from_millis(100)), kernels.release()));
            wait();
        })
    };
    outlast(&|| slow.synchronize().unwrap());
    outlast(&|| assert_eq!(buffer.to_vec().unwrap(), [0xff; 8]));
    outlast(&|| {
        let transfer = buffer.download(rig.ascend.pinned_buffer(8).unwrap(), &slow).unwrap();
        assert_eq!(*transfer.wait().unwrap(), [0xff; 8]);
    });
    outlast(&|| {
        for stream in [&slow, &other] {
            let block = rig.pool(0).allocate(Request::new(24 * MIB).on(stream.id())).unwrap();
            rig.pool(0).free(block).unwrap();
        }
    });
    drop((buffer, slow, other));
    rig.finish();
}
