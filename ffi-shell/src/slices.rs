//! Reading the buffers that C passes, which needs no OS.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;
use core::{ptr, slice};

use couloir_core::{LentTables, Refusal};

use crate::call::{Failed, Outcome};

/// The start of a caller's buffer of `len` bytes, which may be NULL only if it is empty.
#[inline]
pub(crate) fn buffer(start: *const c_void, len: usize) -> Outcome<*mut u8> {
    match len {
        0 => Ok(ptr::dangling_mut()),
        _ if start.is_null() => Err(Failed::null("the buffer")),
        _ if len > isize::MAX as usize => Err(Refusal::TooLarge(len as u64).into()),
        _ => Ok(start.cast_mut().cast()),
    }
}

/// # Safety
///
/// `start` is null or has `count` items that outlive `'a`.
pub(crate) unsafe fn items<'a, T>(start: *const T, count: usize) -> Outcome<&'a [T]> {
    buffer(start.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the caller vouches for it.
    Ok(if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } })
}

/// # Safety
///
/// `start` is null or has `len` bytes that outlive `'a`.
pub(crate) unsafe fn bytes<'a>(start: *const c_char, len: usize) -> Outcome<&'a [u8]> {
    // SAFETY: the caller vouches for it.
    unsafe { items(start.cast(), len) }
}

/// A caller's buffer for bookkeeping, out of which the values that use it are cut first.
pub(crate) struct Lent(&'static mut [MaybeUninit<u8>]);

/// A [slot](crate::slots)'s lock already keeps other calls out, so this one is never contended.
pub(crate) type Uncontended = spin::Mutex<()>;

impl Lent {
    /// # Safety
    ///
    /// `start` is null, or has `len` bytes that nothing else uses for as long as what is made of them.
    pub(crate) unsafe fn new(start: *mut c_void, len: usize) -> Outcome<Self> {
        if start.is_null() {
            return Err(Failed::null("the buffer"));
        }
        // SAFETY: the caller vouches for it.
        Ok(Self(unsafe { slice::from_raw_parts_mut(buffer(start, len)?.cast(), len) }))
    }

    pub(crate) fn take<T>(&mut self) -> Outcome<&'static mut MaybeUninit<T>> {
        let bytes = core::mem::take(&mut self.0);
        let gap = bytes.as_ptr().align_offset(align_of::<T>());
        let (front, rest) = bytes.split_at_mut_checked(gap + size_of::<T>()).ok_or(Refusal::TablesFull)?;
        self.0 = rest;
        // SAFETY: the last bytes of `front` are an aligned `T`, which needs no initial value.
        Ok(unsafe { &mut *front.as_mut_ptr().add(gap).cast() })
    }

    /// Leaves the rest to the tables.
    pub(crate) fn into_tables(mut self) -> Outcome<&'static LentTables<Uncontended>> {
        let tables = &*self.take()?.write(LentTables::new());
        tables.lend(self.0).map_err(|_| Refusal::TablesFull)?;
        Ok(tables)
    }
}
