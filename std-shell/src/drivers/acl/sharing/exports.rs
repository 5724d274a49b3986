//! What a device has exported. ACL exports a page or a segment only once, and that lasts for as long as it does.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use couloir_core::{Range, Refusal};

use super::message::{Memory, SharedPage};
use super::tickets::{Register, Ticket};
use crate::drivers::acl::api::{Api, Handle, Key};
use crate::drivers::acl::code::{self, retry_thrice};
use crate::os::lock::Mutex;
use crate::{DriverError, Error, Result};

/// The flag that turns the list of allowed processes off.
const OPEN: u64 = 1;
/// Forgetting that a process is allowed costs only a call.
const MOST_REMEMBERED: usize = 64;

/// A process that may import, as its [`Pool::process_id`](crate::Pool::process_id) tells it. The number that
/// `aclrtDeviceGetBareTgid` gives will do too, but is not told from that of an earlier process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessId(pub u64);

impl ProcessId {
    /// Every process that can use the device.
    pub const ANY: Self = Self(u64::MAX);
}

pub(crate) type Calls<'a> = dyn FnMut(&Api) -> Result<(), DriverError> + 'a;
/// Runs calls under the device's context.
pub(crate) type InContext<'a> = &'a dyn Fn(&mut Calls) -> Result<(), DriverError>;

struct Exported<Name> {
    name: Name,
    is_open: bool,
    /// The latest to have been allowed.
    allowed: VecDeque<ProcessId>,
}

#[derive(Default)]
pub(crate) struct Exports {
    pages: Mutex<BTreeMap<Handle, Exported<u64>>>,
    segments: Mutex<BTreeMap<u64, Exported<Key>>>,
    register: Mutex<Option<Register>>,
}

impl Exports {
    /// # Safety
    /// The pages, which come with their lengths, must stay allocated during the call.
    pub(crate) unsafe fn pages(
        &self,
        pages: &[(Handle, u64)],
        to: &[ProcessId],
        run: InContext,
    ) -> Result<Memory> {
        let export = |api: &Api, page, flags| {
            let mut name = 0;
            // SAFETY: passed on from the caller.
            unsafe { api.export_page(page, 0, flags, &mut name) }.map(|()| name)
        };
        // SAFETY: the list is as long as it is said to be.
        let allow = |api: &Api, &name: &u64, ids: &mut [i32]| unsafe {
            api.allow_page(name, ids.as_mut_ptr(), ids.len())
        };
        let (mut known, handles) = (self.pages.lock(), pages.iter().map(|&(page, _)| page));
        share(&mut known, handles, to, run, export, allow)?;
        Ok(Memory::Pages(
            pages.iter().map(|&(page, len)| SharedPage { name: known[&page].name, len }).collect(),
        ))
    }

    /// # Safety
    /// `segment` must start a plain allocation, lie inside it, and stay allocated during the call.
    pub(crate) unsafe fn segment(&self, segment: Range, to: &[ProcessId], run: InContext) -> Result<Memory> {
        let export = |api: &Api, addr, flags| {
            let mut key = [0; size_of::<Key>()];
            // SAFETY: passed on from the caller.
            unsafe {
                api.export_segment(addr as usize, segment.len as usize, &mut key, size_of::<Key>(), flags)
            }
            .map(|()| key)
        };
        // SAFETY: ACL has made the key, and the list is as long as it is said to be.
        let allow = |api: &Api, key: &Key, ids: &mut [i32]| unsafe {
            api.allow_segment(key, ids.as_mut_ptr(), ids.len())
        };
        let mut known = self.segments.lock();
        share(&mut known, std::iter::once(segment.addr), to, run, export, allow)?;
        Ok(Memory::Segment { key: known[&segment.addr].name, len: segment.len })
    }

    /// Comes before a page is freed, since another may get its handle.
    pub(crate) fn forget_page(&self, page: Handle) {
        self.pages.lock().remove(&page);
    }

    /// Must come before a segment is freed.
    pub(crate) fn close_segment(&self, addr: u64, run: InContext) -> Result<(), DriverError> {
        let mut known = self.segments.lock();
        let Some(Exported { name, .. }) = known.get(&addr) else { return Ok(()) };
        // SAFETY: ACL has made the key, and it is closed only once.
        retry_thrice(|| run(&mut |api| unsafe { api.close_key(name) }))?;
        known.remove(&addr);
        Ok(())
    }

    pub(crate) fn issue(&self) -> Result<Ticket, DriverError> {
        let mut register = self.register.lock();
        let opened = register.take().map_or_else(Register::new, Ok);
        opened
            .and_then(|it| register.insert(it).issue())
            .map_err(|error| DriverError::os("listing an export", &error))
    }

    pub(crate) fn revoke(&self, ticket: Ticket) {
        self.register.lock().iter_mut().for_each(|register| register.revoke(ticket));
    }

    pub(crate) fn has_issued(&self, ticket: Ticket) -> bool {
        self.register.lock().as_ref().is_some_and(|register| register.has_issued(ticket))
    }
}

/// Makes only those calls that are still needed for the processes `to` to import all that is `wanted`.
fn share<Own: Ord + Copy, Name>(
    known: &mut BTreeMap<Own, Exported<Name>>,
    wanted: impl Iterator<Item = Own> + Clone,
    to: &[ProcessId],
    run: InContext,
    export: impl Fn(&Api, Own, u64) -> Result<Name, DriverError>,
    allow: impl Fn(&Api, &Name, &mut [i32]) -> Result<(), DriverError>,
) -> Result<()> {
    let is_open = to.contains(&ProcessId::ANY);
    if wanted.clone().any(|own| known.get(&own).is_some_and(|it| it.is_open != is_open)) {
        return Err(Error::Refused(Refusal::Unsupported(
            "exporting one page both to any process, as torch_npu does, and to named ones: give the block pages of its own",
        )));
    }
    let lacking = |it: &Exported<Name>| -> Vec<ProcessId> {
        to.iter().copied().filter(|id| !is_open && !it.allowed.contains(id)).collect()
    };
    if wanted.clone().all(|own| known.get(&own).is_some_and(|it| lacking(it).is_empty())) {
        return Ok(());
    }
    let shared = run(&mut |api| {
        for own in wanted.clone() {
            let exported = match known.entry(own) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let name = export(api, own, if is_open { OPEN } else { 0 })?;
                    entry.insert(Exported { name, is_open, allowed: VecDeque::new() })
                }
            };
            let new = lacking(exported);
            if !new.is_empty() {
                // The driver's number is in the low bits.
                allow(api, &exported.name, &mut new.iter().map(|id| id.0 as i32).collect::<Vec<_>>())?;
                exported.allowed.extend(new);
                exported
                    .allowed
                    .drain(..exported.allowed.len().saturating_sub(MOST_REMEMBERED.max(to.len())));
            }
        }
        Ok(())
    });
    shared.map_err(code::sharing_error)
}
