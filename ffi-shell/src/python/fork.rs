//! Bringing back the decay thread, which is stopped for a fork because Python warns of any thread that it finds.
//!
//! Some releases count the threads after the parent's fork hooks have run. So the thread comes back in a pending call, once
//! the function that forked goes on. That is not written in Python, where it would swallow a `KeyboardInterrupt`.

use core::ffi::{c_int, c_void};
use core::time::Duration;
use std::boxed::Box;
use std::time::Instant;

use super::logging::couloir_python_log_error;
use crate::last_error::couloir_last_error;
use crate::pool::{couloir_pool, couloir_pool_decay_in_background};
use crate::status::COULOIR_OK;

/// A function whose fork has failed may never go on.
const PATIENCE: Duration = Duration::from_millis(500);

/// `Py_AddPendingCall`
pub type couloir_add_pending_call =
    Option<unsafe extern "C" fn(call: *mut c_void, argument: *mut c_void) -> c_int>;
/// `PyEval_GetFrame`
pub type couloir_get_frame = unsafe extern "C" fn() -> *mut c_void;

struct Restart {
    pool: couloir_pool,
    delay_ms: u64,
    add_pending_call: couloir_add_pending_call,
    get_frame: couloir_get_frame,
    forker: *mut c_void,
    since: Instant,
}

/// Calls `couloir_pool_decay_in_background` once the frame `forker` runs again. It is for the main thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_decay_after_fork(
    pool: couloir_pool,
    delay_ms: u64,
    add_pending_call: couloir_add_pending_call,
    get_frame: couloir_get_frame,
    forker: *mut c_void,
) {
    Box::new(Restart { pool, delay_ms, add_pending_call, get_frame, forker, since: Instant::now() })
        .put_off();
}

impl Restart {
    fn put_off(self: Box<Self>) {
        let (add_pending_call, this) = (self.add_pending_call, Box::into_raw(self));
        // SAFETY: Python allows the call on any thread. It either takes the box, or refuses and leaves it to us.
        unsafe {
            if add_pending_call.is_none_or(|add| add(when_pending as *mut c_void, this.cast()) != 0) {
                Box::from_raw(this).run();
            }
        }
    }

    fn run(&self) {
        if couloir_pool_decay_in_background(self.pool, self.delay_ms) != COULOIR_OK {
            // SAFETY: the message is a C string until this thread's next failure.
            unsafe { couloir_python_log_error(c"os.fork".as_ptr(), couloir_last_error()) }
        }
    }
}

extern "C" fn when_pending(restart: Box<Restart>) -> c_int {
    // SAFETY: a pending call has the GIL.
    if unsafe { (restart.get_frame)() } != restart.forker && restart.since.elapsed() < PATIENCE {
        restart.put_off();
    } else {
        restart.run();
    }
    0
}
