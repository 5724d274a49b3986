//! Where couloir's messages go: to the program's logger if it has one, and otherwise to standard error.

use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use log::{Level, LevelFilter};

/// The target of the messages about a wait that has not ended.
pub const LONG_WAIT: &str = "couloir::wait";
/// A warning is given this often, and from then on each time that its count doubles.
const REPEATS: u64 = 16;

/// Logs a message at a [`Level`]. No lock of a pool may be held.
macro_rules! say {
    (target: $target:expr, $level:ident, $($message:tt)+) => {{
        static COUNT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        $crate::logging::emit(log::Level::$level, $target, &COUNT, format_args!($($message)+))
    }};
    ($level:ident, $($message:tt)+) => {
        $crate::logging::say!(target: module_path!(), $level, $($message)+)
    };
}

pub(crate) use say;

/// A logger raises the level as it is installed. A library must not install one, since the program may do so later.
fn has_logger() -> bool {
    log::max_level() != LevelFilter::Off
}

/// Whether a message of that level may reach anybody.
#[cfg(feature = "acl")]
pub(crate) fn is_enabled(level: Level) -> bool {
    level <= if has_logger() { log::max_level() } else { stderr_level() }
}

/// `count` is that of the line of code that has the message.
pub(crate) fn emit(level: Level, target: &str, count: &AtomicU64, message: Arguments) {
    match count.fetch_add(1, Relaxed) + 1 {
        count if count <= REPEATS || level > Level::Warn => log_message(level, target, message),
        count if count.is_power_of_two() => {
            log_message(level, target, format_args!("{message} ({count} such messages so far)"));
        }
        _ => {}
    }
}

/// Logs a message, however often it has been logged before.
pub fn log_message(level: Level, target: &str, message: Arguments) {
    if has_logger() { log::log!(target: target, level, "{message}") } else { log_to_stderr(level, message) }
}

/// Writes a message to standard error, if `COULOIR_LOG` lets it through.
pub fn log_to_stderr(level: Level, message: Arguments) {
    if level <= stderr_level() {
        let level = if level == Level::Warn { "warning".to_owned() } else { level.as_str().to_lowercase() };
        // One call keeps the lines of several ranks apart, and takes no lock that a fork could leave held.
        let _ = rustix::io::write(std::io::stderr(), format!("couloir: {level}: {message}\n").as_bytes());
    }
}

/// The level with this `name`. It does not allocate, so a heap may ask.
pub(crate) fn parse_level(name: &str) -> Option<LevelFilter> {
    match name {
        "0" => Some(LevelFilter::Off),
        _ if name.eq_ignore_ascii_case("warning") => Some(LevelFilter::Warn),
        _ => name.parse().ok(),
    }
}

/// The level that `COULOIR_LOG` names, if any. A mistake there is said, but is not worth failing for.
pub fn named_log_level() -> Option<LevelFilter> {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    let value = std::env::var_os("COULOIR_LOG").unwrap_or_default();
    let named = match value.to_string_lossy().trim() {
        "" => return None,
        name => parse_level(name),
    };
    if named.is_none() && !HAS_COMPLAINED.swap(true, Relaxed) {
        crate::os::complain(format_args!(
            "COULOIR_LOG={value:?} is ignored: expected off, warn, info or debug"
        ));
    }
    named
}

fn stderr_level() -> LevelFilter {
    named_log_level().unwrap_or(LevelFilter::Warn)
}

/// Runs `wait`, and logs `what` it is waiting for if that takes long. Cutting the wait short instead would be an error in
/// the driver's log.
#[cfg(feature = "acl")]
pub(crate) fn logging_if_long<T>(what: impl std::fmt::Display + Sync, wait: impl FnOnce() -> T) -> T {
    const LONG: std::time::Duration = std::time::Duration::from_secs(30);
    if !is_enabled(Level::Warn) {
        return wait();
    }
    let (_waiting, ended) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let what = &what;
        // Without the thread there is only no message.
        let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            if ended.recv_timeout(LONG) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                say!(target: LONG_WAIT, Warn, "still waiting, after {} s, for {what}", LONG.as_secs());
            }
        });
        let _waiting = _waiting;
        wait()
    })
}
