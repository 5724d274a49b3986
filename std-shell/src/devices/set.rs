//! The devices of one backend, as one allocator or manager uses them.

use std::sync::Arc;

use couloir_core::Mode;

use super::choice::Choice;
use super::device::Device;
use super::table::{ByDevice, no_such_device};
use crate::budget::AnyPool;
use crate::drivers::Location;
use crate::os::limits::physical_memory;
use crate::{Budget, Config, Result};

/// Where there is no ACL, each device number has a pool and a budget of its own, so programs run unchanged.
const STAND_IN_DEVICES: u32 = 16;
/// Pinned memory is taken from the whole machine, so little of it is kept idle.
const PINNED_IDLE_BUDGET: u64 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Devices {
    pub(crate) choice: Choice,
    /// Resolved.
    pub(crate) config: Config,
    /// By number. A stand-in is no device, and has only a budget.
    devices: Arc<[Option<Device>]>,
    /// Of this one's own pools on each.
    budgets: Arc<[Budget]>,
    pinned_budget: Budget,
}

impl Devices {
    /// The limit of `config` applies to each device.
    pub(crate) fn open(config: &Config) -> Result<Self> {
        let config = config.resolved()?;
        let choice = Choice::new(&config)?;
        let count = choice.vendor.as_ref().map_or(STAND_IN_DEVICES, |vendor| vendor.device_count());
        let devices = (0..count).map(|number| choice.device(number, &config)).collect::<Result<_>>()?;
        let limit = if choice.vendor.is_some() { config.limit } else { config.limit_without_device() };
        let budgets =
            (0..count).map(|_| config.budget.clone().unwrap_or_else(|| Budget::new(limit))).collect();
        Ok(Self { choice, config, devices, budgets, pinned_budget: Budget::new(Some(physical_memory() / 2)) })
    }

    /// Like [`open`](Self::open), with the process's own budgets: those of the first call that found a device.
    pub(crate) fn open_shared(config: &Config) -> Result<Self> {
        static FIRST: once_cell::race::OnceBox<Devices> = once_cell::race::OnceBox::new();
        let new = Self::open(config)?;
        if new.choice.vendor.is_none() {
            return Ok(new);
        }
        let first = FIRST.get_or_init(|| Box::new(new.clone())).clone();
        let choice = Choice { backend: new.choice.backend, ..first.choice };
        Ok(Self { choice, config: new.config, ..first })
    }

    pub(crate) fn device(&self, number: u32) -> Option<&Device> {
        self.devices.get(number as usize)?.as_ref()
    }

    /// The device whose memory a pool at `location` takes. Pinned memory is the host's.
    pub(crate) fn device_at(&self, number: u32, location: Location) -> Option<&Device> {
        self.device(number).filter(|_| location != Location::PinnedHost)
    }

    /// The pool that has `addr`, whoever opened it. One that lies inside another's block comes first.
    #[cfg_attr(not(feature = "acl"), allow(dead_code))]
    pub(crate) fn owner_of(&self, addr: u64) -> Option<Arc<dyn AnyPool>> {
        self.choice.vendor.as_ref()?.pools().iter().find(|pool| pool.owns(addr))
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
        let config = Config { device: Some(device), budget, limit: None, ..self.config.clone() };
        if location != Location::PinnedHost || self.choice.vendor.is_none() {
            return Ok(config);
        }
        let (mode, budget) = (Some(Mode::Steady), Some(self.pinned_budget.clone()));
        Ok(Config { mode, budget, idle_budget: Some(PINNED_IDLE_BUDGET), ..config })
    }

    /// Waits for all the work of `device`, unless that would spoil a capture.
    pub(crate) fn synchronize(&self, device: u32) -> Result<()> {
        self.budget(device)?;
        self.choice.vendor.iter().try_for_each(|vendor| vendor.synchronize(device, self.config.timeout))
    }
}
