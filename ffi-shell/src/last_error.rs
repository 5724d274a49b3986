//! The calling thread's last failure. It needs no allocation and no destructor, so it works when memory is
//! exhausted and while a thread exits.

use core::cell::{Cell, RefCell};
use core::ffi::c_char;
use core::fmt::{self, Display, Write};

use couloir::{Error, Shortage};

/// What ran short when a call gave `COULOIR_OUT_OF_MEMORY`.
pub type couloir_shortage = u32;

/// The failure was not a lack of memory.
pub const COULOIR_SHORTAGE_NONE: couloir_shortage = 0;
/// The pool's own limit was reached.
pub const COULOIR_SHORTAGE_LIMIT: couloir_shortage = 1;
/// The backend has no more memory.
pub const COULOIR_SHORTAGE_DEVICE_FULL: couloir_shortage = 2;
/// Enough bytes are free, but not in one piece, and this backend cannot move them together.
pub const COULOIR_SHORTAGE_FRAGMENTATION: couloir_shortage = 3;
/// Enough bytes were freed, but the work that uses them has not finished.
pub const COULOIR_SHORTAGE_WORK_QUEUED: couloir_shortage = 4;
/// The backend has no more addresses to reserve.
pub const COULOIR_SHORTAGE_ADDRESSES: couloir_shortage = 5;
/// The block is larger than the backend can ever supply in one piece.
pub const COULOIR_SHORTAGE_BLOCK_TOO_LARGE: couloir_shortage = 6;

const MESSAGE_BYTES: usize = 2048;
/// A manager call that fails before it reaches the manager had a bad argument.
const GE_PARAM_INVALID: u32 = 0x5010_0001;

/// A C string that drops what does not fit.
struct Message {
    bytes: [u8; MESSAGE_BYTES],
    len: usize,
}

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars().map(|character| if character == '\0' { '?' } else { character }) {
            let room = self.bytes[..MESSAGE_BYTES - 1].get_mut(self.len..self.len + character.len_utf8());
            self.len += character.encode_utf8(room.ok_or(fmt::Error)?).len();
        }
        Ok(())
    }
}

std::thread_local! {
    static MESSAGE: RefCell<Message> = const { RefCell::new(Message { bytes: [0; MESSAGE_BYTES], len: 0 }) };
    static SHORTAGE: Cell<couloir_shortage> = const { Cell::new(COULOIR_SHORTAGE_NONE) };
    static GE_STATUS: Cell<u32> = const { Cell::new(0) };
    static DRIVER_CODE: Cell<i64> = const { Cell::new(0) };
}

pub(crate) fn record(text: &dyn Display) {
    // The text may borrow the last message, which a caller can pass back as an argument.
    let mut message = Message { bytes: [0; MESSAGE_BYTES], len: 0 };
    let _cut_short = write!(message, "{text}");
    MESSAGE.set(message);
    SHORTAGE.set(COULOIR_SHORTAGE_NONE);
    DRIVER_CODE.set(0);
    GE_STATUS.set(GE_PARAM_INVALID);
}

pub(crate) fn set_ge_status(status: u32) {
    GE_STATUS.set(status);
}

pub(crate) fn add_details(error: &Error) {
    match error {
        Error::Driver(error) => DRIVER_CODE.set(error.code),
        Error::OutOfMemory(figures) => SHORTAGE.set(match figures.cause {
            Shortage::Limit => COULOIR_SHORTAGE_LIMIT,
            Shortage::Fragmentation => COULOIR_SHORTAGE_FRAGMENTATION,
            Shortage::WorkQueued => COULOIR_SHORTAGE_WORK_QUEUED,
            Shortage::Addresses => COULOIR_SHORTAGE_ADDRESSES,
            Shortage::BlockTooLarge => COULOIR_SHORTAGE_BLOCK_TOO_LARGE,
            _ => COULOIR_SHORTAGE_DEVICE_FULL,
        }),
        _ => {}
    }
}

/// The explanation of the calling thread's last failure, in UTF-8, or "" if it has had none. Never NULL. The
/// text lasts until the thread's next failure or its exit; a success does not clear it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_last_error() -> *const c_char {
    MESSAGE.with_borrow(|message| message.bytes.as_ptr().cast())
}

/// What ran short in the calling thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_last_shortage() -> couloir_shortage {
    SHORTAGE.get()
}

/// The `aclError`, `errno` or callback result behind the calling thread's last failure, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_last_driver_code() -> i64 {
    DRIVER_CODE.get()
}

/// After a failed `couloir_manager` call, the nearest of GraphEngine's `Status` values.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_last_ge_status() -> u32 {
    GE_STATUS.get()
}
