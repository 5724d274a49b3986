//! Reservations, physical handles and the mappings between them.

use crate::addresses::{GIB, PAGE, WINDOW};
use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::memory::{Backing, Mapping};
use crate::report::{Resource, Rule};
use crate::state::{State, calls};

pub(crate) struct Reservation {
    len: u64,
    /// The device whose memory was first mapped here.
    device: Option<usize>,
    /// Whether the handle that was first mapped here was imported.
    imported: Option<bool>,
}

/// `aclrtPhysicalMemProp`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Properties {
    handle_type: u32,
    allocation_type: u32,
    attribute: u32,
    location_id: i32,
    location_type: u32,
    reserve: u64,
}

/// `aclrtMemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
struct AccessDescription {
    flags: u32,
    location_id: i32,
    location_type: u32,
    reserved: [u8; 12],
}

const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

calls!(virtual_memory_call(s, a) {
    "aclrtReserveMemAddress" => s.with_virtual_memory()?.reserve(a),
    "aclrtReleaseMemAddress" => s.with_virtual_memory()?.release(a.nonzero(0)?),
    "aclrtMallocPhysical" => s.with_virtual_memory()?.malloc_physical(a),
    "aclrtFreePhysical" => s.with_virtual_memory()?.free_physical(a.nonzero(0)?),
    "aclrtMapMem" => s.with_virtual_memory()?.map(a),
    "aclrtUnmapMem" => s.with_virtual_memory()?.unmap(a.nonzero(0)?),
    "aclrtMemGetAllocationGranularity" => s.with_virtual_memory()?.granularity(a),
    "aclrtMemSetAccess" => s.with_virtual_memory()?.set_access(a),
});

impl State {
    pub(crate) fn with_virtual_memory(&mut self) -> Outcome<&mut Self> {
        require(self.config.virtual_memory, RT_FEATURE_NOT_SUPPORT, "the driver has no virtual memory")?;
        Ok(self)
    }

    /// The device and the page size that the properties ask for.
    fn placement(&self, properties: Properties) -> Outcome<(usize, u64)> {
        let Properties { handle_type: 0, allocation_type: 0, location_type: ON_DEVICE, reserve: 0, .. } =
            properties
        else {
            return refuse(INVALID_PARAM, "bad handle type, allocation type, location or reserved field");
        };
        let page = match properties.attribute {
            4 | 5 | 12 | 13 | 15 | 16 => PAGE,
            10 | 14 | 17 => GIB,
            _ => return refuse(INVALID_PARAM, "virtual memory cannot have this attribute"),
        };
        self.require_page_size(page)?;
        Ok((self.device_index(properties.location_id)?, page))
    }

    fn granularity(&self, args: Args) -> Outcome {
        require(self.config.granularity_query, RT_FEATURE_NOT_SUPPORT, "the driver has no such query")?;
        require(matches!(args.int(1), 0 | 1), INVALID_PARAM, "no such option")?;
        args.out(2)?.put(self.placement(args.read(0, 0)?)?.1)
    }

    fn reserve(&mut self, args: Args) -> Outcome {
        let (out, size) = (args.out(0)?, args.nonzero(1)?);
        require(args[4] <= 1, INVALID_PARAM, "flags must be 0 or 1")?;
        let align = if size >= GIB { GIB } else { PAGE };
        require(args[2] == 0, RT_PARAM_INVALID, "the alignment must be 0")?;
        require(args[3].is_multiple_of(align), RT_PARAM_INVALID, "the chosen address is not aligned")?;
        require(size <= self.config.max_reservation, RT_MEMORY_ALLOCATION, "the reservation is too large")?;
        let taken = if size > GIB / 2 { size.min(WINDOW.end).next_multiple_of(GIB) } else { size };
        let start = match args[3] {
            0 => self.addresses.take(taken, align)?,
            chosen => self.addresses.take_at(chosen, taken)?,
        };
        let len = size.next_multiple_of(PAGE);
        self.reservations.insert(start, Reservation { len, device: None, imported: None });
        self.reserved_addresses.add(len);
        self.hold(Resource::Reservation, start, len);
        out.put(start)
    }

    fn release(&mut self, start: u64) -> Outcome {
        let Some(reservation) = self.reservations.get(&start) else {
            let detail = format!("{start:#x} is not the start of a reservation");
            return self.misuse(Rule::WrongRelease, RT_PARAM_INVALID, detail);
        };
        // A client may try this after an unmap that failed, so the refusal is not a violation.
        let mapped = self.mappings.range(start..start + reservation.len).next().is_some();
        require(!mapped, RT_DRV_INTERNAL_ERROR, "the reservation still has mappings")?;
        self.reserved_addresses.now -= reservation.len;
        self.reservations.remove(&start);
        self.addresses.give_back(start);
        self.let_go(Resource::Reservation, start);
        Ok(())
    }

