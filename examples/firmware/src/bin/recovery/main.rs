//! An agent that retires bad memory, saves its lists, and resets the CPU. On its second boot it puts its blocks and keys
//! back, finds their contents unchanged, and serves an interrupt that may not block.
//!
//! Any wrong result ends the run with exit status 1.
#![no_std]
#![no_main]

mod device;
mod timer;

use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;

use cortex_m::peripheral::SCB;
use cortex_m_semihosting::hprintln;
use couloir_core::{
    Entry, Error, Inventory, Keyed, LentTables, Mode, Placer, Pool, PoolConfig, Range, Refusal, Request,
    Spin, Standalone,
};
use couloir_firmware::{KIB, exit, fail};
use device::{FRAMES, Mmu, PAGE, Saved, device};

/// Its lock masks no interrupt.
type DevicePool = Pool<Mmu, Standalone<Spin>>;

/// The fixed range that the placer has.
const SRAM: Range = Range::new(0x8000_0000, 64 * KIB);
const MODEL: (&str, u64) = ("encoder", 10 * PAGE);
const BLOCKS: u16 = 12;
/// The tags of the block that gets a bad word, and of the one that is freed after the save.
const FAULTY: u16 = 3;
const LATE: u16 = 8;

static TABLES: LentTables<Spin> = LentTables::new();
static POOL: DevicePool = Pool::new(Mmu, Standalone::new(None), PoolConfig::new(Mode::Steady), &TABLES);
static WEIGHTS: Keyed<&DevicePool> = Keyed::new(&POOL, &TABLES);

fn fill(range: Range) {
    device().words(range).zip(range.addr as u32..).for_each(|(word, value)| word.store(value, Relaxed));
}

fn is_filled(range: Range) -> bool {
    device().words(range).zip(range.addr as u32..).all(|(word, value)| word.load(Relaxed) == value)
}

fn first_boot(placer: &mut Placer, saved: &mut Saved) -> ! {
    fill(WEIGHTS.acquire(MODEL.0, MODEL.1).unwrap().into());
    let blocks: [_; BLOCKS as usize] = core::array::from_fn(|tag| {
        let block = POOL.allocate(Request::new(2 * PAGE + 64).tag(tag as u16).addressed(true)).unwrap();
        fill(Range::new(block.addr(), 2 * PAGE + 64));
        block
    });
    POOL.retire_range(Range::new(blocks[FAULTY as usize].addr() + PAGE, 4)).unwrap();
    assert_eq!((POOL.stats().retired_bytes, POOL.stats().retiring_bytes), (0, 64));

    placer.add_range(SRAM).unwrap();
    let _queue = placer.allocate_addressed(16 * KIB, 1).unwrap();
    placer.retire_range(Range::new(SRAM.addr + 32 * KIB, 4)).unwrap();

    WEIGHTS.save(&mut saved.pool).unwrap();
    placer.save(&mut saved.placer).unwrap();
    // The agent goes on for a while, so that its list is out of date when it stops.
    POOL.free(blocks[LATE as usize]).unwrap();
    assert!(POOL.trim(0).unwrap() > 0);
    SCB::sys_reset()
}

/// Returns the bad range.
fn restore_pool(list: &Inventory<'_>) -> Range {
    let changes = device().changes.load(Relaxed);
    let restored = WEIGHTS.restore(list).unwrap();
    assert_eq!((restored.blocks, restored.lost_blocks), (BLOCKS.into(), 1));
    assert_eq!(device().changes.load(Relaxed), changes);
    let weights = WEIGHTS.get(MODEL.0).unwrap();
    assert!(weights.count == 1 && is_filled(weights.into()));

    let mut bad = None;
    for entry in list.entries() {
        match entry {
            Entry::Block { range, size, tag, addressed: true } => {
                let block = POOL.block_at(range.addr).map(|info| info.block).unwrap_or_else(|_| {
                    assert_eq!(tag, LATE);
                    let block = POOL.allocate(Request::new(size).at(range.addr)).unwrap();
                    fill(range);
                    block
                });
                assert!(is_filled(range));
                POOL.free(block).unwrap();
            }
            Entry::Retired(range) => bad = Some(range),
            _ => {}
        }
    }
    assert_eq!((WEIGHTS.release(MODEL.0), POOL.stats().retired_bytes), (Ok(0), 64));
    bad.unwrap()
}

/// Takes every frame but the bad one, and gives them back.
fn work_around(bad: Range) {
    let frame = device().frame_of(bad.addr);
    assert!(matches!(POOL.allocate(FRAMES as u64 * PAGE), Err(Error::OutOfMemory(_))));
    let rest = POOL.allocate(Request::new((FRAMES as u64 - 1) * PAGE).align(PAGE)).unwrap();
    assert!((0..FRAMES as u64 - 1).all(|page| device().frame_of(rest.addr() + page * PAGE) != frame));
    POOL.free(rest).unwrap();
    POOL.trim(0).unwrap();
    assert_eq!((POOL.stats().held_bytes, device().frame_of(bad.addr)), (PAGE, frame));
}

fn serve_interrupts() {
    // With pages to spare, only the lock can stand in the handler's way.
    POOL.free(POOL.allocate(8 * PAGE).unwrap()).unwrap();
    let (mut timer, changes) = (cortex_m::Peripherals::take().unwrap().SYST, device().changes.load(Relaxed));
    couloir_firmware::start_timer(&mut timer, timer::PERIOD);
    for _ in 0..5000 {
        POOL.free(POOL.allocate(PAGE).unwrap()).unwrap();
        let delivered = critical_section::with(|section| timer::MAILBOX.borrow(section).take());
        delivered.into_iter().for_each(|block| POOL.free(block).unwrap());
        // Other work, during which the lock is free.
        cortex_m::asm::delay(1000);
    }
    timer.disable_interrupt();
    let (served, refused) = (timer::SERVED.load(Relaxed), timer::REFUSED.load(Relaxed));
    assert!(served > 0 && refused > 0 && device().changes.load(Relaxed) == changes);
    hprintln!("{} interrupts got a block; {} found the pool locked, and did not wait", served, refused);
}

fn second_boot(placer: &mut Placer, saved: &Saved) -> ! {
    let mut damaged = saved.pool;
    damaged[100] ^= 1;
    assert!(matches!(Inventory::new(&damaged), Err(Refusal::BadInventory(_))));
    let bad = restore_pool(&Inventory::new(&saved.pool).unwrap());
    work_around(bad);
    hprintln!(
        "after the reset: {} blocks and a key kept their contents; {:#x} stays retired",
        BLOCKS - 1,
        bad.addr
    );

    placer.restore(&Inventory::new(&saved.placer).unwrap()).unwrap();
    placer.free_address(SRAM.addr).unwrap();
    assert_eq!((placer.retired(), placer.largest_available()), (512, 32 * KIB));

    serve_interrupts();
    assert_eq!((POOL.check(), placer.check()), (Ok(()), Ok(())));
    exit(true)
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut TABLE_MEMORY: [MaybeUninit<u8>; 24 << 10] = [MaybeUninit::uninit(); _];
    TABLES.lend(TABLE_MEMORY).unwrap();
    POOL.reserve(32).unwrap();
    // SAFETY: this is the only call.
    let (mut placer, saved) = (Placer::new(512, &TABLES), unsafe { device::saved() });
    match device().boots.fetch_add(1, Relaxed) {
        0 => first_boot(&mut placer, saved),
        _ => second_boot(&mut placer, saved),
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    fail(info)
}
