//! What an embedder plugs into a manager: hooks with a source of memory, and a transport.

use core::ffi::c_void;
use std::sync::Arc;
use std::vec::Vec;

use couloir::manager::{Allocator, AllocatorManager, Error, MemType, Region, Transport};
use couloir::{DriverError, Refusal};

use super::{couloir_manager, couloir_rt_mem_type};
use crate::argument::{Versioned, address, pointer, read_versioned, unless_zero};
use crate::call::{Failed, call};
use crate::config::COULOIR_ANY_DEVICE;
use crate::config::bad_config;
use crate::handle::Handle;
use crate::status::couloir_status;

/// An embedder's hooks into a manager's life, and its own source of memory. Each may be NULL. They run on any
/// thread and must not throw; one that calls back to initialize, finalize or open something gets `COULOIR_BUSY`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_allocator_manager {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Passed to the hooks. It must stay valid until they are replaced and the manager has been finalized.
    pub user: *mut c_void,
    /// Called before `count` types can be used. Anything but 0 fails the call that caused it.
    pub initialize: Option<
        unsafe extern "C" fn(user: *mut c_void, types: *const couloir_rt_mem_type, count: usize) -> i32,
    >,
    /// Called once for each type and device, when it is first used. Its blocks are then cut from the segments of the
    /// allocator that this returns; NULL leaves them on the driver.
    pub create_allocator: Option<
        unsafe extern "C" fn(user: *mut c_void, device: u32, memory: couloir_rt_mem_type) -> *mut c_void,
    >,
    /// Needed with `create_allocator`: a segment of that device and type, or NULL if there is no room.
    pub allocate_segment: Option<unsafe extern "C" fn(allocator: *mut c_void, size: u64) -> *mut c_void>,
    /// Needed with `create_allocator`: takes back a segment whose work has finished.
    pub free_segment: Option<unsafe extern "C" fn(allocator: *mut c_void, addr: *mut c_void, size: u64)>,
    /// Optional with `create_allocator`: the manager is done with that allocator.
    pub destroy_allocator: Option<unsafe extern "C" fn(allocator: *mut c_void)>,
    /// Called after a device's idle memory has gone back.
    pub release_resource: Option<unsafe extern "C" fn(user: *mut c_void, device: u32)>,
    /// Called last, when the manager is finalized.
    pub finalize: Option<unsafe extern "C" fn(user: *mut c_void)>,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_allocator_manager {}

/// Memory that is opened to remote peers.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct couloir_region {
    /// Where it starts.
    pub addr: *mut c_void,
    /// How long it is.
    pub len: u64,
    /// Its device, or `COULOIR_ANY_DEVICE` if the CPU can use the addresses as pointers.
    pub device: i32,
}

/// A network library that gives remote peers access to memory. Its callbacks return 0 or a code of their own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_transport {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Passed to the callbacks. It must stay valid until they are replaced and the manager has been finalized.
    pub user: *mut c_void,
    /// Registers all of the regions, or none.
    pub register_regions:
        Option<unsafe extern "C" fn(user: *mut c_void, regions: *const couloir_region, count: usize) -> i32>,
    /// Optional: ends all remote access to the regions of one `register_regions` call. Unless it succeeds, the
    /// manager never frees them.
    pub deregister_regions:
        Option<unsafe extern "C" fn(user: *mut c_void, regions: *const couloir_region, count: usize) -> i32>,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_transport {}

/// A table of callbacks that its maker has vouched for.
struct Vouched<T>(T);

// SAFETY: the header requires that the callbacks can be made from any thread.
unsafe impl<T> Send for Vouched<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Vouched<T> {}

fn succeeded(name: &'static str, code: i32) -> Result<(), DriverError> {
    if code == 0 { Ok(()) } else { Err(DriverError::new(name, code.into(), "")) }
}

impl AllocatorManager for Vouched<couloir_allocator_manager> {
    fn initialize(&self, types: &[MemType]) -> Result<(), DriverError> {
        let types: Vec<_> = types.iter().map(|memory| memory.0).collect();
        // SAFETY: the table is vouched for, and the list outlives the call.
        let code =
            self.0.initialize.map_or(0, |hook| unsafe { hook(self.0.user, types.as_ptr(), types.len()) });
        succeeded("the initialize hook", code)
    }

