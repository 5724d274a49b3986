//! Choosing the backend, and opening one pool on it.

use std::sync::Arc;

use couloir_core::Refusal;

use super::vendor::{Location, Vendor};
use crate::driver::Driver;
use crate::drivers::host::{HOST_PAGE, HostBackend};
use crate::pool::Pool;
use crate::{BackendKind, Config, Result};

/// The backend that some settings lead to.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) backend: BackendKind,
    /// Absent on the host, and under GMem where ACL is not installed.
    pub(crate) vendor: Option<Arc<dyn Vendor>>,
}

impl Source {
    /// `config` must be resolved.
    pub(super) fn choose(config: &Config) -> Result<Self> {
        cfg_if::cfg_if! {
            if #[cfg(feature = "acl")] {
                let vendor = if config.backend == Some(BackendKind::Host) { None } else { super::acl::load(config)? };
            } else {
                let vendor = None;
            }
        }
        let default = if vendor.is_some() { BackendKind::Acl } else { BackendKind::Host };
        Ok(Self { backend: config.backend.unwrap_or(default), vendor })
    }

    /// The device that `config` names, or else the calling thread's, or else 0.
    pub(crate) fn device(&self, config: &Config) -> Result<u32> {
        config.device.map_or_else(|| self.vendor.as_ref().map_or(Ok(0), |vendor| vendor.current_device()), Ok)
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
                vendor.driver(location, may_page, self.device(config)?, config)
            }
            (BackendKind::Host, _) => {
                let limit = config.limit.or_else(|| config.budget.as_ref()?.limit());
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
                Ok(Arc::new(GmemBackend::new(adapter, self.runtime(), self.device(config)?)?))
            }
            _ => {
                Err(Refusal::Unsupported("this build lacks the feature of that backend, `acl` or `gmem`")
                    .into())
            }
        }
    }

    /// A pool on a driver of this source, or on one that wraps it.
    pub(crate) fn pool(&self, driver: Arc<dyn Driver>, config: &Config) -> Result<Pool> {
        let pool = Pool::on_driver(driver, config)?;
        self.vendor.iter().for_each(|vendor| vendor.pools().add(pool.downgrade()));
        Ok(pool)
    }

    #[cfg(feature = "acl")]
    pub(crate) fn runtime(&self) -> Option<crate::drivers::acl::runtime::Runtime> {
        (self.vendor.as_deref()? as &dyn std::any::Any).downcast_ref().copied()
    }
}

impl Pool {
    /// A pool on the backend that `config` or the environment names; failing that, on an Ascend device if one
    /// answers, and on the host if ACL is not installed.
    pub fn open(config: &Config) -> Result<Self> {
        let mut config = config.resolved()?;
        let source = Source::choose(&config)?;
        config.device = Some(source.device(&config)?);
        source.pool(source.driver(Location::Main, true, &config)?, &config)
    }

    /// A pool of this process's own memory, with the default settings.
    pub fn host() -> Result<Self> {
        Self::open(&Config { backend: Some(BackendKind::Host), ..Config::default() })
    }
}
