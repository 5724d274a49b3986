//! The devices of one backend, each with the budget that all its pools share.

use std::sync::Arc;

use couloir_core::{Mode, Refusal};

use super::source::Source;
use super::table::{ByDevice, no_such_device};
use super::vendor::Location;
use crate::os::limits::physical_memory;
use crate::{Budget, Config, Result};

/// Where there is no ACL, each device number has a pool and a budget of its own, so programs run unchanged.
const STAND_IN_DEVICES: u32 = 16;
/// Pinned memory is taken from the whole machine, so little of it is kept idle.
const PINNED_IDLE_BUDGET: u64 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Devices {
    pub(crate) source: Source,
    /// Resolved.
    pub(crate) config: Config,
    budgets: Arc<[Budget]>,
    pinned_budget: Budget,
}

impl Devices {
    /// The limit and headroom of `config` apply to each device.
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let config = config.resolved()?;
        let source = Source::choose(&config)?;
        let count = source.vendor.as_ref().map_or(STAND_IN_DEVICES, |vendor| vendor.device_count());
        let budget = |_| config.budget.clone().unwrap_or_else(|| Budget::new(config.limit, config.headroom));
        let (budgets, pinned_budget) =
            ((0..count).map(budget).collect(), Budget::new(Some(physical_memory() / 2), 0));
        Ok(Self { source, config, budgets, pinned_budget })
    }

    /// Like [`open`](Self::open), with the process's own budgets: those of the first call that found a device.
    pub(crate) fn open_shared(config: &Config) -> Result<Self> {
        static FIRST: once_cell::race::OnceBox<Devices> = once_cell::race::OnceBox::new();
        let mut new = Self::open(config)?;
        if new.source.vendor.is_some() {
            let first = FIRST.get_or_init(|| Box::new(new.clone()));
            (new.source.vendor, new.budgets) = (first.source.vendor.clone(), first.budgets.clone());
            new.pinned_budget = first.pinned_budget.clone();
        }
        Ok(new)
    }

    pub(crate) fn count(&self) -> u32 {
        self.budgets.len() as u32
    }

    pub(crate) fn budget(&self, device: u32) -> Result<&Budget> {
        self.budgets.get(device as usize).ok_or_else(|| no_such_device(device, self.count()))
    }

    /// An empty table with `per_device` entries for each device.
    pub(crate) fn table<T>(&self, per_device: usize) -> ByDevice<T> {
        ByDevice::new(self.count(), per_device)
    }

    /// The settings of a pool at `location` on `device`.
    pub(crate) fn config_for(&self, device: u32, location: Location) -> Result<Config> {
        let budget = Some(self.budget(device)?.clone());
        let config = Config { device: Some(device), budget, limit: None, headroom: 0, ..self.config.clone() };
        if location != Location::PinnedHost || self.source.vendor.is_none() {
            return Ok(config);
        }
        let (mode, budget) = (Some(Mode::Steady), Some(self.pinned_budget.clone()));
        Ok(Config { mode, budget, idle_budget: Some(PINNED_IDLE_BUDGET), ..config })
    }

    /// Whether a pool on `device` has been told of a capture.
    pub(crate) fn is_capturing(&self, device: u32) -> bool {
        self.budget(device).is_ok_and(|budget| budget.0.pools.iter().any(|pool| pool.is_capturing_on(device)))
    }

    /// Waits for all the work of `device`, unless that would spoil a capture.
    pub(crate) fn synchronize(&self, device: u32) -> Result<()> {
        self.budget(device)?;
        if self.is_capturing(device) {
            return Err(Refusal::Capturing.into());
        }
        self.source.vendor.iter().try_for_each(|vendor| vendor.synchronize(device, self.config.timeout))
    }
}
