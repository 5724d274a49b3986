//! The tables of placement, and the handles that point into them.

use core::iter::successors;

use super::address_index::AddressIndex;
use super::bins::{Bins, class_of};
use super::editor::{Editor, Vacancies};
use super::node::{Block, Node, NodeData, Role, Zone};
use super::retired::Retired;
use super::tree::Tree;
use crate::table::{Id, NIL, Records, Table};
use crate::{Range, Refusal, TableSource};

const FEW_ZONES: usize = 16;

/// A fixed range, segment or reservation.
pub(crate) struct Region {
    pub(crate) range: Range,
    /// The marker before its first node.
    pub(crate) edge: Id,
}

/// Regions cut into blocks and holes. The layer above keeps a `D` with each node.
///
/// No two holes of one zone are neighbours, and a node that is not a hole may be given another zone. An operation that
/// makes nodes needs [`Space::reserve`] first, and so cannot fail.
pub(crate) struct Space<D> {
    pub(crate) nodes: Records<Node<D>>,
    pub(super) zones: Table<Bins>,
    /// In address order.
    pub(crate) regions: Table<Region>,
    pub(super) index: AddressIndex<D>,
    pub(super) tree: Tree,
    pub(super) vacancies: Vacancies,
    pub(crate) retired: Retired,
    /// Every address and length is a multiple of two to this power.
    unit_shift: u32,
}

impl<D: NodeData> Space<D> {
    pub(crate) const fn new(unit_shift: u32, source: &'static dyn TableSource) -> Self {
        Self {
            nodes: Records::new(source, Node::blank(Role::EDGE)),
            zones: Table::new(source),
            regions: Table::new(source),
            index: AddressIndex::new(source),
            tree: Tree::new(source),
            vacancies: Vacancies { first: NIL, count: 0 },
            retired: Retired::new(source),
            unit_shift,
        }
    }

    /// All that a source that reuses nothing must supply for one exact [`grow`](Self::grow) to `records`, then
    /// `regions` regions in one zone, and the address index.
    pub(crate) fn table_bytes_for(records: u32, regions: u32) -> u64 {
        const ALIGNMENT_GAPS: u64 = 32;
        let per_record = (size_of::<Node<D>>() + size_of::<Id>()) as u64;
        // The table of regions doubles, and leaves its earlier copies behind.
        let region_bytes = 2 * u64::from(regions).next_power_of_two() * size_of::<Region>() as u64;
        (u64::from(records) + 1) * per_record + region_bytes + size_of::<Bins>() as u64 + ALIGNMENT_GAPS
    }

    /// What the search tree adds to [`table_bytes_for`](Self::table_bytes_for).
    pub(crate) fn tree_bytes_for(records: u32) -> u64 {
        (u64::from(records) + 1) * Tree::BYTES_PER_NODE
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
    pub(crate) fn spare_records(&self) -> u32 {
        self.vacancies.count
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
        if self.vacancies.count >= count { Ok(()) } else { self.grow(count, false) }
    }

    #[cold]
    pub(crate) fn grow(&mut self, count: u32, exact: bool) -> Result<(), Refusal> {
        let known = self.nodes.len().max(1);
        let wanted = known.saturating_add(count.saturating_sub(self.vacancies.count) as usize);
        self.nodes.grow(wanted, exact, Node::blank(Role::VACANT))?;
        self.nodes[NIL].role = Role::EDGE;
        for id in (known as Id..self.nodes.len() as Id).rev() {
            self.nodes[id].link = core::mem::replace(&mut self.vacancies.first, id);
            self.vacancies.count += 1;
        }
        self.tree.cover(self.nodes.len());
        self.index.cover(&mut self.nodes, self.unit_shift);
        Ok(())
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.nodes.bytes()
            + self.zones.bytes()
            + self.regions.bytes()
            + self.index.bytes()
            + self.tree.bytes()
            + self.retired.table_bytes()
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

    /// Ends a live block's life: its handles go stale and its address leaves the index.
    #[inline]
    pub(crate) fn revoke(&mut self, id: Id) {
        let &Node { role, addr, .. } = self.expire_handles(id);
        if role == Role::BY_ADDRESS {
            self.index_remove(addr);
        }
    }

    /// Likewise, for a block that is not in the index.
    #[inline(always)]
    pub(crate) fn expire_handles(&mut self, id: Id) -> &Node<D> {
        let node = &mut self.nodes[id];
        node.generation = node.generation.wrapping_add(1);
        node
    }

    #[inline(always)]
    pub(crate) fn edit(&mut self) -> Editor<'_, D> {
        let Self { nodes, zones, tree, vacancies, unit_shift, .. } = self;
        Editor { nodes: nodes.borrow_mut(), zones, tree, vacancies, unit_shift: *unit_shift }
    }

    /// The list that starts at `head`.
    pub(crate) fn chain(&self, head: Id) -> impl Iterator<Item = Id> {
        let present = |id: Id| (id != NIL).then_some(id);
        successors(present(head), move |&id| present(self.nodes[id].link))
    }

    #[inline]
    pub(crate) fn has_index(&self) -> bool {
        self.index.is_built()
    }

    /// Makes sure that blocks can be put in the address index.
    #[inline]
    pub(crate) fn reserve_index(&mut self) -> Result<(), Refusal> {
        if self.has_index() { Ok(()) } else { self.index.rebuild(&mut self.nodes, self.unit_shift) }
    }

    /// Lets an owned block be found by its address. Needs [`Space::reserve_index`] first.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn index_insert(&mut self, id: Id) {
        self.index.insert(&mut self.nodes[id], id, self.unit_shift);
    }

