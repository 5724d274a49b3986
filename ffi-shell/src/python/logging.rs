//! Messages for Python's `logging`.
//!
//! A thread that logs may be one that the holder of the GIL is waiting for, so it never calls Python. It queues the message,
//! and the interpreter's main thread fetches that between two instructions.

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

/// `Py_AddPendingCall`
pub type couloir_add_pending_call =
    Option<unsafe extern "C" fn(call: *mut c_void, argument: *mut c_void) -> c_int>;

struct Outbox {
    messages: VecDeque<(Level, CString)>,
    /// With the address of the function that fetches. Absent once the interpreter is ending.
    wake: Option<(unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int, usize)>,
    has_handlers: bool,
}

static OUTBOX: spin::Mutex<Outbox> =
    spin::Mutex::new(Outbox { messages: VecDeque::new(), wake: None, has_handlers: false });

fn outbox() -> Option<spin::MutexGuard<'static, Outbox>> {
    wait_until(PATIENCE, || OUTBOX.try_lock()).ok()
}

fn queue(record: &log::Record) {
    let message = message_of(record);
    let will_be_handled = outbox().is_some_and(|mut outbox| {
        let Some((add_pending_call, fetch)) = outbox.wake.filter(|_| outbox.messages.len() < MOST_QUEUED)
        else {
            return false;
        };
        outbox.messages.push_back((record.level(), message));
        // SAFETY: Python allows the call on any thread, and the lock keeps the interpreter from ending meanwhile. If its own
        // queue is full, the next message tries again.
        unsafe { add_pending_call(core::ptr::with_exposed_provenance_mut(fetch), core::ptr::null_mut()) };
        outbox.has_handlers
    });
    // The thread that waits may be the one that would fetch.
    if !will_be_handled || record.target() == LONG_WAIT {
        log_to_stderr(record.level(), *record.args());
    }
}

/// Has `add_pending_call` called with `fetch` after each message. With NULL, messages go only to standard error from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_route_log(
    add_pending_call: couloir_add_pending_call,
    fetch: *mut c_void,
) -> couloir_status {
    call(|| {
        outbox()
            .into_iter()
            .for_each(|mut outbox| outbox.wake = add_pending_call.zip(Some(fetch.expose_provenance())));
        route(add_pending_call.map(|_| Destination::Python(queue)), Level::Debug)
    })
}

/// Says whether `logging` has a handler for couloir's messages, which then stay off standard error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_set_has_handlers(has_handlers: bool) {
    outbox().into_iter().for_each(|mut outbox| outbox.has_handlers = has_handlers);
}

/// Gives `receive` each queued message, oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_fetch_log(
    receive: unsafe extern "C" fn(level: couloir_log_level, message: *const c_char),
) {
    while let Some((level, message)) = outbox().and_then(|mut outbox| outbox.messages.pop_front()) {
        // SAFETY: the caller vouches for the function, and the lock has been released.
        unsafe { receive(level as u32, message.as_ptr()) }
    }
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
