//! The RDMA pool: one plain allocation that is never moved or unmapped, and the blocks inside it.

#[cfg(feature = "hccl")]
mod hccl;
mod register;

use std::sync::atomic::{AtomicBool, Ordering};

use couloir_core::{After, Range, Refusal, Request, round_up};
#[cfg(feature = "hccl")]
pub use hccl::find_hccl;
pub(super) use register::Registrations;
pub use register::{Region, Transport};

use super::epoch::{Handle, Place};
use super::overlay::FIXED_ALIGNMENT;
use super::usage::Tag;
use super::{Error, Owner, Result};
use crate::Pool;

/// The RDMA pools of one type. Blocks start on, and take, multiples of 512 bytes.
#[derive(Clone, Debug)]
pub struct RdmaPoolAllocator(pub(super) Handle);

pub(super) struct RdmaPool {
    pub(super) range: Range,
    pub(super) pool: Pool,
    /// Holds the range as its one live block. Users never see it, so nothing can free or suspend that.
    pub(super) backing: Pool,
    /// Whether a transport has it registered.
    exposed: AtomicBool,
}

impl RdmaPool {
    pub(super) fn is_exposed(&self) -> bool {
        self.exposed.load(Ordering::Relaxed)
    }
}

impl RdmaPoolAllocator {
    /// Makes the pool on `device`, of `size` bytes rounded up to 512. It counts against the device's budget, never
    /// grows, and lives until the manager is finalized.
    pub fn init_memory(&self, size: u64, device: u32) -> Result<()> {
        let (epoch, place) = (self.0.epoch(), self.0.place(device)?);
        let _turn = epoch.enter()?;
        if place.rdma.get().is_some() {
            return Err(Error::RdmaPoolExists);
        }
        let len = round_up(size, FIXED_ALIGNMENT).ok_or(Refusal::TooLarge(size))?;
        let backing = epoch.machine.pool(device, place.kind.placement(), true, place.source.clone())?;
        let allocated = backing.allocate(Request::new(len).align(FIXED_ALIGNMENT));
        let range =
            Range::new(allocated.map_err(|error| self.0.explain(error, "the RDMA pool", device))?, len);
        let pool = epoch.machine.fixed_pool(backing.clone())?;
        // SAFETY: the range is a block of the same driver, whose pool is closed only after this one, and which this
        // one keeps alive.
        unsafe { pool.add_range(range) }?;
        let _ = place.rdma.set(RdmaPool { range, pool, backing, exposed: AtomicBool::new(false) });
        Ok(())
    }

    /// Allocates a block of the pool on `device`, under the purpose `rdma`.
    pub fn malloc(&self, request: impl Into<Request>, device: u32) -> Result<u64> {
        self.allocate(request.into().tag(Tag::Rdma as u16), Tag::Rdma.name(), device)
    }

    /// Like [`malloc`](Self::malloc), with a purpose.
    pub fn malloc_for(&self, purpose: &str, request: impl Into<Request>, device: u32) -> Result<u64> {
        self.allocate(request.into().tag(self.open(device)?.0.purposes.tag(purpose)), purpose, device)
    }

    /// Frees a block, after the work on its stream. Remote peers must be done with it.
    pub fn free(&self, addr: u64, device: u32) -> Result<()> {
        self.free_after(addr, After::OwnStream, device)
    }

    /// Like [`free`](Self::free), after the work that `after` names.
    pub fn free_after(&self, addr: u64, after: After, device: u32) -> Result<()> {
        self.0.at_address(
            addr,
            device,
            |place| Some(&place.rdma.get()?.pool),
            |pool| pool.free_after(addr, after),
        )
    }

    /// The base and the size of the pool on `device`.
    pub fn range(&self, device: u32) -> Result<Range> {
        Ok(self.open(device)?.1.range)
    }

    /// Waits for the work on the block around `addr`, then copies from there into `bytes`.
    ///
    /// # Safety
    ///
    /// Nothing, here or remote, may write to those bytes meanwhile.
    pub unsafe fn read(&self, addr: u64, bytes: &mut [u8], device: u32) -> Result<()> {
        // SAFETY: passed on from the caller.
        Ok(unsafe { self.open(device)?.1.pool.read(addr, bytes) }?)
    }

    /// Waits for the work on the block around `addr`, then copies `bytes` there.
    ///
    /// # Safety
    ///
    /// Nothing, here or remote, may use those bytes meanwhile.
    pub unsafe fn write(&self, addr: u64, bytes: &[u8], device: u32) -> Result<()> {
        // SAFETY: passed on from the caller.
        Ok(unsafe { self.open(device)?.1.pool.write(addr, bytes) }?)
    }

    fn allocate(&self, request: Request, purpose: &str, device: u32) -> Result<u64> {
        self.open(device)?.1.pool.allocate(request).map_err(|error| {
            let here = (&Owner::RdmaBlocks, self.0.kind.memory(), Some(device));
            self.0.epoch().explain(error, purpose, |held| (&held.owner, held.memory, held.device) == here)
        })
    }

    fn open(&self, device: u32) -> Result<(&Place, &RdmaPool)> {
        self.0.existing(device)?.and_then(|place| Some((place, place.rdma.get()?))).ok_or(Error::NoRdmaPool)
    }
}
