//! Retiring bad memory.

use couloir_core::{Error, ExtentKind, LentTables, Mode, Placer, Range, Refusal, Request, Spin};

use super::rig::{A, B, MIB, MODES, PAGE, Rig, SystemTables};

fn retired_extents(rig: &Rig) -> Vec<Range> {
    rig.extents().into_iter().filter(|it| it.kind == ExtentKind::Retired).map(|it| it.range).collect()
}

fn retired_and_retiring(rig: &Rig) -> (u64, u64) {
    (rig.pool.stats().retired_bytes, rig.pool.stats().retiring_bytes)
}

#[test]
fn what_is_free_goes_at_once_and_what_a_block_has_goes_at_its_free() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, A);
    let end = block.addr() + MIB;
    rig.retire(Range::new(end - 100, 200)).unwrap();
    assert_eq!((retired_and_retiring(&rig), retired_extents(&rig)), ((128, 128), vec![Range::new(end, 128)]));
    assert_eq!(rig.pool.resize(block, MIB + 1), Err(Error::Refused(Refusal::NoRoom)));
    rig.free(block);
    assert_eq!(
        (retired_and_retiring(&rig), retired_extents(&rig)),
        ((256, 0), vec![Range::new(end - 128, 256)])
    );
    assert_eq!(rig.try_allocate(Request::new(MIB).on(A).at(block.addr())), Err(Refusal::NoRoom.into()));
    assert_eq!(rig.allocate(Request::new(MIB - 128).on(B).at(block.addr())).addr(), block.addr());
    rig.finish();
}

/// The device panics if the page is unmapped or moved.
#[test]
fn a_bad_page_stays_through_trims_moves_and_suspends() {
    for mode in MODES {
        let rig = Rig::paged(mode, Some(8 * PAGE));
        let block = rig.allocate(8 * PAGE);
        rig.retire(Range::new(block.addr() + 3 * PAGE + 4096, 1)).unwrap();
        rig.free(block);
        rig.free(rig.allocate(7 * PAGE));
        assert!(matches!(rig.try_allocate(8 * PAGE), Err(Error::OutOfMemory(_))));
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.held(), PAGE);

        let block = rig.allocate(5 * PAGE);
        rig.disown(block);
        rig.pool.suspend(|| Ok(())).unwrap();
        assert_eq!((rig.held(), rig.pool.check()), (PAGE, Ok(())));
        assert_eq!(rig.pool.retire_range(Range::new(block.addr(), 1)), Err(Refusal::Suspended));
        rig.pool.resume(|| Ok(())).unwrap();
        assert!(rig.device.machine().is_backed(block.addr(), block.addr() + 5 * PAGE));
        rig.finish();
    }
}

#[test]
fn an_address_in_a_stitched_block_retires_the_memory_at_its_home() {
    let rig = Rig::stitching(Some(4 * PAGE));
    let blocks = [(); 4].map(|()| rig.allocate(PAGE));
    [0, 2].into_iter().for_each(|index| rig.free(blocks[index]));
    let stitched = rig.allocate(2 * PAGE);
    assert!(rig.pool.stats().view_bytes > 0);
    rig.retire(Range::new(stitched.addr() + PAGE - 64, 128)).unwrap();
    rig.free(stitched);
    let homes = retired_extents(&rig);
    let is_in = |home: &Range, index: usize| Range::new(blocks[index].addr(), PAGE).covers(*home);
    assert!(homes.len() == 2 && is_in(&homes[0], 0) && is_in(&homes[1], 2), "{homes:x?}");
    assert!(matches!(rig.try_allocate(2 * PAGE), Err(Error::OutOfMemory(_))));
    rig.finish();
}

