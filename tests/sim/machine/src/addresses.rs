//! The window of device addresses, which reservations and plain allocations share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::args::{Outcome, refuse};
use crate::code::RT_MEMORY_ALLOCATION;

pub(crate) const PAGE: u64 = 2 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// The driver's 5.25 TiB. Linux maps nothing here unasked, so a host that dereferences a device address crashes.
pub(crate) const WINDOW: Range<u64> = 0x12c0_0000_0000..24 << 40;

/// Best fit, so that freed addresses come back soon, as they do from the driver.
pub(crate) struct Addresses {
    by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    taken: BTreeMap<u64, u64>,
}

impl Default for Addresses {
    fn default() -> Self {
        let mut all = Self { by_start: BTreeMap::new(), by_len: BTreeSet::new(), taken: BTreeMap::new() };
        all.add(WINDOW.start, WINDOW.end - WINDOW.start);
        all
    }
}

impl Addresses {
    fn add(&mut self, start: u64, len: u64) {
        if len > 0 {
            self.by_start.insert(start, len);
            self.by_len.insert((len, start));
        }
    }

    fn remove(&mut self, start: u64) -> u64 {
        let len = self.by_start.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }

    /// Takes at least `len` addresses, from a multiple of `align`, itself a multiple of a page.
    pub(crate) fn take(&mut self, len: u64, align: u64) -> Outcome<u64> {
        let len = len.min(WINDOW.end).next_multiple_of(PAGE);
        let fits = |&&(room, hole): &&(u64, u64)| hole.next_multiple_of(align) + len <= hole + room;
        let Some(&(room, hole)) = self.by_len.range((len, 0)..).find(fits) else {
            return refuse(RT_MEMORY_ALLOCATION, "device addresses are exhausted");
        };
        Ok(self.cut(hole, room, hole.next_multiple_of(align), len))
    }

    /// Takes at least `len` addresses from `start`, a multiple of a page.
    pub(crate) fn take_at(&mut self, start: u64, len: u64) -> Outcome<u64> {
        let len = len.min(WINDOW.end).next_multiple_of(PAGE);
        match self.by_start.range(..=start).next_back() {
            Some((&hole, &room)) if start.saturating_add(len) <= hole + room => {
                Ok(self.cut(hole, room, start, len))
            }
            _ => refuse(RT_MEMORY_ALLOCATION, "the chosen addresses are not free"),
        }
    }

    fn cut(&mut self, hole: u64, room: u64, start: u64, len: u64) -> u64 {
        self.remove(hole);
        self.add(hole, start - hole);
        self.add(start + len, hole + room - start - len);
        self.taken.insert(start, len);
        start
    }

    /// Gives back the range whose first page holds `address`.
    pub(crate) fn give_back(&mut self, address: u64) {
        let mut start = address / PAGE * PAGE;
        let mut len = self.taken.remove(&start).expect("the range was taken");
        len += self.remove(start + len);
        if let Some((&before, &room)) = self.by_start.range(..start).next_back()
            && before + room == start
        {
            len += self.remove(before);
            start = before;
        }
        self.add(start, len);
    }
}
