//! GraphEngine's `MemManager` and memory API: keyed memory, sessions, the RDMA pool and shared host variables.
//!
//! ```
//! use couloir::manager::{MemManager, MemType, MemoryManager};
//!
//! let manager = MemManager::instance();
//! manager.initialize(&[MemType::HBM])?;
//! let weights = manager.malloc_keyed(MemType::HBM, "weights", b"bert", 64 << 20, 0)?;
//! assert_eq!(manager.get_memory_addr(MemType::HBM, b"bert", 0)?, weights);
//!
//! manager.session_scope_mem_instance(MemType::HBM)?.malloc(4096, 7, 0)?;
//! manager.free_session_memory(7, 0)?;
//!
//! let report = manager.finalize()?;
//! assert_eq!(report.live.by_purpose()["weights"], 64 << 20);
//! # Ok::<(), couloir::manager::Error>(())
//! ```

mod allocators;
mod epoch;
mod error;
mod hooks;
mod lifecycle;
mod locks;
mod machine;
mod overlay;
mod rdma;
mod teardown;
mod types;
mod usage;
mod variables;

use std::fmt;
use std::sync::Arc;

pub use allocators::{CachingAllocator, HostMemAllocator, MemoryAllocator, SessionScopeMemAllocator};
use couloir_core::After;
use epoch::{Epoch, Handle, Shard};
pub use error::{Error, OutOfMemory, Result};
pub use hooks::{Allocator, AllocatorManager, MemoryManager};
pub use lifecycle::ManagerConfig;
use locks::{Gate, Guarded};
#[cfg(feature = "hccl")]
#[doc(hidden)]
pub use rdma::find_hccl;
pub use rdma::{RdmaPoolAllocator, Region, Transport};
pub use teardown::Finalized;
use types::Kind;
pub use types::{MemStorageType, MemType};
pub use usage::{Holding, Owner, Usage};
pub use variables::{DataType, TensorInfo, Variable, VariableOptions};

use crate::{BackendKind, Range};

/// Devices whose numbers differ by less than this share no lock.
const SHARDS: usize = 16;

/// The memory of a process's devices, by type. Every method can be called from any thread.
///
/// The plain, keyed, caching and session allocators of one type and device draw on one [`Pool`](crate::Pool), and
/// the pools of one device on one [`Budget`](crate::Budget). The eight calls of GraphEngine's `MemoryManager` are in
/// the [trait](MemoryManager) of that name. Dropping a manager finalizes it.
pub struct MemManager {
    shards: [Guarded<Option<Arc<Shard>>>; SHARDS],
    settings: Guarded<lifecycle::Settings>,
    gate: Gate,
}

impl MemManager {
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
    /// no error.
    pub fn free_session_memory(&self, session: u64, device: u32) -> Result<()> {
        let shard = self.shard(device)?;
        let freed = shard.0.places_on(device)?.map(|place| place.free_session(session, After::OwnStream));
        // A type that refuses does not hold up the others.
        freed.filter(|freed| *freed != Err(Error::UnknownSession(session))).fold(Ok(()), Result::and)
    }

    /// Gives the idle memory of `device` back, and then calls the allocator manager's hook. Returns what is still
    /// live there: nothing that has a user is freed.
    pub fn release_resource(&self, device: u32) -> Result<Usage> {
        let epoch = self.epoch()?;
        epoch.places_on(device)?.try_for_each(|place| place.pool.trim(0).map(drop))?;
        let hooks = epoch.hooks.lock().started.clone();
        hooks.iter().for_each(|hooks| hooks.release_resource(device));
        let mut usage = epoch.usage();
        usage.holdings.retain(|holding| holding.device == Some(device));
        Ok(usage)
    }

