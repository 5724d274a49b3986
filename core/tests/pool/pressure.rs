//! What a pool tries when memory is short: its device's other pools, the program, and sets that lend.

use std::sync::{Arc, Mutex};

use couloir_core::{Budget, Error, MemoryKind, Mode, PoolConfig, Pressure, Refusal, Request, Shortage};

use super::device::Device;
use super::rig::{A, B, Family, PAGE, Rig};

fn two_pools(device_limit: Option<u64>) -> [Rig; 2] {
    let (device, family) = (Device::aliasing(u64::MAX), Family::new(device_limit));
    [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family))
}

fn limit_of<T: std::fmt::Debug, E: std::fmt::Debug>(refused: Result<T, Error<E>>) -> Option<u64> {
    let Err(Error::OutOfMemory(figures)) = refused else { panic!("{refused:?}") };
    assert_eq!(figures.cause, Shortage::Limit);
    figures.limit
}

#[test]
fn a_pool_is_bound_by_its_own_limit_and_by_its_devices() {
    let [bounded, other] = two_pools(Some(10 * PAGE));
    bounded.pool.platform().own_budget.get_or_init(|| Budget::new(Some(4 * PAGE)));
    let cached = other.busy(5 * PAGE, A);
    other.free(cached);
    other.device.machine().stalled.insert(A.handle);

    // The other pool's memory could not help, so it is neither taken nor waited for.
    let first = bounded.allocate(3 * PAGE);
    let _small = bounded.allocate(1);
    assert_eq!(limit_of(bounded.try_allocate(PAGE)), Some(4 * PAGE));
    assert_eq!((other.held(), other.pool.stats().host_waits), (5 * PAGE, 0));

    other.device.machine().stalled.clear();
    bounded.free(first);
    let _most = other.allocate(9 * PAGE);
    assert_eq!((bounded.held(), limit_of(bounded.try_allocate(PAGE))), (PAGE, Some(10 * PAGE)));
}

#[test]
fn a_capture_in_one_pool_keeps_the_whole_device_from_waiting() {
    let [captured, other] = two_pools(None);
    other.free(other.busy(PAGE, B));
    captured.pool.begin_capture(A, captured.pool.create_private_set().unwrap()).unwrap();
    assert_eq!(other.pool.trim(0), Err(Refusal::Capturing.into()));
    assert_eq!(other.pool.capture_ended(), Err(Refusal::NotCapturing));
    drop(captured);
    assert_eq!(other.pool.trim(0), Ok(PAGE));
}

#[test]
fn the_program_is_asked_before_growing_and_before_running_out() {
    for gives_at in [Pressure::Growing, Pressure::Exhausted] {
        let [rig, other] = two_pools(Some(8 * PAGE));
        let (mut spare, asked) = (Some(other.allocate(6 * PAGE)), Arc::new(Mutex::new(Vec::new())));
        let heard = asked.clone();
        *rig.pool.platform().relief.lock().unwrap() = Some(Box::new(move |pressure| {
            heard.lock().unwrap().push(pressure);
            spare.take_if(|_| pressure == gives_at).map(|block| other.free(block)).is_some()
        }));
        rig.free(rig.allocate(6 * PAGE));
        let _warm = rig.allocate(5 * PAGE);
        let expected =
            &[Pressure::Growing, Pressure::Exhausted][..1 + usize::from(gives_at == Pressure::Exhausted)];
        assert_eq!((&**asked.lock().unwrap(), rig.pool.stats().failures), (expected, 0));
        assert_eq!(limit_of(rig.try_allocate(4 * PAGE)), Some(8 * PAGE));
    }
}

#[test]
fn a_set_that_lends_serves_its_stream_rather_than_let_it_run_out() {
    for rig in [Rig::stitching(Some(8 * PAGE)), Rig::new(MemoryKind::Pages, Mode::Steady, Some(8 * PAGE))] {
        let (pool, request) = (&rig.pool, Request::new(6 * PAGE).on(A));
        let set = pool.create_private_set().unwrap();
        pool.free(pool.allocate(request.in_set(set)).unwrap()).unwrap();
        limit_of(pool.allocate(request));
        pool.lend_private_set(set, Some(A)).unwrap();
        limit_of(pool.allocate(request.on(B)));
        assert_eq!(pool.info(pool.allocate(request).unwrap()).unwrap().set, Some(set));
        assert_eq!(pool.info(pool.allocate(Request::new(PAGE).on(A)).unwrap()).unwrap().set, None);
    }
}

#[test]
fn a_block_that_is_given_up_under_pins_is_freed_by_the_last() {
    let pool = Rig::stitching(None).pool;
    let block = pool.allocate(Request::new(1000).on(A).addressed(true)).unwrap();
    (0..2).for_each(|_| pool.pin(block).unwrap());
    assert_eq!(pool.give_up_address(block.addr()).unwrap().size, 1000);
    assert!(pool.give_up_address(block.addr()).is_err());
    for live in [1, 0] {
        pool.unpin(block).unwrap();
        assert_eq!(pool.stats().live_blocks, live);
    }
    pool.check().unwrap();
}
