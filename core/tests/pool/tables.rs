//! What bookkeeping takes from its source.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use couloir_core::{
    Block, LentTables, MemoryKind, Mode, Placer, Pool, PoolConfig, Range, Request, Spin, Standalone, Stream,
    TableSource,
};

use super::device::Device;
use super::rig::{A, B, GIB, MIB, SystemTables};

#[derive(Default)]
struct Counted {
    bytes: AtomicU64,
    calls: AtomicU64,
}

impl Counted {
    fn new() -> &'static Self {
        Box::leak(Box::default())
    }
}

// SAFETY: it passes the calls on to another source.
unsafe impl TableSource for Counted {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.bytes.fetch_add(layout.size() as u64, Relaxed);
        self.calls.fetch_add(1, Relaxed);
        SystemTables.allocate(layout)
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        self.bytes.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: the caller passes what `allocate` returned.
        unsafe { SystemTables.deallocate(ptr, layout) }
    }
}

#[test]
fn a_placer_reports_the_bytes_that_it_took_and_takes_them_seldom() {
    let tables = Counted::new();
    let mut placer = Placer::new(64, tables);
    placer.add_range(Range::new(0, GIB)).unwrap();
    for _ in 0..5000 {
        let block = placer.allocate_addressed(100, 1).unwrap();
        assert_eq!(placer.block_containing(block.addr() + 1), Some(block));
        assert_eq!(placer.table_bytes(), tables.bytes.load(Relaxed));
    }
    assert!(tables.calls.load(Relaxed) < 50 && placer.table_bytes() < 5000 * 2 * 56);
    drop(placer);
    assert_eq!(tables.bytes.load(Relaxed), 0);
}

#[test]
fn the_records_that_are_promised_hold_every_block_with_a_hole_beside_it() {
    let (tables, blocks) = (Counted::new(), 100);
    let mut placer = Placer::new(64, tables);
    placer.reserve_records(2 * (blocks + 1)).unwrap();
    placer.add_range(Range::new(64, GIB)).unwrap();
    let calls = tables.calls.load(Relaxed);
    (0..blocks).for_each(|_| _ = placer.allocate(64, 4096).unwrap());
    assert_eq!((placer.walk().count(), tables.calls.load(Relaxed)), (2 * (blocks as usize + 1), calls));
}

#[test]
fn a_pool_reports_the_bytes_that_it_took_and_gives_them_back() {
    let (tables, device) = (Counted::new(), Device::new(MemoryKind::Pages, u64::MAX));
    let pool = Pool::new(device, Standalone::<Spin>::new(None), PoolConfig::new(Mode::Steady), tables);
    pool.create_private_set().unwrap();
    for size in [100, 3 * MIB].repeat(100) {
        let block = pool.allocate(Request::new(size).on(A).addressed(true)).unwrap();
        pool.use_on(pool.block_containing(block.addr() + 1).unwrap().block, B).unwrap();
        assert_eq!(pool.stats().table_bytes, tables.bytes.load(Relaxed));
    }
    assert!(pool.stats().table_bytes < 100_000);
    drop(pool);
    assert_eq!(tables.bytes.load(Relaxed), 0);
}

type Firmware = Pool<Device, Standalone<Spin>>;

fn firmware(tables: &'static dyn TableSource) -> Firmware {
    let device = Device::new(MemoryKind::Fixed, u64::MAX);
    let pool = Pool::new(device, Standalone::new(None), PoolConfig::new(Mode::Steady), tables);
    pool.add_range(Range::new(1 << 44, 32 * GIB)).unwrap();
    pool
}

/// Keeps up to `blocks` live, each used on up to `uses` of eight streams, whose work ends only when it is waited for.
fn churn(pool: &Firmware, blocks: usize, uses: u64) {
    let (mut live, mut draw) = (Vec::<Block>::new(), fastrand::Rng::with_seed(1));
    for _ in 0..30_000 {
        if live.len() == blocks || !live.is_empty() && draw.u8(..3) == 0 {
            pool.free_address(live.swap_remove(draw.usize(..live.len())).addr(), Default::default()).unwrap();
            continue;
        }
        let stream = (draw.u8(..8) > 0).then(|| Stream::new(draw.u64(..8)));
        let block = pool.allocate(Request::new(draw.u64(1..8192)).on(stream).addressed(true)).unwrap();
        for _ in 0..draw.u64(..=uses) {
            let user = Stream::new(draw.u64(..8));
            pool.backend().machine().launch(user.handle, block.addr(), 1);
            pool.use_on(block, user).unwrap();
        }
        pool.pin(block).and_then(|()| pool.unpin(block)).unwrap();
        live.push(block);
    }
    pool.check().unwrap();
}

#[test]
fn tables_that_were_sized_up_front_serve_for_ever_and_take_what_the_manual_says() {
    for (blocks, uses_of_each) in [(1, 1), (100, 1), (100, 5), (2000, 2)] {
        let (tables, uses) = (Counted::new(), blocks * uses_of_each);
        let pool = firmware(tables);
        pool.reserve_with_streams(blocks, 8, uses).unwrap();
        let calls = tables.calls.load(Relaxed);
        churn(&pool, blocks as usize, uses_of_each.into());
        assert_eq!(tables.calls.load(Relaxed), calls);
        let (bytes, formula) =
            (tables.bytes.load(Relaxed), u64::from(5120 + 224 * blocks + 32 * uses + 224 * 8));
        assert!(bytes <= formula && formula < bytes + 3072, "{bytes} against {formula}");
    }
}

#[test]
fn tables_that_cannot_grow_are_emptied_instead() {
    static TABLES: LentTables<Spin> = LentTables::new();
    TABLES.lend(Box::leak(Box::new_uninit_slice(64 << 10))).unwrap();
    churn(&firmware(&TABLES), 20, 1);
}
