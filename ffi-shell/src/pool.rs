//! Opening and destroying pools, their limit, and giving memory back.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ops::Deref;
use core::time::Duration;

use couloir::acl::Ascend;
use couloir::{Contents, Error, Pool, Refusal};

use crate::argument::{address, items, unless_zero};
use crate::call::{Failed, Outcome, call, call_with_optional_out, call_with_out};
use crate::config::{couloir_config, read_config};
use crate::handle::{Handle, handle};
use crate::status::couloir_status;

/// A thread-safe caching allocator for one device's or the host's memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_pool {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

/// A pool behind a handle.
pub(crate) struct OpenPool {
    pool: Pool,
    /// Whether destroying the handle closes the pool.
    is_owned: bool,
}

impl Deref for OpenPool {
    type Target = Pool;

    #[inline]
    fn deref(&self) -> &Pool {
        &self.pool
    }
}

handle!(couloir_pool, Pool, "pool", OpenPool);

impl couloir_pool {
    /// A handle whose destruction closes `pool`.
    pub(crate) fn owning(pool: Pool) -> Outcome<Self> {
        Self::create(OpenPool { pool, is_owned: true })
    }

    /// A handle to a pool that belongs to something else.
    pub(crate) fn viewing(pool: Pool) -> Outcome<Self> {
        Self::create(OpenPool { pool, is_owned: false })
    }
}

/// Lets the pools of this runtime take the streams that C names.
pub(crate) fn trust_callers_streams(ascend: &Ascend) {
    // SAFETY: the header requires a stream to stay alive until it is retired.
    unsafe { ascend.runtime().trust_raw_streams() }
}

/// What becomes of the bytes in a pool's blocks while it is suspended.
pub type couloir_contents = u32;

/// They are lost: right for a cache that will be refilled.
pub const COULOIR_CONTENTS_DISCARD: couloir_contents = 0;
/// Those of live blocks and private sets are copied to the host, and back on resuming.
pub const COULOIR_CONTENTS_SAVE: couloir_contents = 1;

/// Opens a pool, which holds no memory yet. `config` may be NULL for the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_open(
    config: *const couloir_config,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        // SAFETY: the caller vouches for the settings.
        let config = unsafe { read_config(config) }?.resolved()?;
        let pool = Pool::open(&config)?;
        // GMem has streams too, if ACL is installed.
        if pool.backend_name() != "host"
            && let Ok(ascend) = Ascend::new(&config)
        {
            trust_callers_streams(&ascend);
        }
        couloir_pool::owning(pool)
    })
}

/// Waits for queued work, gives everything back, live blocks included, and destroys the handle. Calls that race
/// with this may give `COULOIR_BUSY` or `COULOIR_CLOSED`. Its arenas and keyed tables give
/// `COULOIR_CLOSED` from then on, and must still be destroyed.
///
/// It is refused while a block is pinned or a capture is under way. After any failure the handle is still valid,
/// and the call can be repeated. In a forked child it leaves a device's memory alone.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_destroy(pool: couloir_pool) -> couloir_status {
    call(|| {
        pool.destroy_after(|open| match open.is_owned.then(|| open.close()) {
            // A forked child's memory is its parent's.
            None | Some(Err(Error::Refused(Refusal::Forked))) => Ok(()),
            Some(closed) => Ok(closed?),
        })
    })
}

/// Gives idle memory back until at most `keep` idle bytes remain, waiting for the work on it if need be.
/// `released`, which may be NULL, gets the bytes that went.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_trim(
    pool: couloir_pool,
    keep: u64,
    released: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_optional_out(released, || pool.with(|pool| Ok(pool.trim(keep)?)))
}

/// Starts a thread that gives a host pool's memory back once it has gone unused for `delay_ms`, or for half of that. It
/// ends with the pool, or before the next such call returns. A delay of over a year starts none. A forked child must start
/// its own.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_decay_in_background(pool: couloir_pool, delay_ms: u64) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.decay_in_background(Duration::from_millis(delay_ms))?)))
}

/// The limit of the pool's budget, or 0 if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_limit(
    pool: couloir_pool,
    limit: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(limit, || pool.visit(|pool| pool.budget().limit().unwrap_or(0)))
}

/// Changes the limit of the pool's budget; 0 removes it. Idle memory above it goes back, which waits for its work.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_set_limit(pool: couloir_pool, limit: u64) -> couloir_status {
    call(|| pool.visit(|pool| pool.budget().set_limit(unless_zero(limit))))
}

/// Waits for all queued work, then gives every page back to the device and keeps the addresses. Blocks can still
/// be freed, but nothing may touch them until `couloir_pool_resume`.
///
/// It is refused during a capture, while a block is pinned, and on a backend without virtual memory.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_suspend(pool: couloir_pool, contents: couloir_contents) -> couloir_status {
    call(|| {
        let contents = match contents {
            COULOIR_CONTENTS_DISCARD => Contents::Discard,
            COULOIR_CONTENTS_SAVE => Contents::Save,
            other => return Err(Failed::invalid(format_args!("{other} is not a couloir_contents"))),
        };
        pool.with(|pool| Ok(pool.suspend(contents)?))
    })
}

/// Like `couloir_pool_suspend` with `COULOIR_CONTENTS_SAVE`, but the blocks that start at the `count` addresses in
/// `discarded` may lose their bytes. Other addresses there are ignored.
///
/// # Safety
///
/// `discarded` has `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_suspend_discarding(
    pool: couloir_pool,
    discarded: *const *const c_void,
    count: usize,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the items.
        let discarded = unsafe { items(discarded, count) }?.iter().copied().map(address);
        pool.with(|pool| Ok(pool.suspend_discarding(discarded)?))
    })
}

/// Puts pages behind every block again, at the same addresses. After a failure the pool is still suspended, with
/// all that was saved, and the call can be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_resume(pool: couloir_pool) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.resume()?)))
}

/// With true, takes the host memory for saving the present contents now, and from then on keeps it between suspends,
/// since pinning memory can take far longer than copying to it. With false, the default, each resume gives it back.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_keep_backup(pool: couloir_pool, keep: bool) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.keep_backup(keep)?)))
}

/// Whether the pool has given its pages back.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_is_suspended(
    pool: couloir_pool,
    suspended: Option<&mut MaybeUninit<bool>>,
) -> couloir_status {
    call_with_out(suspended, || pool.visit(|pool| pool.is_suspended()))
}
