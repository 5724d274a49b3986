//! Finding the node around an address: a treap over the nodes, in address order.
//!
//! A new node's neighbours are already known, so insertion needs no search. Like removal it takes fewer than
//! two rotations on average, however many nodes there are. Priorities are a hash of the id and are not stored.

use super::node::{Node, NodeData};
use crate::TableSource;
use crate::table::{Id, NIL, Records};

const LOW: usize = 0;
const HIGH: usize = 1;

#[derive(Clone, Copy)]
struct Branch {
    parent: Id,
    children: [Id; 2],
}

const BARE: Branch = Branch { parent: NIL, children: [NIL; 2] };

/// The root hangs on the low side of `NIL`, which thus sorts after everything.
pub(super) struct Tree {
    branches: Records<Branch>,
    /// Present if and only if the tree is built.
    upkeep: Option<&'static Upkeep>,
    /// The insertions after which it is given up, unless it is wanted again. 0 keeps it for good.
    pub(super) lease: u32,
}

/// Reached through pointers, so that firmware that never builds the tree does not link it.
struct Upkeep {
    link: fn(&mut Tree, Id, Id, Id),
    unlink: fn(&mut Tree, Id),
    grow: fn(&mut Tree, usize) -> bool,
}

const UPKEEP: Upkeep = Upkeep { link: Tree::link_while_leased, unlink: Tree::unlink, grow: Tree::grow };

fn priority(id: Id) -> u32 {
    let mixed = (id ^ id >> 16).wrapping_mul(0x7feb_352d);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x846c_a68b);
    mixed ^ mixed >> 16
}

impl Tree {
    pub(super) const BYTES_PER_NODE: u64 = size_of::<Branch>() as u64;

    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { branches: Records::new(source, BARE), upkeep: None, lease: 0 }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.branches.bytes()
    }

    #[inline]
    pub(super) fn is_built(&self) -> bool {
        self.upkeep.is_some()
    }

    /// Keeps up with a grown node table, or gives the tree up if there is no room.
    pub(super) fn cover(&mut self, nodes: usize) {
        self.upkeep = self.upkeep.filter(|upkeep| (upkeep.grow)(self, nodes));
    }

    /// Returns whether there was room.
    pub(super) fn build<D: NodeData>(&mut self, nodes: &Records<Node<D>>) -> bool {
        self.upkeep = self.grow(nodes.len()).then_some(&UPKEEP);
        if self.is_built() {
            self.branches[NIL] = BARE;
            let mut id = nodes[NIL].next;
            while id != NIL {
                self.link(id, nodes[id].prev, NIL);
                id = nodes[id].next;
            }
        }
        self.is_built()
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, id: Id, prev: Id, next: Id) {
        if let Some(upkeep) = self.upkeep {
            (upkeep.link)(self, id, prev, next);
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: Id) {
        if let Some(upkeep) = self.upkeep {
            (upkeep.unlink)(self, id);
        }
    }

    fn grow(&mut self, nodes: usize) -> bool {
        self.branches.grow(nodes, true, BARE).is_ok()
    }

    fn link_while_leased(&mut self, id: Id, prev: Id, next: Id) {
        self.link(id, prev, next);
        self.upkeep = self.upkeep.filter(|_| self.lease != 1);
        self.lease = self.lease.saturating_sub(1);
    }

    /// Of two neighbours, one always has a free side that faces the other.
    fn link(&mut self, id: Id, prev: Id, next: Id) {
        self.branches[id] = BARE;
        if prev != NIL && self.child(prev, HIGH) == NIL {
            self.attach(prev, HIGH, id);
        } else {
            self.attach(next, LOW, id);
        }
        loop {
            let parent = self.branches[id].parent;
            if parent == NIL || priority(parent) > priority(id) {
                break;
            }
            self.rotate_up(id);
        }
    }

    fn unlink(&mut self, id: Id) {
        loop {
            let Branch { parent, children: [low, high] } = self.branches[id];
            if low == NIL || high == NIL {
                return self.attach(parent, self.side(id), low.max(high));
            }
            self.rotate_up(if priority(low) > priority(high) { low } else { high });
        }
    }

    pub(super) fn last_at_or_below<D: NodeData>(&self, nodes: &Records<Node<D>>, addr: u64) -> Id {
        let (mut found, mut id) = (NIL, self.child(NIL, LOW));
        while id != NIL {
            let at_or_below = nodes[id].addr <= addr;
            if at_or_below {
                found = id;
            }
            id = self.child(id, at_or_below.into());
        }
        found
    }

    fn rotate_up(&mut self, id: Id) {
        let (parent, side) = (self.branches[id].parent, self.side(id));
        self.attach(self.branches[parent].parent, self.side(parent), id);
        self.attach(parent, side, self.child(id, side ^ 1));
        self.attach(id, side ^ 1, parent);
    }

    fn child(&self, id: Id, side: usize) -> Id {
        self.branches[id].children[side & 1]
    }

    /// The side of its parent on which `id` hangs.
    fn side(&self, id: Id) -> usize {
        (self.child(self.branches[id].parent, HIGH) == id).into()
    }

    fn attach(&mut self, parent: Id, side: usize, child: Id) {
        self.branches[parent].children[side & 1] = child;
        self.branches[child].parent = parent;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Placer, Range};

    /// Also checks that priorities fall on the way down, which is what keeps a treap shallow.
    fn depth(tree: &Tree, id: Id) -> u32 {
        let children = tree.branches[id].children.into_iter().filter(|&child| child != NIL);
        let checked = children.inspect(|&child| assert!(id == NIL || priority(child) < priority(id)));
        1 + checked.map(|child| depth(tree, child)).max().unwrap_or(0)
    }

    #[test]
    fn the_tree_is_kept_up_and_stays_shallow_when_blocks_come_and_go_in_address_order() {
        let mut placer = Placer::new(1, crate::table::plenty());
        placer.add_range(Range::new(0, 1 << 20)).unwrap();
        assert!(!placer.space.tree.is_built() && placer.block_containing(0).is_none());
        let blocks: [_; 4096] = core::array::from_fn(|_| placer.allocate(1, 1).unwrap());
        for stage in 0..3 {
            assert!(placer.space.tree.is_built());
            assert!((10..40).contains(&depth(&placer.space.tree, NIL)));
            blocks.iter().skip(stage).step_by(4).for_each(|&block| placer.free(block).unwrap());
        }
    }
}
