//! What a pool keeps with each hole and block, and the zones that it sorts them into.

use crate::placement::{Node, NodeData, Role, Zone};
use crate::streams::{PendingList, StreamIndex};
use crate::table::{Id, NIL};

pub(crate) const LARGE_ZONE: Zone = 0;
/// Small blocks get addresses of their own, so that they do not keep the pages of large holes in use.
pub(crate) const SMALL_ZONE: Zone = 1;
/// So do blocks that are much shorter than a large block's pages, once those are long.
pub(crate) const MEDIUM_ZONE: Zone = 2;
/// The addresses of views, which have no holes.
pub(crate) const VIEW_ZONE: Zone = 3;
/// A region for each block that has pages of its own. Its holes serve no request, and their memory only goes back.
pub(crate) const OWN_ZONE: Zone = 4;
/// This zone and those above it belong to private sets. Their holes are never idle, since a graph goes on using
/// what it has freed.
pub(crate) const FIRST_PRIVATE_ZONE: Zone = 5;

/// Free addresses that a slow path has set aside, so that it can call the backend with the lock released.
pub(crate) const CLAIMED: Role = Role::set_aside(0);
/// A freed block that several streams still use, or that is among a thread's latest frees.
pub(crate) const DEFERRED: Role = Role::set_aside(1);
/// Home addresses whose memory a stitched block has. Its `link` is the block's next piece.
pub(crate) const PIECE: Role = Role::set_aside(2);
/// Addresses of a view that no block has.
pub(crate) const SPARE: Role = Role::set_aside(3);
/// A checked block that has been freed, and is kept from reuse.
pub(crate) const QUARANTINED: Role = Role::set_aside(4);

/// What is known of a hole or a claim.
#[derive(Clone, Copy)]
pub(crate) struct HoleData {
    /// How many bytes from its start are backed. Because of this the warm path reads no page record.
    pub(crate) backed: u64,
    pub(crate) pending: PendingList,
}

/// What is known of a live or deferred block.
#[derive(Clone, Copy)]
pub(crate) struct BlockData {
    pub(crate) size: u64,
    /// The list of other streams that use it.
    pub(crate) uses: Id,
    /// The epoch of `stream` by which the work of the block's earlier owners has finished.
    pub(crate) inherited_epoch: u32,
    pub(crate) stream: StreamIndex,
    pub(crate) tag: u16,
}

/// Storage for a [`HoleData`] or a [`BlockData`], and read only as those. It is an enum whose tag is the node's role:
/// a tag of its own would lengthen the 56-byte record by which firmware sizes its tables.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Payload(u64, u32, u32, u32);

const _: () = assert!(size_of::<Node<Payload>>() == 56);

impl NodeData for Payload {
    const BLANK: Self = Self(0, NIL, NIL, NIL);
    const HAS_ZONES: bool = true;

    #[inline(always)]
    fn link_back(&self) -> Id {
        self.3
    }

    #[inline(always)]
    fn set_link_back(&mut self, id: Id) {
        self.3 = id;
    }
}

impl Node<Payload> {
    #[inline(always)]
    pub(crate) fn hole(&self) -> HoleData {
        debug_assert!(self.role.is_hole() || self.role == CLAIMED);
        HoleData { backed: self.data.0, pending: PendingList { first: self.data.1, last: self.data.2 } }
    }

    #[inline(always)]
    pub(crate) fn set_hole(&mut self, hole: HoleData) {
        debug_assert!(self.role.is_hole() || self.role == CLAIMED);
        (self.data.0, self.data.1, self.data.2) = (hole.backed, hole.pending.first, hole.pending.last);
    }

    #[inline(always)]
    pub(crate) fn block(&self) -> BlockData {
        debug_assert!(self.role.is_live() || matches!(self.role, DEFERRED | QUARANTINED));
        let Payload(size, uses, inherited_epoch, label) = self.data;
        BlockData { size, uses, inherited_epoch, stream: label as u16, tag: (label >> 16) as u16 }
    }

    #[inline(always)]
    pub(crate) fn set_block(&mut self, block: BlockData) {
        debug_assert!(self.role.is_live() || matches!(self.role, DEFERRED | QUARANTINED));
        let label = u32::from(block.tag) << 16 | u32::from(block.stream);
        self.data = Payload(block.size, block.uses, block.inherited_epoch, label);
    }

    #[inline(always)]
    pub(crate) fn is_private(&self) -> bool {
        self.zone >= FIRST_PRIVATE_ZONE
    }
}
