//! What pools share: a limit on the memory that they hold, a queue for when it is short, and their device's captures.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use lock_api::RawMutex;

use crate::lock::Mutex;

/// A limit, shared by the pools whose [`Platform`](crate::Platform) returns it. A
/// [device's](crate::Platform::device_budget) also serves their requests in turn, and counts the captures under way.
///
/// Its lock is taken last: alone, or under one pool's.
pub struct Budget<L: RawMutex> {
    account: Mutex<L, Account>,
    /// Written only under the lock, and read without it.
    captures: AtomicU32,
}

/// The budgets that one pool draws on.
pub(crate) struct Budgets<'a, L: RawMutex> {
    pub(crate) own: &'a Budget<L>,
    /// It may be the same one.
    pub(crate) device: &'a Budget<L>,
}

#[derive(Clone, Copy)]
struct Account {
    limit: u64,
    held: u64,
    /// The part of `held` that is not on its way from or to the backend, and the most that it has been.
    settled: u64,
    peak: u64,
    /// Slow paths that may have memory in transit.
    in_transit: u32,
    /// How many such have ever begun.
    begun: u64,
    turns: Turns,
    /// Calls under way that would spoil a capture.
    blocking_calls: u32,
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
    /// A budget of `limit` bytes.
    #[must_use]
    pub const fn new(limit: Option<u64>) -> Self {
        let limit = match limit {
            Some(limit) => limit,
            None => u64::MAX,
        };
        let account = Account {
            limit,
            held: 0,
            settled: 0,
            peak: 0,
            in_transit: 0,
            begun: 0,
            turns: Turns { first: 0, issued: 0, held: 0 },
            blocking_calls: 0,
        };
        Self { account: Mutex::new(account), captures: AtomicU32::new(0) }
    }

    /// The most that the pools may hold.
    pub fn limit(&self) -> Option<u64> {
        Some(self.account.lock().limit).filter(|&limit| limit != u64::MAX)
    }

    /// Changes the limit, which stops growth. [`Pool::set_limit`](crate::Pool::set_limit) also makes the pools give up what
    /// they hold above it.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.account.lock().limit = limit.unwrap_or(u64::MAX);
    }

    /// What the pools hold now.
    pub fn held(&self) -> u64 {
        self.account.lock().held
    }

    /// The most that they have held together.
    pub fn peak(&self) -> u64 {
        self.account.lock().peak
    }

    /// Lowers the peak to the present value.
    pub fn reset_peak(&self) {
        let mut account = self.account.lock();
        account.peak = account.settled;
    }

    /// Whether one of the pools of this device has been told of a capture that has not ended.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.captures.load(Relaxed) > 0
    }

    /// Makes a `call` that would spoil a capture on this device, unless one is under way. None begins meanwhile.
    pub fn unless_capturing<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let mut account = Some(self.account.lock()).filter(|_| !self.is_capturing())?;
        account.blocking_calls += 1;
        drop(account);
        let result = call();
        self.account.lock().blocking_calls -= 1;
        Some(result)
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy. Call it after
    /// [`Pool::before_fork`](crate::Pool::before_fork) on every pool.
    pub fn before_fork(&self) {
        core::mem::forget(self.account.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork), in the parent or the child.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        let mut account = unsafe { self.account.make_guard_unchecked() };
        if in_child {
            // The other threads are gone, so nothing is to be waited for.
            (account.in_transit, account.blocking_calls) = (0, 0);
            account.turns =
                Turns { first: account.turns.first + u64::from(account.turns.issued), issued: 0, held: 0 };
        }
    }

    pub(crate) fn room(&self) -> u64 {
        let account = self.account.lock();
        account.limit.saturating_sub(account.held)
    }

    /// Holds as many whole `step`s of `bytes` as fit, and returns that much.
    fn hold(&self, bytes: u64, step: u64) -> u64 {
        let mut account = self.account.lock();
        let fits = bytes.min(account.limit.saturating_sub(account.held));
        let bytes = fits - fits.checked_rem(step).unwrap_or(0);
        account.held += bytes;
        bytes
    }

    /// What the pools hold beyond a limit that has been lowered.
    fn excess(&self) -> u64 {
        let account = self.account.lock();
        account.held.saturating_sub(account.limit)
    }

    pub(crate) fn count_captures(&self, change: i32) {
        let _locked = self.account.lock();
        self.captures.store(self.captures.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    pub(crate) fn has_blocking_calls(&self) -> bool {
        self.account.lock().blocking_calls > 0
    }

    pub(crate) fn begin_transit(&self) -> Transit<'_, L> {
        let mut account = self.account.lock();
        (account.in_transit, account.begun) = (account.in_transit + 1, account.begun + 1);
        Transit { budget: self, alone: (account.in_transit == 1).then_some(account.begun) }
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.account.lock().in_transit == 0
    }

    /// The numbers of the tickets in the queue.
    pub(crate) fn queue(&self) -> core::ops::Range<u64> {
        let turns = self.account.lock().turns;
        turns.first..turns.first + u64::from(turns.issued)
    }

    /// Joins the queue, unless it is full.
    pub(crate) fn take_ticket(&self) -> Option<Ticket<'_, L>> {
        let turns = &mut self.account.lock().turns;
        turns.held |= 1_u64.checked_shl(turns.issued)?;
        turns.issued += 1;
        Some(Ticket { budget: self, number: turns.first + u64::from(turns.issued - 1) })
    }
}

