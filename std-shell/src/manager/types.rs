//! GraphEngine's names for kinds of memory, and where each kind really lives.

use std::fmt;

use crate::drivers::Location;

/// An `rtMemType_t`. Any value can be made, and is checked where it is used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Debug)]
#[debug("{}", self)]
pub struct MemType(pub u32);

macro_rules! types {
    ($($(#[$doc:meta])* $name:ident = $value:literal, $location:ident;)*) => {
        impl MemType {
            $($(#[$doc])* pub const $name: Self = Self($value);)*
        }

        pub(super) const KNOWN: &[(MemType, &str, Location)] =
            &[$((MemType::$name, stringify!($name), Location::$location)),*];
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

impl fmt::Display for MemType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match KNOWN.iter().find(|known| known.0 == *self) {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "{:#x}", self.0),
        }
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
