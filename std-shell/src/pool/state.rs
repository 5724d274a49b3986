//! The core's pool with what it gets from the OS: a lock, siblings, sleep, a recorder and fork handling.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use couloir_core::{
    Awaited, Check, Event, Inspector, Platform, PoolConfig, Pressure, Sibling, Stats, Stream,
};

use super::saved::Saved;
use crate::budget::{AnyPool, Budget};
use crate::checks::OsInspector;
use crate::devices::Device;
use crate::drivers::host::HostBackend;
use crate::drivers::{AnyDriver, Driver};
use crate::logging::{LONG_WAIT, say};
use crate::os::fork::{Member, Rank, Registered};
use crate::os::lock::{ForkLock, Mutex, OsLock};
use crate::os::memory::OsTables;
use crate::os::threads::Repeater;
use crate::record::Recorder;

pub(crate) type CorePool = couloir_core::Pool<AnyDriver, OsPlatform>;

thread_local! {
    /// How many slow paths this thread is inside, and the budgets of the outermost.
    static SLOW_PATHS: Cell<(usize, [usize; 8])> = const { Cell::new((0, [0; 8])) };
}

pub(crate) struct OsPlatform {
    pub(super) budget: Budget,
    pub(super) device: Option<Device>,
    pub(super) recorder: ForkLock<Option<Arc<Recorder>>>,
    pub(super) inspector: Option<OsInspector>,
    pub(super) this: Weak<Registered<PoolState>>,
}

impl OsPlatform {
    /// Its device's, or else its own.
    fn outermost_budget(&self) -> &Budget {
        self.device.as_ref().map_or(&self.budget, Device::budget)
    }
}

impl Platform for OsPlatform {
    type Lock = OsLock;

    fn budget(&self) -> &couloir_core::Budget<OsLock> {
        &self.budget.0.core
    }

    fn device_budget(&self) -> &couloir_core::Budget<OsLock> {
        &self.outermost_budget().0.core
    }

    fn relieve(&self, pressure: Pressure) -> bool {
        self.device.as_ref().is_some_and(|device| device.relieve(pressure))
    }

    fn for_each_sibling(&self, visit: &mut dyn FnMut(&dyn Sibling)) {
        let is_other = |pool: &Arc<dyn AnyPool>| !std::ptr::addr_eq(Arc::as_ptr(pool), self.this.as_ptr());
        let of_device: Vec<_> = self.device.iter().flat_map(Device::pools).collect();
        let of_budget =
            self.budget.0.pools.iter().filter(|pool| !of_device.iter().any(|known| Arc::ptr_eq(known, pool)));
        of_budget.chain(of_device.iter().cloned()).filter(is_other).for_each(|pool| visit(pool.as_sibling()));
    }

    fn pause(&self, time: Duration) -> bool {
        crate::os::threads::pause(time)
    }

    fn now(&self) -> Duration {
        crate::os::threads::now(libc::CLOCK_MONOTONIC)
    }

    #[inline]
    fn thread(&self) -> usize {
        crate::os::threads::current()
    }

    fn note_long_wait(&self, what: Awaited, time: Duration) {
        let seconds = time.as_secs();
        match what {
            Awaited::Stream(stream) => {
                say!(target: LONG_WAIT, Warn, "still waiting, after {seconds} s, for the work on stream {:#x}", stream.handle);
            }
            _ => {
                say!(target: LONG_WAIT, Warn, "still waiting, after {seconds} s, for another thread that is using the pool")
            }
        }
    }

    fn enter_slow_path(&self) -> bool {
        let (budget, (depth, mut budgets)) =
            (Arc::as_ptr(&self.outermost_budget().0).addr(), SLOW_PATHS.get());
        let is_nested = depth >= budgets.len() || budgets[..depth].contains(&budget);
        budgets.iter_mut().skip(depth).take(1).for_each(|next| *next = budget);
        SLOW_PATHS.set((depth + 1, budgets));
        is_nested
    }

