//! Shared host variables, with real second processes.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use couloir::Refusal;
use couloir::manager::{DataType, Error, MemManager, Result, TensorInfo, Variable, VariableOptions};
use couloir_sim::Profile;

use crate::support::*;

fn in_job(job: &str) -> MemManager {
    let mut config = host_config();
    config.job = Some(job.to_owned());
    started(config)
}

/// For tests that see an object go. QEMU ignores `MADV_DONTFORK`, so there another test's child would keep it.
fn has_own_process() -> bool {
    crate::child::in_child(|child| child)
}

fn make(manager: &MemManager, name: &str, bytes: i64) -> Result<Variable> {
    manager
        .malloc_shared_memory(&TensorInfo::new(name, &[bytes], DataType::UINT8), VariableOptions::default())
}

fn first_bytes(variable: &Variable) -> [u8; 5] {
    let mut bytes = [0; 5];
    variable.read(0, &mut bytes).unwrap();
    bytes
}

fn object_of(variable: &Variable) -> PathBuf {
    let (maps, start) = (fs::read_to_string("/proc/self/maps").unwrap(), variable.range().unwrap().addr);
    let line = maps.lines().find(|line| line.starts_with(&format!("{start:x}-"))).unwrap();
    line[line.find('/').unwrap()..].into()
}

#[test]
fn a_second_process_attaches_by_name_and_the_last_user_removes_the_object() {
    if peer_job().is_some() {
        // The process's manager, which is never finalized.
        let manager = MemManager::instance();
        manager.initialize(&[]).unwrap();
        let table = manager.attach_shared_memory("table", VariableOptions::default()).unwrap();
        assert_eq!(
            (&first_bytes(&table), table.range().unwrap().len, table.is_new()),
            (b"hello", 4128, false)
        );
        table.write(0, b"reply").unwrap();
        return hand_over();
    }
    if !has_own_process() {
        return;
    }
    let (job, manager) = Some(new_job()).map(|job| (job.clone(), in_job(&job))).unwrap();
    let table = make(&manager, "table", 4096).unwrap();
    let object = object_of(&table);
    assert_eq!((fs::metadata(&object).unwrap().mode() & 0o777, first_bytes(&table)), (0o600, [0; 5]));
    table.write(0, b"hello").unwrap();
    let peer = Peer::start(&job);
    manager.finalize().unwrap();
    assert_eq!(&first_bytes(&make(&in_job(&job), "table", 4096).unwrap()), b"reply");
    assert!(object.exists());
    peer.finish();
    assert!(!object.exists());
}

#[test]
fn what_a_killed_process_leaves_is_reclaimed() {
    if let Some(job) = peer_job() {
        let manager = in_job(&job);
        ["again", "orphan", "shared"].map(|name| make(&manager, name, 100).unwrap()).iter().for_each(
            |variable| {
                variable.write(0, b"stale").unwrap();
            },
        );
        return hand_over();
    }
    if !has_own_process() {
        return;
    }
    let job = new_job();
    let (manager, peer) = (in_job(&job), Peer::start(&job));
    let orphan = object_of(&make(&manager, "orphan", 100).unwrap());
    manager.free_shared_memory("orphan").unwrap();
    let shared = make(&manager, "shared", 100).unwrap();
    assert!(orphan.exists());
    peer.kill();

    let again = make(&manager, "again", 5000).unwrap();
    assert_eq!((again.is_new(), first_bytes(&again)), (true, [0; 5]));
    make(&on_host(), "of another job", 1).unwrap();
    assert!(!orphan.exists());
    let object = object_of(&shared);
    assert!(object.exists() && first_bytes(&shared) == *b"stale");
    drop(manager);
    assert!(!object.exists());
}