    fn create_allocator(&self, device: u32, memory: MemType) -> Option<Arc<dyn Allocator>> {
        // SAFETY: the table is vouched for.
        let allocator = unsafe { self.0.create_allocator?(self.0.user, device, memory.0) };
        (!allocator.is_null()).then(|| {
            Arc::new(Segments(Vouched(couloir_allocator_manager { user: allocator, ..self.0 }))) as _
        })
    }

    fn release_resource(&self, device: u32) {
        // SAFETY: the table is vouched for.
        self.0.release_resource.inspect(|hook| unsafe { hook(self.0.user, device) });
    }

    fn finalize(&self) {
        // SAFETY: the table is vouched for.
        self.0.finalize.inspect(|hook| unsafe { hook(self.0.user) });
    }
}

/// The table, with an allocator as its `user`.
struct Segments(Vouched<couloir_allocator_manager>);

// SAFETY: whoever made the table vouches for the segments.
unsafe impl Allocator for Segments {
    fn malloc(&self, size: u64) -> Option<u64> {
        let table = &self.0.0;
        // SAFETY: the table is vouched for.
        unless_zero(address(unsafe { table.allocate_segment?(table.user, size) }))
    }

    unsafe fn free(&self, addr: u64, size: u64) {
        let table = &self.0.0;
        // SAFETY: the table is vouched for, and the segment is this allocator's.
        table.free_segment.inspect(|free| unsafe { free(table.user, pointer(addr), size) });
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        // SAFETY: the table is vouched for, and no other call on the allocator follows.
        self.0.0.destroy_allocator.inspect(|destroy| unsafe { destroy(self.0.0.user) });
    }
}

impl Vouched<couloir_transport> {
    fn pass(
        &self,
        name: &'static str,
        callback: Option<unsafe extern "C" fn(*mut c_void, *const couloir_region, usize) -> i32>,
        regions: &[Region],
    ) -> Result<(), Error> {
        let callback = callback.ok_or(Refusal::Unsupported("the transport cannot deregister memory"))?;
        let to_c = |region: &Region| couloir_region {
            addr: pointer(region.range.addr),
            len: region.range.len,
            device: region.device.map_or(COULOIR_ANY_DEVICE, u32::cast_signed),
        };
        let regions: Vec<_> = regions.iter().map(to_c).collect();
        // SAFETY: the table is vouched for, and the list outlives the call.
        succeeded(name, unsafe { callback(self.0.user, regions.as_ptr(), regions.len()) })
            .map_err(Error::Transport)
    }
}

impl Transport for Vouched<couloir_transport> {
    unsafe fn register(&self, regions: &[Region]) -> Result<(), Error> {
        self.pass("register_regions", self.0.register_regions, regions)
    }

    fn deregister(&self, regions: &[Region]) -> Result<(), Error> {
        self.pass("deregister_regions", self.0.deregister_regions, regions)
    }
}

/// Registers a copy of `hooks` in place of any others; NULL clears them. If the manager is initialized they are told
/// so now, and supply only the types and devices that have not been used yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_register_allocator_manager(
    manager: couloir_manager,
    hooks: *const couloir_allocator_manager,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the table.
        let hooks = (!hooks.is_null()).then(|| unsafe { read_versioned(hooks) }).transpose()?;
        if let Some(hooks @ couloir_allocator_manager { create_allocator: Some(_), .. }) = hooks
            && (hooks.allocate_segment.is_none() || hooks.free_segment.is_none())
        {
            return Err(bad_config("create_allocator needs allocate_segment and free_segment"));
        }
        manager.with(|manager| {
            Ok(manager.register_allocator_manager(hooks.map(|hooks| Arc::new(Vouched(hooks)) as _))?)
        })
    })
}

/// Makes a copy of `transport` that of later registrations. NULL, the default, is HCCL's
/// `HcomRegRemoteAccessMem`, which gives `COULOIR_UNSUPPORTED` from the 910B on, where it registers nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_manager_set_transport(
    manager: couloir_manager,
    transport: *const couloir_transport,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller vouches for the table.
        let transport = (!transport.is_null()).then(|| unsafe { read_versioned(transport) }).transpose()?;
        if transport.is_some_and(|transport| transport.register_regions.is_none()) {
            return Err(Failed::null("register_regions"));
        }
        manager.visit(|manager| {
            manager.set_transport(transport.map(|transport| Arc::new(Vouched(transport)) as _))
        })
    })
}