    /// The block in the index that starts at `addr`.
    #[inline]
    pub(crate) fn indexed(&self, addr: u64) -> Option<Id> {
        self.chain(self.index.chain_for(addr, self.unit_shift)?).find(|&id| self.nodes[id].addr == addr)
    }

    /// Takes the block at `addr` out of the index, and returns it.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn index_remove(&mut self, addr: u64) -> Option<Id> {
        self.index.remove(&mut self.nodes, addr, self.unit_shift)
    }

    /// Manages the whole units of `range` as one hole, and returns that hole. A unit that ends
    /// at 2^64 is left out, so that every end address fits in a `u64`.
    pub(crate) fn add_region(&mut self, range: Range, zone: Zone) -> Result<Id, Refusal> {
        let bad = Refusal::BadRange(range);
        range.addr.checked_add(range.len.saturating_sub(1)).ok_or(bad)?;
        let range = range.shrink_to(self.unit()).ok_or(bad)?;
        let index = self.regions.partition_point(|region| region.range.end() <= range.addr);
        let above = self.regions.get(index);
        if above.is_some_and(|region| region.range.addr < range.end()) {
            return Err(bad);
        }
        let next = above.map_or(NIL, |region| region.edge);
        self.add_zone(zone)?;
        self.regions.reserve(self.regions.len() + 1)?;
        self.reserve(2)?;
        let prev = self.nodes[next].prev;
        let edge = self.edit().insert_between(prev, next, range.addr, 0, zone);
        self.nodes[edge].role = Role::EDGE;
        let hole = self.edit().insert_between(edge, next, range.addr, range.len, zone);
        let class = self.class_of(range.len);
        self.edit().bin_insert(hole, class);
        self.regions.insert(index, Region { range, edge })?;
        Ok(hole)
    }

    /// Makes sure that holes can be put in `zone`.
    pub(crate) fn add_zone(&mut self, zone: Zone) -> Result<(), Refusal> {
        let count = usize::from(zone) + 1;
        // The first few are added exactly, since each is large. Beyond those, the table doubles.
        if count > FEW_ZONES {
            self.zones.reserve(count)?;
        }
        self.zones.extend_to(count, Bins::EMPTY)
    }

    /// Whether a node is all there is in its region.
    #[inline(always)]
    pub(crate) fn fills_region(&self, id: Id) -> bool {
        let node = &self.nodes[id];
        self.nodes[node.prev].role == Role::EDGE && self.nodes[node.next].role == Role::EDGE
    }

    /// Forgets the region that the node `id` fills, which must not be in a bin.
    pub(crate) fn remove_region(&mut self, id: Id) -> Option<Region> {
        let region = self.regions.remove(self.region_index(self.nodes[id].addr)?)?;
        self.edit().remove(id);
        self.edit().remove(region.edge);
        Some(region)
    }

    /// Forgets the region around `addr` and leaves its nodes, when no more blocks will be placed.
    pub(crate) fn abandon_region(&mut self, addr: u64) {
        self.region_index(addr).map(|index| self.regions.remove(index));
    }

    fn region_index(&self, addr: u64) -> Option<usize> {
        let index = self.regions.partition_point(|region| region.range.end() <= addr);
        self.regions.get(index)?.range.contains(addr).then_some(index)
    }

    pub(crate) fn region_at(&self, addr: u64) -> Option<&Region> {
        self.regions.get(self.region_index(addr)?)
    }

    /// The nodes after `id`, edges included, in address order. `NIL` gives them all.
    pub(crate) fn nodes_after(&self, id: Id) -> impl Iterator<Item = Id> {
        let next = |id: Id| self.nodes.get(id as usize).map(|node| node.next).filter(|&next| next != NIL);
        successors(next(id), move |&id| next(id))
    }

    /// The node around `addr`, in O(log n).
    ///
    /// The first call builds the search tree in O(n), so that those who never ask do not pay for its upkeep.
    pub(crate) fn node_at(&mut self, addr: u64) -> Option<Id> {
        self.region_at(addr)?;
        self.tree.lease = 0;
        let _is_built = self.tree.is_built() || self.tree.build(&self.nodes);
        self.find_node(addr)
    }

    /// Builds the search tree, unless it is there, and keeps it for at least so many `insertions`.
    pub(crate) fn lease_tree(&mut self, insertions: u32) {
        let is_for_good = self.tree.is_built() && self.tree.lease == 0;
        if !is_for_good && (self.tree.is_built() || self.tree.build(&self.nodes)) {
            self.tree.lease = insertions;
        }
    }

    /// The node around `addr`. Without the search tree, for which the tables may have had no room, it walks the region.
    pub(crate) fn find_node(&self, addr: u64) -> Option<Id> {
        let edge = self.region_at(addr)?.edge;
        if self.tree.is_built() {
            return Some(self.tree.last_at_or_below(&self.nodes, addr));
        }
        self.nodes_after(edge).find(|&id| self.nodes[id].range().contains(addr))
    }

    /// Why no block in the index starts at `addr`.
    #[cold]
    pub(crate) fn why_not_indexed(&mut self, addr: u64) -> Refusal {
        match self.node_at(addr).map(|id| &self.nodes[id]) {
            None => Refusal::ForeignAddress(addr),
            Some(node) if !node.role.is_live() => Refusal::NotAllocated(addr),
            Some(node) if node.addr != addr => Refusal::InteriorAddress { addr, block: node.addr },
            Some(_) => Refusal::OwnedByHandle(addr),
        }
    }
}
