//! The calls of `couloir_malloc.h`.

use std::ffi::{c_int, c_uint};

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
