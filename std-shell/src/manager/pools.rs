//! The pools that a manager opens, and who holds their memory.

use std::any::Any;
use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use couloir_core::{After, ExtentKind, Range, Refusal, Request, round_up};

use super::borrowed::{BorrowedMemory, FIXED_ALIGNMENT};
use super::kind::Kind;
use super::sessions::Sessions;
use super::usage::{Holding, Map, Owner, Purposes, Tag};
use super::{Allocator, MemType};
use crate::devices::Devices;
use crate::os::lock::ForkLock;
use crate::{BackendKind, Config, Keyed, Pool, Result};

/// One type on one device. Its plain, keyed, caching and session blocks all come from the one pool.
pub(super) struct TypedPools {
    pub(super) kind: Kind,
    pub(super) device: u32,
    pub(super) pool: Pool,
    pub(super) keyed: Keyed,
    pub(super) sessions: Sessions,
    pub(super) purposes: Purposes,
    pub(super) source: Option<Arc<dyn Allocator>>,
    pub(super) rdma: OnceLock<RdmaPool>,
}

pub(super) struct RdmaPool {
    pub(super) range: Range,
    pub(super) pool: Pool,
    /// Holds the range as its one live block. Users never see it, so nothing can free or suspend that.
    pub(super) backing: Pool,
    /// Whether a transport has it registered.
    pub(super) exposed: AtomicBool,
}

/// The size and the owner of each adopted buffer, by address.
type Adopted = Map<u64, (u64, Box<dyn Any + Send>)>;

pub(super) struct HostPool {
    pub(super) memory: MemType,
    pub(super) pool: Pool,
    pub(super) purposes: Purposes,
    pub(super) adopted: ForkLock<Adopted>,
}

/// A pool on the device's budget, over an embedder's `segments` if there are any. One that is `for_rdma` never moves
/// its memory, and is not recorded.
fn open_pool(
    devices: &Devices,
    device: u32,
    kind: Kind,
    for_rdma: bool,
    segments: Option<Arc<dyn Allocator>>,
) -> Result<Pool> {
    let mut config = devices.config_for(device, kind.location())?;
    config.trace = config.trace.filter(|_| !for_rdma);
    let base = devices.choice.driver(kind.location(), !for_rdma, &config)?;
    let is_borrowed = segments.is_some();
    let driver = if is_borrowed { Arc::new(BorrowedMemory { base, segments }) } else { base };
    Pool::on_choice(&devices.choice, driver, &config, devices.device_at(device, kind.location()), is_borrowed)
}

/// The settings of a pool that no device's limit counts.
fn unlimited(devices: &Devices) -> Config {
    Config { timeout: devices.config.timeout, use_env: false, ..Config::default() }
}

impl RdmaPool {
    pub(super) fn open(devices: &Devices, beside: &TypedPools, size: u64) -> Result<Self> {
        let len = round_up(size, FIXED_ALIGNMENT).ok_or(Refusal::TooLarge(size))?;
        let backing = open_pool(devices, beside.device, beside.kind, true, beside.source.clone())?;
        let range = Range::new(backing.allocate(Request::new(len).align(FIXED_ALIGNMENT).declared())?, len);
        let driver = BorrowedMemory { base: backing.core().backend().0.clone(), segments: None };
        let pool = Pool::on_choice(
            &devices.choice,
            Arc::new(driver),
            &Config { device: Some(beside.device), ..unlimited(devices) },
            None,
            true,
        )?;
        // SAFETY: the range is a block of the same driver. Its pool is closed, or dropped, only after this one, which
        // no user can reach.
        unsafe { pool.add_range(range) }?;
        Ok(Self { range, pool, backing, exposed: AtomicBool::new(false) })
    }
}

