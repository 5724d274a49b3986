//! Streams, and graph capture.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir::{After, Error, Pool, PrivateSet, Refusal, Stream};

use crate::argument::{address, pointer};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::couloir_status;

/// A queue of device work, which stays the caller's. A pool learns of it when a call first names it, and may record
/// fences on it from any thread until `couloir_pool_retire_stream`. The host backend ignores streams.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_stream {
    /// The driver's handle, such as an `aclrtStream`. NULL is the context's default stream.
    pub handle: *mut c_void,
    /// The `aclrtContext` that owns the stream, or NULL for the default context of the pool's device.
    pub context: *mut c_void,
}

impl couloir_stream {
    #[inline]
    pub(crate) fn id(&self) -> Stream {
        Stream { handle: address(self.handle), context: address(self.context) }
    }

    /// No stream says that the work is done.
    #[inline]
    pub(crate) fn after(stream: Option<&Self>) -> After {
        stream.map_or(After::Nothing, |stream| After::Stream(stream.id()))
    }

    pub(crate) fn required(stream: Option<&Self>) -> Outcome<Stream> {
        stream.map(Self::id).ok_or_else(|| Failed::null("stream"))
    }
}

impl From<Stream> for couloir_stream {
    fn from(stream: Stream) -> Self {
        Self { handle: pointer(stream.handle), context: pointer(stream.context) }
    }
}

/// The memory that one or more captured graphs use, freed temporaries included. It works only with the pool
/// handle that made it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_private_set {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

/// A set's own number means something only in its pool, so the handle remembers which that is.
pub(crate) struct SetOfPool {
    pub(crate) set: PrivateSet,
    made_through: couloir_pool,
    pub(crate) pool: Pool,
}

handle!(couloir_private_set, PrivateSet, "private set", SetOfPool);

impl SetOfPool {
    pub(crate) fn in_pool(&self, pool: couloir_pool) -> Outcome<PrivateSet> {
        if self.made_through.id == pool.id { Ok(self.set) } else { Err(Refusal::UnknownSet.into()) }
    }
}

fn on_stream(
    pool: couloir_pool,
    stream: Option<&couloir_stream>,
    body: impl FnOnce(&Pool, Stream) -> couloir::Result<()>,
) -> couloir_status {
    call(|| pool.with(|pool| Ok(body(pool, couloir_stream::required(stream)?)?)))
}

/// Says that the block around `addr` is also used on `stream`. Its free then comes after the work queued there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_use_on(
    pool: couloir_pool,
    addr: *const c_void,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    on_stream(pool, stream, |pool, stream| pool.use_on(address(addr), stream))
}

/// Like `couloir_pool_use_on`, for a stream that only reads the block. A queued copy from the block then does not wait for
/// that stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_read_on(
    pool: couloir_pool,
    addr: *const c_void,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    on_stream(pool, stream, |pool, stream| pool.read_on(address(addr), stream))
}

/// Withdraws a use of the block that starts at `addr` by `stream`, once `waiter` has been made to wait for all of that
/// stream's work on it. If `waiter` is the block's own stream, it can then reuse the block as soon as that is freed.
///
/// The block may have been freed already, but no other may have been allocated at `addr` since. Where there is no such
/// use, nothing happens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_withdraw_use(
    pool: couloir_pool,
    addr: *const c_void,
    stream: Option<&couloir_stream>,
    waiter: Option<&couloir_stream>,
) -> couloir_status {
    call(|| {
        let (stream, waiter) =
            (couloir_stream::required(stream)?, waiter.ok_or_else(|| Failed::null("waiter"))?.id());
        // SAFETY: the caller vouches for the order of the streams.
        pool.with(|pool| Ok(unsafe { pool.withdraw_use(address(addr), stream, waiter) }?))
    })
}

/// Tells the pool that all the work queued on `stream` so far has finished, which saves it a fence. That must be
/// true, also of work queued before a free that another thread makes during this call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_stream_finished(
    pool: couloir_pool,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    on_stream(pool, stream, |pool, stream| {
        // SAFETY: the caller vouches that it has.
        unsafe { pool.stream_finished(stream) };
        Ok(())
    })
}

