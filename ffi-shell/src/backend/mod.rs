//! A backend supplied as C callbacks.

mod driver;

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;

use couloir::backend::MemoryKind;
use couloir::{Pool, Range};

use self::driver::Callbacks;
use crate::argument::{Versioned, address, read_versioned};
use crate::call::{Failed, call, call_with_out};
use crate::config::{couloir_config, read_config};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::status::couloir_status;
use crate::streams::couloir_stream;

/// How a backend supplies memory.
pub type couloir_memory_kind = u32;

/// The caller adds ranges with `couloir_pool_add_range`.
pub const COULOIR_MEMORY_KIND_FIXED: couloir_memory_kind = 1;
/// Plain allocations, each given back whole.
pub const COULOIR_MEMORY_KIND_SEGMENTS: couloir_memory_kind = 2;
/// Pages behind reserved addresses. Only this kind can undo fragmentation, and be suspended.
pub const COULOIR_MEMORY_KIND_PAGES: couloir_memory_kind = 3;

pub(crate) fn kind_to_c(kind: MemoryKind) -> couloir_memory_kind {
    match kind {
        MemoryKind::Fixed => COULOIR_MEMORY_KIND_FIXED,
        MemoryKind::Segments => COULOIR_MEMORY_KIND_SEGMENTS,
        _ => COULOIR_MEMORY_KIND_PAGES,
    }
}

