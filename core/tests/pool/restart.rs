//! Saving a list, and restoring it over memory that has outlived the pool.

use std::sync::Arc;

use couloir_core::{
    Entry, Error, Inventory, Keyed, LentTables, MemoryKind, Mode, Placer, Pool, Range, Refusal, Request,
    Shortage, Spin, Standalone,
};

use super::rig::{A, MIB, PAGE, Rig, SystemTables, TestPool};

const BLOCKS: u64 = 3;

fn keyed(rig: &Rig) -> Keyed<Arc<TestPool>> {
    Keyed::new(rig.pool.clone(), &SystemTables)
}

/// A pool that has just lost its tables, with its list: a small block, a busy one, a key with two users, a retired range.
fn crashed() -> (Rig, Vec<u8>) {
    let rig = Rig::paged(Mode::Steady, None);
    let _small = rig.allocate(Request::new(100).tag(7).addressed(true));
    let busy = rig.busy(3 * PAGE, A);
    rig.retire(Range::new(busy.addr() + 4096, 64)).unwrap();
    let (keys, mut list) = (keyed(&rig), vec![0; 4096]);
    (0..2).for_each(|_| _ = keys.acquire("weights", Request::new(2 * PAGE).tag(9)).unwrap());
    let len = keys.save(&mut list).unwrap();
    list.truncate(len);
    (rig.restart(None), list)
}

/// Changes one word of a list, and makes its checksum right again.
fn forged(list: &[u8], word: usize, change: impl Fn(u64) -> u64) -> Vec<u8> {
    let mut list = list.to_vec();
    let place: &mut [u8; 8] = list[8 * word..].first_chunk_mut().unwrap();
    *place = change(u64::from_le_bytes(*place)).to_le_bytes();
    let fnv = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(1_099_511_628_211);
    let sum = list[16..].iter().fold(14_695_981_039_346_656_037, fnv);
    list[8..16].copy_from_slice(&sum.to_le_bytes());
    list
}

fn is_untouched(rig: &Rig, keys: &Keyed<Arc<TestPool>>) -> bool {
    keys.is_empty() && rig.extents().is_empty() && rig.held() == 0 && rig.pool.check().is_ok()
}

#[test]
fn blocks_keys_and_retired_ranges_come_back_and_no_page_changes() {
    let (rig, list) = crashed();
    let (keys, calls) = (keyed(&rig), rig.calls());
    let restored = keys.restore(&Inventory::new(&list).unwrap()).unwrap();
    assert_eq!((restored.blocks, restored.lost_blocks, restored.lost_retired_ranges), (BLOCKS, 0, 0));
    assert_eq!(rig.device.machine().calls[calls..], ["quiesce", "reserve_at", "reserve_at"]);
    assert_eq!((rig.held(), rig.pool.stats().retiring_bytes), (6 * PAGE, 64));

    let mut again = vec![0; list.len()];
    assert_eq!((keys.save(&mut again), &again), (Ok(list.len()), &list));
    let weights = keys.acquire_with("weights", 2 * PAGE, |_| Err(Error::from(Refusal::Busy))).unwrap();
    assert_eq!((weights.count, weights.tag, rig.pool.info(weights.block).unwrap().size), (3, 9, 2 * PAGE));
    assert_eq!(keys.restore(&Inventory::new(&list).unwrap()), Err(Refusal::NotEmpty.into()));
    assert_eq!(rig.pool.restore(&Inventory::new(&list).unwrap()), Err(Refusal::NotEmpty.into()));
    drop(keys);
    rig.finish();
}

