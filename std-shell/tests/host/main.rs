//! The pool on real host memory.

#[path = "../../../tests/support/child.rs"]
mod child;
mod cost;
mod kernel;
mod profile;
#[path = "../../../tests/support/residence.rs"]
mod residence;
#[path = "../../../tests/support/seccomp.rs"]
mod seccomp;
mod sizes;

use child::alone;
use couloir::{BackendKind, Budget, Config, Contents, Error, Mode, Pool, Refusal, Request};

const MIB: u64 = 1 << 20;

fn config() -> Config {
    let mut config = Config::default();
    // Any test can be run under `COULOIR_CHECK`, though those that count bytes or calls then fail.
    config.check = Config::default().resolved().unwrap().check;
    (config.backend, config.use_env) = (Some(BackendKind::Host), false);
    config
}

fn host() -> Pool {
    Pool::open(&config()).unwrap()
}

#[test]
fn retired_memory_stays_held_and_is_not_handed_out() {
    let pool = host();
    let addr = pool.allocate(4 * MIB).unwrap();
    pool.retire_range(couloir::Range::new(addr + MIB, 1)).unwrap();
    pool.free(addr).unwrap();
    pool.trim(0).unwrap();
    assert_eq!((pool.stats().retired_bytes, pool.stats().held_bytes), (64, pool.properties().page_size));
    assert!(pool.allocate(4 * MIB).unwrap() > addr + MIB);
}

/// Allocates, fills, checks and frees blocks of many sizes, so that idle pages have to move.
fn churn(pool: &Pool, seed: u64, rounds: usize) {
    let (mut rng, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..rounds {
        let (size, align, mark) =
            (1 + (rng.u64(..16 * MIB) >> rng.u32(..6)), 1 << rng.u32(..14), rng.u8(1..));
        let mut buffer = pool.buffer(Request::new(size).align(align)).unwrap();
        assert_eq!(buffer.addr() % align.max(64), 0);
        buffer.slice_mut().unwrap().iter_mut().step_by(4000).for_each(|byte| *byte = mark);
        live.push((buffer, mark));
        if live.len() > 6 {
            let (buffer, mark) = live.swap_remove(rng.usize(..6));
            assert!(buffer.slice().unwrap().iter().step_by(4000).all(|&byte| byte == mark));
        }
    }
    pool.check().unwrap();
}

#[test]
fn threads_keep_their_contents_while_pages_move_and_others_map_memory() {
    let pool = host();
    std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|seed| {
            let pool = &pool;
            scope.spawn(move || churn(pool, seed, 150))
        });
        // A gap left by a move would be taken by one of these, and then be mapped over.
        while !threads.iter().all(|thread| thread.is_finished()) {
            let bytes = std::hint::black_box(vec![7_u8; 2 * MIB as usize]);
            assert!(!pool.owns(bytes.as_ptr() as u64) && bytes.iter().step_by(4000).all(|&byte| byte == 7));
        }
    });
    assert!(pool.stats().moves > 0 && pool.stats().live_blocks == 0);
}

#[test]
fn the_page_size_can_be_set() {
    for page_size in [64 << 10, 16 * MIB] {
        let mut config = config();
        config.page_size = Some(page_size);
        let pool = Pool::open(&config).unwrap();
        drop(pool.buffer(1).unwrap());
        assert_eq!(pool.stats().held_bytes, page_size);
        churn(&pool, 1, 40);
    }
    for page_size in [0, 512, 3 * MIB] {
        let mut config = config();
        config.page_size = Some(page_size);
        assert!(matches!(Pool::open(&config), Err(Error::Refused(Refusal::BadConfig(_)))), "{page_size}");
    }
}

#[test]
fn a_buffer_checks_its_bounds_and_cannot_be_freed_by_address() {
    let pool = host();
    let mut buffer = pool.buffer(10).unwrap();
    buffer.write(7, b"abc").unwrap();
    assert_eq!(
        buffer.write(8, b"abc").unwrap_err().to_string(),
        "3 bytes at offset 8 do not fit in a block of 10 bytes"
    );
    assert!(matches!(buffer.read(u64::MAX, &mut [0]), Err(Error::OutOfBounds { .. })));
    assert_eq!(pool.free(buffer.addr()), Err(Refusal::OwnedByHandle(buffer.addr()).into()));
    assert_eq!(pool.resize(buffer.addr(), 1), Err(Refusal::OwnedByHandle(buffer.addr()).into()));
    buffer.resize(5 * MIB).unwrap();
    assert_eq!(&buffer.slice().unwrap()[7..10], b"abc");
}

#[test]
fn borrowed_bytes_keep_the_pool_awake_and_a_closed_pool_lends_none() {
    let pool = host();
    let buffer = pool.buffer(MIB).unwrap();
    let bytes = buffer.slice().unwrap();
    assert_eq!(
        (pool.suspend(Contents::Save), pool.close()),
        (Err(Refusal::Pinned.into()), Err(Refusal::Pinned.into()))
    );
    drop(bytes);
    pool.suspend(Contents::Discard).unwrap();
    assert_eq!(buffer.slice().unwrap_err(), Refusal::Suspended.into());
    pool.close().unwrap();
    assert_eq!(buffer.slice().unwrap_err(), Refusal::Closed.into());
}

