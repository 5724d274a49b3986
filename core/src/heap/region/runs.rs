//! Runs: neighbouring live blocks that share one record, so that a small heap pays for its holes only.
//!
//! A free brings the block's size, so the block can be cut out of its run again. That takes up to two records,
//! and a free must not fail. Without them the block stays in the run as a gap, which describes itself.
//!
//! ```text
//!  one record   │ block │ block │ gap │ block │ gap │ block │
//!       └── first gap ──────────┘ └── next ───┘
//! ```
//!
//! Gaps are linked in address order and never touch. A link is the distance from the gap's start to the run's
//! end, so it stays true when the front of the run is cut off. Zero ends the list.

use core::ptr;

use crate::Placer;
use crate::error::{Corruption, require};
use crate::placement::Role;
use crate::range::gap_to;
use crate::table::{Id, NIL};

/// Set in the data of a run's record, above the link to the first gap. A lone block that is exactly its size,
/// rounded to the unit, is a run of one.
pub(super) const RUN: u32 = 1 << 31;
/// No blocks are joined beyond this, which bounds the gaps that a free walks.
pub(super) const LONGEST: u64 = 8 << 10;
/// Opening a gap leaves this many records for an allocation.
const KEPT_RECORDS: u32 = 2;

#[derive(Clone, Copy)]
struct Gap {
    len: u32,
    next: u32,
}

/// The runs of a placer.
pub(super) struct Runs<'a>(&'a mut Placer);

impl<'a> Runs<'a> {
    /// # Safety
    ///
    /// The placer's ranges must be exposed memory, its unit at least 8, and only this module may link gaps.
    #[inline(always)]
    pub(super) unsafe fn of(placer: &'a mut Placer) -> Self {
        Self(placer)
    }

    /// The run around `addr`, in O(log n) if the tables have room for the search tree.
    pub(super) fn around(&mut self, addr: u64) -> Option<Id> {
        self.0.space.node_at(addr).filter(|&id| self.first_gap(id).is_some())
    }

    /// Joins all the runs that touch, in O(n).
    pub(super) fn join_all(&mut self) {
        let mut id = self.0.space.nodes[NIL].next;
        while id != NIL {
            if !self.join_next(id) {
                id = self.0.space.nodes[id].next;
            }
        }
    }

    /// Joins a run to those beside it.
    pub(super) fn join(&mut self, run: Id) {
        self.join_next(run);
        self.join_next(self.0.space.nodes[run].prev);
    }

    /// Frees `len` bytes of a run.
    ///
    /// # Safety
    ///
    /// They must be whole units of the run that are in no gap, and that the caller gives up.
    pub(super) unsafe fn free(&mut self, run: Id, addr: u64, len: u64) {
        // SAFETY: the caller's promise.
        unsafe { self.add_gap(run, addr, len) };
        self.open_gaps(run);
    }

    /// Makes holes of as many gaps as there are records for, in O(n).
    pub(super) fn open_all_gaps(&mut self) {
        let mut id = self.0.space.nodes[NIL].prev;
        // Downwards, and on from a live neighbour, since opening a gap may merge away the hole below it.
        while id != NIL {
            let below = self.0.space.nodes[id].prev;
            let below =
                if self.0.space.nodes[below].role.is_hole() { self.0.space.nodes[below].prev } else { below };
            self.open_gaps(id);
            id = below;
        }
    }

    /// Allocates `len` bytes, whole units, in the first gap that holds them, and returns the run and the address.
    /// It goes round the records from `first`, in O(n).
    pub(super) fn allocate_in_gap(&mut self, first: Id, len: u64, align: u64) -> Option<(Id, u64)> {
        let records = self.0.space.nodes.len() as Id;
        for run in (first..records).chain(0..first.min(records)) {
            let (mut before, mut link) = (0, self.first_gap(run).unwrap_or(0));
            while link != 0 {
                let (gap, start) = (self.read(run, link), self.address(run, link));
                let skipped = gap_to(start, align);
                if let Some(rest) = u64::from(gap.len).checked_sub(skipped.saturating_add(len)) {
                    self.relink(run, before, gap.next);
                    // SAFETY: these are the two ends of the gap that was just unlinked.
                    unsafe {
                        self.add_gap(run, start, skipped);
                        self.add_gap(run, start + skipped + len, rest);
                    }
                    return Some((run, start + skipped));
                }
                (before, link) = (link, gap.next);
            }
        }
        None
    }

