//! Virtual memory: one physical allocation for each page, since ACL maps and unmaps only whole ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use couloir_core::{Fault, MoveFault, Range};

use super::api::{Access, Api, Handle, PhysicalProperties, RESERVE_FLAGS};
use super::code::{self, retry_thrice, retry_while};
use super::leftovers::Leftovers;
use super::numbers::logical_number;
use super::sharing::exports::Exports;
use crate::logging::say;
use crate::os::lock::Mutex;
use crate::{DriverError, DriverErrorKind};

const HUGE_PAGE: usize = 2 << 20;
/// The code for a reservation that is too large is not documented. Above this size, any failure may mean that.
const LARGE_RESERVATION: u64 = 256 << 20;

/// The bytes of one pool's pages that are unmapped, and that the driver has refused to free.
pub(crate) type Stranded = Arc<AtomicU64>;

/// What is mapped on one device, by address, for all its pools.
pub(crate) struct PageTable {
    api: &'static Api,
    device: u32,
    refused: &'static Leftovers,
    mappings: Mutex<BTreeMap<u64, MappedPage>>,
    /// The peers that get access to each mapping as it is made.
    open_to: Mutex<Vec<u32>>,
    pub(crate) exports: Exports,
}

struct MappedPage {
    len: u64,
    page: Handle,
    /// A second mapping does not own its page.
    is_alias: bool,
    /// The peers that have been given access. It belongs to the mapping, so a moved page starts with none.
    peers: Vec<u32>,
}

/// Addresses that only a trial knows of. Dropping it releases them, with whatever is mapped there.
pub(super) struct TrialReservation {
    pages: &'static PageTable,
    pub(super) range: Range,
}

impl Drop for TrialReservation {
    fn drop(&mut self) {
        let Self { pages, range } = *self;
        // SAFETY: the trial is over, and its copies were blocking ones.
        pages.refused.release(move || unsafe { pages.release_with_pages(range) });
    }
}

impl PageTable {
    pub(crate) fn new(api: &'static Api, device: u32, refused: &'static Leftovers) -> Self {
        Self {
            api,
            device,
            refused,
            mappings: Mutex::default(),
            open_to: Mutex::default(),
            exports: Exports::default(),
        }
    }

    /// Takes one page through every call, since a library can have the symbols and its driver lack the feature.
    /// Only an unsupported call means that: any other error may pass.
    pub(crate) fn probe(&'static self) -> Result<u64, DriverError> {
        retry_while(|error| error.kind != DriverErrorKind::Unsupported, || self.try_one_page())
    }

    fn try_one_page(&'static self) -> Result<u64, DriverError> {
        // The trial could not undo itself without these.
        let releases = ["aclrtUnmapMem", "aclrtFreePhysical", "aclrtReleaseMemAddress"];
        if let Some(call) = releases.into_iter().find(|call| self.api.missing.contains(call)) {
            return Err(code::missing(call));
        }
        let mut size = 0;
        let answered = self
            .api
            .granularity(&mut PhysicalProperties::huge_pages(self.device, false), 0, &mut size)
            .is_ok();
        // Some drivers have virtual memory and refuse only the query. The trial shows whether the guess holds.
        let size = if answered && size.is_power_of_two() { size } else { HUGE_PAGE };
        let trial = self.reserve_for_trial(size as u64)?;
        let (page, stranded) = (trial.range, Stranded::default());
        match self.map(page, false, &stranded) {
            // SAFETY: nobody else knows the address.
            Ok(()) => unsafe { self.unmap(page.addr, &stranded) }.map(|()| page.len),
            // The device is full just now, which says nothing against its driver.
            Err(error) if error.kind == DriverErrorKind::OutOfMemory => Ok(page.len),
            Err(error) => Err(error),
        }
    }

    pub(super) fn reserve_for_trial(&'static self, len: u64) -> Result<TrialReservation, DriverError> {
        Ok(TrialReservation { pages: self, range: Range::new(self.take_addresses(len as usize)?, len) })
    }

    fn take_addresses(&self, len: usize) -> Result<u64, DriverError> {
        let mut addr = 0;
        self.api.reserve(&mut addr, len, 0, 0, RESERVE_FLAGS)?;
        self.api.addresses.add(len as u64);
        Ok(addr as u64)
    }

    /// Releases a reservation, and whatever is still mapped in it. After an error it can be called again.
    ///
    /// # Safety
    /// The reservation must be the caller's, and nothing may use it any more.
    pub(crate) unsafe fn release_with_pages(&self, reservation: Range) -> Result<(), DriverError> {
        let mapped: Vec<u64> =
            self.mappings.lock().range(reservation.addr..reservation.end()).map(|(&addr, _)| addr).collect();
        // SAFETY: passed on from the caller.
        unsafe {
            mapped.into_iter().try_for_each(|addr| self.unmap(addr, &Stranded::default()))?;
            self.api
                .release(reservation.addr as usize)
                .inspect(|()| self.api.addresses.remove(reservation.len))
        }
    }

    pub(crate) fn reserve(&self, len: u64) -> Result<u64, Fault<DriverError>> {
        match self.take_addresses(usize::try_from(len).map_err(|_| Fault::Exhausted)?) {
            Ok(addr) => Ok(addr),
            Err(_) if len > LARGE_RESERVATION => Err(Fault::Exhausted),
            Err(error) => Err(code::allocation_fault(error)),
        }
    }

