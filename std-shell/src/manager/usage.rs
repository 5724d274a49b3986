//! Who holds what: by purpose, key and session.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use couloir_core::{Bytes, ExtentKind};

use super::epoch::{Epoch, Map, Place};
use super::error::shortened;
use super::locks::Guarded;
use super::{Error, MemType, OutOfMemory};
use crate::Pool;

/// How many holders an out-of-memory error names.
const HOLDERS_NAMED: usize = 5;

/// The purposes of calls that take none. Each one's index is its tag.
const BUILT_IN: [&str; 6] = ["unnamed", "session", "caching", "host", "rdma", "other purposes"];

/// The tag of a built-in purpose.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Session = 1,
    Caching,
    Host,
    Rdma,
    Overflow,
}

impl Tag {
    pub(super) fn name(self) -> &'static str {
        BUILT_IN[self as usize]
    }
}

/// Purposes by number. A block carries its purpose as its tag, so nothing is counted until somebody asks.
#[derive(Default)]
pub(super) struct Purposes(Guarded<Names>);

#[derive(Default)]
struct Names {
    tags: Map<Arc<str>, u16>,
    names: Vec<Arc<str>>,
}

impl Purposes {
    #[inline]
    pub(super) fn tag(&self, purpose: &str) -> u16 {
        let known = &mut *self.0.lock();
        known.tags.get(purpose).copied().unwrap_or_else(|| {
            let Ok(tag) = u16::try_from(BUILT_IN.len() + known.names.len()) else {
                return Tag::Overflow as u16;
            };
            let name = Arc::<str>::from(purpose);
            known.names.push(name.clone());
            known.tags.insert(name, tag);
            tag
        })
    }

    fn name(&self, tag: u16) -> String {
        match usize::from(tag).checked_sub(BUILT_IN.len()) {
            Some(index) => self.0.lock().names.get(index).map_or(BUILT_IN[0], |name| name).to_owned(),
            None => BUILT_IN[usize::from(tag)].to_owned(),
        }
    }
}

/// What a [`Holding`] is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Owner {
    /// The plain, caching or host blocks of one purpose.
    Blocks,
    /// A keyed block.
    #[non_exhaustive]
    Key {
        /// The key.
        key: Vec<u8>,
        /// Its users.
        count: u64,
    },
    /// The chunks of a session's arena.
    Session(u64),
    /// An RDMA pool, whole.
    RdmaPool,
    /// The blocks of one purpose inside an RDMA pool, whose bytes are counted in the pool's too.
    RdmaBlocks,
    /// A shared host variable.
    Variable(String),
}

/// Live memory that has one owner and purpose.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// What it is.
    pub owner: Owner,
    /// What it is for.
    pub purpose: String,
    /// The type that it was asked for under.
    pub memory: MemType,
    /// Its device, unless it is ordinary or shared host memory.
    pub device: Option<u32>,
    /// Its size.
    pub bytes: u64,
    /// The number of blocks or chunks.
    pub blocks: u64,
}

impl fmt::Display for Holding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (purpose, blocks) = (shortened(self.purpose.as_bytes()), self.blocks);
        let plural = if blocks == 1 { "" } else { "s" };
        write!(f, "{}: ", Bytes(self.bytes))?;
        match &self.owner {
            Owner::Blocks => write!(f, "{blocks} block{plural} for {purpose:?}"),
            Owner::Key { key, count } => write!(f, "key {:?} for {purpose:?}, count {count}", shortened(key)),
            Owner::Session(session) => write!(f, "session {session}"),
            Owner::RdmaPool => write!(f, "the RDMA pool"),
            Owner::RdmaBlocks => write!(f, "{blocks} block{plural} of the RDMA pool for {purpose:?}"),
            Owner::Variable(name) => write!(f, "variable {:?}", shortened(name.as_bytes())),
        }?;
        match self.device {
            Some(device) => write!(f, " ({} on device {device})", self.memory),
            None => write!(f, " (host)"),
        }
    }
}

/// A list of live memory. It displays as one line for each holding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Largest first.
    pub holdings: Vec<Holding>,
}

impl Usage {
    /// The bytes of each purpose, over all owners, types and devices. An RDMA pool counts once, whole.
    #[must_use]
    pub fn by_purpose(&self) -> BTreeMap<&str, u64> {
        let mut totals = BTreeMap::new();
        for holding in self.holdings.iter().filter(|holding| holding.owner != Owner::RdmaBlocks) {
            *totals.entry(&*holding.purpose).or_default() += holding.bytes;
        }
        totals
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.holdings.iter().try_for_each(|holding| writeln!(f, "{holding}"))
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

impl Place {
    fn list(&self, holdings: &mut Vec<Holding>) {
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

impl Epoch {
    pub(super) fn usage(&self) -> Usage {
        let mut holdings = Vec::new();
        self.places().for_each(|place| place.list(&mut holdings));
        let mut on_host = |owner, purpose, memory, (bytes, blocks)| {
            holdings.push(Holding { owner, purpose, memory, device: None, bytes, blocks });
        };
        for host in self.hosts.iter().filter_map(|slot| slot.get()) {
            for (tag, total) in by_tag(&host.pool, &HashSet::new()) {
                on_host(Owner::Blocks, host.purposes.name(tag), host.memory, total);
            }
            if let Some(total) = host.adopted_total() {
                on_host(Owner::Blocks, "adopted".to_owned(), host.memory, total);
            }
        }
        for (name, size) in self.variables.list() {
            on_host(Owner::Variable(name), "shared variable".to_owned(), MemType::HOST, (size, 1));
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