    /// Lists the live memory by purpose, key and session, in O(blocks).
    pub fn usage(&self) -> Result<Usage> {
        Ok(self.epoch()?.usage())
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

    /// Sets the transport of later registrations. `None`, the default, is HCCL.
    pub fn set_transport(&self, transport: Option<Arc<dyn Transport>>) {
        let _dropped_unlocked = std::mem::replace(&mut self.settings.lock().transport, transport);
    }

    /// Makes a shared host variable of zeros, or attaches to the one that another process of this user and job has
    /// under the same name and size. It lives until it is freed or the manager is finalized.
    pub fn malloc_shared_memory(&self, tensor: &TensorInfo, options: VariableOptions) -> Result<Variable> {
        let epoch = self.epoch()?;
        let size = tensor.padded_size(variables::chip_padding(&epoch.machine))?;
        epoch.variables.open(&epoch, &tensor.var_name, Some(size), options)
    }

    /// Attaches to a variable that another process has, whatever its size.
    pub fn attach_shared_memory(&self, name: &str, options: VariableOptions) -> Result<Variable> {
        let epoch = self.epoch()?;
        epoch.variables.open(&epoch, name, None, options)
    }

    /// The host address and the padded size of a variable that this manager has made or attached to.
    pub fn get_var_base_addr_and_size(&self, name: &str) -> Result<Range> {
        self.variable(name)?.range()
    }

    /// A variable that this manager has made or attached to.
    pub fn variable(&self, name: &str) -> Result<Variable> {
        self.epoch()?.variables.get(name)
    }

    /// Waits for the variable's device, and detaches from it. Its last user removes it. Refused while it is
    /// registered for remote access.
    pub fn free_shared_memory(&self, name: &str) -> Result<()> {
        let epoch = self.epoch()?;
        let _turn = epoch.enter()?;
        epoch.variables.free(&epoch.machine, name)
    }

    /// The job that scopes the names of shared variables. Pass it to a process that is to attach to them.
    pub fn job(&self) -> Result<String> {
        Ok(self.epoch()?.variables.job.clone())
    }

    /// The backend in use.
    pub fn backend(&self) -> Result<BackendKind> {
        Ok(self.epoch()?.machine.config.backend.unwrap_or(BackendKind::Host))
    }

    /// The ACL library in use, if the manager is initialized and has one.
    #[cfg(feature = "acl")]
    #[must_use]
    pub fn runtime(&self) -> Option<crate::acl::Runtime> {
        self.epoch().ok()?.machine.ascend.as_ref().map(crate::acl::Ascend::runtime)
    }

    /// How many devices there are. Without ACL there are 16, each with a pool and a limit of its own.
    pub fn device_count(&self) -> Result<u32> {
        Ok(self.epoch()?.machine.device_count())
    }

    /// The device that the settings name, or else the calling thread's, or else 0.
    pub fn current_device(&self) -> Result<u32> {
        Ok(self.epoch()?.machine.current_device()?)
    }

    fn rdma_pool_on(&self, memory: MemType, device: u32) -> Result<RdmaPoolAllocator> {
        let memory = if memory == MemType::RDMA_HBM { MemType::HBM } else { memory };
        self.handle(memory, device).map(RdmaPoolAllocator)
    }

    #[inline]
    fn shard(&self, device: u32) -> Result<Arc<Shard>> {
        let Some(shard) = self.shards[device as usize % SHARDS].lock().clone() else {
            return Err(Error::NotInitialized);
        };
        Ok(shard)
    }

    fn epoch(&self) -> Result<Arc<Epoch>> {
        Ok(self.shard(0)?.0.clone())
    }

    /// A handle that works for every device, and whose making contends only with calls on `device`.
    #[inline]
    fn handle(&self, memory: MemType, device: u32) -> Result<Handle> {
        let (kind, shard) = (Kind::of(memory)?, self.shard(device)?);
        if shard.0.is_enabled(kind) {
            Ok(Handle { shard, kind })
        } else {
            Err(Error::TypeNotInitialized(memory))
        }
    }
}

impl fmt::Debug for MemManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemManager").field("types", &self.epoch().ok().map(|epoch| epoch.types())).finish()
    }
}
