//! Bad input gets a named error and changes nothing.

use couloir_core::{
    After, Block, EventKind, LentTables, MemoryKind, Mode, Pool, PoolConfig, Range, Refusal, Request,
    Standalone,
};

use super::device::Device;
use super::rig::{A, B, Family, GIB, MIB, PAGE, Rig};

#[test]
fn bad_requests_are_refused() {
    let rig = Rig::paged(Mode::Steady, Some(GIB));
    for _cold_then_warm in 0..2 {
        assert_eq!(rig.try_allocate(0), Err(Refusal::ZeroSize.into()));
        assert_eq!(rig.try_allocate(u64::MAX), Err(Refusal::TooLarge(u64::MAX).into()));
        for align in [0, 3, 48, 3 * PAGE] {
            assert_eq!(
                rig.try_allocate(Request::new(1).align(align)),
                Err(Refusal::BadAlignment(align).into())
            );
        }
        rig.shortage(u64::MAX - 2 * PAGE);
        rig.shortage(Request::new(1 << 63).align(1 << 63));
        rig.free(rig.allocate(1));
    }
    rig.finish();
}

#[test]
fn double_foreign_and_interior_frees_are_told_apart() {
    let rig = Rig::paged(Mode::Steady, None);
    let [listed, freed] = [(); 2].map(|()| rig.allocate(Request::new(MIB).addressed(true)));
    let owned = rig.allocate(MIB);
    rig.free(freed);
    let free = |addr| rig.pool.free_address(addr, After::OwnStream).unwrap_err();
    assert_eq!(free(freed.addr()), Refusal::NotAllocated(freed.addr()));
    assert_eq!(
        free(listed.addr() + 64),
        Refusal::InteriorAddress { addr: listed.addr() + 64, block: listed.addr() }
    );
    assert_eq!(free(owned.addr()), Refusal::OwnedByHandle(owned.addr()));
    assert_eq!((free(0), free(u64::MAX)), (Refusal::ForeignAddress(0), Refusal::ForeignAddress(u64::MAX)));

    rig.pool.pin(listed).unwrap();
    assert_eq!([free(listed.addr()), free(listed.addr())], [Refusal::Pinned; 2]);
    rig.pool.unpin(listed).unwrap();

    assert_eq!(rig.allocate(Request::new(MIB)).addr(), freed.addr());
    for stale in [
        freed,
        Block::from_parts(owned.addr(), u64::MAX),
        Block::from_parts(0, 0),
        Block::from_parts(5, owned.id()),
    ] {
        assert_eq!(rig.pool.free(stale), Err(Refusal::StaleHandle(stale.addr())));
    }
    assert_eq!(rig.pool.stats().live_blocks, 3);
    let reborn = rig.pool.block_containing(freed.addr()).unwrap().block;
    assert_eq!([freed, reborn].map(|block| Block::from_parts(block.addr(), block.id())), [freed, reborn]);
    rig.finish();
}

#[test]
fn a_pinned_block_stays_until_its_last_pin_goes() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, A);
    rig.share(block, B);
    (0..2).for_each(|_| rig.pool.pin(block).unwrap());
    for _ in 0..2 {
        assert_eq!(rig.pool.free(block), Err(Refusal::Pinned));
        assert_eq!(rig.pool.resize(block, 1), Err(Refusal::Pinned.into()));
        assert_eq!(rig.pool.close(), Err(Refusal::Pinned.into()));
        rig.pool.unpin(block).unwrap();
    }
    assert_eq!(rig.pool.unpin(block), Err(Refusal::NotPinned));
    rig.free(block);
    assert_ne!(rig.busy(MIB, A).addr(), block.addr(), "unpinning must not drop the use on B");
}

#[test]
fn a_closed_pool_holds_nothing_and_refuses_everything() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, A);
    rig.disown(block);
    rig.pool.close().unwrap();
    rig.device.machine().assert_empty();
    assert_eq!(
        (rig.pool.free(block), rig.try_allocate(1)),
        (Err(Refusal::Closed), Err(Refusal::Closed.into()))
    );
    assert_eq!((rig.pool.close(), rig.held(), rig.pool.walk(0, &mut []).extents), (Ok(()), 0, 0));
}