#[test]
fn a_size_mismatch_harms_nobody_and_other_jobs_see_nothing() {
    let job = new_job();
    let (owner, other, stranger) = (in_job(&job), in_job(&job), on_host());
    make(&owner, "w", 4096).unwrap().write(0, b"owned").unwrap();
    assert!(matches!(make(&other, "w", 8192), Err(Error::SizeMismatch { size: 4128, requested: 8224, .. })));
    assert_eq!(make(&owner, "w", 4096).err(), Some(Error::VariableExists("w".to_owned())));
    assert_eq!(&first_bytes(&make(&other, "w", 4096).unwrap()), b"owned");
    let unknown = stranger.attach_shared_memory("w", VariableOptions::default()).unwrap_err();
    assert!(unknown.to_string().contains(&stranger.job().unwrap()));
    assert_eq!(first_bytes(&make(&stranger, "w", 4096).unwrap()), [0; 5]);
}

#[test]
fn users_that_come_and_go_always_meet_in_one_object() {
    if !has_own_process() {
        return;
    }
    let job = new_job();
    let (meeting, done) = (std::sync::Barrier::new(3), std::sync::Barrier::new(3));
    let user = || {
        let manager = in_job(&job);
        let rounds = (0..100).map(|_| {
            let object = make(&manager, "v", 8).map(|variable| object_of(&variable));
            meeting.wait();
            done.wait();
            let _ = manager.free_shared_memory("v");
            object
        });
        rounds.collect::<Vec<_>>()
    };
    let seen = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(user)).map(|one| one.join().unwrap()))
        .concat();
    // The name of an object that was removed under a user ends in "(deleted)".
    let object = seen[0].clone().unwrap();
    assert!(seen.iter().all(|other| *other == Ok(object.clone())) && !object.exists());
}

#[test]
fn a_forked_child_shares_a_variable_and_does_not_remove_it() {
    let manager = on_host();
    let variable = make(&manager, "v", 8).unwrap();
    assert!(passes_in_fork(|| variable.write(0, b"child").is_ok() && manager.finalize().is_ok()));
    assert!(object_of(&variable).exists() && first_bytes(&variable) == *b"child");
}

#[test]
fn a_child_that_outlives_a_variable_does_not_keep_its_name() {
    if crate::child::is_emulated() {
        return println!("skipped: QEMU ignores MADV_DONTFORK");
    }
    if !has_own_process() {
        return;
    }
    let job = new_job();
    let (parent, other) = (in_job(&job), in_job(&job));
    let object = object_of(&make(&parent, "v", 8).unwrap());
    make(&other, "v", 8).unwrap();
    // SAFETY: the child only sleeps, until it is killed or its alarm ends it.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::pause();
            libc::_exit(0);
        }
        child
    };
    assert!(child > 0);
    let exists_after = [parent, other].map(|user| (drop(user), object.exists()).1);
    // SAFETY: the child is ours, and has not been waited for.
    unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, std::ptr::null_mut(), 0)) };
    assert_eq!(exists_after, [true, false]);
}

#[test]
fn ten_thousand_variables_fit_in_1024_descriptors() {
    let Some(job) = peer_job() else { return Peer::start(&new_job()).finish() };
    let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: the call only reads the limit, which binds this peer alone.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    let (maker, other) = (in_job(&job), in_job(&job));
    let variables: Vec<_> = (0..10_000).map(|index| make(&maker, &format!("v{index}"), 8).unwrap()).collect();
    let objects = [0, 9999].map(|index| object_of(&variables[index]));
    variables[9999].write(0, b"alive").unwrap();
    // Its first variable makes a manager reclaim whatever has no user.
    assert_eq!(&first_bytes(&make(&other, "v9999", 8).unwrap()), b"alive");
    assert!(objects[0].exists());
    drop(maker);
    assert_eq!(objects.each_ref().map(|object| object.exists()), [false, true]);
    drop(other);
    assert!(!objects[1].exists());
    hand_over();
}

