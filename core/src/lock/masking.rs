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
pub struct CriticalSection {
    held: AtomicBool,
}

/// Its odd size lets [`Masking`] rule out other locks at compile time. Otherwise an unoptimised program would need a
/// critical section to link, whatever its lock.
#[allow(unreachable_pub, dead_code, reason = "it is an associated type of a public one, and is never made")]
pub struct MaskingMarker([u8; 251]);

// SAFETY: the flag changes only inside a critical section, which also orders memory.
unsafe impl RawMutex for CriticalSection {
    const INIT: Self = Self { held: AtomicBool::new(false) };

    type GuardMarker = MaskingMarker;

    fn lock(&self) {
        while !self.try_lock() {}
    }

    fn try_lock(&self) -> bool {
        critical_section::with(|_| {
            (!self.held.load(Relaxed)).then(|| self.held.store(true, Relaxed)).is_some()
        })
    }

    unsafe fn unlock(&self) {
        critical_section::with(|_| self.held.store(false, Relaxed));
    }
}

/// The lock `L`; or if that is [`CriticalSection`], a critical section, with how to end it while it is held.
pub(crate) struct Masking<L>(L, Cell<Option<RestoreState>>);

impl<L: RawMutex> Masking<L> {
    pub(super) const MAY_MASK: bool = size_of::<L::GuardMarker>() == size_of::<MaskingMarker>();

    #[inline(always)]
    pub(super) fn masks() -> bool {
        typeid::of::<L>() == typeid::of::<CriticalSection>()
    }
}

// SAFETY: the cell is touched only inside a critical section.
unsafe impl<L: Sync> Sync for Masking<L> {}

// SAFETY: `L` excludes, or else the section and the cell do. The sections nest, since this crate drops its guards in
// reverse order.
unsafe impl<L: RawMutex> RawMutex for Masking<L> {
    const INIT: Self = Self(L::INIT, Cell::new(None));

    type GuardMarker = lock_api::GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if Self::MAY_MASK && Self::masks() { while !self.try_lock() {} } else { self.0.lock() }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        if !(Self::MAY_MASK && Self::masks()) {
            return self.0.try_lock();
        }
        // SAFETY: the section ends just below if the holder itself is calling, and otherwise in `unlock`.
        unsafe {
            let (restore, is_free) = (critical_section::acquire(), self.1.get().is_none());
            if is_free {
                self.1.set(Some(restore))
            } else {
                critical_section::release(restore)
            }
            is_free
        }
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        // SAFETY: the caller holds the lock, so `try_lock` began the section if there is one.
        unsafe {
            if Self::MAY_MASK
                && let Some(restore) = self.1.take()
            {
                critical_section::release(restore);
            } else {
                self.0.unlock();
            }
        }
    }
}
