//! Splitting and merging: the operations that change which addresses are free. Each is O(1).

use super::bins::{Bins, class_of};
use super::listing::Listing;
use super::regions::Region;
use super::tree::Tree;
use super::{Block, Node, Role, Zone};
use crate::table::{Id, NIL, Records, Table};
use crate::{Refusal, TableSource};

/// Regions cut into blocks and holes. The layer above keeps a `P` with each node and an `R` with each region.
///
/// No two holes are neighbours. An operation that makes nodes needs [`Space::reserve`] first, and so cannot fail.
pub(crate) struct Space<P, R> {
    pub(crate) nodes: Records<Node<P>>,
    pub(super) zones: Table<Bins>,
    /// In address order.
    pub(crate) regions: Table<Region<R>>,
    pub(super) listing: Listing<P>,
    pub(super) tree: Tree,
    pub(super) first_vacant: Id,
    pub(super) vacant: u32,
    /// Every address and length is a multiple of two to this power.
    pub(super) unit_shift: u32,
    pub(super) blank: P,
}

impl<P: Copy, R> Space<P, R> {
    pub(crate) const fn new(unit_shift: u32, blank: P, source: &'static dyn TableSource) -> Self {
        Self {
            nodes: Records::new(source, Node::blank(Role::EDGE, blank)),
            zones: Table::new(source),
            regions: Table::new(source),
            listing: Listing::new(source),
            tree: Tree::new(source),
            first_vacant: NIL,
            vacant: 0,
            unit_shift,
            blank,
        }
    }

    #[inline]
    pub(crate) fn unit(&self) -> u64 {
        1 << self.unit_shift
    }

    /// Sets the unit, a power of two, before any region is added.
    pub(crate) fn set_unit(&mut self, unit: u64) {
        self.unit_shift = unit.trailing_zeros();
    }

    #[inline]
    pub(crate) fn has_vacant(&self) -> bool {
        self.vacant > 0
    }

    /// The length of a block of `size` bytes followed by `padding`.
    #[inline]
    pub(crate) fn len_for(&self, size: u64, padding: u64) -> Result<u64, Refusal> {
        let mask = self.unit() - 1;
        match size.checked_add(padding + mask) {
            _ if size == 0 => Err(Refusal::ZeroSize),
            Some(raised) => Ok(raised & !mask),
            None => Err(Refusal::TooLarge(size)),
        }
    }

    #[inline]
    pub(super) fn class_of(&self, len: u64) -> usize {
        class_of(len >> self.unit_shift)
    }

    /// Makes sure that `count` nodes can be made.
    #[inline]
    pub(crate) fn reserve(&mut self, count: u32) -> Result<(), Refusal> {
        if self.vacant >= count { Ok(()) } else { self.grow(count, false) }
    }

    #[cold]
    pub(crate) fn grow(&mut self, count: u32, exact: bool) -> Result<(), Refusal> {
        let known = self.nodes.len().max(1);
        let wanted = known.saturating_add(count.saturating_sub(self.vacant) as usize);
        self.nodes.grow(wanted, exact, Node::blank(Role::VACANT, self.blank))?;
        self.nodes[NIL].role = Role::EDGE;
        for id in (known as Id..self.nodes.len() as Id).rev() {
            self.nodes[id].link = core::mem::replace(&mut self.first_vacant, id);
            self.vacant += 1;
        }
        self.tree.cover(self.nodes.len());
        self.listing.cover(&mut self.nodes, self.unit_shift);
        Ok(())
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.nodes.bytes()
            + self.zones.bytes()
            + self.regions.bytes()
            + self.listing.bytes()
            + self.tree.bytes()
    }

    /// The node of a live block.
    #[inline]
    pub(crate) fn resolve(&self, block: Block) -> Result<Id, Refusal> {
        match self.nodes.get(block.node as usize) {
            Some(node)
                if node.generation == block.generation && node.addr == block.addr && node.role.is_live() =>
            {
                Ok(block.node)
            }
            _ => Err(Refusal::StaleHandle(block.addr)),
        }
    }

    #[inline]
    pub(crate) fn handle(&self, id: Id) -> Block {
        let node = &self.nodes[id];
        Block { addr: node.addr, node: id, generation: node.generation }
    }

    /// Ends a live block's life: its handles go stale and its address is no longer listed.
    #[inline]
    pub(crate) fn revoke(&mut self, id: Id) {
        let node = &mut self.nodes[id];
        node.generation = node.generation.wrapping_add(1);
        if node.role == Role::LISTED {
            let addr = node.addr;
            self.unlist(addr);
        }
    }

