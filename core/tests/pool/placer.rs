//! Placement alone.

use std::collections::BTreeMap;

use couloir_core::{Block, ExtentKind, LentTables, Placer, Range, Refusal, Spin};

use super::rig::{GIB, MIB, SystemTables};

fn placer(unit: u64, range: Range) -> Placer {
    let mut placer = Placer::new(unit, &SystemTables);
    placer.add_range(range).unwrap();
    placer
}

#[test]
fn random_sizes_and_alignments_leave_the_range_whole() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let unit = 1 << rng.u32(..10);
        let range = Range::new(rng.u64(..1 << 20) * unit, 64 * MIB);
        let mut placer = placer(unit, range);
        let mut live: BTreeMap<u64, (Block, u64)> = BTreeMap::new();
        for step in 0..2000 {
            let probe = range.addr + rng.u64(..range.len);
            let below = live.range(..=probe).next_back().map(|(_, &entry)| entry);
            let (size, align) = (1 + (rng.u64(..4 * MIB) >> rng.u32(..20)), 1 << rng.u32(..=21));
            let placed = match (rng.u8(..10), below) {
                (0..2, Some((block, _))) => placer.free(live.remove(&block.addr()).unwrap().0).map(|()| None),
                (2..4, Some((block, _))) => {
                    placer.free_address(live.remove(&block.addr()).unwrap().0.addr()).map(|()| None)
                }
                (4, Some((block, _))) => {
                    placer.resize(block, size).map(|()| live.remove(&block.addr()).map(|_| (block, 1)))
                }
                (5, _) if seed % 2 == 0 => {
                    let around =
                        below.filter(|(block, size)| probe < block.addr() + size.next_multiple_of(unit));
                    assert_eq!(placer.block_containing(probe), around.map(|(block, _)| block));
                    Ok(None)
                }
                (6, _) if placer.largest_available() > 0 => {
                    let largest = placer.allocate(placer.largest_available(), 1).unwrap();
                    placer.free(largest).map(|()| None)
                }
                _ => placer.allocate_addressed(size, align).map(|block| Some((block, align))),
            };
            if let Some((block, align)) =
                placed.or_else(|refusal| (refusal == Refusal::NoRoom).then_some(None).ok_or(refusal)).unwrap()
            {
                let before = live.range(..block.addr() + size).next_back();
                assert!(
                    before.is_none_or(|(addr, (_, size))| addr + size <= block.addr()),
                    "overlap, seed {seed}"
                );
                assert!(block.addr() % align.max(unit) == 0 && range.covers(Range::new(block.addr(), size)));
                live.insert(block.addr(), (block, size));
            }
            if step % 50 == 0 {
                placer.check().unwrap();
                assert_eq!(
                    placer.used(),
                    live.values().map(|(_, size)| size.next_multiple_of(unit)).sum::<u64>()
                );
            }
        }
        live.into_values().for_each(|(block, _)| placer.free(block).unwrap());
        assert_eq!(placer.allocate(range.len, 1).unwrap().addr(), range.addr);
    }
}

#[test]
fn a_block_finds_the_hole_that_its_twin_left() {
    let mut placer = placer(512, Range::new(0, GIB));
    let size = 10 * MIB + 512;
    let (twin, _neighbour) = (placer.allocate(size, 1).unwrap(), placer.allocate(1, 1).unwrap());
    placer.free(twin).unwrap();
    assert_eq!(placer.allocate(size, 1).unwrap().addr(), twin.addr());
}

#[test]
fn sizes_around_powers_of_two_neither_overlap_nor_wrap_at_the_top_of_the_address_space() {
    let start = u64::MAX - (1 << 40) + 1;
    let mut placer = placer(1, Range::new(start, 1 << 40));
    let mut next = start;
    for size in
        [24, 31, 32, 36].into_iter().flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1])
    {
        assert_eq!(placer.allocate(size, 1).unwrap().addr(), next);
        next += size;
    }
    assert_eq!(placer.allocate(1, 1 << 41), Err(Refusal::NoRoom));
    assert_eq!(placer.largest_available(), u64::MAX - next);
    assert_eq!(placer.allocate(u64::MAX - next + 1, 1), Err(Refusal::NoRoom));
    assert_eq!(placer.allocate(u64::MAX - next, 1).unwrap().addr(), next);
    placer.check().unwrap();
}

