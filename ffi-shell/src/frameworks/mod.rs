//! The entry points whose shape a framework dictates.

pub mod launches;
pub mod numpy;
pub mod torch_npu;

use core::ffi::CStr;
use std::io::{Write, stderr};

use crate::last_error::couloir_last_error;
use crate::status::{COULOIR_OK, couloir_status};

/// For a call that has no way to return its failure.
#[inline]
fn complain_unless_ok(framework: &str, status: couloir_status) {
    if status != COULOIR_OK {
        // SAFETY: the message is a C string until this thread's next failure.
        let message = unsafe { CStr::from_ptr(couloir_last_error()) }.to_string_lossy();
        let _nowhere_else_to_say_it = writeln!(stderr(), "couloir under {framework}: {message}");
    }
}