#[test]
fn a_suspend_saves_or_discards_the_contents() {
    for (contents, expected) in [(Contents::Save, 9), (Contents::Discard, 0)] {
        let pool = host();
        let mut buffers = Vec::from([100, 5 * MIB, 7 * MIB, 3 * MIB].map(|size| pool.buffer(size).unwrap()));
        buffers.iter_mut().for_each(|buffer| buffer.slice_mut().unwrap().fill(9));
        pool.suspend(contents).unwrap();
        assert_eq!((pool.stats().held_bytes, pool.suspend(contents)), (0, Err(Refusal::Suspended.into())));
        buffers.remove(2);
        pool.resume().unwrap();
        assert!(buffers.iter().all(|buffer| buffer.slice().unwrap().iter().all(|&byte| byte == expected)));
    }
}

#[test]
fn zeroed_blocks_are_zero_wherever_their_pages_came_from() {
    let pool = host();
    for seed in 0..8 {
        churn(&pool, seed, 8);
        let size = 1000 + seed * 9 * MIB;
        let (addr, mut bytes) = (pool.allocate_zeroed(size).unwrap(), vec![1; size as usize]);
        // SAFETY: nothing else knows the block.
        unsafe { pool.read(addr, &mut bytes) }.unwrap();
        assert!(bytes == vec![0; size as usize]);
        pool.free(addr).unwrap();
    }
}

#[test]
fn pools_that_share_a_budget_take_each_others_idle_pages() {
    let mut config = config();
    config.budget = Some(Budget::new(Some(20 * MIB)));
    let [first, second] = [(); 2].map(|()| Pool::open(&config).unwrap());
    let buffer = first.buffer(16 * MIB).unwrap();
    assert!(matches!(second.buffer(16 * MIB), Err(Error::OutOfMemory(_))));
    drop(buffer);
    let _buffer = second.buffer(16 * MIB).unwrap();
    config.limit = Some(MIB);
    assert!(matches!(Pool::open(&config), Err(Error::Refused(Refusal::BadConfig(_)))));
}

#[test]
fn settings_come_from_the_environment_unless_they_are_given() {
    alone(|| {
        // SAFETY: this process runs one test, on one thread.
        let set = |name, value| unsafe { std::env::set_var(name, value) };
        set("COULOIR_LIMIT", "1.5 GiB");
        set("COULOIR_MODE", " Steady");
        set("COULOIR_BACKEND", "");
        let pool = Pool::host().unwrap();
        assert_eq!((pool.budget().limit(), pool.mode()), (Some(1536 * MIB), Mode::Steady));
        assert_eq!((host().budget().limit(), host().mode()), (None, Mode::Tight));
        set("COULOIR_MODE", "fast");
        assert_eq!(Pool::host().unwrap_err().to_string(), "COULOIR_MODE=\"fast\": expected tight or steady");
    });
}

#[test]
fn a_host_pool_works_in_children_forked_while_other_threads_use_it() {
    let (pool, mut statuses) = (host(), Vec::new());
    let mut inherited = pool.buffer(4).unwrap();
    inherited.write(0, b"mine").unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| churn(&pool, 1, 200));
        while statuses.len() < 10 || statuses.len() < 100 && !other.is_finished() {
            let mut status = -1;
            // SAFETY: the child uses only the pool, and leaves without running anything else.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    let works =
                        pool.buffer(40 * MIB).and_then(|mut buffer| buffer.write(0, b"child")).is_ok();
                    libc::_exit(i32::from(
                        !(works && inherited.slice().is_ok_and(|bytes| &*bytes == b"mine")),
                    ));
                }
                libc::waitpid(child, &mut status, 0);
            }
            statuses.push(status);
        }
    });
    assert!(statuses.iter().all(|&status| status == 0), "{statuses:?}");
}

#[test]
fn each_setting_has_a_variable_that_gives_way_to_the_field() {
    let variables = [
        ("DEVICE", "3"),
        ("HEADROOM", "1GiB"),
        ("PAGE_SIZE", "4MiB"),
        ("LARGE_PAGES", "1"),
        ("IDLE_BUDGET", "0"),
        ("TIMEOUT", " 1.5 "),
        ("ALIGNMENT", "512"),
        ("TAIL_PADDING", "0"),
        ("UNDECLARED_USES", "yes"),
        ("NUMA_NODE", "0"),
        ("HUGETLB", "1"),
        ("LOCKED", "true"),
    ];
    if !child::in_child(|child| child.envs(variables.map(|(name, value)| (format!("COULOIR_{name}"), value))))
    {
        return;
    }
    let mut config = Config::default();
    config.alignment = Some(128);
    let read = config.resolved().unwrap();
    let sizes = [read.headroom, read.page_size, read.idle_budget, read.alignment];
    assert_eq!(sizes, [1 << 30, 4 * MIB, 0, 128].map(Some));
    assert_eq!((read.device, read.timeout.as_millis()), (Some(3), 1500));
    assert!(read.large_pages && read.undeclared_uses && !read.tail_padding);
    assert_eq!(read.host_memory, couloir::HostMemory::new().on_node(0).hugetlb().locked());
}
