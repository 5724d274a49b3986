//! couloir's pool or a model, behind one face.

use couloir::Mode;

use crate::baseline::{Device, Model, Policy};
use crate::layout::Layout;
use crate::replay::{Driver, Stop};
use crate::trace::{Event, Summary};

/// An allocator part-way through a trace, on a modelled device.
pub(crate) enum Allocator {
    Pool(Box<Driver>),
    Model(Box<Model>),
}

impl Allocator {
    pub(crate) fn pool(mode: Mode, device: Device, summary: &Summary) -> Result<Self, Stop> {
        Ok(Self::Pool(Box::new(Driver::dry(mode, device, summary)?)))
    }

    pub(crate) fn model(policy: Policy, device: Device) -> Self {
        Self::Model(Box::new(Model::new(policy, device)))
    }

    /// False if it runs out of memory.
    #[inline]
    pub(crate) fn apply(&mut self, event: Event) -> Result<bool, Stop> {
        match self {
            Self::Pool(driver) => match driver.apply(event) {
                Err(Stop::OutOfMemory(_)) => Ok(false),
                outcome => outcome.map(|()| true),
            },
            Self::Model(model) => Ok(model.apply(event).is_ok()),
        }
    }

    /// Waits for queued work, and gives back all that it can.
    pub(crate) fn release_cache(&mut self) -> Result<(), Stop> {
        match self {
            Self::Pool(driver) => _ = driver.pool().trim(0)?,
            Self::Model(model) => model.release_cache(),
        }
        Ok(())
    }

    /// Changes the device's capacity.
    pub(crate) fn set_limit(&mut self, limit: u64) {
        match self {
            Self::Pool(driver) => driver.pool().budget().set_limit(Some(limit)),
            Self::Model(model) => model.set_limit(limit),
        }
    }

    /// The work that `events` events have taken it, where an ordinary one is 1. The pool searches for each page that
    /// it maps.
    pub(crate) fn cost(&self, events: u64) -> u64 {
        match self {
            Self::Pool(driver) => events + 4 * driver.stats().driver_calls,
            Self::Model(_) => events,
        }
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        match self {
            Self::Pool(driver) => driver.held_bytes(),
            Self::Model(model) => model.held_bytes(),
        }
    }

    pub(crate) fn layout(&self) -> Layout {
        match self {
            Self::Pool(driver) => driver.layout(),
            Self::Model(model) => model.layout(),
        }
    }
}
