//! What a device has mapped of other processes' memory. ACL imports a page or a segment only once in a process.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::exports::InContext;
use super::message::{Memory, SharedPage};
use crate::drivers::acl::api::{Api, Handle, Key, RESERVE_FLAGS};
use crate::drivers::acl::code::{self};
use crate::logging::say;
use crate::os::lock::Mutex;
use crate::{DriverError, Result};

const ENABLE_PEER_ACCESS: u64 = 1;

#[derive(Default)]
pub(crate) struct Imports(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// By address.
    mappings: BTreeMap<u64, Mapping>,
    /// By name.
    pages: BTreeMap<u64, Page>,
    segments: BTreeMap<Key, u64>,
    /// The mappings that have no user, each with the time on `clock` when its last left.
    unused: BTreeMap<u64, u64>,
    clock: u64,
    /// Mappings that the driver has not let us undo yet.
    refused: Vec<Mapping>,
    bytes: u64,
}

struct Page {
    handle: Handle,
    len: u64,
    /// The mappings that hold it, by address.
    holders: BTreeSet<u64>,
}

/// It says how far it has been made, so that it can be undone from any point.
#[derive(Default)]
struct Mapping {
    addr: u64,
    users: u64,
    is_reserved: bool,
    pages: Vec<SharedPage>,
    /// The addresses at which those are mapped.
    mapped: Vec<u64>,
    segment: Option<(Key, u64)>,
}

impl Imports {
    /// Counts one more user of a mapping that has `memory`. Returns the mapping's address, and that of the memory.
    pub(crate) fn acquire(&self, memory: &Memory, device: u32, run: InContext) -> Result<(u64, u64)> {
        let tables = &mut *self.0.lock();
        let (addr, offset) = match tables.find(memory) {
            Some(found) => found,
            None => (tables.map(memory, device, run)?, 0),
        };
        tables.unused.remove(&addr);
        tables.mappings.entry(addr).and_modify(|mapping| mapping.users += 1);
        Ok((addr, addr + offset))
    }

    pub(crate) fn release(&self, addr: u64) {
        let tables = &mut *self.0.lock();
        let Some(mapping) = tables.mappings.get_mut(&addr) else { return };
        (mapping.users, tables.clock) = (mapping.users - 1, tables.clock + 1);
        if mapping.users == 0 {
            tables.unused.insert(addr, tables.clock);
        }
    }

    /// Unmaps what has no user, if `wait` sees the device's work finish. That runs with no lock held.
    pub(crate) fn unmap_unused(&self, wait: impl FnOnce() -> bool, run: InContext) {
        let tables = self.0.lock();
        let (began, is_due) = (tables.clock, !tables.unused.is_empty() || !tables.refused.is_empty());
        drop(tables);
        if !(is_due && wait()) {
            return;
        }
        let tables = &mut *self.0.lock();
        let mut finished = std::mem::take(&mut tables.refused);
        let waited_for = tables.unused.iter().filter(|&(_, &left)| left <= began);
        finished.extend(waited_for.filter_map(|(addr, _)| tables.mappings.remove(addr)));
        tables.unused.retain(|_, left| *left > began);
        finished.into_iter().for_each(|mapping| tables.unmap(mapping, run));
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.lock().bytes
    }
}

impl Tables {
    /// A mapping that has all of `memory` in order, and the offset of that.
    fn find(&self, memory: &Memory) -> Option<(u64, u64)> {
        let wanted = match memory {
            Memory::Pages(pages) => pages,
            Memory::Segment { key, len } => {
                let mapping = self.mappings.get(self.segments.get(key)?)?;
                return mapping.segment.filter(|segment| segment.1 == *len).map(|_| (mapping.addr, 0));
            }
        };
        let holders = self.pages.get(&wanted.first()?.name)?.holders.iter();
        holders.filter_map(|addr| self.mappings.get(addr)).find_map(|mapping| {
            let first = mapping.pages.iter().position(|page| *page == wanted[0])?;
            mapping.pages[first..]
                .starts_with(wanted)
                .then(|| (mapping.addr, mapping.mapped[first] - mapping.addr))
        })
    }

