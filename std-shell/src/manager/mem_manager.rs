//! The manager: initializing and finalizing it, and finding its allocators.

use std::sync::Arc;

use couloir_core::{After, Range, Refusal};
use once_cell::race::OnceBox;

use super::allocators::{
    CachingAllocator, HostMemAllocator, MemoryAllocator, RdmaPoolAllocator, SessionScopeMemAllocator,
};
use super::instance::{Handle, Instance, Shard};
use super::kind::Kind;
use super::teardown::{self, Finalized};
use super::variables::{self, TensorInfo, Variable, VariableOptions};
use super::{AllocatorManager, Error, MemStorageType, MemType, Result, Transport, Usage};
use crate::devices::Devices;
use crate::logging::say;
use crate::os::lock::{ForkLock, InitGuard, InitLock};
use crate::{BackendKind, Config, Pool};

static INSTANCE: OnceBox<MemManager> = OnceBox::new();

/// A manager's settings, which are read when it is initialized.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ManagerConfig {
    /// The settings of its pools. The limit and the headroom apply to each device.
    pub pool: Config,
    /// `COULOIR_JOB`: processes of one user share variables only within a job. Default: `JOB_ID`, or else
    /// `SLURM_JOB_ID`, or else the process group.
    pub job: Option<String>,
}

impl From<Config> for ManagerConfig {
    fn from(pool: Config) -> Self {
        Self { pool, job: None }
    }
}

#[derive(Clone, Default)]
struct Settings {
    /// The process's manager has none until it is configured.
    config: Option<Arc<ManagerConfig>>,
    hooks: Option<Arc<dyn AllocatorManager>>,
    transport: Option<Arc<dyn Transport>>,
}

/// Devices whose numbers differ by less than this share no lock.
const SHARDS: usize = 16;

/// The memory of a process's devices, by type. Every method can be called from any thread.
///
/// The plain, keyed, caching and session allocators of one type and device draw on one [`Pool`], and
/// the pools of one device on one [`Budget`](crate::Budget). The eight calls of GraphEngine's `MemoryManager` are in
/// the [trait](super::MemoryManager) of that name. Dropping a manager finalizes it.
#[derive(derive_more::Debug)]
#[debug("MemManager {{ types: {:?} }}", self.current().ok().map(|instance| instance.types()))]
pub struct MemManager {
    shards: [ForkLock<Option<Arc<Shard>>>; SHARDS],
    settings: ForkLock<Settings>,
    init_lock: InitLock,
}

impl MemManager {
    /// A manager of its own, which is not initialized yet.
    #[must_use]
    pub fn new(config: impl Into<ManagerConfig>) -> Self {
        let manager = Self::unconfigured();
        manager.settings.lock().config = Some(Arc::new(config.into()));
        manager
    }