    pub(crate) fn map(&self, at: Range, for_peers: bool, stranded: &Stranded) -> Result<(), DriverError> {
        let mut page = 0;
        self.api.malloc_physical(
            &mut page,
            at.len as usize,
            &PhysicalProperties::huge_pages(self.device, for_peers),
            0,
        )?;
        self.attach(page, at, false).inspect_err(|_| self.free(page, at.len, stranded))
    }

    /// Maps the page at `home` at `to` as well.
    pub(crate) fn alias(&self, home: Range, to: u64) -> Result<(), DriverError> {
        let page = self.mappings.lock().get(&home.addr).map(|mapping| mapping.page);
        self.attach(page.ok_or_else(|| not_mapped("aclrtMapMem"))?, Range::new(to, home.len), true)
    }

    /// Removes a mapping, and frees its page unless it is an alias.
    ///
    /// # Safety
    /// Nothing may use the mapping at `addr` any more.
    pub(crate) unsafe fn unmap(&self, addr: u64, stranded: &Stranded) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        let MappedPage { page, len, is_alias, .. } = unsafe { self.detach(addr) }?;
        if !is_alias {
            self.free(page, len, stranded);
        }
        Ok(())
    }

    /// # Safety
    /// Nothing may use the page `from` any more.
    pub(crate) unsafe fn move_page(
        &self,
        from: Range,
        to: u64,
        stranded: &Stranded,
    ) -> Result<(), MoveFault<DriverError>> {
        // SAFETY: passed on from the caller.
        let MappedPage { page, len, .. } =
            unsafe { self.detach(from.addr) }.map_err(|error| MoveFault::new(Fault::Failed(error), false))?;
        self.attach(page, Range::new(to, from.len), false).map_err(|error| {
            let source_lost =
                self.attach(page, from, false).inspect_err(|_| self.free(page, len, stranded)).is_err();
            MoveFault::new(code::allocation_fault(error), source_lost)
        })
    }

    /// The address of the first page under `range`, and each page with its length.
    pub(crate) fn under(&self, range: Range) -> (u64, Vec<(Handle, u64)>) {
        let mappings = self.mappings.lock();
        let first = mappings.range(..=range.addr).next_back().map_or(range.addr, |(&addr, _)| addr);
        (first, mappings.range(first..range.end()).map(|(_, mapping)| (mapping.page, mapping.len)).collect())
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
        if closed.is_empty() {
            return Ok(());
        }
        let logical = logical_number(self.api, peer)?;
        for page in closed {
            // SAFETY: this is exactly one mapping, and a page under a live block does not move.
            unsafe {
                self.api.set_access(
                    page.addr as usize,
                    page.len as usize,
                    &mut Access::read_write(logical),
                    1,
                )
            }?;
            self.mappings.lock().entry(page.addr).and_modify(|mapping| mapping.peers.push(peer));
        }
        Ok(())
    }

    /// Gives `peer` access to every page, now and from now on, for copies that couloir does not make itself.
    pub(crate) fn open_to(&self, peer: u32) {
        self.open_to.lock().push(peer);
        let mapped: Vec<Range> =
            self.mappings.lock().iter().map(|(&addr, page)| Range::new(addr, page.len)).collect();
        mapped.into_iter().for_each(|page| self.try_to_share(page, peer));
    }

    /// Only a peer's copy needs the grant, and that then fails by itself.
    fn try_to_share(&self, page: Range, peer: u32) {
        // SAFETY: should the page go meanwhile, the driver refuses, or grants what `attach` grants anyway.
        if let Err(error) = unsafe { self.share(page, peer) } {
            say!(Warn, "device {peer} cannot reach a page of device {}: {error}", self.device);
        }
    }

    /// `page` is a live allocation of `at.len` bytes, which no table lists unless this `is_alias`.
    fn attach(&self, page: Handle, at: Range, is_alias: bool) -> Result<(), DriverError> {
        // SAFETY: the handle is alive, and ACL refuses an address that is not reserved and vacant.
        unsafe { self.api.map(at.addr as usize, at.len as usize, 0, page, 0) }?;
        self.mappings.lock().insert(at.addr, MappedPage { len: at.len, page, is_alias, peers: Vec::new() });
        let peers = self.open_to.lock().clone();
        peers.into_iter().for_each(|peer| self.try_to_share(at, peer));
        Ok(())
    }

    /// # Safety
    /// Nothing may use the page at `addr` any more.
    unsafe fn detach(&self, addr: u64) -> Result<MappedPage, DriverError> {
        let mapping = self.mappings.lock().remove(&addr).ok_or_else(|| not_mapped("aclrtUnmapMem"))?;
        // SAFETY: passed on from the caller.
        match code::unmap_when_idle(|| unsafe { self.api.unmap(addr as usize) }) {
            Ok(()) => Ok(mapping),
            Err(error) => {
                self.mappings.lock().insert(addr, mapping);
                Err(error)
            }
        }
    }

    /// `page` is unmapped, and no table lists it. If the driver refuses, the device keeps it, so it outlasts its pool.
    fn free(&self, page: Handle, len: u64, stranded: &Stranded) {
        let api = self.api;
        self.exports.forget_page(page);
        // SAFETY: this is the only copy of the handle, and it is not used again once the call has worked.
        let free = move || unsafe { api.free_physical(page) };
        if let Err(error) = retry_thrice(free) {
            let stranded = Arc::clone(stranded);
            stranded.fetch_add(len, Relaxed);
            self.refused.keep(&error, move || free().map(|()| _ = stranded.fetch_sub(len, Relaxed)));
        }
    }
}

fn not_mapped(call: &'static str) -> DriverError {
    code::error(call, code::INVALID_HANDLE, "couloir mapped no page here")
}