impl<L: RawMutex> Clone for Budgets<'_, L> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L: RawMutex> Copy for Budgets<'_, L> {}

impl<'a, L: RawMutex> Budgets<'a, L> {
    /// Its own, and then its device's if that is another.
    pub(crate) fn each(self) -> impl Iterator<Item = &'a Budget<L>> {
        [self.own, self.device].into_iter().take(if core::ptr::eq(self.own, self.device) { 1 } else { 2 })
    }

    /// Whether its own has less room than its device's.
    pub(crate) fn is_own_tighter(self) -> bool {
        self.own.room() < self.device.room()
    }

    pub(crate) fn room(self) -> u64 {
        self.own.room().min(self.device.room())
    }

    pub(crate) fn least_limit(self) -> Option<u64> {
        self.each().filter_map(Budget::limit).min()
    }

    /// The most that either holds beyond a limit that has been lowered.
    pub(crate) fn excess(self) -> u64 {
        self.own.excess().max(self.device.excess())
    }

    /// Charges as many whole `step`s of `bytes` as fit in both.
    pub(crate) fn charge(self, bytes: u64, step: u64) -> Charge<'a, L> {
        let allowed = self.own.hold(bytes, step);
        let bytes = self.each().nth(1).map_or(allowed, |device| device.hold(allowed, step));
        self.own.account.lock().held -= allowed - bytes;
        Charge { budgets: self, bytes }
    }

    /// Charges all of `bytes`, or nothing.
    pub(crate) fn charge_whole(self, bytes: u64) -> Option<Charge<'a, L>> {
        Some(self.charge(bytes, bytes)).filter(|charge| charge.bytes() == bytes)
    }

    /// Charges `bytes` that a pool holds whether or not they fit.
    pub(crate) fn overdraw(self, bytes: u64) {
        self.force(bytes).keep(bytes);
    }

    /// Like [`charge`](Self::charge), whether or not the bytes fit.
    pub(crate) fn force(self, bytes: u64) -> Charge<'a, L> {
        self.each().for_each(|budget| budget.account.lock().held += bytes);
        Charge { budgets: self, bytes }
    }

    /// Takes over the charge for `bytes` that an earlier [`Charge::keep`] left standing.
    pub(crate) fn take_charge(self, bytes: u64) -> Charge<'a, L> {
        self.each().for_each(|budget| budget.account.lock().settled -= bytes);
        Charge { budgets: self, bytes }
    }
}

impl<L: RawMutex> Ticket<'_, L> {
    pub(crate) fn is_first(&self) -> bool {
        self.budget.account.lock().turns.first >= self.number
    }
}

impl<L: RawMutex> Drop for Ticket<'_, L> {
    fn drop(&mut self) {
        let turns = &mut self.budget.account.lock().turns;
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
        self.alone == Some(self.budget.account.lock().begun)
    }
}

impl<L: RawMutex> Drop for Transit<'_, L> {
    fn drop(&mut self) {
        let mut account = self.budget.account.lock();
        account.in_transit = account.in_transit.saturating_sub(1);
    }
}

/// Bytes that count against a budget while they are on their way from or to the backend. Dropping it refunds them.
pub(crate) struct Charge<'a, L: RawMutex> {
    budgets: Budgets<'a, L>,
    bytes: u64,
}

impl<L: RawMutex> Charge<'_, L> {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Leaves `bytes` charged, since the pool now holds them.
    pub(crate) fn keep(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.budgets.each().for_each(|budget| budget.account.lock().settle(bytes));
    }
}

impl<L: RawMutex> Drop for Charge<'_, L> {
    fn drop(&mut self) {
        self.budgets.each().for_each(|budget| budget.account.lock().held -= self.bytes);
    }
}
