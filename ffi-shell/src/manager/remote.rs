//! The memory API: RDMA pools, and host variables that processes share.

use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;
use std::vec::Vec;

use couloir::Range;
use couloir::manager::{DataType, MemType, MemoryManager, TensorInfo, Variable, VariableOptions};

use super::{couloir_manager, couloir_rt_mem_type};
use crate::argument::{address, items, pointer, text};
use crate::blocks::couloir_range;
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::config::named_device;
use crate::handle::Handle;
use crate::status::couloir_status;

/// Makes the RDMA pool of a type on `device`, of `size` bytes rounded up to 512. It never grows or moves, and lives
/// until the manager is finalized.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_init_rdma_pool(
    manager: couloir_manager,
    size: u64,
    memory: couloir_rt_mem_type,
    device: i32,
) -> couloir_status {
    call(|| {
        manager.on(device, |manager, device| Ok(manager.init_rdma_pool(size, MemType(memory), device)?))
    })
}

/// The base and the size of an RDMA pool.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_rdma_range(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    device: i32,
    range: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(range, || {
        manager.on(device, |manager, device| {
            Ok(manager.rdma_pool_instance(MemType(memory))?.range(device)?.into())
        })
    })
}

/// Allocates a block of an RDMA pool, aligned to 512.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_rdma_malloc(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    size: u64,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        manager.on(device, |manager, device| {
            Ok(pointer(manager.get_rdma_pool_memory(MemType(memory), size, device)?))
        })
    })
}

/// Frees a block of an RDMA pool. Remote peers must be done with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_rdma_free(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    addr: *mut c_void,
    device: i32,
) -> couloir_status {
    call(|| {
        manager.on_block(device, |manager, device| {
            manager.rdma_pool_instance(MemType(memory))?.free(address(addr), device)
        })
    })
}

/// Opens `count` ranges, and the RDMA pool of a type on `device`, to remote peers until the manager is finalized.
/// They must not overlap one another or an earlier one. A block of the manager's that a range lies in cannot be
/// freed from then on; other host memory must stay mapped. After a failure nothing new is registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_rdma_remote_register(
    manager: couloir_manager,
    ranges: *const couloir_range,
    count: usize,
    memory: couloir_rt_mem_type,
    device: i32,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller lends the list.
        let ranges = unsafe { items(ranges, count) }?;
        let ranges: Vec<_> = ranges.iter().map(|range| Range::new(address(range.addr), range.len)).collect();
        manager.on(device, |manager, device| {
            // SAFETY: the caller keeps its own memory mapped.
            Ok(unsafe { manager.rdma_remote_register_foreign(&ranges, MemType(memory), device) }?)
        })
    })
}

/// Registers `len` bytes at `addr` with `communicator`, a live `HcclComm`, under `tag`, by `HcclCommMemReg`. `handle`
/// gets the `HcclMemHandle` that a channel needs. The range can be all or part of an RDMA pool, or anything that
/// `couloir_manager_rdma_remote_register` takes, and may overlap earlier ones. HCCL cannot deregister it, so the
/// manager never frees it. The communicator is not used after this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_hccl_register(
    manager: couloir_manager,
    communicator: *mut c_void,
    tag: *const c_char,
    addr: *mut c_void,
    len: u64,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(handle, || {
        if communicator.is_null() || tag.is_null() {
            return Err(Failed::null(if tag.is_null() { "tag" } else { "communicator" }));
        }
        let range = Range::new(address(addr), len);
        // SAFETY: the caller lends the communicator and the string, and keeps its own memory mapped.
        manager
            .with(|manager| Ok(unsafe { manager.hccl_register(communicator, CStr::from_ptr(tag), range) }?))
    })
}

