//! `malloc` and its family on couloir's `HostHeap`, with glibc's rules on `errno`, zero sizes, overflow and alignment.
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "each function has the contract of its namesake in glibc"
)]

pub mod controls;
pub mod cpp;
mod exported;
mod start;
pub mod statistics;
mod thread;

use std::alloc::Layout;
use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

use couloir::internal::{AddressHeap, as_unwinder};
use thread::heap;

/// That of `max_align_t`.
const ALIGNMENT: usize = 16;

/// Runs a slow path, whose system calls must not show in `errno`.
#[inline(always)]
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: it is this thread's own.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        let result = work();
        *errno = before;
        result
    }
}

#[cold]
fn fail(error: c_int) -> *mut u8 {
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = error };
    null_mut()
}

#[inline(always)]
fn layout_of(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align.max(ALIGNMENT)).ok()
}

/// `align` must be a power of two.
#[inline(always)]
fn try_allocate(size: usize, align: usize) -> Option<NonNull<u8>> {
    heap().try_allocate_slot(size, align.max(ALIGNMENT))
}

/// A warm path jumps here and needs no frame, so the return address is that of the program's call.
#[unsafe(naked)]
extern "C" fn allocate_slowly(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    cfg_if::cfg_if! {
        if #[cfg(target_arch = "x86_64")] {
            std::arch::naked_asm!("mov rcx, qword ptr [rsp]", "jmp {}", sym allocate_for)
        } else {
            std::arch::naked_asm!("mov x3, x30", "b {}", sym allocate_for)
        }
    }
}

/// The unwinder allocates under its own lock for code that a JIT has registered, so a sample must then take no stack. That code
/// lies around its search for a frame's description.
fn is_in_unwinder(caller: usize) -> bool {
    const AROUND: usize = 24 << 10;
    unsafe extern "C" {
        fn _Unwind_Find_FDE();
    }
    caller.abs_diff(_Unwind_Find_FDE as *const () as usize) < AROUND
}

extern "C" fn allocate_for(size: usize, align: usize, zeroed: bool, caller: usize) -> *mut u8 {
    let Some(layout) = layout_of(size, align) else { return fail(libc::ENOMEM) };
    let cached = (!zeroed).then(|| heap().try_allocate(layout)).flatten();
    let allocate = || keeping_errno(|| heap().allocate(layout, zeroed));
    let block = match cached {
        Some(block) => block.as_ptr(),
        None if is_in_unwinder(caller) => as_unwinder(|_| allocate()),
        None => allocate(),
    };
    if block.is_null() { fail(libc::ENOMEM) } else { block }
}

#[inline(always)]
fn allocate(size: usize, align: usize) -> *mut u8 {
    try_allocate(size, align).map_or_else(|| allocate_slowly(size, align, false), NonNull::as_ptr)
}

#[inline(always)]
unsafe fn release(block: *mut u8) {
    // SAFETY: the caller passes a live block or null.
    unsafe {
        if !heap().try_free_slot(block) {
            release_slowly(block);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn release_slowly(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(block) = NonNull::new(block).filter(|&block| !heap().try_free(block)) {
            keeping_errno(|| heap().free(block));
        }
    }
}

#[inline(always)]
unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    let Some(old) = NonNull::new(block) else { return allocate(size, ALIGNMENT) };
    // SAFETY: the caller passes a live block, and all are aligned.
    unsafe {
        if size == 0 {
            release(block);
            return null_mut();
        }
        let Some(new) = layout_of(size, ALIGNMENT) else { return fail(libc::ENOMEM) };
        let cached = heap().try_reallocate(old, new, || release_slowly(block));
        let moved = cached.map_or_else(|| keeping_errno(|| heap().reallocate(old, new)), NonNull::as_ptr);
        if moved.is_null() { fail(libc::ENOMEM) } else { moved }
    }
}

fn os_page() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[unsafe(no_mangle)]
pub extern "C" fn malloc(size: usize) -> *mut u8 {
    allocate(size, ALIGNMENT)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free(block: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { release(block) }
}

#[unsafe(no_mangle)]
pub extern "C" fn calloc(count: usize, each: usize) -> *mut u8 {
    let size = count.saturating_mul(each);
    let cached = layout_of(size, ALIGNMENT).and_then(|layout| heap().try_allocate_zeroed(layout));
    cached.map_or_else(|| allocate_slowly(size, ALIGNMENT, true), NonNull::as_ptr)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { reallocate(block, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(block: *mut u8, count: usize, each: usize) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { exported::realloc(block, count.saturating_mul(each)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return libc::EINVAL;
    }
    // SAFETY: the caller passes a place for the result.
    NonNull::new(allocate(size, align))
        .map(|block| unsafe { result.write(block.as_ptr()) })
        .map_or(libc::ENOMEM, |()| 0)
}

/// An alignment that is no power of two is rounded up to one.
#[unsafe(no_mangle)]
pub extern "C" fn memalign(align: usize, size: usize) -> *mut u8 {
    align.checked_next_power_of_two().map_or_else(|| fail(libc::EINVAL), |align| allocate(size, align))
}

/// As since glibc 2.38, an alignment that is no power of two is refused.
#[unsafe(no_mangle)]
pub extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    if align.is_power_of_two() { allocate(size, align) } else { fail(libc::EINVAL) }
}

#[unsafe(no_mangle)]
pub extern "C" fn valloc(size: usize) -> *mut u8 {
    exported::memalign(os_page(), size)
}

#[unsafe(no_mangle)]
pub extern "C" fn pvalloc(size: usize) -> *mut u8 {
    exported::memalign(os_page(), size.max(1).checked_next_multiple_of(os_page()).unwrap_or(usize::MAX))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(block: *mut u8) -> usize {
    // SAFETY: the caller's promise.
    NonNull::new(block).and_then(|block| unsafe { AddressHeap::usable_size(block) }).unwrap_or(0)
}

/// Returns 1 if any memory went back. There is no top of the heap to leave a pad at.
#[unsafe(no_mangle)]
pub extern "C" fn malloc_trim(_pad: usize) -> c_int {
    keeping_errno(|| heap().trim().into())
}

exported::forward!("free": cfree free_sized free_aligned_sized;);
