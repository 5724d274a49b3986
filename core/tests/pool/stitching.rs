//! Stitched blocks, the views that are kept for them, and pages of several lengths.

use couloir_core::{After, Block, Extent, ExtentKind, Mode, PoolConfig, Range, Refusal, Request, Stats};

use super::device::Device;
use super::rig::{A, B, Family, GIB, MIB, MODES, PAGE, Rig};

/// Leaves `holes` holes of two pages with work queued on `A`, and returns the blocks between them.
fn fragment(rig: &Rig, holes: usize) -> Vec<Block> {
    let pairs: Vec<_> = (0..holes).map(|_| (rig.busy(2 * PAGE, A), rig.busy(PAGE, A))).collect();
    pairs.into_iter().map(|(freed, kept)| (rig.free(freed), kept).1).collect()
}

fn calls_since(rig: &Rig, before: usize) -> Vec<&'static str> {
    let mut calls = rig.device.machine().calls[before..].to_vec();
    calls.dedup();
    calls
}

#[test]
fn idle_pages_are_mapped_again_with_no_wait_and_the_view_then_serves_with_no_call() {
    for mode in MODES {
        let rig = Rig::on(&Device::aliasing(u64::MAX), PoolConfig::new(mode), &Family::new(None, 0));
        let (_kept, before) = (fragment(&rig, 4), rig.calls());
        let block = rig.busy(7 * PAGE, A);
        assert_eq!((calls_since(&rig, before), rig.held()), (vec!["reserve", "alias"], 12 * PAGE));
        rig.free(block);

        let before = rig.calls();
        for size in [7 * PAGE, 3 * PAGE + 100, 7 * PAGE - 1] {
            let again = rig.busy(size, A);
            assert_eq!(again.addr(), block.addr());
            rig.free(again);
        }
        let stats = rig.pool.stats();
        assert_eq!((rig.calls(), stats.stitched_bytes, stats.view_bytes), (before, 7 * PAGE, 7 * PAGE));
        rig.finish();
    }
}

#[test]
fn only_the_pages_that_are_lacking_are_new() {
    let rig = Rig::stitching(Some(14 * PAGE));
    let _kept = fragment(&rig, 4);
    let _block = rig.busy(10 * PAGE, A);
    assert_eq!((rig.held(), rig.pool.stats().idle_bytes), (14 * PAGE, 0));
    rig.finish();
}

#[test]
fn a_block_can_begin_and_end_in_pages_that_other_blocks_use() {
    let rig = Rig::stitching(Some(4 * PAGE));
    let [_, low, _, _, high, _] = [MIB, MIB, PAGE, PAGE, MIB, MIB].map(|size| rig.busy(size, A));
    [low, high].into_iter().for_each(|block| rig.free(block));
    let _block = rig.busy(PAGE, A);
    assert_eq!(rig.pool.stats().live_bytes, 4 * PAGE);
    rig.finish();
}

#[test]
fn a_view_whose_pages_are_taken_at_home_is_not_used() {
    let rig = Rig::stitching(None);
    let _kept = fragment(&rig, 4);
    let first = rig.busy(8 * PAGE, A);
    rig.free(first);
    let _at_home = rig.busy(2 * PAGE, A);
    assert_ne!(rig.busy(8 * PAGE, A).addr(), first.addr());
    rig.finish();
}

#[test]
fn another_stream_grows_rather_than_waits_for_a_view_until_memory_is_short() {
    let rig = Rig::stitching(Some(20 * PAGE));
    let _kept = fragment(&rig, 4);
    let first = rig.busy(8 * PAGE, A);
    rig.free(first);
    assert_ne!(rig.busy(8 * PAGE, B).addr(), first.addr());
    assert_eq!(rig.pool.stats().device_waits, 0);
    assert_eq!(rig.busy(8 * PAGE, B).addr(), first.addr());
    assert_eq!((rig.pool.stats().device_waits, rig.pool.stats().host_waits), (1, 0));
    rig.finish();
}

