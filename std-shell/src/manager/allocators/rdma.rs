//! The RDMA pool: one plain allocation that is never moved or unmapped, and the blocks inside it.

use couloir_core::{After, Range, Request};

use crate::manager::instance::Handle;
use crate::manager::pools::{RdmaPool, TypedPools};
use crate::manager::usage::Tag;
use crate::manager::{Error, Owner, Result};

/// The RDMA pools of one type. Blocks start on, and take, multiples of 512 bytes.
#[derive(Clone, Debug)]
pub struct RdmaPoolAllocator(pub(in crate::manager) Handle);

impl RdmaPoolAllocator {
    /// Makes the pool on `device`, of `size` bytes rounded up to 512. It counts against the device's budget, never
    /// grows, and lives until the manager is finalized.
    pub fn init_memory(&self, size: u64, device: u32) -> Result<()> {
        let (instance, pools) = (self.0.instance(), self.0.pools(device)?);
        let _guard = instance.enter()?;
        if pools.rdma.get().is_some() {
            return Err(Error::RdmaPoolExists);
        }
        let opened = RdmaPool::open(&instance.devices, pools, size);
        let _ = pools.rdma.set(opened.map_err(|error| self.0.explain(error, "the RDMA pool", device))?);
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
            |pools| Some(&pools.rdma.get()?.pool),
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
            self.0.instance().explain(error, purpose, |held| (&held.owner, held.memory, held.device) == here)
        })
    }

    pub(in crate::manager) fn open(&self, device: u32) -> Result<(&TypedPools, &RdmaPool)> {
        self.0.existing(device)?.and_then(|pools| Some((pools, pools.rdma.get()?))).ok_or(Error::NoRdmaPool)
    }
}
