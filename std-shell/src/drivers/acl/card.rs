//! A device with its contexts and streams. Every lock here belongs to one device.
//!
//! A pool's [`Stream`] is plain data: safe code can forge one, or keep it after the stream is gone. So it
//! is never given to ACL as it stands. Its `context` field holds a generation, by which the real stream is
//! looked up, and a generation that is no longer listed names a stream whose work has finished.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use couloir_core::{MemoryInfo, Stream};
use rustix_futex_sync::RwLock;

use super::api::{Api, Direction, Handle};
use super::captures::end_abandoned;
use super::code::{self, insist, insist_or_warn, milliseconds};
use super::leftovers::Leftovers;
use super::numbers::Numbers;
use super::pages::PageTable;
use super::sharing::imports::Imports;
use crate::Budget;
use crate::logging::{logging_if_long, say};
use crate::os::lock::Mutex;
use crate::{DriverError, DriverErrorKind};

/// A generation has this bit, which no context's address has, then its device, then a serial number.
pub(super) const GENERATION: u64 = 1 << 63;
pub(super) const DEVICE_SHIFT: u32 = 48;
const WAIT_CALL: &str = "aclrtSynchronizeDeviceWithTimeout";

/// A kind of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryType {
    /// The device's main memory, which is DDR on a chip without HBM. It alone can be paged.
    #[default]
    Hbm,
    /// Main memory too, in a pool of its own: ACL's plain allocations ignore a request for low-bandwidth memory.
    Ddr,
    /// Memory for copies between devices.
    P2p,
}

impl MemoryType {
    /// The `aclrtMemMallocPolicy`.
    pub(crate) fn policy(self) -> u32 {
        match self {
            Self::Hbm => 0,
            Self::Ddr => 0x100,
            Self::P2p => 3,
        }
    }
}

type LaunchHook = Arc<dyn Fn(u32, Option<*mut c_void>) -> bool + Send + Sync>;

pub(crate) struct Card {
    pub(crate) api: &'static Api,
    pub(crate) id: u32,
    pub(crate) pages: PageTable,
    pub(crate) imports: Imports,
    /// Whether a page can be mapped twice, or why not, once that has been tried.
    pub(super) aliasing: OnceLock<Result<(), DriverError>>,
    /// The streams made or adopted here, by generation.
    pub(crate) streams: Mutex<BTreeMap<u64, Arc<RawStream>>>,
    /// Of all this process's pools on it.
    pub(crate) budget: Budget,
    /// Releases that the driver refused. Each is one quick call, so a pool's backend may retry them.
    pub(crate) refused: &'static Leftovers,
    /// Releases that must wait for work first, or that call into pools.
    pub(crate) unfinished: Leftovers,
    /// Set once there may be work in a context that [`Card::synchronize`] cannot wait for.
    pub(crate) has_hidden_work: AtomicBool,
    /// Whether it is among the devices that can reach each other's pages.
    pub(super) is_open_to_peers: AtomicBool,
    /// Whether the log has said what it is.
    pub(super) is_introduced: AtomicBool,
    numbers: OnceLock<Option<Numbers>>,
    default_context: OnceLock<Handle>,
    opening: Mutex<()>,
    /// The peers asked about so far, and whether this device can now reach each.
    peers: Mutex<BTreeMap<u32, bool>>,
    launch_hook: Mutex<Option<LaunchHook>>,
}

