//! Keeping this code in memory when it is part of a shared library.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::memory::pointer;

/// Makes `dlclose` leave loaded the library that couloir is linked into. No lock of ours may be held.
pub fn stay_loaded() {
    static DONE: AtomicBool = AtomicBool::new(false);
    if DONE.swap(true, Relaxed) {
        return;
    }
    // SAFETY: it only reads what the kernel told the process.
    let program = object_at(pointer(unsafe { libc::getauxval(libc::AT_PHDR) } as u64));
    let Some(ours) = object_at(stay_loaded as *const c_void) else { return };
    if program.is_none_or(|program| program.dli_fbase != ours.dli_fbase) {
        // SAFETY: the name is the loader's own, and `RTLD_NOLOAD` loads and runs nothing.
        unsafe { libc::dlopen(ours.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and fills `info` unless it returns 0.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}
