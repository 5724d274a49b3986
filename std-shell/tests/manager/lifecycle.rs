//! Initializing, finalizing, threads and forks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use couloir::manager::{DataType, Error, MemManager, MemType, MemoryManager, Result, TensorInfo};
use couloir::{ArenaConfig, BackendKind, Refusal};

use crate::support::*;

thread_local!(static HEAP_BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size());
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

/// Takes something from every allocator, and frees nothing.
fn use_everything(manager: &MemManager) -> Result<()> {
    manager.initialize(&[HBM])?;
    manager.malloc_memory(HBM, "plain", 1000, 0)?;
    manager.malloc_keyed(HBM, "weights", b"k", 2000, 0)?;
    manager.caching_instance(HBM)?.malloc(3000, 1)?;
    manager.session_scope_mem_instance(HBM)?.malloc(MIB, 1, 0)?;
    manager.get_host_pool_memory(HBM, 4000)?;
    manager.init_rdma_pool(8192, HBM, 0)?;
    manager.malloc_shared_memory(&TensorInfo::new("v", &[8], DataType::FLOAT), Default::default()).map(drop)
}

#[test]
fn finalize_waits_for_work_frees_everything_and_reports_it() {
    let (sim, manager) = on_sim(GIB);
    for _ in 0..2 {
        use_everything(&manager).unwrap();
        let (stream, kernels) = stream(&sim);
        kernels.fill(manager.get_memory_addr(HBM, b"k", 0).unwrap(), 2000, 1);
        let report = manager.finalize().unwrap();
        let expected = [
            ("caching", 3000),
            ("host", 4000),
            ("plain", 1000),
            ("rdma", 8192),
            ("session", MIB),
            ("shared variable", 64),
            ("weights", 2000),
        ];
        assert_eq!(report.live.by_purpose(), expected.into());
        assert_eq!((kernels.queued(), sim.physical(0).now, sim.physical(1).now), (0, 0, 0));
        drop(stream);
        sim.assert_clean();
    }
    assert_eq!(manager.finalize(), Ok(Default::default()));
}

#[test]
fn finalize_leaves_borrowed_memory_to_its_borrower_and_frees_the_rest() {
    let manager = on_host();
    let pool = manager.mem_instance(HBM).unwrap().pool(0).unwrap();
    use_everything(&manager).unwrap();
    let mut buffer = pool.buffer(100).unwrap();
    let mut bytes = buffer.slice_mut().unwrap();
    let kept = manager.finalize().unwrap().kept;
    assert_eq!(kept, [("the pool of HBM on device 0".to_owned(), Refusal::Pinned.into())]);
    bytes.fill(1);
    assert_eq!((pool.stats().live_bytes, pool.stats().held_bytes), (100, 2 * MIB));
}

#[test]
fn a_failure_of_any_driver_call_leaks_nothing() {
    for call in 1.. {
        let sim = Sim::new(Machine::default());
        let manager = MemManager::new(sim_config(&sim));
        sim.fail_nth(call);
        let _ = use_everything(&manager);
        if sim.injected_failures() == 0 {
            return assert!(call > 20);
        }
        finish(&sim, manager);
    }
}

#[test]
fn handles_that_outlive_finalize_give_errors_even_after_a_new_start() {
    let manager = on_host();
    use_everything(&manager).unwrap();
    let (plain, caching) = (manager.mem_instance(HBM).unwrap(), manager.caching_instance(HBM).unwrap());
    let (rdma, host) = (manager.rdma_pool_instance(HBM).unwrap(), manager.host_mem_instance(HBM).unwrap());
    let (sessions, variable) =
        (manager.session_scope_mem_instance(HBM).unwrap(), manager.variable("v").unwrap());
    let arena = plain.pool(0).unwrap().arena(ArenaConfig::new()).unwrap();
    let mut block = arena.allocate(1).unwrap();
    manager.finalize().unwrap();
    assert_eq!(manager.malloc_memory(HBM, "", 1, 0), Err(Error::NotInitialized));
    use_everything(&manager).unwrap();
    let errors = [
        plain.get_keyed("k", 0).err(),
        caching.malloc(1, 0).err(),
        rdma.malloc(1, 0).err(),
        host.malloc(1).err(),
        sessions.malloc(1, 1, 0).err(),
    ];
    assert_eq!(errors, [const { Some(Error::NotInitialized) }; 5]);
    assert_eq!(variable.read(0, &mut [0]), Err(Error::VariableFreed));
    assert_eq!(arena.allocate(1).err(), Some(Refusal::Closed.into()));
    assert_eq!(block.write(0, &[1]), Err(Refusal::Closed.into()));
}

fn churn(manager: &MemManager, session: u64) -> Result<()> {
    let device = session as u32 % 2;
    manager.free_memory(HBM, manager.malloc_memory(HBM, "churn", 3 * MIB, device)?, device)?;
    manager.malloc_keyed(HBM, "churn", &session.to_le_bytes(), 100, device)?;
    manager.session_scope_mem_instance(HBM)?.malloc(100, session, device)?;
    manager.free_keyed(HBM, &session.to_le_bytes(), device)?;
    manager.free_session_memory(session, device)
}

