//! Host memory that a device can reach.

use std::ptr::NonNull;

use super::card::Card;
use super::code::insist_or_warn;
use super::runtime::Runtime;
use crate::Error;

/// Host memory that is mapped for a device, until this is dropped. Wait for the work that uses it first.
#[derive(derive_more::Debug)]
#[debug("HostRegistration({host:#x} at {on_device:#x} on device {})", device.id)]
#[must_use = "dropping it unregisters the memory"]
pub struct HostRegistration {
    device: &'static Card,
    host: usize,
    on_device: usize,
}

impl Runtime {
    /// Maps `len` bytes of host memory for `device` with `aclrtHostRegister`. `memory` must be aligned to 4 KiB.
    ///
    /// # Errors
    /// Only A2, A3 and 950 chips can do this, and Linux up to 5.10 only for ACL's own pinned memory.
    ///
    /// # Safety
    /// The memory must stay mapped until the registration is dropped.
    pub unsafe fn register_host(
        self,
        device: u32,
        memory: NonNull<u8>,
        len: u64,
    ) -> Result<HostRegistration, Error> {
        const MAPPED: u32 = 0;
        let (device, host, mut on_device) = (self.device(device)?, memory.as_ptr().expose_provenance(), 0);
        // SAFETY: the caller vouches for the memory.
        device.run(|api| unsafe { api.register_host(host, len, MAPPED, &mut on_device) })?;
        Ok(HostRegistration { device, host, on_device })
    }
}

impl HostRegistration {
    /// The address by which the device, and only the device, reaches the memory.
    #[must_use]
    pub fn device_addr(&self) -> u64 {
        self.on_device as u64
    }
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        // This cannot be put off, since other memory may take the address.
        // SAFETY: the memory was registered at this address, and is still mapped.
        insist_or_warn(|| self.device.run(|api| unsafe { api.unregister_host(self.host) }));
    }
}
