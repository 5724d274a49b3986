//! What the pools of one device share, whoever opened them.

use std::sync::{Arc, Mutex};

use couloir::acl::{DeviceAllocator, GraphMemory};
use couloir::{ArenaConfig, Contents, Error, Pool, Pressure, Range, Refusal, Request, Shortage};

use super::support::{MIB, Machine, Rig, Sim, config_for, in_child, refusal, shortage};

fn another_pool(rig: &Rig) -> Pool {
    Pool::open(&config_for(&rig.sim)).unwrap()
}

#[test]
fn the_variable_bounds_a_devices_pools_together_and_a_setting_one_pool() {
    if !in_child(|child| child.env("COULOIR_LIMIT", "100MiB")) {
        return;
    }
    let rig = Rig::with(Sim::new(Machine::default().devices(2)), |config| config.use_env = true);
    let mut config = config_for(&rig.sim);
    config.limit = Some(80 * MIB);
    let pool = Pool::open(&config).unwrap();
    assert_eq!(shortage(pool.allocate(90 * MIB)), Shortage::Limit);

    let first = rig.ascend.malloc(60 * MIB, Some(0)).unwrap();
    assert_eq!(shortage(pool.allocate(60 * MIB)), Shortage::Limit);
    rig.ascend.malloc(60 * MIB, Some(1)).unwrap();
    rig.ascend.free(first).unwrap();
    pool.allocate(60 * MIB).unwrap();

    // The program's own limit outlasts later readings of the variable.
    pool.device().unwrap().budget().set_limit(None);
    config.use_env = true;
    Pool::open(&config).unwrap().allocate(70 * MIB).unwrap();
}

#[test]
fn a_full_device_gets_the_idle_memory_of_an_unrelated_pool() {
    let rig = Rig::on(Machine::default().capacity(64 * MIB));
    let other = another_pool(&rig);
    drop(other.buffer(50 * MIB).unwrap());
    rig.ascend.malloc(50 * MIB, Some(0)).unwrap();
    drop(other);
    rig.finish();
}

