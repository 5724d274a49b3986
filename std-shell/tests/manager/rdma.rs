//! The RDMA pool, and registering memory for remote access.

use std::sync::{Arc, Mutex};

use couloir::manager::{DataType, Error, MemManager, MemoryManager, Region, Result, TensorInfo, Transport};
use couloir::{DriverError, Range, Refusal};

use crate::support::*;

/// Keeps what is registered, and checks that device memory is still there when its registration ends.
struct Recorder(Arc<Sim>, Mutex<Vec<Region>>);

impl Transport for Recorder {
    unsafe fn register(&self, regions: &[Region]) -> Result<()> {
        self.1.lock().unwrap().extend(regions);
        Ok(())
    }

    fn deregister(&self, regions: &[Region]) -> Result<()> {
        assert!(regions.iter().all(|region| region.device.is_none() || self.0.is_mapped(region.range.addr)));
        self.1.lock().unwrap().retain(|region| !regions.contains(region));
        Ok(())
    }
}

fn with_pool() -> (Sim, MemManager, Range) {
    let (sim, manager) = on_sim(64 * MIB);
    manager.init_rdma_pool(8 * MIB, HBM, 0).unwrap();
    let pool = manager.rdma_pool_instance(HBM).unwrap().range(0).unwrap();
    (sim, manager, pool)
}

fn variable(manager: &MemManager) -> Range {
    manager
        .malloc_shared_memory(&TensorInfo::new("v", &[1024], DataType::FLOAT), Default::default())
        .unwrap();
    manager.get_var_base_addr_and_size("v").unwrap()
}

#[test]
fn a_large_request_takes_only_what_it_needs_so_the_pool_can_be_filled() {
    let (sim, manager) = on_sim(GIB);
    let rdma = manager.rdma_pool_instance(HBM).unwrap();
    assert_eq!(rdma.malloc(1, 0), Err(Error::NoRdmaPool));
    out_of_memory(rdma.init_memory(2 * GIB, 0));
    rdma.init_memory(10_240, 0).unwrap();
    let base = rdma.range(0).unwrap().addr;
    let offsets = [1, 5000, 1, 4096].map(|size| rdma.malloc_for("gradients", size, 0).unwrap() - base);
    assert_eq!(offsets, [0, 512, 5632, 6144]);
    let holders = out_of_memory(rdma.malloc(1, 0)).holders;
    assert_eq!(
        holders.iter().map(|held| (&*held.purpose, held.blocks)).collect::<Vec<_>>(),
        [("gradients", 4)]
    );
    offsets.into_iter().for_each(|offset| rdma.free(base + offset, 0).unwrap());
    assert_eq!(rdma.malloc(10_240, 0), Ok(base));
    drop(rdma);
    finish(&sim, manager);
}

#[test]
fn registered_memory_stays_in_place_under_pressure() {
    let (sim, manager, pool) = with_pool();
    let block = Range::new(manager.malloc_memory(HBM, "", 4 * MIB, 0).unwrap(), 4 * MIB);
    manager.rdma_remote_register(&[block], HBM, 0).unwrap();
    sim.set_device(0);
    sim.write(pool.addr, b"remote");
    for size in (1..60).map(|mib| mib * MIB) {
        let _ =
            manager.malloc_memory(HBM, "", size, 0).map(|addr| manager.free_memory(HBM, addr, 0).unwrap());
    }
    out_of_memory(manager.malloc_memory(HBM, "", 58 * MIB, 0));
    assert_eq!(refusal(manager.free_memory(HBM, block.addr, 0)), Refusal::Pinned);
    manager.release_resource(0).unwrap();
    assert_eq!(sim.read(pool.addr, 6), b"remote");
    sim.assert_no_violations();
}

#[test]
fn hccl_gets_the_ranges_then_the_pool_once_and_they_are_never_freed() {
    let (sim, manager, pool) = with_pool();
    let (first, second) =
        (variable(&manager), Range::new(manager.get_host_pool_memory(HBM, 100).unwrap(), 100));
    for ranges in [&[first][..], &[second], &[]] {
        manager.rdma_remote_register(ranges, HBM, 0).unwrap();
    }
    assert_eq!(sim.rdma_ranges(), [first, pool, second].map(|range| (range.addr, range.len)));
    manager.malloc_memory(HBM, "", 20 * MIB, 0).unwrap();
    let kept = manager.finalize().unwrap().kept;
    drop(manager);
    assert_eq!(kept.iter().filter(|(what, _)| what.contains("registered bytes")).count(), 3);
    assert_eq!(sim.physical(0).now, 10 * MIB);
    for range in [first, second] {
        // SAFETY: a peer could do the same, so the memory must still be mapped.
        unsafe { (range.addr as *mut u8).write_volatile(1) };
    }
    sim.assert_no_violations();
}

