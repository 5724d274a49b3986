//! A host pool costs what is used of it.

use std::time::Duration;

use couloir::internal::wait_until;
use couloir::{Buffer, Check, HostMemory, HugePages, Pool, Request};

use crate::child::is_emulated;
use crate::residence::{is_resident, mapping_has_flag};
use crate::{MIB, config, host};

fn open(memory: HostMemory, limit: Option<u64>) -> couloir::Result<Pool> {
    let mut config = config();
    (config.host_memory, config.limit) = (memory, limit);
    Pool::open(&config)
}

/// 64 blocks of 2 MiB, of each of which `touched` bytes are written before the next is made.
fn blocks(pool: &Pool, touched: u64) -> Vec<Buffer> {
    let make = |_| {
        let block = pool.buffer(2 * MIB).unwrap();
        // SAFETY: the block is ours, and that long.
        unsafe { (block.addr() as *mut u8).write_bytes(1, touched as usize) };
        block
    };
    (0..64).map(make).collect()
}

fn has_huge_pages() -> bool {
    !is_emulated() && std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists()
}

#[test]
fn huge_pages_are_earned_by_dense_use_unless_they_are_forced_or_refused() {
    if !has_huge_pages() {
        return println!("skipped: there are no huge pages here");
    }
    let huge = |choice, touched| {
        let pool = open(HostMemory::new().huge_pages(choice), None).unwrap();
        blocks(&pool, touched).iter().filter(|block| mapping_has_flag(block.addr(), "hg")).count()
    };
    assert_eq!(huge(HugePages::Auto, MIB / 16), 0);
    assert!(huge(HugePages::Auto, 2 * MIB) > 40);
    assert_eq!(huge(HugePages::Always, MIB / 16), 64);
    assert_eq!(huge(HugePages::Never, 2 * MIB), 0);
}

#[test]
fn a_block_that_is_poisoned_has_huge_pages_at_once_unless_they_are_refused() {
    if !has_huge_pages() {
        return println!("skipped: there are no huge pages here");
    }
    let is_huge = |choice, is_zeroed| {
        let mut config = config();
        (config.host_memory, config.check) = (HostMemory::new().huge_pages(choice), Some(Check::Blocks));
        let pool = Pool::open(&config).unwrap();
        let addr = if is_zeroed { pool.allocate_zeroed(16 * MIB) } else { pool.allocate(16 * MIB) }.unwrap();
        mapping_has_flag(addr + 8 * MIB, "hg")
    };
    assert!(is_huge(HugePages::Auto, false));
    assert!(!is_huge(HugePages::Auto, true));
    assert!(!is_huge(HugePages::Never, false));
}

#[test]
fn what_is_never_touched_is_held_but_not_resident() {
    let pool = host();
    let _sparse = blocks(&pool, MIB / 16);
    assert_eq!((pool.stats().held_bytes, pool.resident_bytes()), (128 * MIB, 4 * MIB));
}

#[test]
fn a_large_zeroed_block_is_not_written_to_the_second_time_either() {
    let pool = host();
    for _ in 0..3 {
        let addr = pool.allocate_zeroed(Request::new(64 * MIB)).unwrap();
        assert!(pool.resident_bytes() < MIB);
        // SAFETY: the block is ours, and that long.
        let bytes = unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, 64 * MIB as usize) };
        assert!(bytes[5 << 20..][..3 << 20].iter().all(|&byte| byte == 0));
        bytes[5 << 20..][..3 << 20].fill(1);
        pool.free(addr).unwrap();
    }
}

/// Every 16th of 1,024 filled blocks of 64 KiB, so that each page has two.
fn survivors(pool: &Pool) -> Vec<Buffer> {
    let mut all: Vec<_> = (0..1024).map(|_| pool.buffer(64 << 10).unwrap()).collect();
    all.iter_mut().for_each(|buffer| buffer.slice_mut().unwrap().fill(7));
    all.into_iter().step_by(16).collect()
}

fn are_intact(survivors: &mut [Buffer]) -> bool {
    survivors.iter_mut().all(|buffer| buffer.slice_mut().unwrap().iter().all(|&byte| byte == 7))
}

#[test]
fn a_trim_gives_back_the_free_os_pages_between_survivors() {
    let pool = host();
    let mut survivors = survivors(&pool);
    assert_eq!((pool.trim(0), pool.resident_bytes()), (Ok(0), 4 * MIB));
    assert!(are_intact(&mut survivors));
}

#[test]
fn a_quiet_pool_decays_to_what_is_live() {
    let pool = host();
    let mut survivors = survivors(&pool);
    drop(blocks(&pool, 2 * MIB));
    assert!(pool.decay_in_background(Duration::ZERO).is_err());
    pool.decay_in_background(Duration::from_millis(20)).unwrap();
    wait_until(Duration::from_secs(60), || (pool.resident_bytes() == 4 * MIB).then_some(())).unwrap();
    assert!(are_intact(&mut survivors));
}

#[test]
fn a_page_that_its_owner_locked_can_be_freed_and_trimmed() {
    let pool = host();
    let mut buffer = pool.buffer(4 * MIB).unwrap();
    buffer.slice_mut().unwrap().fill(1);
    // SAFETY: locking keeps the contents.
    assert_eq!(unsafe { libc::mlock(buffer.addr() as *const _, 4096) }, 0);
    drop(buffer);
    assert_eq!((pool.trim(0), pool.resident_bytes()), (Ok(4 * MIB), 0));
}

#[test]
#[cfg_attr(sanitized, ignore = "a sanitizer makes `mlock` do nothing")]
fn locked_memory_is_resident_from_the_start_and_stays_so() {
    let pool = open(HostMemory::new().locked(), Some(MIB)).unwrap();
    let addr = pool.buffer(MIB).unwrap().addr();
    assert!(pool.buffer(MIB + 1).is_err());
    assert_eq!(pool.trim(0), Ok(0));
    assert!(is_resident((addr + MIB / 2) as *mut u8));
    assert!(is_emulated() || mapping_has_flag(addr, "lo"));
}

#[test]
fn memory_that_the_system_lacks_is_refused_with_what_to_do() {
    let refusal = |memory, limit| open(memory, limit).err().unwrap().to_string();
    assert!(refusal(HostMemory::new().locked(), None).contains("need a limit"));
    assert!(refusal(HostMemory::new().hugetlb(), Some(1 << 45)).contains("vm.nr_hugepages"));
    for node in [1023, 1024, u32::MAX] {
        assert!(refusal(HostMemory::new().on_node(node), None).contains("NUMA node"));
    }
}

#[test]
fn a_pool_on_a_node_is_bound_to_it() {
    let Ok(pool) = open(HostMemory::new().on_node(0), None) else {
        return println!("skipped: this process may not bind memory");
    };
    let buffer = pool.buffer(MIB).unwrap();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let start = |line: &str| u64::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    assert!(maps.lines().rfind(|line| start(line) <= buffer.addr()).unwrap().contains(" bind:0"));
}
