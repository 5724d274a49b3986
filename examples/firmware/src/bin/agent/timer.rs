//! The timer interrupt, which allocates in three ways wherever it happens to land.

use alloc::boxed::Box;
use alloc::vec;
use core::alloc::Layout;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cortex_m::peripheral::{SCB, SYST};
use cortex_m_rt::exception;
use couloir_core::{Heap, Refusal, Spin};
use couloir_firmware::KIB;

use crate::shadow::Owned;

/// About 80,000 instructions of the main loop between interrupts.
pub const PERIOD: u32 = 500_009;

pub static TICKS: AtomicU32 = AtomicU32::new(0);
/// Times that the interrupt landed inside a call to [`SPIN_HEAP`].
pub static REFUSALS: AtomicU32 = AtomicU32::new(0);

static mut REGION: [MaybeUninit<u8>; 8192] = [MaybeUninit::uninit(); _];
/// A heap that never masks interrupts, so a handler may only try.
// SAFETY: nothing else uses `REGION`.
pub static SPIN_HEAP: Heap<Spin> = unsafe { Heap::with_region((&raw mut REGION).cast(), 8192) };

#[exception]
fn SysTick() {
    static mut MESSAGE: Option<Box<[u8]>> = None;
    let tick = TICKS.fetch_add(1, Relaxed);

    // From the global heap, under a critical section. The last message must have survived the main loop.
    let last = MESSAGE.replace(vec![tick as u8; 1 + tick as usize % 200].into());
    assert!(last.iter().flatten().all(|&byte| byte == (tick - 1) as u8));

    // From the device pool. The interrupted code may be in the middle of a backend call.
    Owned::allocate(4 * KIB, 512).free();

    let layout = Layout::new::<[u32; 8]>();
    match SPIN_HEAP.try_allocate(layout) {
        // SAFETY: just allocated. Nothing can have taken the lock since.
        Ok(block) => unsafe { SPIN_HEAP.try_deallocate(block, layout) }.unwrap(),
        Err(refusal) => {
            assert_eq!(refusal, Refusal::Busy);
            REFUSALS.fetch_add(1, Relaxed);
        }
    }

    // The period starts now, so that a slow trip through the backend cannot starve the main loop.
    // SAFETY: one write to the timer's counter, which the main loop does not use.
    unsafe { (*SYST::PTR).cvr.write(0) };
    SCB::clear_pendst();
}
