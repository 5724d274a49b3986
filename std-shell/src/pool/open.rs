//! Making a pool, and choosing its backend.

use couloir_core::{Mode, Range, Refusal};

use super::{Pool, Shared};
use crate::host::{HOST_PAGE, HostBackend};
use crate::{BackendKind, Budget, Config, Driver, Result};

/// A cache line, and what vector code expects of a tensor.
const HOST_ALIGNMENT: u64 = 64;

impl Pool {
    /// A pool on the backend that `config` or the environment names; failing that, on an Ascend device if one
    /// answers, and on the host if ACL is not installed.
    pub fn open(config: &Config) -> Result<Self> {
        let config = config.resolved()?;
        match config.backend {
            #[cfg(feature = "acl")]
            None => match crate::acl::open_pool(&config) {
                Err(crate::Error::Load(error)) if !error.is_installed() => Self::on_host(&config),
                opened => opened,
            },
            #[cfg(not(feature = "acl"))]
            None => Self::on_host(&config),
            Some(BackendKind::Host) => Self::on_host(&config),
            #[cfg(feature = "acl")]
            Some(BackendKind::Acl) => crate::acl::open_pool(&config),
            #[cfg(feature = "gmem")]
            Some(BackendKind::Gmem) => crate::gmem::open_pool(&config),
            #[cfg(not(feature = "acl"))]
            Some(BackendKind::Acl) => Err(Refusal::Unsupported("this build has no `acl` feature").into()),
            #[cfg(not(feature = "gmem"))]
            Some(BackendKind::Gmem) => Err(Refusal::Unsupported("this build has no `gmem` feature").into()),
        }
    }

    /// A pool of this process's own memory, with the default settings.
    pub fn host() -> Result<Self> {
        Self::on_host(&Config::default())
    }

    fn on_host(config: &Config) -> Result<Self> {
        Self::with_driver(HostBackend::new(config.page_size.unwrap_or(HOST_PAGE), HOST_ALIGNMENT), config)
    }

    /// A pool on a driver of the caller's. The settings that choose a backend do not apply.
    pub fn with_driver(driver: impl Driver, config: &Config) -> Result<Self> {
        Self::with_boxed_driver(Box::new(driver), config)
    }

    fn with_boxed_driver(driver: Box<dyn Driver>, config: &Config) -> Result<Self> {
        let config = config.resolved()?;
        let budget = match &config.budget {
            None => Budget::new(config.limit, config.headroom),
            Some(budget) if config.limit.is_none() && config.headroom == 0 => budget.clone(),
            Some(_) => {
                return Err(Refusal::BadConfig("a shared budget has its own limit and headroom").into());
            }
        };
        if budget.ledger().headroom() > 0 && driver.memory_info().is_none() {
            return Err(Refusal::BadConfig("headroom needs a backend that can tell how much is free").into());
        }
        let default_mode = if driver.is_host_memory() { Mode::Tight } else { Mode::Steady };
        let pool = Self(Shared::new(driver, budget, config.for_core(default_mode)));
        pool.core().start()?;
        if let Some(path) = &config.trace {
            pool.record_as_configured(path)?;
        }
        Ok(pool)
    }

    /// Adds memory to a pool whose driver has [fixed ranges](couloir_core::MemoryKind::Fixed).
    ///
    /// # Safety
    ///
    /// The range must be memory that the driver can read and write (initialised, if it is host memory), and that
    /// nothing else uses until the pool is closed or dropped.
    pub unsafe fn add_range(&self, range: Range) -> Result<()> {
        Ok(self.core().add_range(range)?)
    }
}
