//! Status codes.

use core::ffi::{CStr, c_char};

/// `COULOIR_OK` or the kind of failure. Later versions may add kinds.
pub type couloir_status = i32;

/// Success.
pub const COULOIR_OK: couloir_status = 0;
/// Everything was tried, and the request does not fit. `couloir_last_shortage` says what ran short.
pub const COULOIR_OUT_OF_MEMORY: couloir_status = 1;
/// A NULL pointer, a size of zero or one that overflows, a bad alignment, range, device, name or `struct_size`.
pub const COULOIR_INVALID_ARGUMENT: couloir_status = 2;
/// The handle is null, was destroyed, or was never made.
pub const COULOIR_BAD_HANDLE: couloir_status = 3;
/// The address is not that of a live block: a double, foreign or interior free.
pub const COULOIR_BAD_ADDRESS: couloir_status = 4;
/// A setting or environment variable cannot be honoured.
pub const COULOIR_BAD_CONFIG: couloir_status = 5;
/// No hole fits: in a placer, or for a resize in place.
pub const COULOIR_NO_ROOM: couloir_status = 6;
/// There is no room for more bookkeeping.
pub const COULOIR_TABLES_FULL: couloir_status = 7;
/// A pinned block is in the way.
pub const COULOIR_PINNED: couloir_status = 8;
/// The pool is suspended.
pub const COULOIR_SUSPENDED: couloir_status = 9;
/// The call would wait, query or unmap, which a graph capture forbids.
pub const COULOIR_CAPTURING: couloir_status = 10;
/// The call is out of turn, such as resuming what is not suspended or initialising twice.
pub const COULOIR_WRONG_STATE: couloir_status = 11;
/// Another call is in the middle of work that this one would disturb. It can be tried again.
pub const COULOIR_BUSY: couloir_status = 12;
/// Queued work did not finish in time.
pub const COULOIR_TIMED_OUT: couloir_status = 13;
/// The pool behind this object was destroyed.
pub const COULOIR_CLOSED: couloir_status = 14;
/// Device memory cannot be used in a forked child.
pub const COULOIR_FORKED: couloir_status = 15;
/// The backend, or this kind of memory, cannot do it.
pub const COULOIR_UNSUPPORTED: couloir_status = 16;
/// A driver, a callback or the OS failed. `couloir_last_driver_code` has its own code.
pub const COULOIR_DRIVER_ERROR: couloir_status = 17;
/// A driver's library could not be loaded.
pub const COULOIR_LOAD_ERROR: couloir_status = 18;
/// A copy would run past the end of a block, or a saved list past that of its buffer.
pub const COULOIR_OUT_OF_BOUNDS: couloir_status = 19;
/// Nothing has this key or name.
pub const COULOIR_NOT_FOUND: couloir_status = 20;
/// An arena's blocks would take more than its quota.
pub const COULOIR_QUOTA_EXCEEDED: couloir_status = 21;
/// A bug in couloir, which was stopped before it reached the caller.
pub const COULOIR_INTERNAL_ERROR: couloir_status = 22;
/// A failure of another kind; the message explains it.
pub const COULOIR_FAILED: couloir_status = 23;
/// A request that may not block found the pool in use, or no memory ready. An ordinary one may succeed.
pub const COULOIR_WOULD_BLOCK: couloir_status = 24;
/// A saved list is damaged, contradicts itself, or was saved with other settings.
pub const COULOIR_BAD_INVENTORY: couloir_status = 25;
/// A check has found that something wrote where it must not. The message is the report, which may be cut short.
pub const COULOIR_MEMORY_BUG: couloir_status = 26;

/// From a callback: no memory or addresses are left. The pool makes room, or asks for less, and tries again.
pub const COULOIR_FAULT_EXHAUSTED: i32 = -1000001;
/// From a callback: it cannot do this. From `wait` or `quiesce` it says that waiting would spoil a capture.
pub const COULOIR_FAULT_UNSUPPORTED: i32 = -1000002;

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The name of a status, such as "COULOIR_BAD_HANDLE", or "unknown status". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_status_name(status: couloir_status) -> *const c_char {
    macro_rules! name_among {
        ($($name:ident)*) => {
            match status {
                $($name => concat!(stringify!($name), "\0").as_ptr().cast(),)*
                _ => CStr::as_ptr(c"unknown status"),
            }
        };
    }
    name_among! {
        COULOIR_OK COULOIR_OUT_OF_MEMORY COULOIR_INVALID_ARGUMENT COULOIR_BAD_HANDLE COULOIR_BAD_ADDRESS
        COULOIR_BAD_CONFIG COULOIR_NO_ROOM COULOIR_TABLES_FULL COULOIR_PINNED COULOIR_SUSPENDED
        COULOIR_CAPTURING COULOIR_WRONG_STATE COULOIR_BUSY COULOIR_TIMED_OUT COULOIR_CLOSED COULOIR_FORKED
        COULOIR_UNSUPPORTED COULOIR_DRIVER_ERROR COULOIR_LOAD_ERROR COULOIR_OUT_OF_BOUNDS COULOIR_NOT_FOUND
        COULOIR_QUOTA_EXCEEDED COULOIR_INTERNAL_ERROR COULOIR_FAILED COULOIR_WOULD_BLOCK
        COULOIR_BAD_INVENTORY COULOIR_MEMORY_BUG
    }
}
