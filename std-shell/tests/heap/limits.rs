//! A limit and a node that come from the environment or from a call.

use std::alloc::GlobalAlloc;

use couloir::HostHeap;

use crate::child::{in_child, test_named};
use crate::{Block, HEAP, MIB, layout};

#[test]
fn the_variable_bounds_a_heap_that_has_no_limit_of_its_own_until_a_call_changes_that() {
    if in_child(|child| child.env("COULOIR_LIMIT", "100m")) {
        assert_eq!((HEAP.limit(), HostHeap::with_limit(MIB).limit()), (Some(100 * MIB), Some(MIB)));
        let fits = |size| Block::new(&HEAP, size).is_some();
        assert!(fits(90 * MIB) && !fits(101 * MIB));
        HEAP.set_limit(Some(20 * MIB)).unwrap();
        assert!(HEAP.stats().held_bytes <= 20 * MIB && fits(10 * MIB) && !fits(21 * MIB));
        HEAP.set_limit(None).unwrap();
        assert!(fits(300 * MIB));
    }
}

#[test]
#[ignore = "the next test runs it"]
fn program() {
    (0..5).for_each(|_| drop(Block::new(&HEAP, 200 * MIB)));
}

#[test]
fn reaching_the_limit_is_said_with_the_figures_and_so_is_a_bad_variable() {
    let said = |variables: &[(&str, &str)]| {
        String::from_utf8(
            test_named("limits::program").envs(variables.iter().copied()).output().unwrap().stderr,
        )
        .unwrap()
    };
    let refusals = said(&[("COULOIR_LIMIT", "64 MiB")]);
    assert!(
        refusals.starts_with("couloir: the heap's limit of 64.00 MiB is reached: 200.00 MiB was refused"),
        "{refusals}"
    );
    assert_eq!(refusals.lines().count(), 3);
    assert_eq!(said(&[("COULOIR_LIMIT", "64 MiB"), ("COULOIR_LOG", "off")]), "");
    assert!(said(&[("COULOIR_LIMIT", "0.8")]).contains("COULOIR_LIMIT is ignored: a fraction needs a unit"));
    assert!(said(&[("COULOIR_NUMA_NODE", "1000")]).contains("COULOIR_NUMA_NODE is ignored"));
}

#[test]
fn a_block_grows_where_the_limit_has_no_room_for_both_sizes() {
    for limit in [16 * MIB, 256 * MIB] {
        let heap = HostHeap::with_limit(limit);
        let (mut block, _neighbour) =
            (Block::filled(&heap, limit / 2 + 12_345), Block::filled(&heap, limit / 256));
        let kept = block.2.size();
        for size in [limit / 8 * 5, limit / 8 * 7, limit / 4 * 3] {
            // SAFETY: the block is live, with that layout.
            let moved = unsafe { heap.realloc(block.1.as_ptr(), block.2, size) };
            (block.1, block.2) = (std::ptr::NonNull::new(moved).unwrap(), layout(size));
        }
        // SAFETY: the block has kept that many bytes.
        assert!(unsafe { std::slice::from_raw_parts(block.1.as_ptr(), kept) }.iter().all(|&byte| byte == 7));
        assert!(Block::new(&heap, limit / 4).is_none() && heap.stats().peak_held_bytes <= limit);
        drop(block);
        assert!(Block::new(&heap, limit / 8 * 7).is_some());
    }
}

#[test]
fn a_node_is_refused_unless_memory_can_be_bound_to_it() {
    let heap = HostHeap::new();
    assert!(heap.set_numa_node(1000).is_err() && Block::new(&heap, MIB).is_some());
    if heap.set_numa_node(0).is_err() {
        return println!("skipped: no NUMA here");
    }
    let block = Block::filled(&heap, 8 * MIB);
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let start = |line: &str| usize::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap();
    let line = maps.lines().rfind(|line| start(line) <= block.1.addr().get()).unwrap();
    assert!(line.contains("bind:0"), "{line}");
}

#[test]
fn writing_the_profile_spoils_no_block_and_sampling_refuses_none() {
    let folder = tempfile::tempdir().unwrap();
    if in_child(|child| child.env("COULOIR_PROFILE", folder.path().join("heap.pb"))) {
        let mut live: Vec<Vec<u8>> = Vec::new();
        for round in 0..300_usize {
            live.extend((0..200).map(|index| vec![index as u8; 1 + (round * 200 + index) * 37 % 3000]));
            couloir::write_profile(folder.path().join("now.pb")).unwrap();
            assert!(
                live.iter()
                    .zip((0..200).cycle())
                    .all(|(block, byte)| block.iter().all(|&found| found == byte))
            );
            live.truncate(if round % 8 == 0 { 0 } else { usize::MAX });
        }

        let heap = HostHeap::with_limit(8 * MIB);
        let mut full: Vec<_> = std::iter::from_fn(|| Block::new(&heap, 1000)).collect();
        full.swap_remove(100);
        assert!((0..10_000).all(|_| Block::new(&heap, 1000).is_some()));
    }
}