    fn leave_slow_path(&self) {
        let (depth, budgets) = SLOW_PATHS.get();
        SLOW_PATHS.set((depth - 1, budgets));
    }

    #[cold]
    fn emit(&self, event: Event) {
        let recorder = self.recorder.lock().clone();
        recorder.inspect(|recorder| recorder.observe(event));
    }

    #[inline]
    fn inspector(&self) -> Option<&dyn Inspector> {
        self.inspector.as_ref().map(|inspector| inspector as &dyn Inspector)
    }
}

/// The thread that gives a host pool's idle memory back.
#[derive(Default)]
pub(super) struct Decay {
    pub(super) thread: Option<Repeater>,
    /// When the present period began. A new thread carries it on, so that frequent restarts do not hold decay up.
    pub(super) since: Option<Instant>,
}

pub(crate) struct PoolState {
    pub(super) core: CorePool,
    #[cfg_attr(not(feature = "acl"), allow(dead_code))]
    pub(super) number: Option<u32>,
    /// Only ever tried, never waited for, so a fork need not take it.
    pub(super) saved: Mutex<Saved>,
    /// How many exports there are of each address and length. Only device pools have any, so a fork need not take it.
    pub(super) exported: Mutex<BTreeMap<(u64, u64), usize>>,
    pub(super) decay: ForkLock<Decay>,
    pub(super) is_profiled: bool,
    pub(super) is_recording: AtomicBool,
    /// Set once the pool is closed, or lost in a fork, for callers that hand out memory without its lock.
    pub(super) gone: AtomicBool,
    /// What a named pool is called.
    pub(super) name: OnceLock<Box<str>>,
}

impl PoolState {
    pub(super) fn new(
        driver: Arc<dyn Driver>,
        config: PoolConfig,
        check: Option<Check>,
        budget: Budget,
        device: Option<Device>,
        number: Option<u32>,
    ) -> Arc<Registered<Self>> {
        let is_profiled = (&*driver as &dyn std::any::Any).is::<HostBackend>() && crate::profile::is_on();
        let inspector = OsInspector::new(&driver, check, device.as_ref().map(Device::number));
        Registered::new(|this| {
            let platform =
                OsPlatform { budget, device, recorder: ForkLock::default(), inspector, this: this.clone() };
            let core = CorePool::new(AnyDriver(driver), platform, config, &OsTables);
            let (saved, exported, decay, is_recording, gone, name) = Default::default();
            Self { core, number, saved, exported, decay, is_profiled, is_recording, gone, name }
        })
    }
}

impl AnyPool for Registered<PoolState> {
    fn as_sibling(&self) -> &dyn Sibling {
        &self.core
    }

    fn name(&self) -> Option<&str> {
        self.name.get().map(|name| &**name)
    }

    fn owns(&self, addr: u64) -> bool {
        self.core.owns(addr)
    }

    fn is_suspended(&self) -> bool {
        self.core.is_suspended()
    }

    fn stats(&self) -> Stats {
        self.core.stats()
    }

    fn reset_peaks(&self) {
        self.core.reset_peaks();
    }

    fn obey_limit(&self, waits: bool) {
        self.core.obey_limit(waits);
    }

    fn forget_stream(&self, stream: Stream) {
        // A pool that refuses keeps a name that now counts as finished, which does no harm.
        let _ = self.core.forget_stream(stream);
    }
}

impl Member for PoolState {
    fn rank(&self) -> Rank {
        Rank::Pool
    }

    fn before_fork(&self) {
        self.core.before_fork();
    }

    unsafe fn after_fork(&self, in_child: bool) {
        let survives = !in_child || self.core.backend().0.survives_fork();
        self.gone.fetch_or(!survives, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.core.after_fork(in_child, survives) };
        // While the child has the idle pages too, the parent would have to copy each one that it reuses.
        if in_child && self.core.properties().is_ok_and(|properties| properties.os_page > 0) {
            let _ = self.core.trim(1);
        }
    }
}
