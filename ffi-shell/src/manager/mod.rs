//! The memory manager: its life, and what it holds.

pub mod allocators;
mod error;
pub mod hooks;
pub mod remote;

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;
use core::ops::Deref;
use std::ffi::CString;
use std::string::ToString;
use std::vec::Vec;

use couloir::manager::{self, ManagerConfig, MemManager, MemType, MemoryAllocator};
use couloir::{Config, Error};

use crate::argument::{items, text};
use crate::call::{Failed, Outcome, call, call_with_optional_out, call_with_out};
use crate::config::{COULOIR_ANY_DEVICE, named_device};
use crate::config::{couloir_config, read_config};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::couloir_status;

/// GraphEngine's `rtMemType_t`; <couloir/ge.hpp> names them all. Any value can be passed, and is checked.
pub type couloir_rt_mem_type = u32;

/// The device's main memory.
pub const COULOIR_RT_MEMORY_HBM: couloir_rt_mem_type = 0x2;
/// Main memory; for the RDMA pool, another name for HBM.
pub const COULOIR_RT_MEMORY_RDMA_HBM: couloir_rt_mem_type = 0x3;
/// Low-bandwidth device memory.
pub const COULOIR_RT_MEMORY_DDR: couloir_rt_mem_type = 0x4;
/// Memory for copies between devices.
pub const COULOIR_RT_MEMORY_P2P_DDR: couloir_rt_mem_type = 0x11;
/// Pinned host memory.
pub const COULOIR_RT_MEMORY_HOST: couloir_rt_mem_type = 0x81;

/// For porting: the memory of a process's devices, by type, as GraphEngine's `MemManager` has it. The plain, keyed,
/// caching and session blocks of one type and device share one pool.
///
/// In its calls `device` selects the device; `COULOIR_ANY_DEVICE` is the calling thread's, or in a free the block's
/// own. A `purpose` is what `couloir_manager_usage` lists a block under, and may be NULL. Until it is initialized,
/// and after it is finalized, its calls give `COULOIR_WRONG_STATE`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_manager {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

/// A manager of the caller's own, or else the process's.
pub(crate) struct OpenManager(Option<MemManager>);

impl Deref for OpenManager {
    type Target = MemManager;

    #[inline]
    fn deref(&self) -> &MemManager {
        self.0.as_ref().unwrap_or_else(|| MemManager::instance())
    }
}

handle!(couloir_manager, Manager, "manager", OpenManager);

impl couloir_manager {
    #[inline(always)]
    fn on<T>(self, device: i32, body: impl FnOnce(&MemManager, u32) -> Outcome<T>) -> Outcome<T> {
        self.with(|manager| {
            body(manager, u32::try_from(device).or_else(|_| unnamed_device(manager, device))?)
        })
    }

    /// Like [`on`](Self::on), where any device means that of the block.
    #[inline(always)]
    fn on_block(self, device: i32, body: impl Fn(&MemManager, u32) -> manager::Result<()>) -> Outcome {
        self.with(|manager| match u32::try_from(device) {
            Ok(named) => Ok(body(manager, named)?),
            Err(_) => on_any_device(manager, device, body),
        })
    }
}

#[inline(never)]
fn unnamed_device(manager: &MemManager, device: i32) -> Outcome<u32> {
    named_device(device)?;
    Ok(manager.current_device()?)
}

#[inline(never)]
fn on_any_device(
    manager: &MemManager,
    device: i32,
    body: impl Fn(&MemManager, u32) -> manager::Result<()>,
) -> Outcome {
    match body(manager, unnamed_device(manager, device)?) {
        Err(manager::Error::Pool(Error::WrongDevice { device: owner, .. })) => Ok(body(manager, owner)?),
        result => Ok(result?),
    }
}

/// Makes a manager of the caller's own, which is not initialized yet.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_create(
    manager: Option<&mut MaybeUninit<couloir_manager>>,
) -> couloir_status {
    call_with_out(manager, || couloir_manager::create(OpenManager(Some(MemManager::new(Config::default())))))
}

/// A new handle to the process's manager. Unless it is configured, it shares each device's budget with the
/// `couloir_ascend` calls.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_instance(
    manager: Option<&mut MaybeUninit<couloir_manager>>,
) -> couloir_status {
    call_with_out(manager, || couloir_manager::create(OpenManager(None)))
}

/// Destroys the handle, and finalizes the manager unless it is the process's.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_destroy(manager: couloir_manager) -> couloir_status {
    call(|| manager.destroy())
}