#[test]
fn a_stale_list_loses_the_blocks_whose_pages_went_and_keeps_the_pages_that_came() {
    let rig = Rig::paged(Mode::Steady, None);
    let (keys, mut list) = (keyed(&rig), [0; 512]);
    let [gone, kept] = ["gone", "kept"].map(|key| keys.acquire(key, Request::new(2 * PAGE)).unwrap());
    keys.save(&mut list).unwrap();
    rig.disown(rig.allocate(3 * PAGE));
    keys.release("gone").unwrap();
    rig.pool.trim(0).unwrap();

    let rig = rig.restart(None);
    let keys = keyed(&rig);
    let restored = keys.restore(&Inventory::new(&list).unwrap()).unwrap();
    assert_eq!((restored.blocks, restored.lost_blocks, rig.pool.stats().idle_bytes), (1, 1, 3 * PAGE));
    assert_eq!((keys.get("gone"), keys.get("kept").map(|info| info.addr())), (None, Some(kept.addr())));
    let reloaded = keys.acquire("gone", Request::new(2 * PAGE).at(gone.addr())).unwrap();
    assert_eq!((reloaded.addr(), reloaded.count), (gone.addr(), 1));
    drop(keys);
    rig.finish();
}

#[test]
fn after_a_reset_of_the_device_everything_is_reported_lost_and_can_be_placed_again() {
    let list = crashed().1;
    let (rig, list) = (Rig::paged(Mode::Steady, None), Inventory::new(&list).unwrap());
    let restored = rig.pool.restore(&list).unwrap();
    assert_eq!((restored.blocks, restored.lost_blocks, restored.lost_retired_ranges), (0, BLOCKS, 1));
    for entry in list.entries() {
        if let Entry::Block { range, size, .. } = entry {
            assert_eq!(rig.allocate(Request::new(size).at(range.addr)).addr(), range.addr);
        }
    }
    assert_eq!(rig.pool.stats().live_blocks, BLOCKS);
    rig.finish();
}

#[test]
fn any_wrong_bit_or_missing_byte_is_noticed() {
    let list = crashed().1;
    for index in 0..list.len() {
        let mut damaged = list.clone();
        damaged[index] ^= 1 << (index % 8);
        for bytes in [&damaged, &list[..index]] {
            assert!(matches!(Inventory::new(bytes), Err(Refusal::BadInventory(_))), "byte {index}");
        }
    }
}

#[test]
fn a_list_that_contradicts_itself_is_refused_before_the_backend_hears_of_it() {
    let (rig, list) = crashed();
    let (keys, calls) = (keyed(&rig), rig.calls());
    // The entries are a region, the small block, a region, the busy block, the key's, the retired range and the key.
    let word = |entry: usize, field: usize| 7 + 4 * entry + field;
    type Change = fn(u64) -> u64;
    let faults: [(usize, Change, &str); 11] = [
        (4, |unit| 2 * unit, "another kind of memory, unit"),
        (word(0, 0), |_| 9, "cannot be read"),
        (word(0, 2), |len| len + PAGE, "a region is empty, wraps or overlaps"),
        (word(2, 2), |_| u64::MAX, "a region is empty, wraps or overlaps"),
        (word(1, 1), |addr| addr + 1, "a block overlaps"),
        (word(1, 3), |size| 2 * size, "shorter than its size"),
        (word(3, 2), |len| len + 64, "a block overlaps"),
        (word(4, 2), |_| 1 << 50, "outside its region"),
        (word(5, 1), |_| 0, "a retired range"),
        (word(6, 1), |addr| addr + 64, "no block of its own"),
        (word(6, 3), |_| 0, "count"),
    ];
    for (word, change, fault) in faults {
        let forged = forged(&list, word, change);
        let error =
            Inventory::new(&forged).map_err(Error::from).and_then(|list| keys.restore(&list)).unwrap_err();
        assert!(
            matches!(error, Error::Refused(Refusal::BadInventory(text)) if text.contains(fault)),
            "{error:?}"
        );
        assert!(is_untouched(&rig, &keys) && rig.calls() == calls);
    }
    assert_eq!(keys.restore(&Inventory::new(&list).unwrap()).unwrap().blocks, BLOCKS);
}