#[test]
fn bad_settings_are_refused_at_first_use() {
    for page_size in [0, MIB, 3 * MIB, 1 << 63] {
        let mut config = PoolConfig::new(Mode::Steady);
        config.page_size = Some(page_size);
        let rig = Rig::on(&Device::new(MemoryKind::Pages, GIB), config, &Family::new(None));
        let refusal = rig.pool.start().unwrap_err();
        assert!(matches!(refusal, Refusal::BadConfig(_)) && rig.try_allocate(1) == Err(refusal.into()));
    }
}

#[test]
fn full_tables_refuse_allocations_and_never_a_free() {
    type Lock = spin::mutex::SpinMutex<()>;
    for bytes in (64..24_000).step_by(499) {
        let tables: &LentTables<Lock> = Box::leak(Box::default());
        tables.lend(Box::leak(Box::new_uninit_slice(bytes))).unwrap();
        let device = Device::new(MemoryKind::Pages, u64::MAX);
        let pool =
            Pool::new(device.clone(), Standalone::<Lock>::new(None), PoolConfig::new(Mode::Tight), tables);
        let mut blocks = Vec::new();
        let refusal = loop {
            match pool.allocate(Request::new(3 * MIB).on(A).addressed(true)) {
                Ok(block) => blocks.push(block),
                Err(error) => break error,
            }
        };
        assert_eq!(refusal, Refusal::TablesFull.into());
        blocks
            .iter()
            .for_each(|block| assert_eq!(pool.block_containing(block.addr() + 1).unwrap().block, *block));
        for &block in blocks.iter().step_by(2).chain(blocks.iter().skip(1).step_by(2)) {
            pool.free(block).unwrap();
            pool.check().unwrap();
        }
        drop(pool);
        device.machine().assert_empty();
        assert_eq!(tables.used(), 0);
    }
}

#[test]
fn only_a_fixed_pool_takes_ranges_and_only_within_its_limit() {
    assert!(matches!(
        Rig::paged(Mode::Steady, None).pool.add_range(Range::new(0, MIB)),
        Err(Refusal::Unsupported(_))
    ));
    let rig = Rig::new(MemoryKind::Fixed, Mode::Steady, Some(2 * MIB));
    rig.pool.add_range(Range::new(0, MIB)).unwrap();
    assert_eq!(rig.pool.add_range(Range::new(64, MIB)), Err(Refusal::BadRange(Range::new(64, MIB))));
    assert!(matches!(rig.pool.add_range(Range::new(GIB, MIB + 1)), Err(Refusal::BadConfig(_))));
    rig.pool.add_range(Range::new(u64::MAX - MIB + 1, MIB)).unwrap();
    assert_eq!(rig.allocate(MIB - 64).addr(), u64::MAX - MIB + 1);
}

#[test]
fn an_observer_hears_of_what_succeeded_in_order() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.free(rig.allocate(5));
    let first = rig.pool.observe(true);
    let block = rig.allocate(Request::new(7).on(A));
    let addr = block.addr();
    rig.pool.resize(block, 999).unwrap();
    rig.pool.use_on(block, B).unwrap();
    rig.free(block);
    rig.pool.free(block).unwrap_err();
    rig.pool.all_streams_finished();
    assert_eq!(rig.pool.observe(false), first + 5);
    rig.free(rig.allocate(5));
    let expected = [
        EventKind::Allocated { addr, size: 7, stream: Some(A) },
        EventKind::Resized { addr, size: 999 },
        EventKind::Used { addr, stream: B },
        EventKind::Freed { addr },
        EventKind::AllFinished,
    ];
    let events = rig.pool.platform().events.lock().unwrap();
    assert!(events.iter().map(|event| (event.sequence, event.kind)).eq((first..).zip(expected)));
}
