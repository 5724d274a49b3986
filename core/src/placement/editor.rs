//! Splitting and merging: the operations that change which addresses are free. Each is O(1).

use super::bins::{Bins, class_of};
use super::node::{Node, NodeData, Role, Zone};
use super::tree::Tree;
use crate::table::{Id, NIL, RecordsMut};

/// The list of unused records.
pub(super) struct Vacancies {
    pub(super) first: Id,
    pub(super) count: u32,
}

/// A [`Space`](super::Space), borrowed for one change.
pub(crate) struct Editor<'a, D> {
    pub(super) nodes: RecordsMut<'a, Node<D>>,
    pub(super) zones: &'a mut [Bins],
    pub(super) tree: &'a mut Tree,
    pub(super) vacancies: &'a mut Vacancies,
    pub(super) unit_shift: u32,
}

impl<D: NodeData> Editor<'_, D> {
    /// Takes `len` bytes from the low end of `hole`, as an owned block. Whatever is left keeps the hole's id,
    /// so that a large hole usually stays where it is in its class. Needs one node.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn carve(&mut self, hole: Id, len: u64) -> Id {
        let Node { addr, len: whole, prev, zone, .. } = *self.nodes.at(hole);
        if whole == len {
            self.bin_remove(hole);
            self.nodes.at(hole).role = Role::OWNED;
            return hole;
        }
        let rest = self.nodes.at(hole);
        (rest.addr, rest.len) = (addr + len, whole - len);
        self.rebin(hole);
        self.insert_between(prev, hole, addr, len, zone)
    }

    /// Like [`carve`](Self::carve), from `addr` on. The hole's id stays with its highest part. Needs a node for each end
    /// that is not the hole's.
    pub(crate) fn carve_at(&mut self, hole: Id, addr: u64, len: u64) -> Id {
        let gap = addr - self.nodes.at(hole).addr;
        let front = (gap > 0).then(|| self.carve(hole, gap));
        let block = self.carve(hole, len);
        if let Some(front) = front {
            self.release(front);
        }
        block
    }

    /// Cuts a block after `len` bytes, and returns the rest as another owned block. Needs one node.
    pub(crate) fn split(&mut self, block: Id, len: u64) -> Id {
        let Node { addr, len: whole, next, zone, .. } = *self.nodes.at(block);
        self.nodes.at(block).len = len;
        self.insert_between(block, next, addr + len, whole - len, zone)
    }

    /// Adds the block after `block` to it.
    pub(crate) fn fuse(&mut self, block: Id) {
        let next = self.nodes.at(block).next;
        let more = self.nodes.at(next).len;
        self.nodes.at(block).len += more;
        self.remove(next);
    }

    /// Makes a retired node of a block, and adds those beside it to it, so that they take one record.
    pub(crate) fn retire(&mut self, block: Id) {
        let Node { prev, next, zone, .. } = *self.nodes.at(block);
        for neighbour in [prev, next] {
            let other = *self.nodes.at(neighbour);
            if (other.role, other.zone) == (Role::RETIRED, zone) {
                self.remove(neighbour);
                let node = self.nodes.at(block);
                (node.addr, node.len) = (node.addr.min(other.addr), node.len + other.len);
            }
        }
        self.nodes.at(block).role = Role::RETIRED;
    }

    /// Merges a node that is in no list with the holes beside it, and returns the hole that results.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn release(&mut self, id: Id) -> Id {
        self.release_noting(id, |_| (), |_| ())
    }

    /// Like [`release`](Self::release), and shows the caller the hole above and then the hole below, if they merge.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn release_noting(
        &mut self,
        id: Id,
        note_above: impl FnOnce(&Node<D>),
        note_below: impl FnOnce(&Node<D>),
    ) -> Id {
        let Node { mut addr, mut len, prev, next, zone, .. } = *self.nodes.at(id);
        let mut merged = id;
        let above = self.nodes.at(next);
        if above.is_hole_of(zone) {
            note_above(above);
            len += above.len;
            self.remove(id);
            merged = next;
        }
        let below = self.nodes.at(prev);
        if below.is_hole_of(zone) {
            note_below(below);
            (addr, len) = (below.addr, len + below.len);
            if merged == next {
                self.bin_remove(prev);
                self.remove(prev);
            } else {
                self.remove(id);
                merged = prev;
            }
        }
        let node = self.nodes.at(merged);
        (node.addr, node.len) = (addr, len);
        if merged == id {
            self.bin_insert(id, class_of(len >> self.unit_shift));
        } else {
            self.rebin(merged);
        }
        merged
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn insert_between(&mut self, prev: Id, next: Id, addr: u64, len: u64, zone: Zone) -> Id {
        let id = self.vacancies.first;
        debug_assert!(id != NIL, "no node was reserved");
        let node = self.nodes.at(id);
        self.vacancies.first = node.link;
        self.vacancies.count -= 1;
        (node.addr, node.len, node.prev, node.next) = (addr, len, prev, next);
        (node.role, node.zone) = (Role::OWNED, zone);
        self.nodes.at(prev).next = id;
        self.nodes.at(next).prev = id;
        self.tree.insert(id, prev, next);
        id
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn remove(&mut self, id: Id) {
        let node = self.nodes.at(id);
        let (prev, next) = (node.prev, node.next);
        node.role = Role::VACANT;
        node.link = core::mem::replace(&mut self.vacancies.first, id);
        self.vacancies.count += 1;
        self.nodes.at(prev).next = next;
        self.nodes.at(next).prev = prev;
        self.tree.remove(id);
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn bin_insert(&mut self, hole: Id, class: usize) {
        if let Some(bins) = self.zones.get_mut(zone_of(self.nodes.at(hole))) {
            link(&mut self.nodes, bins, hole, class);
        }
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn bin_remove(&mut self, hole: Id) {
        if let Some(bins) = self.zones.get_mut(zone_of(self.nodes.at(hole))) {
            unlink(&mut self.nodes, bins, hole);
        }
    }

    /// Moves a hole whose length has changed to the bin of its new class.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn rebin(&mut self, hole: Id) {
        let node = self.nodes.at(hole);
        let class = class_of(node.len >> self.unit_shift);
        if class != usize::from(node.role.0)
            && let Some(bins) = self.zones.get_mut(zone_of(node))
        {
            unlink(&mut self.nodes, bins, hole);
            link(&mut self.nodes, bins, hole, class);
        }
    }
}

#[inline(always)]
fn zone_of<D: NodeData>(node: &Node<D>) -> usize {
    if D::HAS_ZONES { node.zone.into() } else { 0 }
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn link<D: NodeData>(nodes: &mut RecordsMut<'_, Node<D>>, bins: &mut Bins, hole: Id, class: usize) {
    let (node, link) = (nodes.at(hole), bins.push(class, hole));
    (node.role, node.link) = (Role(class as u16), link);
    node.data.set_link_back(NIL);
    nodes.at(link).data.set_link_back(hole);
}

#[cfg_attr(target_pointer_width = "64", inline(always))]
fn unlink<D: NodeData>(nodes: &mut RecordsMut<'_, Node<D>>, bins: &mut Bins, hole: Id) {
    let node = nodes.at(hole);
    let (before, link, role) = (node.data.link_back(), node.link, node.role);
    nodes.at(link).data.set_link_back(before);
    if before == NIL {
        bins.pop(role.0.into(), link);
    } else {
        nodes.at(before).link = link;
    }
}
