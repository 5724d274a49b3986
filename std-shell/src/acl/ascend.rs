//! The pools of every device, and of pinned host memory.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use couloir_core::{After, Mode, Refusal, Request};

use super::backend::AclBackend;
use super::{MemoryType, Runtime, Stream, lock};
use crate::{Budget, Config, Error, Pool, Result};

/// Pinned memory is taken from the whole machine, so little of it is kept idle.
const PINNED_IDLE_BUDGET: u64 = 1 << 30;

static GLOBAL: OnceLock<Ascend> = OnceLock::new();

thread_local! {
    /// The device that this thread last allocated on. Looking there first keeps a free off other devices' locks.
    static LIKELY_DEVICE: Cell<u32> = const { Cell::new(0) };
}

/// A caching allocator for all the devices of one [`Runtime`]. Clones are the same allocator.
///
/// Each device has one [`Budget`], which all its pools share, and no lock in common with another device.
/// A pool is opened when it is first needed.
#[derive(Clone)]
pub struct Ascend(Arc<Shared>);

pub(super) struct Shared {
    runtime: Runtime,
    config: Config,
    devices: Box<[DevicePools]>,
    pinned: Slot,
    /// Pools that others own, and that must hear of the streams that go.
    unlisted: Mutex<Vec<Weak<crate::pool::Shared>>>,
}

struct DevicePools {
    budget: Budget,
    slots: [Slot; 3],
    named: Mutex<Vec<(Box<str>, Pool)>>,
    copy_stream: OnceLock<Stream>,
}

/// A pool that is opened on first use.
#[derive(Default)]
struct Slot {
    pool: OnceLock<Pool>,
    opening: Mutex<()>,
}

impl Slot {
    #[cold]
    fn open(&self, runtime: Runtime, open: impl FnOnce() -> Result<Pool>) -> Result<&Pool> {
        runtime.check_process()?;
        let _opening = lock(&self.opening);
        match self.pool.get() {
            Some(pool) => Ok(pool),
            None => open().map(|pool| self.pool.get_or_init(|| pool)),
        }
    }
}

impl Ascend {
    /// Loads ACL, and makes an allocator of its own. The limit and headroom apply to each device; the
    /// settings that choose a backend or a device do not apply.
    pub fn new(config: &Config) -> Result<Self> {
        let config = config.resolved()?;
        let runtime = Runtime::for_config(&config)?;
        let pools = |_| DevicePools {
            budget: config.budget.clone().unwrap_or_else(|| Budget::new(config.limit, config.headroom)),
            slots: Default::default(),
            named: Mutex::default(),
            copy_stream: OnceLock::new(),
        };
        let devices = (0..runtime.device_count()).map(pools).collect();
        let shared = Arc::new(Shared {
            runtime,
            config,
            devices,
            pinned: Slot::default(),
            unlisted: Mutex::default(),
        });
        runtime.watch_streams(&shared);
        Ok(Self(shared))
    }

