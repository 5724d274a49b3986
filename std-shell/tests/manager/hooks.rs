//! A registered allocator manager.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use couloir::acl::{Ascend, DeviceAllocator, MemoryType};
use couloir::manager::{Allocator, AllocatorManager, Error, MemManager, MemType, MemoryManager};
use couloir::{Buffer, DriverError, Pool, Range, Refusal, Request};

use crate::support::*;

#[derive(Default)]
struct Segments(Mutex<BTreeMap<u64, Buffer>>);

// SAFETY: each segment is a buffer of host memory that is kept until it is freed.
unsafe impl Allocator for Segments {
    fn malloc(&self, size: u64) -> Option<u64> {
        let buffer = Pool::host().unwrap().buffer(Some(size).filter(|&size| size <= GIB)?).unwrap();
        let addr = buffer.addr();
        self.0.lock().unwrap().insert(addr, buffer);
        Some(addr)
    }

    unsafe fn free(&self, addr: u64, size: u64) {
        assert_eq!(self.0.lock().unwrap().remove(&addr).unwrap().size(), size);
    }
}

#[derive(Default)]
struct Hooks {
    segments: Arc<Segments>,
    calls: Mutex<Vec<String>>,
    refuses: bool,
}

impl Hooks {
    fn note(&self, call: String) {
        let segments = self.segments.0.lock().unwrap().len();
        self.calls.lock().unwrap().push(format!("{call} with {segments}"));
    }
}

impl AllocatorManager for Hooks {
    fn initialize(&self, types: &[MemType]) -> Result<(), DriverError> {
        self.note(format!("initialize {types:?}"));
        if self.refuses { Err(DriverError::new("initialize", 7, "")) } else { Ok(()) }
    }

    fn create_allocator(&self, device: u32, memory: MemType) -> Option<Arc<dyn Allocator>> {
        self.note(format!("create {memory} {device}"));
        Some(self.segments.clone())
    }

    fn release_resource(&self, device: u32) {
        self.note(format!("release {device}"));
    }

    fn finalize(&self) {
        self.note("finalize".to_owned());
    }
}

#[test]
fn every_allocator_draws_on_the_registered_one_and_the_hooks_are_called_in_order() {
    let (manager, hooks) = (MemManager::new(host_config()), Arc::new(Hooks::default()));
    manager.register_allocator_manager(Some(hooks.clone())).unwrap();
    manager.initialize(&[HBM]).unwrap();
    manager.init_rdma_pool(MIB, HBM, 3).unwrap();
    let blocks = [
        manager.malloc_memory(HBM, "", 100, 3),
        manager.malloc_keyed(HBM, "", b"k", 100, 3),
        manager.caching_instance(HBM).unwrap().malloc(100, 3),
        manager.session_scope_mem_instance(HBM).unwrap().malloc(100, 1, 3),
        manager.get_rdma_pool_memory(HBM, 100, 3),
    ];
    for addr in blocks.map(Result::unwrap) {
        let segments = hooks.segments.0.lock().unwrap();
        assert!(
            segments
                .values()
                .any(|segment| (segment.addr()..segment.addr() + segment.size()).contains(&addr))
        );
    }
    out_of_memory(manager.malloc_memory(HBM, "", 2 * GIB, 3));
    manager.free_memory(HBM, manager.malloc_memory(HBM, "", 10 * MIB, 3).unwrap(), 3).unwrap();
    manager.release_resource(3).unwrap();
    manager.finalize().unwrap();
    let expected = [
        "initialize [HBM] with 0",
        "create HBM 3 with 0",
        "release 3 with 2",
        "release 3 with 0",
        "finalize with 0",
    ];
    assert_eq!(*hooks.calls.lock().unwrap(), expected);
}

#[test]
fn a_hook_that_fails_fails_the_call_and_changes_nothing() {
    let (manager, hooks) =
        (MemManager::new(host_config()), Arc::new(Hooks { refuses: true, ..Hooks::default() }));
    let failure = Err(Error::Hook(DriverError::new("initialize", 7, "")));
    manager.register_allocator_manager(Some(hooks.clone())).unwrap();
    assert_eq!((manager.initialize(&[HBM]), manager.is_initialized()), (failure.clone(), false));
    manager.register_allocator_manager(None).unwrap();
    manager.initialize(&[HBM]).unwrap();
    assert_eq!(manager.register_allocator_manager(Some(hooks.clone())), failure);
    manager.malloc_memory(HBM, "", 1, 0).unwrap();
    drop(manager);
    assert_eq!(*hooks.calls.lock().unwrap(), ["initialize [HBM] with 0"; 2]);
}

