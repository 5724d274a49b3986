//! Retiring bad memory. No hole overlaps it: a free part becomes a retired node at once, and the rest as it comes free.

use super::node::{NodeData, Role};
use super::retired::CUTS_PER_RANGE;
use super::space::Space;
use crate::error::require;
use crate::table::{Id, NIL};
use crate::{Corruption, Range, Refusal};

impl<D: NodeData> Space<D> {
    /// The whole units that `range` touches, if those lie in one region.
    pub(crate) fn units_to_retire(&self, range: Range) -> Result<Range, Refusal> {
        let region = self.region_at(range.addr).ok_or(Refusal::ForeignAddress(range.addr))?.range;
        let units = range.widen_to(self.unit()).filter(|&units| range.len > 0 && region.covers(units));
        units.ok_or(Refusal::BadRange(range))
    }

    /// Makes room for `count` more retired ranges, and for `nodes` other nodes.
    pub(crate) fn reserve_retired(&mut self, count: u32, nodes: u32) -> Result<(), Refusal> {
        self.retired.ranges.reserve((self.retired.ranges.len()).saturating_add(count as usize))?;
        self.reserve(count.saturating_mul(CUTS_PER_RANGE).saturating_add(nodes))
    }

    /// Notes that `units` are bad. The caller then [takes](Self::take_due) what is due from each of
    /// [their holes](Self::next_hole). Needs [`Space::reserve_retired`] first.
    pub(crate) fn note_retired(&mut self, mut units: Range) {
        let retired = &mut self.retired;
        let (index, new) = (retired.count_below(units.addr), units.len - retired.bytes_in(units));
        if new == 0 {
            return;
        }
        while let Some(&bad) = retired.ranges.get(index).filter(|bad| bad.addr < units.end()) {
            units = Range::between(bad.addr.min(units.addr), bad.end().max(units.end()));
            retired.ranges.remove(index);
        }
        // `reserve_retired` made room.
        let _ = retired.ranges.insert(index, units);
        retired.due += new;
        retired.withheld += CUTS_PER_RANGE;
        self.vacancies.count -= CUTS_PER_RANGE;
    }

    /// The nodes of its region that `range` touches. Without the search tree it walks to the first.
    pub(crate) fn nodes_in(&self, range: Range) -> impl Iterator<Item = Id> {
        self.nodes_from(self.find_node(range.addr).unwrap_or(NIL), range.end())
    }

    /// The first hole of `range` above the node `after`, which is in it, or the first of all.
    pub(crate) fn next_hole(&self, range: Range, after: Option<Id>) -> Option<Id> {
        let first = after.map_or_else(|| self.find_node(range.addr), |id| Some(self.nodes[id].next))?;
        self.nodes_from(first, range.end()).find(|&id| self.nodes[id].role.is_hole())
    }

    fn nodes_from(&self, first: Id, end: u64) -> impl Iterator<Item = Id> {
        let is_inside = move |&id: &Id| self.nodes[id].role != Role::EDGE && self.nodes[id].addr < end;
        core::iter::once(first).chain(self.nodes_after(first)).take_while(is_inside)
    }

    /// The lowest part of `hole` that is due, if it still is a hole. The caller must make a retired node of that part, for
    /// which there now are records.
    pub(crate) fn take_due(&mut self, hole: Id) -> Option<Range> {
        let hole = Some(&self.nodes[hole]).filter(|node| node.role.is_hole())?.range();
        let retired = &mut self.retired;
        let part = retired.parts_of(hole).next()?;
        (retired.done, retired.due) = (retired.done + part.len, retired.due - part.len);
        let cuts = u32::from(part.addr > hole.addr) + u32::from(part.end() < hole.end());
        let given = if retired.due == 0 { retired.withheld } else { cuts };
        retired.withheld -= given;
        self.vacancies.count += given;
        Some(part)
    }

    pub(super) fn check_retired(&self) -> Result<(), Corruption> {
        let (retired, mut cursor, mut cuts) = (&self.retired, 0, 0);
        for &bad in retired.ranges() {
            let is_placed = bad.addr >= cursor && self.units_to_retire(bad) == Ok(bad);
            require(is_placed, "retired ranges are whole units of a region, in order")?;
            cursor = bad.end();
        }
        let (mut done, mut due) = (0, 0);
        for node in self.nodes_after(NIL).map(|id| &self.nodes[id]) {
            let bad = retired.bytes_in(node.range());
            if node.role == Role::RETIRED {
                require(bad == node.len, "a retired node lies in retired ranges")?;
                done += bad;
            } else {
                require(bad == 0 || !node.role.is_hole(), "no hole has a retired byte")?;
                let ends =
                    |part: Range| u32::from(part.addr > node.addr) + u32::from(part.end() < node.end());
                (due, cuts) = (due + bad, cuts + retired.parts_of(node.range()).map(ends).sum::<u32>());
            }
        }
        require((done, due) == (retired.done, retired.due), "retired bytes add up")?;
        require(cuts <= retired.withheld, "every block that is due can be freed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Placer;

    #[test]
    fn damage_to_what_is_known_of_retired_memory_is_found() {
        let damages: [fn(&mut Space<Id>, Id); 7] = [
            |space, _| space.retired.done += 64,
            |space, _| space.retired.due -= 64,
            |space, _| _ = space.retired.ranges.remove(1),
            |space, _| space.retired.ranges[1].len += 64,
            |space, _| space.retired.ranges.swap(0, 1),
            |space, _| space.vacancies.count += core::mem::take(&mut space.retired.withheld),
            |space, retired| _ = space.edit().release(retired),
        ];
        for damage in damages {
            let mut placer = Placer::new(64, crate::table::plenty());
            placer.add_range(Range::new(0, 1 << 20)).unwrap();
            let _due = placer.allocate(1024, 1).unwrap();
            [512, 4096].into_iter().for_each(|addr| placer.retire_range(Range::new(addr, 1)).unwrap());
            placer.check().unwrap();
            let retired = placer.space.find_node(4096).unwrap();
            damage(&mut placer.space, retired);
            assert!(placer.check().is_err());
        }
    }
}
