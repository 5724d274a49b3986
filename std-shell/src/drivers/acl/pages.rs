//! Virtual memory: one physical allocation for each page, since ACL maps and unmaps only whole ones.

use std::collections::BTreeMap;

use couloir_core::{Fault, MoveFault, Range};

use super::api::{Access, Api, Handle, PhysicalProperties};
use super::code::{self, clean_up, retry_thrice};
use crate::DriverError;
use crate::os::lock::Mutex;

const HUGE_PAGE: usize = 2 << 20;
/// Old releases read this as "huge pages", and new ones accept it.
const RESERVE_FLAGS: u64 = 1;
/// The code for a reservation that is too large is not documented. Above this size, any failure may mean that.
const LARGE_RESERVATION: u64 = 256 << 20;

/// What is mapped on one device, by address, for all its pools.
pub(crate) struct PageTable {
    api: &'static Api,
    device: u32,
    mappings: Mutex<BTreeMap<u64, MappedPage>>,
}

struct MappedPage {
    len: u64,
    page: Handle,
    /// The peers that have been given access. It belongs to the mapping, so a moved page starts with none.
    peers: Vec<u32>,
}

impl PageTable {
    pub(crate) fn new(api: &'static Api, device: u32) -> Self {
        Self { api, device, mappings: Mutex::default() }
    }

    /// Takes one page through every call, since a library can have the symbols and its driver lack the feature.
    pub(crate) fn probe(&self) -> Result<u64, DriverError> {
        // The trial could not undo itself without these.
        let releases = ["aclrtUnmapMem", "aclrtFreePhysical", "aclrtReleaseMemAddress"];
        if let Some(call) = releases.into_iter().find(|call| self.api.missing.contains(call)) {
            return Err(code::missing(call));
        }
        let mut size = 0;
        let answered =
            self.api.granularity(&mut PhysicalProperties::huge_pages(self.device), 0, &mut size).is_ok();
        // Some drivers have virtual memory and refuse only the query. The trial shows whether the guess holds.
        let size = if answered && size.is_power_of_two() { size } else { HUGE_PAGE };
        let mut addr = 0;
        self.api.reserve(&mut addr, size, 0, 0, RESERVE_FLAGS)?;
        let page = Range::new(addr as u64, size as u64);
        let result = match self.map(page) {
            // SAFETY: nobody else knows the address.
            Ok(()) => retry_thrice(|| unsafe { self.unmap(page.addr) }),
            // The device is full just now, which says nothing against its driver.
            Err(error) if code::is_out_of_memory(&error) => Ok(()),
            Err(error) => Err(error),
        };
        // SAFETY: as above.
        clean_up(|| unsafe { self.api.release(addr) });
        result.map(|()| page.len)
    }

    pub(crate) fn reserve(&self, len: u64) -> Result<u64, Fault<DriverError>> {
        let mut addr = 0;
        let size = usize::try_from(len).map_err(|_| Fault::Exhausted)?;
        match self.api.reserve(&mut addr, size, 0, 0, RESERVE_FLAGS) {
            Ok(()) => Ok(addr as u64),
            Err(_) if len > LARGE_RESERVATION => Err(Fault::Exhausted),
            Err(error) => Err(code::allocation_fault(error)),
        }
    }

    pub(crate) fn map(&self, at: Range) -> Result<(), DriverError> {
        let mut page = 0;
        self.api.malloc_physical(
            &mut page,
            at.len as usize,
            &PhysicalProperties::huge_pages(self.device),
            0,
        )?;
        self.attach(page, at).inspect_err(|_| self.free(page))
    }

    /// # Safety
    /// Nothing may use the page at `addr` any more.
    pub(crate) unsafe fn unmap(&self, addr: u64) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { self.detach(addr) }.map(|page| self.free(page))
    }

    /// # Safety
    /// Nothing may use the page `from` any more.
    pub(crate) unsafe fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: passed on from the caller.
        let page =
            unsafe { self.detach(from.addr) }.map_err(|error| MoveFault::new(Fault::Failed(error), false))?;
        self.attach(page, Range::new(to, from.len)).map_err(|error| {
            let source_lost = self.attach(page, from).inspect_err(|_| self.free(page)).is_err();
            MoveFault::new(code::allocation_fault(error), source_lost)
        })
    }

    /// Gives `peer` access to those of our pages under `range` that it cannot reach yet. Doing this for each
    /// copy, and not for each mapping, keeps growth and moves free of it.
    ///
    /// # Safety
    /// `range` must stay allocated during the call.
    pub(crate) unsafe fn share(&self, range: Range, peer: u32) -> Result<(), DriverError> {
        let closed: Vec<Range> = (self.mappings.lock().range(..range.end()).rev())
            .take_while(|&(addr, mapping)| addr + mapping.len > range.addr)
            .filter(|(_, mapping)| !mapping.peers.contains(&peer))
            .map(|(&addr, mapping)| Range::new(addr, mapping.len))
            .collect();
        for page in closed {
            // SAFETY: this is exactly one mapping, and a page under a live block does not move.
            unsafe {
                self.api.set_access(page.addr as usize, page.len as usize, &mut Access::read_write(peer), 1)
            }?;
            self.mappings.lock().entry(page.addr).and_modify(|mapping| mapping.peers.push(peer));
        }
        Ok(())
    }

    /// `page` is an unmapped allocation of `at.len` bytes, which no table lists.
    fn attach(&self, page: Handle, at: Range) -> Result<(), DriverError> {
        // SAFETY: the handle is alive, and ACL refuses an address that is not reserved and vacant.
        unsafe { self.api.map(at.addr as usize, at.len as usize, 0, page, 0) }?;
        self.mappings.lock().insert(at.addr, MappedPage { len: at.len, page, peers: Vec::new() });
        Ok(())
    }

    /// # Safety
    /// Nothing may use the page at `addr` any more.
    unsafe fn detach(&self, addr: u64) -> Result<Handle, DriverError> {
        let Some(mapping) = self.mappings.lock().remove(&addr) else {
            return Err(code::error("aclrtUnmapMem", code::INVALID_HANDLE, "couloir mapped no page here"));
        };
        let page = mapping.page;
        // SAFETY: passed on from the caller.
        unsafe { self.api.unmap(addr as usize) }.map(|()| page).inspect_err(|_| {
            self.mappings.lock().insert(addr, mapping);
        })
    }

    /// `page` is unmapped, and no table lists it.
    fn free(&self, page: Handle) {
        // SAFETY: this is the only copy of the handle.
        clean_up(|| unsafe { self.api.free_physical(page) });
    }
}
