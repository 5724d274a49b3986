//! Saving a list of what a placer has, and restoring it.

use super::Placer;
use crate::inventory::{Layout, Unsealed};
use crate::table::NIL;
use crate::{BlockInfo, Entry, Extent, ExtentKind, Inventory, Refusal};

impl Placer {
    /// Writes a list of the ranges, blocks and retired ranges to `buffer`, in O(n), and returns its length: 56 bytes, and
    /// 32 for each of those. After [`Refusal::BufferTooSmall`] the buffer is as it was.
    pub fn save(&self, buffer: &mut [u8]) -> Result<usize, Refusal> {
        let placed = |Extent { range, kind, .. }| match kind {
            ExtentKind::Region => Some(Entry::Region { range, zone: 0 }),
            ExtentKind::Live(BlockInfo { size, tag, addressed, .. }) => {
                Some(Entry::Block { range, size, tag, addressed })
            }
            _ => None,
        };
        let retired = || self.space.retired.ranges().iter().map(|&range| Entry::Retired(range));
        Ok(Unsealed::write(buffer, self.layout(), || self.walk().filter_map(placed).chain(retired()))?.seal())
    }

    /// Puts all that a placer of the same unit [saved](Self::save) into this one, which has no ranges yet. The blocks have
    /// new handles: see [`walk`](Self::walk) and [`block_at`](Self::block_at). After a failure it is still empty.
    pub fn restore(&mut self, list: &Inventory<'_>) -> Result<(), Refusal> {
        if !self.space.regions.is_empty() {
            return Err(Refusal::NotEmpty);
        }
        let needs = list.plan(self.layout(), self.space.unit())?;
        self.space.add_zone(0)?;
        self.space.regions.reserve(needs.regions as usize)?;
        self.space.reserve_retired(needs.retired, needs.nodes)?;
        needs.index.then(|| self.space.reserve_index()).transpose()?;

        // The list has been checked and the tables have room, so nothing fails from here on.
        let mut hole = NIL;
        for entry in list.entries() {
            match entry {
                Entry::Region { range, .. } => hole = self.add_hole(range)?,
                Entry::Block { range, addressed, .. } => {
                    let id = self.space.edit().carve_at(hole, range.addr, range.len);
                    addressed.then(|| self.space.index_insert(id));
                    self.count_used(range.len);
                }
                Entry::Retired(range) => self.retire_units(range),
                Entry::Key { .. } => {}
            }
        }
        Ok(())
    }

    fn layout(&self) -> Layout {
        [0, self.space.unit(), 0, 0]
    }
}
