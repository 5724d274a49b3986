//! What guards a heap.

use lock_api::RawMutex;

/// A lock for a [`Heap`](crate::Heap): any [`lock_api::RawMutex`], such as `Spin` or `CriticalSection`. It is sealed.
pub trait HeapLock: sealed::Exclusive {}

impl<L: sealed::Exclusive> HeapLock for L {}

pub(super) mod sealed {
    /// Runs closures one at a time.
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
        // Critical sections nest, but the heap calls no outside code, so it never enters itself.
        #[cfg(feature = "critical-section")]
        if crate::lock::masking::masks_interrupts::<L>() {
            return critical_section::with(|_| work());
        }
        self.lock();
        let result = work();
        // SAFETY: locked above.
        unsafe { self.unlock() };
        result
    }

    #[inline]
    fn try_with<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        #[cfg(feature = "critical-section")]
        if crate::lock::masking::masks_interrupts::<L>() {
            return Some(self.with(work));
        }
        self.try_lock().then(|| {
            let result = work();
            // SAFETY: `try_lock` succeeded.
            unsafe { self.unlock() };
            result
        })
    }
}
