//! The least that a program with a fixed range links: set-up, allocate and free. It cannot panic.
#![no_std]
#![no_main]

use core::hint::black_box;
use core::mem::ManuallyDrop;

use couloir_core::{Placer, Range, Refusal};
use couloir_firmware::{GIB, MIB, StaticTables, exit, forbid_panics};

static TABLES: StaticTables<8192> = StaticTables::new();

fn run() -> Result<bool, Refusal> {
    // `black_box` keeps the compiler from dropping the paths that these arguments do not take.
    let mut placer = ManuallyDrop::new(Placer::new(black_box(512), &TABLES));
    let placer = black_box(&mut *placer);
    placer.reserve_records(black_box(100))?;
    placer.add_range(black_box(Range::new(GIB, 64 * GIB)))?;
    let block = black_box(&mut *placer).allocate(black_box(3 * GIB), black_box(MIB))?;
    black_box(&mut *placer).free(black_box(block))?;
    Ok(block.addr() == GIB && placer.used() == 0)
}

#[cortex_m_rt::entry]
fn main() -> ! {
    exit(run() == Ok(true))
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    forbid_panics()
}
