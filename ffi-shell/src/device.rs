//! One device, with all of this process's pools on it.

use core::ffi::c_char;
use core::mem::MaybeUninit;

use couloir::{Device, Refusal};

use crate::argument::{path, unless_zero, write_versioned};
use crate::call::{Failed, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::stats::couloir_stats;
use crate::status::couloir_status;

/// One accelerator, as this process uses it, whichever call opened a pool there. Its pools share one limit, take each other's
/// idle memory when the device is short, and all keep from waiting during a capture.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_device {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_device, Device, "device", Device);

/// A new handle to the device that `pool` is on. A pool of the host, or on a backend of your own, gives
/// `COULOIR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_device(
    pool: couloir_pool,
    device: Option<&mut MaybeUninit<couloir_device>>,
) -> couloir_status {
    call_with_out(device, || {
        let device = pool.visit(|pool| pool.device().cloned())?;
        couloir_device::create(device.ok_or(Refusal::Unsupported("this pool is on no device"))?)
    })
}

/// The counters of all its pools, added up. The blocks of a pool that is asleep are left out. The peaks of live and block
/// bytes are the sums of the pools' own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_device_stats(
    device: couloir_device,
    stats: *mut couloir_stats,
) -> couloir_status {
    // SAFETY: the caller passes a struct as long as it says.
    call(|| unsafe { write_versioned(stats, device.visit(Device::stats)?.into()) })
}

/// Lowers each peak of its pools, and its own, to the present value.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_device_reset_peaks(device: couloir_device) -> couloir_status {
    call(|| device.visit(|device| device.budget().reset_peaks()))
}

/// The most that its pools may hold together, or 0 for no limit. It starts as `COULOIR_LIMIT`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_device_limit(
    device: couloir_device,
    limit: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(limit, || device.visit(|device| device.budget().limit().unwrap_or(0)))
}

/// Changes that limit; 0 removes it. The pools give back the idle memory that they hold above it. Unless the call `waits`,
/// memory whose work is unfinished goes back only at later requests.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_device_set_limit(
    device: couloir_device,
    limit: u64,
    waits: bool,
) -> couloir_status {
    let set = if waits { couloir::Budget::set_limit } else { couloir::Budget::set_limit_without_waiting };
    call(|| device.visit(|device| set(device.budget(), unless_zero(limit))))
}

/// Whether one of its pools has been told of a capture that has not ended.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_device_is_capturing(
    device: couloir_device,
    is_capturing: Option<&mut MaybeUninit<bool>>,
) -> couloir_status {
    call_with_out(is_capturing, || device.visit(Device::is_capturing))
}

/// Like `couloir_pool_write_snapshot`, for all its pools.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_device_write_snapshot(
    device: couloir_device,
    file: *const c_char,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller passes a C string.
        let file = unsafe { path(file) }.ok_or_else(|| Failed::null("file"))?;
        device.with(|device| Ok(device.write_snapshot(file)?))
    })
}

/// Destroys the handle, and nothing else.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_device_destroy(device: couloir_device) -> couloir_status {
    call(|| device.destroy())
}
