//! The timer interrupt, which asks for a block wherever it lands, and leaves it for the main loop.

use core::cell::Cell;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cortex_m_rt::exception;
use couloir_core::{Block, Refusal};
use critical_section::Mutex;

use crate::POOL;

pub const PERIOD: u32 = 100_003;

pub static MAILBOX: Mutex<Cell<Option<Block>>> = Mutex::new(Cell::new(None));
pub static SERVED: AtomicU32 = AtomicU32::new(0);
pub static REFUSED: AtomicU32 = AtomicU32::new(0);

#[exception]
fn SysTick() {
    critical_section::with(|section| {
        let mailbox = MAILBOX.borrow(section);
        if mailbox.get().is_none() {
            // `allocate` would spin for ever whenever the main loop has the lock.
            let served =
                POOL.try_allocate(2048).inspect_err(|&refusal| assert_eq!(refusal, Refusal::WouldBlock));
            if served.is_ok() { &SERVED } else { &REFUSED }.fetch_add(1, Relaxed);
            mailbox.set(served.ok());
        }
    });
}
