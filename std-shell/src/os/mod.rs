//! What couloir needs from the operating system: locks that survive `fork`, a barrier, sleep and raw memory.

use std::ffi::CStr;

cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        pub(crate) mod file;
        pub(crate) mod fork;
        pub(crate) mod limits;
        pub(crate) mod loader;
        pub(crate) mod lock;
        pub(crate) mod memory;
        pub(crate) mod signal;
        pub(crate) mod threads;
    } else {
        compile_error!("couloir needs Linux; couloir-core builds anywhere");
    }
}

/// Writes a line to standard error, cut to fit a small buffer. It neither allocates nor takes a lock.
pub fn complain(message: std::fmt::Arguments) {
    use std::io::Write;

    let mut line = std::io::Cursor::new([0; 256]);
    let _ = writeln!(line, "couloir: {message}");
    let _ = rustix::io::write(std::io::stderr(), &line.get_ref()[..line.position() as usize]);
}

/// An environment variable, without allocating. A setuid program has none, since its caller must not steer it.
///
/// # Safety
///
/// The environment must not change while the value is in use.
pub(crate) unsafe fn trusted_variable<'a>(name: &CStr) -> Option<&'a CStr> {
    // SAFETY: the name is a C string, and so is a value, which lasts by the caller's promise.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        (!value.is_null() && libc::getauxval(libc::AT_SECURE) == 0).then(|| CStr::from_ptr(value))
    }
}
