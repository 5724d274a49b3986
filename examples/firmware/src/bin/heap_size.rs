//! The least that a program with a heap links: set-up, `alloc`, `realloc` and `dealloc`. It cannot panic.
#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::hint::black_box;
use core::mem::MaybeUninit;

use couloir_core::{CriticalSection, Heap};
use couloir_firmware::{exit, forbid_panics};

const SIZE: usize = 8192;
static mut REGION: [MaybeUninit<u8>; SIZE] = [MaybeUninit::uninit(); SIZE];
// SAFETY: nothing else uses `REGION`.
static HEAP: Heap<CriticalSection> = unsafe { Heap::with_region((&raw mut REGION).cast(), SIZE) };

#[cortex_m_rt::entry]
fn main() -> ! {
    let (heap, small, large) = black_box((&HEAP, Layout::new::<u64>(), Layout::new::<[u64; 200]>()));
    // SAFETY: each call gets the live block with its current layout.
    unsafe {
        let block = heap.alloc(small);
        let block = if block.is_null() { block } else { heap.realloc(block, small, large.size()) };
        if !block.is_null() {
            heap.dealloc(block, large);
        }
        exit(!block.is_null())
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    forbid_panics()
}
