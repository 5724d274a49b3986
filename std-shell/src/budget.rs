//! A budget that several pools share, and the list of those pools.

use std::sync::{Arc, Weak};

use couloir_core::Sibling;

use crate::os::fork::{Member, OsLock, Rank, Registered};
use crate::os::lock::ForkLock;

/// A pool, as the lists of pools know it.
pub(crate) trait AnyPool: Send + Sync {
    fn as_sibling(&self) -> &dyn Sibling;

    /// Whether it is a pool of `device` with a capture under way.
    fn is_capturing_on(&self, device: u32) -> bool;

    /// Forgets a stream whose work has finished.
    #[cfg_attr(not(feature = "acl"), allow(dead_code))]
    fn forget_stream(&self, stream: crate::Stream);
}

/// A list of pools that does not keep them open.
#[derive(Default)]
pub(crate) struct PoolList(ForkLock<Vec<Weak<dyn AnyPool>>>);

impl PoolList {
    pub(crate) fn add(&self, pool: Weak<dyn AnyPool>) {
        let mut pools = self.0.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(pool);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<dyn AnyPool>> + use<> {
        let pools = self.0.lock().clone();
        pools.into_iter().filter_map(|pool| pool.upgrade())
    }
}

/// The memory that the pools of one device may hold between them. A pool that runs short takes the others' idle
/// pages. Clones are the same budget; give one to each pool through [`Config::budget`](crate::Config::budget).
#[derive(Clone, derive_more::Debug)]
#[debug("Budget {{ limit: {:?}, held: {} }}", self.limit(), self.held())]
pub struct Budget(pub(crate) Arc<Registered<SharedBudget>>);

pub(crate) struct SharedBudget {
    pub(crate) core: couloir_core::Budget<OsLock>,
    pub(crate) pools: PoolList,
}

impl Budget {
    /// A budget of `limit` bytes, whose pools also stop growing when the device has only `headroom` bytes free.
    #[must_use]
    pub fn new(limit: Option<u64>, headroom: u64) -> Self {
        let core = couloir_core::Budget::new(limit, headroom);
        Self(Registered::new(|_| SharedBudget { core, pools: PoolList::default() }))
    }

    /// The most that the pools may hold.
    #[must_use]
    pub fn limit(&self) -> Option<u64> {
        self.0.core.limit()
    }

    /// Changes the limit. The pools give back the idle memory that they hold above it, waiting for the work on that. Live
    /// blocks stay, and no request is served that does not fit under the limit beside them.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.change_limit(limit, true);
    }

    /// Like [`set_limit`](Self::set_limit), but memory whose work is unfinished goes back only at later requests.
    pub fn set_limit_without_waiting(&self, limit: Option<u64>) {
        self.change_limit(limit, false);
    }

    fn change_limit(&self, limit: Option<u64>, waits: bool) {
        self.0.core.set_limit(limit);
        self.0.pools.iter().for_each(|pool| pool.as_sibling().obey_limit(waits));
    }

    /// What the pools hold now.
    #[must_use]
    pub fn held(&self) -> u64 {
        self.0.core.held()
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
