//! Through which view the freed memory of private sets was last used.
//!
//! A graph goes on writing to what it has freed, and its outputs can lie there. A suspend must save those bytes through the
//! address that the graph uses, since no data is carried from one address of a page to another.

use crate::placement::Zone;
use crate::table::Table;
use crate::{Range, TableSource};

#[derive(Clone, Copy)]
struct Part {
    home: Range,
    in_view: u64,
    zone: Zone,
}

/// Disjoint, and in the order of their homes. A part that the table has no room for is saved at home.
pub(crate) struct LastViews(Table<Part>);

impl LastViews {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self(Table::new(source))
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.0.bytes()
    }

    /// A block of `zone` that had `home` at the addresses from `used_at` has been freed.
    #[cold]
    pub(crate) fn note_free(&mut self, zone: Zone, home: Range, used_at: u64) {
        let mut index = self.0.partition_point(|part| part.home.end() <= home.addr);
        while let Some(old) = self.0.get(index).copied().filter(|old| old.home.addr < home.end()) {
            self.0.remove(index);
            let in_view = old.in_view + (home.end() - old.home.addr);
            self.insert(index, Part { home: Range::between(home.end(), old.home.end()), in_view, zone });
            index += usize::from(
                self.insert(index, Part { home: Range::between(old.home.addr, home.addr), ..old }),
            );
        }
        if used_at != home.addr {
            self.insert(index, Part { home, in_view: used_at, zone });
        }
    }

    fn insert(&mut self, index: usize, part: Part) -> bool {
        part.home.len > 0 && self.0.insert(index, part).is_ok()
    }

    pub(crate) fn forget(&mut self, zone: Zone) {
        let mut kept = 0;
        for index in 0..self.0.len() {
            self.0.swap(kept, index);
            kept += usize::from(self.0[kept].zone != zone);
        }
        self.0.truncate(kept);
    }

    /// The addresses through which the first bytes of `home` were last used, as far as those run on.
    pub(crate) fn last_used_at(&self, home: Range) -> Range {
        match self.0.get(self.0.partition_point(|part| part.home.end() <= home.addr)) {
            Some(part) if part.home.addr <= home.addr => Range::new(
                part.in_view + (home.addr - part.home.addr),
                home.len.min(part.home.end() - home.addr),
            ),
            next => {
                Range::new(home.addr, next.map_or(home.len, |next| home.len.min(next.home.addr - home.addr)))
            }
        }
    }
}
