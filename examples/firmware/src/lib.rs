//! What the programs share: static memory, the timer, and reporting to the host.
#![no_std]

use core::alloc::Layout;
use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::ptr::NonNull;

use cortex_m::peripheral::{SYST, syst::SystClkSource};
use cortex_m_semihosting::{debug, heprintln};
use couloir_core::TableSource;
use critical_section::Mutex;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Ends the run, with exit status 0 if it `passed` and 1 if not.
pub fn exit(passed: bool) -> ! {
    loop {
        debug::exit(if passed { debug::EXIT_SUCCESS } else { debug::EXIT_FAILURE });
    }
}

/// For a panic handler: a failed check ends here.
pub fn fail(info: &PanicInfo) -> ! {
    cortex_m::interrupt::disable();
    heprintln!("{}", info);
    exit(false)
}

/// For a panic handler: no such symbol exists, so the program links only if nothing in it can panic.
pub fn forbid_panics() -> ! {
    unsafe extern "C" {
        safe fn a_panic_path_is_linked() -> !;
    }
    a_panic_path_is_linked()
}

/// Raises `SysTick` once in each `period` of the core's clock.
pub fn start_timer(timer: &mut SYST, period: u32) {
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(period);
    timer.clear_current();
    timer.enable_interrupt();
    timer.enable_counter();
}

/// `N` static bytes, handed out in order and never reused: all that tables sized up front need.
pub struct StaticTables<const N: usize> {
    bytes: UnsafeCell<[MaybeUninit<u8>; N]>,
    used: Mutex<Cell<usize>>,
}

// SAFETY: the bytes are only handed out, each once, inside a critical section.
unsafe impl<const N: usize> Sync for StaticTables<N> {}

impl<const N: usize> StaticTables<N> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self { bytes: UnsafeCell::new([MaybeUninit::uninit(); N]), used: Mutex::new(Cell::new(0)) }
    }
}

// SAFETY: each call returns aligned bytes of the array that no earlier call has.
unsafe impl<const N: usize> TableSource for StaticTables<N> {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        critical_section::with(|section| {
            let (base, used) = (self.bytes.get().cast::<u8>(), self.used.borrow(section));
            let gap = (base.addr() + used.get()).wrapping_neg() & (layout.align() - 1);
            let start = used.get().checked_add(gap)?;
            used.set(start.checked_add(layout.size()).filter(|&end| end <= N)?);
            NonNull::new(base.wrapping_add(start))
        })
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
}