impl Card {
    pub(crate) fn new(api: &'static Api, id: u32) -> Self {
        // A device lives as long as the process.
        let refused = Box::leak(Box::default());
        Self {
            api,
            id,
            pages: PageTable::new(api, id, refused),
            imports: Imports::default(),
            aliasing: OnceLock::new(),
            budget: Budget::new(None),
            refused,
            unfinished: Leftovers::default(),
            has_hidden_work: false.into(),
            is_open_to_peers: false.into(),
            is_introduced: false.into(),
            numbers: OnceLock::new(),
            streams: Mutex::default(),
            default_context: OnceLock::new(),
            opening: Mutex::default(),
            peers: Mutex::default(),
            launch_hook: Mutex::default(),
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.default_context.get().is_some()
    }

    /// Opens the device on first use. Our one reference keeps its default context alive for good.
    pub(crate) fn default_context(&'static self) -> Result<Context, DriverError> {
        if !self.is_open() {
            let _opening = self.opening.lock();
            if !self.is_open() {
                let _restore = Restore { api: self.api, context: current_context(self.api)? };
                self.api.set_device(self.id as i32)?;
                let mut handle = 0;
                // Giving up here would waste the reference just taken.
                insist(|| self.api.get_context(&mut handle))?;
                self.default_context.get_or_init(|| handle);
            }
        }
        Ok(Context { device: self, handle: *self.default_context.wait() })
    }

    pub(crate) fn numbers(&self) -> Result<Option<Numbers>, DriverError> {
        let ask = || Numbers::of(self.api, self.id).map(|numbers| *self.numbers.get_or_init(|| numbers));
        self.numbers.get().copied().map_or_else(ask, Ok)
    }

    /// Runs `calls` under the default context.
    pub(crate) fn run<T>(
        &'static self,
        calls: impl FnOnce(&Api) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        self.default_context()?.run(calls)
    }

    /// Copies at once, waiting for nothing.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, on this device or the host as `kind` says.
    pub(crate) unsafe fn copy(
        &'static self,
        from: u64,
        to: u64,
        len: u64,
        kind: Direction,
    ) -> Result<(), DriverError> {
        if !end_abandoned() {
            return Err(code::capturing("aclrtMemcpy"));
        }
        let (from, to, len) = (from as usize, to as usize, len as usize);
        // SAFETY: passed on from the caller. Some releases refuse an empty copy.
        if len == 0 { Ok(()) } else { self.run(|api| unsafe { api.copy(to, len, from, len, kind) }) }
    }

    pub(crate) fn memory_info(&'static self) -> Result<MemoryInfo, DriverError> {
        const MAIN_MEMORY: u32 = 1;
        let (mut free, mut total) = (0, 0);
        self.run(|api| api.memory_info(MAIN_MEMORY, &mut free, &mut total))?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    /// Waits for all work, under each context that we know of: ACL's wait covers only the current one. It is refused
    /// during a capture.
    pub(crate) fn synchronize(&'static self, timeout: Duration) -> Result<(), DriverError> {
        if self.budget.0.core.is_capturing() {
            return Err(code::capturing(WAIT_CALL));
        }
        logging_if_long(format!("all the work of device {}", self.id), || self.wait_for_work(timeout))
    }

    fn wait_for_work(&'static self, timeout: Duration) -> Result<(), DriverError> {
        let started = Instant::now();
        let left = || timeout.saturating_sub(started.elapsed());
        self.drain_launches(None)?;
        let streams: Vec<_> = self.streams.lock().iter().map(|(&key, raw)| (key, Arc::clone(raw))).collect();
        let (orphans, streams): (Vec<_>, Vec<_>) = streams.into_iter().partition(|(_, raw)| raw.is_orphan());

        let has_timeout = !self.api.missing.contains(&WAIT_CALL);
        let wait = |api: &Api| match api.wait_device(milliseconds(left())) {
            Err(error) if error.kind == DriverErrorKind::Unsupported => api.synchronize_device(),
            result => result,
        };
        // Where the device's wait has no timeout, it comes after a timed one for each stream that we know of.
        (streams.iter().filter(|(_, raw)| !(has_timeout && raw.context.is_default())))
            .try_for_each(|(_, raw)| raw.wait_unless_capturing(left()))
            .and_then(|()| {
                self.budget
                    .0
                    .core
                    .unless_capturing(|| self.run(wait))
                    .unwrap_or_else(|| Err(code::capturing(WAIT_CALL)))
            })
            .map_err(|error| {
                if error.kind == DriverErrorKind::TimedOut { code::timed_out(error.call) } else { error }
            })?;
        orphans.iter().filter(|(_, raw)| raw.context.is_default()).for_each(|(key, raw)| raw.close(*key));
        Ok(())
    }

    /// Waits briefly for the streams that we know of, which makes the runtime let go of their finished copies.
    pub(crate) fn recycle_copies(&self) {
        const LONGEST: Duration = Duration::from_millis(50);
        let started = Instant::now();
        let streams: Vec<_> = self.streams.lock().values().cloned().collect();
        for raw in streams.iter().take_while(|_| started.elapsed() < LONGEST) {
            // Whether it helped shows when the caller tries again.
            let _ = raw.wait_unless_capturing(Duration::ZERO);
        }
    }

    pub(crate) fn can_access(&self, peer: &Self) -> Result<bool, DriverError> {
        let mut answer = 0;
        match self.api.can_access_peer(&mut answer, self.id as i32, peer.id as i32) {
            Err(error) if error.kind == DriverErrorKind::Unsupported => Ok(false),
            result => result.map(|()| answer == 1),
        }
    }

    /// Enables access to `peer`, once, and says whether there is any.
    pub(crate) fn reach(&'static self, peer: &Self) -> Result<bool, DriverError> {
        let mut peers = self.peers.lock();
        if let Some(&known) = peers.get(&peer.id) {
            return Ok(known);
        }
        let enabled =
            self.can_access(peer)?.then(|| self.run(|api| api.enable_peer(peer.id as i32, 0))).transpose();
        // The two chips of a 300I Duo are reported as peers, and are then refused.
        let is_reachable = match enabled {
            Err(error) if error.code != code::DRIVER_ERROR => return Err(error),
            _ => enabled == Ok(Some(())),
        };
        peers.insert(peer.id, is_reachable);
        drop(peers);
        if let Err(error) = enabled {
            say!(Warn, "copies between devices {} and {} go through the host: {error}", self.id, peer.id);
        }
        Ok(is_reachable)
    }

    pub(crate) fn set_launch_hook(&self, hook: LaunchHook) {
        let _dropped_unlocked = self.launch_hook.lock().replace(hook);
    }

    pub(crate) fn drain_launches(&self, stream: Option<Handle>) -> Result<(), DriverError> {
        let hook = self.launch_hook.lock().clone();
        let drain = |hook: LaunchHook| hook(self.id, stream.map(|stream| stream as *mut c_void));
        // A panic must not cut a pool's slow path short.
        if catch_unwind(AssertUnwindSafe(|| hook.is_none_or(drain))).unwrap_or(false) {
            return Ok(());
        }
        Err(code::error("the launch hook", code::FAILURE, "the framework could not drain its launch queue"))
    }
}

/// A live ACL context.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) device: &'static Card,
    handle: Handle,
}

impl Context {
    /// # Safety
    /// `handle` must be a context of `device` whenever the value is used.
    pub(crate) unsafe fn new(device: &'static Card, handle: Handle) -> Self {
        Self { device, handle }
    }