#[test]
fn any_name_is_safe() {
    let (manager, long) = (in_job(&format!("../{}/é", new_job())), "x".repeat(4096));
    let names = ["", "/", "../../etc", "a/b", "a_b", "a\0b", "权重", &long, &long[1..]];
    for name in names {
        let variable = make(&manager, name, 1).unwrap();
        assert!(variable.is_new() && object_of(&variable).parent() == Some("/dev/shm".as_ref()));
        assert_eq!(manager.get_var_base_addr_and_size(name), variable.range());
    }
    assert!(make(&manager, &long, 1).unwrap_err().to_string().len() < 200);
}

#[test]
fn every_data_type_has_its_size_and_bad_shapes_have_none() {
    let bits = [
        32, 16, 8, 32, 8, 0, 16, 16, 32, 64, 64, 64, 8, 128, 8, 8, 64, 128, 8, 16, 32, 8, 16, 64, 128, 40,
        64, 16, 0, 4, 1, 2, 2, 32, 8, 8, 8, 8, 6, 6, 4, 4, 4, 0,
    ];
    for (value, bits) in (0..).zip(bits) {
        let bytes = TensorInfo::new("", &[3, 7], DataType(value)).bytes().ok();
        assert_eq!(bytes, (bits > 0).then(|| u64::div_ceil(21 * bits, 8)), "type {value}");
    }
    let bytes = |dims: &[i64]| TensorInfo::new("", dims, DataType::FLOAT).bytes().ok();
    assert_eq!(
        [&[][..], &[0, -1], &[-1, 0], &[1 << 61], &[1 << 32, 1 << 32]].map(bytes),
        [Some(4), Some(0), None, None, None]
    );
}

#[test]
fn copies_touch_their_own_bytes_and_no_others() {
    let manager = on_host();
    let (variable, mut model, mut random) =
        (make(&manager, "v", 1).unwrap(), [0; 64], fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let [written, read] =
            [(); 2].map(|()| Some(random.usize(..=64)).map(|end| random.usize(..=end)..end).unwrap());
        random.fill(&mut model[written.clone()]);
        variable.write(written.start as u64, &model[written]).unwrap();
        let mut seen = vec![0; read.len()];
        variable.read(read.start as u64, &mut seen).unwrap();
        assert_eq!(seen, model[read]);
    }
    assert!(variable.write(64, &[0]).is_err() && variable.read(u64::MAX, &mut [0]).is_err());
}

#[test]
fn more_than_dev_shm_holds_is_an_error_at_allocation() {
    let volume = rustix::fs::statvfs("/dev/shm").unwrap();
    if volume.f_blocks == 0 {
        return println!("skipped: /dev/shm has no limit");
    }
    let manager = on_host();
    let outcome = make(&manager, "v", (volume.f_blocks * volume.f_frsize) as i64);
    assert!(matches!(outcome, Err(Error::SharedMemoryFull { .. })), "{outcome:?}");
    let small = make(&manager, "v", MIB as i64).unwrap();
    // Every page is taken before it is touched.
    assert!(small.is_new() && fs::metadata(object_of(&small)).unwrap().blocks() * 512 > MIB);
}

#[test]
fn an_object_that_others_can_open_is_refused() {
    if !has_own_process() {
        return;
    }
    let job = new_job();
    let owner = in_job(&job);
    let object = object_of(&make(&owner, "v", 1).unwrap());
    fs::set_permissions(&object, fs::Permissions::from_mode(0o666)).unwrap();
    assert!(matches!(make(&in_job(&job), "v", 1), Err(Error::NotPrivate(_))));
    drop(owner);
    assert!(!object.exists());
}

