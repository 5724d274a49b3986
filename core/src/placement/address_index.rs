//! Finding a block by its first address: a hash table chained through the nodes.

use super::node::{Node, NodeData, Role};
use crate::table::{Id, NIL, Records, Table};
use crate::{Refusal, TableSource};

type Rebuild<D> = fn(&mut AddressIndex<D>, &mut Records<Node<D>>, u32) -> Result<(), Refusal>;

pub(super) struct AddressIndex<D> {
    /// Empty until a block is first inserted; then as many as there are nodes.
    buckets: Table<Id>,
    /// Set with the first buckets, so that firmware that frees no block by address does not link it.
    rebuild: Option<Rebuild<D>>,
}

impl<D: NodeData> AddressIndex<D> {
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
    pub(super) fn insert(&mut self, node: &mut Node<D>, id: Id, unit_shift: u32) {
        node.role = Role::BY_ADDRESS;
        let bucket = self.bucket(node.addr, unit_shift);
        if let Some(head) = self.buckets.get_mut(bucket) {
            node.link = core::mem::replace(head, id);
        }
    }

    /// Keeps up with a grown node table. If it cannot, the chains just get longer.
    pub(super) fn cover(&mut self, nodes: &mut Records<Node<D>>, unit_shift: u32) {
        if let Some(rebuild) = self.rebuild.filter(|_| self.buckets.len() < nodes.len()) {
            let _ = rebuild(self, nodes, unit_shift);
        }
    }

    #[cold]
    pub(super) fn rebuild(&mut self, nodes: &mut Records<Node<D>>, unit_shift: u32) -> Result<(), Refusal> {
        self.buckets.extend_to(nodes.len().max(1), NIL)?;
        self.buckets.fill(NIL);
        self.rebuild = Some(Self::rebuild);
        for id in 0..nodes.len() as Id {
            if nodes[id].role == Role::BY_ADDRESS {
                self.insert(&mut nodes[id], id, unit_shift);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_built(&self) -> bool {
        !self.buckets.is_empty()
    }

    /// The first node of the chain that would hold the block at `addr`.
    #[inline]
    pub(super) fn chain_for(&self, addr: u64, unit_shift: u32) -> Option<Id> {
        self.buckets.get(self.bucket(addr, unit_shift)).copied()
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn remove(&mut self, nodes: &mut Records<Node<D>>, addr: u64, unit_shift: u32) -> Option<Id> {
        let bucket = self.bucket(addr, unit_shift);
        let head = self.buckets.get_mut(bucket)?;
        let (mut before, mut id) = (NIL, *head);
        while id != NIL {
            let node = &mut nodes[id];
            let link = node.link;
            if node.addr == addr {
                node.role = Role::OWNED;
                *if before == NIL { head } else { &mut nodes[before].link } = link;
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
            let longest = space.index.buckets.iter().map(|&head| space.chain(head).count()).max().unwrap();
            assert!(space.has_index() && longest <= 8, "{longest} in a chain, at a stride of {stride}");
        }
    }
}
