//! The edges that only a 32-bit machine has, and tables that are full.
#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};

use cortex_m_semihosting::hprintln;
use couloir_core::{Heap, Placer, Range, Refusal, Spin};
use couloir_firmware::{GIB, KIB, StaticTables, exit, fail};

static TABLES: StaticTables<{ 16 << 10 }> = StaticTables::new();

fn sizes_around(powers: &[u32]) -> impl Iterator<Item = u64> {
    powers.iter().flat_map(|power| [-1, 0, 1].map(|off| (1u64 << power).wrapping_add_signed(off)))
}

/// Device addresses are 64 bits wide here too, in a range across 2^32 and in one that ends at 2^64.
fn device_blocks_never_overlap_or_wrap() {
    for start in [4 * GIB - 4 * KIB, 0u64.wrapping_sub(32 * GIB)] {
        let (mut placer, range) = (Placer::new(16, &TABLES), Range::new(start, 32 * GIB));
        placer.reserve_records(32).unwrap();
        placer.add_range(range).unwrap();
        let mut end = start;
        for size in sizes_around(&[24, 31, 32]) {
            let block = Range::new(placer.allocate(size, 1).unwrap().addr(), size);
            assert!(block.addr >= end && range.covers(block));
            end = block.end();
        }
        let rest = placer.largest_available();
        assert!(range.covers(Range::new(placer.allocate(rest, 1).unwrap().addr(), rest)));
        assert_eq!(placer.allocate(1, 1), Err(Refusal::NoRoom));
        assert_eq!(placer.allocate(u64::MAX, 1), Err(Refusal::TooLarge(u64::MAX)));
        placer.check().unwrap();
    }
}

/// A heap over everything from the board's PSRAM to the top of the address space.
fn heap_blocks_never_overlap_or_wrap() {
    const PSRAM: usize = 0x2100_0000;
    // SAFETY: only the first 16 MiB are memory. That is enough here: this heap keeps its tables at the start and
    // does not touch large blocks, and neither does this test.
    let heap = unsafe { Heap::<Spin>::with_region(PSRAM as *mut u8, PSRAM.wrapping_neg()) };
    let capacity = heap.stats().capacity_bytes;
    assert_eq!(capacity, PSRAM.wrapping_neg() - 16);

    let layouts = sizes_around(&[24, 31]).filter_map(|size| Layout::from_size_align(size as usize, 1).ok());
    for layout in layouts {
        let block = heap.try_allocate(layout).unwrap();
        let rest = Layout::from_size_align(heap.stats().largest_available, 16).unwrap();
        let above = heap.try_allocate(rest).unwrap();
        assert!(above.addr().get() - block.addr().get() >= layout.size());
        assert!(above.addr().get().checked_add(rest.size()).is_some());
        // SAFETY: both are live, with these layouts.
        unsafe {
            assert!(
                layout.size() > 1 << 30
                    || heap.realloc(block.as_ptr(), layout, isize::MAX as usize).is_null()
            );
            heap.dealloc(block.as_ptr(), layout);
            heap.dealloc(above.as_ptr(), rest);
        }
    }
    assert_eq!(heap.stats().peak_live_bytes + heap.stats().table_bytes + 1, capacity);
    heap.check().unwrap();
}

fn full_tables_refuse_and_lose_nothing() {
    static FEW: StaticTables<4096> = StaticTables::new();
    let mut placer = Placer::new(512, &FEW);
    placer.reserve_records(40).unwrap();
    placer.add_range(Range::new(0, GIB)).unwrap();
    let blocks: [_; 64] = core::array::from_fn(|_| placer.allocate(KIB, 1));
    assert_eq!((blocks[37].map(drop), blocks[38]), (Ok(()), Err(Refusal::TablesFull)));
    placer.check().unwrap();
    blocks.into_iter().flatten().for_each(|block| placer.free(block).unwrap());
    assert_eq!(placer.largest_available(), GIB);
}

#[cortex_m_rt::entry]
fn main() -> ! {
    device_blocks_never_overlap_or_wrap();
    heap_blocks_never_overlap_or_wrap();
    full_tables_refuse_and_lose_nothing();
    hprintln!("limits: ok");
    exit(true)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    fail(info)
}
