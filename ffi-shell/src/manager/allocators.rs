//! A manager's plain, keyed, caching, host and session blocks.

use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;
use std::borrow::Cow;

use couloir::manager::{MemType, MemoryManager};
use couloir::{ArenaConfig, Range};

use super::{couloir_manager, couloir_rt_mem_type, plain};
use crate::arena::{couloir_arena_config, read_arena_config};
use crate::argument::{address, bytes, pointer};
use crate::blocks::request;
use crate::call::{Failed, call, call_with_optional_out, call_with_out};
use crate::handle::Handle;
use crate::keyed::couloir_key_info;
use crate::status::couloir_status;
use crate::streams::couloir_stream;

/// A purpose is only ever shown, so any bytes will do.
///
/// # Safety
///
/// `purpose` is null or a C string that outlives `'a`.
#[inline]
unsafe fn label<'a>(purpose: *const c_char) -> Cow<'a, str> {
    let start = if purpose.is_null() { c"".as_ptr() } else { purpose }.cast::<u8>();
    // SAFETY: no byte after the NUL is read, and ASCII is UTF-8.
    unsafe {
        // Purposes are short, and one pass over them is quicker than measuring and then validating.
        let ascii = (0..).take_while(|&index| (*start.add(index)).cast_signed() > 0).count();
        match *start.add(ascii) {
            0 => Cow::Borrowed(str::from_utf8_unchecked(core::slice::from_raw_parts(start, ascii))),
            _ => CStr::from_ptr(start.cast()).to_string_lossy(),
        }
    }
}

/// Allocates a plain block, which is ready for any stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_malloc_memory(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    purpose: *const c_char,
    size: u64,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        // SAFETY: the caller lends the string.
        let purpose = unsafe { label(purpose) };
        manager.on(device, |manager, device| {
            Ok(pointer(manager.malloc_memory(MemType(memory), &purpose, size, device)?))
        })
    })
}

/// Frees a plain or caching block, after the work on the stream that it was allocated on. Any other address, NULL
/// too, gives `COULOIR_BAD_ADDRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_free_memory(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    addr: *mut c_void,
    device: i32,
) -> couloir_status {
    call(|| {
        manager
            .on_block(device, |manager, device| manager.free_memory(MemType(memory), address(addr), device))
    })
}

/// Counts one more user of `key`, allocating its block if the key is new to this type and device. A known key whose
/// block is smaller than `size` gives `COULOIR_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_malloc_keyed(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    purpose: *const c_char,
    key: *const c_char,
    key_len: usize,
    size: u64,
    device: i32,
    info: Option<&mut MaybeUninit<couloir_key_info>>,
) -> couloir_status {
    call_with_out(info, || {
        // SAFETY: the caller lends both.
        let (purpose, key) = unsafe { (label(purpose), bytes(key, key_len)?) };
        manager.on(device, |manager, device| {
            Ok(plain(manager, memory)?.malloc_keyed(&purpose, key, size, device)?.into())
        })
    })
}

/// Counts one user of `key` fewer, or gives `COULOIR_NOT_FOUND`. The last one frees the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_free_keyed(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    key: *const c_char,
    key_len: usize,
    device: i32,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller lends the key.
        let key = unsafe { bytes(key, key_len) }?;
        manager.on(device, |manager, device| Ok(manager.free_keyed(MemType(memory), key, device)?))
    })
}

/// The address of the block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_get_memory_addr(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    key: *const c_char,
    key_len: usize,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        // SAFETY: the caller lends the key.
        let key = unsafe { bytes(key, key_len) }?;
        manager.on(device, |manager, device| {
            Ok(pointer(manager.get_memory_addr(MemType(memory), key, device)?))
        })
    })
}

/// Allocates a caching block in the order of `stream`, at `hint` if that is free and ready. Both may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_caching_malloc(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    size: u64,
    hint: *const c_void,
    stream: Option<&couloir_stream>,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    let request = request(size, 0, stream);
    let request = if hint.is_null() { request } else { request.hint(address(hint)) };
    call_with_out(addr, || {
        manager.on(device, |manager, device| {
            Ok(pointer(manager.caching_instance(MemType(memory))?.malloc(request, device)?))
        })
    })
}

/// Gives the idle memory of a type on `device` back, after the work queued on `stream` unless that is NULL.
/// `released`, which may be NULL, gets the bytes that went.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_try_free_blocks(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    stream: Option<&couloir_stream>,
    device: i32,
    released: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_optional_out(released, || {
        manager.on(device, |manager, device| {
            let cache = manager.caching_instance(MemType(memory))?;
            Ok(match stream {
                Some(stream) => cache.free_blocks_after_synchronize(stream.id(), device),
                None => cache.try_free_blocks(device),
            }?)
        })
    })
}

/// Allocates ordinary host memory, aligned to 64. The type only picks the allocator.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_host_malloc(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    size: u64,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        manager.with(|manager| Ok(pointer(manager.get_host_pool_memory(MemType(memory), size)?)))
    })
}

struct Share {
    release: unsafe extern "C" fn(*mut c_void),
    user: u64,
}

impl Drop for Share {
    fn drop(&mut self) {
        // SAFETY: whoever made the share vouches for the callback.
        unsafe { (self.release)(pointer(self.user)) }
    }
}

/// Keeps a share in the caller's buffer until its address is freed or adopted again, or the manager is finalized.
/// `release` is then called, on any thread. If this call fails, it is called at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_host_adopt(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    addr: *const c_void,
    size: u64,
    release: Option<unsafe extern "C" fn(user: *mut c_void)>,
    user: *mut c_void,
) -> couloir_status {
    call(|| {
        let share = Share { release: release.ok_or_else(|| Failed::null("release"))?, user: address(user) };
        let buffer = Range::new(address(addr), size);
        manager
            .with(|manager| Ok(manager.host_mem_instance(MemType(memory))?.adopt(buffer, share).map(drop)?))
    })
}

/// Frees a host block, or drops the share in an adopted buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_host_free(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    addr: *const c_void,
) -> couloir_status {
    call(|| manager.with(|manager| Ok(manager.host_mem_instance(MemType(memory))?.free(address(addr))?)))
}

/// Opens a session with a stream, a quota or another chunk size. Other sessions need no opening.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_session_open(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    session: u64,
    config: *const couloir_arena_config,
    device: i32,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the settings.
        let config: ArenaConfig = unsafe { read_arena_config(config) }?;
        manager.on(device, |manager, device| {
            Ok(manager.session_scope_mem_instance(MemType(memory))?.open(session, config, device)?)
        })
    })
}

/// Allocates a block that lives until its session is freed.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_session_malloc(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    size: u64,
    session: u64,
    device: i32,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        manager.on(device, |manager, device| {
            Ok(pointer(manager.session_scope_mem_instance(MemType(memory))?.malloc(size, session, device)?))
        })
    })
}

/// Frees a session's blocks of one type on `device`, after the work on their streams, or gives `COULOIR_NOT_FOUND`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_session_free(
    manager: couloir_manager,
    memory: couloir_rt_mem_type,
    session: u64,
    device: i32,
) -> couloir_status {
    call(|| {
        manager.on(device, |manager, device| {
            Ok(manager.session_scope_mem_instance(MemType(memory))?.free(session, device)?)
        })
    })
}

/// Frees a session's blocks of every type on `device`. An unknown session is no error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_manager_free_session_memory(
    manager: couloir_manager,
    session: u64,
    device: i32,
) -> couloir_status {
    call(|| manager.on(device, |manager, device| Ok(manager.free_session_memory(session, device)?)))
}
