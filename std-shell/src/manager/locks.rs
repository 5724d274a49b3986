//! The manager's two kinds of lock, both of which a forked child can use.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use couloir_core::Refusal;

use crate::fork::{Link, Member, Rank};
use crate::sync::{Mutex, OsLock};

/// Data under a short lock that is held across a fork. Under it, take no other of its kind, call no driver or
/// user code, and drop no pool.
pub(super) struct Guarded<T: Send + 'static>(Box<Registered<T>>);

/// Its own cache lines keep the locks of different devices apart.
#[repr(align(128))]
struct Registered<T> {
    data: Mutex<T>,
    link: Link,
}

impl<T: Send + 'static> Guarded<T> {
    pub(super) fn new(data: T) -> Self {
        let this = Self(Box::new(Registered { data: Mutex::new(data), link: Link::new() }));
        // SAFETY: the value stays in its box, and leaves the registry first thing when it is dropped.
        unsafe { this.0.link.join(&*this.0) };
        this
    }

    #[inline]
    pub(super) fn lock(&self) -> lock_api::MutexGuard<'_, OsLock, T> {
        self.0.data.lock()
    }
}

impl<T: Default + Send + 'static> Default for Guarded<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Send + 'static> Drop for Guarded<T> {
    fn drop(&mut self) {
        self.0.link.leave();
    }
}

impl<T: Send> Member for Registered<T> {
    fn before_fork(&self, rank: Rank) {
        if rank == Rank::Shell {
            std::mem::forget(self.data.lock());
        }
    }

    unsafe fn after_fork(&self, rank: Rank, _: bool) {
        if rank == Rank::Shell {
            // SAFETY: `before_fork` took the lock on this thread.
            unsafe { self.data.force_unlock() };
        }
    }
}

/// Lets one thread at a time do rare, slow work that calls drivers or user code. It guards no data, so a forked
/// child takes it over from a thread that is gone.
#[derive(Default)]
pub(super) struct Gate(AtomicU64);

pub(super) struct Turn<'a>(&'a Gate);

/// The process's generation, from 1, above the thread's id.
fn this_thread() -> u64 {
    (crate::fork::watch() + 1) << 32
        | u64::from(rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
}

impl Gate {
    pub(super) fn is_held_here(&self) -> bool {
        self.0.load(Ordering::Relaxed) == this_thread()
    }

    /// Refuses a thread that is inside already, as when a hook calls back.
    pub(super) fn enter(&self) -> Result<Turn<'_>, Refusal> {
        let me = this_thread();
        let process = me >> 32;
        let vacant = |holder: u64| (holder >> 32 != process).then_some(me);
        loop {
            match self.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, vacant) {
                Ok(_) => return Ok(Turn(self)),
                Err(holder) if holder == me => return Err(Refusal::Busy),
                Err(_) => std::thread::sleep(POLL),
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.0.store(0, Ordering::Release);
    }
}

const POLL: Duration = Duration::from_micros(100);

/// Calls `attempt` until it gives a value, or `timeout` is over.
pub(super) fn poll<T>(timeout: Duration, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Refusal> {
    let mut started = None;
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        if started.get_or_insert_with(Instant::now).elapsed() >= timeout {
            return Err(Refusal::Busy);
        }
        std::thread::sleep(POLL);
    }
}
