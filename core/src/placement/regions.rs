//! The ranges that a space manages, and finding the node around an address.

use core::iter::successors;

use super::bins::Bins;
use super::{Role, Space, Zone};
use crate::table::{Id, NIL};
use crate::{Range, Refusal};

/// A fixed range, segment or reservation.
pub(crate) struct Region<R> {
    pub(crate) range: Range,
    /// The marker before its first node.
    pub(crate) edge: Id,
    pub(crate) data: R,
}

impl<P: Copy, R> Space<P, R> {
    /// Manages the whole units of `range` as one hole holding `extra`, and returns that hole. A unit that ends
    /// at 2^64 is left out, so that every end address fits in a `u64`.
    pub(crate) fn add_region(&mut self, range: Range, zone: Zone, extra: P, data: R) -> Result<Id, Refusal> {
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
        self.nodes[hole].extra = extra;
        let class = self.class_of(range.len);
        self.edit().file(hole, class);
        self.regions.insert(index, Region { range, edge, data })?;
        Ok(hole)
    }

    /// Makes sure that holes can be filed in `zone`.
    pub(crate) fn add_zone(&mut self, zone: Zone) -> Result<(), Refusal> {
        self.zones.extend_to(usize::from(zone) + 1, Bins::EMPTY)
    }

    /// Whether a node is all there is in its region.
    #[inline(always)]
    pub(crate) fn fills_region(&self, id: Id) -> bool {
        let node = &self.nodes[id];
        self.nodes[node.prev].role == Role::EDGE && self.nodes[node.next].role == Role::EDGE
    }

    /// Forgets the region that the claimed node `id` fills.
    pub(crate) fn remove_region(&mut self, id: Id) -> Option<Region<R>> {
        let region = self.regions.remove(self.region_index(self.nodes[id].addr)?)?;
        self.edit().remove(id);
        self.edit().remove(region.edge);
        Some(region)
    }

    fn region_index(&self, addr: u64) -> Option<usize> {
        let index = self.regions.partition_point(|region| region.range.end() <= addr);
        self.regions.get(index)?.range.contains(addr).then_some(index)
    }

    pub(crate) fn region_at(&self, addr: u64) -> Option<&Region<R>> {
        self.regions.get(self.region_index(addr)?)
    }

    pub(crate) fn region_at_mut(&mut self, addr: u64) -> Option<&mut Region<R>> {
        let index = self.region_index(addr)?;
        self.regions.get_mut(index)
    }

    /// The nodes after `id`, edges included, in address order. `NIL` gives them all.
    pub(crate) fn nodes_after(&self, id: Id) -> impl Iterator<Item = Id> {
        let next = |id: Id| self.nodes.get(id as usize).map(|node| node.next).filter(|&next| next != NIL);
        successors(next(id), move |&id| next(id))
    }

    /// The node around `addr`, in O(log n).
    ///
    /// The first call builds the search tree in O(n), so that those who never ask do not pay for its upkeep.
    /// If the tables have no room for it, the region is walked.
    pub(crate) fn node_at(&mut self, addr: u64) -> Option<Id> {
        let edge = self.region_at(addr)?.edge;
        if self.tree.is_built() || self.tree.build(&self.nodes) {
            return Some(self.tree.last_at_or_below(&self.nodes, addr));
        }
        self.nodes_after(edge).find(|&id| self.nodes[id].range().contains(addr))
    }

    /// Why no listed block starts at `addr`.
    #[cold]
    pub(crate) fn why_unlisted(&mut self, addr: u64) -> Refusal {
        match self.node_at(addr).map(|id| &self.nodes[id]) {
            None => Refusal::ForeignAddress(addr),
            Some(node) if !node.role.is_live() => Refusal::NotAllocated(addr),
            Some(node) if node.addr != addr => Refusal::InteriorAddress { addr, block: node.addr },
            Some(_) => Refusal::OwnedByHandle(addr),
        }
    }
}
