//! The memory that the pools of one device may hold between them.

use lock_api::RawMutex;

use crate::lock::Mutex;

/// A limit and a headroom, shared by the pools whose [`Platform`](crate::Platform) returns it.
///
/// Its lock is taken last: alone, or under one pool's.
pub struct Budget<L: RawMutex>(Mutex<L, Account>);

#[derive(Clone, Copy)]
struct Account {
    limit: u64,
    headroom: u64,
    held: u64,
    /// Slow paths under way, which may hold memory in transit.
    slow_paths: u32,
    /// Slow paths ever begun.
    begun: u64,
}

/// Lets a slow path tell whether it ran alone.
#[derive(Clone, Copy)]
pub(crate) struct SlowPathId {
    number: u64,
    overlapped: bool,
}

impl<L: RawMutex> Budget<L> {
    /// A budget of `limit` bytes, whose pools also stop growing when the device has only `headroom` bytes free.
    #[must_use]
    pub const fn new(limit: Option<u64>, headroom: u64) -> Self {
        let limit = match limit {
            Some(limit) => limit,
            None => u64::MAX,
        };
        Self(Mutex::new(Account { limit, headroom, held: 0, slow_paths: 0, begun: 0 }))
    }

    /// The most that the pools may hold.
    pub fn limit(&self) -> Option<u64> {
        Some(self.0.lock().limit).filter(|&limit| limit != u64::MAX)
    }

    /// Changes the limit. Pools that hold more keep it, and do not grow.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.0.lock().limit = limit.unwrap_or(u64::MAX);
    }

    /// The device memory that is left to others.
    pub fn headroom(&self) -> u64 {
        self.0.lock().headroom
    }

    /// What the pools hold now.
    pub fn held(&self) -> u64 {
        self.0.lock().held
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy. Call it after
    /// [`Pool::before_fork`](crate::Pool::before_fork) on every pool.
    #[doc(hidden)]
    pub fn before_fork(&self) {
        core::mem::forget(self.0.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork), in the parent or the child.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    #[doc(hidden)]
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        let mut account = unsafe { self.0.make_guard_unchecked() };
        if in_child {
            // The other threads are gone, so nothing is to be waited for.
            account.slow_paths = 0;
        }
    }

    pub(crate) fn room(&self) -> u64 {
        let account = self.0.lock();
        account.limit.saturating_sub(account.held)
    }

    /// Charges as many whole `step`s of `bytes` as fit.
    pub(crate) fn charge(&self, bytes: u64, step: u64) -> Charge<'_, L> {
        let mut account = self.0.lock();
        let fits = bytes.min(account.limit.saturating_sub(account.held));
        let bytes = fits - fits.checked_rem(step).unwrap_or(0);
        account.held += bytes;
        Charge { budget: self, bytes }
    }

    /// Charges `bytes` that a pool holds whether or not they fit.
    pub(crate) fn overdraw(&self, bytes: u64) {
        self.0.lock().held += bytes;
    }

    /// Takes over the charge for `bytes` that an earlier [`Charge::keep`] left standing.
    pub(crate) fn take_charge(&self, bytes: u64) -> Charge<'_, L> {
        Charge { budget: self, bytes }
    }

    /// Begins a slow path; if `alone`, only when no other is under way.
    pub(crate) fn enter(&self, alone: bool) -> Option<SlowPathId> {
        let mut account = self.0.lock();
        let overlapped = account.slow_paths > 0;
        if alone && overlapped {
            return None;
        }
        account.slow_paths += 1;
        account.begun += 1;
        Some(SlowPathId { number: account.begun, overlapped })
    }

    pub(crate) fn ran_alone(&self, id: SlowPathId) -> bool {
        !id.overlapped && self.0.lock().begun == id.number
    }

    pub(crate) fn leave(&self) {
        let mut account = self.0.lock();
        account.slow_paths = account.slow_paths.saturating_sub(1);
    }
}

/// Bytes that count against a budget while they are on their way from or to the backend. Dropping it refunds them.
pub(crate) struct Charge<'a, L: RawMutex> {
    budget: &'a Budget<L>,
    bytes: u64,
}

impl<L: RawMutex> Charge<'_, L> {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Leaves `bytes` charged, since the pool now holds them.
    pub(crate) fn keep(&mut self, bytes: u64) {
        self.bytes -= bytes;
    }
}

impl<L: RawMutex> Drop for Charge<'_, L> {
    fn drop(&mut self) {
        self.budget.0.lock().held -= self.bytes;
    }
}