#[test]
fn a_stitched_block_is_found_pinned_and_freed_like_any_other() {
    let rig = Rig::stitching(None);
    let kept = fragment(&rig, 4);
    let block = rig.allocate(Request::new(8 * PAGE).on(A).tag(7).align(8 * PAGE).addressed(true));
    let (pool, addr) = (&rig.pool, block.addr());
    assert!(pool.stats().stitched_bytes > 0 && addr % (8 * PAGE) == 0 && pool.owns(addr));
    let info = pool.block_containing(addr + 5 * PAGE).unwrap();
    assert_eq!((info.block, info.size, info.stream, info.tag), (block, 8 * PAGE, Some(A), 7));
    assert_eq!(
        pool.free_address(addr + PAGE, After::OwnStream),
        Err(Refusal::InteriorAddress { addr: addr + PAGE, block: addr })
    );
    let home = kept[0].addr() - PAGE;
    assert_eq!(pool.block_containing(home), Err(Refusal::NotAllocated(home)));

    let mut extents = [Extent::default(); 32];
    pool.walk(0, &mut extents);
    let aliased = extents.iter().filter(|extent| extent.kind == ExtentKind::Aliased);
    assert_eq!(aliased.map(|extent| extent.range.len).sum::<u64>(), 8 * PAGE);

    pool.pin(block).unwrap();
    assert_eq!(pool.free(block), Err(Refusal::Pinned));
    pool.unpin(block).unwrap();
    rig.share(block, B);
    rig.disown(block);
    pool.free_address(addr, After::OwnStream).unwrap();
    assert_eq!(pool.free_address(addr, After::OwnStream), Err(Refusal::NotAllocated(addr)));
    assert_eq!((pool.stats().pending_bytes, pool.trim(0)), (8 * PAGE, Ok(8 * PAGE)));
    rig.finish();
}

#[test]
fn a_stitched_block_shrinks_in_place_and_refuses_to_grow() {
    let rig = Rig::stitching(None);
    let _kept = fragment(&rig, 4);
    let block = rig.busy(8 * PAGE, A);
    rig.device.machine().live.insert(block.addr(), block.addr() + 3 * PAGE);
    rig.pool.resize(block, 3 * PAGE).unwrap();
    assert_eq!(rig.pool.resize(block, 4 * PAGE), Err(Refusal::NoRoom.into()));
    assert_eq!((rig.pool.trim(0), rig.pool.stats().view_bytes), (Ok(5 * PAGE), 3 * PAGE));
    rig.finish();
}

#[test]
fn pages_move_when_no_view_can_be_had() {
    for has_addresses in [true, false] {
        let rig = Rig::stitching(Some(12 * PAGE));
        let _kept = fragment(&rig, 4);
        let mut machine = rig.device.machine();
        (machine.refuses_aliases, machine.address_space) = (true, if has_addresses { GIB } else { 0 });
        drop(machine);
        let _block = rig.busy(8 * PAGE, A);
        assert_eq!((rig.pool.stats().moved_bytes, rig.pool.stats().regions), (8 * PAGE, 1));
        rig.finish();
    }
}

#[test]
fn a_pool_that_may_not_stitch_maps_no_page_twice() {
    let mut config = PoolConfig::new(Mode::Tight);
    config.stitch = false;
    let rig = Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(None, 0));
    let _kept = fragment(&rig, 4);
    let _block = rig.busy(8 * PAGE, A);
    assert_eq!((rig.device.machine().count("alias"), rig.pool.stats().moves), (0, 8));
    rig.finish();
}

#[test]
fn fresh_shapes_keep_views_addresses_and_tables_bounded_even_if_the_device_lags() {
    for live_blocks in [12, 300] {
        let (rig, mut rng) = (Rig::stitching(None), fastrand::Rng::with_seed(1));
        let (mut blocks, mut most) = (Vec::new(), Stats::default());
        for _ in 0..100_000 {
            blocks.push(rig.pool.allocate(Request::new(rng.u64(MIB..64 * MIB)).on(A)).unwrap());
            if blocks.len() > live_blocks {
                rig.pool.free(blocks.swap_remove(rng.usize(..live_blocks))).unwrap();
            }
            let stats = rig.pool.stats();
            if stats.stitched_bytes > most.stitched_bytes {
                // The model finishes this only when it is waited for.
                rig.device.machine().launch(A.handle, 0, 0);
                assert!(rig.device.machine().reserved_bytes() <= 64 * GIB + 66 * stats.held_bytes);
                assert!(stats.regions <= 1025 + live_blocks as u64 && stats.table_bytes < MIB);
                most = stats;
            }
        }
        assert!(most.host_waits > 0, "the bounds were never reached: {most:?}");
        rig.finish();
    }
}

