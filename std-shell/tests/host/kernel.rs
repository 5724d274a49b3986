//! What the host backend does to the process, and how it copes with a kernel that allows less.

use couloir::backend::Capabilities;
use couloir::{Error, Pool, Shortage};

use crate::child::{alone, is_emulated};
use crate::residence::{addresses_in_use, is_resident, resident};
use crate::{MIB, churn, host};

fn can_move(pool: &Pool) -> bool {
    pool.properties().capabilities.contains(Capabilities::MOVE)
}

/// Makes the pool put used idle pages under a new block. Returns whether they arrived with their memory.
fn pages_arrive_resident(pool: &Pool) -> bool {
    let (mut first, _second) = (pool.buffer(32 * MIB).unwrap(), pool.buffer(2 * MIB).unwrap());
    first.slice_mut().unwrap().fill(1);
    let source = first.addr();
    drop(first);
    let third = pool.buffer(34 * MIB).unwrap();
    assert_eq!((pool.stats().moves, pool.stats().peak_held_bytes), (16, 36 * MIB));
    assert!(!is_resident(source as *mut u8), "the source is empty, and still mapped");
    is_resident(third.addr() as *mut u8)
}

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer's shadow memory counts as resident")]
fn a_trim_lowers_the_resident_size() {
    alone(|| {
        let pool = host();
        let mut buffer = pool.buffer(256 * MIB).unwrap();
        // An emulator's record of the reservation is resident from here on.
        let start = resident();
        buffer.slice_mut().unwrap().fill(1);
        drop(buffer);
        assert!(resident() as u64 > start as u64 + 250 * MIB);
        assert_eq!(pool.trim(0), Ok(256 * MIB));
        assert!((resident() as u64) < start as u64 + 8 * MIB);
    });
}

#[test]
fn a_moved_page_needs_no_new_fault() {
    let pool = host();
    assert_eq!(pages_arrive_resident(&pool), can_move(&pool));
}

#[test]
fn a_kernel_that_cannot_leave_the_source_mapped_drops_pages_instead() {
    alone(|| {
        // As before Linux 5.7.
        if !crate::seccomp::forbid(libc::SYS_mremap, Some(libc::MREMAP_DONTUNMAP as u32)) {
            return;
        }
        assert!(!can_move(&host()) && !pages_arrive_resident(&host()));
        churn(&host(), 1, 40);
    });
}

#[test]
fn moves_stop_well_short_of_the_most_mappings_a_process_may_have() {
    alone(|| {
        let most: usize =
            std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
        if most > 2_000_000 {
            return println!("skipped: vm.max_map_count is too high to reach");
        }
        let (page, flags) = (rustix::param::page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping is cut into pieces that cannot merge.
        unsafe {
            let base = libc::mmap(std::ptr::null_mut(), most * page, libc::PROT_NONE, flags, -1, 0);
            for piece in 0..most / 3 {
                assert_eq!(libc::mprotect(base.byte_add(2 * piece * page), page, libc::PROT_READ), 0);
            }
        }
        assert!(!pages_arrive_resident(&host()));
    });
}

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer needs more addresses than the cap leaves")]
fn a_capped_address_space_is_shared_with_the_rest_of_the_process_and_can_all_be_used() {
    alone(|| {
        if is_emulated() {
            return println!("skipped: an emulator ignores this limit, which would bind it too");
        }
        let cap = addresses_in_use() as u64 + 1024 * MIB;
        let limit = rustix::process::Rlimit { current: Some(cap), maximum: Some(cap) };
        rustix::process::setrlimit(rustix::process::Resource::As, limit).unwrap();
        let pool = host();
        churn(&pool, 1, 40);
        Vec::<u8>::new().try_reserve(600 * MIB as usize).unwrap();
        for size in [500 * MIB, 700 * MIB, 900 * MIB] {
            pool.buffer(size).unwrap().write(size - 1, b"x").unwrap();
        }
        assert!(
            matches!(pool.buffer(2048 * MIB), Err(Error::OutOfMemory(figures)) if figures.cause == Shortage::Addresses)
        );
    });
}

#[test]
fn more_than_the_machine_has_is_refused_rather_than_promised() {
    let pool = host();
    for size in [1 << 44, 1 << 60] {
        assert!(matches!(pool.buffer(size), Err(Error::OutOfMemory(_))));
    }
    assert_eq!((pool.stats().held_bytes, pool.stats().regions), (0, 0));
    pool.buffer(pool.largest_available()).unwrap();
}

#[test]
fn a_page_that_its_last_owner_split_in_two_is_still_replaced_safely() {
    let pool = host();
    let (mut first, _second) = (pool.buffer(4 * MIB).unwrap(), pool.buffer(2 * MIB).unwrap());
    first.slice_mut().unwrap().fill(1);
    // SAFETY: advice on the buffer's own memory, as an RDMA library gives it.
    assert_eq!(unsafe { libc::madvise(first.addr() as *mut _, 64 << 10, libc::MADV_DONTFORK) }, 0);
    drop(first);
    let mut third = pool.buffer(6 * MIB).unwrap();
    assert!(!is_resident(third.addr() as *mut u8), "the split page was dropped, not moved");
    third.slice_mut().unwrap().fill(2);
}

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer needs more addresses than the cap leaves")]
fn a_process_over_its_cap_on_addresses_gets_no_block_with_a_gap() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    alone(|| {
        if is_emulated() {
            return println!("skipped: an emulator ignores this limit, which would bind it too");
        }
        let pool = host();
        // This reserves the addresses, while it can.
        drop(pool.buffer(200 * MIB).unwrap());
        let (first, _second) = (pool.buffer(32 * MIB).unwrap(), pool.buffer(2 * MIB).unwrap());
        drop(first);
        // The tables are built now, while there is room for them.
        let (first, _third) = (pool.buffer(34 * MIB).unwrap(), pool.buffer(34 * MIB).unwrap());
        pool.trim(MIB).unwrap();
        drop(first);
        // Over its cap, a process loses the destination of a move, and cannot map it again.
        let before = getrlimit(Resource::As);
        setrlimit(Resource::As, Rlimit { current: Some(MIB), ..before }).unwrap();
        let larger = pool.buffer(80 * MIB);
        setrlimit(Resource::As, before).unwrap();
        let mut larger = larger.unwrap();
        larger.slice_mut().unwrap().fill(1);
        assert_eq!(larger.slice_mut().unwrap().last(), Some(&1));
    });
}

