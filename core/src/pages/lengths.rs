//! Where the pages of a reservation begin and end, when they are not all one unit long.

use crate::table::Table;
use crate::{Range, Refusal, TableSource};

/// The most units in a page.
pub(super) const MOST_UNITS: u64 = 1 << u16::BITS;

/// A unit is the pool's page size. Addresses with no page count as pages of one unit.
pub(super) struct PageLengths {
    base: u64,
    shift: u32,
    /// For each unit, how many of its page lie below it and above it. It ends with the last long page.
    units: Table<[u16; 2]>,
}

impl PageLengths {
    pub(super) const fn new(base: u64, unit: u64, source: &'static dyn TableSource) -> Self {
        Self { base, shift: unit.trailing_zeros(), units: Table::new(source) }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.units.bytes()
    }

    #[inline(always)]
    fn index(&self, addr: u64) -> usize {
        usize::try_from((addr - self.base) >> self.shift).unwrap_or(usize::MAX)
    }

    /// The start and the end of the page that has the unit at `unit`.
    #[inline(always)]
    pub(super) fn around(&self, unit: u64) -> (u64, u64) {
        let [below, above] = self.units.get(self.index(unit)).copied().unwrap_or_default().map(u64::from);
        (unit - (below << self.shift), unit + ((above + 1) << self.shift))
    }

    /// Makes sure that `page` can be [set](Self::set).
    pub(super) fn reserve(&mut self, page: Range) -> Result<(), Refusal> {
        let end = self.index(page.end());
        self.units.reserve(end)?;
        self.units.extend_to(end, [0; 2])
    }

    pub(super) fn set(&mut self, page: Range) {
        let last = (page.len >> self.shift) as usize - 1;
        for (below, unit) in self.units_mut(page).enumerate() {
            *unit = [below as u16, (last - below) as u16];
        }
    }

    pub(super) fn clear(&mut self, pages: Range) {
        self.units_mut(pages).for_each(|unit| *unit = [0; 2]);
    }

    fn units_mut(&mut self, range: Range) -> impl Iterator<Item = &mut [u16; 2]> {
        let (start, end) = (self.index(range.addr), self.index(range.end()));
        self.units.iter_mut().take(end).skip(start)
    }
}
