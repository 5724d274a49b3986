//! What is true of one device in this process.

use std::sync::Arc;

use couloir_core::{Pressure, Stats};

use crate::Budget;
use crate::budget::AnyPool;

/// One accelerator, as this process uses it, whichever call opened a pool there. Its pools share one limit, take each other's
/// idle memory when the device is short, and all keep from waiting during a capture. Clones are the same device.
///
/// [`Pool::device`](crate::Pool::device) gives it.
#[derive(Clone, Debug)]
pub struct Device {
    number: u32,
    budget: Budget,
}

impl Device {
    /// `budget` is the one that the driver keeps for the device.
    pub(super) fn new(number: u32, budget: Budget) -> Self {
        Self { number, budget }
    }

    /// Its number, from 0.
    #[must_use]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The budget of all its pools together, whose limit starts as `COULOIR_LIMIT`.
    #[must_use]
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The counters of [all its pools](Budget::stats).
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.budget.stats()
    }

    /// The name of each named pool, and the bytes that it holds unless it is asleep.
    #[must_use]
    pub fn regions(&self) -> Vec<(String, Option<u64>)> {
        let held = |pool: &dyn AnyPool| (!pool.is_suspended()).then(|| pool.stats().held_bytes);
        self.pools().filter_map(|pool| Some((pool.name()?.to_owned(), held(&*pool)))).collect()
    }

    /// Whether one of its pools has been told of a capture that has not ended.
    #[must_use]
    pub fn is_capturing(&self) -> bool {
        self.budget.0.core.is_capturing()
    }

    /// Sets who is asked when a request on this device is short of memory. `relieve` frees what the program can spare, in
    /// couloir's pools or outside them, and says whether any went; the request then tries again. It runs on the requesting
    /// thread, with no lock of couloir's held. If it panics, that counts as a no.
    pub fn on_pressure(&self, relieve: impl Fn(Pressure) -> bool + Send + Sync + 'static) {
        let _dropped_unlocked = self.budget.0.relief.lock().replace(Arc::new(relieve));
    }

    pub(crate) fn relieve(&self, pressure: Pressure) -> bool {
        let relief = self.budget.0.relief.lock().clone();
        let ask = |relieve: crate::budget::Relief| std::panic::AssertUnwindSafe(move || relieve(pressure));
        relief.is_some_and(|relieve| std::panic::catch_unwind(ask(relieve)).unwrap_or(false))
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = Arc<dyn AnyPool>> + use<> {
        self.budget.0.pools.iter()
    }
}
