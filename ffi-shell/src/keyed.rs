//! Keyed blocks: named, and counted.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;

use couloir::{DriverError, Error, KeyInfo, Keyed};

use crate::argument::{bytes, pointer};
use crate::blocks::request;
use crate::call::{Failed, call, call_with_optional_out, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::couloir_status;
use crate::streams::couloir_stream;

/// A table of named blocks that their users share, such as a model's weights. Any `key_len` bytes are a key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_keyed {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_keyed, Keyed, "keyed table", Keyed);

/// The block under a key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_key_info {
    /// Where it starts.
    pub addr: *mut c_void,
    /// The size that its first user asked for.
    pub size: u64,
    /// Its users. One, after an acquire, means that the block is new.
    pub count: u64,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u64; 2],
}

impl From<KeyInfo> for couloir_key_info {
    fn from(info: KeyInfo) -> Self {
        Self { addr: pointer(info.addr()), size: info.size, count: info.count, reserved: [0; 2] }
    }
}

/// Makes an empty table on `pool`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_keyed_create(
    pool: couloir_pool,
    keyed: Option<&mut MaybeUninit<couloir_keyed>>,
) -> couloir_status {
    call_with_out(keyed, || couloir_keyed::create(pool.visit(|pool| pool.keyed())?))
}

/// Frees every block, whatever its count, and destroys the handle.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_keyed_destroy(keyed: couloir_keyed) -> couloir_status {
    call(|| keyed.destroy())
}

/// Counts one more user of `key`, allocating its block if the key is new. A known key whose block is smaller, or
/// less aligned, than is asked gives `COULOIR_INVALID_ARGUMENT`. The block is ready for any stream; `stream`, which
/// may be NULL, is noted as one that uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_keyed_acquire(
    keyed: couloir_keyed,
    key: *const c_char,
    key_len: usize,
    size: u64,
    align: u64,
    stream: Option<&couloir_stream>,
    info: Option<&mut MaybeUninit<couloir_key_info>>,
) -> couloir_status {
    call_with_out(info, || {
        // SAFETY: the caller lends the key.
        let key = unsafe { bytes(key, key_len) }?;
        keyed.with(|keyed| Ok(keyed.acquire(key, request(size, align, stream))?.into()))
    })
}

/// Like `couloir_keyed_acquire`, and calls `load` to fill a new block before anybody else can have it. Others wait
/// for that, up to the pool's timeout. Unless `load` returns 0 the key stays unknown, and the call gives
/// `COULOIR_DRIVER_ERROR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_keyed_acquire_with(
    keyed: couloir_keyed,
    key: *const c_char,
    key_len: usize,
    size: u64,
    align: u64,
    stream: Option<&couloir_stream>,
    load: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, size: u64) -> i32>,
    user: *mut c_void,
    info: Option<&mut MaybeUninit<couloir_key_info>>,
) -> couloir_status {
    call_with_out(info, || {
        // SAFETY: the caller lends the key.
        let (key, load) = (unsafe { bytes(key, key_len) }?, load.ok_or_else(|| Failed::null("load"))?);
        let acquired = keyed.with(|keyed| {
            Ok(keyed.acquire_with(key, request(size, align, stream), |block| {
                // SAFETY: the caller vouches for the callback, and nobody else has the block yet.
                match unsafe { load(user, pointer(block.addr()), size) } {
                    0 => Ok(()),
                    code => Err(Error::from(DriverError::new("load", code.into(), ""))),
                }
            }))
        })?;
        Ok(acquired?.into())
    })
}

/// Counts one user fewer. The last one frees the block, after the work queued on every stream that was named for
/// it, here or in an acquire. `stream` and `remaining` may be NULL. An unknown key gives `COULOIR_NOT_FOUND`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_keyed_release(
    keyed: couloir_keyed,
    key: *const c_char,
    key_len: usize,
    stream: Option<&couloir_stream>,
    remaining: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_optional_out(remaining, || {
        // SAFETY: the caller lends the key.
        let key = unsafe { bytes(key, key_len) }?;
        let after = stream.map_or_else(Default::default, |_| couloir_stream::after(stream));
        keyed.with(|keyed| Ok(keyed.release_after(key, after)?))
    })
}

/// The block under `key`, or `COULOIR_NOT_FOUND`. The count does not change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_keyed_get(
    keyed: couloir_keyed,
    key: *const c_char,
    key_len: usize,
    info: Option<&mut MaybeUninit<couloir_key_info>>,
) -> couloir_status {
    // SAFETY: the caller lends the key.
    call_with_out(info, || keyed.with(|keyed| Ok(keyed.get(unsafe { bytes(key, key_len) }?)?.into())))
}
