//! The record of one block or hole, and the handle of a block.

use crate::Range;
use crate::table::{Id, NIL};

/// Addresses whose holes are searched, and merged, together.
pub(crate) type Zone = u16;

/// What a node stands for. The values below those named are the size classes of holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Role(pub(super) u16);

impl Role {
    /// A live block that only its handle can free.
    pub(crate) const OWNED: Self = Self(0x8000);
    /// A live block that is also in the address index.
    pub(crate) const BY_ADDRESS: Self = Self(0x8001);
    /// The marker before a region, which stops holes from merging across regions.
    pub(crate) const EDGE: Self = Self(0x8002);
    /// An unused record.
    pub(crate) const VACANT: Self = Self(0x8003);
    /// Bad memory, which is never handed out again.
    pub(crate) const RETIRED: Self = Self(0x8004);

    /// Neither a hole nor a live block: the layer above has set it aside, for its own `reason`.
    pub(crate) const fn set_aside(reason: u8) -> Self {
        Self(0x8100 + reason as u16)
    }

    #[inline]
    pub(crate) fn is_hole(self) -> bool {
        self.0 < Self::OWNED.0
    }

    #[inline]
    pub(crate) fn is_live(self) -> bool {
        self.0 | 1 == Self::BY_ADDRESS.0
    }
}

/// What the layer above keeps with each node. No live block needs a second link, so to keep records short that link is
/// stored here too.
pub(crate) trait NodeData: Copy {
    const BLANK: Self;
    /// Without zones, a hole's bins need no look-up.
    const HAS_ZONES: bool;

    /// The node before this one in the list that [`Node::link`] continues.
    fn link_back(&self) -> Id;

    fn set_link_back(&mut self, id: Id);
}

/// A layer that keeps nothing of its own.
impl NodeData for Id {
    const BLANK: Self = NIL;
    const HAS_ZONES: bool = false;

    #[inline(always)]
    fn link_back(&self) -> Id {
        *self
    }

    #[inline(always)]
    fn set_link_back(&mut self, id: Id) {
        *self = id;
    }
}

/// A stretch of a region.
#[derive(Clone, Copy)]
pub(crate) struct Node<D> {
    pub(crate) addr: u64,
    pub(crate) len: u64,
    /// The neighbours by address.
    pub(crate) prev: Id,
    pub(crate) next: Id,
    /// The next node in the one list that this node's role puts it on.
    pub(crate) link: Id,
    /// Raised whenever a block that this record held is freed.
    pub(crate) generation: u32,
    pub(crate) role: Role,
    pub(crate) zone: Zone,
    pub(crate) data: D,
}

impl<D: NodeData> Node<D> {
    pub(super) const fn blank(role: Role) -> Self {
        Self {
            addr: 0,
            len: 0,
            prev: NIL,
            next: NIL,
            link: NIL,
            generation: 0,
            role,
            zone: 0,
            data: D::BLANK,
        }
    }

    /// Whether a hole of `zone` beside this node would merge with it.
    #[inline(always)]
    pub(super) fn is_hole_of(&self, zone: Zone) -> bool {
        self.role.is_hole() && (!D::HAS_ZONES || self.zone == zone)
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
    pub const fn id(self) -> u64 {
        (self.generation as u64) << 32 | self.node as u64
    }

    /// The handle with this [`addr`](Self::addr) and [`id`](Self::id). It is checked where it is used.
    #[inline]
    pub const fn from_parts(addr: u64, id: u64) -> Self {
        Self { addr, node: id as u32, generation: (id >> 32) as u32 }
    }
}