    /// Checks that every gap lies in its run, after the one before, and that together they have `bytes`.
    pub(super) fn check(&self, bytes: u64) -> Result<(), Corruption> {
        let mut sum = 0;
        for run in self.0.space.nodes_after(NIL) {
            let (mut room, mut link) = (self.0.space.nodes[run].len + 1, self.first_gap(run).unwrap_or(0));
            while link != 0 {
                let whole_units = u64::from(link) % self.0.space.unit() == 0;
                require(u64::from(link) < room && whole_units, "gaps lie apart, in order, in their run")?;
                let gap = self.read(run, link);
                require((1..=link).contains(&gap.len), "a gap ends in its run")?;
                (room, link) = (u64::from(link - gap.len), gap.next);
                sum += u64::from(gap.len);
            }
        }
        require(sum == bytes, "the bytes in gaps add up")
    }

    /// The link to the first gap, if `id` is a run.
    fn first_gap(&self, id: Id) -> Option<u32> {
        let node = &self.0.space.nodes[id];
        node.data.checked_sub(RUN).filter(|_| node.role == Role::BY_ADDRESS)
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn join_next(&mut self, id: Id) -> bool {
        // The links of the upper run stay true, and those of the lower would not.
        if self.first_gap(id) != Some(0) {
            return false;
        }
        let next = self.0.space.nodes[id].next;
        let Some(link) = self.first_gap(next) else { return false };
        let space = &mut self.0.space;
        let joins = space.nodes[id].len + space.nodes[next].len <= LONGEST;
        if joins {
            space.nodes[id].data = RUN | link;
            space.index_remove(space.nodes[next].addr);
            space.edit().fuse(id);
        }
        joins
    }

    /// # Safety
    ///
    /// As for [`free`](Self::free), but `len` may be zero.
    unsafe fn add_gap(&mut self, run: Id, addr: u64, len: u64) {
        if len == 0 {
            return;
        }
        let link = (self.0.space.nodes[run].end() - addr) as u32;
        let (mut before, mut gap) = (0, Gap { len: len as u32, next: self.first_gap(run).unwrap_or(0) });
        while gap.next > link {
            (before, gap.next) = (gap.next, self.read(run, gap.next).next);
        }
        if gap.next != 0 && gap.next == link - gap.len {
            let above = self.read(run, gap.next);
            gap = Gap { len: gap.len + above.len, next: above.next };
        }
        if before != 0 && before - self.read(run, before).len == link {
            self.write(run, before, Gap { len: before - link + gap.len, ..gap });
        } else {
            self.write(run, link, gap);
            self.relink(run, before, link);
        }
    }

    /// Makes holes of those of a run's gaps that there are records for.
    fn open_gaps(&mut self, mut run: Id) {
        let mut link = self.first_gap(run).unwrap_or(0);
        while link != 0 {
            let (gap, space) = (self.read(run, link), &self.0.space);
            let node = &space.nodes[run];
            let (front, back) = (node.len > u64::from(link), link > gap.len);
            let merges = (!front && space.nodes[node.prev].role.is_hole())
                || (!back && space.nodes[node.next].role.is_hole());
            let cuts = u32::from(front) + u32::from(back);
            if space.spare_records() >= cuts + if merges || cuts == 0 { 0 } else { KEPT_RECORDS } {
                run = self.open_gap(run, link, gap);
            }
            link = gap.next;
        }
    }

    /// Cuts a gap out as a hole, and returns the run after it, if any.
    fn open_gap(&mut self, run: Id, link: u32, gap: Gap) -> Id {
        // The run will end where this gap starts, so the links before it shorten, and the link to it becomes zero.
        let mut earlier = self.first_gap(run).unwrap_or(link);
        self.relink(run, 0, earlier - link);
        while earlier != link {
            let next = self.read(run, earlier).next;
            self.relink(run, earlier, next - link);
            earlier = next;
        }
        let space = &mut self.0.space;
        let front = space.nodes[run].len - u64::from(link);
        let hole = if front > 0 { space.edit().split(run, front) } else { run };
        let mut rest = NIL;
        if link > gap.len {
            rest = space.edit().split(hole, gap.len.into());
            space.nodes[rest].data = RUN | gap.next;
            space.index_insert(rest);
        }
        self.0.free_node(hole);
        rest
    }

    /// Makes `link` follow the gap `before`, or come first if that is zero.
    fn relink(&mut self, run: Id, before: u32, link: u32) {
        match before {
            0 => self.0.space.nodes[run].data = RUN | link,
            _ => self.write(run, before, Gap { next: link, ..self.read(run, before) }),
        }
    }

    fn address(&self, run: Id, link: u32) -> u64 {
        self.0.space.nodes[run].end() - u64::from(link)
    }

    fn read(&self, run: Id, link: u32) -> Gap {
        // SAFETY: links lead to gaps, which are whole units of exposed memory that `add_gap` has written.
        unsafe { ptr::with_exposed_provenance::<Gap>(self.address(run, link) as usize).read() }
    }

    fn write(&mut self, run: Id, link: u32, gap: Gap) {
        // SAFETY: a gap is whole units of exposed memory that no block owns.
        unsafe { ptr::with_exposed_provenance_mut::<Gap>(self.address(run, link) as usize).write(gap) }
    }
}
