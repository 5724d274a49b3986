//! The RDMA pool, and registering memory for remote access.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};

use couloir::manager::{
    DataType, Error, MemManager, MemoryManager, Region, Result, TensorInfo, Transport, VariableOptions,
};
use couloir::{DriverError, DriverErrorKind, Range, Refusal};
use couloir_sim::Profile;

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

/// On a chip where `HcomRegRemoteAccessMem` works.
fn with_pool() -> (Sim, MemManager, Range) {
    with_pool_on(Profile::Ascend310P)
}

fn with_pool_on(profile: Profile) -> (Sim, MemManager, Range) {
    let sim = Sim::new(Machine::default().capacity(64 * MIB).profile(profile));
    let manager = started(sim_config(&sim));
    manager.init_rdma_pool(8 * MIB, HBM, 0).unwrap();
    let pool = manager.rdma_pool_instance(HBM).unwrap().range(0).unwrap();
    (sim, manager, pool)
}

fn variable(manager: &MemManager) -> Range {
    let mut options = VariableOptions::default();
    options.host_only = true;
    manager.malloc_shared_memory(&TensorInfo::new("v", &[1024], DataType::FLOAT), options).unwrap();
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
    let unsupported = DriverError::new("HcomRegRemoteAccessMem", 5, "HCCL_E_NOT_SUPPORT")
        .of_kind(DriverErrorKind::Unsupported);
    assert_eq!(register(&ranges[..31]), Err(Error::Transport(unsupported)));
    sim.configure(|machine| machine.hccl_answer = 0);
    assert!(matches!(register(&ranges), Err(Error::TooManyRanges { total: 33, limit: 32, .. })));
    register(&ranges[..31]).unwrap();
    assert!(matches!(register(&ranges[31..]), Err(Error::TooManyRanges { total: 33, .. })));
}

#[test]
fn a_chip_on_which_hccl_would_register_nothing_is_refused() {
    let (sim, manager, _) = with_pool_on(Profile::Ascend910B);
    let refused = refusal(manager.rdma_remote_register(&[variable(&manager)], HBM, 0));
    assert!(matches!(refused, Refusal::Unsupported(why) if why.contains("communicator")));
    assert_eq!(sim.rdma_ranges(), []);
    finish(&sim, manager);
}

fn register_as(manager: &MemManager, tag: &CStr, range: Range) -> Result<usize> {
    // SAFETY: the simulator takes any pointer as a communicator, and has no peers.
    unsafe { manager.hccl_register(std::ptr::dangling_mut(), tag, range) }.map(|handle| handle.addr())
}

#[test]
fn a_communicator_gets_each_range_under_its_tag_and_they_are_never_freed() {
    let (sim, manager, pool) = with_pool_on(Profile::Ascend910B);
    let block = Range::new(manager.malloc_memory(HBM, "", MIB, 1).unwrap(), MIB);
    let (table, part) = (variable(&manager), Range::new(pool.addr + 512, 512));
    let ranges = [(c"table", table), (c"part", part), (c"block", block), (c"block again", block)];
    let handles = ranges.map(|(tag, range)| register_as(&manager, tag, range).unwrap());
    assert!(!handles.contains(&0) && handles.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(sim.rdma_ranges(), ranges.map(|(_, range)| (range.addr, range.len)));
    assert_eq!(refusal(manager.free_shared_memory("v")), Refusal::Pinned);
    assert_eq!(refusal(manager.free_memory(HBM, block.addr, 1)), Refusal::Pinned);
    let taken = DriverError::new("HcclCommMemReg", 1, "HCCL_E_PARA");
    assert_eq!(register_as(&manager, c"part", pool), Err(Error::Transport(taken)));

    // Another transport's letting go of the whole pool does not free the part that HCCL has.
    let recorder = Arc::new(Recorder(Arc::new(sim), Mutex::default()));
    manager.set_transport(Some(recorder.clone()));
    manager.rdma_remote_register(&[], HBM, 0).unwrap();
    let kept = manager.finalize().unwrap().kept;
    drop(manager);
    assert_eq!(kept.iter().filter(|(what, _)| what.contains("registered bytes")).count(), 4);
    assert!(recorder.0.is_mapped(part.addr) && recorder.0.is_mapped(block.addr));
    recorder.0.assert_no_violations();
}

#[test]
fn what_a_communicator_did_not_take_is_free_to_go() {
    let (sim, manager, pool) = with_pool_on(Profile::Ascend910B);
    for range in [Range::new(pool.addr, pool.len + 1), Range::new(pool.addr, 0), Range::new(4096, 64)] {
        assert!(matches!(register_as(&manager, c"bad", range), Err(Error::BadRange { .. })));
    }
    sim.configure(|machine| machine.hccl_answer = 5);
    for range in [pool, variable(&manager)] {
        assert!(matches!(register_as(&manager, c"refused", range), Err(Error::Transport(_))));
    }
    manager.free_shared_memory("v").unwrap();
    finish(&sim, manager);
}

#[test]
fn a_library_without_the_old_call_points_to_the_new_one() {
    let sim = Sim::new(Machine::default().profile(Profile::Ascend310P));
    let mut config = sim_config(&sim);
    config.pool.hccl_lib = Some(sim.acl_path().into());
    let manager = started(config);
    manager.init_rdma_pool(MIB, HBM, 0).unwrap();
    assert!(manager.rdma_remote_register(&[], HBM, 0).unwrap_err().to_string().contains("communicator"));
    finish(&sim, manager);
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
