//! All that a manager holds between one `initialize` and the next `finalize`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use couloir_core::{After, Refusal, Request};
use foldhash::fast::RandomState;

use super::allocators::{HostPlace, Sessions};
use super::locks::{Gate, Guarded, Turn};
use super::machine::Machine;
use super::rdma::{RdmaPool, Registrations};
use super::types::Kind;
use super::usage::Purposes;
use super::variables::Variables;
use super::{Allocator, AllocatorManager, Error, MemType, Result};
use crate::{Keyed, Pool};

pub(super) type Map<K, V> = HashMap<K, V, RandomState>;

pub(super) struct Epoch {
    pub(super) machine: Machine,
    /// A bit for each type that is initialized.
    enabled: AtomicU32,
    closed: AtomicBool,
    /// By device, then by type. Each is opened on first use, and then read without a lock.
    places: Box<[OnceLock<Box<Place>>]>,
    pub(super) hosts: [OnceLock<HostPlace>; Kind::COUNT],
    pub(super) variables: Variables,
    pub(super) registrations: Guarded<Registrations>,
    pub(super) hooks: Guarded<Hooks>,
    pub(super) gate: Gate,
}

#[derive(Clone, Default)]
pub(super) struct Hooks {
    pub(super) current: Option<Arc<dyn AllocatorManager>>,
    /// All that were initialized in this epoch, and are owed a `finalize`.
    pub(super) started: Vec<Arc<dyn AllocatorManager>>,
}

/// One type on one device. Its plain, keyed, caching and session blocks all come from the one pool.
pub(super) struct Place {
    pub(super) kind: Kind,
    pub(super) device: u32,
    pub(super) pool: Pool,
    pub(super) keyed: Keyed,
    pub(super) sessions: Sessions,
    pub(super) purposes: Purposes,
    pub(super) source: Option<Arc<dyn Allocator>>,
    pub(super) rdma: OnceLock<RdmaPool>,
}

impl Epoch {
    pub(super) fn new(machine: Machine, job: String) -> Self {
        Self {
            places: (0..machine.device_count() as usize * Kind::COUNT).map(|_| OnceLock::new()).collect(),
            variables: Variables::new(job, machine.config.timeout),
            machine,
            enabled: AtomicU32::new(0),
            closed: AtomicBool::new(false),
            hosts: Default::default(),
            registrations: Guarded::default(),
            hooks: Guarded::default(),
            gate: Gate::default(),
        }
    }

    #[inline]
    pub(super) fn is_enabled(&self, kind: Kind) -> bool {
        self.enabled.load(Ordering::Acquire) & 1 << kind.index() != 0
    }

    pub(super) fn enable(&self, kind: Kind) {
        self.enabled.fetch_or(1 << kind.index(), Ordering::Release);
    }

    pub(super) fn types(&self) -> Vec<MemType> {
        Kind::all().filter(|&kind| self.is_enabled(kind)).map(Kind::memory).collect()
    }

    #[inline]
    pub(super) fn ensure_open(&self) -> Result<()> {
        if self.closed.load(Ordering::Relaxed) { Err(Error::NotInitialized) } else { Ok(()) }
    }

    /// The turn to open, register or release something, which the end of the epoch waits for.
    pub(super) fn enter(&self) -> Result<Turn<'_>> {
        let turn = self.gate.enter()?;
        self.ensure_open().map(|()| turn)
    }

    /// From now on every handle is refused, and nothing more is opened.
    pub(super) fn close(&self) -> Result<()> {
        let _turn = self.enter()?;
        self.closed.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn places(&self) -> impl Iterator<Item = &Place> {
        self.places.iter().filter_map(|slot| Some(&**slot.get()?))
    }

    pub(super) fn places_on(&self, device: u32) -> Result<impl Iterator<Item = &Place>> {
        self.machine.budget(device)?;
        let slots = &self.places[device as usize * Kind::COUNT..][..Kind::COUNT];
        Ok(slots.iter().filter_map(|slot| Some(&**slot.get()?)))
    }
}

