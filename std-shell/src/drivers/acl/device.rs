//! Devices and their contexts. Every lock here belongs to one device.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};

use couloir_core::MemoryInfo;

use super::api::{Api, Direction, Handle};
use super::pages::PageTable;
use super::queue::Queue;
use super::{MemoryType, code, lock};
use crate::DriverError;

type LaunchHook = Arc<dyn Fn(u32, Option<*mut c_void>) -> bool + Send + Sync>;

pub(super) struct Device {
    pub(super) api: &'static Api,
    pub(super) id: u32,
    pub(super) pages: PageTable,
    /// The streams made or adopted here, by generation.
    pub(super) queues: Mutex<BTreeMap<u64, Arc<Queue>>>,
    default_context: OnceLock<Handle>,
    opening: Mutex<()>,
    /// The peers asked about so far, and whether this device can now reach each.
    peers: Mutex<BTreeMap<u32, bool>>,
    launch_hook: Mutex<Option<LaunchHook>>,
}

impl Device {
    pub(super) fn new(api: &'static Api, id: u32) -> Self {
        Self {
            api,
            id,
            pages: PageTable::default(),
            queues: Mutex::default(),
            default_context: OnceLock::new(),
            opening: Mutex::default(),
            peers: Mutex::default(),
            launch_hook: Mutex::default(),
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.default_context.get().is_some()
    }

    /// Opens the device on first use. Our one reference keeps its default context alive for good.
    pub(super) fn default_context(&'static self) -> Result<Context, DriverError> {
        if !self.is_open() {
            let _opening = lock(&self.opening);
            if !self.is_open() {
                let _restore = Restore { api: self.api, context: current_context(self.api)? };
                self.api.set_device(self.id as i32)?;
                let mut handle = 0;
                // Giving up here would waste the reference just taken.
                super::insist(|| self.api.get_context(&mut handle))?;
                self.default_context.get_or_init(|| handle);
            }
        }
        Ok(Context { device: self, handle: *self.default_context.wait() })
    }

    /// Runs `calls` under the default context.
    pub(super) fn run<T>(
        &'static self,
        calls: impl FnOnce(&Api) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        self.default_context()?.run(calls)
    }

    /// Copies at once, waiting for nothing.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, on this device or the host as `kind` says.
    pub(super) unsafe fn copy(
        &'static self,
        from: u64,
        to: u64,
        len: u64,
        kind: Direction,
    ) -> Result<(), DriverError> {
        let (from, to, len) = (from as usize, to as usize, len as usize);
        // SAFETY: passed on from the caller. Some releases refuse an empty copy.
        if len == 0 { Ok(()) } else { self.run(|api| unsafe { api.copy(to, len, from, len, kind) }) }
    }

    pub(super) fn memory_info(&'static self, memory: MemoryType) -> Result<MemoryInfo, DriverError> {
        let (mut free, mut total) = (0, 0);
        let attribute = if memory == MemoryType::Ddr { 0 } else { 1 };
        self.run(|api| api.memory_info(attribute, &mut free, &mut total))?;
        Ok(MemoryInfo::new(free as u64, total as u64))
    }

    /// Waits for all work, under each context that we know of: ACL's wait covers only the current one.
    pub(super) fn synchronize(&'static self) -> Result<(), DriverError> {
        self.drain_launches(None)?;
        self.run(Api::synchronize_device)?;
        let others: Vec<_> =
            lock(&self.queues).values().filter(|queue| !queue.is_default()).cloned().collect();
        others.iter().try_for_each(|queue| queue.synchronize(None).map(drop))
    }

    pub(super) fn can_access(&self, peer: &Self) -> Result<bool, DriverError> {
        let mut answer = 0;
        match self.api.can_access_peer(&mut answer, self.id as i32, peer.id as i32) {
            Err(error) if code::is_unsupported(&error) => Ok(false),
            result => result.map(|()| answer == 1),
        }
    }

    /// Enables access to `peer`, once, and says whether there is any.
    pub(super) fn reach(&'static self, peer: &Self) -> Result<bool, DriverError> {
        let mut peers = lock(&self.peers);
        if let Some(&known) = peers.get(&peer.id) {
            return Ok(known);
        }
        let possible = self.can_access(peer)?;
        if possible {
            self.run(|api| api.enable_peer(peer.id as i32, 0))?;
        }
        peers.insert(peer.id, possible);
        Ok(possible)
    }

    pub(super) fn set_launch_hook(&self, hook: LaunchHook) {
        let _dropped_unlocked = lock(&self.launch_hook).replace(hook);
    }

    pub(super) fn drain_launches(&self, stream: Option<Handle>) -> Result<(), DriverError> {
        let hook = lock(&self.launch_hook).clone();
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
pub(super) struct Context {
    pub(super) device: &'static Device,
    handle: Handle,
}

impl Context {
    /// # Safety
    /// `handle` must be a context of `device` whenever the value is used.
    pub(super) unsafe fn new(device: &'static Device, handle: Handle) -> Self {
        Self { device, handle }
    }

    pub(super) fn is_default(self) -> bool {
        self.device.default_context.get() == Some(&self.handle)
    }

    pub(super) fn is_current(self) -> Result<bool, DriverError> {
        Ok(current_context(self.device.api)? == Some(self.handle))
    }

    pub(super) fn make_current(self) -> Result<(), DriverError> {
        // SAFETY: the context is alive.
        unsafe { self.device.api.set_context(self.handle) }
    }

    /// Runs `calls` with this context current, and puts the caller's back however they end.
    pub(super) fn run<T>(self, calls: impl FnOnce(&Api) -> Result<T, DriverError>) -> Result<T, DriverError> {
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

pub(super) fn current_context(api: &Api) -> Result<Option<Handle>, DriverError> {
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
            super::clean_up(|| unsafe { self.api.set_context(context) });
        }
    }
}
