//! Stitched blocks, the views that are kept for them, and pages of several lengths.

use std::sync::{Arc, Mutex};

use couloir_core::{
    After, Block, Extent, ExtentKind, Fault, Mode, PoolConfig, Range, Refusal, Request, Stats,
};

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
        let rig = Rig::on(&Device::aliasing(u64::MAX), PoolConfig::new(mode), &Family::new(None));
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
    let block = rig.busy(PAGE, A);
    assert_eq!(rig.pool.stats().live_bytes, 4 * PAGE);
    rig.free(block);
    for size in (0..64).map(|bits| u64::MAX - (1 << bits)) {
        assert!(rig.pool.allocate(Request::new(size).on(A)).is_err(), "the view served {size} bytes");
    }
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
    assert_eq!(rig.pool.stats().host_waits, 0);
    assert_eq!(rig.busy(8 * PAGE, B).addr(), first.addr());
    assert_eq!(rig.pool.stats().host_waits, 1);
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
        machine.alias_refusal = Some(Fault::Exhausted);
        machine.address_space = if has_addresses { GIB } else { 0 };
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
    let rig = Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(None));
    let _kept = fragment(&rig, 4);
    rig.device.machine().run(A.handle);
    let _block = rig.busy(8 * PAGE, A);
    assert_eq!((rig.device.machine().count("alias"), rig.pool.stats().moves), (0, 8));
    rig.finish();
}

#[test]
fn fresh_shapes_keep_views_addresses_and_tables_bounded_even_if_the_device_lags() {
    for live_blocks in [12, 300] {
        // In the headroom, views have no budget.
        let mut config = PoolConfig::new(Mode::Steady);
        config.headroom = Some(64 * GIB);
        let rig = Rig::on(&Device::aliasing(64 * GIB), config, &Family::new(None));
        let mut rng = fastrand::Rng::with_seed(1);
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
                assert!(stats.regions <= 1026 + live_blocks as u64 && stats.table_bytes < MIB, "{stats:?}");
                most = stats;
            }
        }
        let is_at_bound = most.regions >= 1024 || most.view_bytes > 60 * most.held_bytes;
        assert!(is_at_bound && rig.pool.stats().host_waits == 0, "{most:?}");
        rig.finish();
    }
}

#[test]
fn pages_grow_with_the_pool_unless_one_size_is_asked_for() {
    let lengths = |adjust: fn(&mut PoolConfig)| {
        let mut config = PoolConfig::new(Mode::Steady);
        adjust(&mut config);
        let rig = Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(None));
        (0..8).for_each(|_| assert_eq!(rig.allocate(GIB + 64).addr() % PAGE, 0));
        assert!(rig.held() <= 8 * (GIB + PAGE) + 32 * MIB);
        let lengths = rig.device.machine().page_lengths();
        rig.finish();
        (lengths.len(), lengths.into_iter().max().unwrap())
    };
    let (count, longest) = lengths(|_| {});
    assert!(count < 700 && longest == 32 * MIB, "{count} pages, of up to {longest} bytes");
    assert_eq!(lengths(|config| config.page_size = Some(4 * MIB)), (2052, 4 * MIB));
    assert_eq!(lengths(|config| config.mode = Mode::Tight), (4104, PAGE));
    assert_eq!(lengths(|config| config.large_pages = true), (16, GIB));
}

#[test]
fn a_small_block_pins_one_short_page_and_a_large_one_its_long_pages() {
    let rig = Rig::stitching(None);
    rig.free(rig.allocate(8 * GIB));
    let (_small, large) = (rig.allocate(512), rig.allocate(9 * MIB));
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
    let note = |runs: &mut Vec<Range>| {
        *runs = rig.memory();
        Ok(())
    };
    rig.pool.suspend(|| note(&mut saved)).unwrap();
    assert_eq!((rig.device.machine().used, rig.pool.stats().view_bytes), (0, 0));
    rig.pool.free(freed).unwrap();
    rig.pool.resume(|| note(&mut restored)).unwrap();

    let mut expected: Vec<_> = kept.iter().map(|block| Range::new(block.addr(), PAGE)).collect();
    // The two views are neighbours.
    expected.push(Range::new(freed.addr(), 6 * PAGE));
    assert_eq!(saved, expected);
    expected[3] = Range::new(stitched.addr(), 3 * PAGE);
    assert_eq!((restored, rig.held()), (expected, 6 * PAGE));
    let machine = rig.device.machine();
    assert!(live.into_iter().all(|(start, end)| machine.is_backed(start, end) == (start != freed.addr())));
    drop(machine);
    rig.finish();
}

