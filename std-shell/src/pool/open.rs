//! Opening a pool: on the backend that the settings name, or on a driver of the caller's.

use std::sync::Arc;

use couloir_core::{Mode, Refusal};

use super::Pool;
use super::state::PoolState;
use crate::budget::PoolList;
use crate::devices::{Choice, Device};
use crate::drivers::host::HostBackend;
use crate::drivers::{Driver, Location};
use crate::{BackendKind, Budget, Config, Result, record};

impl Pool {
    /// A pool on the backend that `config` or the environment names; failing that, on an Ascend device if one
    /// answers, and on the host if ACL is not installed.
    pub fn open(config: &Config) -> Result<Self> {
        let mut config = config.resolved()?;
        let choice = Choice::new(&config)?;
        let number = choice.number(&config)?;
        config.device = Some(number);
        let device = choice.device(number, &config)?;
        Self::on_choice(
            &choice,
            choice.driver(Location::Main, true, &config)?,
            &config,
            device.as_ref(),
            false,
        )
    }

    /// A pool of this process's own memory, with the default settings.
    pub fn host() -> Result<Self> {
        Self::open(&Config { backend: Some(BackendKind::Host), ..Config::default() })
    }

    /// A pool on a driver of the caller's. The settings that choose a backend do not apply.
    pub fn with_driver(driver: impl Driver, config: &Config) -> Result<Self> {
        Self::on_driver(Arc::new(driver), &config.resolved()?, None)
    }

    /// A pool on a driver of `choice`, or on one that wraps it. Its memory counts as the `device`'s, if one is given. Memory
    /// that `is_borrowed` may be a block of another pool, even of one that is opened later.
    pub(crate) fn on_choice(
        choice: &Choice,
        driver: Arc<dyn Driver>,
        config: &Config,
        device: Option<&Device>,
        is_borrowed: bool,
    ) -> Result<Self> {
        let pool = Self::on_driver(driver, config, device)?;
        let add = if is_borrowed { PoolList::add_nested } else { PoolList::add };
        choice.vendor.iter().for_each(|vendor| add(vendor.pools(), pool.downgrade()));
        Ok(pool)
    }

    /// `config` must be resolved.
    fn on_driver(driver: Arc<dyn Driver>, config: &Config, device: Option<&Device>) -> Result<Self> {
        let budget = match (&config.budget, config.limit) {
            (None, limit) => {
                Budget::new(if device.is_some() { limit } else { config.limit_without_device() })
            }
            (Some(budget), None) => budget.clone(),
            (Some(_), Some(_)) => return Err(Refusal::BadConfig("a shared budget has its own limit").into()),
        };
        let settings = config.for_core(if driver.is_host_memory() { Mode::Tight } else { Mode::Steady });
        let pool = Self(PoolState::new(
            driver,
            settings,
            config.check,
            budget.clone(),
            device.cloned(),
            config.device,
        ));
        pool.core().start()?;
        if let Some(range) = pool.host_backend().and_then(HostBackend::fixed_range) {
            pool.core().add_range(range)?;
        }
        budget.0.pools.add(pool.downgrade());
        pool.join_checked_pools();
        device
            .map(Device::budget)
            .filter(|all| !all.is(&budget))
            .inspect(|all| all.0.pools.add(pool.downgrade()));
        if let Some((path, file)) =
            config.trace.as_deref().map(record::open_configured).transpose()?.flatten()
        {
            pool.record_to(path, file)?;
        }
        Ok(pool)
    }
}