    fn map(&mut self, memory: &Memory, device: u32, run: InContext) -> Result<u64> {
        let mut mapping = Mapping::default();
        let mapped = run(&mut |api| match memory {
            Memory::Pages(pages) => self.map_pages(api, &mut mapping, pages, device),
            &Memory::Segment { key, len } => {
                let mut addr = 0;
                // SAFETY: the key has been checked to be a C string.
                unsafe { api.import_segment(&mut addr, &key, ENABLE_PEER_ACCESS) }
                    .map_err(hinting(NOT_OURS))?;
                (mapping.addr, mapping.segment, self.bytes) =
                    (addr as u64, Some((key, len)), self.bytes.wrapping_add(len));
                self.segments.insert(key, mapping.addr);
                Ok(())
            }
        });
        let addr = mapping.addr;
        match mapped {
            Ok(()) => _ = self.mappings.insert(addr, mapping),
            Err(_) => self.unmap(mapping, run),
        }
        mapped.map(|()| addr).map_err(code::sharing_error)
    }

    fn map_pages(
        &mut self,
        api: &Api,
        mapping: &mut Mapping,
        pages: &[SharedPage],
        device: u32,
    ) -> Result<(), DriverError> {
        let mut addr = 0;
        api.reserve(&mut addr, pages.iter().map(|page| page.len as usize).sum(), 0, 0, RESERVE_FLAGS)?;
        (mapping.addr, mapping.is_reserved) = (addr as u64, true);
        for &SharedPage { name, len } in pages {
            let page = match self.pages.entry(name) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let mut handle = 0;
                    api.import_page(name, device as i32, &mut handle).map_err(hinting(NOT_OURS))?;
                    self.bytes = self.bytes.wrapping_add(len);
                    entry.insert(Page { handle, len, holders: BTreeSet::new() })
                }
            };
            page.holders.insert(mapping.addr);
            mapping.pages.push(SharedPage { name, len });
            // SAFETY: the handle is alive, and ACL refuses a length that is not the page's.
            unsafe { api.map(addr, len as usize, 0, page.handle, 0) }.map_err(hinting(MAPPED_TWICE))?;
            mapping.mapped.push(addr as u64);
            addr += len as usize;
        }
        Ok(())
    }

    /// No work may use the mapping any more.
    fn unmap(&mut self, mut mapping: Mapping, run: InContext) {
        if let Err(error) = code::retry_thrice(|| run(&mut |api| self.undo(api, &mut mapping))) {
            say!(Warn, "an import stays mapped for now: {error}");
            self.refused.push(mapping);
        }
    }

    fn undo(&mut self, api: &Api, mapping: &mut Mapping) -> Result<(), DriverError> {
        // SAFETY: the mapping lists only what is still ours to release, and nothing uses it.
        unsafe {
            if let Some((key, len)) = mapping.segment {
                api.close_key(&key)?;
                self.segments.remove(&key);
                (mapping.segment, self.bytes) = (None, self.bytes.wrapping_sub(len));
            }
            while let Some(&addr) = mapping.mapped.last() {
                code::unmap_when_idle(|| api.unmap(addr as usize))?;
                mapping.mapped.pop();
            }
            while let Some(SharedPage { name, .. }) = mapping.pages.last() {
                if let Entry::Occupied(mut page) = self.pages.entry(*name) {
                    if page.get().holders.iter().all(|&holder| holder == mapping.addr) {
                        api.free_physical(page.get().handle)?;
                        self.bytes = self.bytes.wrapping_sub(page.remove().len);
                    } else {
                        page.get_mut().holders.remove(&mapping.addr);
                    }
                }
                mapping.pages.pop();
            }
            // Last, so that no other mapping has this address while a page lists it.
            if mapping.is_reserved {
                api.release(mapping.addr as usize)?;
                mapping.is_reserved = false;
            }
        }
        Ok(())
    }
}

const MAPPED_TWICE: &str =
    "another import has one of its pages, and this device may be unable to map a page twice";
const NOT_OURS: &str = "the export is not for this process, has ended, or is on a device that this one cannot reach. A 310P \
    reaches another's pages only if the exporter has COULOIR_P2P_PAGES=1";
const ENDED: &str =
    "the export has ended, its owner has died, or its device has another number in this container";

/// The driver has two codes for all that can be wrong with an import, so each call adds its likely cause.
fn hinting(hint: &'static str) -> impl Fn(DriverError) -> DriverError {
    move |mut error| {
        let hint = if error.code == code::INVALID_HANDLE { ENDED } else { hint };
        if matches!(error.code, code::DRIVER_ERROR | code::INVALID_HANDLE) {
            error.message =
                Some(error.message.map_or(hint.into(), |theirs| format!("{hint} ({theirs})").into()));
        }
        error
    }
}
