//! Opening memory to remote peers, and keeping it in place for as long as they can reach it.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use couloir_core::Range;

use super::instance::Instance;
use super::pools::RdmaPool;
use super::transport::{Region, Registration, Transport, ranges_of};
use super::{Error, RdmaPoolAllocator, Result};
use crate::Pool;
use crate::devices::Devices;
use crate::os::fork::Process;

impl RdmaPoolAllocator {
    pub(super) fn register(
        &self,
        ranges: &[Range],
        device: u32,
        chosen: Option<Arc<dyn Transport>>,
        allow_foreign: bool,
    ) -> Result<()> {
        let (instance, (_, rdma)) = (self.0.instance(), self.open(device)?);
        let _guard = instance.enter()?;
        rdma.pool.ensure_not_gone()?;
        let mut taken = ranges_of(&instance.registrations.lock(), chosen.as_ref());
        let pool_is_new = !taken.contains(&rdma.range);
        taken.extend(pool_is_new.then_some(rdma.range));
        check_apart(ranges, taken)?;
        let held = ranges.iter().map(|&range| instance.hold(range, allow_foreign));
        let (mut regions, mut holds): (Vec<_>, Vec<_>) = held.collect::<Result<_>>()?;
        if pool_is_new {
            regions.push(region(&rdma.pool, rdma.range, device));
            holds.push(Box::new(rdma.backing.clone()));
        }
        if regions.is_empty() {
            return Ok(());
        }
        let transport = chosen.clone().map_or_else(|| built_in(&instance.devices), Ok)?;
        let (holds, process) = (ManuallyDrop::new(holds), Process::current());
        instance.expose(Registration { chosen, transport, regions, holds, process }, Some(rdma))
    }
}

fn built_in(devices: &Devices) -> Result<Arc<dyn Transport>> {
    cfg_if::cfg_if! {
        if #[cfg(feature = "hccl")] {
            let chip = devices.choice.vendor.as_ref().and_then(|vendor| vendor.chip());
            Ok(Arc::new(super::hccl::Hccl::open(devices.config.hccl_lib.clone(), chip.as_deref())?))
        } else {
            let _ = devices;
            Err(couloir_core::Refusal::Unsupported("this build has no `hccl` feature: set a transport").into())
        }
    }
}

fn region(pool: &Pool, range: Range, device: u32) -> Region {
    Region { range, device: (!pool.is_host_memory()).then_some(device) }
}

/// Refuses a range that is null, empty or wraps, or that overlaps another or one that is `taken`.
fn check_apart(ranges: &[Range], taken: Vec<Range>) -> Result<()> {
    let malformed =
        |range: &&Range| range.addr == 0 || range.len == 0 || range.addr.checked_add(range.len).is_none();
    if let Some(&range) = ranges.iter().find(malformed) {
        return Err(Error::BadRange { range, reason: "it is null, empty or wraps" });
    }
    let mut all = taken;
    all.extend(ranges);
    all.sort_unstable_by_key(|range| range.addr);
    all.windows(2).find(|pair| pair[0].end() > pair[1].addr).map_or(Ok(()), |pair| {
        let range = if ranges.contains(&pair[1]) { pair[1] } else { pair[0] };
        Err(Error::BadRange { range, reason: "it overlaps the RDMA pool or another registered range" })
    })
}

fn is_mapped(range: Range) -> bool {
    let pages = range.widen_to(crate::os::limits::os_page());
    let Some((Ok(addr), Ok(len))) =
        pages.map(|pages| (usize::try_from(pages.addr), usize::try_from(pages.len)))
    else {
        return false;
    };
    // SAFETY: an asynchronous `msync` changes nothing, and fails if any page is not mapped.
    unsafe { libc::msync(std::ptr::without_provenance_mut(addr), len, libc::MS_ASYNC) == 0 }
}