/// Stands in for a kernel that gives up a move after it has unmapped the destination.
#[cfg(all(target_env = "gnu", not(sanitized)))]
mod failed_moves {
    use std::ffi::c_int;
    use std::os::unix::process::ExitStatusExt;
    use std::sync::OnceLock;

    use rustix::process::{Resource, Rlimit, setrlimit};

    use super::{can_move, pages_arrive_resident};
    use crate::child::{alone, is_emulated, this_test};
    use crate::host;

    /// Once this is set, moves fail half way, and then call it.
    static AFTER_FAILURE: OnceLock<fn()> = OnceLock::new();

    #[unsafe(no_mangle)]
    unsafe extern "C" fn mremap(from: usize, old: usize, new: usize, flags: c_int, to: usize) -> isize {
        let is_move = flags & libc::MREMAP_FIXED != 0;
        let Some(after) = AFTER_FAILURE.get().filter(|_| is_move) else {
            // SAFETY: this is what the C library's own function does.
            return unsafe {
                libc::syscall(libc::SYS_mremap, from, old, new, flags, if is_move { to } else { 0 })
            } as isize;
        };
        // SAFETY: the caller has given up what is at the destination.
        unsafe { libc::munmap(to as *mut _, new) };
        after();
        -1
    }

    #[test]
    fn the_gap_is_filled() {
        alone(|| {
            let pool = host();
            AFTER_FAILURE.set(|| ()).unwrap();
            // Asking whether an unmapped page is resident would panic.
            assert!(!pages_arrive_resident(&pool));
        });
    }

    #[test]
    fn a_gap_that_cannot_be_filled_ends_the_process() {
        let pool = host();
        if is_emulated() || !can_move(&pool) {
            return println!("skipped: it needs moves, and a cap on addresses");
        }
        if std::env::var_os("CAP_AFTER_FAILURE").is_some() {
            const NOTHING: Rlimit = Rlimit { current: Some(0), maximum: Some(0) };
            setrlimit(Resource::Core, NOTHING).unwrap();
            AFTER_FAILURE.set(|| setrlimit(Resource::As, NOTHING).unwrap()).unwrap();
            pages_arrive_resident(&pool);
            return;
        }
        let output = this_test().env("CAP_AFTER_FAILURE", "1").output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&output.stderr).contains("will not map it again"));
    }
}

/// Stands between couloir and the C library, so that a registration can be refused or overtaken.
#[cfg(all(target_env = "gnu", not(sanitized)))]
mod fork_handlers {
    use std::ffi::{c_int, c_void};
    use std::sync::Mutex;

    use couloir::internal::Process;

    use crate::child::alone;

    type Handler = Option<unsafe extern "C" fn()>;

    /// Runs before the next registration, and gives its error or 0.
    static BEFORE_NEXT: Mutex<Option<fn() -> c_int>> = Mutex::new(None);

    unsafe extern "C" {
        fn __register_atfork(
            prepare: Handler,
            parent: Handler,
            child: Handler,
            library: *mut c_void,
        ) -> c_int;
    }

    #[unsafe(no_mangle)]
    unsafe extern "C" fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int {
        let before = BEFORE_NEXT.lock().unwrap().take();
        match before.map_or(0, |before| before()) {
            // SAFETY: this is what the C library's own function does.
            0 => unsafe { __register_atfork(prepare, parent, child, std::ptr::null_mut()) },
            error => error,
        }
    }

    fn a_fork_is_noticed() -> bool {
        let parent = Process::current();
        // SAFETY: the child reads a counter and exits. The alarm ends a fork that hangs.
        unsafe {
            libc::alarm(60);
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::_exit(i32::from(!parent.has_forked()));
            }
            libc::waitpid(child, &mut status, 0) == child && status == 0
        }
    }

    #[test]
    fn a_refused_registration_is_made_again() {
        alone(|| {
            *BEFORE_NEXT.lock().unwrap() = Some(|| libc::ENOMEM);
            Process::current();
            assert!(BEFORE_NEXT.lock().unwrap().is_none() && a_fork_is_noticed());
        });
    }

    #[test]
    fn a_thread_that_overtakes_the_first_registration_has_its_fork_noticed() {
        alone(|| {
            *BEFORE_NEXT.lock().unwrap() = Some(|| {
                assert!(std::thread::spawn(a_fork_is_noticed).join().unwrap());
                0
            });
            Process::current();
            assert!(BEFORE_NEXT.lock().unwrap().is_none() && a_fork_is_noticed());
        });
    }
}
