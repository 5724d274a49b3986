//! What bookkeeping takes from its source.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use couloir_core::{
    MemoryKind, Mode, Placer, Pool, PoolConfig, Range, Request, Spin, Standalone, TableSource,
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
