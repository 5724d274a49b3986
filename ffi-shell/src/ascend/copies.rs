//! Copies between the host and devices. The source comes first.

use core::ffi::c_void;

use couloir::Range;
use couloir::acl::{Ascend, DeviceAllocator};

use super::streams::couloir_acl_stream;
use crate::argument::address;
use crate::call::{Failed, Outcome, call};
use crate::config::named_device;
use crate::handle::Handle;
use crate::status::couloir_status;

fn copy(from: *const c_void, to: *mut c_void, body: impl FnOnce(&Ascend) -> Outcome) -> couloir_status {
    call(|| match (from.is_null(), to.is_null()) {
        (true, _) => Err(Failed::null("the source")),
        (_, true) => Err(Failed::null("the destination")),
        _ => body(Ascend::global()?),
    })
}

/// Copies `len` bytes from a device to the host, after the work that they may depend on, and waits for that.
///
/// In all copies the source comes first, the reverse of `aclrtMemcpy`. A copy that would run past the end of one of
/// couloir's blocks gives `COULOIR_OUT_OF_BOUNDS`; other memory is taken on trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_copy_to_host(
    from: *const c_void,
    to: *mut c_void,
    len: u64,
    device: i32,
) -> couloir_status {
    copy(from, to, |ascend| {
        // SAFETY: the caller vouches for both sides.
        Ok(unsafe { ascend.copy_to_host(address(from), to.cast(), len, named_device(device)?) }?)
    })
}

/// Copies `len` bytes from the host to a device, after the work that may be using them, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_copy_to_device(
    from: *const c_void,
    to: *mut c_void,
    len: u64,
    device: i32,
) -> couloir_status {
    copy(from, to, |ascend| {
        // SAFETY: the caller vouches for both sides.
        Ok(unsafe { ascend.copy_to_device(from.cast(), address(to), len, named_device(device)?) }?)
    })
}

/// Copies `from_len` bytes to the start of `to_len` bytes, on one device or between two, after the work on both,
/// and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_copy_between(
    from: *const c_void,
    to: *mut c_void,
    from_len: u64,
    to_len: u64,
    from_device: i32,
    to_device: i32,
) -> couloir_status {
    copy(from, to, |ascend| {
        let (from, to) = (Range::new(address(from), from_len), Range::new(address(to), to_len));
        // SAFETY: the caller vouches for both sides.
        Ok(unsafe { ascend.copy_between(from, to, named_device(from_device)?, named_device(to_device)?) }?)
    })
}

/// Queues a copy from the host on `stream`, after the work on the streams that use either block. Neither block is
/// reused until it is done, and other memory must stay valid until then. Unless the host's side is pinned, the call
/// waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_upload_on(
    from: *const c_void,
    to: *mut c_void,
    len: u64,
    stream: couloir_acl_stream,
) -> couloir_status {
    copy(from, to, |ascend| {
        // SAFETY: the caller vouches for both sides.
        stream.with(|stream| Ok(unsafe { ascend.upload_on(from.cast(), address(to), len, stream) }?))
    })
}

/// Likewise, to the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_download_on(
    from: *const c_void,
    to: *mut c_void,
    len: u64,
    stream: couloir_acl_stream,
) -> couloir_status {
    copy(from, to, |ascend| {
        // SAFETY: the caller vouches for both sides.
        stream.with(|stream| Ok(unsafe { ascend.download_on(address(from), to.cast(), len, stream) }?))
    })
}

/// Likewise, on one device or between two. Memory that is not couloir's is taken to be on the stream's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_copy_on(
    from: *const c_void,
    to: *mut c_void,
    len: u64,
    stream: couloir_acl_stream,
) -> couloir_status {
    copy(from, to, |ascend| {
        // SAFETY: the caller vouches for both sides.
        stream.with(|stream| Ok(unsafe { ascend.copy_on(address(from), address(to), len, stream) }?))
    })
}
