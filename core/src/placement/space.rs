//! The tables of placement, and the handles that point into them.

use super::bins::{Bins, class_of};
use super::editor::{Editor, Vacancies};
use super::listing::Listing;
use super::regions::Region;
use super::tree::Tree;
use super::{Block, Node, Role};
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
    pub(super) vacancies: Vacancies,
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
            vacancies: Vacancies { first: NIL, count: 0 },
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
        self.vacancies.count > 0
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
        self.nodes.grow(wanted, exact, Node::blank(Role::VACANT, self.blank))?;
        self.nodes[NIL].role = Role::EDGE;
        for id in (known as Id..self.nodes.len() as Id).rev() {
            self.nodes[id].link = core::mem::replace(&mut self.vacancies.first, id);
            self.vacancies.count += 1;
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

    /// The holes just below and just above a node.
    #[inline(always)]
    pub(crate) fn holes_beside(&self, id: Id) -> [Option<&Node<P>>; 2] {
        let (node, hole) = (&self.nodes[id], |id| Some(&self.nodes[id]).filter(|node| node.role.is_hole()));
        [hole(node.prev), hole(node.next)]
    }

    #[inline(always)]
    pub(crate) fn edit(&mut self) -> Editor<'_, P> {
        let Self { nodes, zones, tree, vacancies, unit_shift, .. } = self;
        Editor { nodes: nodes.borrow_mut(), zones, tree, vacancies, unit_shift: *unit_shift }
    }
}
