//! Counts the instructions of the slowest calls among ever more blocks, and fails if one passes its stated bound.
#![no_std]
#![no_main]

use core::hint::black_box;

use cortex_m::peripheral::{SYST, syst::SystClkSource};
use cortex_m_semihosting::hprintln;
use couloir_core::{Block, Placer, Range};
use couloir_firmware::{GIB, KIB, MIB, StaticTables, exit, fail};
use fastrand::Rng;

const UNIT: u64 = 512;
const BLOCK_COUNTS: [usize; 4] = [50, 500, 5_000, 20_000];
const STEPS: usize = 20_000;

/// The most instructions that each call has taken.
#[derive(Clone, Copy, Debug, Default)]
struct Worst {
    allocate: u32,
    allocate_aligned: u32,
    free: u32,
    read_figures: u32,
}

/// As docs/firmware.md states them.
const BOUNDS: Worst = Worst { allocate: 1000, allocate_aligned: 4500, free: 600, read_figures: 400 };

static TABLES: StaticTables<{ 3 << 20 }> = StaticTables::new();

/// Runs `call`, and raises `worst` to the instructions that it took.
#[inline(never)]
fn count<T>(worst: &mut u32, call: impl FnOnce() -> T) -> T {
    // The timer ticks every 40 ns, and QEMU is told to take 256 ns an instruction.
    let before = SYST::get_current();
    let result = black_box(black_box(call)());
    let ticks = before.wrapping_sub(SYST::get_current()) & 0xff_ffff;
    *worst = (*worst).max(ticks * 40 / 256);
    result
}

struct Trial<'a> {
    placer: Placer,
    blocks: &'a mut [Option<Block>],
    worst: Worst,
}

impl Trial<'_> {
    fn allocate(&mut self, size: u64, align: u64) -> Option<Block> {
        let worst = if align > UNIT { &mut self.worst.allocate_aligned } else { &mut self.worst.allocate };
        count(worst, || self.placer.allocate(size, align)).ok()
    }

    fn free(&mut self, index: usize) {
        if let Some(block) = self.blocks[index].take() {
            count(&mut self.worst.free, || self.placer.free(block)).unwrap();
        }
    }

    /// Random sizes and alignments, freed in random order.
    fn churn(&mut self) {
        let (mut rng, blocks) = (Rng::with_seed(1), self.blocks.len());
        for step in 0..blocks + STEPS {
            let index = if step < blocks { step } else { rng.usize(..blocks) };
            self.free(index);
            let (largest, align) = (KIB << rng.u32(..13), if rng.bool() { 1 } else { KIB << rng.u32(..12) });
            self.blocks[index] = Some(self.allocate(rng.u64(1..largest), align).expect("there is room"));
            let placer = &self.placer;
            count(&mut self.worst.read_figures, || {
                (
                    placer.used(),
                    placer.capacity() - placer.used(),
                    placer.peak_used(),
                    placer.largest_available(),
                )
            });
        }
        (0..blocks).for_each(|index| self.free(index));
    }

    /// The search at its worst: every class that it tries is full of holes that are too short or misaligned.
    fn near_misses(&mut self) {
        for index in 0..self.blocks.len() {
            let size = if index % 2 == 0 { UNIT } else { 64 * KIB + (index as u64 / 2 % 10) * 4 * KIB };
            self.blocks[index] = self.allocate(size, 1);
        }
        (1..self.blocks.len()).step_by(2).for_each(|index| self.free(index));
        for (size, align) in [(65 * KIB, 1), (65 * KIB, 4 * KIB), (64 * KIB, 64 * MIB), (65 * KIB, 8 * KIB)] {
            let block = self.allocate(size, align).expect("there is room");
            self.placer.free(block).unwrap();
        }
        (0..self.blocks.len()).for_each(|index| self.free(index));
    }
}

fn measure(blocks: &mut [Option<Block>]) -> Worst {
    let mut placer = Placer::new(UNIT, &TABLES);
    placer.reserve_records(2 * (blocks.len() as u32 + 2)).unwrap();
    placer.add_range(Range::new(GIB, 64 * GIB)).unwrap();
    let table_bytes = placer.table_bytes();
    let mut trial = Trial { placer, blocks, worst: Worst::default() };
    trial.churn();
    trial.near_misses();
    assert_eq!((trial.placer.largest_available(), trial.placer.table_bytes()), (64 * GIB, table_bytes));
    hprintln!("{:6} blocks, {:7} bytes of tables: {:?}", trial.blocks.len(), table_bytes, trial.worst);
    trial.worst
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut BLOCKS: [Option<Block>; BLOCK_COUNTS[3]] = [None; BLOCK_COUNTS[3]];

    let mut timer = cortex_m::Peripherals::take().unwrap().SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(0xff_ffff);
    timer.enable_counter();
    let mut known = 0;
    count(&mut known, || ());
    known = 0;
    // SAFETY: the instructions do nothing.
    count(&mut known, || unsafe { core::arch::asm!(".rept 200", "nop", ".endr") });
    assert!(
        (200..220).contains(&known),
        "200 instructions counted as {known}: run QEMU with -icount shift=8"
    );

    for blocks in BLOCK_COUNTS {
        let worst = measure(&mut BLOCKS[..blocks]);
        assert!(worst.allocate <= BOUNDS.allocate && worst.allocate_aligned <= BOUNDS.allocate_aligned);
        assert!(worst.free <= BOUNDS.free && worst.read_figures <= BOUNDS.read_figures);
    }
    exit(true)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    fail(info)
}