    /// The process's manager. Unless it is [configured](Self::configure), it takes its settings from the
    /// environment and shares each device's budget with the process's device allocator.
    ///
    /// It is never dropped, so nothing calls a driver as the process exits; it only gives up its shared variables.
    pub fn instance() -> &'static Self {
        extern "C" fn leave_variables() {
            if let Some(Ok(instance)) = INSTANCE.get().map(MemManager::current) {
                instance.variables.leave_names();
            }
        }
        INSTANCE.get_or_init(|| {
            // SAFETY: the handler is a plain function of this library, and does no harm if it runs twice.
            unsafe { libc::atexit(leave_variables) };
            Box::new(Self::unconfigured())
        })
    }

    fn unconfigured() -> Self {
        Self { shards: Default::default(), settings: Default::default(), init_lock: Default::default() }
    }

    /// Replaces the settings. Refused while the manager is initialized.
    pub fn configure(&self, config: impl Into<ManagerConfig>) -> Result<()> {
        let _guard = self.enter()?;
        if self.is_initialized() {
            return Err(Refusal::BadConfig("the manager is initialized: finalize it first").into());
        }
        let config = Arc::new(config.into());
        let _dropped_unlocked = self.settings.lock().config.replace(config);
        Ok(())
    }

    /// Chooses the backend and makes `types` usable. It takes no device memory. A later call adds its types to those
    /// there are; after an error nothing has changed.
    pub fn initialize(&self, types: &[MemType]) -> Result<()> {
        let mut kinds = types.iter().map(|&memory| Kind::of(memory)).collect::<Result<Vec<_>>>()?;
        kinds.sort_by_key(|kind| kind.index());
        kinds.dedup();
        let _guard = self.enter()?;
        let Settings { config, hooks, .. } = self.settings.lock().clone();
        let running = self.current().ok();
        let instance = running.clone().map_or_else(|| new_instance(config), Ok)?;
        kinds.retain(|&kind| !instance.is_enabled(kind));
        if running.is_none() || !kinds.is_empty() {
            start(&instance, hooks, &kinds.iter().map(|kind| kind.memory()).collect::<Vec<_>>())?;
        }
        kinds.into_iter().for_each(|kind| instance.enable(kind));
        if running.is_none() {
            self.publish(Some(&instance));
        }
        Ok(())
    }

    /// Whether the manager is initialized.
    #[must_use]
    pub fn is_initialized(&self) -> bool {
        self.shard(0).is_ok()
    }

    /// Ends remote access, waits for queued work, frees everything and reports what was still live. Every handle
    /// gives errors from now on, and the manager can be initialized again. It can be repeated, and fails only when
    /// a hook calls it.
    pub fn finalize(&self) -> Result<Finalized> {
        let _guard = self.enter()?;
        let Ok(instance) = self.current() else { return Ok(Finalized::default()) };
        instance.close()?;
        self.publish(None);
        Ok(teardown::tear_down(&instance))
    }

    /// Registers an embedder's hooks in place of any others, or with `None` clears them. If the manager is
    /// initialized they are told so now, and supply only the types and devices that have not been used yet. Hooks
    /// that have been initialized are finalized with the manager, even if they are replaced.
    pub fn register_allocator_manager(&self, hooks: Option<Arc<dyn AllocatorManager>>) -> Result<()> {
        let _guard = self.enter()?;
        if let Ok(instance) = self.current() {
            start(&instance, hooks.clone(), &instance.types())?;
        }
        let _dropped_unlocked = std::mem::replace(&mut self.settings.lock().hooks, hooks);
        Ok(())
    }

    /// The manager's `init_lock` is taken before the instance's, so a hook that runs under the instance's is refused.
    fn enter(&self) -> Result<InitGuard<'_>, Refusal> {
        if self.current().is_ok_and(|instance| instance.init_lock.is_held_here()) {
            Err(Refusal::Busy)
        } else {
            self.init_lock.enter()
        }
    }

    fn publish(&self, instance: Option<&Arc<Instance>>) {
        for slot in &self.shards {
            let shard = instance.map(|instance| Arc::new(Shard(instance.clone())));
            let _dropped_unlocked = std::mem::replace(&mut *slot.lock(), shard);
        }
    }

    /// The plain and keyed allocator of a type.
    pub fn mem_instance(&self, memory: MemType) -> Result<MemoryAllocator> {
        self.handle(memory, 0).map(MemoryAllocator)
    }

    /// The caching allocator of a type.
    pub fn caching_instance(&self, memory: MemType) -> Result<CachingAllocator> {
        self.handle(memory, 0).map(CachingAllocator)
    }

    /// The RDMA pools of a type, of which each device can have one.
    pub fn rdma_pool_instance(&self, memory: MemType) -> Result<RdmaPoolAllocator> {
        self.rdma_pool_on(memory, 0)
    }

    /// An allocator of ordinary host memory. The type only picks the instance.
    pub fn host_mem_instance(&self, memory: MemType) -> Result<HostMemAllocator> {
        self.handle(memory, 0).map(HostMemAllocator)
    }

    /// The session allocator of a type.
    pub fn session_scope_mem_instance(&self, memory: MemType) -> Result<SessionScopeMemAllocator> {
        self.handle(memory, 0).map(SessionScopeMemAllocator)
    }

    /// Allocates from the allocator of [`MemType::HBM`] that `storage` stands for.
    pub fn malloc_storage(
        &self,
        storage: MemStorageType,
        purpose: &str,
        size: u64,
        device: u32,
    ) -> Result<u64> {
        let handle = self.handle(MemType::HBM, device)?;
        match storage {
            MemStorageType::Hbm => handle.malloc(purpose, size.into(), device),
            MemStorageType::RdmaHbm => RdmaPoolAllocator(handle).malloc_for(purpose, size, device),
            MemStorageType::HostDdr => HostMemAllocator(handle).malloc_for(purpose, size),
        }
    }

    /// Frees a block from [`malloc_storage`](Self::malloc_storage).
    pub fn free_storage(&self, storage: MemStorageType, addr: u64, device: u32) -> Result<()> {
        let handle = self.handle(MemType::HBM, device)?;
        match storage {
            MemStorageType::Hbm => handle.free(addr, After::OwnStream, device),
            MemStorageType::RdmaHbm => RdmaPoolAllocator(handle).free(addr, device),
            MemStorageType::HostDdr => HostMemAllocator(handle).free(addr),
        }
    }

    /// Frees a session's blocks of every type on `device`, after the work on their streams. An unknown session is
    /// no error, but one that has its blocks only on another device is.
    pub fn free_session_memory(&self, session: u64, device: u32) -> Result<()> {
        let shard = self.shard(device)?;
        if !shard.0.pools_on(device)?.any(|pools| pools.sessions.has(session))
            && let Some(other) = shard.0.pools.iter().find(|pools| pools.sessions.has(session))
        {
            return Err(Error::SessionElsewhere { session, device: other.device, named: device });
        }
        let freed = shard.0.pools_on(device)?.map(|pools| pools.sessions.free(session, After::OwnStream));
        // A type that refuses does not hold up the others.
        freed.filter(|freed| *freed != Err(Error::UnknownSession(session))).fold(Ok(()), Result::and)
    }

    /// Gives the idle memory of `device` back, and then calls the allocator manager's hook. Returns what is still
    /// live there: nothing that has a user is freed.
    pub fn release_resource(&self, device: u32) -> Result<Usage> {
        let instance = self.current()?;
        instance.pools_on(device)?.try_for_each(|pools| pools.pool.trim(0).map(drop))?;
        let hooks = instance.hooks.lock().started.clone();
        hooks.iter().for_each(|hooks| hooks.release_resource(device));
        let mut usage = instance.usage();
        usage.holdings.retain(|holding| holding.device == Some(device));
        Ok(usage)
    }

    /// Lists the live memory by purpose, key and session, in O(blocks).
    pub fn usage(&self) -> Result<Usage> {
        Ok(self.current()?.usage())
    }

    /// Makes the RDMA pool of a type on `device`; see [`RdmaPoolAllocator::init_memory`].
    pub fn init_rdma_pool(&self, size: u64, memory: MemType, device: u32) -> Result<()> {
        self.rdma_pool_instance(memory)?.init_memory(size, device)
    }

    /// Opens `ranges`, and the RDMA pool of a type on `device`, to remote peers until the manager is finalized.
    ///
    /// Each range must lie inside a shared variable of this manager, or inside a plain, caching or host block,
    /// which then cannot be freed. Ranges must not overlap one another or an earlier one. The pool comes last, in
    /// the first call that reaches a transport. After an error nothing new is registered.
    pub fn rdma_remote_register(&self, ranges: &[Range], memory: MemType, device: u32) -> Result<()> {
        let transport = self.settings.lock().transport.clone();
        self.rdma_pool_instance(memory)?.register(ranges, device, transport, false)
    }

    /// Like [`rdma_remote_register`](Self::rdma_remote_register), and also takes host memory that the manager does
    /// not own. It checks only that such memory is mapped.
    ///
    /// # Safety
    ///
    /// Peers can read and write that memory at any time, so it must stay mapped and unborrowed until the manager is
    /// finalized, or for good if the transport cannot deregister it.
    pub unsafe fn rdma_remote_register_foreign(
        &self,
        ranges: &[Range],
        memory: MemType,
        device: u32,
    ) -> Result<()> {
        let transport = self.settings.lock().transport.clone();
        self.rdma_pool_instance(memory)?.register(ranges, device, transport, true)
    }

    /// Registers `range` with an HCCL communicator under `tag`, by `HcclCommMemReg`, and returns the `HcclMemHandle`
    /// that a channel needs. The range can be all or part of an RDMA pool, or anything that
    /// [`rdma_remote_register_foreign`](Self::rdma_remote_register_foreign) takes, and may overlap earlier ones.
    /// HCCL cannot deregister it, so the manager never frees it.
    ///
    /// # Safety
    ///
    /// `communicator` must be a live `HcclComm`; it is not used after this call. Memory that the manager does not
    /// own must stay mapped and unborrowed until the communicator is destroyed.
    #[cfg(feature = "hccl")]
    pub unsafe fn hccl_register(
        &self,
        communicator: *mut std::ffi::c_void,
        tag: &std::ffi::CStr,
        range: Range,
    ) -> Result<*mut std::ffi::c_void> {
        let instance = self.current()?;
        let library = instance.devices.config.hccl_lib.clone();
        // SAFETY: the caller vouches for the communicator, and the only registration is the one below.
        let call = Arc::new(unsafe { super::hccl::CommunicatorCall::new(library, communicator, tag) }?);
        instance.register_one(range, call.clone())?;
        Ok(call.handle.load(std::sync::atomic::Ordering::Relaxed))
    }

    /// Sets the transport of later registrations. `None`, the default, is HCCL's `HcomRegRemoteAccessMem`, which is
    /// refused from the 910B on, where it registers nothing.
    pub fn set_transport(&self, transport: Option<Arc<dyn Transport>>) {
        let _dropped_unlocked = std::mem::replace(&mut self.settings.lock().transport, transport);
    }

    /// Makes a shared host variable of zeros, or attaches to the one that another process of this user and job has
    /// under the same name and size. It lives until it is freed or the manager is finalized.
    pub fn malloc_shared_memory(&self, tensor: &TensorInfo, options: VariableOptions) -> Result<Variable> {
        let instance = self.current()?;
        let size = tensor.padded_size(variables::chip_padding(&instance.devices))?;
        let _guard = instance.enter()?;
        instance.variables.open(&instance.devices, &tensor.var_name, Some(size), options)
    }

    /// Attaches to a variable that another process has, whatever its size.
    pub fn attach_shared_memory(&self, name: &str, options: VariableOptions) -> Result<Variable> {
        let instance = self.current()?;
        let _guard = instance.enter()?;
        instance.variables.open(&instance.devices, name, None, options)
    }

    /// The host address and the padded size of a variable that this manager has made or attached to.
    pub fn get_var_base_addr_and_size(&self, name: &str) -> Result<Range> {
        self.variable(name)?.range()
    }

    /// A variable that this manager has made or attached to.
    pub fn variable(&self, name: &str) -> Result<Variable> {
        self.current()?.variables.get(name)
    }

    /// Waits for the variable's device, and detaches from it. Its last user removes it. Refused while it is
    /// registered for remote access, or already being freed.
    pub fn free_shared_memory(&self, name: &str) -> Result<()> {
        let instance = self.current()?;
        // The device may be waiting for a thread that needs the lock, such as to open a pool.
        let _claim = instance.variables.wait_until_idle(&instance.devices, name)?;
        let _guard = instance.enter()?;
        instance.variables.free(name)
    }

    /// The job that scopes the names of shared variables. Pass it to a process that is to attach to them.
    pub fn job(&self) -> Result<String> {
        Ok(self.current()?.variables.job.clone())
    }

    /// The backend in use.
    pub fn backend(&self) -> Result<BackendKind> {
        Ok(self.current()?.devices.choice.backend)
    }

    /// Whether host memory stands in for the devices because ACL was not found. It is `false` if the settings or the
    /// environment chose the host backend. The first such manager of a process logs a warning.
    pub fn is_stand_in(&self) -> Result<bool> {
        Ok(self.current()?.is_stand_in())
    }

    /// The ACL library in use, if the manager is initialized and has one.
    #[cfg(feature = "acl")]
    #[must_use]
    pub fn runtime(&self) -> Option<crate::drivers::acl::runtime::Runtime> {
        self.current().ok()?.devices.choice.runtime()
    }

    /// The device that the settings name, or else the calling thread's, or else 0.
    pub fn current_device(&self) -> Result<u32> {
        let devices = &self.current()?.devices;
        Ok(devices.choice.number(&devices.config)?)
    }

    pub(super) fn rdma_pool_on(&self, memory: MemType, device: u32) -> Result<RdmaPoolAllocator> {
        let memory = if memory == MemType::RDMA_HBM { MemType::HBM } else { memory };
        self.handle(memory, device).map(RdmaPoolAllocator)
    }

    #[inline]
    fn shard(&self, device: u32) -> Result<Arc<Shard>> {
        let shard = self.shards[device as usize % SHARDS].lock().clone();
        shard.map_or_else(|| Err(Error::NotInitialized), Ok)
    }

    fn current(&self) -> Result<Arc<Instance>> {
        Ok(self.shard(0)?.0.clone())
    }

    /// A handle that works for every device, and whose making contends only with calls on `device`.
    #[inline]
    pub(super) fn handle(&self, memory: MemType, device: u32) -> Result<Handle> {
        let (kind, shard) = (Kind::of(memory)?, self.shard(device)?);
        if shard.0.is_enabled(kind) {
            Ok(Handle { shard, kind })
        } else {
            Err(Error::TypeNotInitialized(memory))
        }
    }
}

