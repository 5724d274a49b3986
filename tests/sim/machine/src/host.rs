//! Host memory that a device or a network card can reach: pinned, registered, GMem and RDMA.

use crate::addresses::{PAGE, WINDOW};
use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::footprint::Touch;
use crate::memory::{Backing, Mapping, SMALL_PAGE};
use crate::report::{Resource, Rule};
use crate::state::{State, calls};

/// `aclrtHostRegisterV2`'s flags: mapped, I/O memory, read-only and pinned.
const REGISTER_FLAGS: u64 = 0x2 | 0x4 | 0x8 | 0x1000_0000;

/// Anonymous memory of our own.
pub(crate) struct OsMapping {
    pub(crate) start: u64,
    len: usize,
}

impl OsMapping {
    pub(crate) fn new(len: usize, sharing: i32) -> Option<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags | sharing, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start as u64, len })
    }
}

impl Drop for OsMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its owner has stopped using it.
        unsafe { libc::munmap(self.start as *mut _, self.len) };
    }
}

pub(crate) struct HostRegion {
    len: u64,
    /// The memory itself, if it came from `aclrtMallocHost`.
    allocation: Option<OsMapping>,
    /// The address that `aclrtHostRegister` gave it.
    device_view: Option<u64>,
}

calls!(host_call(s, a) {
    "aclrtMallocHost" => s.malloc_host(a),
    "aclrtFreeHost" => s.free_host(a.nonzero(0)?),
    "aclrtHostRegister" => {
        let (start, len, out) = (a.nonzero(0)?, a.nonzero(1)?, a.out(3)?);
        require(matches!(a.int(2), 0 | 4 | 8), INVALID_PARAM, "no such type of registration")?;
        out.put(s.register_host(start, len)?)
    },
    "aclrtHostRegisterV2" => {
        require(a[2] != 0 && a[2] & !REGISTER_FLAGS == 0, INVALID_PARAM, "bad registration flags")?;
        s.register_host(a.nonzero(0)?, a.nonzero(1)?).map(drop)
    },
    "aclrtHostGetDevicePointer" => {
        require(a[2] == 0, INVALID_PARAM, "flags must be 0")?;
        match s.device_view_around(a.nonzero(0)?) {
            Some((host, _, view)) => a.out(1)?.put(view + (a[0] - host)),
            None => refuse(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
        }
    },
    "aclrtHostUnregister" => s.unregister_host(a.nonzero(0)?),
    "couloirSimShareHost" => s.share_host(a.nonzero(0)?, a[1]),
    "gmemFreeEager" => s.free_eager(a),
    "gmemPrefetch" | "gmemGetNumaId" => s.require_gmem(),
});

impl State {
    pub(crate) fn is_pinned(&self, start: u64, len: u64) -> bool {
        let region = self.host_regions.range(..=start).next_back();
        region.is_some_and(|(base, region)| start.saturating_add(len) <= base + region.len)
    }

    /// The host address, length and device address of the registration that holds a host address.
    pub(crate) fn device_view_around(&self, address: u64) -> Option<(u64, u64, u64)> {
        let (&host, region) = self.host_regions.range(..=address).next_back()?;
        let view = region.device_view?;
        let len = self.mappings.get(&view)?.len;
        (address - host < len).then_some((host, len, view))
    }

    pub(crate) fn check_not_registered(&mut self, start: u64, len: u64) {
        if self.rdma_ranges.iter().any(|&(at, size)| Touch::write(at, size).overlaps(start, len)) {
            self.violation(Rule::RegisteredMemoryMoved, &format!("{start:#x} is registered for RDMA"));
        }
    }

    fn malloc_host(&mut self, args: Args) -> Outcome {
        let (out, len) = (args.out(0)?, args.nonzero(1)?);
        self.context()?;
        require(len <= self.config.max_pinned, RT_MEMORY_ALLOCATION, "too much pinned memory for one call")?;
        let Some(memory) = OsMapping::new(len.saturating_add(self.skew()) as usize, libc::MAP_PRIVATE) else {
            return refuse(RT_MEMORY_ALLOCATION, "the host is out of memory");
        };
        let start = memory.start + self.skew();
        self.host_regions.insert(start, HostRegion { len, allocation: Some(memory), device_view: None });
        self.pinned.add(len);
        self.hold(Resource::Pinned, start, len);
        out.put(start)
    }

    fn free_host(&mut self, start: u64) -> Outcome {
        self.open_default_device()?;
        let Some(&HostRegion { len, allocation: Some(_), device_view: None }) = self.host_regions.get(&start)
        else {
            let detail = format!("{start:#x} is not the start of a live, unregistered pinned allocation");
            return self.misuse(Rule::WrongRelease, RT_PARAM_INVALID, detail);
        };
        self.check_idle(start, len);
        self.host_regions.remove(&start);
        self.pinned.now -= len;
        self.let_go(Resource::Pinned, start);
        Ok(())
    }

    /// Gives the device's address for the memory.
    fn register_host(&mut self, start: u64, len: u64) -> Outcome<u64> {
        let able = self.config.profile.is_910b();
        require(able, RT_FEATURE_NOT_SUPPORT, "this chip cannot register host memory")?;
        let device = self.context()?.device;
        let valid = start.is_multiple_of(SMALL_PAGE) && !WINDOW.contains(&start);
        require(valid, RT_PARAM_INVALID, "not a host address aligned to 4 KiB")?;
        if let Some((&base, region)) = self.host_regions.range(..start.saturating_add(len)).next_back() {
            let pinned_only = base == start && len <= region.len && region.device_view.is_none();
            let apart = base + region.len <= start;
            require(apart || pinned_only, HOST_MEMORY_ALREADY_REGISTERED, "the memory is registered")?;
        }
        let view = self.addresses.take(len.saturating_add(SMALL_PAGE), PAGE)?;
        self.mappings.insert(view, Mapping::new(len, device, Backing::Host(start)));
        let new = HostRegion { len, allocation: None, device_view: None };
        self.host_regions.entry(start).or_insert(new).device_view = Some(view);
        self.hold(Resource::HostRegistration, start, len);
        Ok(view)
    }

    fn unregister_host(&mut self, start: u64) -> Outcome {
        let Some(view) = self.host_regions.get_mut(&start).and_then(|region| region.device_view.take())
        else {
            let detail = format!("{start:#x} is not registered");
            return self.misuse(Rule::WrongRelease, HOST_MEMORY_NOT_REGISTERED, detail);
        };
        self.remove_mapping(view);
        if let HostRegion { len, allocation: None, .. } = self.host_regions[&start] {
            self.check_idle(start, len);
            self.host_regions.remove(&start);
        }
        self.let_go(Resource::HostRegistration, start);
        Ok(())
    }

    /// Lets kernels reach a host mapping, as GMem's flag to `mmap` does. A length of 0 ends that.
    fn share_host(&mut self, start: u64, len: u64) -> Outcome {
        let shared = |region: &HostRegion| region.allocation.is_none() && region.device_view.is_none();
        require(self.host_regions.get(&start).is_none_or(shared), INVALID_PARAM, "the memory is pinned")?;
        match len {
            0 => self.host_regions.remove(&start),
            _ => self.host_regions.insert(start, HostRegion { len, allocation: None, device_view: None }),
        };
        Ok(())
    }

    fn require_gmem(&self) -> Outcome {
        require(self.config.gmem, -1, "the kernel has no GMem")
    }

    fn free_eager(&mut self, args: Args) -> Outcome {
        self.require_gmem()?;
        require(args[2] == 0, -1, "no thread is subscribed to the stream's callbacks")?;
        let (Some(start), Some(end)) = (args[0].checked_next_multiple_of(PAGE), args[0].checked_add(args[1]))
        else {
            return refuse(-libc::EINVAL, "the range wraps");
        };
        let len = (end / PAGE * PAGE).saturating_sub(start);
        if len > 0 {
            self.check_idle(start, len);
            self.check_not_registered(start, len);
            // SAFETY: the caller gives up the contents of the range, by the call's contract.
            let result = unsafe { libc::madvise(start as *mut _, len as usize, libc::MADV_DONTNEED) };
            require(result == 0, -libc::EINVAL, "the range is not mapped")?;
            self.eagerly_freed += len;
        }
        Ok(())
    }
}
