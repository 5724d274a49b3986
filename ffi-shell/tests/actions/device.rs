//! A small device of addresses alone, as C callbacks. It checks how it is called, and fails when told to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::without_provenance_mut;

use couloir_ffi::backend::{COULOIR_FAULT_EXHAUSTED, COULOIR_MEMORY_KIND_PAGES, couloir_backend};
use couloir_ffi::streams::couloir_stream;

pub(crate) const PAGE: u64 = 4096;
const CAPACITY: usize = 96;

/// Shared by all the pools of a run.
#[derive(Default)]
pub(crate) struct Device {
    pub(crate) mapped: BTreeSet<u64>,
    pub(crate) reservations: BTreeSet<u64>,
    pub(crate) fences: BTreeSet<u64>,
    pub(crate) open_pools: usize,
    /// How many more calls succeed before one fails.
    pub(crate) fail_after: Option<u8>,
    pub(crate) next: u64,
}

thread_local! {
    pub(crate) static DEVICE: RefCell<Device> = RefCell::default();
}

fn unless_failing(act: impl FnOnce(&mut Device) -> i32) -> i32 {
    DEVICE.with_borrow_mut(|device| {
        let fails = device.fail_after == Some(0);
        device.fail_after = device.fail_after.and_then(|calls| calls.checked_sub(1));
        if fails { 507_000 } else { act(device) }
    })
}

fn require(holds: bool) -> i32 {
    assert!(holds, "the pool misused the device");
    0
}

unsafe extern "C" fn reserve(_: *mut c_void, len: u64, addr: *mut *mut c_void) -> i32 {
    unless_failing(|device| {
        if len > 1 << 40 {
            return COULOIR_FAULT_EXHAUSTED;
        }
        device.next += 1;
        // SAFETY: the pool passes a place for the result.
        unsafe { *addr = without_provenance_mut((device.next as usize) << 41) };
        require(device.reservations.insert(device.next << 41))
    })
}

extern "C" fn release(_: *mut c_void, addr: *mut c_void, _: u64) -> i32 {
    unless_failing(|device| require(device.reservations.remove(&(addr as u64))))
}

extern "C" fn map(_: *mut c_void, addr: *mut c_void, _: u64) -> i32 {
    unless_failing(|device| match device.mapped.len() {
        CAPACITY => COULOIR_FAULT_EXHAUSTED,
        _ => require(device.mapped.insert(addr as u64)),
    })
}

extern "C" fn unmap(_: *mut c_void, addr: *mut c_void, _: u64) -> i32 {
    unless_failing(|device| require(device.mapped.remove(&(addr as u64))))
}

unsafe extern "C" fn record(_: *mut c_void, _: *const couloir_stream, fence: *mut u64) -> i32 {
    unless_failing(|device| {
        device.next += 1;
        // SAFETY: the pool passes a place for the result.
        unsafe { *fence = device.next };
        require(device.fences.insert(device.next))
    })
}

/// A fence passes only when it is waited for.
extern "C" fn query(_: *mut c_void, fence: u64, _passed: *mut bool) -> i32 {
    unless_failing(|device| require(device.fences.contains(&fence)))
}

unsafe extern "C" fn wait(user: *mut c_void, fence: u64, _: u64, passed: *mut bool) -> i32 {
    // SAFETY: the pool passes a place for the result.
    unsafe { *passed = true };
    query(user, fence, passed)
}

extern "C" fn discard(_: *mut c_void, fence: u64) {
    require(DEVICE.with_borrow_mut(|device| device.fences.remove(&fence)));
}

extern "C" fn destroy(_: *mut c_void) {
    DEVICE.with_borrow_mut(|device| device.open_pools -= 1);
}

pub(crate) fn backend() -> couloir_backend {
    couloir_backend {
        struct_size: size_of::<couloir_backend>(),
        kind: COULOIR_MEMORY_KIND_PAGES,
        page_size: PAGE,
        reservation: 1 << 22,
        reserve: Some(reserve),
        release: Some(release),
        map: Some(map),
        unmap: Some(unmap),
        record: Some(record),
        query: Some(query),
        wait: Some(wait),
        discard: Some(discard),
        destroy: Some(destroy),
        ..Default::default()
    }
}
