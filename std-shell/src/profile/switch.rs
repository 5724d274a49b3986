//! Whether the profile is on, and the calls that do nothing unless it is.

use std::ffi::c_char;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rustix::io::Errno;

use super::files::VARIABLE;
use super::samples::{self, Samples};
use super::writer::{self, State, WRITER, is_writing_here};
use crate::os::{fork::Link, trusted_variable};
use crate::stacks::{self, Stack};
use crate::{DriverError, Error, Refusal};

const UNKNOWN: u8 = 0;
const OFF: u8 = 1;
const ON: u8 = 2;

static SWITCH: AtomicU8 = AtomicU8::new(UNKNOWN);

/// Unlike `atexit`, this needs no call, which could allocate.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = write_profile_at_exit;

unsafe extern "C" {
    static environ: *const *const c_char;
}

/// The first call reads the variable, and joins the fork registry if it is set.
#[inline]
pub(crate) fn is_on() -> bool {
    match SWITCH.load(Relaxed) {
        OFF => false,
        ON => true,
        _ => start(),
    }
}

#[cold]
fn start() -> bool {
    static LINKS: [Link; 2] = [const { Link::new() }; 2];
    // SAFETY: these only read the environment, which a sound program does not change meanwhile.
    let name = unsafe {
        // The loader allocates before the C library has the environment.
        if environ.is_null() {
            return false;
        }
        trusted_variable(VARIABLE).filter(|name| !name.is_empty())
    };
    let first = SWITCH.compare_exchange(UNKNOWN, if name.is_some() { ON } else { OFF }, Relaxed, Relaxed);
    if let (Ok(_), Some(name)) = (first, name) {
        super::chance::seed();
        // SAFETY: all of them are static.
        unsafe {
            LINKS[0].join(&Samples);
            stacks::join_fork_registry();
            LINKS[1].join(&WRITER);
        }
        WRITER.with(|state| state.open(name));
    }
    SWITCH.load(Relaxed) == ON
}

/// Records the calling thread's stack for a sampled block. `size` is what its chance was drawn for. Returns whether it did.
#[inline(always)]
pub(crate) fn add(addr: usize, size: usize) -> bool {
    add_owned(addr, size, 0)
}

/// The same, for a block that goes when its `owner` does.
#[inline(never)]
pub(crate) fn add_owned(addr: usize, size: usize, owner: usize) -> bool {
    !is_writing_here() && samples::insert(addr, size, owner, &Stack::here())
}

/// Writes the profile, unless it is off or a recent one says the same.
#[cold]
pub(crate) fn write_at_limit() {
    if is_on() {
        WRITER.with(State::write_at_limit);
    }
}

/// Writes the profile of the exit now, for a runtime that is about to free all that it holds.
pub extern "C" fn write_profile_at_exit() {
    if SWITCH.load(Relaxed) == ON {
        WRITER.with(State::write_at_exit);
    }
}

/// Writes who holds host memory now to `path`, in pprof's format: the live bytes and blocks of every
/// [`HostHeap`](crate::HostHeap) and host [`Pool`](crate::Pool), by stack.
///
/// # Errors
///
/// If the file cannot be written, or if the program was not started with `COULOIR_PROFILE`, which turns sampling on.
pub fn write_profile(path: impl AsRef<Path>) -> Result<(), Error> {
    let path = path.as_ref();
    if !is_on() {
        return Err(
            Refusal::BadConfig("there is no profile: start the program with COULOIR_PROFILE=FILE").into()
        );
    }
    let failure = |cause: Errno, message| DriverError {
        message,
        ..DriverError::os("writing the profile", &cause.into())
    };
    // The error too is made by the writer, which may allocate at a limit.
    let write = |_: &mut State| {
        writer::write(path, "on a call")
            .map_err(|cause| failure(cause, Some(path.display().to_string().into())))
    };
    Ok(WRITER.with(write).unwrap_or_else(|| Err(failure(Errno::BUSY, None)))?)
}