    pub(crate) fn is_default(self) -> bool {
        self.device.default_context.get() == Some(&self.handle)
    }

    /// Releases an object of this context. A refusal is tried again later only in the default context: another's
    /// may be gone by then, and takes its objects with it.
    pub(crate) fn release(self, release: impl Fn() -> Result<(), DriverError> + Send + 'static) {
        if self.is_default() { self.device.refused.release(release) } else { code::insist_or_warn(release) }
    }

    pub(crate) fn is_current(self) -> Result<bool, DriverError> {
        Ok(current_context(self.device.api)? == Some(self.handle))
    }

    pub(crate) fn make_current(self) -> Result<(), DriverError> {
        // SAFETY: the context is alive.
        unsafe { self.device.api.set_context(self.handle) }
    }

    /// Runs `calls` with this context current, and puts the caller's back however they end.
    pub(crate) fn run<T>(self, calls: impl FnOnce(&Api) -> Result<T, DriverError>) -> Result<T, DriverError> {
        let api = self.device.api;
        let callers = current_context(api)?;
        if callers == Some(self.handle) {
            return calls(api);
        }
        self.make_current()?;
        let _restore = Restore { api, context: callers };
        calls(api)
    }
}

pub(crate) fn current_context(api: &Api) -> Result<Option<Handle>, DriverError> {
    let mut context = 0;
    match api.get_context(&mut context) {
        Err(error) if error.code == code::CONTEXT_NULL => Ok(None),
        result => result.map(|()| Some(context)),
    }
}

/// Puts a thread's context back. ACL has no way to leave a thread with none.
struct Restore<'a> {
    api: &'a Api,
    context: Option<Handle>,
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        if let Some(context) = self.context {
            // SAFETY: this thread had the context current when it called us.
            insist_or_warn(|| unsafe { self.api.set_context(context) });
        }
    }
}

/// An ACL stream with its context.
pub(crate) struct RawStream {
    pub(crate) context: Context,
    pub(crate) handle: Handle,
    /// Read while a call uses the handle, so that the stream is not destroyed under it.
    alive: RwLock<bool>,
    /// Its owner has taken it back before its work was seen to finish.
    orphaned: AtomicBool,
}

impl RawStream {
    /// # Safety
    /// `handle` must be a stream of `context` until [`RawStream::close`], or for as long as the value is used.
    pub(crate) unsafe fn new(context: Context, handle: Handle) -> Arc<Self> {
        Arc::new(Self { context, handle, alive: RwLock::new(true), orphaned: false.into() })
    }

    /// Lists the stream, and returns the name by which pools know it.
    pub(crate) fn open(self: &Arc<Self>) -> Stream {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let device = self.context.device;
        let generation = GENERATION | u64::from(device.id) << DEVICE_SHIFT | SERIAL.fetch_add(1, Relaxed);
        device.streams.lock().insert(generation, Arc::clone(self));
        Stream { handle: self.handle as u64, context: generation }
    }

