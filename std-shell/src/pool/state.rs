//! What the core's pool gets from the OS: a lock, siblings, sleep, a recorder and fork handling.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use couloir_core::{Event, Platform, PoolConfig, Properties, Sibling};

use super::sleep::Saved;
use crate::driver::AnyDriver;
use crate::fork::{Link, Member, Rank};
use crate::host::OsTables;
use crate::record::Recorder;
use crate::sync::{Mutex, OsLock};
use crate::{Budget, Driver};

pub(crate) type CorePool = couloir_core::Pool<AnyDriver, Hosted>;

pub(crate) struct Hosted {
    pub(crate) budget: Budget,
    pub(crate) recorder: Mutex<Option<Arc<Recorder>>>,
    this: Weak<Shared>,
}

impl Platform for Hosted {
    type Lock = OsLock;

    fn budget(&self) -> &couloir_core::Budget<OsLock> {
        self.budget.ledger()
    }

    fn for_each_sibling(&self, visit: &mut dyn FnMut(&dyn Sibling)) {
        self.budget.for_each_pool_but(&self.this, visit);
    }

    fn pause(&self, time: Duration) -> bool {
        std::thread::sleep(time);
        true
    }

    #[cold]
    fn emit(&self, event: Event) {
        let recorder = self.recorder.lock().clone();
        recorder.inspect(|recorder| recorder.observe(event));
    }
}

/// Its own cache lines keep the pools of different devices from slowing each other.
#[repr(align(128))]
pub(crate) struct Shared {
    pub(crate) core: CorePool,
    pub(super) properties: Properties,
    /// Only ever tried, never waited for, so a fork need not take it.
    pub(super) saved: Mutex<Saved>,
    /// Set once the pool is closed, or lost in a fork, for callers that hand out memory without its lock.
    pub(super) gone: AtomicBool,
    link: Link,
}

impl Shared {
    pub(super) fn new(driver: Box<dyn Driver>, budget: Budget, config: PoolConfig) -> Arc<Self> {
        let mut properties = driver.properties();
        properties.page_size = config.page_size.unwrap_or(properties.page_size);
        let shared = Arc::new_cyclic(|this| {
            let platform = Hosted { budget, recorder: Mutex::new(None), this: this.clone() };
            let core = CorePool::new(AnyDriver(driver), platform, config, &OsTables);
            Self { core, properties, saved: Mutex::default(), gone: false.into(), link: Link::new() }
        });
        // SAFETY: the value stays in its `Arc`, and leaves the registry first thing when it is dropped.
        unsafe { shared.link.join(&*shared) };
        shared.core.platform().budget.admit(&shared);
        shared
    }
}

impl Member for Shared {
    fn before_fork(&self, rank: Rank) {
        match rank {
            Rank::Shell => std::mem::forget(self.core.platform().recorder.lock()),
            Rank::Pool => self.core.before_fork(),
            _ => {}
        }
    }

    unsafe fn after_fork(&self, rank: Rank, in_child: bool) {
        // SAFETY: `before_fork` took these locks on this thread.
        unsafe {
            match rank {
                Rank::Shell => self.core.platform().recorder.force_unlock(),
                Rank::Pool if in_child => {
                    let survives = self.core.backend().0.survives_fork();
                    self.gone.fetch_or(!survives, Ordering::Relaxed);
                    self.core.after_fork_in_child(survives);
                }
                Rank::Pool => self.core.after_fork_in_parent(),
                _ => {}
            }
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.link.leave();
    }
}
