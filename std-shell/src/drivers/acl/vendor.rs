//! Ascend as the [`Vendor`].

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::backend::{AclBackend, AclMemory};
use super::card::{Card, MemoryType};
use super::{code, runtime::Runtime};
use crate::budget::{Budget, PoolList};
use crate::drivers::{Driver, Location, Vendor};
use crate::{BackendKind, Config, Error, Result};

/// `None` if ACL is not installed, and `config` does not insist on it.
pub(crate) fn load(config: &Config) -> Result<Option<Arc<dyn Vendor>>> {
    match Runtime::open(config.acl_lib.clone()) {
        Err(Error::Load(error)) if !error.is_installed() && config.backend != Some(BackendKind::Acl) => {
            Ok(None)
        }
        runtime => Ok(Some(Arc::new(runtime.inspect(|runtime| runtime.note_timeout(config.timeout))?))),
    }
}

impl Vendor for Runtime {
    fn device_count(&self) -> u32 {
        Runtime::device_count(*self)
    }

    fn current_device(&self) -> Result<u32> {
        Runtime::current_device(*self)
    }

    fn chip(&self) -> Option<String> {
        Runtime::chip(*self)
    }

    fn budget(&self, device: u32) -> Result<&Budget> {
        Ok(&self.device(device)?.budget)
    }

    fn pools(&self) -> &PoolList {
        Runtime::pools(*self)
    }

    fn driver(
        &self,
        location: Location,
        may_page: bool,
        device: u32,
        config: &Config,
    ) -> Result<Arc<dyn Driver>> {
        let memory = match location {
            Location::Main if may_page => return Ok(Arc::new(AclBackend::paged(*self, device, config)?)),
            Location::Main => AclMemory::Segments(MemoryType::Hbm),
            Location::LowBandwidth => AclMemory::Segments(MemoryType::Ddr),
            Location::PeerToPeer => AclMemory::Segments(MemoryType::P2p),
            Location::PinnedHost => AclMemory::Pinned,
        };
        Ok(Arc::new(AclBackend::new(*self, device, memory, config)?))
    }

    fn synchronize(&self, device: u32, timeout: Duration) -> Result<()> {
        self.device(device)?.synchronize(timeout).map_err(code::wait_error)
    }

    /// Only A2, A3 and 950 chips can do this, and Linux up to 5.10 only for ACL's own pinned memory.
    unsafe fn map_host(
        &self,
        device: u32,
        memory: NonNull<u8>,
        len: u64,
    ) -> Result<(u64, Box<dyn Any + Send>)> {
        const MAPPED: u32 = 0;
        let (device, host, mut on_device) = (self.device(device)?, memory.as_ptr().expose_provenance(), 0);
        // SAFETY: the caller vouches for the memory.
        device.run(|api| unsafe { api.register_host(host, len, MAPPED, &mut on_device) })?;
        Ok((on_device as u64, Box::new(HostRegistration { device, host })))
    }
}

/// Host memory that is mapped for a device, until this is dropped.
struct HostRegistration {
    device: &'static Card,
    host: usize,
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        // This cannot be put off, since other memory may take the address.
        // SAFETY: the memory was registered at this address, and is still mapped.
        code::insist_or_warn(|| self.device.run(|api| unsafe { api.unregister_host(self.host) }));
    }
}