#[test]
fn graph_engine_objects_are_attached_to_and_never_removed() {
    let (name, mut options) = (new_job(), VariableOptions::default());
    options.ge_name = true;
    let tensor = |elements| TensorInfo::new(&name, &[elements], DataType::FLOAT);
    assert!(matches!(on_host().attach_shared_memory(&name, options), Err(Error::UnknownVariable { .. })));
    let maker = on_host();
    let object = object_of(&maker.malloc_shared_memory(&tensor(8), options).unwrap());
    drop(maker);
    // As GraphEngine leaves it: filled, and with no lock.
    fs::write(&object, [7; 64]).unwrap();

    let manager = on_host();
    let mismatch = manager.malloc_shared_memory(&tensor(100), options);
    let seen = manager.attach_shared_memory(&name, options).map(|variable| first_bytes(&variable));
    drop(manager);
    fs::remove_file(&object).unwrap();
    assert!(object.to_str().unwrap().starts_with("/dev/shm/Ascend_"));
    assert!(matches!(mismatch, Err(Error::SizeMismatch { size: 64, .. })));
    assert_eq!(seen, Ok([7; 5]));
}

#[test]
fn a_pool_can_be_opened_while_a_free_waits_for_the_device() {
    let (sim, manager) = on_sim(GIB);
    make(&manager, "v", 4096).unwrap();
    let (allocator, opened) = (manager.mem_instance(HBM).unwrap(), Arc::new(OnceLock::new()));
    let outcome = Arc::clone(&opened);
    manager.runtime().unwrap().set_launch_hook(move |_, _| {
        outcome.get_or_init(|| allocator.malloc("workspace", 64, 0).and_then(|addr| allocator.free(addr, 0)));
        true
    });
    manager.free_shared_memory("v").unwrap();
    assert_eq!(opened.get(), Some(&Ok(())));
    manager.runtime().unwrap().set_launch_hook(|_, _| true);
    finish(&sim, manager);
}

#[test]
fn a_variable_whose_free_is_waiting_cannot_be_freed_again() {
    let (sim, manager) = on_sim(GIB);
    make(&manager, "v", 4096).unwrap();
    let (manager, inner) = (Arc::new(manager), Arc::new(OnceLock::new()));
    let (same, outcome) = (Arc::downgrade(&manager), Arc::clone(&inner));
    manager.runtime().unwrap().set_launch_hook(move |_, _| {
        same.upgrade().inspect(|manager| _ = outcome.set(manager.free_shared_memory("v")));
        true
    });
    manager.free_shared_memory("v").unwrap();
    assert_eq!(inner.get(), Some(&Err(Refusal::Busy.into())));
    finish(&sim, Arc::into_inner(manager).unwrap());
}

#[test]
fn a_device_reaches_a_variable_until_its_work_is_done() {
    let (sim, manager) = on_sim(GIB);
    let ((stream, kernels), variable) = (stream(&sim), make(&manager, "v", 4096).unwrap());
    let on_device = variable.device_addr().unwrap();
    assert_ne!(on_device, variable.range().unwrap().addr);
    kernels.fill(on_device, 4096, 0x0101_0101_0101_0101);
    kernels.sync();
    assert_eq!(first_bytes(&variable), [1; 5]);
    kernels.fill(on_device, 4096, 2);
    manager.free_shared_memory("v").unwrap();
    assert_eq!(variable.device_addr(), Err(Error::VariableFreed));
    drop(stream);
    finish(&sim, manager);
}

#[test]
fn a_chip_that_cannot_map_host_memory_says_so_and_takes_a_host_only_variable() {
    for profile in [Profile::Ascend310P, Profile::Old] {
        let sim = Sim::new(Machine::default().profile(profile));
        let (manager, mut options) = (started(sim_config(&sim)), VariableOptions::default());
        assert!(matches!(make(&manager, "v", 1), Err(Error::CannotRegister(_))));
        options.host_only = true;
        let variable =
            manager.malloc_shared_memory(&TensorInfo::new("v", &[], DataType::INT8), options).unwrap();
        assert!(variable.is_new() && matches!(refusal(variable.device_addr()), Refusal::Unsupported(_)));
        finish(&sim, manager);
    }
}
