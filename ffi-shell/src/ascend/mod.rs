//! The process's allocator for all Ascend devices.

pub mod copies;
pub mod launches;
pub mod streams;

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;

use couloir::Pool;
use couloir::acl::{Ascend, DeviceAllocator, MemoryType};

use crate::argument::{address, pointer, text};
use crate::call::{Failed, Outcome, call, call_with_optional_out, call_with_out};
use crate::config::{couloir_config, named_device, read_config};
use crate::pool::{couloir_pool, trust_callers_streams};
use crate::status::couloir_status;

/// A kind of device memory.
pub type couloir_memory_type = u32;

/// The device's main memory, which is DDR on a chip without HBM. It alone can be paged.
pub const COULOIR_MEMORY_TYPE_HBM: couloir_memory_type = 0;
/// Low-bandwidth memory.
pub const COULOIR_MEMORY_TYPE_DDR: couloir_memory_type = 1;
/// Memory for copies between devices.
pub const COULOIR_MEMORY_TYPE_P2P: couloir_memory_type = 2;

fn device_or_current(device: i32) -> Outcome<u32> {
    named_device(device)?.map_or_else(|| Ok(Ascend::global()?.current_device()?), Ok)
}

fn view(find: impl FnOnce(&Ascend) -> Outcome<Pool>) -> Outcome<couloir_pool> {
    let ascend = Ascend::global()?;
    trust_callers_streams(ascend);
    couloir_pool::viewing(find(ascend)?)
}

/// Loads ACL and sets up the process's caching allocator for all its devices, unless that has been done; `config`
/// is then ignored. The limit applies to each device. `config` may be NULL, and any other
/// `couloir_ascend` call does the same as that if it comes first. The allocator is never torn down.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_register(config: *const couloir_config) -> couloir_status {
    // SAFETY: the caller vouches for the settings.
    call(|| Ok(Ascend::register(&unsafe { read_config(config) }?).map(drop)?))
}

/// The calling thread's device. A thread that has none is given device 0.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_current_device(device: Option<&mut MaybeUninit<i32>>) -> couloir_status {
    call_with_out(device, || Ok(Ascend::global()?.current_device()?.cast_signed()))
}

/// The device of the live block around `addr`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_device_of(
    addr: *const c_void,
    device: Option<&mut MaybeUninit<i32>>,
) -> couloir_status {
    call_with_out(device, || Ok(Ascend::global()?.device_of(address(addr))?.cast_signed()))
}

/// Allocates `size` bytes, aligned to 64 and followed by the 32 bytes that kernels may touch. Any stream may use
/// them at once.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_malloc(
    size: u64,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || Ok(pointer(Ascend::global()?.malloc(size, named_device(device)?)?)))
}

/// Frees a block of any device; NULL does nothing. It must have no work left, except on the stream that it was
/// allocated on and those that it was declared to be used on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_free(addr: *mut c_void) -> couloir_status {
    call(|| Ok(Ascend::global()?.free(address(addr))?))
}

/// Allocates `size` bytes of pinned host memory, aligned to 64.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_malloc_host(
    size: u64,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(memory, || Ok(Ascend::global()?.malloc_host(size)?.as_ptr().cast()))
}

/// Frees pinned memory, after the copies that couloir has queued on it; NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_free_host(memory: *mut c_void) -> couloir_status {
    call(|| Ok(Ascend::global()?.free_host(memory.cast())?))
}

/// Gives all cached memory back to the driver; live blocks stay. `released`, which may be NULL, gets its bytes.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_clear(released: Option<&mut MaybeUninit<u64>>) -> couloir_status {
    call_with_optional_out(released, || Ok(Ascend::global()?.clear()?))
}

/// A new handle to the pool of one kind of memory on one device; `couloir_ascend_malloc` draws on that of HBM.
/// Destroying the handle leaves the pool as it is.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_pool(
    device: i32,
    memory: couloir_memory_type,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        let memory = match memory {
            COULOIR_MEMORY_TYPE_HBM => MemoryType::Hbm,
            COULOIR_MEMORY_TYPE_DDR => MemoryType::Ddr,
            COULOIR_MEMORY_TYPE_P2P => MemoryType::P2p,
            other => return Err(Failed::invalid(format_args!("{other} is not a couloir_memory_type"))),
        };
        view(|ascend| Ok(ascend.pool(device_or_current(device)?, memory)?.clone()))
    })
}

/// Likewise, for a pool of main memory that can be suspended by itself, such as "weights" or "kv_cache". The same
/// name gives the same pool. It shares the device's budget.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_named_pool(
    device: i32,
    name: *const c_char,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        // SAFETY: the caller passes a C string.
        view(|ascend| Ok(ascend.named_pool(device_or_current(device)?, unsafe { text(name, "name") }?)?))
    })
}

/// Likewise, for the pool of pinned host memory.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_pinned_pool(pool: Option<&mut MaybeUninit<couloir_pool>>) -> couloir_status {
    call_with_out(pool, || view(|ascend| Ok(ascend.pinned_pool()?.clone())))
}
