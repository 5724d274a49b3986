//! The record of one block or hole, and the views of it that callers get.

use crate::Range;
use crate::table::{Id, NIL};

/// A set of regions whose holes are filed together.
pub(crate) type Zone = u16;

/// What a node stands for. The values below those named are the size classes of holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Role(pub(super) u16);

impl Role {
    /// A live block that only its handle can free.
    pub(crate) const OWNED: Self = Self(0x8000);
    /// A live block that is also listed under its address.
    pub(crate) const LISTED: Self = Self(0x8001);
    /// Free addresses that a slow path has set aside while it calls the backend.
    pub(crate) const CLAIMED: Self = Self(0x8002);
    /// A freed block that several streams still use.
    pub(crate) const DEFERRED: Self = Self(0x8003);
    /// The marker before a region, which stops holes from merging across regions.
    pub(crate) const EDGE: Self = Self(0x8004);
    /// An unused record.
    pub(crate) const VACANT: Self = Self(0x8005);

    #[inline]
    pub(crate) fn is_hole(self) -> bool {
        self.0 < Self::OWNED.0
    }

    #[inline]
    pub(crate) fn is_live(self) -> bool {
        self.0 | 1 == Self::LISTED.0
    }
}

/// A stretch of a region. `P` is what the layer above keeps with it.
#[derive(Clone, Copy)]
pub(crate) struct Node<P> {
    pub(crate) addr: u64,
    pub(crate) len: u64,
    /// The neighbours by address.
    pub(crate) prev: Id,
    pub(crate) next: Id,
    /// In a hole, the hole before it in its class. Otherwise the layer above may use it.
    pub(crate) back: u32,
    /// The next node in this one's list: a class, a hash bucket, the deferred blocks or the vacant records.
    pub(crate) link: Id,
    /// Raised whenever a block that this record held is freed.
    pub(crate) generation: u32,
    pub(crate) role: Role,
    pub(crate) zone: Zone,
    pub(crate) extra: P,
}

impl<P> Node<P> {
    pub(super) const fn blank(role: Role, extra: P) -> Self {
        Self {
            addr: 0,
            len: 0,
            prev: NIL,
            next: NIL,
            back: NIL,
            link: NIL,
            generation: 0,
            role,
            zone: 0,
            extra,
        }
    }

    /// Regions stop short of the top of the address space, so this cannot overflow.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.addr + self.len
    }

    #[inline]
    pub(crate) fn range(&self) -> Range {
        Range::new(self.addr, self.len)
    }
}

/// The handle of a live block. Copies are harmless: once the block is freed they are all stale, and refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a block that is not freed stays allocated"]
pub struct Block {
    pub(crate) addr: u64,
    pub(crate) node: Id,
    pub(crate) generation: u32,
}

impl Block {
    /// The block's first address.
    #[inline]
    #[must_use]
    pub const fn addr(self) -> u64 {
        self.addr
    }

    /// With the address, the whole handle as plain integers, for passing through C.
    #[inline]
    #[must_use]
    #[doc(hidden)]
    pub const fn id(self) -> u64 {
        (self.generation as u64) << 32 | self.node as u64
    }

    /// The handle with this [`addr`](Self::addr) and [`id`](Self::id). It is checked where it is used.
    #[inline]
    #[doc(hidden)]
    pub const fn from_parts(addr: u64, id: u64) -> Self {
        Self { addr, node: id as u32, generation: (id >> 32) as u32 }
    }
}

/// What is known of a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// Its handle.
    pub block: Block,
    /// The bytes asked for. A [`Placer`](crate::Placer) knows only the rounded size.
    pub size: u64,
    /// The stream it was allocated on.
    pub stream: Option<crate::Stream>,
    /// The tag it was allocated with.
    pub tag: u16,
    /// Whether it can be freed by its address alone.
    pub addressed: bool,
}

/// One step of a walk over a managed range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The addresses, with any rounding and padding.
    pub range: Range,
    /// What they are used for.
    pub kind: ExtentKind,
}

/// What an [`Extent`] is used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExtentKind {
    /// Opens a fixed range, segment or reservation, which the extents up to the next `Region` tile.
    Region,
    /// A live block.
    Live(BlockInfo),
    /// Free, with memory behind it.
    Free,
    /// Freed, but queued work may still use it.
    Pending,
    /// Free addresses with no memory behind them.
    #[default]
    Unbacked,
}
