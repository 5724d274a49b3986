//! The process's GMem adapter.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir::gmem::Adapter;

use crate::argument::{address, unless_zero};
use crate::blocks::couloir_range;
use crate::call::{call, call_with_optional_out, call_with_out};
use crate::status::couloir_status;

/// The unit in which GMem backs and drops memory.
pub const COULOIR_GMEM_PAGE_SIZE: u64 = 2097152;

const _: () = assert!(COULOIR_GMEM_PAGE_SIZE == couloir::gmem::PAGE_SIZE);

/// Whether the `couloir_gmem` calls work: at the first of them, `MS_ENABLE_GMEM` was "1" or `COULOIR_BACKEND` was
/// "gmem", and GMem answered. Otherwise each of the others fails, and says why.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_gmem_is_eager_free_enabled(
    enabled: Option<&mut MaybeUninit<bool>>,
) -> couloir_status {
    call_with_out(enabled, || Ok(Adapter::global().is_eager_free_enabled()))
}

/// Maps `size` bytes that host and device share, rounded up to whole pages, which take no memory until they are
/// touched. They are at `hint` if that is vacant and starts a page; it may be NULL. Nothing is ever mapped over.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_gmem_map(
    size: u64,
    hint: *mut c_void,
    mapping: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(mapping, || Ok(Adapter::global().map(size, unless_zero(address(hint)))?.into_raw().into()))
}

/// Unmaps a mapping, or whole pages of it. As with `munmap`, the range must be the caller's, and no longer in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_gmem_unmap(addr: *mut c_void, size: u64) -> couloir_status {
    // SAFETY: the caller vouches for the range.
    call(|| Ok(unsafe { Adapter::global().unmap(address(addr), size) }?))
}

/// Eager free: drops the memory behind the whole pages inside a range of the caller's, and keeps their addresses.
/// It waits for no device work. `dropped`, which may be NULL, gets their bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_gmem_eager_free(
    addr: *mut c_void,
    size: u64,
    dropped: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    // SAFETY: the caller vouches for the range.
    call_with_optional_out(dropped, || Ok(unsafe { Adapter::global().eager_free(address(addr), size) }?))
}
