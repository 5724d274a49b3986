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
