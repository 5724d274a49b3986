//! NumPy's `PyDataMem_Handler`, over a host pool.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;
use std::boxed::Box;

use couloir::{Pool, Refusal, Request};

use crate::argument::{address, pointer};
use crate::call::{Outcome, call, call_with_out};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::status::couloir_status;

const NAME: &[u8] = b"couloir";

#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    pool: &'static Pool,
    malloc: extern "C" fn(&Pool, usize) -> *mut c_void,
    calloc: extern "C" fn(&Pool, usize, usize) -> *mut c_void,
    realloc: unsafe extern "C" fn(&Pool, *mut c_void, usize) -> *mut c_void,
    free: extern "C" fn(&Pool, *mut c_void, usize),
}

/// Makes a NumPy `PyDataMem_Handler` named "couloir" over a pool of host memory, to be wrapped in a capsule for
/// `PyDataMem_SetHandler`. It is never freed, since every array refers to its handler; the pool must not be destroyed
/// while an array is in it. When an allocation gives NULL, `couloir_last_error` says why.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_numpy_handler(
    pool: couloir_pool,
    handler: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(handler, || {
        let pool = pool.visit(|pool| Pool::clone(pool))?;
        if !pool.is_host_memory() {
            return Err(Refusal::Unsupported("NumPy arrays in memory that the CPU cannot touch").into());
        }
        let mut name = [0; 127];
        name[..NAME.len()].copy_from_slice(NAME);
        let pool = Box::leak(Box::new(pool));
        Ok(Box::into_raw(Box::new(Handler { name, version: 1, pool, malloc, calloc, realloc, free })).cast())
    })
}

/// NumPy takes null for a failure, so even an empty array has a block.
#[inline]
fn request(size: usize) -> Request {
    Request::new(size.max(1) as u64)
}

#[inline(always)]
fn or_null(allocate: impl FnOnce() -> Outcome<u64>) -> *mut c_void {
    let mut addr = 0;
    call(|| allocate().map(|allocated| addr = allocated));
    pointer(addr)
}

extern "C" fn malloc(pool: &Pool, size: usize) -> *mut c_void {
    or_null(|| Ok(pool.allocate(request(size))?))
}

extern "C" fn calloc(pool: &Pool, count: usize, each: usize) -> *mut c_void {
    or_null(|| Ok(pool.allocate_zeroed(request(count.saturating_mul(each)))?))
}

/// # Safety
///
/// Nothing else may use or free `old` during the call.
unsafe extern "C" fn realloc(pool: &Pool, old: *mut c_void, size: usize) -> *mut c_void {
    if old.is_null() {
        return malloc(pool, size);
    }
    or_null(|| {
        match pool.resize(address(old), request(size).size()) {
            Err(couloir::Error::Refused(Refusal::NoRoom) | couloir::Error::OutOfMemory(_)) => {}
            resized => return Ok(resized.map(|()| address(old))?),
        }
        let kept = size.min(pool.block_containing(address(old))?.size as usize);
        let new = pool.allocate(request(size))?;
        // SAFETY: these are two live blocks of host memory, each of at least `kept` bytes, and both are ours.
        unsafe { ptr::copy_nonoverlapping(old.cast::<u8>(), pointer(new).cast(), kept) };
        pool.free(address(old))?;
        Ok(new)
    })
}

extern "C" fn free(pool: &Pool, addr: *mut c_void, _size: usize) {
    if !addr.is_null() {
        super::complain_unless_ok("NumPy", call(|| Ok(pool.free(address(addr))?)));
    }
}
