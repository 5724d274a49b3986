//! All that a manager holds between one `initialize` and the next `finalize`.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use couloir_core::{After, Refusal, Request};

use super::kind::Kind;
use super::pools::{HostPool, TypedPools};
use super::transport::Registration;
use super::variables::Variables;
use super::{AllocatorManager, Error, Holding, MemType, OutOfMemory, Owner, Result, Usage};
use crate::Pool;
use crate::devices::{ByDevice, Devices};
use crate::os::lock::{ForkLock, InitGuard, InitLock};

/// How many holders an out-of-memory error names.
const HOLDERS_NAMED: usize = 5;

pub(super) struct Instance {
    pub(super) devices: Devices,
    /// A bit for each type that is initialized.
    enabled: AtomicU32,
    closed: AtomicBool,
    /// By [`Kind`].
    pub(super) pools: ByDevice<Box<TypedPools>>,
    pub(super) hosts: [OnceLock<HostPool>; Kind::COUNT],
    pub(super) variables: Variables,
    pub(super) registrations: ForkLock<Vec<Registration>>,
    pub(super) hooks: ForkLock<Hooks>,
    pub(super) init_lock: InitLock,
}

#[derive(Clone, Default)]
pub(super) struct Hooks {
    pub(super) current: Option<Arc<dyn AllocatorManager>>,
    /// All that were initialized in this instance, and are owed a `finalize`.
    pub(super) started: Vec<Arc<dyn AllocatorManager>>,
}

impl Instance {
    pub(super) fn new(devices: Devices, job: String) -> Self {
        Self {
            pools: devices.table(Kind::COUNT),
            variables: Variables::new(job, devices.config.timeout),
            devices,
            enabled: AtomicU32::new(0),
            closed: AtomicBool::new(false),
            hosts: Default::default(),
            registrations: ForkLock::default(),
            hooks: ForkLock::default(),
            init_lock: InitLock::default(),
        }
    }

    #[inline]
    pub(super) fn is_enabled(&self, kind: Kind) -> bool {
        self.enabled.load(Ordering::Acquire) & 1 << kind.index() != 0
    }

    pub(super) fn is_stand_in(&self) -> bool {
        self.devices.config.backend.is_none() && self.devices.choice.vendor.is_none()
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

    /// The right to open, register or release something, which the end of the instance waits for.
    pub(super) fn enter(&self) -> Result<InitGuard<'_>> {
        let guard = self.init_lock.enter()?;
        self.ensure_open().map(|()| guard)
    }

    /// From now on every handle is refused, and nothing more is opened.
    pub(super) fn close(&self) -> Result<()> {
        let _guard = self.enter()?;
        self.closed.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn pools_on(&self, device: u32) -> Result<impl Iterator<Item = &Box<TypedPools>>> {
        Ok(self.pools.entries(device).map(|_| self.pools.on(device))?)
    }

    pub(super) fn usage(&self) -> Usage {
        let mut holdings = Vec::new();
        self.pools.iter().for_each(|pools| pools.list(&mut holdings));
        self.hosts.iter().filter_map(OnceLock::get).for_each(|host| host.list(&mut holdings));
        for (name, bytes) in self.variables.list() {
            let (owner, purpose) = (Owner::Variable(name), "shared variable".to_owned());
            holdings.push(Holding { owner, purpose, memory: MemType::HOST, device: None, bytes, blocks: 1 });
        }
        holdings.sort_by(|one, other| other.bytes.cmp(&one.bytes).then_with(|| one.owner.cmp(&other.owner)));
        Usage { holdings }
    }

    /// Adds the largest of the `rival` holders to an out-of-memory error.
    #[cold]
    pub(super) fn explain(
        &self,
        error: crate::Error,
        purpose: &str,
        rival: impl Fn(&Holding) -> bool,
    ) -> Error {
        let crate::Error::OutOfMemory(figures) = error else { return self.unless_closed(error) };
        let holders = self.usage().holdings.into_iter().filter(rival).take(HOLDERS_NAMED).collect();
        Error::OutOfMemory(Box::new(OutOfMemory { figures, purpose: purpose.to_owned(), holders }))
    }

    /// A call that races with `finalize` gets the same error as one that comes after it.
    #[cold]
    pub(super) fn unless_closed(&self, error: crate::Error) -> Error {
        self.ensure_open().err().unwrap_or(error.into())
    }
}

/// A reference to an instance whose count is on cache lines of its own, so that devices share none.
#[repr(align(128))]
pub(super) struct Shard(pub(super) Arc<Instance>);

/// One type of one instance: what each of the five allocators is made of.
#[derive(Clone, derive_more::Debug)]
#[debug("{}", kind.memory())]
pub(super) struct Handle {
    pub(super) shard: Arc<Shard>,
    pub(super) kind: Kind,
}

impl Handle {
    #[inline]
    pub(super) fn instance(&self) -> &Instance {
        &self.shard.0
    }