    /// Takes `len` bytes from the low end of `hole`, as an owned block. Whatever is left keeps the hole's id,
    /// so that a large hole usually stays where it is in its class. Needs one node.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn carve(&mut self, hole: Id, len: u64) -> Id {
        let Node { addr, len: whole, prev, zone, .. } = self.nodes[hole];
        if whole == len {
            self.unfile(hole);
            self.nodes[hole].role = Role::OWNED;
            return hole;
        }
        let rest = &mut self.nodes[hole];
        (rest.addr, rest.len) = (addr + len, whole - len);
        self.refile(hole);
        self.insert_between(prev, hole, addr, len, zone)
    }

    /// Cuts a block after `len` bytes, and returns the rest as another owned block. Needs one node.
    pub(crate) fn split(&mut self, block: Id, len: u64) -> Id {
        let Node { addr, len: whole, next, zone, .. } = self.nodes[block];
        self.nodes[block].len = len;
        self.insert_between(block, next, addr + len, whole - len, zone)
    }

    /// Adds the block after `block` to it.
    pub(crate) fn fuse(&mut self, block: Id) {
        let next = self.nodes[block].next;
        self.nodes[block].len += self.nodes[next].len;
        self.remove(next);
    }

    /// Turns a node that is in no list into a hole holding `extra`, merges it with its neighbours, and returns
    /// the result. `join` gets the length and contents of a lower hole, and the contents of the one above it.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn release(&mut self, id: Id, mut extra: P, mut join: impl FnMut(u64, P, P) -> P) -> Id {
        let Node { mut addr, mut len, prev, next, .. } = self.nodes[id];
        let mut merged = id;
        let above = &self.nodes[next];
        if above.role.is_hole() {
            extra = join(len, extra, above.extra);
            len += above.len;
            self.remove(id);
            merged = next;
        }
        let below = &self.nodes[prev];
        if below.role.is_hole() {
            extra = join(below.len, below.extra, extra);
            (addr, len) = (below.addr, len + below.len);
            if merged == next {
                self.unfile(prev);
                self.remove(prev);
            } else {
                self.remove(id);
                merged = prev;
            }
        }
        let node = &mut self.nodes[merged];
        (node.addr, node.len, node.extra) = (addr, len, extra);
        if merged == id {
            self.file(id, self.class_of(len));
        } else {
            self.refile(merged);
        }
        merged
    }

    /// Moves a node to another zone.
    pub(crate) fn rezone(&mut self, id: Id, zone: Zone) {
        let role = self.nodes[id].role;
        if role.is_hole() {
            self.unfile(id);
        }
        self.nodes[id].zone = zone;
        if role.is_hole() {
            self.file(id, role.0.into());
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn insert_between(&mut self, prev: Id, next: Id, addr: u64, len: u64, zone: Zone) -> Id {
        let id = self.first_vacant;
        debug_assert!(id != NIL, "no node was reserved");
        let node = &mut self.nodes[id];
        self.first_vacant = node.link;
        self.vacant -= 1;
        (node.addr, node.len, node.prev, node.next) = (addr, len, prev, next);
        (node.role, node.zone) = (Role::OWNED, zone);
        self.nodes[prev].next = id;
        self.nodes[next].prev = id;
        self.tree.insert(id, prev, next);
        id
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn remove(&mut self, id: Id) {
        let node = &mut self.nodes[id];
        let (prev, next) = (node.prev, node.next);
        node.role = Role::VACANT;
        node.link = core::mem::replace(&mut self.first_vacant, id);
        self.vacant += 1;
        self.nodes[prev].next = next;
        self.nodes[next].prev = prev;
        self.tree.remove(id);
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn file(&mut self, hole: Id, class: usize) {
        let node = &mut self.nodes[hole];
        let Some(bins) = self.zones.get_mut(usize::from(node.zone)) else { return };
        let link = bins.push(class, hole);
        (node.role, node.back, node.link) = (Role(class as u16), NIL, link);
        self.nodes[link].back = hole;
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn unfile(&mut self, hole: Id) {
        let Node { back, link, role, zone, .. } = self.nodes[hole];
        self.nodes[link].back = back;
        if back != NIL {
            self.nodes[back].link = link;
        } else if let Some(bins) = self.zones.get_mut(usize::from(zone)) {
            bins.pop(role.0.into(), link);
        }
    }

    /// Files a hole whose length has changed.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn refile(&mut self, hole: Id) {
        let node = &self.nodes[hole];
        let class = self.class_of(node.len);
        if class != usize::from(node.role.0) {
            self.unfile(hole);
            self.file(hole, class);
        }
    }
}
