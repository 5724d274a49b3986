//! Traces, snapshots and the profile.

use core::ffi::c_char;
use std::path::PathBuf;

use couloir::Pool;

use crate::argument;
use crate::call::{Failed, call};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::status::couloir_status;

/// # Safety
///
/// `path` is null or a C string.
unsafe fn to_file(
    pool: couloir_pool,
    path: *const c_char,
    write: fn(&Pool, PathBuf) -> couloir::Result<()>,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for it.
        let path = unsafe { argument::path(path) }.ok_or_else(|| Failed::null("path"))?;
        pool.with(|pool| Ok(write(pool, path)?))
    })
}

/// Starts recording to `path`, as a trace for `couloir replay` and `couloir report` that begins with the blocks
/// that are live now. The file is finished when recording stops, the pool is destroyed or the process exits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_record(pool: couloir_pool, path: *const c_char) -> couloir_status {
    // SAFETY: the caller passes a C string.
    unsafe { to_file(pool, path, Pool::record) }
}

/// Marks the end of an iteration in the recording, if there is one. A replay takes all streams to have finished
/// here; the pool itself does not.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_mark_step(pool: couloir_pool) -> couloir_status {
    call(|| pool.visit(|pool| pool.mark_step()))
}

/// Finishes the recording, if there is one. It fails if any write did; the file replays up to that point.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_stop_recording(pool: couloir_pool) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.stop_recording()?)))
}

/// Writes the pool's blocks and holes to `path`, as a snapshot that PyTorch's memory viewer reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_write_snapshot(
    pool: couloir_pool,
    path: *const c_char,
) -> couloir_status {
    // SAFETY: the caller passes a C string.
    unsafe { to_file(pool, path, Pool::write_snapshot) }
}

/// Writes who holds the memory of the host's pools to `path`, in pprof's format. It fails unless the program was started with
/// `COULOIR_PROFILE`, which turns sampling on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_write_profile(path: *const c_char) -> couloir_status {
    call(|| {
        // SAFETY: the caller passes a C string.
        let path = unsafe { argument::path(path) }.ok_or_else(|| Failed::null("path"))?;
        Ok(couloir::write_profile(path)?)
    })
}