    /// Takes the stream off the list. Its work must have finished.
    pub(crate) fn close(&self, generation: u64) {
        self.context.device.streams.lock().remove(&generation);
        let mut alive = self.alive.write();
        *alive = false;
        self.orphaned.store(false, Relaxed);
    }

    /// Never touches the stream again, and leaves it listed, so that its work still counts as unfinished. A wait
    /// for the whole device closes it, if it is of the default context.
    pub(crate) fn orphan(&self) {
        let alive = self.alive.write();
        self.orphaned.store(*alive, Relaxed);
        self.context.device.has_hidden_work.fetch_or(*alive && !self.context.is_default(), Relaxed);
    }

    pub(crate) fn is_orphan(&self) -> bool {
        self.orphaned.load(Relaxed)
    }

    /// Runs `calls` under the stream's own context, after the launches that a framework still holds back.
    /// `None` if the stream has been closed.
    pub(crate) fn run<T>(
        &self,
        calls: impl FnOnce(&Api, Handle) -> Result<T, DriverError>,
    ) -> Result<Option<T>, DriverError> {
        self.run_holding(|| self.alive.read(), calls)
    }

    /// Like [`run`](Self::run), with no other call on the stream under way. A capture begins like this, so that
    /// it never comes between [`is_capturing`] and the call that depends on the answer.
    pub(crate) fn run_alone<T>(
        &self,
        calls: impl FnOnce(&Api, Handle) -> Result<T, DriverError>,
    ) -> Result<Option<T>, DriverError> {
        self.run_holding(|| self.alive.write(), calls)
    }

    /// Runs the launch hook, as each call on the stream does. A caller that looks at a block's users does so first, since
    /// the hook may add some.
    pub(crate) fn drain_launches(&self) -> Result<(), DriverError> {
        // The hook must not be given a stream that may have been destroyed.
        if !self.is_orphan() && *self.alive.read() {
            self.context.device.drain_launches(Some(self.handle))?;
        }
        Ok(())
    }

    fn run_holding<T, Guard: std::ops::Deref<Target = bool>>(
        &self,
        lock: impl FnOnce() -> Guard,
        calls: impl FnOnce(&Api, Handle) -> Result<T, DriverError>,
    ) -> Result<Option<T>, DriverError> {
        self.drain_launches()?;
        let alive = lock();
        if self.is_orphan() {
            return Err(code::timed_out("aclrtSynchronizeStreamWithTimeout"));
        }
        alive.then(|| self.context.run(|api| calls(api, self.handle))).transpose()
    }

    pub(crate) fn is_capturing(&self) -> Result<bool, DriverError> {
        // SAFETY: `run` keeps the stream alive.
        Ok(self.run(|api, stream| unsafe { is_capturing(api, stream) })?.unwrap_or(false))
    }

    /// Waits for the stream's work.
    pub(crate) fn wait(&self, timeout: Duration) -> Result<(), DriverError> {
        // SAFETY: `run` keeps the stream alive.
        self.run(|api, stream| unsafe { wait(api, stream, timeout) }).map(drop)
    }

    /// Like [`wait`](Self::wait), for a stream that somebody else may be capturing.
    pub(crate) fn wait_unless_capturing(&self, timeout: Duration) -> Result<(), DriverError> {
        // SAFETY: `run` keeps the stream alive.
        let waited = self.run(|api, stream| unsafe {
            if is_capturing(api, stream)? {
                return Err(code::capturing("aclrtSynchronizeStreamWithTimeout"));
            }
            wait(api, stream, timeout)
        });
        waited.map(drop)
    }
}

/// Whether the stream's work goes into a graph, even one that has been spoiled.
///
/// # Safety
/// `stream` must be alive.
pub(crate) unsafe fn is_capturing(api: &Api, stream: Handle) -> Result<bool, DriverError> {
    // The default stream cannot be captured, and ACL refuses to be asked about it.
    if stream == 0 {
        return Ok(false);
    }
    let mut status = 0;
    // SAFETY: passed on from the caller.
    match unsafe { api.capture_status(stream, &mut status, &mut 0) } {
        Err(error) if error.kind == DriverErrorKind::Unsupported => Ok(false),
        result => result.map(|()| status != 0),
    }
}

/// # Safety
/// `stream` must be alive.
pub(super) unsafe fn wait(api: &Api, stream: Handle, timeout: Duration) -> Result<(), DriverError> {
    // SAFETY: passed on from the caller.
    unsafe {
        match api.wait_stream(stream, milliseconds(timeout)) {
            Err(error) if error.kind == DriverErrorKind::Unsupported => api.synchronize_stream(stream),
            result => result,
        }
    }
}