#[test]
fn a_sibling_gets_pages_that_kept_views_still_map() {
    let (device, family) = (Device::aliasing(u64::MAX), Family::new(Some(12 * PAGE)));
    let [rig, sibling] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let _kept = fragment(&rig, 4);
    rig.free(rig.busy(8 * PAGE, A));
    sibling.free(sibling.busy(8 * PAGE, B));
    assert_eq!((rig.held(), rig.pool.stats().view_bytes), (4 * PAGE, 0));
    sibling.pool.close().unwrap();
    rig.finish();
}

#[test]
fn a_backend_that_turns_out_not_to_alias_is_asked_once() {
    let rig = Rig::on(&Device::aliasing(u64::MAX), PoolConfig::new(Mode::Tight), &Family::new(None));
    rig.device.machine().alias_refusal = Some(Fault::Unsupported);
    for _ in 0..2 {
        let _kept = fragment(&rig, 4);
        rig.device.machine().run(A.handle);
        let _block = rig.busy(8 * PAGE, A);
    }
    assert_eq!((rig.held(), rig.device.machine().count("alias")), (24 * PAGE, 1));
    rig.finish();
}

#[test]
fn what_fits_only_at_home_is_served_there() {
    let rig = Rig::stitching(Some(13 * PAGE));
    let pairs: Vec<_> = (0..4).map(|_| (rig.busy(2 * PAGE, A), rig.busy(PAGE, A))).collect();
    let _leaves_a_short_end = rig.busy(PAGE - MIB / 4, A);
    pairs.into_iter().for_each(|(freed, _)| rig.free(freed));
    let _block = rig.busy(8 * PAGE + MIB / 4, A);
    rig.finish();
}

#[test]
fn at_the_limit_a_small_block_does_not_pin_a_long_page() {
    for large_pages in [false, true] {
        let mut config = PoolConfig::new(Mode::Steady);
        config.large_pages = large_pages;
        let rig = Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(Some(4 * GIB)));
        rig.free(if large_pages { rig.busy(4 * GIB, B) } else { rig.allocate(4 * GIB) });
        let _small = rig.busy(512, A);
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.held(), PAGE);
        rig.finish();
    }
}

#[test]
fn a_small_block_is_served_while_another_thread_cuts_the_view_of_an_idle_page() {
    let rig = Rig::on(&Device::aliasing(u64::MAX), PoolConfig::new(Mode::Tight), &Family::new(None));
    let _kept = fragment(&rig, 4);
    rig.free(rig.busy(8 * PAGE, A));
    let barrier = super::threads::gate(&rig, "unalias");
    std::thread::scope(|scope| {
        scope.spawn(|| rig.pool.trim(7 * PAGE).unwrap());
        barrier.wait();
        let served = rig.try_allocate(512);
        barrier.wait();
        let _block = served.unwrap();
    });
    rig.finish();
}

#[test]
fn one_request_gives_up_only_a_few_of_thousands_of_views() {
    let rig = Rig::on(&Device::aliasing(u64::MAX), PoolConfig::new(Mode::Tight), &Family::new(None));
    let take = |count, size| {
        (0..count).map(|_| rig.pool.allocate(Request::new(size).declared()).unwrap()).collect::<Vec<_>>()
    };
    take(6000, PAGE).into_iter().step_by(2).for_each(|block| rig.pool.free(block).unwrap());
    take(1500, 2 * PAGE).into_iter().for_each(|block| rig.pool.free(block).unwrap());
    let (before, regions) = (rig.calls(), rig.pool.stats().regions);
    take(1, 3 * PAGE);
    assert!(rig.calls() - before < 40 && rig.pool.stats().regions < regions);
    rig.finish();
}

#[test]
fn a_closed_pool_ignores_word_of_a_stitched_blocks_streams() {
    let rig = Rig::stitching(None);
    let _kept = fragment(&rig, 4);
    let block = rig.allocate(Request::new(8 * PAGE).on(A));
    rig.pool.use_on(block, B).unwrap();
    rig.device.machine().live.clear();
    // The free comes after the close has waited for both streams.
    let (pool, waits) = (rig.pool.clone(), Mutex::new(0));
    rig.device.machine().hook = Some(Arc::new(move |call| {
        let mut waits = waits.lock().unwrap();
        *waits += u32::from(call == "wait");
        (*waits == 2 && call == "wait").then(|| pool.free(block).unwrap());
    }));
    rig.pool.close().unwrap();
    rig.device.machine().hook = None;
    rig.pool.all_streams_finished();
    rig.finish();
}
