//! Choosing the backend, and its driver for one pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use couloir_core::Refusal;

use super::device::Device;
use crate::drivers::host::{HOST_PAGE, HostBackend};
use crate::drivers::{Driver, Location, Vendor};
use crate::logging::say;
use crate::{BackendKind, Config, Result};

const STAND_IN: &str = "ACL was not found, so host memory stands in for device memory. Set COULOIR_BACKEND=host if that is what you want";

/// The backend that some settings lead to.
#[derive(Clone)]
pub(crate) struct Choice {
    pub(crate) backend: BackendKind,
    /// Absent on the host, and under GMem where ACL is not installed.
    pub(crate) vendor: Option<Arc<dyn Vendor>>,
}

impl Choice {
    /// `config` must be resolved.
    pub(crate) fn new(config: &Config) -> Result<Self> {
        cfg_if::cfg_if! {
            if #[cfg(feature = "acl")] {
                let vendor = if config.backend == Some(BackendKind::Host) { None } else { crate::drivers::acl::vendor::load(config)? };
            } else {
                let vendor = None;
            }
        }
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if vendor.is_none()
            && config.backend.is_none()
            && cfg!(feature = "acl")
            && !HAS_WARNED.swap(true, Relaxed)
        {
            say!(Warn, "{STAND_IN}");
        }
        let default = if vendor.is_some() { BackendKind::Acl } else { BackendKind::Host };
        Ok(Self { backend: config.backend.unwrap_or(default), vendor })
    }

    /// The device that `config` names, or else the calling thread's, or else 0.
    pub(crate) fn number(&self, config: &Config) -> Result<u32> {
        config.device.map_or_else(|| self.vendor.as_ref().map_or(Ok(0), |vendor| vendor.current_device()), Ok)
    }

    /// The device with that number, which gets the limit of the environment if it has had none. The host is no device.
    pub(crate) fn device(&self, number: u32, config: &Config) -> Result<Option<Device>> {
        let Some(vendor) = &self.vendor else { return Ok(None) };
        let budget = vendor.budget(number)?;
        config.device_limit.inspect(|&limit| budget.offer_limit(limit));
        Ok(Some(Device::new(number, budget.clone())))
    }

    /// Only an Ascend device has more than one kind of memory.
    pub(crate) fn driver(
        &self,
        location: Location,
        may_page: bool,
        config: &Config,
    ) -> Result<Arc<dyn Driver>> {
        match (self.backend, &self.vendor) {
            (backend, Some(vendor)) if backend == BackendKind::Acl || location == Location::PinnedHost => {
                vendor.driver(location, may_page, self.number(config)?, config)
            }
            (BackendKind::Host, _) => {
                let limit = config.limit_without_device();
                Ok(Arc::new(HostBackend::new(
                    config.page_size.unwrap_or(HOST_PAGE),
                    config.host_memory,
                    limit,
                )?))
            }
            #[cfg(feature = "gmem")]
            (BackendKind::Gmem, _) => {
                use crate::drivers::gmem::{adapter::Adapter, backend::GmemBackend};
                let adapter = Adapter::open(config.gmem_lib.clone())?;
                Ok(Arc::new(GmemBackend::new(adapter, self.runtime(), self.number(config)?)?))
            }
            _ => {
                Err(Refusal::Unsupported("this build lacks the feature of that backend, `acl` or `gmem`")
                    .into())
            }
        }
    }

    #[cfg(feature = "acl")]
    pub(crate) fn runtime(&self) -> Option<crate::drivers::acl::runtime::Runtime> {
        (self.vendor.as_deref()? as &dyn std::any::Any).downcast_ref().copied()
    }
}