fn new_instance(config: Option<Arc<ManagerConfig>>) -> Result<Arc<Instance>> {
    let share_budgets = config.is_none();
    let config = config.unwrap_or_default();
    let job = config.job.clone().unwrap_or_else(|| variables::default_job(config.pool.use_env));
    let devices = if share_budgets { Devices::open_shared } else { Devices::open }(&config.pool)?;
    if devices.choice.vendor.is_none() {
        // A backend or a setting that cannot work is reported now, not at the first allocation.
        Pool::open(&Config { trace: None, ..devices.config.clone() })?;
    }
    Ok(Arc::new(Instance::new(devices, job)))
}

/// Tells `hooks` of `types`, and makes them the instance's.
fn start(instance: &Instance, hooks: Option<Arc<dyn AllocatorManager>>, types: &[MemType]) -> Result<()> {
    hooks.as_ref().map_or(Ok(()), |hooks| hooks.initialize(types)).map_err(Error::Hook)?;
    let known = &mut *instance.hooks.lock();
    let new = hooks.as_ref().filter(|new| !known.started.iter().any(|old| Arc::ptr_eq(old, new)));
    known.started.extend(new.cloned());
    known.current = hooks;
    Ok(())
}

impl Drop for MemManager {
    fn drop(&mut self) {
        let Ok(report) = self.finalize() else { return };
        report.live.holdings.iter().for_each(|holding| say!(Info, "still live at the end: {holding}"));
        report.kept.iter().for_each(|(what, why)| say!(Warn, "{what} was not freed: {why}"));
    }
}
