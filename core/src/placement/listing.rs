//! Finding a block by its first address: a hash table chained through the nodes.

use super::{Node, Role, Space};
use crate::table::{Id, NIL, Records, Table};
use crate::{Refusal, TableSource};

type Rebuild<P> = fn(&mut Listing<P>, &mut Records<Node<P>>, u32) -> Result<(), Refusal>;

pub(super) struct Listing<P> {
    /// Empty until a block is first listed; then as many as there are nodes.
    buckets: Table<Id>,
    /// Set with the first buckets, so that firmware that lists no block does not link it.
    rebuild: Option<Rebuild<P>>,
}

impl<P> Listing<P> {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { buckets: Table::new(source), rebuild: None }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.buckets.bytes()
    }

    /// Fibonacci hashing spreads addresses of any regular stride.
    #[inline]
    fn bucket(&self, addr: u64, unit_shift: u32) -> usize {
        let hash = (addr >> unit_shift).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.buckets.len() as u64) >> 32) as usize
    }

    #[inline]
    fn insert(&mut self, node: &mut Node<P>, id: Id, unit_shift: u32) {
        let bucket = self.bucket(node.addr, unit_shift);
        if let Some(head) = self.buckets.get_mut(bucket) {
            node.link = core::mem::replace(head, id);
        }
    }

    /// Keeps up with a grown node table. If it cannot, the chains just get longer.
    pub(super) fn cover(&mut self, nodes: &mut Records<Node<P>>, unit_shift: u32) {
        if let Some(rebuild) = self.rebuild.filter(|_| self.buckets.len() < nodes.len()) {
            let _ = rebuild(self, nodes, unit_shift);
        }
    }

    #[cold]
    fn rebuild(&mut self, nodes: &mut Records<Node<P>>, unit_shift: u32) -> Result<(), Refusal> {
        self.buckets.extend_to(nodes.len().max(1), NIL)?;
        self.buckets.fill(NIL);
        self.rebuild = Some(Self::rebuild);
        for id in 0..nodes.len() as Id {
            if nodes[id].role == Role::LISTED {
                self.insert(&mut nodes[id], id, unit_shift);
            }
        }
        Ok(())
    }
}

impl<P: Copy, R> Space<P, R> {
    #[inline]
    pub(crate) fn can_list(&self) -> bool {
        !self.listing.buckets.is_empty()
    }

    /// Makes sure that blocks can be listed.
    #[inline]
    pub(crate) fn reserve_listing(&mut self) -> Result<(), Refusal> {
        if self.listing.buckets.is_empty() {
            self.listing.rebuild(&mut self.nodes, self.unit_shift)
        } else {
            Ok(())
        }
    }

    /// Lists an owned block under its address. Needs [`Space::reserve_listing`] first.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn list(&mut self, id: Id) {
        let node = &mut self.nodes[id];
        node.role = Role::LISTED;
        self.listing.insert(node, id, self.unit_shift);
    }

    /// The listed block that starts at `addr`.
    #[inline]
    pub(crate) fn listed(&self, addr: u64) -> Option<Id> {
        let head = *self.listing.buckets.get(self.listing.bucket(addr, self.unit_shift))?;
        self.chain(head).find(|&id| self.nodes[id].addr == addr)
    }

    /// Makes the listed block at `addr` an owned one, and returns it.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn unlist(&mut self, addr: u64) -> Option<Id> {
        let bucket = self.listing.bucket(addr, self.unit_shift);
        let head = self.listing.buckets.get_mut(bucket)?;
        let (mut before, mut id) = (NIL, *head);
        while id != NIL {
            let node = &mut self.nodes[id];
            let link = node.link;
            if node.addr == addr {
                node.role = Role::OWNED;
                *if before == NIL { head } else { &mut self.nodes[before].link } = link;
                return Some(id);
            }
            (before, id) = (id, link);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use crate::{Placer, Range};

    #[test]
    fn chains_stay_short_as_the_table_grows_whatever_the_stride() {
        for stride in [512, 3 * 512, 2 << 20, 1 << 30] {
            let mut placer = Placer::new(512, crate::table::plenty());
            placer.add_range(Range::new(1 << 44, 1 << 44)).unwrap();
            (0..3000).for_each(|_| _ = placer.allocate_addressed(stride, 1).unwrap());
            let space = &placer.space;
            let longest = space.listing.buckets.iter().map(|&head| space.chain(head).count()).max().unwrap();
            assert!(space.can_list() && longest <= 8, "{longest} in a chain, at a stride of {stride}");
        }
    }
}
