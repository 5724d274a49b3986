//! Looking for memory bugs, in the pools that `COULOIR_CHECK` or their settings have told to.

use core::ffi::{c_char, c_void};

use crate::argument::{address, buffer};
use crate::call::{Failed, call};
use crate::status::{COULOIR_NOT_FOUND, couloir_status};

/// Waits for the work of each pool that has checks, and reads the red zones of its blocks and its quarantine. It gives
/// `COULOIR_MEMORY_BUG` for what it finds, and for what has been caught since the last call. That does not end the process.
/// It gives `COULOIR_BAD_CONFIG` if no pool with checks has been opened.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_check_memory() -> couloir_status {
    call(|| Ok(couloir::check_memory()?))
}

/// With true, a memory bug that a check finds no longer ends the process. It is still written to standard error, and the next
/// `couloir_check_memory` returns it. Returns the previous choice.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_catch_memory_bugs(is_catching: bool) -> bool {
    couloir::catch_memory_bugs(is_catching)
}

/// Writes the story of the checked block, live or freed, that `addr` lies in or beside: for the address in a device's error.
/// `text` gets a C string, cut to fit its `room` bytes. It gives `COULOIR_NOT_FOUND` if there is no such block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_explain_address(
    addr: *const c_void,
    text: *mut c_char,
    room: usize,
) -> couloir_status {
    call(|| {
        let most = room.checked_sub(1).ok_or_else(|| Failed::invalid("there is no room for the text"))?;
        let (text, addr) = (buffer(text.cast(), room)?, address(addr));
        let story = couloir::explain_address(addr);
        let told = story.as_deref().unwrap_or_default();
        let len = (0..=most.min(told.len())).rfind(|&len| told.is_char_boundary(len)).unwrap_or(0);
        // SAFETY: the caller passes `room` bytes, which is more than `len`.
        unsafe {
            text.copy_from_nonoverlapping(told.as_ptr(), len);
            text.add(len).write(0);
        }
        story
            .map(drop)
            .ok_or_else(|| Failed::new(COULOIR_NOT_FOUND, format_args!("no checked block is near {addr:#x}")))
    })
}