/// Replaces the settings, which is refused while the manager is initialized. The limit and headroom apply to each
/// device. Processes of one user share variables only within a `job`; NULL takes `COULOIR_JOB`, `JOB_ID`,
/// `SLURM_JOB_ID` or else the process group. `config` may be NULL too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_configure(
    manager: couloir_manager,
    config: *const couloir_config,
    job: *const c_char,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the settings.
        let mut config = ManagerConfig::from(unsafe { read_config(config) }?);
        // SAFETY: and for the string.
        config.job = (!job.is_null()).then(|| unsafe { text(job, "job") }).transpose()?.map(Into::into);
        manager.with(|manager| Ok(manager.configure(config)?))
    })
}

/// Chooses the backend and makes `count` types usable. It takes no device memory. A later call adds its types.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_initialize(
    manager: couloir_manager,
    types: *const couloir_rt_mem_type,
    count: usize,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller lends the list.
        let types: Vec<_> = unsafe { items(types, count) }?.iter().copied().map(MemType).collect();
        manager.with(|manager| {
            manager.initialize(&types)?;
            // SAFETY: the header requires a stream to stay alive until it is retired.
            manager.runtime().inspect(|runtime| unsafe { runtime.trust_raw_streams() });
            Ok(())
        })
    })
}

/// Whether host memory stands in for the devices because ACL was not found. It is false if the settings or the
/// environment chose the host backend. The first such manager of a process says so on standard error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_is_stand_in(
    manager: couloir_manager,
    is_stand_in: Option<&mut MaybeUninit<bool>>,
) -> couloir_status {
    call_with_out(is_stand_in, || manager.with(|manager| Ok(manager.is_stand_in()?)))
}

/// Ends remote access, waits for queued work and frees everything, live blocks included. It can be repeated, and the
/// manager can be initialized again. `kept`, which may be NULL, gets the number of things that it would not have
/// been safe to free, such as memory that a transport cannot deregister.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_finalize(
    manager: couloir_manager,
    kept: Option<&mut MaybeUninit<usize>>,
) -> couloir_status {
    call_with_optional_out(kept, || manager.with(|manager| Ok(manager.finalize()?.kept.len())))
}

/// Gives the idle memory of `device` back. Nothing that has a user is freed.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_release_resource(manager: couloir_manager, device: i32) -> couloir_status {
    call(|| manager.on(device, |manager, device| Ok(manager.release_resource(device).map(drop)?)))
}

/// A new handle to the pool of a type on `device`, for its counters, copies and streams. Destroying the handle leaves
/// the pool as it is; finalizing the manager closes it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_pool(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    device: i32,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        manager.on(device, |manager, device| couloir_pool::viewing(plain(manager, memory)?.pool(device)?))
    })
}

fn plain(manager: &MemManager, memory: couloir_rt_mem_type) -> Outcome<MemoryAllocator> {
    Ok(manager.mem_instance(MemType(memory))?)
}

/// Live memory that has one owner and purpose.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct couloir_holding {
    /// The size of this struct in the library's version.
    pub struct_size: usize,
    /// All of it on one line, with its key, session or name.
    pub description: *const c_char,
    /// What it is for.
    pub purpose: *const c_char,
    /// The type that it was asked for under.
    pub memory: couloir_rt_mem_type,
    /// Its device, or `COULOIR_ANY_DEVICE` for ordinary or shared host memory.
    pub device: i32,
    /// Its size. The blocks of an RDMA pool are counted in the pool's holding too.
    pub bytes: u64,
    /// The number of blocks or chunks.
    pub blocks: u64,
}

/// Calls `visit` on each holding, largest first, in O(blocks). The holding is lent for that call alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_usage(
    manager: couloir_manager,
    visit: Option<unsafe extern "C" fn(user: *mut c_void, holding: *const couloir_holding)>,
    user: *mut c_void,
) -> couloir_status {
    call(|| {
        let visit = visit.ok_or_else(|| Failed::null("visit"))?;
        let to_c = |text: &str| CString::new(text.replace('\0', "?")).unwrap_or_default();
        for holding in manager.with(|manager| Ok(manager.usage()?))?.holdings {
            let (description, purpose) = (to_c(&holding.to_string()), to_c(&holding.purpose));
            let holding = couloir_holding {
                struct_size: size_of::<couloir_holding>(),
                description: description.as_ptr(),
                purpose: purpose.as_ptr(),
                memory: holding.memory.0,
                device: holding.device.map_or(COULOIR_ANY_DEVICE, u32::cast_signed),
                bytes: holding.bytes,
                blocks: holding.blocks,
            };
            // SAFETY: the caller vouches for the callback, and the strings outlive it.
            unsafe { visit(user, &holding) };
        }
        Ok(())
    })
}
