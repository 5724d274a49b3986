//! torch_npu's two pluggable-allocator symbols, for use with no shim, and its format for shared tensors.
//!
//! torch_npu holds launches back on the host, so with no shim no fence can be trusted, and its streams are isolated.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use std::sync::OnceLock;

use couloir::acl::{Ascend, MemoryType};
use couloir::{Config, Pool, Range, Request, Stream};

use super::complain_unless_ok;
use crate::argument::{address, bytes, pointer};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::sharing::{couloir_export, couloir_import};
use crate::status::couloir_status;

/// Not the process's shared allocator, whose other users need their fences.
static ASCEND: OnceLock<Ascend> = OnceLock::new();

fn pool_of(device: c_int) -> Outcome<&'static Pool> {
    let device =
        u32::try_from(device).map_err(|_| Failed::invalid(format_args!("{device} is not a device")))?;
    let ascend = match ASCEND.get() {
        Some(ascend) => ascend,
        None => {
            let mut config = Config::default();
            config.isolate_streams = true;
            Ascend::new(&config).map(|new| ASCEND.get_or_init(|| new))?
        }
    };
    let pool = ascend.pool(device, MemoryType::Hbm)?;
    ascend.runtime().open_to_peers(device)?;
    Ok(pool)
}

/// The `alloc_fn` of a torch_npu `NPUPluggableAllocator`, for where the Python package's shim cannot be built. It
/// adds the 32 bytes that kernels may touch past a tensor, and reads its settings from the environment.
///
/// It cannot see torch_npu's launch queue, so it never moves or unmaps a page, and a freed block goes only to the
/// stream that it came from. `Tensor.record_stream` does not reach it. A `size` of 0 gives NULL; so does a failure,
/// which is also printed on standard error, since torch_npu does not check.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    let (stream, mut addr) = (Stream::new(address(stream)), 0);
    let allocate = || {
        addr = pool_of(device)?.allocate(Request::new(size as u64).on(stream))?;
        Ok(())
    };
    if size > 0 {
        complain_unless_ok("torch_npu", call(allocate));
    }
    pointer(addr)
}

/// The `free_fn` that goes with `couloir_torch_npu_alloc`. It has four arguments, though torch_npu's documentation
/// shows three. A NULL `addr` does nothing, and a bad one is reported on standard error.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_free(addr: *mut c_void, size: usize, device: c_int, stream: *mut c_void) {
    // The pool remembers both.
    let _ = (size, stream);
    if !addr.is_null() {
        complain_unless_ok("torch_npu", call(|| Ok(pool_of(device)?.free(address(addr))?)));
    }
}

/// A handle to the pool behind `couloir_torch_npu_alloc` on a device, for its statistics, limit and recording.
/// Destroying the handle leaves the pool open.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_pool(
    device: c_int,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || couloir_pool::viewing(pool_of(device)?.clone()))
}

/// For the Python package's shim: like `couloir_pool_export` to any process, in torch_npu's format if that can hold it.
/// `offset` gets the place of `addr` in what an import gives.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_export(
    pool: couloir_pool,
    addr: *const c_void,
    len: u64,
    offset: Option<&mut MaybeUninit<u64>>,
    exported: Option<&mut MaybeUninit<couloir_export>>,
) -> couloir_status {
    call_with_out(exported, || {
        let offset = offset.ok_or_else(|| Failed::null("offset"))?.write(0);
        let export;
        (export, *offset) =
            pool.with(|pool| Ok(pool.export_for_torch_npu(Range::new(address(addr), len))?))?;
        couloir_export::create(export)
    })
}

/// For that shim too: like `couloir_pool_import`, and also takes torch_npu's format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_import(
    pool: couloir_pool,
    data: *const c_void,
    len: usize,
    imported: Option<&mut MaybeUninit<couloir_import>>,
) -> couloir_status {
    call_with_out(imported, || {
        // SAFETY: the caller lends the bytes.
        let data = unsafe { bytes(data.cast(), len) }?;
        pool.with(|pool| couloir_import::create(pool.import_from_torch_npu(data)?))
    })
}
