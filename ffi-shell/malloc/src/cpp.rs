//! C++'s `new` and `delete`, under their mangled names.
//!
//! A program may replace some forms and not others, so the standard defines most forms as calls of the plain and the aligned
//! one. What needs exceptions is left to the C++ library's own operators, which come back to ours for the memory. So this
//! library needs no C++ runtime.
#![allow(non_snake_case, reason = "the names are the ABI's")]

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use crate::exported::forward;
use crate::{ALIGNMENT, allocate, allocate_slowly, keeping_errno, release, try_allocate};

/// Any form of `new`. Those with fewer arguments ignore the rest.
type New = unsafe extern "C-unwind" fn(usize, usize, usize) -> *mut u8;

/// An operator of the C++ library's.
struct Original {
    name: &'static CStr,
    symbol: AtomicPtr<c_void>,
    was_missing: AtomicBool,
}

impl Original {
    const fn named(name: &'static CStr) -> Self {
        Self { name, symbol: AtomicPtr::new(null_mut()), was_missing: AtomicBool::new(false) }
    }

    /// That of a shared C++ library. A search that finds none reads the disk, so only the first call makes one.
    fn get(&self) -> Option<New> {
        let known = NonNull::new(self.symbol.load(Ordering::Acquire));
        known.or_else(|| (!self.was_missing.load(Ordering::Relaxed)).then(|| self.search())?).map(as_new)
    }

    /// For when memory has run out. A C++ library may have been loaded by now, or be linked into another library.
    #[cold]
    fn find(&self) -> Option<New> {
        // SAFETY: the name is a C string.
        let next = || NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) });
        self.get().or_else(|| self.search().or_else(next).map(as_new))
    }

    #[cold]
    fn search(&self) -> Option<NonNull<c_void>> {
        // SAFETY: the names are C strings, and nothing is loaded. The handle is kept, so the library stays.
        let find_in = |library: &CStr| unsafe {
            let handle = NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
            NonNull::new(libc::dlsym(handle.as_ptr(), self.name.as_ptr()))
        };
        let found = keeping_errno(|| [c"libstdc++.so.6", c"libc++.so.1"].into_iter().find_map(find_in));
        match found {
            Some(symbol) => self.symbol.store(symbol.as_ptr(), Ordering::Release),
            None => self.was_missing.store(true, Ordering::Relaxed),
        }
        found
    }
}

fn as_new(symbol: NonNull<c_void>) -> New {
    // SAFETY: every symbol that is looked up here is a form of `new`.
    unsafe { std::mem::transmute::<*mut c_void, New>(symbol.as_ptr()) }
}

/// The original runs the new-handler, and throws.
#[inline(never)]
fn new_slowly(size: usize, align: usize, original: &Original) -> *mut u8 {
    let block = allocate_slowly(size, align, false);
    match block.is_null().then(|| original.find()) {
        None => block,
        // SAFETY: it gets the arguments that its namesake here got.
        Some(Some(original)) => unsafe { original(size, align, 0) },
        Some(None) => {
            couloir::internal::complain(format_args!(
                "out of memory in operator new, with no C++ library to throw from"
            ));
            std::process::abort()
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn _Znwm(size: usize) -> *mut u8 {
    static ORIGINAL: Original = Original::named(c"_Znwm");
    try_allocate(size, ALIGNMENT).map_or_else(|| new_slowly(size, ALIGNMENT, &ORIGINAL), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn _ZnwmSt11align_val_t(size: usize, align: usize) -> *mut u8 {
    static ORIGINAL: Original = Original::named(c"_ZnwmSt11align_val_t");
    try_allocate(size, align).map_or_else(|| new_slowly(size, align, &ORIGINAL), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ZdlPv(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { release(block) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ZdlPvSt11align_val_t(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { release(block) }
}

forward! {
    "_Znwm": _Znam;
    "_ZnwmSt11align_val_t": _ZnamSt11align_val_t;
    "_ZdlPv": _ZdlPvm _ZdlPvRKSt9nothrow_t _ZdaPv;
    "_ZdaPv": _ZdaPvm _ZdaPvRKSt9nothrow_t;
    "_ZdlPvSt11align_val_t": _ZdlPvmSt11align_val_t _ZdlPvSt11align_val_tRKSt9nothrow_t _ZdaPvSt11align_val_t;
    "_ZdaPvSt11align_val_t": _ZdaPvmSt11align_val_t _ZdaPvSt11align_val_tRKSt9nothrow_t;
}

/// Defines forms that return null in place of throwing. Their second argument is an alignment, or only a tag.
macro_rules! nothrow {
    ($($name:ident $symbol:literal, is_aligned: $is_aligned:literal;)*) => {
        $(#[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(size: usize, second: usize, third: usize) -> *mut u8 {
            static ORIGINAL: Original = Original::named($symbol);
            // SAFETY: it gets the arguments that its namesake here got.
            let call = |original: New| unsafe { original(size, second, third) };
            let own = || NonNull::new(allocate(size, if $is_aligned { second } else { ALIGNMENT })).map(NonNull::as_ptr);
            ORIGINAL.get().map(call).or_else(own).or_else(|| ORIGINAL.find().map(call)).unwrap_or(null_mut())
        })*
    };
}

nothrow! {
    _ZnwmRKSt9nothrow_t c"_ZnwmRKSt9nothrow_t", is_aligned: false;
    _ZnamRKSt9nothrow_t c"_ZnamRKSt9nothrow_t", is_aligned: false;
    _ZnwmSt11align_val_tRKSt9nothrow_t c"_ZnwmSt11align_val_tRKSt9nothrow_t", is_aligned: true;
    _ZnamSt11align_val_tRKSt9nothrow_t c"_ZnamSt11align_val_tRKSt9nothrow_t", is_aligned: true;
}