/// A reference to an epoch whose count is on cache lines of its own, so that devices share none.
#[repr(align(128))]
pub(super) struct Shard(pub(super) Arc<Epoch>);

/// One type of one epoch: what each of the five allocators is made of.
#[derive(Clone)]
pub(super) struct Handle {
    pub(super) shard: Arc<Shard>,
    pub(super) kind: Kind,
}

impl Handle {
    #[inline]
    pub(super) fn epoch(&self) -> &Epoch {
        &self.shard.0
    }

    #[inline]
    fn slot(&self, device: u32) -> Result<&OnceLock<Box<Place>>> {
        let epoch = self.epoch();
        epoch.ensure_open()?;
        epoch.machine.budget(device)?;
        Ok(&epoch.places[device as usize * Kind::COUNT + self.kind.index()])
    }

    /// The place, if anything has opened it.
    #[inline]
    pub(super) fn existing(&self, device: u32) -> Result<Option<&Place>> {
        Ok(self.slot(device)?.get().map(|place| &**place))
    }

    #[inline]
    pub(super) fn place(&self, device: u32) -> Result<&Place> {
        self.existing(device)?.map_or_else(|| self.open(device), Ok)
    }

    #[cold]
    fn open(&self, device: u32) -> Result<&Place> {
        let (epoch, kind, slot) = (self.epoch(), self.kind, self.slot(device)?);
        let _turn = epoch.enter()?;
        if let Some(place) = slot.get() {
            return Ok(place);
        }
        let hooks = epoch.hooks.lock().current.clone();
        let source = hooks.and_then(|hooks| hooks.create_allocator(device, kind.memory()));
        let pool = epoch.machine.pool(device, kind.placement(), false, source.clone())?;
        let (keyed, sessions, purposes) = (pool.keyed(), Sessions::default(), Purposes::default());
        let place = Place { kind, device, pool, keyed, sessions, purposes, source, rdma: OnceLock::new() };
        Ok(slot.get_or_init(|| Box::new(place)))
    }

    pub(super) fn malloc(&self, purpose: &str, request: Request, device: u32) -> Result<u64> {
        let place = self.place(device)?;
        let request = request.tag(place.purposes.tag(purpose));
        place.pool.allocate(request).map_err(|error| self.explain(error, purpose, device))
    }

    pub(super) fn free(&self, addr: u64, after: After, device: u32) -> Result<()> {
        self.at_address(addr, device, |place| Some(&place.pool), |pool| pool.free_after(addr, after))
    }

    /// Calls `act` on the pool that `pool_of` picks on `device`. If the address is another device's, says so.
    #[inline]
    pub(super) fn at_address<T>(
        &self,
        addr: u64,
        device: u32,
        pool_of: impl Fn(&Place) -> Option<&Pool>,
        act: impl FnOnce(&Pool) -> crate::Result<T>,
    ) -> Result<T> {
        let foreign = || Err(Refusal::ForeignAddress(addr).into());
        self.existing(device)?.and_then(&pool_of).map_or_else(foreign, act).map_err(|error| {
            let owns = |place: &&Place| {
                place.kind == self.kind
                    && place.device != device
                    && pool_of(place).is_some_and(|pool| pool.owns(addr))
            };
            match self.epoch().places().find(owns) {
                Some(owner) => crate::Error::WrongDevice { addr, device: owner.device, named: device }.into(),
                None => self.epoch().unless_closed(error),
            }
        })
    }

    /// The error of an allocation on `device`, with the holders if memory ran out.
    #[cold]
    pub(super) fn explain(&self, error: crate::Error, purpose: &str, device: u32) -> Error {
        self.epoch().explain(error, purpose, |holding| {
            holding.device == Some(device) && holding.owner != super::Owner::RdmaBlocks
        })
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.kind.memory().fmt(f)
    }
}
