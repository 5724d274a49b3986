//! A small device of addresses alone, as C callbacks. It checks how it is called, and fails when told to.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::ptr::without_provenance_mut;

use couloir_ffi::backend::{COULOIR_MEMORY_KIND_PAGES, couloir_backend};
use couloir_ffi::status::COULOIR_FAULT_EXHAUSTED;
use couloir_ffi::streams::couloir_stream;

pub(crate) const PAGE: u64 = 4096;
const CAPACITY: u64 = 96 * PAGE;

/// Shared by all the pools of a run.
#[derive(Default)]
pub(crate) struct Device {
    /// The length of each page, by its address.
    pub(crate) mapped: BTreeMap<u64, u64>,
    /// The page behind each second mapping.
    pub(crate) aliases: BTreeMap<u64, u64>,
    pub(crate) reservations: BTreeSet<u64>,
    pub(crate) fences: BTreeSet<u64>,
    pub(crate) open_pools: usize,
    /// How many more calls succeed before one fails.
    pub(crate) fail_after: Option<u8>,
    pub(crate) next: u64,
}

impl Device {
    fn free_bytes(&self) -> u64 {
        CAPACITY - self.mapped.values().sum::<u64>()
    }

    /// The first address of the byte that `addr` reaches, if it reaches one.
    pub(crate) fn home_of(&self, addr: u64) -> Option<u64> {
        let direct = self.mapped.range(..=addr).next_back().map(|(&page, _)| (page, page));
        let aliased = self.aliases.range(..=addr).next_back().map(|(&start, &page)| (start, page));
        let (start, page) = direct.max(aliased)?;
        (addr - start < self.mapped[&page]).then(|| page + (addr - start))
    }

    fn is_vacant(&self, addr: u64, len: u64) -> bool {
        (addr..addr + len).step_by(PAGE as usize).all(|unit| self.home_of(unit).is_none())
    }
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

extern "C" fn release(_: *mut c_void, addr: *mut c_void, len: u64) -> i32 {
    let range = addr as u64..addr as u64 + len;
    unless_failing(|device| {
        let is_empty = !device.mapped.keys().chain(device.aliases.keys()).any(|page| range.contains(page));
        require(is_empty && device.reservations.remove(&range.start))
    })
}

extern "C" fn map(_: *mut c_void, addr: *mut c_void, len: u64) -> i32 {
    unless_failing(|device| {
        if len > device.free_bytes() {
            return COULOIR_FAULT_EXHAUSTED;
        }
        require(device.is_vacant(addr as u64, len) && device.mapped.insert(addr as u64, len).is_none())
    })
}

extern "C" fn unmap(_: *mut c_void, addr: *mut c_void, len: u64) -> i32 {
    unless_failing(|device| {
        let is_aliased = device.aliases.values().any(|&page| page == addr as u64);
        require(!is_aliased && device.mapped.remove(&(addr as u64)) == Some(len))
    })
}

extern "C" fn alias(_: *mut c_void, page: *mut c_void, to: *mut c_void, len: u64) -> i32 {
    let (page, to) = (page as u64, to as u64);
    unless_failing(|device| {
        let is_whole_page = device.mapped.get(&page) == Some(&len);
        require(is_whole_page && device.is_vacant(to, len) && device.aliases.insert(to, page).is_none())
    })
}

extern "C" fn unalias(_: *mut c_void, addr: *mut c_void, len: u64) -> i32 {
    unless_failing(|device| {
        require(device.aliases.remove(&(addr as u64)).is_some_and(|page| device.mapped[&page] == len))
    })
}

unsafe extern "C" fn memory_info(_: *mut c_void, free: *mut u64, total: *mut u64) -> i32 {
    unless_failing(|device| {
        // SAFETY: the pool passes places for the results.
        unsafe { (*free, *total) = (device.free_bytes(), CAPACITY) };
        0
    })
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

pub(crate) fn backend(can_alias: bool, is_shared_device: bool) -> couloir_backend {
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
        memory_info: Some(memory_info),
        destroy: Some(destroy),
        alias: can_alias.then_some(alias),
        unalias: can_alias.then_some(unalias),
        is_shared_device,
        ..Default::default()
    }
}
