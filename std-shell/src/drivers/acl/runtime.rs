//! One loaded ACL library, and what couloir knows of its devices.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use couloir_core::{MemoryInfo, Refusal, Stream};

use super::api::{Api, Handle};
use super::card::{Card, Context, DEVICE_SHIFT, GENERATION, RawStream};
use super::code;
use super::event_queue::EventQueue;
use super::timing::CallTime;
use crate::budget::PoolList;
use crate::library::{Search, toolkit_candidates};
use crate::os::lock::Mutex;
use crate::{DriverError, Error};

const SEARCH: Search = Search { driver: "ACL", variable: "COULOIR_ACL_LIB" };

/// Every library loaded so far. Sharing them keeps each device's reference count at one.
static LOADED: Mutex<Vec<Runtime>> = Mutex::new(Vec::new());

/// A loaded and initialised ACL library with at least one device.
///
/// It behaves as a guest. It never finalises ACL, resets a device or unloads the library; it sets each
/// device at most once; and each call leaves the thread's context as it was, except that a thread with no
/// context keeps the one that the call needed.
#[derive(Clone, Copy, derive_more::Debug)]
#[debug("Runtime {{ path: {:?}, devices: {} }}", self.path(), self.device_count())]
pub struct Runtime(&'static Loaded);

struct Loaded {
    api: &'static Api,
    path: PathBuf,
    devices: Box<[Card]>,
    pools: PoolList,
    trusts_raw_streams: AtomicBool,
    event_queue: OnceLock<Box<dyn EventQueue>>,
    longest_timeout: Mutex<Option<Duration>>,
}

// A panic leaves nothing half changed behind these locks, so they need no poisoning.
impl std::panic::RefUnwindSafe for Loaded {}

impl Runtime {
    /// Loads the library at `path`, or else at `COULOIR_ACL_LIB`, or else wherever the toolkit is found.
    /// Loading a library again gives the same runtime. The library's code is trusted, as if it were linked.
    ///
    /// # Errors
    /// [`Error::Load`] lists what was tried. [`Error::Driver`] means that ACL loads but has no device.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        Self::open(SEARCH.named(path))
    }

    pub(crate) fn open(named: Option<PathBuf>) -> Result<Self, Error> {
        let (api, path) = SEARCH.open(
            named,
            || toolkit_candidates(&["libacl_rt.so", "libascendcl.so"]),
            |symbols, path| Ok((Api::bind(symbols)?, path.to_owned())),
        )?;
        let identity = api.identity();
        let find = |loaded: &[Self]| loaded.iter().copied().find(|known| known.api().identity() == identity);
        if let Some(known) = find(&LOADED.lock()) {
            return known.check_process().map(|()| known);
        }

        api.init(None)
            .or_else(|error| if error.code == code::REPEAT_INITIALIZE { Ok(()) } else { Err(error) })?;
        let mut count = 0;
        api.device_count(&mut count)?;
        if count == 0 {
            let hint = "no device is visible: check the driver and ASCEND_RT_VISIBLE_DEVICES";
            return Err(code::error("aclrtGetDeviceCount", code::NO_DEVICE, hint).into());
        }

        let mut loaded = LOADED.lock();
        Ok(find(&loaded).unwrap_or_else(|| {
            let api = &*Box::leak(Box::new(api));
            let devices = (0..count).map(|id| Card::new(api, id)).collect();
            let new = Self(Box::leak(Box::new(Loaded {
                api,
                path,
                devices,
                pools: PoolList::default(),
                trusts_raw_streams: false.into(),
                event_queue: OnceLock::new(),
                longest_timeout: Mutex::default(),
            })));
            loaded.push(new);
            new
        }))
    }

    /// The path or name by which the library was first opened.
    #[must_use]
    pub fn path(self) -> &'static Path {
        &self.0.path
    }

    /// The version of the API, which is not that of the CANN release.
    #[must_use]
    pub fn version(self) -> Option<[i32; 3]> {
        let [mut major, mut minor, mut patch] = [0; 3];
        self.api().version(&mut major, &mut minor, &mut patch).ok().map(|()| [major, minor, patch])
    }

    /// The chip's name, such as `Ascend910B3`.
    #[must_use]
    pub fn chip(self) -> Option<String> {
        self.api().chip_name().map(Into::into)
    }

    /// The optional calls that this release lacks.
    #[must_use]
    pub fn missing_calls(self) -> &'static [&'static str] {
        &self.api().missing
    }

    /// How many devices are visible. Their numbers start at 0.
    #[must_use]
    pub fn device_count(self) -> u32 {
        self.0.devices.len() as u32
    }

    /// The calling thread's device. A thread that has none is given device 0.
    pub fn current_device(self) -> Result<u32, Error> {
        let mut device = 0;
        match self.api().get_device(&mut device) {
            Ok(()) => Ok(device as u32),
            Err(error) if error.code == code::CONTEXT_NULL => self.set_device(0).map(|()| 0),
            Err(error) => self.check_process().and(Err(error.into())),
        }
    }

    /// Makes the default context of `device` current on this thread, without adding a reference each time
    /// as `aclrtSetDevice` does.
    pub fn set_device(self, device: u32) -> Result<(), Error> {
        Ok(self.device(device)?.default_context()?.make_current()?)
    }

    /// The free and total bytes of a device's main memory, counting every process.
    pub fn memory_info(self, device: u32) -> Result<MemoryInfo, Error> {
        Ok(self.device(device)?.memory_info()?)
    }

    /// Tries the virtual-memory calls on one page of `device`, and returns the page size.
    ///
    /// # Errors
    /// The call that failed. If it is unsupported, pools on the device use segments.
    pub fn probe_virtual_memory(self, device: u32) -> Result<u64, Error> {
        let device = self.device(device)?;
        device.default_context()?;
        Ok(device.pages.probe()?)
    }

    /// Whether the hardware lets `device` reach the memory of `peer`.
    pub fn can_access_peer(self, device: u32, peer: u32) -> Result<bool, Error> {
        Ok(device == peer || self.device(device)?.can_access(self.device(peer)?)?)
    }

    /// Enables access from each of two devices to the other, and says whether the driver allows it. A copy does this by itself.
    pub fn connect(self, device: u32, peer: u32) -> Result<bool, Error> {
        let (one, other) = (self.device(device)?, self.device(peer)?);
        Ok(device == peer || one.reach(other)? && other.reach(one)?)
    }

    /// Sets what runs before couloir records a fence, streams a copy or waits for work, with none of its
    /// locks held. A framework that holds launches back on the host drains its queue here. The hook is given
    /// the device, and the `aclrtStream` unless the whole device is meant. It may allocate and free, but not in
    /// the arena or session that the call is for, and it may not open a manager's pool during `init_memory`. If it answers
    /// `false` or panics, the call that needed the queue drained fails.
    pub fn set_launch_hook(
        self,
        hook: impl Fn(u32, Option<*mut std::ffi::c_void>) -> bool + Send + Sync + 'static,
    ) {
        let hook = Arc::new(hook);
        for device in self.devices() {
            device.set_launch_hook(hook.clone());
        }
    }

    /// Has pools with [undeclared uses](crate::Config::undeclared_uses) take their fences from `queue`, unless they have
    /// been given one before.
    pub fn set_event_queue(self, queue: impl EventQueue + 'static) {
        self.0.event_queue.get_or_init(|| Box::new(queue));
    }

    pub(crate) fn event_queue(self) -> Option<&'static dyn EventQueue> {
        self.0.event_queue.get().map(|queue| &**queue)
    }

    /// Lets pools take streams that were neither made nor adopted through this runtime: the `handle` of such
    /// a [`Stream`](crate::Stream) is an `aclrtStream`, and its `context` an `aclrtContext`, or 0 for the
    /// default context of the pool's device. Naming one costs no ACL call.
    ///
    /// # Safety
    /// From now on, each such stream given to a pool of this runtime must stay alive until it has been
    /// retired from that pool.
    pub unsafe fn trust_raw_streams(self) {
        self.0.trusts_raw_streams.store(true, Relaxed);
    }

    /// Lets `device`, and the others that this is called for, reach each other's pages. A framework that copies between
    /// devices by itself enables peer access, which covers only plain allocations.
    pub fn open_to_peers(self, device: u32) -> Result<(), Error> {
        let new = self.device(device)?;
        if new.is_open_to_peers.load(SeqCst) || new.is_open_to_peers.swap(true, SeqCst) {
            return Ok(());
        }
        for peer in
            self.devices().iter().filter(|peer| peer.id != device && peer.is_open_to_peers.load(SeqCst))
        {
            if new.can_access(peer).unwrap_or(false) {
                new.pages.open_to(peer.id);
                peer.pages.open_to(device);
            }
        }
        Ok(())
    }

    /// Runs `work`, and times each ACL call that couloir makes meanwhile, on any thread.
    pub fn time_calls<T>(self, work: impl FnOnce() -> T) -> (T, Vec<CallTime>) {
        self.api().timer.during(work)
    }

    /// For the waits of streams and graphs, which have no settings of their own: the longest timeout of the
    /// settings that have led to this runtime.
    pub(crate) fn timeout(self) -> Duration {
        self.0.longest_timeout.lock().unwrap_or(Duration::MAX)
    }

    pub(crate) fn note_timeout(self, timeout: Duration) {
        let mut longest = self.0.longest_timeout.lock();
        *longest = longest.max(Some(timeout));
    }

    pub(crate) fn api(self) -> &'static Api {
        self.0.api
    }

    pub(crate) fn pools(self) -> &'static PoolList {
        &self.0.pools
    }

    pub(crate) fn devices(self) -> &'static [Card] {
        &self.0.devices
    }

    pub(crate) fn device(self, device: u32) -> Result<&'static Card, Error> {
        self.check_process()?;
        let count = self.device_count();
        self.devices().get(device as usize).ok_or(Error::NoSuchDevice { device, count })
    }

    /// The stream that a pool of the device `home` calls `id`, or `None` if it has been closed.
    pub(crate) fn find_stream(
        self,
        home: &'static Card,
        id: Stream,
    ) -> Result<Option<Arc<RawStream>>, DriverError> {
        if id.context & GENERATION != 0 {
            let device = self.devices().get(((id.context & !GENERATION) >> DEVICE_SHIFT) as usize);
            return Ok(device.and_then(|device| device.streams.lock().get(&id.context).cloned()));
        }
        if !self.0.trusts_raw_streams.load(Relaxed) {
            let hint = "couloir does not know this stream: make or adopt it through acl::Runtime";
            return Err(code::error("aclrtRecordEvent", code::INVALID_HANDLE, hint));
        }
        let context = match id.context {
            0 => home.default_context()?,
            // SAFETY: whoever called `trust_raw_streams` vouches for the context.
            context => unsafe { self.context_from_raw(home, context as Handle)? },
        };
        // SAFETY: and for the stream.
        Ok(Some(unsafe { RawStream::new(context, id.handle as Handle) }))
    }

    /// Finds out which device a context belongs to.
    ///
    /// # Safety
    /// `handle` must be a context whenever the result is used.
    unsafe fn context_from_raw(self, guess: &'static Card, handle: Handle) -> Result<Context, DriverError> {
        let mut id = 0;
        // SAFETY: the caller vouches for the context, and switching to it does not depend on the device.
        unsafe { Context::new(guess, handle) }.run(|api| api.get_device(&mut id))?;
        let device = self.devices().get(id as usize).unwrap_or(guess);
        device.default_context()?;
        // SAFETY: as above, and ACL has named its device.
        let context = unsafe { Context::new(device, handle) };
        device.has_hidden_work.fetch_or(!context.is_default(), Relaxed);
        Ok(context)
    }

    /// Comes before any lock, since another thread may have held it at the fork.
    pub(crate) fn check_process(self) -> Result<(), Error> {
        if self.api().is_forked() { Err(Refusal::Forked.into()) } else { Ok(()) }
    }
}

impl PartialEq for Runtime {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Runtime {}
