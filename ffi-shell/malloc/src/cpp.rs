//! C++'s `new` and `delete`, under their mangled names.
//!
//! A program may replace some forms and not others, so the standard defines most forms as calls of the plain and the aligned
//! one. What needs exceptions is left to the C++ library's own operators, which come back to ours for the memory. So this
//! library needs no C++ runtime.
#![allow(non_snake_case, reason = "the names are the ABI's")]

use std::arch::naked_asm;
use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::{ALIGNMENT, allocate, allocate_slowly, try_allocate};

/// Any form of `new`. Those with fewer arguments ignore the rest.
type New = unsafe extern "C-unwind" fn(usize, usize, usize) -> *mut u8;

/// An operator of the C++ library's.
struct Original(&'static CStr, AtomicPtr<c_void>);

impl Original {
    const fn named(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(null_mut()))
    }

    fn get(&self) -> Option<New> {
        // SAFETY: the names are C strings, and nothing is loaded. The handle is kept, so the library stays.
        let find_in = |library: &CStr| unsafe {
            let handle = NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
            NonNull::new(libc::dlsym(handle.as_ptr(), self.0.as_ptr()))
        };
        let known = NonNull::new(self.1.load(Ordering::Acquire));
        let symbol = known.or_else(|| [c"libstdc++.so.6", c"libc++.so.1"].into_iter().find_map(find_in))?;
        known.is_none().then(|| self.1.store(symbol.as_ptr(), Ordering::Release));
        // SAFETY: a symbol of this name is a form of `new`.
        Some(unsafe { std::mem::transmute::<*mut c_void, New>(symbol.as_ptr()) })
    }
}

/// The original runs the new-handler, and throws.
#[inline(never)]
fn new_slowly(size: usize, align: usize, original: &Original) -> *mut u8 {
    let block = allocate_slowly(size, align, false);
    match block.is_null().then(|| original.get()) {
        None => block,
        // SAFETY: it gets the arguments that its namesake here got.
        Some(Some(original)) => unsafe { original(size, align, 0) },
        Some(None) => {
            couloir::os_parts::complain(format_args!(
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

crate::frees!(_ZdlPv _ZdlPvSt11align_val_t);

/// Defines forms that jump to another through the symbol table, where the program's own comes first.
macro_rules! forward {
    ($($target:literal: $($name:ident)*;)*) => {
        $($(#[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name() {
            cfg_if::cfg_if! {
                if #[cfg(target_arch = "x86_64")] {
                    naked_asm!(concat!("jmp qword ptr [rip + ", $target, "@GOTPCREL]"))
                } else {
                    naked_asm!(concat!("b ", $target))
                }
            }
        })*)*
    };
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
            match ORIGINAL.get() {
                // SAFETY: it gets the arguments that its namesake here got.
                Some(original) => unsafe { original(size, second, third) },
                None => allocate(size, if $is_aligned { second } else { ALIGNMENT }),
            }
        })*
    };
}

nothrow! {
    _ZnwmRKSt9nothrow_t c"_ZnwmRKSt9nothrow_t", is_aligned: false;
    _ZnamRKSt9nothrow_t c"_ZnamRKSt9nothrow_t", is_aligned: false;
    _ZnwmSt11align_val_tRKSt9nothrow_t c"_ZnwmSt11align_val_tRKSt9nothrow_t", is_aligned: true;
    _ZnamSt11align_val_tRKSt9nothrow_t c"_ZnamSt11align_val_tRKSt9nothrow_t", is_aligned: true;
}