    /// The process's allocator, set up from the environment by the first call that succeeds. It is never
    /// dropped, so nothing calls ACL as the process exits.
    #[inline]
    pub fn global() -> Result<&'static Self> {
        GLOBAL.get().map_or_else(|| Self::register(&Config::default()), Ok)
    }

    /// Sets up the process's allocator with `config`, unless there is one already, and returns it.
    pub fn register(config: &Config) -> Result<&'static Self> {
        match GLOBAL.get() {
            Some(global) => Ok(global),
            None => Self::new(config).map(|new| GLOBAL.get_or_init(|| new)),
        }
    }

    /// The library that it runs on.
    #[inline]
    #[must_use]
    pub fn runtime(&self) -> Runtime {
        self.0.runtime
    }

    /// The budget of a device's pools.
    pub fn budget(&self, device: u32) -> Result<&Budget> {
        Ok(&self.pools_of(device)?.budget)
    }

    /// The pool of one kind of memory on one device. `malloc` draws on that of [`MemoryType::Hbm`].
    #[inline]
    pub fn pool(&self, device: u32, memory: MemoryType) -> Result<&Pool> {
        let slot = &self.pools_of(device)?.slots[memory as usize];
        let open = || self.open(device, AclBackend::device(self.runtime(), device, memory)?);
        slot.pool.get().map_or_else(|| slot.open(self.runtime(), open), Ok)
    }

    /// A pool of main memory that can be [suspended](Pool::suspend) by itself, such as `"weights"` or
    /// `"kv_cache"`. The same name gives the same pool. It shares the device's budget.
    pub fn named_pool(&self, device: u32, name: &str) -> Result<Pool> {
        self.runtime().check_process()?;
        let named = &self.pools_of(device)?.named;
        let find = |all: &[(Box<str>, Pool)]| all.iter().find(|(known, _)| **known == *name).cloned();
        if let Some((_, pool)) = find(&lock(named)) {
            return Ok(pool);
        }
        let new = self.open(device, AclBackend::device(self.runtime(), device, MemoryType::Hbm)?)?;
        let mut all = lock(named);
        if let Some((_, pool)) = find(&all) {
            return Ok(pool);
        }
        all.push((name.into(), new.clone()));
        Ok(new)
    }

    /// The pool of pinned host memory. Its budget starts at half the machine's memory, and it keeps at most
    /// 1 GiB idle.
    pub fn pinned_pool(&self) -> Result<&Pool> {
        let open = || {
            let config = Config {
                mode: Some(Mode::Steady),
                limit: machine_memory().map(|bytes| bytes / 2),
                idle_budget: Some(PINNED_IDLE_BUDGET),
                timeout: self.0.config.timeout,
                use_env: false,
                ..Config::default()
            };
            Pool::with_driver(AclBackend::pinned(self.runtime(), self.runtime().current_device()?)?, &config)
        };
        self.open_pinned_pool().map_or_else(|| self.0.pinned.open(self.runtime(), open), Ok)
    }

    /// Allocates on the device of `stream`, in its order: work queued there may use the block at once.
    /// When the pool has a hole that fits, this makes no ACL call.
    #[inline]
    pub fn malloc_on(&self, size: u64, stream: &Stream) -> Result<u64> {
        stream.check_runtime(self.runtime())?;
        self.allocate(stream.device(), Request::new(size).on(stream.id()))
    }

    /// Frees a block after the work queued so far on `stream`, and on the streams that it is
    /// [used on](Ascend::use_on). The caller has ordered `stream` after any other work on the block.
    #[inline]
    pub fn free_on(&self, addr: u64, stream: &Stream) -> Result<()> {
        stream.check_runtime(self.runtime())?;
        self.with_owner(addr, stream.device(), |pool, _| pool.free_after(addr, After::Stream(stream.id())))
    }

    /// Says that the block around `addr`, on a device or pinned, is also used on `stream`. Its free then comes
    /// after the work queued there.
    pub fn use_on(&self, addr: u64, stream: &Stream) -> Result<()> {
        stream.check_runtime(self.runtime())?;
        let use_on = |pool: &Pool| pool.use_on(addr, stream.id());
        match (self.with_owner(addr, stream.device(), |pool, _| use_on(pool)), self.open_pinned_pool()) {
            (Err(Error::Refused(Refusal::ForeignAddress(_))), Some(pinned)) => use_on(pinned),
            (result, _) => result,
        }
    }

    /// The device of the live block around `addr`.
    pub fn device_of(&self, addr: u64) -> Result<u32> {
        self.with_owner(addr, Self::likely_device(), |pool, device| {
            pool.block_containing(addr).map(|_| device)
        })
    }

    #[inline]
    pub(super) fn allocate(&self, device: u32, request: Request) -> Result<u64> {
        LIKELY_DEVICE.set(device);
        self.pool(device, MemoryType::Hbm)?.allocate(request)
    }

    #[inline]
    pub(super) fn likely_device() -> u32 {
        LIKELY_DEVICE.get()
    }

    /// Calls `act` on each device pool, those of `likely` first, until one does not find `addr` foreign.
    #[inline]
    pub(super) fn with_owner<T>(
        &self,
        addr: u64,
        likely: u32,
        act: impl Fn(&Pool, u32) -> Result<T>,
    ) -> Result<T> {
        let attempt = |pool: &Pool, device| match act(pool, device) {
            Err(Error::Refused(Refusal::ForeignAddress(_) | Refusal::Closed)) => None,
            result => Some(result),
        };
        let main = self.0.devices.get(likely as usize).and_then(|pools| pools.slots[0].pool.get());
        if let Some(result) = main.and_then(|pool| attempt(pool, likely)) {
            return result;
        }
        self.runtime().check_process()?;
        let others = (0..self.runtime().device_count()).filter(|&device| device != likely);
        for device in std::iter::once(likely).chain(others) {
            if let Some(result) = self.open_pools(device).iter().find_map(|pool| attempt(pool, device)) {
                LIKELY_DEVICE.set(device);
                return result;
            }
        }
        Err(Refusal::ForeignAddress(addr).into())
    }

    /// A new pool that this allocator never allocates from, so that its owner can close it.
    pub(crate) fn unlisted_pool(
        &self,
        device: u32,
        memory: MemoryType,
        plain: bool,
        config: &Config,
    ) -> Result<Pool> {
        let open = if plain { AclBackend::segments } else { AclBackend::device };
        Pool::with_driver(open(self.runtime(), device, memory)?, config)
    }

    /// Like [`unlisted_pool`](Self::unlisted_pool), on the budget of the pinned pool.
    pub(crate) fn unlisted_pinned_pool(&self, device: u32, config: &Config) -> Result<Pool> {
        let config = Config {
            mode: Some(Mode::Steady),
            budget: Some(self.pinned_pool()?.budget().clone()),
            idle_budget: Some(PINNED_IDLE_BUDGET),
            ..config.clone()
        };
        Pool::with_driver(AclBackend::pinned(self.runtime(), device)?, &config)
    }

    /// Has `pool` forget each stream that is dropped, as this allocator's own pools do.
    pub(crate) fn retire_streams_from(&self, pool: &Pool) {
        let mut unlisted = lock(&self.0.unlisted);
        unlisted.retain(|known| known.strong_count() > 0);
        unlisted.push(pool.downgrade());
    }

    pub(super) fn open_pools(&self, device: u32) -> Vec<Pool> {
        self.0.devices.get(device as usize).map(DevicePools::open).unwrap_or_default()
    }

    pub(super) fn open_pinned_pool(&self) -> Option<&Pool> {
        self.0.pinned.pool.get()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn config(&self) -> &Config {
        &self.0.config
    }

    /// The stream on which a device's blocking copies to its peers run.
    pub(super) fn copy_stream(&self, device: u32) -> Result<&Stream> {
        let cell = &self.pools_of(device)?.copy_stream;
        cell.get()
            .map_or_else(|| self.runtime().create_stream(device).map(|new| cell.get_or_init(|| new)), Ok)
    }

    /// Waits for all the work of a device, unless that would spoil a capture.
    pub(crate) fn wait_for_device(&self, device: u32) -> Result<()> {
        let state = self.runtime().device(device)?;
        if self.open_pools(device).iter().any(|pool| pool.core().is_capturing()) {
            return Err(Refusal::Capturing.into());
        }
        Ok(state.synchronize()?)
    }

    #[inline]
    fn pools_of(&self, device: u32) -> Result<&DevicePools> {
        let count = self.0.devices.len() as u32;
        // `ok_or` would build and drop an error in every warm call.
        let Some(pools) = self.0.devices.get(device as usize) else {
            return Err(Error::NoSuchDevice { device, count });
        };
        Ok(pools)
    }

    fn open(&self, device: u32, backend: AclBackend) -> Result<Pool> {
        let budget = Some(self.budget(device)?.clone());
        Pool::with_driver(backend, &Config { budget, limit: None, headroom: 0, ..self.0.config.clone() })
    }
}

impl DevicePools {
    fn open(&self) -> Vec<Pool> {
        let named = lock(&self.named);
        let slots = self.slots.iter().filter_map(|slot| slot.pool.get());
        slots.chain(named.iter().map(|(_, pool)| pool)).cloned().collect()
    }
}

impl Shared {
    /// Has every pool forget a stream whose work has finished.
    pub(super) fn forget(&self, stream: crate::Stream) {
        for pool in self.devices.iter().flat_map(DevicePools::open).chain(self.pinned.pool.get().cloned()) {
            // A pool that refuses keeps a name that now counts as finished, which does no harm.
            let _ = pool.core().forget_stream(stream);
        }
        let unlisted = lock(&self.unlisted).clone();
        unlisted.iter().filter_map(Weak::upgrade).for_each(|pool| _ = pool.core.forget_stream(stream));
    }
}

impl fmt::Debug for Ascend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ascend").field("runtime", &self.0.runtime).finish_non_exhaustive()
    }
}

fn machine_memory() -> Option<u64> {
    // SAFETY: the call only reads a constant.
    let pages = u64::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).ok()?;
    pages.checked_mul(rustix::param::page_size() as u64)
}
