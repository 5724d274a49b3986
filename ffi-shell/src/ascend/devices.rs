//! A pool on each device, apart from the process's allocator: what a framework's plug-in needs.

use core::ffi::c_char;
use core::mem::MaybeUninit;
use std::boxed::Box;
use std::sync::OnceLock;

use couloir::acl::{Ascend, MemoryType};

use crate::argument::{text, unless_zero};
use crate::call::{Outcome, call, call_with_out};
use crate::config::{couloir_config, read_config};
use crate::handle::{Handle, handle};
use crate::pool::{OpenPool, couloir_pool, trust_callers_streams};
use crate::status::couloir_status;

/// One pool of main memory for each Ascend device, all with the same settings. Each is opened on first use.
/// The devices in use get access to each other's pages, so that a framework's own copies between them work.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_devices {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

pub(crate) struct Devices {
    ascend: Ascend,
    handles: Box<[OnceLock<LentHandle>]>,
}

struct LentHandle(couloir_pool);

impl Drop for LentHandle {
    fn drop(&mut self) {
        let _only_from_inside_its_own_call = self.0.destroy();
    }
}

handle!(couloir_devices, Devices, "devices", Devices);

impl Devices {
    #[inline]
    fn pool(&self, device: u32) -> Outcome<couloir_pool> {
        if let Some(handle) = self.handles.get(device as usize).and_then(OnceLock::get) {
            return Ok(handle.0);
        }
        let new = LentHandle(couloir_pool::lent(self.ascend.pool(device, MemoryType::Hbm)?.clone())?);
        self.ascend.runtime().open_to_peers(device)?;
        Ok(self.handles[device as usize].get_or_init(|| new).0)
    }
}

/// Loads ACL, and opens no pool yet. The limit and headroom apply to each device. `config` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_devices_open(
    config: *const couloir_config,
    devices: Option<&mut MaybeUninit<couloir_devices>>,
) -> couloir_status {
    call_with_out(devices, || {
        // SAFETY: the caller vouches for the settings.
        let ascend = Ascend::new(&unsafe { read_config(config) }?)?;
        trust_callers_streams(&ascend);
        let handles = (0..ascend.runtime().device_count()).map(|_| OnceLock::new()).collect();
        couloir_devices::create(Devices { ascend, handles })
    })
}

/// The pool of `device`. The handle is the same each time, and belongs to `devices`: do not destroy it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_devices_pool(
    devices: couloir_devices,
    device: u32,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || devices.with(|devices| devices.pool(device)))
}

/// Like `couloir_devices_pool`, but gives the null handle for a pool that has not been opened.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_devices_pool_if_open(
    devices: couloir_devices,
    device: u32,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    let handle = |devices: &Devices| Some(devices.handles.get(device as usize)?.get()?.0);
    call_with_out(pool, || Ok(devices.visit(handle)?.unwrap_or_default()))
}

/// A new handle to another pool on `device`, as for `couloir_ascend_named_pool`. The pool closes once `devices` and all
/// such handles have been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_devices_named_pool(
    devices: couloir_devices,
    device: u32,
    name: *const c_char,
    pool: Option<&mut MaybeUninit<couloir_pool>>,
) -> couloir_status {
    call_with_out(pool, || {
        // SAFETY: the caller passes a C string.
        let name = unsafe { text(name, "name") }?;
        let open = |ascend: &Ascend| {
            let pool = ascend.named_pool(device, name)?;
            ascend.runtime().open_to_peers(device).map(|()| pool)
        };
        couloir_pool::viewing(devices.with(|devices| Ok(open(&devices.ascend)?))?)
    })
}

/// Changes the limit of every device, whether or not its pool is open; 0 removes it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_devices_set_limit(devices: couloir_devices, limit: u64) -> couloir_status {
    call(|| {
        devices.with(|Devices { ascend, handles }| {
            (0..handles.len() as u32).try_for_each(|device| {
                Ok(ascend.budget(device).map(|budget| budget.set_limit(unless_zero(limit)))?)
            })
        })
    })
}

/// Destroys each pool as `couloir_pool_destroy` would, and then the handle. After a failure the pools that are left
/// still work, and the call can be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_devices_destroy(devices: couloir_devices) -> couloir_status {
    call(|| {
        devices.destroy_after(|devices| {
            devices
                .handles
                .iter()
                .filter_map(OnceLock::get)
                .try_for_each(|pool| pool.0.with(OpenPool::close_here))
        })
    })
}
