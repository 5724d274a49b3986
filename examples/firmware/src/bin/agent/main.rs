//! An agent that manages 64 GiB of device addresses from a Cortex-M4, with 64 KiB of static bookkeeping.
//!
//! It keeps 500 blocks live, runs sessions that share weights by key, and gives idle pages back to the device,
//! while a timer interrupt allocates too. Any wrong result ends the run with exit status 1.
#![no_std]
#![no_main]

extern crate alloc;

mod device;
mod shadow;
mod timer;

use alloc::vec::Vec;
use core::alloc::{GlobalAlloc, Layout};
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::Relaxed;

use cortex_m_semihosting::hprintln;
use couloir_core::{
    After, Arena, ArenaConfig, Bytes, CriticalSection, Error, Heap, Keyed, LentTables, Mode, Pool,
    PoolConfig, Range, Standalone,
};
use couloir_firmware::{GIB, KIB, MIB, exit, fail};
use device::Mmu;
use fastrand::Rng;
use shadow::Owned;

type DevicePool = Pool<Mmu, Standalone<CriticalSection>>;

const BLOCKS: usize = 500;
/// Keyed blocks, a session's chunks and the interrupt's block come on top of those.
const OTHER_BLOCKS: usize = 12;
const IDLE_BUDGET: u64 = 256 * MIB;
const MODELS: [(&str, u64); 3] = [("encoder", 3 * GIB), ("decoder", 5 * GIB), ("vocoder", 200 * MIB)];

/// With the values that use it, 64 KiB.
const TABLE_BYTES: usize = (64 << 10)
    - (size_of::<DevicePool>() - size_of::<Mmu>())
    - size_of::<Keyed<&DevicePool>>()
    - size_of::<LentTables<CriticalSection>>();

static TABLES: LentTables<CriticalSection> = LentTables::new();
static POOL: DevicePool = {
    let mut config = PoolConfig::new(Mode::Steady);
    config.idle_budget = Some(IDLE_BUDGET);
    Pool::new(Mmu::new(), Standalone::new(None), config, &TABLES)
};
static WEIGHTS: Keyed<&DevicePool> = Keyed::new(&POOL, &TABLES);

/// For the program's own lists. The pool takes nothing from it.
#[global_allocator]
static HEAP: Heap<CriticalSection> = Heap::new();

fn random_block(rng: &mut Rng) -> Owned {
    let largest = (4 * KIB) << rng.u32(..18);
    Owned::allocate(rng.u64(1..largest), if rng.u8(..8) == 0 { 2 * MIB } else { 512 })
}

/// Borrows a model's weights and bumps its tensors out of an arena. Nothing of it outlasts the call.
fn run_session(rng: &mut Rng, name: &str, size: u64) {
    let resident = WEIGHTS.get(name);
    let weights = WEIGHTS.acquire(name, size).unwrap();
    assert!(resident.is_none_or(|resident| resident.addr() == weights.addr()));
    assert_eq!(weights.count, 1 + u64::from(resident.is_some()));

    let mut config = ArenaConfig::new();
    config.chunk_size = 8 * MIB;
    let mut arena = Arena::new(&POOL, config, &TABLES).unwrap();
    let tensors = (0..40).map(|_| arena.allocate(rng.u64(1..MIB)).unwrap());
    let ranges: Vec<_> = tensors
        .map(|tensor| Range::new(tensor.addr(), tensor.size()))
        .chain([Range::new(weights.addr(), size)])
        .collect();
    ranges.iter().copied().for_each(shadow::claim);
    ranges.into_iter().for_each(shadow::surrender);
    arena.reset().unwrap();
    assert_eq!(arena.stats().held_bytes, 0);
    assert_eq!(WEIGHTS.release_after(name, After::Nothing), Ok(weights.count - 1));
}

/// Spends long enough inside a spin-locked heap for the interrupt to land there.
fn use_the_spin_heap(rng: &mut Rng) {
    for _ in 0..50 {
        let layout = Layout::from_size_align(rng.usize(1..2000), 4).unwrap();
        // SAFETY: the size is not zero, and the block is freed at once.
        unsafe {
            let block = timer::SPIN_HEAP.alloc(layout);
            assert!(!block.is_null());
            timer::SPIN_HEAP.dealloc(block, layout);
        }
    }
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut TABLE_MEMORY: [MaybeUninit<u8>; TABLE_BYTES] = [MaybeUninit::uninit(); _];
    static mut HEAP_MEMORY: [MaybeUninit<u8>; 96 << 10] = [MaybeUninit::uninit(); _];
    TABLES.lend(TABLE_MEMORY).unwrap();
    HEAP.add_region(HEAP_MEMORY).unwrap();
    POOL.reserve((BLOCKS + OTHER_BLOCKS) as u32).unwrap();

    // The first model stays loaded between sessions. Allocating it also reserves the window, before any interrupt.
    let _ = WEIGHTS.acquire(MODELS[0].0, MODELS[0].1).unwrap();
    let mut timer = cortex_m::Peripherals::take().unwrap().SYST;
    couloir_firmware::start_timer(&mut timer, timer::PERIOD);

    let mut rng = Rng::with_seed(1);
    let mut blocks: Vec<_> = (0..BLOCKS).map(|_| random_block(&mut rng)).collect();
    for (name, size) in MODELS.into_iter().cycle().take(60) {
        for _ in 0..30 {
            blocks.swap_remove(rng.usize(..BLOCKS)).free();
            blocks.push(random_block(&mut rng));
        }
        run_session(&mut rng, name, size);
        use_the_spin_heap(&mut rng);
        let stats = POOL.stats();
        assert!(stats.live_blocks == BLOCKS as u64 + 1 && stats.idle_bytes <= IDLE_BUDGET + device::PAGE);
    }
    timer.disable_interrupt();

    assert!(matches!(POOL.allocate(47 * GIB), Err(Error::OutOfMemory(_))));
    POOL.check().unwrap();
    let (stats, tables) = (POOL.stats(), TABLES.used());
    assert_eq!(stats.held_bytes, POOL.backend().mapped_bytes());

    blocks.into_iter().for_each(Owned::free);
    assert_eq!(WEIGHTS.release_after(MODELS[0].0, After::Nothing), Ok(0));
    assert!(WEIGHTS.is_empty() && POOL.backend().mapped_bytes() <= IDLE_BUDGET);
    POOL.trim(0).unwrap();
    assert_eq!(POOL.backend().mapped_bytes(), 0);
    HEAP.check().unwrap();

    let (ticks, refusals) = (timer::TICKS.load(Relaxed), timer::REFUSALS.load(Relaxed));
    assert!(ticks > 100 && refusals > 0, "the interrupt did not get its turns");
    hprintln!(
        "{} allocations; at the peak {} live in {} held",
        stats.allocations,
        Bytes(stats.peak_live_bytes),
        Bytes(stats.peak_held_bytes)
    );
    hprintln!("{} of {} bytes of tables used by {} blocks", tables, TABLE_BYTES, stats.live_blocks);
    hprintln!("{} interrupts allocated; {} found the spin-locked heap busy", ticks, refusals);
    exit(true)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    fail(info)
}