#[test]
fn pages_grow_with_the_pool_unless_one_size_is_asked_for() {
    let lengths = |adjust: fn(&mut PoolConfig)| {
        let mut config = PoolConfig::new(Mode::Steady);
        adjust(&mut config);
        let rig = Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(None, 0));
        (0..8).for_each(|_| _ = rig.allocate(GIB + 64));
        assert_eq!(rig.held(), 8 * GIB + rig.pool.properties().unwrap().page_size);
        let lengths = rig.device.machine().page_lengths();
        rig.finish();
        (lengths.len(), lengths.into_iter().max().unwrap())
    };
    let (count, longest) = lengths(|_| {});
    assert!(count < 700 && longest <= 8 * GIB / 128, "{count} pages, of up to {longest} bytes");
    assert_eq!(lengths(|config| config.page_size = Some(4 * MIB)), (2049, 4 * MIB));
    assert_eq!(lengths(|config| config.mode = Mode::Tight), (4097, PAGE));
    assert_eq!(lengths(|config| config.large_pages = true), (16, GIB));
}

#[test]
fn a_small_block_pins_one_short_page_and_a_large_one_its_long_pages() {
    let rig = Rig::stitching(None);
    rig.free(rig.allocate(8 * GIB));
    let (_small, large) = (rig.allocate(512), rig.allocate(3 * MIB));
    let longest = rig.device.machine().page_lengths().into_iter().max().unwrap();
    assert_eq!(rig.pool.stats().idle_bytes, 8 * GIB - longest);
    assert_eq!(rig.pool.trim(0), Ok(8 * GIB - longest));
    rig.free(large);
    rig.pool.trim(0).unwrap();
    assert_eq!(rig.held(), PAGE);
    rig.finish();
}

#[test]
fn a_suspend_saves_each_byte_once_and_by_the_address_of_its_block() {
    let rig = Rig::stitching(None);
    let kept = fragment(&rig, 3);
    let (freed, stitched) = (rig.busy(3 * PAGE, A), rig.busy(3 * PAGE, A));
    let live = std::mem::take(&mut rig.device.machine().live);
    let (mut saved, mut restored) = (Vec::new(), Vec::new());
    rig.pool.suspend(|run| Ok(saved.push(run))).unwrap();
    assert_eq!((rig.device.machine().used, rig.pool.stats().view_bytes), (0, 0));
    rig.pool.free(freed).unwrap();
    rig.pool.resume(|run| Ok(restored.push(run))).unwrap();

    let mut expected: Vec<_> = kept.iter().map(|block| Range::new(block.addr(), PAGE)).collect();
    expected.extend([freed, stitched].map(|block| Range::new(block.addr(), 3 * PAGE)));
    assert_eq!(saved, expected);
    expected.remove(3);
    assert_eq!((restored, rig.held()), (expected, 6 * PAGE));
    let machine = rig.device.machine();
    assert!(live.into_iter().all(|(start, end)| machine.is_backed(start, end) == (start != freed.addr())));
    drop(machine);
    rig.finish();
}

#[test]
fn a_sibling_gets_pages_that_kept_views_still_map() {
    let (device, family) = (Device::aliasing(u64::MAX), Family::new(Some(12 * PAGE), 0));
    let [rig, sibling] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let _kept = fragment(&rig, 4);
    rig.free(rig.busy(8 * PAGE, A));
    sibling.free(sibling.busy(8 * PAGE, B));
    assert_eq!((rig.held(), rig.pool.stats().view_bytes), (4 * PAGE, 0));
    sibling.pool.close().unwrap();
    rig.finish();
}
