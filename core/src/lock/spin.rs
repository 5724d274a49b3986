//! A spin lock.

use lock_api::RawMutex;

/// A spin lock, for targets that have compare-and-swap. An interrupt handler must use the `try_` calls with it.
#[derive(Debug)]
pub struct Spin(spin::mutex::SpinMutex<()>);

// SAFETY: every call goes to a lock that keeps the same contract.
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
