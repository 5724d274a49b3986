//! For frameworks that hold launches back on the host.

use core::ffi::{c_char, c_void};
use core::ptr;

use couloir::acl::Runtime;

use crate::argument::{address, path, pointer};
use crate::call::{Failed, call};
use crate::status::couloir_status;
use crate::streams::couloir_stream;

/// Sets what runs before couloir records a fence on an Ascend device or waits for one's work, in place of any earlier
/// hook. A framework that holds launches back on the host must drain its queue here, or a fence could miss a kernel.
/// `acl_lib` is as in `couloir_config`, and may be NULL.
///
/// The hook runs on any thread, with none of couloir's locks held, for the rest of the process. Its `stream` has only
/// the handle, and is NULL when the whole device is meant. It must not throw. If it returns false, the call that
/// needed the fence gives `COULOIR_DRIVER_ERROR`. It may allocate and free, but not in the arena or session that
/// the call is for, and it may not open a manager's pool during `couloir_manager_init_rdma_pool`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_acl_set_launch_hook(
    acl_lib: *const c_char,
    hook: Option<unsafe extern "C" fn(user: *mut c_void, device: u32, stream: *const couloir_stream) -> bool>,
    user: *mut c_void,
) -> couloir_status {
    call(|| {
        let (hook, user) = (hook.ok_or_else(|| Failed::null("hook"))?, address(user));
        // SAFETY: the caller vouches for the string.
        let runtime = Runtime::load(unsafe { path(acl_lib) }.as_deref())?;
        // SAFETY: the header makes C keep each stream alive until it has been retired.
        unsafe { runtime.trust_raw_streams() };
        runtime.set_launch_hook(move |device, handle| {
            let stream = handle.map(|handle| couloir_stream { handle, context: ptr::null_mut() });
            // SAFETY: the caller vouches for the hook and its data, on any thread and for good.
            unsafe { hook(pointer(user), device, stream.as_ref().map_or(ptr::null(), ptr::from_ref)) }
        });
        Ok(())
    })
}
