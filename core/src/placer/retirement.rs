//! Retiring a placer's bad memory.

use super::Placer;
use crate::table::Id;
use crate::{Range, Refusal};

impl Placer {
    /// Never hands out the units that `range` touches again. What is free goes at once, and what a block has goes at its
    /// free. `range` must lie in one of the placer's. It takes O(n), and two records.
    pub fn retire_range(&mut self, range: Range) -> Result<(), Refusal> {
        let units = self.space.units_to_retire(range)?;
        self.space.reserve_retired(1, 0)?;
        self.retire_units(units);
        Ok(())
    }

    /// The bytes that have been [retired](Self::retire_range), and that no block has. They count in the capacity.
    #[must_use]
    pub fn retired(&self) -> u64 {
        self.space.retired.done_bytes()
    }

    /// The bytes that are to be retired when their blocks are freed.
    #[must_use]
    pub fn retiring(&self) -> u64 {
        self.space.retired.due_bytes()
    }

    /// Needs [`Space::reserve_retired`](crate::placement::Space::reserve_retired) first.
    pub(super) fn retire_units(&mut self, units: Range) {
        self.space.note_retired(units);
        self.release_and_retire = Some(|placer, id| {
            let hole = placer.space.edit().release(id);
            placer.retire_due(hole);
        });
        let mut last = None;
        while let Some(hole) = self.space.next_hole(units, last) {
            self.retire_due(hole);
            last = Some(hole);
        }
    }

    fn retire_due(&mut self, hole: Id) {
        while let Some(part) = self.space.take_due(hole) {
            let id = self.space.edit().carve_at(hole, part.addr, part.len);
            self.space.edit().retire(id);
        }
        if self.retiring() == 0 {
            self.release_and_retire = None;
        }
    }
}
