//! A budget that several pools share, and the list of those pools.

use std::any::Any;
use std::ops::DerefMut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use couloir_core::{Pressure, Refusal, Sibling, Stats};

use crate::Stream;
use crate::os::fork::{Member, OsLock, Rank, Registered};
use crate::os::lock::{ForkLock, InitLock};

/// A pool, as the lists of pools know it.
pub(crate) trait AnyPool: Any + Send + Sync {
    fn as_sibling(&self) -> &dyn Sibling;

    /// That of a named pool.
    fn name(&self) -> Option<&str>;

    fn owns(&self, addr: u64) -> bool;

    fn is_suspended(&self) -> bool;

    fn stats(&self) -> Stats;

    fn reset_peaks(&self);

    fn obey_limit(&self, waits: bool);

    /// Forgets a stream whose work has finished.
    #[cfg_attr(not(feature = "acl"), allow(dead_code))]
    fn forget_stream(&self, stream: Stream);
}

pub(crate) type Relief = Arc<dyn Fn(Pressure) -> bool + Send + Sync>;

/// A list of pools that does not keep them open.
#[derive(Default)]
pub(crate) struct PoolList {
    pools: ForkLock<Vec<Weak<dyn AnyPool>>>,
    /// Whether one has ever been added that may lie inside another's block.
    pub(crate) may_nest: AtomicBool,
}

impl PoolList {
    pub(crate) fn add(&self, pool: Weak<dyn AnyPool>) {
        self.without_dropped().push(pool);
    }

    /// Puts `pool` ahead of every other, since it may lie inside a block of theirs.
    pub(crate) fn add_nested(&self, pool: Weak<dyn AnyPool>) {
        self.may_nest.store(true, Relaxed);
        self.without_dropped().insert(0, pool);
    }

    fn without_dropped(&self) -> impl DerefMut<Target = Vec<Weak<dyn AnyPool>>> {
        let mut pools = self.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools
    }

    /// The first answer that `ask` gives. It neither allocates nor waits for the lock, so a signal handler may call it.
    pub(crate) fn try_find<T>(
        &self,
        ask: impl Fn(Arc<dyn AnyPool>) -> Result<Option<T>, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        for index in 0.. {
            let pool = self.pools.try_lock().ok_or(Refusal::WouldBlock)?.get(index).map(Weak::upgrade);
            let Some(pool) = pool else { break };
            if let Some(answer) = pool.map_or(Ok(None), &ask)? {
                return Ok(Some(answer));
            }
        }
        Ok(None)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<dyn AnyPool>> + use<> {
        let pools = self.pools.lock().clone();
        pools.into_iter().filter_map(|pool| pool.upgrade())
    }
}

/// The memory that some pools of one device may hold between them. A pool that runs short takes the others' idle
/// pages. Clones are the same budget; give one to each pool through [`Config::budget`](crate::Config::budget).
#[derive(Clone, derive_more::Debug)]
#[debug("Budget {{ limit: {:?}, held: {} }}", self.limit(), self.held())]
pub struct Budget(pub(crate) Arc<Registered<SharedBudget>>);

pub(crate) struct SharedBudget {
    pub(crate) core: couloir_core::Budget<OsLock>,
    pub(crate) pools: PoolList,
    /// For a device's: who to ask when memory is short, and whether the program or the environment has given it a limit.
    pub(crate) relief: ForkLock<Option<Relief>>,
    has_been_limited: AtomicBool,
    /// Keeps a limit that is offered from overwriting one that another thread has just set.
    limiting: InitLock,
}

impl Budget {
    /// A budget of `limit` bytes.
    #[must_use]
    pub fn new(limit: Option<u64>) -> Self {
        let (core, (pools, relief, has_been_limited, limiting)) =
            (couloir_core::Budget::new(limit), Default::default());
        Self(Registered::new(|_| SharedBudget { core, pools, relief, has_been_limited, limiting }))
    }

    /// The most that the pools may hold.
    #[must_use]
    pub fn limit(&self) -> Option<u64> {
        self.0.core.limit()
    }

    /// Changes the limit. The pools give back the idle memory that they hold above it, waiting for the work on that. Live
    /// blocks stay, and no request is served that does not fit under the limit beside them.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.change_limit(limit, true, false);
    }

    /// Like [`set_limit`](Self::set_limit), but memory whose work is unfinished goes back only at later requests.
    pub fn set_limit_without_waiting(&self, limit: Option<u64>) {
        self.change_limit(limit, false, false);
    }

    /// Sets the limit, unless one has been set or removed before.
    pub(crate) fn offer_limit(&self, limit: u64) {
        self.change_limit(Some(limit), false, true);
    }

    fn change_limit(&self, limit: Option<u64>, waits: bool, is_offer: bool) {
        let turn = self.0.limiting.enter();
        if self.0.has_been_limited.swap(true, Relaxed) && is_offer {
            return;
        }
        self.0.core.set_limit(limit);
        drop(turn);
        self.0.pools.iter().for_each(|pool| pool.obey_limit(waits));
    }

    /// What the pools hold now.
    #[must_use]
    pub fn held(&self) -> u64 {
        self.0.core.held()
    }

    /// The counters of its open pools, [added up](Stats::combined). The blocks of a pool that is asleep are left out.
    #[must_use]
    pub fn stats(&self) -> Stats {
        let pools = self.0.pools.iter().map(|pool| (pool.stats(), pool.is_suspended()));
        Stats::combined(pools, self.0.core.peak())
    }

    /// Lowers each peak of its pools, and its own, to the present value.
    pub fn reset_peaks(&self) {
        self.0.pools.iter().for_each(|pool| pool.reset_peaks());
        self.0.core.reset_peak();
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Member for SharedBudget {
    fn rank(&self) -> Rank {
        Rank::Budget
    }

    fn before_fork(&self) {
        self.core.before_fork();
    }

    unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller's promise.
        unsafe { self.core.after_fork(in_child) };
    }
}
