//! A budget that several pools share, and the list of those pools.

use std::fmt;
use std::sync::{Arc, Weak};

use couloir_core::Sibling;

use crate::fork::{Link, Member, Rank};
use crate::pool::Shared;
use crate::sync::{Mutex, OsLock};

/// The memory that the pools of one device may hold between them. A pool that runs short takes the others' idle
/// pages. Clones are the same budget; give one to each pool through [`Config::budget`](crate::Config::budget).
#[derive(Clone)]
pub struct Budget(Arc<Family>);

struct Family {
    ledger: couloir_core::Budget<OsLock>,
    pools: Mutex<Vec<Weak<Shared>>>,
    link: Link,
}

impl Budget {
    /// A budget of `limit` bytes, whose pools also stop growing when the device has only `headroom` bytes free.
    #[must_use]
    pub fn new(limit: Option<u64>, headroom: u64) -> Self {
        let ledger = couloir_core::Budget::new(limit, headroom);
        let family = Arc::new(Family { ledger, pools: Mutex::new(Vec::new()), link: Link::new() });
        // SAFETY: the family stays in its `Arc`, and leaves the registry first thing when it is dropped.
        unsafe { family.link.join(&*family) };
        Self(family)
    }

    /// The most that the pools may hold.
    #[must_use]
    pub fn limit(&self) -> Option<u64> {
        self.0.ledger.limit()
    }

    /// Changes the limit. Pools that hold more keep it, and do not grow.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.0.ledger.set_limit(limit);
    }

    /// What the pools hold now.
    #[must_use]
    pub fn held(&self) -> u64 {
        self.0.ledger.held()
    }

    pub(crate) fn ledger(&self) -> &couloir_core::Budget<OsLock> {
        &self.0.ledger
    }

    pub(crate) fn admit(&self, pool: &Arc<Shared>) {
        let mut pools = self.0.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(pool));
    }

    pub(crate) fn for_each_pool_but(&self, asker: &Weak<Shared>, visit: &mut dyn FnMut(&dyn Sibling)) {
        let pools = self.0.pools.lock().clone();
        pools
            .iter()
            .filter(|pool| !pool.ptr_eq(asker))
            .filter_map(Weak::upgrade)
            .for_each(|pool| visit(&pool.core));
    }
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Budget").field("limit", &self.limit()).field("held", &self.held()).finish()
    }
}

impl Member for Family {
    fn before_fork(&self, rank: Rank) {
        match rank {
            Rank::Shell => std::mem::forget(self.pools.lock()),
            Rank::Budget => self.ledger.before_fork(),
            _ => {}
        }
    }

    unsafe fn after_fork(&self, rank: Rank, in_child: bool) {
        // SAFETY: `before_fork` took these locks on this thread.
        unsafe {
            match rank {
                Rank::Shell => self.pools.force_unlock(),
                Rank::Budget => self.ledger.after_fork(in_child),
                _ => {}
            }
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.link.leave();
    }
}
