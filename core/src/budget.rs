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
    /// The part of `held` that is not on its way from or to the backend, and the most that it has been.
    settled: u64,
    peak: u64,
    /// Slow paths that may have memory in transit.
    in_transit: u32,
    /// How many such have ever begun.
    begun: u64,
    turns: Turns,
}

impl Account {
    fn settle(&mut self, bytes: u64) {
        self.settled += bytes;
        self.peak = self.peak.max(self.settled);
    }
}

/// The requests that wait to be served alone, oldest first. Any of them can give up.
#[derive(Clone, Copy)]
struct Turns {
    /// The ticket whose turn it is.
    first: u64,
    /// How many tickets there are from that one on, and a bit for each that is still held.
    issued: u32,
    held: u64,
}

/// A place in a budget's queue. Dropping it lets the next one go on.
pub(crate) struct Ticket<'a, L: RawMutex> {
    budget: &'a Budget<L>,
    number: u64,
}

/// While it lives, memory may be in transit: charged or claimed, but neither live nor free.
pub(crate) struct Transit<'a, L: RawMutex> {
    budget: &'a Budget<L>,
    /// Its number, unless another was under way when it began.
    alone: Option<u64>,
}

impl<L: RawMutex> Budget<L> {
    /// A budget of `limit` bytes, whose pools also stop growing when the device has only `headroom` bytes free.
    #[must_use]
    pub const fn new(limit: Option<u64>, headroom: u64) -> Self {
        let limit = match limit {
            Some(limit) => limit,
            None => u64::MAX,
        };
        Self(Mutex::new(Account {
            limit,
            headroom,
            held: 0,
            settled: 0,
            peak: 0,
            in_transit: 0,
            begun: 0,
            turns: Turns { first: 0, issued: 0, held: 0 },
        }))
    }

    /// The most that the pools may hold.
    pub fn limit(&self) -> Option<u64> {
        Some(self.0.lock().limit).filter(|&limit| limit != u64::MAX)
    }

    /// Changes the limit, which stops growth. [`Pool::set_limit`](crate::Pool::set_limit) also makes the pools give up what
    /// they hold above it.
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
            account.in_transit = 0;
            account.turns =
                Turns { first: account.turns.first + u64::from(account.turns.issued), issued: 0, held: 0 };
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
        let mut account = self.0.lock();
        account.held += bytes;
        account.settle(bytes);
    }

    pub(crate) fn peak(&self) -> u64 {
        self.0.lock().peak
    }

    pub(crate) fn reset_peak(&self) {
        let mut account = self.0.lock();
        account.peak = account.settled;
    }

    /// Takes over the charge for `bytes` that an earlier [`Charge::keep`] left standing.
    pub(crate) fn take_charge(&self, bytes: u64) -> Charge<'_, L> {
        self.0.lock().settled -= bytes;
        Charge { budget: self, bytes }
    }

    /// What the pools hold beyond a limit that has been lowered.
    pub(crate) fn excess(&self) -> u64 {
        let account = self.0.lock();
        account.held.saturating_sub(account.limit)
    }

    pub(crate) fn begin_transit(&self) -> Transit<'_, L> {
        let mut account = self.0.lock();
        (account.in_transit, account.begun) = (account.in_transit + 1, account.begun + 1);
        Transit { budget: self, alone: (account.in_transit == 1).then_some(account.begun) }
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.0.lock().in_transit == 0
    }

    /// The numbers of the tickets in the queue.
    pub(crate) fn queue(&self) -> core::ops::Range<u64> {
        let turns = self.0.lock().turns;
        turns.first..turns.first + u64::from(turns.issued)
    }

    /// Joins the queue, unless it is full.
    pub(crate) fn take_ticket(&self) -> Option<Ticket<'_, L>> {
        let turns = &mut self.0.lock().turns;
        turns.held |= 1_u64.checked_shl(turns.issued)?;
        turns.issued += 1;
        Some(Ticket { budget: self, number: turns.first + u64::from(turns.issued - 1) })
    }
}

impl<L: RawMutex> Ticket<'_, L> {
    pub(crate) fn is_first(&self) -> bool {
        self.budget.0.lock().turns.first >= self.number
    }
}

impl<L: RawMutex> Drop for Ticket<'_, L> {
    fn drop(&mut self) {
        let turns = &mut self.budget.0.lock().turns;
        // A fork empties the queue.
        let Some(place) = self.number.checked_sub(turns.first) else { return };
        turns.held &= !(1 << place);
        let gone = turns.held.trailing_zeros().min(turns.issued);
        turns.held = turns.held.checked_shr(gone).unwrap_or(0);
        (turns.first, turns.issued) = (turns.first + u64::from(gone), turns.issued - gone);
    }
}

impl<L: RawMutex> Transit<'_, L> {
    /// Whether no other has overlapped with this one, so that a shortage that it met is real.
    pub(crate) fn is_alone(&self) -> bool {
        self.alone == Some(self.budget.0.lock().begun)
    }
}

impl<L: RawMutex> Drop for Transit<'_, L> {
    fn drop(&mut self) {
        let mut account = self.budget.0.lock();
        account.in_transit = account.in_transit.saturating_sub(1);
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
        self.budget.0.lock().settle(bytes);
    }
}

impl<L: RawMutex> Drop for Charge<'_, L> {
    fn drop(&mut self) {
        self.budget.0.lock().held -= self.bytes;
    }
}
