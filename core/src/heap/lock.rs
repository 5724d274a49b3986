//! What guards a heap.

use lock_api::RawMutex;

/// A lock for a [`Heap`](crate::Heap): any [`lock_api::RawMutex`], or `CriticalSection`. It is sealed.
pub trait HeapLock: sealed::Exclusive {}

impl<L: sealed::Exclusive> HeapLock for L {}

pub(super) mod sealed {
    /// Runs closures one at a time. A critical section cannot soundly be a `RawMutex`, whose guards may be
    /// dropped in any order.
    pub trait Exclusive {
        const UNLOCKED: Self;

        /// `work` must not unwind.
        fn with<T>(&self, work: impl FnOnce() -> T) -> T;

        /// Like `with`, but `None` instead of waiting.
        fn try_with<T>(&self, work: impl FnOnce() -> T) -> Option<T>;
    }
}

impl<L: RawMutex> sealed::Exclusive for L {
    const UNLOCKED: Self = L::INIT;

    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce() -> T) -> T {
        self.lock();
        let result = work();
        // SAFETY: locked above.
        unsafe { self.unlock() };
        result
    }

    #[inline]
    fn try_with<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.try_lock().then(|| {
            let result = work();
            // SAFETY: `try_lock` succeeded.
            unsafe { self.unlock() };
            result
        })
    }
}

/// A spin lock, for targets that have compare-and-swap. An interrupt handler must use the `try_` calls with it.
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
#[derive(Debug)]
pub struct Spin(spin::mutex::SpinMutex<()>);

// SAFETY: every call goes to a lock that keeps the same contract.
#[cfg(all(feature = "spin", target_has_atomic = "8"))]
unsafe impl RawMutex for Spin {
    const INIT: Self = Self(RawMutex::INIT);

    type GuardMarker = lock_api::GuardSend;

    #[inline]
    fn lock(&self) {
        RawMutex::lock(&self.0);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        RawMutex::try_lock(&self.0)
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

/// The platform's critical section, which masks interrupts, so that their handlers can allocate too.
///
/// A handler that it does not mask, such as that of a non-maskable interrupt, must not use the heap.
#[cfg(feature = "critical-section")]
#[derive(Debug)]
#[non_exhaustive]
pub struct CriticalSection;

#[cfg(feature = "critical-section")]
impl sealed::Exclusive for CriticalSection {
    const UNLOCKED: Self = Self;

    /// Critical sections nest, but the heap calls no outside code, so it never enters itself.
    #[inline(always)]
    fn with<T>(&self, work: impl FnOnce() -> T) -> T {
        critical_section::with(|_| work())
    }

    #[inline]
    fn try_with<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        Some(self.with(work))
    }
}
