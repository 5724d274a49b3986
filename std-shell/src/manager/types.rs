//! GraphEngine's names for kinds of memory, and where each kind really lives.

use std::fmt;

use couloir_core::Refusal;

use super::{Error, Result};

/// An `rtMemType_t`. Any value can be made, and is checked where it is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemType(pub u32);

/// Where a type's memory comes from on an Ascend machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    Main,
    LowBandwidth,
    PeerToPeer,
    PinnedHost,
}

const TYPE_BITS: u32 = 0x3FF;
const POLICY_BITS: u32 = 0xFC00;
/// The one page policy that pools follow anyway.
const HUGE_PAGE_FIRST: u32 = 0x400;
const TASK_SCHEDULER: u32 = 0x40;

macro_rules! types {
    ($($(#[$doc:meta])* $name:ident = $value:literal, $placement:ident;)*) => {
        impl MemType {
            $($(#[$doc])* pub const $name: Self = Self($value);)*
        }

        const KNOWN: &[(MemType, &str, Placement)] =
            &[$((MemType::$name, stringify!($name), Placement::$placement)),*];
    };
}

types! {
    /// The device's main memory.
    HBM = 0x2, Main;
    /// The device's main memory.
    DEFAULT = 0x0, Main;
    /// Main memory. For the RDMA pool it is another name for [`HBM`](Self::HBM).
    RDMA_HBM = 0x3, Main;
    /// Low-bandwidth device memory.
    DDR = 0x4, LowBandwidth;
    /// Main memory, as in GraphEngine.
    SPM = 0x8, Main;
    /// Memory for copies between devices.
    P2P_HBM = 0x10, PeerToPeer;
    /// Memory for copies between devices.
    P2P_DDR = 0x11, PeerToPeer;
    /// Low-bandwidth device memory.
    DDR_NC = 0x20, LowBandwidth;
    /// Pinned host memory.
    HOST = 0x81, PinnedHost;
    /// Main memory, as in GraphEngine.
    SVM = 0x90, Main;
}

/// A [`MemType`] that has been checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind(usize);

impl Kind {
    pub(super) const COUNT: usize = KNOWN.len();

    #[inline]
    pub(super) fn of(memory: MemType) -> Result<Self> {
        let plain = MemType(memory.0 & !HUGE_PAGE_FIRST);
        KNOWN.iter().position(|known| known.0 == plain).map(Self).ok_or_else(|| why_unknown(memory))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0
    }

    pub(super) fn memory(self) -> MemType {
        KNOWN[self.0].0
    }

    pub(super) fn placement(self) -> Placement {
        KNOWN[self.0].2
    }
}

#[cold]
fn why_unknown(memory: MemType) -> Error {
    let known = KNOWN.iter().any(|known| known.0.0 == memory.0 & TYPE_BITS);
    if memory.0 & TYPE_BITS == TASK_SCHEDULER {
        Refusal::Unsupported("RT_MEMORY_TS belongs to the task scheduler, and cannot be pooled").into()
    } else if known && memory.0 & !(TYPE_BITS | POLICY_BITS) == 0 {
        Refusal::Unsupported("a page policy other than RT_MEMORY_POLICY_HUGE_PAGE_FIRST").into()
    } else {
        Error::UnknownType(memory.0)
    }
}

impl fmt::Display for MemType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match KNOWN.iter().find(|known| known.0 == *self) {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "{:#x}", self.0),
        }
    }
}

impl fmt::Debug for MemType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where a tensor is stored; see [`MemManager::malloc_storage`](super::MemManager::malloc_storage).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemStorageType {
    /// The caching allocator of [`MemType::HBM`].
    Hbm = 0,
    /// Its RDMA pool.
    RdmaHbm = 1,
    /// Its host allocator.
    HostDdr = 2,
}

impl TryFrom<u32> for MemStorageType {
    type Error = Error;

    fn try_from(value: u32) -> Result<Self> {
        [Self::Hbm, Self::RdmaHbm, Self::HostDdr]
            .get(value as usize)
            .copied()
            .ok_or(Error::UnknownType(value))
    }
}
