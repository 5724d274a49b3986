//! The pools of every device, and of pinned host memory.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use couloir_core::{After, BlockInfo, Refusal, Request};

use super::stream::{OwnedFence, Stream};
use crate::devices::{ByDevice, Device, Devices};
use crate::drivers::Location;
use crate::drivers::acl::{captures::end_abandoned, card::MemoryType, runtime::Runtime};
use crate::os::lock::{InitLock, Mutex};
use crate::pool::Pool;
use crate::{BackendKind, Budget, Config, Error, Result};

/// Where each [`MemoryType`] lies.
const LOCATIONS: [Location; 3] = [Location::Main, Location::LowBandwidth, Location::PeerToPeer];

static GLOBAL: OnceLock<Ascend> = OnceLock::new();

thread_local! {
    /// The device that this thread last allocated on. Looking there first keeps a free off other devices' locks.
    static LIKELY_DEVICE: Cell<u32> = const { Cell::new(0) };
}

/// A caching allocator for all the devices of one [`Runtime`]. Clones are the same allocator.
///
/// Its pools on each device share a [`Budget`], and no lock with those of another device.
/// A pool is opened when it is first needed.
#[derive(Clone, derive_more::Debug)]
#[debug("Ascend {{ runtime: {:?}, .. }}", self.runtime())]
pub struct Ascend(Arc<AscendState>);

struct AscendState {
    runtime: Runtime,
    devices: Devices,
    /// By [`MemoryType`].
    pools: ByDevice<Pool>,
    extras: Box<[DeviceExtras]>,
    pinned: OnceLock<Pool>,
    opening_pinned: InitLock,
}

#[derive(Default)]
struct DeviceExtras {
    opening: InitLock,
    named: Mutex<Vec<Pool>>,
    copy_stream: OnceLock<Stream>,
    /// Those of [`Ascend::lasting_fence`] that have not been seen to pass.
    fences: Mutex<VecDeque<Arc<OwnedFence>>>,
}

impl Ascend {
    /// Loads ACL, and makes an allocator of its own. The limit applies to each device; the
    /// settings that choose a backend or a device do not apply.
    pub fn new(config: &Config) -> Result<Self> {
        Self::on(Devices::open, config)
    }

