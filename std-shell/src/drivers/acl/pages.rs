//! Virtual memory: one physical allocation for each page, since ACL maps and unmaps only whole ones.

use std::collections::BTreeMap;
use std::sync::Mutex;

use couloir_core::{Fault, MoveFault, Range};

use super::api::{Access, Handle, PhysicalProperties};
use super::device::Device;
use super::{clean_up, code, lock};
use crate::DriverError;

const HUGE_PAGE: usize = 2 << 20;
/// Old releases read this as "huge pages", and new ones accept it.
const RESERVE_FLAGS: u64 = 1;
/// The code for a reservation that is too large is not documented. Above this size, any failure may mean that.
const LARGE_RESERVATION: u64 = 256 << 20;

/// What is mapped on one device, by address, for all its pools.
#[derive(Default)]
pub(super) struct PageTable(Mutex<BTreeMap<u64, Mapping>>);

struct Mapping {
    len: u64,
    page: Handle,
    /// The peers that have been given access. It belongs to the mapping, so a moved page starts with none.
    peers: Vec<u32>,
}

/// Takes one page through every call, since a library can have the symbols and its driver lack the feature.
pub(super) fn probe(device: &Device) -> Result<u64, DriverError> {
    // The trial could not undo itself without these.
    let releases = ["aclrtUnmapMem", "aclrtFreePhysical", "aclrtReleaseMemAddress"];
    if let Some(call) = releases.into_iter().find(|call| device.api.missing.contains(call)) {
        return Err(code::missing(call));
    }
    let mut size = 0;
    let answered =
        device.api.granularity(&mut PhysicalProperties::huge_pages(device.id), 0, &mut size).is_ok();
    // Some drivers have virtual memory and refuse only the query. The trial shows whether the guess holds.
    let size = if answered && size.is_power_of_two() { size } else { HUGE_PAGE };
    let mut addr = 0;
    device.api.reserve(&mut addr, size, 0, 0, RESERVE_FLAGS)?;
    let page = Range::new(addr as u64, size as u64);
    let result = match map(device, page) {
        // SAFETY: nobody else knows the address.
        Ok(()) => super::insist(|| unsafe { unmap(device, page.addr) }),
        // The device is full just now, which says nothing against its driver.
        Err(error) if code::is_out_of_memory(&error) => Ok(()),
        Err(error) => Err(error),
    };
    // SAFETY: as above.
    clean_up(|| unsafe { device.api.release(addr) });
    result.map(|()| page.len)
}

pub(super) fn reserve(device: &Device, len: u64) -> Result<u64, Fault<DriverError>> {
    let mut addr = 0;
    let size = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
    match device.api.reserve(&mut addr, size, 0, 0, RESERVE_FLAGS) {
        Ok(()) => Ok(addr as u64),
        Err(_) if len > LARGE_RESERVATION => Err(Fault::Exhausted),
        Err(error) => Err(code::allocation_fault(error)),
    }
}

pub(super) fn map(device: &Device, at: Range) -> Result<(), DriverError> {
    let mut page = 0;
    device.api.malloc_physical(&mut page, at.len as usize, &PhysicalProperties::huge_pages(device.id), 0)?;
    attach(device, page, at).inspect_err(|_| free(device, page))
}

/// # Safety
/// Nothing may use the page at `addr` any more.
pub(super) unsafe fn unmap(device: &Device, addr: u64) -> Result<(), DriverError> {
    // SAFETY: passed on from the caller.
    unsafe { detach(device, addr) }.map(|page| free(device, page))
}

/// # Safety
/// Nothing may use the page `from` any more.
pub(super) unsafe fn move_page(device: &Device, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
    // SAFETY: passed on from the caller.
    let page =
        unsafe { detach(device, from.addr) }.map_err(|error| MoveFault::new(Fault::Failed(error), false))?;
    attach(device, page, Range::new(to, from.len)).map_err(|error| {
        let source_lost = attach(device, page, from).inspect_err(|_| free(device, page)).is_err();
        MoveFault::new(code::allocation_fault(error), source_lost)
    })
}

/// Gives `peer` access to those of our pages under `range` that it cannot reach yet. Doing this for each
/// copy, and not for each mapping, keeps growth and moves free of it.
///
/// # Safety
/// `range` must stay allocated during the call.
pub(super) unsafe fn share(device: &Device, range: Range, peer: u32) -> Result<(), DriverError> {
    let closed: Vec<Range> = (lock(&device.pages.0).range(..range.end()).rev())
        .take_while(|&(addr, mapping)| addr + mapping.len > range.addr)
        .filter(|(_, mapping)| !mapping.peers.contains(&peer))
        .map(|(&addr, mapping)| Range::new(addr, mapping.len))
        .collect();
    for page in closed {
        // SAFETY: this is exactly one mapping, and a page under a live block does not move.
        unsafe {
            device.api.set_access(page.addr as usize, page.len as usize, &mut Access::read_write(peer), 1)
        }?;
        lock(&device.pages.0).entry(page.addr).and_modify(|mapping| mapping.peers.push(peer));
    }
    Ok(())
}

/// `page` is an unmapped allocation of `at.len` bytes, which no table lists.
fn attach(device: &Device, page: Handle, at: Range) -> Result<(), DriverError> {
    // SAFETY: the handle is alive, and ACL refuses an address that is not reserved and vacant.
    unsafe { device.api.map(at.addr as usize, at.len as usize, 0, page, 0) }?;
    lock(&device.pages.0).insert(at.addr, Mapping { len: at.len, page, peers: Vec::new() });
    Ok(())
}

/// # Safety
/// Nothing may use the page at `addr` any more.
unsafe fn detach(device: &Device, addr: u64) -> Result<Handle, DriverError> {
    let Some(mapping) = lock(&device.pages.0).remove(&addr) else {
        return Err(code::error("aclrtUnmapMem", code::INVALID_HANDLE, "couloir mapped no page here"));
    };
    let page = mapping.page;
    // SAFETY: passed on from the caller.
    unsafe { device.api.unmap(addr as usize) }.map(|()| page).inspect_err(|_| {
        lock(&device.pages.0).insert(addr, mapping);
    })
}

/// `page` is unmapped, and no table lists it.
fn free(device: &Device, page: Handle) {
    // SAFETY: this is the only copy of the handle.
    clean_up(|| unsafe { device.api.free_physical(page) });
}