#[test]
fn a_key_or_a_key_s_block_that_is_listed_twice_is_refused() {
    let rig = Rig::paged(Mode::Steady, None);
    let (keys, mut list) = (keyed(&rig), [0; 56 + 5 * 32 + 16]);
    let [first, _] = ["layer.00", "layer.01"].map(|key| keys.acquire(key, MIB).unwrap());
    keys.save(&mut list).unwrap();
    let rig = rig.restart(None);
    let keys = keyed(&rig);
    for (word, value, fault) in [
        (28, u64::from_le_bytes(*b"layer.00"), "a key is listed twice"),
        (25, first.addr(), "a key has no block of its own"),
    ] {
        let refused = keys.restore(&Inventory::new(&forged(&list, word, |_| value)).unwrap());
        assert!(refused == Err(Refusal::BadInventory(fault).into()) && is_untouched(&rig, &keys));
    }
}

#[test]
fn a_restore_that_fails_leaves_the_memory_for_the_next() {
    let (mut rig, list) = crashed();
    let list = Inventory::new(&list).unwrap();
    for call in 0..3 {
        let (keys, failing) = (keyed(&rig), rig.calls() + call);
        rig.device.machine().failing_call = Some(failing);
        assert!(matches!(keys.restore(&list), Err(Error::Backend(_))) && is_untouched(&rig, &keys));
    }
    rig = rig.restart(Some(5 * PAGE));
    assert!(matches!(rig.pool.restore(&list), Err(Error::OutOfMemory(why)) if why.cause == Shortage::Limit));

    // The device panics if dropping one of these pools unmaps a live block's page.
    let has_room = |len: &usize| {
        let tables: &LentTables<Spin> = Box::leak(Box::default());
        tables.lend(Box::leak(Box::new_uninit_slice(*len))).unwrap();
        let pool = Pool::new(rig.device.clone(), Standalone::<Spin>::new(None), *rig.pool.config(), tables);
        let restored = pool.restore(&list);
        pool.check().unwrap();
        let Err(error) = restored else {
            std::mem::forget(pool);
            return true;
        };
        assert_eq!(
            (error, pool.stats().regions, pool.stats().held_bytes),
            (Refusal::TablesFull.into(), 0, 0)
        );
        false
    };
    assert!((64..1 << 16).step_by(192).find(has_room).is_some_and(|len| len > 4096));
}

#[test]
fn a_short_buffer_keeps_the_list_that_it_has() {
    let mut placer = Placer::new(64, &SystemTables);
    placer.add_range(Range::new(0, MIB)).unwrap();
    let mut buffer = [0; 100];
    assert_eq!(placer.save(&mut buffer), Ok(88));
    let (before, _block) = (buffer, placer.allocate(1, 1).unwrap());
    assert_eq!((placer.save(&mut buffer), buffer), (Err(Refusal::BufferTooSmall { needed: 120 }), before));
    let list = Inventory::new(&buffer).unwrap();
    assert_eq!(placer.restore(&list), Err(Refusal::NotEmpty));
    assert!(matches!(Placer::new(128, &SystemTables).restore(&list), Err(Refusal::BadInventory(_))));
}

#[test]
fn what_cannot_be_restored_is_refused_when_it_is_saved_with_the_way_out() {
    let with_set = Rig::paged(Mode::Steady, None);
    with_set.pool.create_private_set().unwrap();
    let segments = Rig::new(MemoryKind::Segments, Mode::Steady, None);
    for (rig, advice) in
        [(Rig::stitching(None), "`stitch` off"), (with_set, "release them"), (segments, "use pages")]
    {
        assert!(rig.pool.save(&mut [0; 512]).unwrap_err().to_string().contains(advice));
    }
    let keys = keyed(&Rig::paged(Mode::Steady, None));
    let loaded =
        keys.acquire_with("loading", MIB, |_| keys.save(&mut [0; 512]).map(drop).map_err(Error::from));
    assert_eq!(loaded, Err(Refusal::Busy.into()));
}

/// Agents store these bytes, and later releases must restore them.
#[test]
fn a_list_of_version_1_is_restored() {
    let mut placer = Placer::new(512, &SystemTables);
    placer
        .restore(&Inventory::new(include_bytes!("../../../tests/release/stored/inventory-1.bin")).unwrap())
        .unwrap();
    assert!(placer.block_at(0x8000_0000).is_some() && placer.retired() == 512);
}
