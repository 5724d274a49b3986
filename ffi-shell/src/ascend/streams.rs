//! Streams that the Ascend allocator looks after, and lending its pools to ACL.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir::acl::{Ascend, Lender, Stream};

use super::device_or_current;
use crate::argument::{address, pointer};
use crate::call::{Failed, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::status::{COULOIR_NOT_FOUND, couloir_status};
use crate::streams::couloir_stream;

/// An ACL stream that any thread may use under any context, and that needs no retiring from pools.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_acl_stream {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_acl_stream, AclStream, "stream", Stream);

/// Makes a stream in the default context of `device`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_acl_stream_create(
    device: i32,
    stream: Option<&mut MaybeUninit<couloir_acl_stream>>,
) -> couloir_status {
    call_with_out(stream, || {
        couloir_acl_stream::create(Ascend::global()?.runtime().create_stream(device_or_current(device)?)?)
    })
}

/// Wraps the caller's `aclrtStream` of the calling thread's current context; NULL is that context's default stream.
/// Both must outlive the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_acl_stream_adopt(
    raw: *mut c_void,
    stream: Option<&mut MaybeUninit<couloir_acl_stream>>,
) -> couloir_status {
    call_with_out(stream, || {
        // SAFETY: the caller vouches for the stream.
        couloir_acl_stream::create(unsafe { Ascend::global()?.runtime().adopt_stream(raw) }?)
    })
}

/// Waits for the stream's work, and destroys the handle and, unless it was adopted, the stream.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_acl_stream_destroy(stream: couloir_acl_stream) -> couloir_status {
    call(|| stream.destroy())
}

/// The name by which the `couloir_pool` calls know this stream. Its `handle` is the `aclrtStream`, for launching
/// kernels; its `context` is not an `aclrtContext`. The name is harmless once the stream is gone.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_acl_stream_id(
    stream: couloir_acl_stream,
    id: Option<&mut MaybeUninit<couloir_stream>>,
) -> couloir_status {
    call_with_out(id, || stream.visit(|stream| stream.id().into()))
}

/// Blocks until the work queued so far has finished.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_acl_stream_synchronize(stream: couloir_acl_stream) -> couloir_status {
    call(|| stream.with(|stream| Ok(stream.synchronize()?)))
}

/// Orders the later work of `stream` after the work queued on `other` so far. The host does not wait, unless the
/// two are on different devices.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_acl_stream_wait_for(
    stream: couloir_acl_stream,
    other: couloir_acl_stream,
) -> couloir_status {
    call(|| stream.with(|stream| other.with(|other| Ok(stream.wait_for(other)?))))
}

/// Allocates on the device of `stream`, in its order: work queued there may use the block at once.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_malloc_on(
    size: u64,
    stream: couloir_acl_stream,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || stream.with(|stream| Ok(pointer(Ascend::global()?.malloc_on(size, stream)?))))
}

/// Frees a block after the work queued so far on `stream`, which the caller has ordered after its other work on
/// the block, and on the streams that it is used on. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_ascend_free_on(
    addr: *mut c_void,
    stream: couloir_acl_stream,
) -> couloir_status {
    call(|| {
        stream.with(|stream| {
            if addr.is_null() { Ok(()) } else { Ok(Ascend::global()?.free_on(address(addr), stream)?) }
        })
    })
}

/// Says that the block around `addr`, on a device or pinned, is also used on `stream`. Its free then comes after
/// the work queued there.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_ascend_use_on(addr: *const c_void, stream: couloir_acl_stream) -> couloir_status {
    call(|| stream.with(|stream| Ok(Ascend::global()?.use_on(address(addr), stream)?)))
}

/// Has ACL take the workspaces of operators on `stream` from the device's pool. `stream` is an `aclrtStream` of the
/// calling thread's current context; unregister it before destroying it. A repeat does nothing, and is cheap enough
/// to make before every operator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_lender_register(stream: *mut c_void) -> couloir_status {
    // SAFETY: the caller vouches for the stream.
    call(|| Ok(unsafe { Lender::global()?.register_raw(stream) }?))
}

/// Takes the allocator of `stream` back, or gives `COULOIR_NOT_FOUND`. No operator may be in the middle of its
/// launch there; those already queued finish undisturbed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_lender_unregister(stream: *mut c_void) -> couloir_status {
    call(|| {
        let had_one = Lender::global()?.unregister(stream)?;
        had_one.then_some(()).ok_or_else(|| Failed::new(COULOIR_NOT_FOUND, "the stream is not registered"))
    })
}

/// Gives, once, the failure with which a workspace of `stream` was last refused; ACL itself sees only a null block.
/// `COULOIR_OK` if there was none.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_lender_take_error(stream: *mut c_void) -> couloir_status {
    call(|| Lender::global()?.take_error(stream).map_or(Ok(()), |error| Err(error.into())))
}