    fn malloc_physical(&mut self, args: Args) -> Outcome {
        let (out, len) = (args.out(0)?, args.nonzero(1)?);
        require(args[3] == 0, INVALID_PARAM, "flags must be 0")?;
        let properties: Properties = args.read(2, 0)?;
        let (device, page) = self.placement(properties)?;
        require(self.devices[device].contexts > 0, RT_CONTEXT_NULL, "the device has not been opened")?;
        let handle = self.take_physical(device, len, page)?;
        self.memory(handle).is_for_peers = (15..=17).contains(&properties.attribute);
        self.hold(Resource::PhysicalHandle, handle, len.next_multiple_of(page));
        out.put(handle)
    }

    fn free_physical(&mut self, handle: u64) -> Outcome {
        if !self.physical.get(&handle).is_some_and(|memory| memory.owned) {
            let detail = format!("{handle:#x} is not a live physical handle");
            return self.misuse(Rule::WrongRelease, RT_PARAM_INVALID, detail);
        }
        self.release_physical(handle, |memory| memory.owned = false);
        self.let_go(Resource::PhysicalHandle, handle);
        Ok(())
    }

    fn map(&mut self, args: Args) -> Outcome {
        let (start, len, handle) = (args.nonzero(0)?, args.nonzero(1)?, args.nonzero(3)?);
        require(args[4] == 0, INVALID_PARAM, "flags must be 0")?;
        require(args[2] == 0, RT_PARAM_INVALID, "the offset must be 0")?;
        let allows_aliases = self.allows_aliases();
        let Some(memory) = self.physical.get_mut(&handle).filter(|memory| memory.owned) else {
            return self.stale("physical handle", handle);
        };
        let driver = |holds, why| require(holds, RT_DRV_INTERNAL_ERROR, why);
        driver(start % memory.page == 0, "the address is not a multiple of the granularity")?;
        driver(len == memory.len, "a handle is mapped whole")?;
        driver(allows_aliases || memory.mappings.is_empty(), "the handle is already mapped")?;
        let (device, end) = (memory.device, start.saturating_add(len));
        let around = self.reservations.range_mut(..=start).next_back();
        let Some((_, reservation)) = around.filter(|(base, reservation)| end <= **base + reservation.len)
        else {
            return driver(false, "the range is not inside a reservation");
        };
        let last = self.mappings.range(..end).next_back();
        driver(last.is_none_or(|(at, mapping)| at + mapping.len <= start), "the range is already mapped")?;
        driver(*reservation.device.get_or_insert(device) == device, "a reservation serves one device")?;
        let imported = memory.import().is_some();
        let unmixed = *reservation.imported.get_or_insert(imported) == imported;
        driver(unmixed, "a reservation serves own handles or imported ones, not both")?;
        memory.mappings.push(start);
        self.mappings.insert(start, Mapping::new(len, device, Backing::Virtual(handle)));
        self.virtual_mappings.add(1);
        self.hold(Resource::Mapping, start, len);
        Ok(())
    }

    fn unmap(&mut self, start: u64) -> Outcome {
        let Some(&Mapping { backing: Backing::Virtual(_), len, .. }) = self.mappings.get(&start) else {
            let detail = format!("{start:#x} is not the start of a mapping");
            return self.misuse(Rule::WrongRelease, RT_DRV_INTERNAL_ERROR, detail);
        };
        self.require_not_busy(start)?;
        self.check_not_registered(start, len);
        self.remove_mapping(start);
        Ok(())
    }

    /// A grant belongs to one mapping, so a page that moves has to be granted again.
    fn set_access(&mut self, args: Args) -> Outcome {
        let (start, len, count) = (args.nonzero(0)?, args.nonzero(1)?, args.nonzero(3)?);
        let whole = |mapping: &&Mapping| mapping.len == len && matches!(mapping.backing, Backing::Virtual(_));
        let Some(mut mapping) = self.mappings.get(&start).filter(whole).copied() else {
            return refuse(RT_DRV_INTERNAL_ERROR, "the range is not exactly one mapping");
        };
        for index in 0..count {
            let grant: AccessDescription = args.read(2, index)?;
            let valid = matches!(grant.flags, 0 | 1 | 3) && grant.location_type == ON_DEVICE;
            require(valid && grant.reserved == [0; 12], INVALID_PARAM, "bad access description")?;
            require(grant.flags == READ_WRITE, RT_FEATURE_NOT_SUPPORT, "a grant is for reading and writing")?;
            // The runtime passes this number to the driver without translating it.
            let Some(device) = self.visible_device(self.physical_number(grant.location_id as u64)) else {
                return refuse(RT_INVALID_DEVICEID, "the driver has no visible device of this number");
            };
            let connected = device == mapping.device || self.config.peer_access;
            require(connected, RT_FEATURE_NOT_SUPPORT, "the devices are not connected")?;
            mapping.granted |= 1 << device;
        }
        self.mappings.insert(start, mapping);
        Ok(())
    }
}
