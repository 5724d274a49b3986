//! The invariants of placement.

use super::bins::CLASSES;
use super::node::{NodeData, Role};
use super::space::Space;
use crate::error::{Corruption, require};
use crate::table::NIL;

impl<D: NodeData> Space<D> {
    /// Checks every link and index, in O(n log n).
    pub(crate) fn check(&self) -> Result<(), Corruption> {
        let most = self.nodes.len();
        let mut regions = self.regions.iter();
        let (mut prev, mut cursor, mut region_end) = (NIL, 0, 0);
        let (mut nodes, mut holes) = (0, 0);
        for id in self.nodes_after(NIL).take(most) {
            let (node, before) = (&self.nodes[id], &self.nodes[prev]);
            require(node.prev == prev, "neighbours link to each other")?;
            if node.role == Role::EDGE {
                require(cursor == region_end, "nodes tile their region")?;
                let region = regions.next().filter(|region| region.edge == id && region.range.addr >= cursor);
                let range = region.ok_or(Corruption("edges and regions are in the same order"))?.range;
                (cursor, region_end) = (range.addr, range.end());
            } else {
                require(node.role != Role::VACANT, "a node in a region is in use")?;
                require(D::HAS_ZONES || node.zone == before.zone, "without zones all nodes have the same")?;
                require(node.addr == cursor && node.len > 0, "nodes tile their region")?;
                require((node.addr | node.len) & (self.unit() - 1) == 0, "nodes are whole units")?;
                require(!(node.role.is_hole() && before.is_hole_of(node.zone)), "holes are merged")?;
                let indexed = self.indexed(node.addr) == Some(id);
                require(
                    indexed == (node.role == Role::BY_ADDRESS),
                    "exactly the addressed blocks are found by address",
                )?;
                let found = !self.tree.is_built() || self.tree.last_at_or_below(&self.nodes, node.addr) == id;
                require(found, "the tree finds every node")?;
                cursor = node.end();
            }
            holes += usize::from(node.role.is_hole());
            nodes += 1;
            prev = id;
        }
        require(cursor == region_end && regions.next().is_none(), "nodes tile their region")?;
        let vacant = self.chain(self.vacancies.first).take(most).count();
        require(
            vacant == (self.vacancies.count + self.retired.cuts_left()) as usize
                && nodes + vacant == most.saturating_sub(1),
            "no record is lost",
        )?;
        self.check_retired()?;
        require(self.count_binned()? == holes, "every hole is in a bin")
    }

    fn count_binned(&self) -> Result<usize, Corruption> {
        let mut binned = 0;
        for (zone, bins) in self.zones.iter().enumerate() {
            for class in 0..CLASSES {
                let marked = bins.at_or_above(class) == Some(class);
                require(marked == (bins.head(class) != NIL), "the bitmap marks the classes that have holes")?;
                let mut before = NIL;
                for id in self.chain(bins.head(class)).take(self.nodes.len()) {
                    let hole = &self.nodes[id];
                    let home = (usize::from(hole.zone), usize::from(hole.role.0), self.class_of(hole.len));
                    require(
                        home == (zone, class, class) && hole.data.link_back() == before,
                        "a hole is in the bin of its class",
                    )?;
                    before = id;
                    binned += 1;
                }
            }
        }
        Ok(binned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Node;
    use crate::{Placer, Range};

    #[test]
    fn damage_to_any_field_of_a_block_or_hole_is_found() {
        let damages: [fn(&mut Node<u32>); 7] = [
            |node| node.addr += 64,
            |node| node.len += 64,
            |node| node.prev = NIL,
            |node| node.next = NIL,
            |node| node.zone = 1,
            |node| node.role = Role::VACANT,
            |node| node.role = Role::OWNED,
        ];
        for (damage, victim) in damages.iter().flat_map(|damage| [(damage, 1), (damage, 2)]) {
            let mut placer = Placer::new(64, crate::table::plenty());
            placer.add_range(Range::new(0, 1 << 20)).unwrap();
            let blocks = [(); 4].map(|()| placer.allocate_addressed(64, 1).unwrap());
            placer.free(blocks[1]).unwrap();
            placer.check().unwrap();
            damage(&mut placer.space.nodes[blocks[victim].node]);
            assert!(placer.check().is_err());
        }
    }
}
