//! Physical device memory, and the plain allocations made from it.

use crate::addresses::{GIB, PAGE};
use crate::args::{Args, Outcome, refuse, require};
use crate::bytes::Sparse;
use crate::code::*;
use crate::config::Profile;
use crate::report::{Resource, Rule};
use crate::sharing::Share;
use crate::state::{State, calls};

pub(crate) const SMALL_PAGE: u64 = 4096;

pub(crate) struct Physical {
    pub(crate) device: usize,
    pub(crate) len: u64,
    pub(crate) page: u64,
    pub(crate) bytes: Sparse,
    /// Whether it was asked for as memory that peers reach.
    pub(crate) is_for_peers: bool,
    /// Whether the client still holds the handle. The memory lasts while it does, or while it is mapped.
    pub(crate) owned: bool,
    /// The addresses at which `aclrtMapMem` has put it, oldest first.
    pub(crate) mappings: Vec<u64>,
    /// Set once it is exported or imported. The card then has its bytes, and `bytes` is empty.
    pub(crate) share: Option<Box<Share>>,
}

impl Physical {
    pub(crate) fn new(device: usize, len: u64, page: u64) -> Self {
        let (bytes, mappings) = Default::default();
        Self { device, len, page, bytes, is_for_peers: false, owned: true, mappings, share: None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backing {
    Plain(u64),
    Virtual(u64),
    /// The device's view of registered host memory at this address.
    Host(u64),
}

#[derive(Clone, Copy)]
pub(crate) struct Mapping {
    pub(crate) len: u64,
    pub(crate) device: usize,
    pub(crate) backing: Backing,
    /// One bit for each other device that `aclrtMemSetAccess` has let in.
    pub(crate) granted: u64,
}

impl Mapping {
    pub(crate) fn new(len: u64, device: usize, backing: Backing) -> Self {
        Self { len, device, backing, granted: 0 }
    }
}

calls!(memory_call(s, a) {
    "aclrtMalloc" => s.malloc(a, 32),
    "aclrtMallocAlign32" => s.malloc(a, 0),
    "aclrtFree" => s.free(a.nonzero(0)?, false),
    "aclrtFreeWithDevSync" => s.free(a.nonzero(0)?, true),
    "aclrtGetMemInfo" => s.memory_info(a),
    // The runtime's own modules hold nothing here.
    "aclrtGetMemUsageInfo" => a.out(3)?.put(0_usize),
    "aclrtPointerGetAttributes" => s.pointer_attributes(a),
});

impl State {
    fn free_bytes(&self, device: usize) -> Outcome<u64> {
        Ok(self.room_beside(device, self.used_bytes(device)?))
    }

    fn room_beside(&self, device: usize, used: u64) -> u64 {
        self.config.capacity.saturating_sub(used).saturating_sub(self.devices[device].taken_by_others)
    }

    /// How far past a page boundary a plain or pinned allocation starts.
    pub(crate) fn skew(&self) -> u64 {
        if self.config.minimal_alignment { 64 } else { 0 }
    }

    pub(crate) fn require_page_size(&self, page: u64) -> Outcome {
        let supported = page < GIB || self.config.profile.is_910b();
        require(supported, RT_FEATURE_NOT_SUPPORT, "this chip has no 1 GiB pages")
    }

    pub(crate) fn take_physical(&mut self, device: usize, len: u64, page: u64) -> Outcome<u64> {
        let len = len.checked_next_multiple_of(page).unwrap_or(u64::MAX);
        let is_allowed = self.devices[device].physical.now.saturating_add(len) <= self.config.quota;
        require(is_allowed, STORAGE_OVER_LIMIT, "the quota is used up")?;
        let fits = |used| match self.room_beside(device, used) {
            free if len <= free => Ok(()),
            free => refuse(RT_MEMORY_ALLOCATION, format!("device {device} has {free} bytes free, not {len}")),
        };
        match &self.card {
            Some(card) => card.ledger(|ledger| {
                let device = self.card_device(device);
                fits(ledger.used(device)).map(|()| ledger.charge(device, len as i64))
            })?,
            None => fits(self.devices[device].physical.now)?,
        }
        self.devices[device].physical.add(len);
        let handle = self.new_handle();
        self.physical.insert(handle, Physical::new(device, len, page));
        Ok(handle)
    }

    pub(crate) fn memory(&mut self, handle: u64) -> &mut Physical {
        self.physical.get_mut(&handle).expect("mapped or owned memory exists")
    }

    /// Changes a record, and frees its memory if that leaves it neither owned nor mapped.
    pub(crate) fn release_physical(&mut self, handle: u64, change: impl FnOnce(&mut Physical)) {
        let memory = self.memory(handle);
        change(memory);
        if memory.owned {
            return;
        }
        self.end_export_of(handle);
        if self.physical[&handle].mappings.is_empty() {
            let memory = self.physical.remove(&handle).expect("just found");
            if memory.import().is_none() {
                self.devices[memory.device].physical.now -= memory.len;
            }
            self.return_to_card(&memory);
        }
    }

    pub(crate) fn remove_mapping(&mut self, start: u64) {
        let mapping = self.mappings.remove(&start).expect("the caller found the mapping");
        self.check_idle(start, mapping.len);
        match mapping.backing {
            Backing::Plain(handle) => {
                self.forget_keys_at(start);
                self.release_physical(handle, |memory| memory.owned = false);
                self.addresses.give_back(start);
                self.let_go(Resource::Allocation, start);
            }
            Backing::Virtual(handle) => {
                self.release_physical(handle, |memory| memory.mappings.retain(|&at| at != start));
                self.virtual_mappings.now -= 1;
                self.copy_holds.remove(&start);
                self.let_go(Resource::Mapping, start);
            }
            Backing::Host(_) => self.addresses.give_back(start),
        }
    }

    pub(crate) fn drop_memory_of(&mut self, device: usize) {
        for (start, mapping) in self.mappings.clone() {
            if mapping.device == device && !matches!(mapping.backing, Backing::Host(_)) {
                self.remove_mapping(start);
            }
        }
        let handles = self.physical.iter().filter(|(_, memory)| memory.device == device);
        for handle in handles.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.release_physical(handle, |memory| memory.owned = false);
            self.let_go(Resource::PhysicalHandle, handle);
        }
    }

    pub(crate) fn mapping_around(&self, address: u64) -> Option<(u64, Mapping)> {
        let (&start, &mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len).then_some((start, mapping))
    }

    /// The mappings that a range overlaps, each with its start.
    pub(crate) fn mappings_under(&self, start: u64, len: u64) -> Vec<(u64, Mapping)> {
        let first = self.mapping_around(start).map_or(start, |(base, _)| base);
        self.mappings.range(first..start.saturating_add(len)).map(|(&at, &mapping)| (at, mapping)).collect()
    }

    fn malloc(&mut self, args: Args, tail: u64) -> Outcome {
        let (out, size, policy) = (args.out(0)?, args.nonzero(1)?, args.int(2));
        let tail = if matches!(policy, 6 | 7) { 0 } else { tail };
        let Some(len) = size.checked_next_multiple_of(32).and_then(|len| len.checked_add(tail)) else {
            return refuse(INVALID_PARAM, "the padded size overflows");
        };
        let device = self.context()?.device;
        let huge_fits = len <= self.free_bytes(device)? / PAGE * PAGE;
        let page = match policy {
            0 | 3 if len > PAGE / 2 && huge_fits => PAGE,
            1 | 4 => PAGE,
            0 | 2 | 3 | 5 => SMALL_PAGE,
            6 | 7 => GIB,
            // Any other policy is the default, so 0x100 does not give DDR.
            _ if len >= PAGE => PAGE,
            _ => SMALL_PAGE,
        };
        self.require_page_size(page)?;
        // The gap after it makes an overrun a fault, and not a write to a neighbour.
        let start = self.addresses.take(len.saturating_add(SMALL_PAGE), PAGE)? + self.skew();
        let handle =
            self.take_physical(device, len, page).inspect_err(|_| self.addresses.give_back(start))?;
        self.memory(handle).is_for_peers = matches!(policy, 3..=5 | 7);
        self.mappings.insert(start, Mapping::new(len, device, Backing::Plain(handle)));
        self.hold(Resource::Allocation, start, len);
        out.put(start)
    }

    fn free(&mut self, start: u64, synchronize: bool) -> Outcome {
        let Some(&Mapping { backing: Backing::Plain(_), device, .. }) = self.mappings.get(&start) else {
            let detail = format!("{start:#x} is not the start of a live plain allocation");
            return self.misuse(Rule::WrongRelease, RT_PARAM_INVALID, detail);
        };
        self.forbid_free_under_key(start)?;
        if synchronize {
            self.synchronize_device(device)?;
        }
        self.remove_mapping(start);
        Ok(())
    }

    fn memory_info(&self, args: Args) -> Outcome {
        let (attribute, free, total) = (args.int(0), args.out(1)?, args.out(2)?);
        require((0..=17).contains(&attribute), INVALID_PARAM, "no such memory attribute")?;
        let device = self.context()?.device;
        let lacking = matches!(attribute, 0 | 2 | 3 | 6 | 7) && self.config.profile != Profile::Ascend310P;
        free.put(if lacking { 0 } else { self.free_bytes(device)? })?;
        total.put(if lacking { 0 } else { self.config.capacity })
    }

    fn pointer_attributes(&mut self, args: Args) -> Outcome {
        let (address, out) = (args.nonzero(0)?, args.out::<[u32; 7]>(1)?);
        let (id, location, page) = match self.mapping_around(address).map(|(_, m)| (m.device, m.backing)) {
            Some((device, Backing::Plain(id) | Backing::Virtual(id))) => (device, 1, self.memory(id).page),
            Some(_) => (0, 0, SMALL_PAGE),
            None if self.is_pinned(address, 1) => (0, 0, SMALL_PAGE),
            None => (0, 2, 0),
        };
        out.put([id as u32, location, page as u32, 0, 0, 0, 0])
    }
}
