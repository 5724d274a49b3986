//! Messages for Python's `logging`.
//!
//! A thread that logs may be one that the holder of the GIL is waiting for, so it never calls Python. It queues the message, and
//! starts a *courier*: a thread that passes on what is queued, and ends. A lasting thread would make Python warn at each fork.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::time::Duration;
use std::collections::VecDeque;
use std::ffi::CString;

use couloir::internal::{LONG_WAIT, log_message, log_to_stderr, named_log_level, wait_until};
use log::Level;

use crate::call::call;
use crate::logging::{Destination, couloir_log_level, message_of, route};
use crate::status::couloir_status;

/// What Python can leave unfetched. Later messages go to standard error.
const MOST_QUEUED: usize = 256;
/// A forked child may have inherited the lock held.
const PATIENCE: Duration = Duration::from_millis(50);
/// For the last messages, as the interpreter ends.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(5);

/// What a courier runs: it calls `couloir_python_next_message` until that gives NULL.
pub type couloir_courier = Option<extern "C" fn(unused: *mut c_void) -> *mut c_void>;

struct Outbox {
    messages: VecDeque<(Level, CString)>,
    /// The one that the courier has been given.
    current: Option<CString>,
    /// Absent once the interpreter is ending.
    courier: couloir_courier,
    is_courier_out: bool,
    has_handlers: bool,
}

static OUTBOX: spin::Mutex<Outbox> = spin::Mutex::new(Outbox {
    messages: VecDeque::new(),
    current: None,
    courier: None,
    is_courier_out: false,
    has_handlers: false,
});

fn outbox() -> Option<spin::MutexGuard<'static, Outbox>> {
    wait_until(PATIENCE, || OUTBOX.try_lock()).ok()
}

/// Python can end a thread of an interpreter that has gone by unwinding it, which a thread of Rust's would not survive.
fn start(courier: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
    let mut thread = 0;
    // SAFETY: the thread is new, and the caller of `couloir_python_route_log` vouches for the function.
    unsafe {
        libc::pthread_create(&mut thread, core::ptr::null(), courier, core::ptr::null_mut()) == 0
            && libc::pthread_detach(thread) == 0
    }
}

fn queue(record: &log::Record) {
    let message = message_of(record);
    let will_be_handled = outbox().is_some_and(|mut outbox| {
        let Some(courier) = outbox.courier.filter(|_| outbox.messages.len() < MOST_QUEUED) else {
            return false;
        };
        outbox.messages.push_back((record.level(), message));
        outbox.is_courier_out = outbox.is_courier_out || start(courier);
        outbox.has_handlers && outbox.is_courier_out
    });
    // The thread that waits may hold the GIL.
    if !will_be_handled || record.target() == LONG_WAIT {
        log_to_stderr(record.level(), *record.args());
    }
}

/// Has messages passed on by `courier`, and forgets any that a parent process had queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_route_log(courier: couloir_courier) -> couloir_status {
    if let Some(mut outbox) = outbox() {
        (outbox.messages, outbox.courier, outbox.is_courier_out) = (VecDeque::new(), courier, false);
    }
    call(|| route(Some(Destination::Python(queue)), Level::Debug))
}

/// Waits for the courier. Later messages go only to standard error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_end_log() {
    outbox().into_iter().for_each(|mut outbox| outbox.courier = None);
    let _ =
        wait_until(PATIENCE_AT_EXIT, || outbox().is_none_or(|outbox| !outbox.is_courier_out).then_some(()));
}

/// Says whether `logging` has a handler for couloir's messages, which then stay off standard error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_set_has_handlers(has_handlers: bool) {
    outbox().into_iter().for_each(|mut outbox| outbox.has_handlers = has_handlers);
}

/// For the courier: the oldest message, which lasts until the next call, or NULL if the courier is to end.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_next_message(level: &mut couloir_log_level) -> *const c_char {
    // A courier is of this process, so the lock is not one that a fork has left held.
    let mut outbox = OUTBOX.lock();
    let next = outbox.messages.pop_front().inspect(|message| *level = message.0 as u32);
    (outbox.is_courier_out, outbox.current) = (next.is_some(), next.map(|message| message.1));
    outbox.current.as_deref().map_or(core::ptr::null(), CStr::as_ptr)
}

/// The most detailed level that `COULOIR_LOG` asks for: 0 for `off`, and -1 if it is not set.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_named_log_level() -> c_int {
    named_log_level().map_or(-1, |level| level as c_int)
}

/// Logs the failure of a call that has no way to return it, under the name of a `framework`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_log_error(framework: *const c_char, message: *const c_char) {
    // SAFETY: the caller vouches for the strings.
    let [framework, message] =
        [framework, message].map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    log_message(Level::Error, "couloir", format_args!("under {framework}: {message}"));
}
