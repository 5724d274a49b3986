//! Ordinary host memory, and buffers that others own.

use std::any::Any;

use couloir_core::{Range, Refusal, Request};

use crate::manager::Result;
use crate::manager::instance::Handle;
use crate::manager::pools::HostPool;
use crate::manager::usage::Tag;

/// Host memory that is not pinned and not zeroed, aligned to 64 bytes.
#[derive(Clone, Debug)]
pub struct HostMemAllocator(pub(in crate::manager) Handle);

impl HostMemAllocator {
    /// Allocates a block under the purpose `host`, and returns its address.
    pub fn malloc(&self, size: u64) -> Result<u64> {
        self.allocate(self.host()?, Tag::Host as u16, Tag::Host.name(), size)
    }

    /// Like [`malloc`](Self::malloc), with a purpose.
    pub fn malloc_for(&self, purpose: &str, size: u64) -> Result<u64> {
        let host = self.host()?;
        self.allocate(host, host.purposes.tag(purpose), purpose, size)
    }

    /// Keeps `share`, such as an `Arc` of the bytes in `buffer`, until the buffer's address is freed. Returns that
    /// address. Adopting it again replaces the share.
    pub fn adopt(&self, buffer: Range, share: impl Any + Send) -> Result<u64> {
        let host = self.host()?;
        if buffer.addr == 0 || host.pool.owns(buffer.addr) {
            return Err(Refusal::BadRange(buffer).into());
        }
        let share = Box::new(share);
        let _dropped_unlocked = host.adopted.lock().insert(buffer.addr, (buffer.len, share));
        self.0.instance().ensure_open().map(|()| buffer.addr).inspect_err(|_| host.drop_adopted())
    }

    /// Frees a block, or drops the share in an adopted buffer.
    pub fn free(&self, addr: u64) -> Result<()> {
        let host = self.host()?;
        host.pool.free(addr).or_else(|error| {
            let share = host.adopted.lock().remove(&addr);
            share.map(drop).ok_or_else(|| self.0.instance().unless_closed(error))
        })
    }

    fn allocate(&self, host: &HostPool, tag: u16, purpose: &str, size: u64) -> Result<u64> {
        let allocated = host.pool.allocate(Request::new(size).tag(tag));
        allocated
            .map_err(|error| self.0.instance().explain(error, purpose, |holding| holding.device.is_none()))
    }

    fn host(&self) -> Result<&HostPool> {
        let instance = self.0.instance();
        instance.ensure_open()?;
        let slot = &instance.hosts[self.0.kind.index()];
        if let Some(host) = slot.get() {
            return Ok(host);
        }
        let _guard = instance.enter()?;
        HostPool::open(&instance.devices, self.0.kind.memory()).map(|host| slot.get_or_init(|| host))
    }
}
