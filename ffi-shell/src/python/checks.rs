//! What the checks hear from PyTorch, and from the interpreter.

use core::ffi::{CStr, c_char, c_void};
use core::mem::MaybeUninit;
use std::vec::Vec;

use couloir::internal::{Operand, check_at_exit, enter_operator, leave_operator, note_operator};
use couloir::{Check, Stream};

use crate::argument::{address, items};
use crate::call::{call, call_with_out};
use crate::config::{
    COULOIR_CHECK_BLOCKS, COULOIR_CHECK_OFF, COULOIR_CHECK_OPERATORS, COULOIR_CHECK_SAMPLE, couloir_check,
    couloir_config, read_config,
};
use crate::status::couloir_status;

/// A tensor that an operator is given or returns.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct couloir_operand {
    /// That of its storage.
    pub addr: *const c_void,
    /// The `aclrtStream` that the operator runs on, if it `has_stream`.
    pub stream: *mut c_void,
    /// False on the CPU.
    pub has_stream: bool,
    /// Whether the operator has certainly queued a write to it there.
    pub is_written: bool,
}

/// The level that a pool with these settings has, once the environment is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_check_level(
    config: *const couloir_config,
    level: Option<&mut MaybeUninit<couloir_check>>,
) -> couloir_status {
    call_with_out(level, || {
        // SAFETY: the caller vouches for the settings.
        Ok(match unsafe { read_config(config) }?.resolved()?.check {
            Some(Check::Sample) => COULOIR_CHECK_SAMPLE,
            Some(Check::Blocks) => COULOIR_CHECK_BLOCKS,
            Some(Check::Operators) => COULOIR_CHECK_OPERATORS,
            _ => COULOIR_CHECK_OFF,
        })
    })
}

/// # Safety
///
/// There must be `count` operands.
unsafe fn note(operands: *const couloir_operand, count: usize, has_ended: bool) {
    let convert = |operand: &couloir_operand| Operand {
        addr: address(operand.addr),
        stream: operand.has_stream.then(|| Stream::new(address(operand.stream))),
        is_written: operand.is_written,
    };
    call(|| {
        // SAFETY: the caller's promise.
        let operands: Vec<_> = unsafe { items(operands, count) }?.iter().map(convert).collect();
        (count > 0).then(|| note_operator(&operands, has_ended));
        Ok(())
    });
}

/// The calling thread begins the operator with this `name`. Only `COULOIR_CHECK_OPERATORS` needs its operands yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_begin_operator(
    name: *const c_char,
    operands: *const couloir_operand,
    count: usize,
) {
    // SAFETY: the caller passes a C string, and that many operands.
    unsafe {
        enter_operator(&CStr::from_ptr(name).to_string_lossy());
        note(operands, count, false);
    }
}

/// It ends the last that it began.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_end_operator(operands: *const couloir_operand, count: usize) {
    // SAFETY: the caller passes that many operands.
    unsafe { note(operands, count, true) };
    leave_operator();
}

/// Makes the check of the exit now, while the devices are still open, and after their work.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_check_at_exit() {
    call(|| {
        check_at_exit(true);
        Ok(())
    });
}