impl HostPool {
    pub(super) fn open(devices: &Devices, memory: MemType) -> super::Result<Self> {
        let (backend, idle_budget) = (Some(BackendKind::Host), devices.config.idle_budget);
        let pool =
            Pool::open(&Config { backend, idle_budget, check: devices.config.check, ..unlimited(devices) })?;
        Ok(Self { memory, pool, purposes: Purposes::default(), adopted: ForkLock::default() })
    }

    pub(super) fn list(&self, holdings: &mut Vec<Holding>) {
        let blocks = by_tag(&self.pool, &HashSet::new())
            .into_iter()
            .map(|(tag, total)| (self.purposes.name(tag), total));
        let sum =
            |(bytes, blocks): (u64, u64), (size, _): (u64, u64)| (bytes.saturating_add(size), blocks + 1);
        let adopted = self.adopted.lock().values().map(|(size, _)| (*size, 1)).reduce(sum);
        for (purpose, (bytes, blocks)) in blocks.chain(adopted.map(|total| ("adopted".to_owned(), total))) {
            holdings.push(Holding {
                owner: Owner::Blocks,
                purpose,
                memory: self.memory,
                device: None,
                bytes,
                blocks,
            });
        }
    }

    pub(super) fn drop_adopted(&self) {
        let _dropped_unlocked = std::mem::take(&mut *self.adopted.lock());
    }
}

/// The bytes and the number of a pool's live blocks by tag, leaving out sessions' and those at `skipped` addresses.
fn by_tag(pool: &Pool, skipped: &HashSet<u64>) -> BTreeMap<u16, (u64, u64)> {
    let mut totals = BTreeMap::<u16, (u64, u64)>::new();
    for extent in pool.walk() {
        if let ExtentKind::Live(live) = extent.kind
            && (live.addressed || live.tag != Tag::Session as u16)
            && !skipped.contains(&live.block.addr())
        {
            let (bytes, blocks) = totals.entry(live.tag).or_default();
            (*bytes, *blocks) = (*bytes + live.size, *blocks + 1);
        }
    }
    totals
}

impl TypedPools {
    pub(super) fn open(
        devices: &Devices,
        device: u32,
        kind: Kind,
        source: Option<Arc<dyn Allocator>>,
    ) -> Result<Self> {
        let pool = open_pool(devices, device, kind, false, source.clone())?;
        let (keyed, sessions, purposes) = (pool.keyed(), Sessions::new(pool.clone()), Purposes::default());
        Ok(Self { kind, device, pool, keyed, sessions, purposes, source, rdma: OnceLock::new() })
    }

    pub(super) fn free_keys_and_sessions(&self) {
        for (key, _) in self.keyed.entries() {
            while self.keyed.release(&key).is_ok_and(|users| users > 0) {}
        }
        self.sessions
            .list()
            .into_iter()
            .for_each(|(session, _)| _ = self.sessions.free(session, After::OwnStream));
    }

    pub(super) fn list(&self, holdings: &mut Vec<Holding>) {
        let (memory, device) = (self.kind.memory(), Some(self.device));
        let mut add = |owner, tag, (bytes, blocks)| {
            holdings.push(Holding { owner, purpose: self.purposes.name(tag), memory, device, bytes, blocks });
        };
        let keys = self.keyed.entries();
        let keyed = keys.iter().map(|(_, known)| known.addr()).collect();
        for (key, known) in keys {
            add(Owner::Key { key, count: known.count }, known.tag, (known.size, 1));
        }
        for (session, stats) in self.sessions.list() {
            add(Owner::Session(session), Tag::Session as u16, (stats.held_bytes, stats.chunks));
        }
        by_tag(&self.pool, &keyed).into_iter().for_each(|(tag, total)| add(Owner::Blocks, tag, total));
        if let Some(rdma) = self.rdma.get() {
            add(Owner::RdmaPool, Tag::Rdma as u16, (rdma.range.len, 1));
            by_tag(&rdma.pool, &keyed)
                .into_iter()
                .for_each(|(tag, total)| add(Owner::RdmaBlocks, tag, total));
        }
    }
}