#[test]
fn ranges_that_wrap_overlap_or_hold_nothing_are_refused() {
    let mut placer = placer(64, Range::new(4096, 4096));
    for range in [(u64::MAX - 127, 256), (0, 4160), (8128, 640), (5000, 640), (0, 1 << 20), (1, 126), (0, 0)]
    {
        let range = Range::new(range.0, range.1);
        assert_eq!(placer.add_range(range), Err(Refusal::BadRange(range)));
    }
    placer.add_range(Range::new(0, 4096)).unwrap();
    assert_eq!((placer.capacity(), placer.largest_available()), (8192, 4096));
}

/// A full placer but for holes of these lengths, in this order and one unit apart. Returns their addresses too.
fn with_holes(lengths: &[u64], freed_in_order: impl Iterator<Item = usize>) -> (Placer, Vec<u64>) {
    let mut placer = placer(1, Range::new(0, lengths.iter().map(|len| len + 1).sum()));
    let holes: Vec<_> =
        lengths.iter().map(|&len| [len, 1].map(|len| placer.allocate(len, 1).unwrap())[0]).collect();
    freed_in_order.for_each(|index| placer.free(holes[index]).unwrap());
    (placer, holes.iter().map(|hole| hole.addr()).collect())
}

#[test]
fn the_smallest_hole_that_fits_is_taken_and_the_lowest_of_equals() {
    // The first four share a class, the next two another, and the last is far above.
    let lengths = [1040, 1030, 1025, 1030, 1100, 1090, 9000];
    for seed in 0..20 {
        for (size, expected) in [(1, 2), (1025, 2), (1026, 1), (1031, 0), (1041, 5), (1091, 4), (1101, 6)] {
            let mut order: Vec<_> = (0..lengths.len()).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut order);
            let (mut placer, holes) = with_holes(&lengths, order.into_iter());
            assert_eq!(placer.largest_available(), 9000);
            assert_eq!(placer.allocate(size, 1).unwrap().addr(), holes[expected], "{size} bytes");
        }
    }
}

#[test]
fn an_aligned_block_takes_a_hole_that_just_holds_it_however_many_smaller_ones_do_not() {
    let mut lengths = vec![1 << 20];
    // Each of these is in a class of its own, and none reaches a multiple of the alignment.
    lengths.extend((0..12).map(|class| 100 + 10 * class));
    let taken: u64 = lengths[1..].iter().map(|len| len + 1).sum();
    lengths.extend([(1 << 20) - taken - 1, (1 << 20) - 1 + 100]);
    let (mut placer, holes) = with_holes(&lengths, (1..13).chain([14]));
    assert_eq!(holes[14] % (1 << 20), 1);
    assert_eq!(placer.allocate(101, 1 << 20), Err(Refusal::NoRoom));
    assert_eq!(placer.allocate(100, 1 << 20).unwrap().addr(), 3 << 20);
}

#[test]
fn a_block_grows_to_the_end_of_the_hole_after_it_and_no_further() {
    let mut placer = placer(64, Range::new(0, 640));
    let [block, gap, last] = [128, 192, 320].map(|size| placer.allocate(size, 1).unwrap());
    assert_eq!(placer.resize(block, 129), Err(Refusal::NoRoom));
    placer.free(gap).unwrap();
    assert_eq!(placer.resize(block, 321), Err(Refusal::NoRoom));
    for (size, len) in [(128, 128), (129, 192), (320, 320), (1, 64)] {
        placer.resize(block, size).unwrap();
        assert_eq!((placer.size_of(block), placer.used(), placer.peak_used()), (Ok(len), len + 320, 640));
        placer.check().unwrap();
    }
    let listed = placer.allocate_addressed(1, 1).unwrap();
    assert_eq!([listed, last].map(|block| placer.block_at(block.addr())), [Some(listed), None]);
    let walked = placer.walk().map(|extent| match extent.kind {
        ExtentKind::Live(info) => (extent.range.len, if info.addressed { "listed" } else { "owned" }),
        kind => (extent.range.len, if kind == ExtentKind::Region { "region" } else { "hole" }),
    });
    assert!(walked.eq([(640, "region"), (64, "owned"), (64, "listed"), (192, "hole"), (320, "owned")]));
}

#[test]
fn full_tables_still_serve_what_needs_no_record() {
    let tables: &LentTables<Spin> = Box::leak(Box::default());
    tables.lend(Box::leak(Box::new_uninit_slice(4096))).unwrap();
    let mut placer = Placer::new(64, tables);
    placer.add_range(Range::new(0, MIB)).unwrap();
    let last = std::iter::from_fn(|| placer.allocate(64, 1).ok()).last().unwrap();
    assert_eq!((placer.allocate(64, 1), placer.resize(last, 64)), (Err(Refusal::TablesFull), Ok(())));
    let _rest = placer.allocate(placer.largest_available(), 64).unwrap();
    assert_eq!(placer.used(), MIB);
}
