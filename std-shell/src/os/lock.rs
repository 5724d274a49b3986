//! Locks that a forked child can use.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use couloir_core::Refusal;

use super::fork::{Member, Process, Registered, holds_every_lock};
pub(crate) use super::fork::{Mutex, OsLock};
use super::threads::wait_until;

/// Data under a short lock that is held across a fork. Under it, take no other `ForkLock`, call no driver or user
/// code, and drop no pool.
pub(crate) struct ForkLock<T>(Arc<Registered<Mutex<T>>>);

impl<T> ForkLock<T> {
    #[inline]
    pub(crate) fn lock(&self) -> lock_api::MutexGuard<'_, OsLock, T> {
        self.0.lock()
    }

    pub(crate) fn try_lock(&self) -> Option<lock_api::MutexGuard<'_, OsLock, T>> {
        self.0.try_lock()
    }
}

impl<T: Default + Send + 'static> Default for ForkLock<T> {
    fn default() -> Self {
        Self(Registered::new(|_| Mutex::default()))
    }
}

impl<T: Send> Member for Mutex<T> {
    fn before_fork(&self) {
        std::mem::forget(self.lock());
    }

    unsafe fn after_fork(&self, _: bool) {
        // SAFETY: `before_fork` took the lock on this thread.
        unsafe { self.force_unlock() };
    }
}

/// A lock of a global allocator. Fork handlers that were registered before ours run while the forking thread holds it, and may
/// allocate: so that thread passes.
pub(crate) struct HeapLock(OsLock);

// SAFETY: a thread that passes holds the lock already, and is in the middle of no other use of it.
unsafe impl lock_api::RawMutex for HeapLock {
    const INIT: Self = Self(<OsLock as lock_api::RawMutex>::INIT);
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.0.lock();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock() || holds_every_lock()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if !holds_every_lock() {
            // SAFETY: the caller's promise.
            unsafe { self.0.unlock() };
        }
    }
}

/// Lets one thread at a time do rare, slow work that calls drivers or user code, such as opening a pool. It guards no
/// data, so a forked child takes it over from a thread that is gone.
#[derive(Default)]
pub(crate) struct InitLock(AtomicU64);

pub(crate) struct InitGuard<'a>(&'a InitLock);

/// A number that is not zero: the process in the high half, and the calling thread's id in the low.
fn this_thread() -> u64 {
    (Process::current().0 + 1) << 32
        | u64::from(rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
}

impl InitLock {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn is_held_here(&self) -> bool {
        self.0.load(Ordering::Relaxed) == this_thread()
    }

    /// Refuses a thread that holds it already, as when a hook calls back.
    pub(crate) fn enter(&self) -> Result<InitGuard<'_>, Refusal> {
        let me = this_thread();
        let vacant = |holder: u64| (holder >> 32 != me >> 32).then_some(me);
        wait_until(Duration::MAX, || {
            match self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, vacant) {
                Ok(_) => Some(Ok(InitGuard(self))),
                Err(holder) => (holder == me).then_some(Err(Refusal::Busy)),
            }
        })?
    }
}

impl Drop for InitGuard<'_> {
    fn drop(&mut self) {
        self.0.0.store(0, Ordering::Release);
    }
}
