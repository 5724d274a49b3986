//! Giving couloir's messages to the program's own logger.

use core::ffi::{c_char, c_void};
use std::ffi::CString;
use std::string::ToString;

use log::{Level, LevelFilter};

use crate::call::{Failed, Outcome, call};
use crate::status::couloir_status;

/// How much a message matters.
pub type couloir_log_level = u32;

/// A call has failed, and has no way to return that.
pub const COULOIR_LOG_ERROR: couloir_log_level = 1;
/// couloir goes on, but not as the program may expect.
pub const COULOIR_LOG_WARN: couloir_log_level = 2;
/// What each device is, and what is on or off.
pub const COULOIR_LOG_INFO: couloir_log_level = 3;
/// Why couloir took a slower way.
pub const COULOIR_LOG_DEBUG: couloir_log_level = 4;

/// Receives one message, with no newline at its end, which lasts for the call. It runs on any thread, also inside an
/// allocation, and must neither throw nor call couloir.
pub type couloir_log_handler =
    Option<unsafe extern "C" fn(context: *mut c_void, level: couloir_log_level, message: *const c_char)>;

/// Where messages go, other than to standard error.
#[derive(Clone, Copy)]
pub(crate) enum Destination {
    Handler(unsafe extern "C" fn(*mut c_void, couloir_log_level, *const c_char), usize),
    #[cfg(feature = "python")]
    Python(fn(&log::Record)),
}

struct Logger(spin::Mutex<Option<Destination>>);

static LOGGER: Logger = Logger(spin::Mutex::new(None));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let destination = *self.0.lock();
        match destination {
            Some(Destination::Handler(handler, context)) => {
                let (context, message) =
                    (core::ptr::with_exposed_provenance_mut(context), message_of(record));
                // SAFETY: whoever set the handler vouches for it and its context, on any thread.
                unsafe { handler(context, record.level() as u32, message.as_ptr()) }
            }
            #[cfg(feature = "python")]
            Some(Destination::Python(queue)) => queue(record),
            None => couloir::internal::log_to_stderr(record.level(), *record.args()),
        }
    }

    fn flush(&self) {}
}

pub(crate) fn message_of(record: &log::Record) -> CString {
    CString::new(record.args().to_string().replace('\0', " ")).unwrap_or_default()
}

/// Sends the messages up to `level` to `destination`, or else to standard error.
pub(crate) fn route(destination: Option<Destination>, level: Level) -> Outcome {
    static IS_OURS: spin::Once<bool> = spin::Once::new();
    if !IS_OURS.call_once(|| log::set_logger(&LOGGER).is_ok()) {
        return Err(couloir::Refusal::Unsupported("a handler in a Rust program that has a logger").into());
    }
    *LOGGER.0.lock() = destination;
    log::set_max_level(destination.map_or(LevelFilter::Off, |_| level.to_level_filter()));
    Ok(())
}

/// Gives `handler` the messages of `level` and of those that matter more. With NULL, as at the start, they go to standard
/// error, as far as the variable `COULOIR_LOG` says: `off`, `warn` (the default), `info` or `debug`. A message that is
/// under way may still reach the handler that was set before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_set_log_handler(
    handler: couloir_log_handler,
    context: *mut c_void,
    level: couloir_log_level,
) -> couloir_status {
    call(|| {
        let Some(handler) = handler else { return route(None, Level::Warn) };
        let known = Level::iter().find(|&known| known as u32 == level && known <= Level::Debug);
        let level =
            known.ok_or_else(|| Failed::invalid(format_args!("{level} is not a couloir_log_level")))?;
        route(Some(Destination::Handler(handler, context.expose_provenance())), level)
    })
}