    #[inline]
    fn entry(&self, device: u32) -> Result<&OnceLock<Box<TypedPools>>> {
        self.instance().ensure_open()?;
        Ok(&self.instance().pools.entries(device)?[self.kind.index()])
    }

    /// The pools, if anything has opened them.
    #[inline]
    pub(super) fn existing(&self, device: u32) -> Result<Option<&TypedPools>> {
        Ok(self.entry(device)?.get().map(|pools| &**pools))
    }

    #[inline]
    pub(super) fn pools(&self, device: u32) -> Result<&TypedPools> {
        self.existing(device)?.map_or_else(|| self.open(device), Ok)
    }

    #[cold]
    fn open(&self, device: u32) -> Result<&TypedPools> {
        let (instance, kind, entry) = (self.instance(), self.kind, self.entry(device)?);
        let _guard = instance.enter()?;
        if let Some(pools) = entry.get() {
            return Ok(pools);
        }
        let hooks = instance.hooks.lock().current.clone();
        let source = hooks.and_then(|hooks| hooks.create_allocator(device, kind.memory()));
        let pools = TypedPools::open(&instance.devices, device, kind, source)?;
        Ok(entry.get_or_init(|| Box::new(pools)))
    }

    pub(super) fn malloc(&self, purpose: &str, request: Request, device: u32) -> Result<u64> {
        let pools = self.pools(device)?;
        let request = request.tag(pools.purposes.tag(purpose));
        pools.pool.allocate(request).map_err(|error| self.explain(error, purpose, device))
    }

    pub(super) fn free(&self, addr: u64, after: After, device: u32) -> Result<()> {
        self.at_address(addr, device, |pools| Some(&pools.pool), |pool| pool.free_after(addr, after))
    }

    /// Calls `act` on the pool that `pool_of` picks on `device`. If the address is another device's, says so.
    #[inline]
    pub(super) fn at_address<T>(
        &self,
        addr: u64,
        device: u32,
        pool_of: impl Fn(&TypedPools) -> Option<&Pool>,
        act: impl FnOnce(&Pool) -> crate::Result<T>,
    ) -> Result<T> {
        let foreign = || Err(Refusal::ForeignAddress(addr).into());
        self.existing(device)?.and_then(&pool_of).map_or_else(foreign, act).map_err(|error| {
            let pools_on = |device| self.existing(device).ok().flatten().and_then(&pool_of);
            let owner = |device| pools_on(device).filter(|pool| pool.owns(addr)).map(|_| Ok(device));
            match self.instance().pools.find_owner(addr, device, owner) {
                Ok(owner) if owner != device => {
                    crate::Error::WrongDevice { addr, device: owner, named: device }.into()
                }
                _ => self.instance().unless_closed(error),
            }
        })
    }

    /// The error of an allocation on `device`, with the holders if memory ran out.
    #[cold]
    pub(super) fn explain(&self, error: crate::Error, purpose: &str, device: u32) -> Error {
        self.instance().explain(error, purpose, |holding| {
            holding.device == Some(device) && holding.owner != Owner::RdmaBlocks
        })
    }
}