    fn on(open: fn(&Config) -> Result<Devices>, config: &Config) -> Result<Self> {
        let devices = open(&Config { backend: Some(BackendKind::Acl), ..config.clone() })?;
        let runtime =
            devices.choice.runtime().ok_or(Refusal::Unsupported("an allocator for Ascend without ACL"))?;
        let extras = (0..devices.count()).map(|_| DeviceExtras::default()).collect();
        let (pools, (pinned, opening_pinned)) = (devices.table(LOCATIONS.len()), Default::default());
        Ok(Self(Arc::new(AscendState { runtime, devices, pools, extras, pinned, opening_pinned })))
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
            None => Self::on(Devices::open_shared, config).map(|new| GLOBAL.get_or_init(|| new)),
        }
    }

    /// The library that it runs on.
    #[inline]
    #[must_use]
    pub fn runtime(&self) -> Runtime {
        self.0.runtime
    }

    /// One of the devices, with all of this process's pools on it.
    pub fn device(&self, device: u32) -> Result<&Device> {
        self.0.devices.device(device).ok_or(Error::NoSuchDevice { device, count: self.0.devices.count() })
    }

    /// The budget of its own pools on a device.
    pub fn budget(&self, device: u32) -> Result<&Budget> {
        self.0.devices.budget(device)
    }

    /// The pool of one kind of memory on one device. `malloc` draws on that of [`MemoryType::Hbm`].
    #[inline]
    pub fn pool(&self, device: u32, memory: MemoryType) -> Result<&Pool> {
        let entry = &self.0.pools.entries(device)?[memory as usize];
        let open = || self.open(device, LOCATIONS[memory as usize], false);
        entry.get().map_or_else(|| self.open_once(entry, &self.extras(device)?.opening, open), Ok)
    }

    /// A pool of main memory that can be [suspended](Pool::suspend) by itself, such as `"weights"` or
    /// `"kv_cache"`. The same name gives the same pool. It shares the device's budget, and has
    /// [large pages](Config::large_pages).
    pub fn named_pool(&self, device: u32, name: &str) -> Result<Pool> {
        let DeviceExtras { named, opening, .. } = self.extras(device)?;
        let _opening = opening.enter()?;
        if let Some(pool) = named.lock().iter().find(|pool| pool.name() == Some(name)) {
            return Ok(pool.clone());
        }
        let new = self.open(device, Location::Main, true)?;
        new.set_name(name);
        named.lock().push(new.clone());
        Ok(new)
    }

    /// The pool of pinned host memory. Its budget starts at half the machine's memory, and it keeps at most
    /// 1 GiB idle.
    pub fn pinned_pool(&self) -> Result<&Pool> {
        let open = || self.open(self.runtime().current_device()?, Location::PinnedHost, false);
        self.open_pinned_pool()
            .map_or_else(|| self.open_once(&self.0.pinned, &self.0.opening_pinned, open), Ok)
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
        self.with_own_pool(addr, stream.device(), |pool| pool.free_after(addr, After::Stream(stream.id())))
    }

    /// Says that the block around `addr`, on a device or pinned, is also used on `stream`. Its free then comes
    /// after the work queued there.
    pub fn use_on(&self, addr: u64, stream: &Stream) -> Result<()> {
        stream.check_runtime(self.runtime())?;
        self.with_any_pool(addr, stream.device(), |pool| pool.use_on(addr, stream.id()))
    }

    /// Like [`use_on`](Self::use_on), for a stream that only reads the block. A queued copy from the block then does not wait
    /// for that stream.
    pub fn read_on(&self, addr: u64, stream: &Stream) -> Result<()> {
        stream.check_runtime(self.runtime())?;
        self.with_any_pool(addr, stream.device(), |pool| pool.read_on(addr, stream.id()))
    }

    /// The device of the live block around `addr`, in any of this process's pools.
    pub fn device_of(&self, addr: u64) -> Result<u32> {
        self.with_any_pool(addr, Self::likely_device(), |pool| {
            let device = device_under(pool).ok_or(Refusal::ForeignAddress(addr))?;
            pool.block_containing(addr).map(|_| device)
        })
    }

    /// The live block around `addr`, with its pool, among its own pools.
    pub fn block_containing(&self, addr: u64) -> Result<(Pool, BlockInfo)> {
        self.with_own_pool(addr, Self::likely_device(), |pool| {
            Ok((pool.clone(), pool.block_containing(addr)?))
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

    /// Calls `act` on the pool that has `addr`, whoever opened it. Unless pools may nest, it tries the main pool of the
    /// `likely` device first, which must answer that the address is foreign if it is.
    #[inline(always)]
    pub(super) fn with_any_pool<T>(
        &self,
        addr: u64,
        likely: u32,
        act: impl Fn(&Pool) -> Result<T>,
    ) -> Result<T> {
        let may_nest = self.runtime().pools().may_nest.load(Relaxed);
        let tried = if may_nest { None } else { self.try_main_pool(likely, &act) };
        tried.unwrap_or_else(|| act(&self.owner_of(addr)?))
    }

    /// Calls `act` on the one of its own device pools that has `addr`, trying that main pool first.
    #[inline(always)]
    pub(super) fn with_own_pool<T>(
        &self,
        addr: u64,
        likely: u32,
        act: impl Fn(&Pool) -> Result<T>,
    ) -> Result<T> {
        self.try_main_pool(likely, &act).unwrap_or_else(|| act(&self.own_owner_of(addr, likely)?))
    }

    #[inline(always)]
    fn try_main_pool<T>(&self, device: u32, act: &impl Fn(&Pool) -> Result<T>) -> Option<Result<T>> {
        match act(self.0.pools.entries(device).ok()?[MemoryType::Hbm as usize].get()?) {
            Err(Error::Refused(Refusal::ForeignAddress(_) | Refusal::Closed)) => None,
            result => Some(result),
        }
    }

    pub(super) fn owner_of(&self, addr: u64) -> Result<Pool> {
        self.runtime().check_process()?;
        Ok(self.0.devices.owner_of(addr).and_then(Pool::from_list).ok_or(Refusal::ForeignAddress(addr))?)
    }

    #[inline(never)]
    fn own_owner_of(&self, addr: u64, likely: u32) -> Result<Pool> {
        self.runtime().check_process()?;
        let owner_on = |device| {
            let owner = self.open_pools(device).into_iter().find(|pool| pool.owns(addr));
            owner.inspect(|_| LIKELY_DEVICE.set(device)).map(Ok)
        };
        self.0.pools.find_owner(addr, likely, owner_on)
    }

    pub(super) fn open_pools(&self, device: u32) -> Vec<Pool> {
        let named = self.extras(device).map(|extras| extras.named.lock().clone()).unwrap_or_default();
        self.0.pools.on(device).cloned().chain(named).collect()
    }

    pub(super) fn open_pinned_pool(&self) -> Option<&Pool> {
        self.0.pinned.get()
    }

    pub(super) fn config(&self) -> &Config {
        &self.0.devices.config
    }

    /// The stream on which a device's blocking copies to its peers run.
    pub(super) fn copy_stream(&self, device: u32) -> Result<&Stream> {
        let cell = &self.extras(device)?.copy_stream;
        cell.get()
            .map_or_else(|| self.runtime().create_stream(device).map(|new| cell.get_or_init(|| new)), Ok)
    }

    /// A fence after the work queued on `stream` so far, which is gone once it has been seen to pass. A device has few
    /// events, so each call looks whether some earlier ones can go.
    pub(super) fn lasting_fence(
        &self,
        device: u32,
        stream: crate::Stream,
    ) -> Result<Option<Weak<OwnedFence>>> {
        const MOST_POLLED: usize = 4;
        // The fence must not keep a stream of the caller's alive.
        let new = self.copy_stream(device)?.fence_after(stream, self.config().timeout)?.map(Arc::new);
        let mut fences = self.extras(device)?.fences.lock();
        // A query could spoil a capture.
        if !self.device(device)?.is_capturing() {
            for _ in 0..fences.len().min(MOST_POLLED) {
                let running = fences.pop_front().filter(|fence| fence.has_passed() != Ok(true));
                fences.extend(running);
            }
        }
        fences.extend(new.clone());
        Ok(new.as_ref().map(Arc::downgrade))
    }

    /// Waits for all the work of a device, unless that would spoil a capture.
    pub(super) fn wait_for_device(&self, device: u32) -> Result<()> {
        self.0.devices.synchronize(device)
    }

    /// Tries again the releases that were put off on any device. Says whether some still wait for work.
    pub(super) fn retry_leftovers(&self) -> bool {
        let devices = self.runtime().devices();
        end_abandoned();
        // Some of these wait for whole devices.
        if !devices.iter().any(|device| device.budget.0.core.is_capturing()) {
            devices.iter().for_each(|device| _ = device.unfinished.retry_all());
        }
        devices.iter().for_each(|device| _ = device.refused.retry_all());
        devices.iter().any(|device| !device.unfinished.is_empty())
    }

    /// Refuses a forked child, which may have inherited their locks held.
    fn extras(&self, device: u32) -> Result<&DeviceExtras> {
        self.runtime().device(device).map(|_| &self.0.extras[device as usize])
    }

    #[cold]
    fn open_once<'a>(
        &self,
        entry: &'a OnceLock<Pool>,
        opening: &InitLock,
        open: impl FnOnce() -> Result<Pool>,
    ) -> Result<&'a Pool> {
        let _opening = self.runtime().check_process().and_then(|()| Ok(opening.enter()?))?;
        entry.get().map_or_else(|| open().map(|pool| entry.get_or_init(|| pool)), Ok)
    }

    fn open(&self, device: u32, location: Location, sleeps: bool) -> Result<Pool> {
        let (choice, mut config) = (&self.0.devices.choice, self.0.devices.config_for(device, location)?);
        config.large_pages |= sleeps;
        if location == Location::PinnedHost {
            // The other settings are meant for device memory.
            let Config { device, mode, budget, idle_budget, timeout, .. } = config;
            config = Config { device, mode, budget, idle_budget, timeout, ..Config::default() };
        }
        Pool::on_choice(
            choice,
            choice.driver(location, true, &config)?,
            &config,
            self.0.devices.device_at(device, location),
            false,
        )
    }
}

/// The device that a pool's memory is on, unless it is the host's.
pub(super) fn device_under(pool: &Pool) -> Option<u32> {
    pool.device_number().filter(|_| !pool.is_host_memory())
}
