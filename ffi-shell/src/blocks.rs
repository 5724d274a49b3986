//! A pool's blocks, which C knows by their address.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::slice;

use couloir::{After, Pin, Range, Request};

use crate::argument::{Versioned, address, buffer, pointer, read_versioned};
use crate::call::{Failed, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::couloir_status;
use crate::streams::{couloir_private_set, couloir_stream};

/// A block, a mapping or another run of addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_range {
    /// Where it starts.
    pub addr: *mut c_void,
    /// How long it is. For a pool's block, the bytes that were asked for, unless a call says otherwise.
    pub len: u64,
}

impl From<Range> for couloir_range {
    fn from(range: Range) -> Self {
        Self { addr: pointer(range.addr), len: range.len }
    }
}

/// All that can be said of a block to allocate.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_request {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// As for `couloir_pool_allocate`.
    pub size: u64,
    /// Likewise.
    pub align: u64,
    /// Likewise.
    pub stream: *const couloir_stream,
    /// Unless it is null, the block comes from this set, whether or not its stream is being captured. Once it is freed,
    /// only that set gets its memory.
    pub set: couloir_private_set,
    /// Unless it is NULL, the block starts here, or the call gives `COULOIR_NO_ROOM`. It waits for earlier owners' work if
    /// it must. A set keeps its addresses, so this can bring back any block that the set once had.
    pub at: *mut c_void,
    /// Whether the block gets new pages, or a new segment, that no other block will ever have, so that a process that it
    /// is exported to sees nothing else. Each such block costs driver calls, and it cannot be in a set.
    pub own_pages: bool,
    /// For a block with no stream: it gets memory whose work has finished, so that any stream may use it at once. You name
    /// each stream that does to `couloir_pool_use_on`, and its free comes after those alone.
    pub declared: bool,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u8; 6],
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_request {}

/// Keeps a block allocated and backed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_pin {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_pin, Pin, "pin", Pin);

#[inline]
pub(crate) fn request(size: u64, align: u64, stream: Option<&couloir_stream>) -> Request {
    Request::new(size).align(align.max(1)).on(stream.map(couloir_stream::id))
}

/// Allocates `size` bytes, which is at least 1, with arbitrary contents. `align` is a power of two, or 0 for the
/// backend's alignment.
///
/// Work queued on `stream` may use the block at once, and anybody else only after that stream's earlier work.
///
/// On a device, a block with a NULL `stream` may be used on any. Once it is freed, the next request with no stream can
/// have it at once, as in GraphEngine, so order your streams among themselves. Anything else gets it only after the pool has
/// waited for the whole device, or after `couloir_pool_free_after` with no stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_allocate(
    pool: couloir_pool,
    size: u64,
    align: u64,
    stream: Option<&couloir_stream>,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || pool.with(|pool| Ok(pointer(pool.allocate(request(size, align, stream))?))))
}

/// Like `couloir_pool_allocate`, with every option. The `len` of `block` includes its padding and rounding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_allocate_with(
    pool: couloir_pool,
    options: *const couloir_request,
    block: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(block, || {
        // SAFETY: the caller passes a struct as long as it says.
        let couloir_request { size, align, stream, set, at, own_pages, declared, .. } =
            unsafe { read_versioned(options) }?;
        let set = (set.id != 0).then(|| set.with(|set| set.in_pool(pool))).transpose()?;
        // SAFETY: the caller passes a stream or null.
        let anywhere = request(size, align, unsafe { stream.as_ref() }).in_set(set).own_pages(own_pages);
        if declared && !stream.is_null() {
            return Err(Failed::invalid("a request with `declared` has no stream of its own"));
        }
        let anywhere = if declared { anywhere.declared() } else { anywhere };
        let request = if at.is_null() { anywhere } else { anywhere.at(address(at)) };
        pool.with(|pool| Ok(pool.allocate_range(request)?.into()))
    })
}

/// Allocates host memory that reads as zero, without touching fresh pages. `COULOIR_UNSUPPORTED` on a device.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_allocate_zeroed(
    pool: couloir_pool,
    size: u64,
    align: u64,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || pool.with(|pool| Ok(pointer(pool.allocate_zeroed(request(size, align, None))?))))
}

#[inline(always)]
fn free(pool: couloir_pool, addr: *mut c_void, after: impl FnOnce() -> After) -> couloir_status {
    call(|| {
        pool.with(|pool| if addr.is_null() { Ok(()) } else { Ok(pool.free_after(address(addr), after())?) })
    })
}

/// Frees the block that starts at `addr`, after the work queued so far on the stream that it was allocated on. It
/// does not wait. A NULL `addr` does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_free(pool: couloir_pool, addr: *mut c_void) -> couloir_status {
    free(pool, addr, || After::OwnStream)
}

/// Frees a block after the work queued so far on `stream`, which the caller has ordered after its other work on
/// the block. A NULL `stream` says that this work is done. Streams named in `couloir_pool_use_on` still count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_free_after(
    pool: couloir_pool,
    addr: *mut c_void,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    free(pool, addr, || couloir_stream::after(stream))
}

/// Changes the size of the block that starts at `addr` and keeps its address and contents, or gives
/// `COULOIR_NO_ROOM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_resize(
    pool: couloir_pool,
    addr: *mut c_void,
    size: u64,
) -> couloir_status {
    call(|| pool.with(|pool| Ok(pool.resize(address(addr), size)?)))
}

/// Whether `addr` lies in memory or addresses that the pool holds, allocated or not.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_owns(
    pool: couloir_pool,
    addr: *const c_void,
    owns: Option<&mut MaybeUninit<bool>>,
) -> couloir_status {
    call_with_out(owns, || pool.visit(|pool| pool.owns(address(addr))))
}

/// The live block around `addr`: in O(1) for its first address, and otherwise O(log n).
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_block_containing(
    pool: couloir_pool,
    addr: *const c_void,
    block: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(block, || {
        let info = pool.with(|pool| Ok(pool.block_containing(address(addr))?))?;
        Ok(couloir_range { addr: pointer(info.block.addr()), len: info.size })
    })
}

/// Waits for the work on the block around `addr`, then copies `len` bytes from there to the host's `bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_read(
    pool: couloir_pool,
    addr: *const c_void,
    bytes: *mut c_void,
    len: usize,
) -> couloir_status {
    call(|| {
        let start = buffer(bytes, len)?;
        // SAFETY: the caller lends `len` bytes, and keeps writers away from the source.
        pool.with(|pool| Ok(unsafe { pool.read(address(addr), slice::from_raw_parts_mut(start, len)) }?))
    })
}

/// Waits for the work on the block around `addr`, then copies `len` bytes there from the host's `bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_write(
    pool: couloir_pool,
    addr: *mut c_void,
    bytes: *const c_void,
    len: usize,
) -> couloir_status {
    call(|| {
        let start = buffer(bytes, len)?;
        // SAFETY: the caller lends `len` bytes, and keeps others away from the destination.
        pool.with(|pool| Ok(unsafe { pool.write(address(addr), slice::from_raw_parts(start, len)) }?))
    })
}

/// Keeps the block around `addr` from being freed or resized, and the pool from being suspended or destroyed,
/// until the pin is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_pin(
    pool: couloir_pool,
    addr: *const c_void,
    pin: Option<&mut MaybeUninit<couloir_pin>>,
) -> couloir_status {
    call_with_out(pin, || couloir_pin::create(pool.with(|pool| Ok(pool.pin(address(addr))?))?))
}

/// Removes a pin.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pin_destroy(pin: couloir_pin) -> couloir_status {
    call(|| pin.destroy())
}