/// Any device, as callbacks. Set those of your `kind`, and leave the rest NULL.
///
/// Each gets `user` first, and returns 0, a `COULOIR_FAULT_` value, or an error code of its own, which the pool's
/// caller sees as `COULOIR_DRIVER_ERROR`. One that fails must have changed nothing. No address may be NULL.
///
/// The pool holds no lock during a callback. So callbacks may block, may call couloir, even on the same pool, and
/// may run on several threads at once, though never on the same addresses or fence. They must not throw or
/// `longjmp`. The pool gives memory back only after it has seen the work on it finish.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_backend {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Passed to every callback. It must stay valid until `destroy` is called.
    pub user: *mut c_void,
    /// A short name for reports, which is copied. Default: "callbacks".
    pub name: *const c_char,
    /// How memory is supplied.
    pub kind: couloir_memory_kind,
    /// The CPU can use the addresses as pointers, so even its own stream reuses a block only once the work on it
    /// has finished.
    pub is_host_memory: bool,
    /// Newly mapped pages read as zero.
    pub zeroed: bool,
    /// `map` and `unmap` take a run of pages, all or nothing. Otherwise, and always in a pool that stitches, they get
    /// one page a call.
    pub maps_runs: bool,
    /// The memory and the callbacks still work in a forked child.
    pub survives_fork: bool,
    /// Every block starts on, and takes, a multiple of this power of two. Default: 64.
    pub alignment: u64,
    /// Bytes that every block owns beyond its size.
    pub tail_padding: u64,
    /// The smallest page, or the unit of segment sizes: a power of two. Default: 2 MiB.
    pub page_size: u64,
    /// How many addresses to reserve at a time. Default: 64 GiB.
    pub reservation: u64,
    /// The most that one reservation or segment can be. Default: no limit.
    pub largest_region: u64,
    /// Segments: allocates `len` bytes.
    pub allocate_segment:
        Option<unsafe extern "C" fn(user: *mut c_void, len: u64, addr: *mut *mut c_void) -> i32>,
    /// Segments: frees one whole segment.
    pub free_segment: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, len: u64) -> i32>,
    /// Pages: reserves `len` addresses, starting on a multiple of `page_size`.
    pub reserve: Option<unsafe extern "C" fn(user: *mut c_void, len: u64, addr: *mut *mut c_void) -> i32>,
    /// Pages: releases one whole reservation, in which nothing is mapped.
    pub release: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, len: u64) -> i32>,
    /// Pages: puts memory behind reserved addresses.
    pub map: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, len: u64) -> i32>,
    /// Pages: gives the memory back to the device, and keeps the addresses.
    pub unmap: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, len: u64) -> i32>,
    /// Pages, optional: takes the memory from behind the page at `from` and puts it behind `to`; its contents do
    /// not matter. If it fails and cannot put the page back, it releases the page and sets `*source_lost`.
    pub move_page: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            from: *mut c_void,
            to: *mut c_void,
            len: u64,
            source_lost: *mut bool,
        ) -> i32,
    >,
    /// Fences: records one after the work queued on `stream` so far. Set `record`, `query` and `wait` together;
    /// without them the pool ignores streams.
    pub record: Option<
        unsafe extern "C" fn(user: *mut c_void, stream: *const couloir_stream, fence: *mut u64) -> i32,
    >,
    /// Fences: whether one has passed, without blocking.
    pub query: Option<unsafe extern "C" fn(user: *mut c_void, fence: u64, passed: *mut bool) -> i32>,
    /// Fences: blocks until one has passed or the time is over.
    pub wait: Option<
        unsafe extern "C" fn(user: *mut c_void, fence: u64, timeout_ms: u64, passed: *mut bool) -> i32,
    >,
    /// Must be NULL.
    pub reserved_2: Option<unsafe extern "C" fn()>,
    /// Fences, optional: the pool is done with one, which may not have passed.
    pub discard: Option<unsafe extern "C" fn(user: *mut c_void, fence: u64)>,
    /// Optional: waits for all the work queued so far, on streams that the pool was never told of too. It comes before a
    /// suspend or destroy, and before memory that any stream may have used goes to another owner or back to the backend.
    pub quiesce: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
    /// Optional: the device's free and total bytes, for headroom and error reports.
    pub memory_info:
        Option<unsafe extern "C" fn(user: *mut c_void, free_bytes: *mut u64, total_bytes: *mut u64) -> i32>,
    /// Optional, and not needed for host memory: copies from the device at once, without waiting for queued work.
    pub read: Option<
        unsafe extern "C" fn(user: *mut c_void, addr: *const c_void, bytes: *mut c_void, len: usize) -> i32,
    >,
    /// Likewise, to the device. Saving a suspended pool's contents needs both.
    pub write: Option<
        unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, bytes: *const c_void, len: usize) -> i32,
    >,
    /// Optional: the last callback, made once the pool and all that was made from it are destroyed. It is not
    /// made if opening the pool fails, nor in a forked child unless `survives_fork`.
    pub destroy: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Pages, optional: maps the one `page`, as it was given to `map`, at the reserved addresses from `to` as well.
    /// Set it together with `unalias`. The pool then stitches blocks from idle pages, and its pages have several
    /// lengths: the `len` of `map`, `unmap`, `move_page` and these two can be any multiple of `page_size`.
    ///
    /// Each byte is used through one address at a time, in stream order, and what is written through one address is
    /// never read through another. Different bytes of a page may be in use through different addresses at once, if
    /// they lie in different 4 KiB blocks. It may be called during a graph capture.
    pub alias:
        Option<unsafe extern "C" fn(user: *mut c_void, page: *mut c_void, to: *mut c_void, len: u64) -> i32>,
    /// Pages, optional: removes the one mapping that `alias` made at `addr`, and keeps the addresses. The page stays
    /// where else it is mapped, and may be in use there. The pool removes all of a page's aliases before it unmaps
    /// or moves the page.
    pub unalias: Option<unsafe extern "C" fn(user: *mut c_void, addr: *mut c_void, len: u64) -> i32>,
    /// Others allocate from this device too, so by default the pool leaves them a `headroom`. It needs
    /// `memory_info`.
    pub is_shared_device: bool,
    /// Must be zero.
    pub reserved: [u8; 7],
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_backend {}

/// Opens a pool on the caller's backend, which is copied. `config` may be NULL; its choice of backend, device and
/// libraries does not apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_with_backend(
    backend: *const couloir_backend,
    config: *const couloir_config,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        // SAFETY: the caller vouches for both structs, and for the callbacks.
        let (driver, config) = unsafe { (Callbacks::new(read_versioned(backend)?)?, read_config(config)?) };
        let opened = driver.opened();
        let pool = couloir_pool::owning(Pool::with_driver(driver, &config)?)?;
        opened.get_or_init(couloir::internal::Process::current);
        Ok(pool)
    })
}

/// Adds memory to a pool of `COULOIR_MEMORY_KIND_FIXED`. Nothing else may use it until the pool is destroyed. Blocks
/// never span two ranges. For offsets that start at 0, use a `couloir_placer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_add_range(
    pool: couloir_pool,
    addr: *mut c_void,
    len: u64,
) -> couloir_status {
    call(|| {
        if addr.is_null() {
            return Err(Failed::null("addr"));
        }
        // SAFETY: the caller gives the range up.
        pool.with(|pool| Ok(unsafe { pool.add_range(Range::new(address(addr), len)) }?))
    })
}
