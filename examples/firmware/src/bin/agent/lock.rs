//! The pool's lock on a single core.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cortex_m::{interrupt, register::primask};

/// Masks interrupts while it is held. Only couloir takes it, and couloir releases its locks in reverse order.
pub struct MaskInterrupts {
    held: AtomicBool,
    were_enabled: AtomicBool,
}

// SAFETY: on one core with interrupts masked, nothing else runs; `held` refuses the holder itself.
unsafe impl lock_api::RawMutex for MaskInterrupts {
    const INIT: Self = Self { held: AtomicBool::new(false), were_enabled: AtomicBool::new(false) };
    type GuardMarker = lock_api::GuardNoSend;

    fn lock(&self) {
        assert!(self.try_lock(), "a lock was taken twice");
    }

    fn try_lock(&self) -> bool {
        let were_enabled = primask::read().is_active();
        interrupt::disable();
        let is_free = !self.held.swap(true, Relaxed);
        if is_free {
            self.were_enabled.store(were_enabled, Relaxed);
        }
        is_free
    }

    unsafe fn unlock(&self) {
        self.held.store(false, Relaxed);
        if self.were_enabled.load(Relaxed) {
            // SAFETY: they were enabled when this lock was taken, and every later lock has been released.
            unsafe { interrupt::enable() };
        }
    }
}