#[test]
fn hooks_that_come_late_or_are_replaced_are_still_initialized_and_finalized() {
    let (manager, hooks) = (on_host(), Arc::new(Hooks::default()));
    manager.register_allocator_manager(Some(hooks.clone())).unwrap();
    manager.register_allocator_manager(None).unwrap();
    drop(manager);
    assert_eq!(
        *hooks.calls.lock().unwrap(),
        ["initialize [HBM, P2P_DDR] with 0", "release 0 with 0", "finalize with 0"]
    );
}

#[test]
fn a_hook_that_calls_back_is_refused_and_does_not_hang() {
    struct CallsBack(Weak<MemManager>, OnceLock<[Refusal; 2]>);

    impl AllocatorManager for CallsBack {
        fn create_allocator(&self, device: u32, memory: MemType) -> Option<Arc<dyn Allocator>> {
            let manager = self.0.upgrade()?;
            // Meanwhile another thread begins to finalize, and waits for this call.
            let rival = manager.clone();
            std::thread::spawn(move || rival.finalize());
            std::thread::sleep(std::time::Duration::from_millis(20));
            self.1.get_or_init(|| {
                [refusal(manager.malloc_memory(memory, "", 1, device)), refusal(manager.finalize())]
            });
            None
        }
    }

    let manager = Arc::new(on_host());
    let hooks = Arc::new(CallsBack(Arc::downgrade(&manager), OnceLock::new()));
    manager.register_allocator_manager(Some(hooks.clone())).unwrap();
    let _ = manager.malloc_memory(HBM, "", 1, 0);
    assert_eq!(hooks.1.get(), Some(&[Refusal::Busy; 2]));
}

/// An embedder whose segments are blocks of device 0, so that the manager's pool lies inside the allocator's.
#[derive(Clone)]
struct OnAscend(Ascend);

// SAFETY: each segment is a block of device 0's main memory, which is all that the tests ask for.
unsafe impl Allocator for OnAscend {
    fn malloc(&self, size: u64) -> Option<u64> {
        self.0.pool(0, MemoryType::Hbm).ok()?.allocate(Request::new(size).declared()).ok()
    }

    unsafe fn free(&self, addr: u64, _: u64) {
        self.0.free(addr).unwrap();
    }
}

impl AllocatorManager for OnAscend {
    fn create_allocator(&self, _: u32, _: MemType) -> Option<Arc<dyn Allocator>> {
        Some(Arc::new(self.clone()))
    }
}

fn manager_inside_ascend() -> (Sim, MemManager, Ascend) {
    let (sim, manager) = on_sim(GIB);
    let ascend = Ascend::new(&sim_config(&sim).pool).unwrap();
    manager.register_allocator_manager(Some(Arc::new(OnAscend(ascend.clone())))).unwrap();
    (sim, manager, ascend)
}

#[test]
fn an_allocator_finds_its_own_block_under_the_managers_pool() {
    let (_sim, manager, ascend) = manager_inside_ascend();
    let outer = ascend.pool(0, MemoryType::Hbm).unwrap();
    let addr = manager.malloc_memory(HBM, "", 4096, 0).unwrap();
    // The thread now looks at device 1 first.
    ascend.malloc(64, Some(1)).unwrap();
    assert_eq!(&ascend.block_containing(addr).unwrap().0, outer);
}

#[test]
fn a_queued_copy_holds_the_managers_block_and_not_its_segment() {
    let (sim, manager, ascend) = manager_inside_ascend();
    let ((stream, kernels), blocks) = (stream(&sim), manager.mem_instance(HBM).unwrap());
    let allocate = || blocks.malloc("", Request::new(4096).declared(), 0).unwrap();
    let upload =
        |to| ascend.queue_upload(ascend.pinned_copy(&[7_u8; 4096]).unwrap(), Range::new(to, 4096), &stream);
    let addr = allocate();
    let past_the_end = upload(addr + 64).map(drop);
    kernels.stall();
    upload(addr).unwrap();
    blocks.free(addr, 0).unwrap();
    let next = allocate();
    kernels.release();
    assert_ne!(next, addr);
    assert!(matches!(past_the_end, Err(couloir::Error::OutOfBounds { .. })));
}
