//! Locking by masking interrupts.
//!
//! Critical sections must nest, and the guards of a public `RawMutex` can be dropped in any order. So
//! [`CriticalSection`] by itself is only a flag, and the private [`Masking`] keeps the section open.

use core::cell::Cell;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use critical_section::RestoreState;
use lock_api::RawMutex;

/// The platform's critical section, as the lock of a heap, a pool or lent tables. It needs no compare-and-swap.
///
/// couloir masks interrupts while it holds this lock, so their handlers can allocate too. A handler that is not
/// masked, such as that of a non-maskable interrupt, must not. In a mutex of your own it masks nothing.
#[derive(Debug)]
#[non_exhaustive]
pub struct CriticalSection(AtomicBool);

// SAFETY: the flag changes only inside a critical section, which also orders memory.
unsafe impl RawMutex for CriticalSection {
    const INIT: Self = Self(AtomicBool::new(false));

    type GuardMarker = lock_api::GuardSend;

    fn lock(&self) {
        while !self.try_lock() {}
    }

    fn try_lock(&self) -> bool {
        critical_section::with(|_| (!self.0.load(Relaxed)).then(|| self.0.store(true, Relaxed)).is_some())
    }

    unsafe fn unlock(&self) {
        critical_section::with(|_| self.0.store(false, Relaxed));
    }
}

#[inline(always)]
pub(crate) fn masks_interrupts<L>() -> bool {
    typeid::of::<L>() == typeid::of::<CriticalSection>()
}

/// The lock `L`, held inside a critical section if it is [`CriticalSection`].
pub(crate) struct Masking<L>(L, Cell<RestoreState>);

// SAFETY: only the holder of the lock touches the cell.
unsafe impl<L: Sync> Sync for Masking<L> {}

// SAFETY: `L` excludes. The sections nest, since this crate drops its guards in reverse order.
unsafe impl<L: RawMutex> RawMutex for Masking<L> {
    const INIT: Self = Self(L::INIT, Cell::new(RestoreState::invalid()));

    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        // SAFETY: `unlock` ends the section.
        let section = masks_interrupts::<L>().then(|| unsafe { critical_section::acquire() });
        self.0.lock();
        section.inspect(|&restore| self.1.set(restore));
    }

    fn try_lock(&self) -> bool {
        !masks_interrupts::<L>() && self.0.try_lock()
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        let section = masks_interrupts::<L>().then(|| self.1.get());
        // SAFETY: the caller holds the lock, and `lock` began the section.
        unsafe {
            self.0.unlock();
            section.inspect(|&restore| critical_section::release(restore));
        }
    }
}