#[test]
fn figures_snapshots_and_errors_cover_the_device_and_leave_out_what_is_asleep() {
    let rig = Rig::on(Machine::default().capacity(64 * MIB));
    let [weights, cache] = ["weights", "cache"].map(|name| rig.ascend.named_pool(0, name).unwrap());
    let device = rig.ascend.device(0).unwrap().clone();
    for (pool, size) in [(&weights, 9 * MIB), (&cache, 19 * MIB), (rig.pool(0), 3 * MIB)] {
        pool.allocate(size).unwrap();
    }
    let figures = || (device.stats().live_bytes / MIB, device.stats().held_bytes / MIB);
    let names = |name: &str| device.snapshot().windows(name.len()).any(|bytes| bytes == name.as_bytes());
    assert_eq!((figures(), names("cache")), ((31, 34), true));

    cache.suspend(Contents::Discard).unwrap();
    assert_eq!((figures(), names("cache"), names("weights")), ((12, 14), false, true));
    assert_eq!(device.stats().peak_held_bytes, 34 * MIB);
    let message = rig.ascend.malloc(60 * MIB, Some(0)).unwrap_err().to_string();
    assert!(message.starts_with("device 0 is out of memory for 60.00 MiB"), "{message}");
    assert!(
        message.ends_with(r#"; region "weights" holds 10.00 MiB; region "cache" is asleep"#),
        "{message}"
    );
}

#[test]
fn a_capture_in_one_pool_is_the_whole_devices() {
    let rig = Rig::new();
    let (other, (stream, _)) = (another_pool(&rig), rig.stream(0));
    drop(other.buffer(MIB).unwrap());
    let capture = GraphMemory::new(rig.pool(0)).unwrap().capture(&stream).unwrap();
    assert!(other.device().unwrap().is_capturing());
    assert_eq!(refusal(other.trim(0)), Refusal::Capturing);
    drop(capture.finish().unwrap());
    assert_eq!(other.trim(0), Ok(2 * MIB));
    drop((other, stream));
    rig.finish();
}

#[test]
fn the_program_can_free_memory_for_a_request_that_would_fail() {
    let rig = Rig::on(Machine::default().capacity(64 * MIB));
    let spare = Arc::new(Mutex::new(Some(another_pool(&rig).buffer(50 * MIB).unwrap())));
    let device = rig.ascend.device(0).unwrap();
    device.on_pressure(|_| panic!("a faulty callback"));
    assert_eq!(shortage(rig.ascend.malloc(50 * MIB, Some(0))), Shortage::DeviceFull);
    device.on_pressure(move |pressure| {
        pressure == Pressure::Exhausted && spare.lock().unwrap().take().is_some()
    });
    rig.ascend.malloc(50 * MIB, Some(0)).unwrap();
    rig.finish();
}

#[test]
fn safe_copies_reach_any_block_and_stay_inside_it() {
    let rig = Rig::new();
    let (ascend, pool, (stream, _)) = (&rig.ascend, another_pool(&rig), rig.stream(0));
    let (arena, keyed, buffer) =
        (pool.arena(ArenaConfig::new()).unwrap(), pool.keyed(), pool.buffer(4096).unwrap());
    let blocks: [Range; 4] = [
        (&buffer).into(),
        (&arena.allocate(4096).unwrap()).into(),
        keyed.acquire("weights", 4096).unwrap().into(),
        Range::new(pool.allocate(4096).unwrap(), 4096),
    ];
    for (word, block) in (1_u64..).zip(blocks) {
        let too_long = ascend.queue_upload(ascend.pinned_copy(&[word; 513]).unwrap(), block, &stream);
        assert!(matches!(too_long, Err(Error::OutOfBounds { .. })));
        ascend.queue_upload(ascend.pinned_copy(&[word; 512]).unwrap(), block, &stream).unwrap();
        ascend.queue_copy(block, &buffer, &stream).unwrap();
        let back =
            ascend.queue_download(&buffer, ascend.pinned_buffer::<u64>(512).unwrap(), &stream).unwrap();
        assert_eq!(*back.wait().unwrap(), [word; 512]);
    }

    let source = ascend.pinned_copy(&[1_u8; 8192]).unwrap();
    // SAFETY: the source is valid, and the simulator checks device addresses.
    let past_the_end = unsafe { ascend.upload_on(source.as_ptr(), buffer.addr(), 8192, &stream) };
    assert!(matches!(past_the_end, Err(Error::OutOfBounds { .. })));
    let on_host = Range::new(source.as_ptr().addr() as u64, 64);
    assert!(matches!(refusal(ascend.queue_copy(on_host, &buffer, &stream)), Refusal::Unsupported(_)));
    assert_eq!(
        refusal(ascend.queue_copy(Range::new(4096, 64), &buffer, &stream)),
        Refusal::ForeignAddress(4096)
    );
    assert_eq!(refusal(ascend.free(blocks[3].addr)), Refusal::ForeignAddress(blocks[3].addr));
    drop((source, arena, keyed, buffer, pool, stream));
    rig.finish();
}

#[test]
fn a_rewind_does_not_hand_out_memory_under_a_queued_copy() {
    let rig = Rig::new();
    let (stream, kernels) = rig.stream(0);
    let mut arena = rig.pool(0).arena(ArenaConfig::new()).unwrap();
    arena.allocate(64).unwrap();
    let mark = arena.mark().unwrap();
    let block = Range::from(&arena.allocate(4096).unwrap());
    kernels.stall();
    rig.ascend.queue_upload(rig.ascend.pinned_copy(&[7_u8; 4096]).unwrap(), block, &stream).unwrap();
    arena.rewind(mark).unwrap();
    assert!(arena.allocate(4096).unwrap().addr().abs_diff(block.addr) >= 4096);
    kernels.release();
    drop((arena, stream));
    rig.finish();
}

#[test]
fn readers_follow_the_last_write_and_not_each_other() {
    let rig =
        Rig::with(Sim::new(Machine::default()), |config| config.timeout = std::time::Duration::from_secs(2));
    let [(one, first), (two, second), (three, third)] = [(); 3].map(|()| rig.stream(0));
    let mut weights = rig.ascend.device_buffer::<u64>(1024, &three).unwrap();
    // The simulator reports a read that is not ordered after a write, and a write that is not after the reads.
    weights.upload(rig.ascend.pinned_copy(&[5; 1024]).unwrap(), &three).unwrap();
    first.stall();
    for _ in 0..2 {
        first.check(weights.addr_for_reading_on(&one).unwrap(), 8192, 5);
        second.check(weights.addr_for_reading_on(&two).unwrap(), 8192, 5);
        two.synchronize().unwrap();
    }
    first.release();
    weights.upload(rig.ascend.pinned_copy(&[6; 1024]).unwrap(), &three).unwrap();
    second.check(weights.addr_for_reading_on(&two).unwrap(), 8192, 6);

    // After a blocking write, not even the buffer's own stream is waited for.
    weights.write(&[7; 1024]).unwrap();
    third.stall();
    second.check(weights.addr_for_reading_on(&two).unwrap(), 8192, 7);
    two.synchronize().unwrap();
    third.release();
    drop((weights, one, two, three));
    rig.finish();
}

#[test]
fn a_copy_from_a_block_does_not_wait_for_its_readers() {
    let rig =
        Rig::with(Sim::new(Machine::default()), |config| config.timeout = std::time::Duration::from_secs(2));
    let [(own, _), (reader, kernels)] = [(); 2].map(|()| rig.stream(0));
    let block = rig.pool(0).buffer(Request::new(64).on(own.id())).unwrap();
    rig.ascend
        .queue_upload(rig.ascend.pinned_copy(&[3_u64; 8]).unwrap(), &block, &own)
        .unwrap()
        .wait()
        .unwrap();
    rig.ascend.read_on(block.addr(), &reader).unwrap();
    kernels.stall();
    let back = rig.ascend.queue_download(&block, rig.ascend.pinned_buffer::<u64>(8).unwrap(), &own).unwrap();
    assert_eq!(*back.wait().unwrap(), [3; 8]);
    kernels.release();
    drop((block, own, reader));
    rig.finish();
}

#[test]
fn a_buffer_that_is_dropped_under_a_pin_is_freed_with_the_pin() {
    let rig = Rig::new();
    let pin = rig.pool(0).pin(rig.pool(0).buffer(MIB).as_ref().unwrap().addr());
    assert!(pin.is_ok() && rig.pool(0).stats().live_blocks == 1);
    drop(pin);
    assert_eq!(rig.pool(0).stats().live_blocks, 0);
    rig.finish();
}
