//! The devices that a manager runs on, and how a pool is opened on each.

use std::sync::Arc;

use super::Allocator;
use super::overlay::Overlay;
use super::types::Placement;
#[cfg(feature = "acl")]
use crate::acl::{Ascend, MemoryType};
use crate::{BackendKind, Budget, Config, Error, Pool, Result};

/// Where there is no ACL, each device number has a pool and a budget of its own, so programs run unchanged.
const STAND_IN_DEVICES: u32 = 16;

pub(super) struct Machine {
    /// Resolved, and with a backend.
    pub(super) config: Config,
    budgets: Box<[Budget]>,
    #[cfg(feature = "acl")]
    pub(super) ascend: Option<Ascend>,
}

impl Machine {
    /// With `share_budgets`, the devices' budgets are those of the process's device allocator.
    #[cfg_attr(not(feature = "acl"), allow(unused_variables))]
    pub(super) fn open(config: &Config, share_budgets: bool) -> Result<Self> {
        let mut config = config.resolved()?;
        #[cfg(feature = "acl")]
        if config.backend != Some(BackendKind::Host) {
            match if share_budgets { Ascend::register(&config).cloned() } else { Ascend::new(&config) } {
                Ok(ascend) => {
                    let devices = 0..ascend.runtime().device_count();
                    let budgets =
                        devices.map(|device| ascend.budget(device).cloned()).collect::<Result<_>>()?;
                    config.backend.get_or_insert(BackendKind::Acl);
                    return Ok(Self { config, budgets, ascend: Some(ascend) });
                }
                Err(Error::Load(error))
                    if !error.is_installed() && config.backend != Some(BackendKind::Acl) => {}
                Err(error) => return Err(error),
            }
        }
        config.backend.get_or_insert(BackendKind::Host);
        // A backend or a setting that cannot work is reported now, not at the first allocation.
        Pool::open(&Config { trace: None, ..config.clone() })?;
        let budget = |_| config.budget.clone().unwrap_or_else(|| Budget::new(config.limit, config.headroom));
        Ok(Self {
            budgets: (0..STAND_IN_DEVICES).map(budget).collect(),
            config,
            #[cfg(feature = "acl")]
            ascend: None,
        })
    }

    pub(super) fn device_count(&self) -> u32 {
        self.budgets.len() as u32
    }

    pub(super) fn current_device(&self) -> Result<u32> {
        #[cfg(feature = "acl")]
        if let (None, Some(ascend)) = (self.config.device, &self.ascend) {
            return ascend.runtime().current_device();
        }
        Ok(self.config.device.unwrap_or(0))
    }

    pub(super) fn budget(&self, device: u32) -> Result<&Budget> {
        self.budgets
            .get(device as usize)
            .ok_or_else(|| Error::NoSuchDevice { device, count: self.device_count() })
    }

    /// A new pool on the device's budget. A `plain` one is for the RDMA pool: it has no virtual memory on ACL.
    pub(super) fn pool(
        &self,
        device: u32,
        placement: Placement,
        plain: bool,
        source: Option<Arc<dyn Allocator>>,
    ) -> Result<Pool> {
        let mut config = Config { device: Some(device), limit: None, headroom: 0, ..self.config.clone() };
        config.budget = Some(self.budget(device)?.clone());
        let unrecorded = Config { trace: None, ..config.clone() };
        let base =
            self.on_driver(placement, plain, if plain || source.is_some() { &unrecorded } else { &config })?;
        if source.is_none() {
            return Ok(self.watched(base));
        }
        let config =
            Config { budget: Some(base.budget().clone()), ..if plain { unrecorded } else { config } };
        Ok(self.watched(Pool::with_driver(Overlay { base, segments: source }, &config)?))
    }

    /// A pool with no memory yet, for a range that `base` has already charged to the budget.
    pub(super) fn fixed_pool(&self, base: Pool) -> Result<Pool> {
        let config = Config { device_waits: self.config.device_waits, ..self.unlimited() };
        Ok(self.watched(Pool::with_driver(Overlay { base, segments: None }, &config)?))
    }

    /// A pool of ordinary host memory, which no device's limit counts.
    pub(super) fn host_pool(&self) -> Result<Pool> {
        let idle_budget = self.config.idle_budget;
        Pool::open(&Config { backend: Some(BackendKind::Host), idle_budget, ..self.unlimited() })
    }

    fn unlimited(&self) -> Config {
        Config { timeout: self.config.timeout, use_env: false, ..Config::default() }
    }

    #[cfg_attr(not(feature = "acl"), allow(unused_variables))]
    fn on_driver(&self, placement: Placement, plain: bool, config: &Config) -> Result<Pool> {
        #[cfg(feature = "acl")]
        if let Some(ascend) = &self.ascend {
            let device = config.device.unwrap_or(0);
            let memory = match placement {
                Placement::Main => MemoryType::Hbm,
                Placement::LowBandwidth => MemoryType::Ddr,
                Placement::PeerToPeer => MemoryType::P2p,
                Placement::PinnedHost => return ascend.unlisted_pinned_pool(device, config),
            };
            if config.backend == Some(BackendKind::Acl) {
                return ascend.unlisted_pool(device, memory, plain, config);
            }
        }
        Pool::open(config)
    }

    fn watched(&self, pool: Pool) -> Pool {
        #[cfg(feature = "acl")]
        self.ascend.iter().for_each(|ascend| ascend.retire_streams_from(&pool));
        pool
    }
}
