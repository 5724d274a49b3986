//! Ordinary host memory, and buffers that others own.

use std::any::Any;

use couloir_core::{Range, Refusal, Request};

use crate::Pool;
use crate::manager::epoch::{Handle, Map};
use crate::manager::locks::Guarded;
use crate::manager::usage::{Purposes, Tag};
use crate::manager::{MemType, Result};

/// Host memory that is not pinned and not zeroed, aligned to 64 bytes.
#[derive(Clone, Debug)]
pub struct HostMemAllocator(pub(in crate::manager) Handle);

/// The size and the owner of each adopted buffer, by address.
type Adopted = Map<u64, (u64, Box<dyn Any + Send>)>;

pub(in crate::manager) struct HostPlace {
    pub(in crate::manager) memory: MemType,
    pub(in crate::manager) pool: Pool,
    pub(in crate::manager) purposes: Purposes,
    adopted: Guarded<Adopted>,
}

impl HostMemAllocator {
    /// Allocates a block under the purpose `host`, and returns its address.
    pub fn malloc(&self, size: u64) -> Result<u64> {
        self.allocate(self.place()?, Tag::Host as u16, Tag::Host.name(), size)
    }

    /// Like [`malloc`](Self::malloc), with a purpose.
    pub fn malloc_for(&self, purpose: &str, size: u64) -> Result<u64> {
        let place = self.place()?;
        self.allocate(place, place.purposes.tag(purpose), purpose, size)
    }

    /// Keeps `share`, such as an `Arc` of the bytes in `buffer`, until the buffer's address is freed. Returns that
    /// address. Adopting it again replaces the share.
    pub fn adopt(&self, buffer: Range, share: impl Any + Send) -> Result<u64> {
        let place = self.place()?;
        if buffer.addr == 0 || place.pool.owns(buffer.addr) {
            return Err(Refusal::BadRange(buffer).into());
        }
        let share = Box::new(share);
        let _dropped_unlocked = place.adopted.lock().insert(buffer.addr, (buffer.len, share));
        self.0.epoch().ensure_open().map(|()| buffer.addr).inspect_err(|_| place.drop_adopted())
    }

    /// Frees a block, or drops the share in an adopted buffer.
    pub fn free(&self, addr: u64) -> Result<()> {
        let place = self.place()?;
        place.pool.free(addr).or_else(|error| {
            let share = place.adopted.lock().remove(&addr);
            share.map(drop).ok_or_else(|| self.0.epoch().unless_closed(error))
        })
    }

    fn allocate(&self, place: &HostPlace, tag: u16, purpose: &str, size: u64) -> Result<u64> {
        let allocated = place.pool.allocate(Request::new(size).tag(tag));
        allocated.map_err(|error| self.0.epoch().explain(error, purpose, |holding| holding.device.is_none()))
    }

    fn place(&self) -> Result<&HostPlace> {
        let epoch = self.0.epoch();
        epoch.ensure_open()?;
        let slot = &epoch.hosts[self.0.kind.index()];
        if let Some(place) = slot.get() {
            return Ok(place);
        }
        let _turn = epoch.enter()?;
        let (memory, pool) = (self.0.kind.memory(), epoch.machine.host_pool()?);
        let place = HostPlace { memory, pool, purposes: Purposes::default(), adopted: Guarded::default() };
        Ok(slot.get_or_init(|| place))
    }
}

impl HostPlace {
    /// The bytes and the number of adopted buffers, if there are any.
    pub(in crate::manager) fn adopted_total(&self) -> Option<(u64, u64)> {
        let adopted = self.adopted.lock();
        let bytes = adopted.values().map(|(size, _)| *size).reduce(u64::saturating_add)?;
        Some((bytes, adopted.len() as u64))
    }

    pub(in crate::manager) fn drop_adopted(&self) {
        let _dropped_unlocked = std::mem::take(&mut *self.adopted.lock());
    }
}