#[test]
fn what_has_no_memory_or_is_in_transit_is_refused() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.allocate(PAGE);
    let (addr, pool) = (block.addr(), rig.pool.clone());
    assert_eq!(pool.retire_range(Range::new(8, 8)), Err(Refusal::ForeignAddress(8)));
    assert_eq!(pool.retire_range(Range::new(addr, PAGE + 1)), Err(Refusal::NotBacked(addr + PAGE)));
    for range in [0, 1 << 40, u64::MAX].map(|len| Range::new(addr + 1, len)) {
        assert_eq!(pool.retire_range(range), Err(Refusal::BadRange(range)));
    }
    rig.free(block);
    rig.device.machine().hook = Some(std::sync::Arc::new(move |call| {
        assert!(call != "unmap" || pool.retire_range(Range::new(addr, 1)) == Err(Refusal::Busy));
    }));
    assert_eq!(rig.pool.trim(0), Ok(PAGE));
    rig.device.machine().hook = None;
    assert_eq!(retired_and_retiring(&rig), (0, 0));
    rig.finish();
}

#[test]
fn a_free_that_retires_needs_no_table_memory() {
    let tables: &LentTables<Spin> = Box::leak(Box::default());
    tables.lend(Box::leak(Box::new_uninit_slice(8192))).unwrap();
    let mut placer = Placer::new(64, tables);
    placer.add_range(Range::new(0, MIB)).unwrap();
    let block = placer.allocate(4096, 1).unwrap();
    (1..4).for_each(|index| placer.retire_range(Range::new(1024 * index, 64)).unwrap());
    while placer.allocate(64, 1).is_ok() {}
    assert_eq!(placer.retire_range(Range::new(MIB / 2, 1)), Err(Refusal::TablesFull));
    placer.free(block).unwrap();
    assert_eq!((placer.retired(), placer.retiring(), placer.check()), (192, 0, Ok(())));
}

#[test]
fn a_placer_never_hands_out_a_retired_unit_across_restarts() {
    const UNITS: usize = 2048;
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut placer = Placer::new(1, &SystemTables);
        [0, 1024].into_iter().for_each(|addr| placer.add_range(Range::new(addr, 1024)).unwrap());
        let (mut is_bad, mut is_used, mut live) = ([false; UNITS], [false; UNITS], Vec::<Range>::new());
        let span = |range: Range| range.addr as usize..range.end() as usize;
        for _ in 0..600 {
            let (size, index) = (rng.u64(1..80), rng.usize(..live.len().max(1)));
            let mut given = Range::default();
            match (rng.u8(..20), live.get(index).copied()) {
                (0, _) => {
                    let range = Range::new(1024 * rng.u64(..2) + rng.u64(..=1024 - 20), rng.u64(1..=20));
                    placer.retire_range(range).unwrap();
                    is_bad[span(range)].fill(true);
                }
                (1, _) => {
                    let mut list = vec![0; 1 << 16];
                    placer.save(&mut list).unwrap();
                    placer = Placer::new(1, &SystemTables);
                    placer.restore(&couloir_core::Inventory::new(&list).unwrap()).unwrap();
                }
                (2..9, Some(block)) => {
                    placer.free_address(live.swap_remove(index).addr).unwrap();
                    is_used[span(block)].fill(false);
                }
                (9..12, Some(block)) if placer.resize(placer.block_at(block.addr).unwrap(), size).is_ok() => {
                    is_used[span(Range::between(block.addr + size, block.end()))].fill(false);
                    (live[index].len, given) = (size, Range::between(block.end(), block.addr + size));
                }
                _ => {
                    let Ok(block) = placer.allocate_addressed(size, 1 << rng.u32(..4)) else { continue };
                    given = Range::new(block.addr(), size);
                    live.push(given);
                }
            }
            assert!(span(given).all(|unit| !is_bad[unit] && !is_used[unit]), "seed {seed}");
            is_used[span(given)].fill(true);
            placer.check().unwrap();
            let mut shown = [false; UNITS];
            placer
                .walk()
                .filter(|it| it.kind == ExtentKind::Retired)
                .for_each(|it| shown[span(it.range)].fill(true));
            assert!((0..UNITS).all(|unit| shown[unit] == (is_bad[unit] && !is_used[unit])), "seed {seed}");
            let count =
                |used| (0..UNITS).filter(|&unit| is_bad[unit] && is_used[unit] == used).count() as u64;
            assert_eq!((placer.retired(), placer.retiring()), (count(false), count(true)));
            assert_eq!((placer.used(), placer.capacity()), (live.iter().map(|block| block.len).sum(), 2048));
        }
    }
}
