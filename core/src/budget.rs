//! The memory that the pools of one device may hold between them.

use lock_api::{Mutex, RawMutex};

/// A limit and a headroom, shared by the pools whose [`Platform`](crate::Platform) returns it.
///
/// Its lock is taken last: alone, or under one pool's.
pub struct Budget<L: RawMutex>(Mutex<L, Ledger>);

#[derive(Clone, Copy)]
struct Ledger {
    limit: u64,
    headroom: u64,
    held: u64,
    /// Slow paths under way, which may hold memory in transit.
    errands: u32,
    /// Slow paths ever begun.
    begun: u64,
}

/// Lets a slow path tell whether it ran alone.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    number: u64,
    had_company: bool,
}

impl<L: RawMutex> Budget<L> {
    /// A budget of `limit` bytes, whose pools also stop growing when the device has only `headroom` bytes free.
    #[must_use]
    pub const fn new(limit: Option<u64>, headroom: u64) -> Self {
        let limit = match limit {
            Some(limit) => limit,
            None => u64::MAX,
        };
        Self(Mutex::new(Ledger { limit, headroom, held: 0, errands: 0, begun: 0 }))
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
        let mut ledger = unsafe { self.0.make_guard_unchecked() };
        if in_child {
            // The other threads are gone, so nothing is to be waited for.
            ledger.errands = 0;
        }
    }

    pub(crate) fn room(&self) -> u64 {
        let ledger = self.0.lock();
        ledger.limit.saturating_sub(ledger.held)
    }

    /// Charges as many whole `step`s of `bytes` as fit, and returns what it charged.
    pub(crate) fn charge(&self, bytes: u64, step: u64) -> u64 {
        let mut ledger = self.0.lock();
        let fits = bytes.min(ledger.limit.saturating_sub(ledger.held));
        let granted = fits - fits.checked_rem(step).unwrap_or(0);
        ledger.held += granted;
        granted
    }

    pub(crate) fn refund(&self, bytes: u64) {
        self.0.lock().held -= bytes;
    }

    /// Begins a slow path; if `alone`, only when no other is under way.
    pub(crate) fn enter(&self, alone: bool) -> Option<Ticket> {
        let mut ledger = self.0.lock();
        let had_company = ledger.errands > 0;
        if alone && had_company {
            return None;
        }
        ledger.errands += 1;
        ledger.begun += 1;
        Some(Ticket { number: ledger.begun, had_company })
    }

    pub(crate) fn ran_alone(&self, ticket: Ticket) -> bool {
        !ticket.had_company && self.0.lock().begun == ticket.number
    }

    pub(crate) fn leave(&self) {
        let mut ledger = self.0.lock();
        ledger.errands = ledger.errands.saturating_sub(1);
    }
}