#[test]
fn a_transport_that_can_deregister_does_so_before_the_memory_goes() {
    let (sim, manager, pool) = with_pool();
    let recorder = Arc::new(Recorder(Arc::new(sim), Mutex::default()));
    manager.set_transport(Some(recorder.clone()));
    let variable = variable(&manager);
    manager.rdma_remote_register(&[variable], HBM, 0).unwrap();
    let seen: Vec<_> =
        recorder.1.lock().unwrap().iter().map(|region| (region.range, region.device)).collect();
    assert_eq!(seen, [(variable, None), (pool, Some(0))]);
    assert_eq!(refusal(manager.free_shared_memory("v")), Refusal::Pinned);
    finish(&recorder.0, manager);
    assert_eq!(*recorder.1.lock().unwrap(), []);
}

#[test]
fn bad_ranges_never_reach_the_transport() {
    let (sim, manager, pool) = with_pool();
    let (good, mine) = (variable(&manager), [0_u8; 64]);
    let (freed, keyed) =
        (manager.get_host_pool_memory(HBM, 64).unwrap(), manager.malloc_keyed(HBM, "", b"", 64, 0).unwrap());
    manager.host_mem_instance(HBM).unwrap().free(freed).unwrap();
    let foreign = Range::new(mine.as_ptr() as u64, 64);
    for (ranges, why) in [
        (&[Range::new(0, 1)][..], "null"),
        (&[Range::new(good.addr, 0)], "empty"),
        (&[Range::new(u64::MAX, 2)], "wraps"),
        (&[good, Range::new(good.addr + 8, 8)], "overlaps"),
        (&[Range::new(pool.addr + 512, 8)], "overlaps"),
        (&[Range::new(good.addr, good.len + 1)], "runs past"),
        (&[good, Range::new(freed, 64)], "live block"),
        (&[Range::new(keyed, 64)], "a key"),
        (&[Range::new(4096, 64)], "not mapped"),
        (&[foreign], "of this manager"),
    ] {
        let error = manager.rdma_remote_register(ranges, HBM, 0).unwrap_err();
        assert!(matches!(error, Error::BadRange { reason, .. } if reason.contains(why)), "{why}: {error}");
    }
    assert_eq!(manager.rdma_remote_register(&[good], HBM, 1), Err(Error::NoRdmaPool));
    assert_eq!(sim.rdma_ranges(), []);
    manager.free_shared_memory("v").unwrap();
    // SAFETY: the simulator has no peers.
    unsafe { manager.rdma_remote_register_foreign(&[foreign], HBM, 0) }.unwrap();
    assert_eq!(sim.rdma_ranges().len(), 2);
}

#[test]
fn hccl_keeps_its_own_error_codes_and_its_limit() {
    let (sim, manager, _) = with_pool();
    let base = variable(&manager).addr;
    let ranges: Vec<_> = (0..32).map(|index| Range::new(base + 64 * index, 64)).collect();
    let register = |ranges| manager.rdma_remote_register(ranges, HBM, 0);
    sim.configure(|machine| machine.hccl_answer = 5);
    let unsupported = DriverError::new("HcomRegRemoteAccessMem", 5, "HCCL_E_NOT_SUPPORT");
    assert_eq!(register(&ranges[..31]), Err(Error::Transport(unsupported)));
    sim.configure(|machine| machine.hccl_answer = 0);
    assert!(matches!(register(&ranges), Err(Error::TooManyRanges { total: 33, limit: 32, .. })));
    register(&ranges[..31]).unwrap();
    assert!(matches!(register(&ranges[31..]), Err(Error::TooManyRanges { total: 33, .. })));
}

#[test]
fn a_missing_hccl_is_named_and_leaves_the_pool_free_to_go() {
    let sim = Sim::new(Machine::default());
    let mut config = sim_config(&sim);
    config.pool.hccl_lib = Some("/no/such/libhccl.so".into());
    let manager = started(config);
    manager.init_rdma_pool(MIB, HBM, 0).unwrap();
    assert!(
        manager.rdma_remote_register(&[], HBM, 0).unwrap_err().to_string().contains("/no/such/libhccl.so")
    );
    finish(&sim, manager);
}

#[test]
fn a_transport_that_panics_leaves_registered_memory_in_place() {
    struct Panics;

    impl Transport for Panics {
        unsafe fn register(&self, _: &[Region]) -> Result<()> {
            Ok(())
        }

        fn deregister(&self, _: &[Region]) -> Result<()> {
            panic!("the transport is broken");
        }
    }

    let (sim, manager, pool) = with_pool();
    manager.set_transport(Some(Arc::new(Panics)));
    manager.rdma_remote_register(&[], HBM, 0).unwrap();
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| manager.finalize())).is_err());
    drop(manager);
    assert!(sim.is_mapped(pool.addr));
}
