//! torch_npu's two pluggable-allocator symbols, for use with no shim.
//!
//! torch_npu holds launches back on the host, so no fence of ours can be trusted. So its streams are isolated.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use std::sync::OnceLock;

use couloir::acl::{Ascend, MemoryType};
use couloir::{Config, Pool, Request, Stream};

use super::complain_unless_ok;
use crate::argument::{address, pointer};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::pool::couloir_pool;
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