#[test]
fn finalizing_under_other_threads_breaks_and_leaks_nothing() {
    let (sim, manager) = on_sim(GIB);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for session in 0..3 {
            let (manager, done) = (&manager, &done);
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    let _ = churn(manager, session);
                    std::thread::yield_now();
                }
            });
        }
        let rounds = (0..40).map(|_| {
            manager.initialize(&[HBM])?;
            let mine = churn(&manager, 9);
            let kept = manager.finalize()?.kept;
            kept.into_iter().next().map_or(mine, |(_, why)| Err(why))
        });
        let outcome = rounds.collect::<Result<()>>();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    finish(&sim, manager);
}

#[test]
fn of_threads_that_race_to_make_the_rdma_pool_one_succeeds() {
    let (sim, manager) = on_sim(GIB);
    let outcomes = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| manager.init_rdma_pool(MIB, HBM, 0)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(outcomes.iter().filter(|outcome| **outcome == Err(Error::RdmaPoolExists)).count(), 3);
    assert_eq!(sim.physical(0).now, 2 * MIB);
    finish(&sim, manager);
}

#[test]
fn look_ups_copy_nothing_and_a_new_key_does_not_copy_the_others() {
    let manager = on_host();
    let heap_bytes = |work: &dyn Fn()| {
        let before = HEAP_BYTES.get();
        work();
        HEAP_BYTES.get() - before
    };
    let each_key = |act: &dyn Fn(&[u8]) -> Result<u64>| {
        heap_bytes(&|| (0..10_000_u32).for_each(|key| _ = act(&key.to_le_bytes()).unwrap()))
    };
    assert!(each_key(&|key| manager.malloc_keyed(HBM, "weights", key, 64, 0)) < 10_000 * 400);
    assert_eq!(each_key(&|key| manager.get_memory_addr(HBM, key, 0)), 0);
    assert_eq!(each_key(&|_| manager.malloc_memory(HBM, "weights", 64, 0)), 0);
}

#[test]
fn a_slow_driver_call_holds_up_no_other_device_and_no_warm_call() {
    let (sim, manager) = on_sim(GIB);
    (0..2).for_each(|session| churn(&manager, session).unwrap());
    manager.malloc_keyed(HBM, "", b"known", 1, 0).unwrap();
    let gate = sim.gate("aclrtMapMem");
    std::thread::scope(|scope| {
        scope.spawn(|| manager.malloc_keyed(HBM, "", b"slow", 100 * MIB, 0).unwrap());
        gate.wait_until_reached();
        let outcomes = (churn(&manager, 1), manager.malloc_keyed(HBM, "", b"known", 1, 0).map(drop));
        drop(gate);
        assert_eq!(outcomes, (Ok(()), Ok(())));
    });
}

#[test]
fn a_forked_child_keeps_host_memory_and_is_refused_the_device() {
    let ((_sim, on_device), manager) = (on_sim(GIB), on_host());
    use_everything(&on_device).unwrap();
    let done = AtomicBool::new(false);
    let in_child = || {
        let session = on_device.session_scope_mem_instance(HBM).unwrap().malloc(1, 1, 0);
        churn(&manager, 2).is_ok()
            && manager.finalize().is_ok()
            && refusal(session) == Refusal::Forked
            && on_device.finalize().is_ok_and(|report| report.kept.is_empty())
    };
    let passed = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                churn(&manager, 0).unwrap();
            }
        });
        let passed = (0..10).all(|_| passes_in_fork(in_child));
        done.store(true, Ordering::Relaxed);
        passed
    });
    assert!(passed);
}

#[test]
fn a_backend_that_is_named_and_broken_fails_at_initialize() {
    let mut config = host_config();
    (config.pool.backend, config.pool.acl_lib) =
        (Some(BackendKind::Acl), Some("/no/such/libascendcl.so".into()));
    let manager = MemManager::new(config);
    assert!(matches!(manager.initialize(&[HBM]), Err(Error::Pool(couloir::Error::Load(_)))));
    manager.configure(host_config()).unwrap();
    manager.initialize(&[HBM, HBM, MemType(0x402)]).unwrap();
    assert_eq!(manager.backend(), Ok(BackendKind::Host));
    assert!(matches!(refusal(manager.configure(host_config())), Refusal::BadConfig(_)));
}

#[test]
fn host_memory_that_stands_in_for_a_device_is_announced_once() {
    struct Warnings(std::sync::Mutex<Vec<String>>);

    impl log::Log for Warnings {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }

        fn flush(&self) {}
    }

    static WARNINGS: Warnings = Warnings(std::sync::Mutex::new(Vec::new()));
    crate::child::alone(|| {
        log::set_logger(&WARNINGS).unwrap();
        log::set_max_level(log::LevelFilter::Warn);
        let said = || WARNINGS.0.lock().unwrap().iter().filter(|line| line.contains("host memory")).count();
        assert_eq!((on_host().is_stand_in(), on_sim(GIB).1.is_stand_in(), said()), (Ok(false), Ok(false), 0));
        let mut config = host_config();
        config.pool.backend = None;
        assert_eq!(MemManager::new(config.clone()).is_stand_in(), Err(Error::NotInitialized));
        for manager in [started(config.clone()), started(config)] {
            if manager.backend() != Ok(BackendKind::Host) {
                return println!("skipped: ACL is installed");
            }
            assert_eq!((manager.is_stand_in(), said()), (Ok(true), 1));
        }
    });
}
