//! A C call's arguments, and the ways in which a call ends.

use std::ffi::CStr;

use crate::code::INVALID_PARAM;

pub(crate) const MAX_ARGS: usize = 9;

/// Why a call did not succeed.
pub(crate) enum Stop {
    /// It fails with this code and this text for `aclGetRecentErrMsg`.
    Refused(i32, String),
    /// It waits for a stalled stream or another process. It is made again from the start when the machine changes.
    Blocked,
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

pub(crate) fn refuse<T>(code: i32, why: impl Into<String>) -> Outcome<T> {
    Err(Stop::Refused(code, why.into()))
}

pub(crate) fn require(holds: bool, code: i32, why: &str) -> Outcome {
    if holds { Ok(()) } else { refuse(code, why) }
}

/// Arguments widened to 64 bits, whose pointers are null or as the call's C contract asks.
#[derive(Clone, Copy)]
pub(crate) struct Args([u64; MAX_ARGS]);

/// A caller's output parameter that is not null.
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) fn put(self, value: T) -> Outcome {
        // SAFETY: it came from `Args`, whose pointers are valid for what the call writes.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

impl Args {
    /// # Safety
    /// The values must meet the C contract of the call that they are given to.
    pub(crate) unsafe fn new(values: &[u64]) -> Self {
        Self(std::array::from_fn(|i| values.get(i).copied().unwrap_or(0)))
    }

    pub(crate) fn for_log(self) -> [u64; 7] {
        std::array::from_fn(|index| self.0[index])
    }

    pub(crate) fn int(self, index: usize) -> i32 {
        self.0[index] as i32
    }

    pub(crate) fn nonzero(self, index: usize) -> Outcome<u64> {
        match self.0[index] {
            0 => refuse(INVALID_PARAM, format!("argument {} is null or zero", index + 1)),
            value => Ok(value),
        }
    }

    pub(crate) fn out<T>(self, index: usize) -> Outcome<Out<T>> {
        Ok(Out(self.nonzero(index)? as *mut T))
    }

    /// Writes an output that the caller may leave null.
    pub(crate) fn put_optional<T>(self, index: usize, value: T) {
        let _ = self.out(index).and_then(|out| out.put(value));
    }

    /// Reads an element of the array, or with 0 the value, that an argument points to.
    pub(crate) fn read<T: Copy>(self, index: usize, element: u64) -> Outcome<T> {
        let array = self.nonzero(index)? as *const T;
        // SAFETY: `Args` pointers are valid for what the call reads.
        Ok(unsafe { array.add(element as usize).read_unaligned() })
    }

    pub(crate) fn text(self, index: usize) -> Outcome<String> {
        // SAFETY: a string argument ends in a NUL, by the call's contract.
        Ok(unsafe { CStr::from_ptr(self.nonzero(index)? as *const _) }.to_string_lossy().into_owned())
    }

    /// Writes a string and its NUL to the buffer that an argument points to.
    pub(crate) fn put_text(self, index: usize, text: &str) -> Outcome {
        let buffer = self.nonzero(index)?;
        (buffer..).zip(text.bytes().chain([0])).try_for_each(|(at, byte)| Out(at as *mut u8).put(byte))
    }
}

impl std::ops::Index<usize> for Args {
    type Output = u64;

    fn index(&self, index: usize) -> &u64 {
        &self.0[index]
    }
}