impl Instance {
    /// Registers one range, which may lie in an RDMA pool or overlap an earlier one, with a transport of its own.
    #[cfg(feature = "hccl")]
    pub(super) fn register_one(&self, range: Range, transport: Arc<dyn Transport>) -> Result<()> {
        let _guard = self.enter()?;
        check_apart(&[range], Vec::new())?;
        let mut pools = self.pools.iter().filter_map(|pools| Some((pools.rdma.get()?, pools.device)));
        let around = pools.find(|(rdma, _)| rdma.range.contains(range.addr));
        let (region, hold) = match around {
            Some((rdma, _)) if !rdma.range.covers(range) => {
                return Err(Error::BadRange { range, reason: "it runs past the RDMA pool" });
            }
            Some((rdma, device)) => {
                rdma.pool.ensure_not_gone()?;
                (region(&rdma.pool, range, device), Box::new(rdma.backing.clone()) as _)
            }
            None => self.hold(range, true)?,
        };
        let (chosen, regions, holds) = (Some(transport.clone()), vec![region], ManuallyDrop::new(vec![hold]));
        let registration = Registration { chosen, transport, regions, holds, process: Process::current() };
        self.expose(registration, around.map(|(rdma, _)| rdma))
    }

    /// Calls the transport, and records its success. `rdma` is the pool that peers can then reach.
    fn expose(&self, new: Registration, rdma: Option<&RdmaPool>) -> Result<()> {
        // Set first, since a transport that panics may have registered some of the regions.
        let newly_exposed = rdma.filter(|rdma| !rdma.exposed.swap(true, Ordering::Relaxed));
        // SAFETY: `holds` keeps the regions in place until they are deregistered, and is leaked otherwise. No safe
        // call borrows them. For foreign ones, our caller vouches.
        if let Err(error) = unsafe { new.transport.register(&new.regions) } {
            newly_exposed.inspect(|rdma| rdma.exposed.store(false, Ordering::Relaxed));
            drop(ManuallyDrop::into_inner(new.holds));
            return Err(error);
        }
        self.registrations.lock().push(new);
        Ok(())
    }

    /// Finds who owns `range`, and returns something that keeps it in place.
    fn hold(&self, range: Range, allow_foreign: bool) -> Result<(Region, Box<dyn Any + Send>)> {
        let refuse = |reason| Err(Error::BadRange { range, reason });
        if let Some((whole, hold)) = self.variables.hold(range.addr) {
            let region = Region { range, device: None };
            return if whole.covers(range) {
                Ok((region, hold))
            } else {
                refuse("it runs past its variable")
            };
        }
        let hosts = self.hosts.iter().filter_map(|slot| Some((&slot.get()?.pool, 0)));
        let mut pools = self.pools.iter().map(|pools| (&pools.pool, pools.device)).chain(hosts);
        let Some((pool, device)) = pools.find(|(pool, _)| pool.owns(range.addr)) else {
            return match (allow_foreign, is_mapped(range)) {
                (true, true) => Ok((Region { range, device: None }, Box::new(()))),
                (false, true) => refuse("it is not a variable or a block of this manager"),
                (_, false) => refuse("it is not mapped"),
            };
        };
        let Ok(live) = pool.block_containing(range.addr) else {
            return refuse("it is not inside one live block");
        };
        if !live.addressed {
            return refuse("it belongs to a key, a session or a buffer");
        }
        // Until it is pinned, another thread can resize it.
        let pin = pool.pin_block(live.block)?;
        if !Range::new(live.block.addr(), pool.core().info(live.block)?.size).covers(range) {
            return refuse("it is not inside one live block");
        }
        Ok((region(pool, range, device), Box::new(pin)))
    }

    /// Ends every registration, and lists those that have to stay.
    pub(super) fn deregister_all(&self) -> Vec<(String, Error)> {
        let registrations = std::mem::take(&mut *self.registrations.lock());
        let (mut kept, mut exposed, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        for known in registrations.into_iter().rev() {
            // Those of a forked child's parent are not the child's to end.
            let is_inherited = known.process.has_forked();
            let outcome = if is_inherited { Ok(()) } else { known.transport.deregister(&known.regions) };
            let ranges = known.regions.iter().map(|region| region.range);
            let Err(error) = outcome else {
                ended.extend(ranges);
                drop(ManuallyDrop::into_inner(known.holds));
                continue;
            };
            for range in ranges {
                kept.push((format!("{} registered bytes at {:#x}", range.len, range.addr), error.clone()));
                exposed.push(range);
            }
        }
        for rdma in self.pools.iter().filter_map(|pools| pools.rdma.get()) {
            if ended.contains(&rdma.range) && !exposed.iter().any(|&range| rdma.range.covers(range)) {
                rdma.exposed.store(false, Ordering::Relaxed);
            }
        }
        kept
    }
}
