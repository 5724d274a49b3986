//! Who holds what: by purpose, key and session.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use couloir_core::Bytes;

use super::types::MemType;
use crate::os::lock::ForkLock;

pub(super) type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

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
pub(super) struct Purposes(ForkLock<Names>);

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

    pub(super) fn name(&self, tag: u16) -> String {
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

/// As much of a user's name as a message needs.
pub(super) fn shortened(name: &[u8]) -> String {
    const SHOWN: usize = 100;
    let ellipsis = if name.len() > SHOWN { "..." } else { "" };
    format!("{}{ellipsis}", String::from_utf8_lossy(&name[..name.len().min(SHOWN)]))
}
