//! Reading what C passes: addresses, strings, byte buffers and structs that carry their size.

use core::ffi::{CStr, c_char, c_void};
use core::{ptr, slice};
use std::boxed::Box;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::call::{Failed, Outcome};
pub(crate) use crate::slices::{buffer, bytes, items};

const _: () = assert!(usize::BITS == 64, "device addresses cross the C API as pointers");

/// No version of a struct will be this long, so a larger `struct_size` was never set.
const LONGEST_STRUCT: usize = 4096;

#[inline]
pub(crate) fn address(pointer: *const c_void) -> u64 {
    pointer.expose_provenance() as u64
}

#[inline]
pub(crate) fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// In C's structs zero stands for the default.
pub(crate) fn unless_zero(value: u64) -> Option<u64> {
    (value != 0).then_some(value)
}

/// # Safety
///
/// `text` is null or a C string that outlives `'a`.
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Outcome<&'a str> {
    if text.is_null() {
        return Err(Failed::null(name));
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(text) }.to_str().map_err(|_| Failed::invalid(format_args!("{name} is not UTF-8")))
}

/// # Safety
///
/// `path` is null or a C string.
pub(crate) unsafe fn path(path: *const c_char) -> Option<PathBuf> {
    // SAFETY: the caller vouches for it.
    (!path.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).into())
}

/// A copy of `text` that lasts for ever. Each distinct text is stored once.
pub(crate) fn static_text(text: &str) -> &'static CStr {
    struct Entry(CString, OnceLock<Box<Entry>>);
    static FIRST: OnceLock<Box<Entry>> = OnceLock::new();

    let wanted = CString::new(text).unwrap_or_default();
    let mut link = &FIRST;
    loop {
        let Entry(stored, next) = &**link.get_or_init(|| Box::new(Entry(wanted.clone(), OnceLock::new())));
        if *stored == wanted {
            return stored;
        }
        link = next;
    }
}

/// A struct that carries its size, so that one from another header is never misread.
///
/// # Safety
///
/// It is `repr(C)`, and its first field is its size as a `usize`.
pub(crate) unsafe trait Versioned: Copy {}

/// # Safety
///
/// `theirs` is null, or its first field can be read.
unsafe fn stated_size<T: Versioned>(theirs: *const T) -> Outcome<usize> {
    let name = || core::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
    // SAFETY: the caller vouches for the first field, which is a `usize`.
    match unsafe { theirs.cast::<usize>().as_ref() } {
        None => Err(Failed::null(name())),
        Some(&size) if (size_of::<T>()..=LONGEST_STRUCT).contains(&size) => Ok(size),
        Some(size) => Err(Failed::invalid(format_args!(
            "struct_size is {size}: start from COULOIR_INIT({}), in this version's couloir.h",
            name()
        ))),
    }
}

/// Reads a struct of this version, or of a later one in which the fields that we lack are zero.
///
/// # Safety
///
/// `theirs` is null, or as many bytes can be read there as its first field says.
pub(crate) unsafe fn read_versioned<T: Versioned>(theirs: *const T) -> Outcome<T> {
    // SAFETY: the caller vouches for `size` bytes, and those are at least a `T`.
    unsafe {
        let size = stated_size(theirs)?;
        let known = size_of::<T>();
        if slice::from_raw_parts(theirs.cast::<u8>().add(known), size - known).iter().any(|&byte| byte != 0) {
            return Err(couloir::Refusal::Unsupported("a field from a newer couloir.h is set").into());
        }
        Ok(theirs.read())
    }
}

/// Fills a struct of this version or a later one, and keeps its size. Fields that we lack become zero.
///
/// # Safety
///
/// `theirs` is null, or as many bytes can be written there as its first field says.
pub(crate) unsafe fn write_versioned<T: Versioned>(theirs: *mut T, ours: T) -> Outcome {
    // SAFETY: the caller vouches for `size` bytes.
    unsafe {
        let size = stated_size(theirs)?;
        theirs.cast::<u8>().write_bytes(0, size);
        theirs.write(ours);
        theirs.cast::<usize>().write(size);
    }
    Ok(())
}