/// Maps a variable for no device, which every chip and kernel allows.
pub const COULOIR_VARIABLE_HOST_ONLY: u32 = 1;
/// Uses GraphEngine's name for the shared-memory object, which has no user or job in it, to share it with a
/// GraphEngine process. Such an object is never removed.
pub const COULOIR_VARIABLE_GE_NAME: u32 = 2;

/// A host variable that processes share. Other processes and the device can change its bytes at any time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_variable {
    /// The address by which the host reaches it.
    pub addr: *mut c_void,
    /// The address by which the device reaches it, or NULL if it is host-only.
    pub device_addr: *mut c_void,
    /// Its size, with GraphEngine's padding.
    pub size: u64,
    /// Whether this manager made it, rather than attached to it.
    pub is_new: bool,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u8; 23],
}

fn describe(variable: &Variable) -> Outcome<couloir_variable> {
    let range = variable.range()?;
    let device_addr = pointer(variable.device_addr().unwrap_or(0));
    Ok(couloir_variable {
        addr: pointer(range.addr),
        device_addr,
        size: range.len,
        is_new: variable.is_new(),
        reserved: [0; 23],
    })
}

fn options(device: i32, flags: u32) -> Outcome<VariableOptions> {
    if flags & !(COULOIR_VARIABLE_HOST_ONLY | COULOIR_VARIABLE_GE_NAME) != 0 {
        return Err(Failed::invalid(format_args!("the flags {flags:#x} are not all known")));
    }
    let mut options = VariableOptions::default();
    options.device = named_device(device)?;
    options.host_only = flags & COULOIR_VARIABLE_HOST_ONLY != 0;
    options.ge_name = flags & COULOIR_VARIABLE_GE_NAME != 0;
    Ok(options)
}

/// Makes a shared variable of zeros for a tensor of `rank` dimensions, or attaches to the one that another process of
/// this user and job has under the same name and size. `data_type` is GraphEngine's `DataType`, and `flags` any of
/// `COULOIR_VARIABLE_`. It lives until it is freed or the manager is finalized.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_malloc_shared_memory(
    manager: couloir_manager,
    name: *const c_char,
    dims: *const i64,
    rank: usize,
    data_type: u32,
    device: i32,
    flags: u32,
    variable: Option<&mut MaybeUninit<couloir_variable>>,
) -> couloir_status {
    call_with_out(variable, || {
        // SAFETY: the caller lends both.
        let tensor = unsafe { TensorInfo::new(text(name, "name")?, items(dims, rank)?, DataType(data_type)) };
        manager.with(|manager| describe(&manager.malloc_shared_memory(&tensor, options(device, flags)?)?))
    })
}

/// Attaches to a variable that another process has, whatever its size, or gives `COULOIR_NOT_FOUND`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_attach_shared_memory(
    manager: couloir_manager,
    name: *const c_char,
    device: i32,
    flags: u32,
    variable: Option<&mut MaybeUninit<couloir_variable>>,
) -> couloir_status {
    call_with_out(variable, || {
        // SAFETY: the caller lends the string.
        let name = unsafe { text(name, "name") }?;
        manager.with(|manager| describe(&manager.attach_shared_memory(name, options(device, flags)?)?))
    })
}

/// A variable that this manager has made or attached to, or `COULOIR_NOT_FOUND`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_variable(
    manager: couloir_manager,
    name: *const c_char,
    variable: Option<&mut MaybeUninit<couloir_variable>>,
) -> couloir_status {
    call_with_out(variable, || {
        // SAFETY: the caller lends the string.
        manager.with(|manager| describe(&manager.variable(unsafe { text(name, "name") }?)?))
    })
}

/// Waits for the variable's device, and detaches from it. Its last user removes it. It is refused while the variable
/// is registered for remote access, or already being freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_free_shared_memory(
    manager: couloir_manager,
    name: *const c_char,
) -> couloir_status {
    // SAFETY: the caller lends the string.
    call(|| manager.with(|manager| Ok(manager.free_shared_memory(unsafe { text(name, "name") }?)?)))
}
