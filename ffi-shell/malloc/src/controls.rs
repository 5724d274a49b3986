//! The calls of `couloir_malloc.h`.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;

use couloir::Error;
use couloir::internal::AddressHeap;

use crate::keeping_errno;
use crate::thread::heap;

#[unsafe(no_mangle)]
pub extern "C" fn couloir_malloc_set_limit(bytes: usize) {
    keeping_errno(|| heap().set_limit(Some(bytes).filter(|&bytes| bytes > 0)));
}

#[unsafe(no_mangle)]
pub extern "C" fn couloir_malloc_limit() -> usize {
    keeping_errno(|| AddressHeap::heap().limit().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn couloir_malloc_set_numa_node(node: c_uint) -> c_int {
    keeping_errno(|| heap().set_numa_node(node).map_or(libc::EINVAL, |()| 0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_malloc_write_profile(path: *const c_char) -> c_int {
    if path.is_null() {
        return libc::EINVAL;
    }
    // SAFETY: the caller passes a C string.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    keeping_errno(|| match couloir::write_profile(path) {
        Ok(()) => 0,
        Err(Error::Driver(error)) => error.code as c_int,
        Err(_) => libc::ENOTSUP,
    })
}