/// Like `couloir_pool_stream_finished`, for every stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_all_streams_finished(pool: couloir_pool) -> couloir_status {
    // SAFETY: the caller vouches that they have.
    call(|| pool.visit(|pool| unsafe { pool.all_streams_finished() }))
}

/// Begins a grace period, ahead of a wait of your own for all the work of the device, and gives its number for
/// `couloir_pool_grace_ended`. Other threads may go on meanwhile. One that never ends does no harm.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_grace_begins(
    pool: couloir_pool,
    grace: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(grace, || pool.visit(|pool| pool.grace_begins()))
}

/// Tells the pool that all the work queued before `grace` began has finished, on every stream of the device. What had been
/// freed by then with no stream, or with `undeclared_uses`, can now serve anybody.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_grace_ended(pool: couloir_pool, grace: u64) -> couloir_status {
    // SAFETY: the caller vouches that it has.
    call(|| Ok(pool.visit(|pool| unsafe { pool.grace_ended(grace) })??))
}

/// Waits for the work queued on `stream`, then forgets it. Call this before destroying a stream that the pool has
/// been told of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_retire_stream(
    pool: couloir_pool,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    // SAFETY: the caller is about to destroy the stream, so it queues nothing more there.
    on_stream(pool, stream, |pool, stream| unsafe { pool.retire_stream(stream) })
}

/// Makes an empty private set for graph captures. Graphs may share one if they never run at the same time.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_create_private_set(
    pool: couloir_pool,
    set: Option<&mut MaybeUninit<couloir_private_set>>,
) -> couloir_status {
    call_with_out(set, || {
        let open = pool.visit(|open| Pool::clone(open))?;
        couloir_private_set::create(SetOfPool {
            set: open.create_private_set()?,
            made_through: pool,
            pool: open,
        })
    })
}

/// From now on allocations on `stream` come from `set`, and nothing outside a capture into that set gets their
/// memory, even once they are freed. Call it before the driver's capture begins, and for each stream that joins.
///
/// Until every capture has ended the pool makes no wait, query or unmap, so it cannot move pages. One that
/// stitches can still use its idle pages; trim any other first if memory is short.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_begin_capture(
    pool: couloir_pool,
    stream: Option<&couloir_stream>,
    set: couloir_private_set,
) -> couloir_status {
    call(|| {
        let set = set.with(|set| set.in_pool(pool))?;
        pool.with(|pool| Ok(pool.begin_capture(couloir_stream::required(stream)?, set)?))
    })
}

/// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_end_capture(
    pool: couloir_pool,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    on_stream(pool, stream, Pool::end_capture)
}

/// Tells the pool that a capture is about to begin, for a caller that names each block's set itself, in a
/// `couloir_request`. It is otherwise like `couloir_pool_begin_capture`. Calls count, and a suspended pool takes them too.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_capture_begins(pool: couloir_pool) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.capture_begins()?)))
}

/// Undoes one `couloir_pool_capture_begins`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_capture_ended(pool: couloir_pool) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.capture_ended()?)))
}

/// The number by which a `couloir_extent` names the set. It is never 0.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_private_set_number(
    set: couloir_private_set,
    number: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(number, || set.visit(|owned| owned.set.number()))
}

/// Gives a set's memory to the rest of its pool, once its graphs will never be launched again, and destroys the
/// handle. It does not wait, so the memory comes free at the next grace period: at a trim, when memory runs short, or at
/// `couloir_pool_all_streams_finished`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_private_set_destroy(set: couloir_private_set) -> couloir_status {
    call(|| {
        set.destroy_after(|owned| match owned.pool.release_private_set(owned.set) {
            // A set that outlives its pool has nothing left to give.
            Err(Error::Refused(Refusal::Closed | Refusal::Forked)) => Ok(()),
            released => Ok(released?),
        })
    })
}
