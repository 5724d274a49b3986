//! The marks that frees leave in holes, and the uses that live blocks collect.

use core::iter::{from_fn, successors};

use super::{Lanes, Slot, Stamp};
use crate::table::{Id, NIL, Records};
use crate::{Range, Refusal, TableSource};

/// Marks that the warm path looks through before it leaves a hole to the slow one.
const WARM_MARKS: usize = 8;

/// Addresses that work up to a stamp may still use. In a block's list of uses only the stamp matters.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) epoch: u64,
    pub(crate) next: Id,
    pub(crate) slot: Slot,
}

impl Mark {
    const BLANK: Self = Self { start: 0, end: 0, epoch: 0, next: NIL, slot: 0 };

    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        Stamp { slot: self.slot, epoch: self.epoch }
    }
}

/// A hole's marks: disjoint, and in address order. `last` means nothing while `first` is `NIL`.
#[derive(Clone, Copy)]
pub(crate) struct MarkList {
    pub(crate) first: Id,
    pub(crate) last: Id,
}

impl MarkList {
    pub(crate) const EMPTY: Self = Self { first: NIL, last: NIL };
}

/// All lanes and marks. An operation that makes a mark needs [`Timeline::reserve`] first, and so cannot fail.
pub(crate) struct Timeline {
    pub(crate) lanes: Lanes,
    pub(crate) marks: Records<Mark>,
    first_vacant: Id,
    pub(crate) vacant: u64,
}

impl Timeline {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            lanes: Lanes::new(source),
            marks: Records::new(source, Mark::BLANK),
            first_vacant: NIL,
            vacant: 0,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.lanes.bytes() + self.marks.bytes()
    }

    /// Makes sure that `count` marks can be made.
    pub(crate) fn reserve(&mut self, count: u64, exact: bool) -> Result<(), Refusal> {
        if count <= self.vacant {
            return Ok(());
        }
        let known = self.marks.len().max(1);
        let more = usize::try_from(count - self.vacant).unwrap_or(usize::MAX);
        self.marks.grow(known.saturating_add(more), exact, Mark::BLANK)?;
        for id in (known as Id..self.marks.len() as Id).rev() {
            self.recycle(id);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn make(&mut self, range: Range, stamp: Stamp, next: Id) -> Id {
        let id = self.first_vacant;
        debug_assert!(id != NIL, "no mark was reserved");
        let mark = &mut self.marks[id];
        self.first_vacant = mark.next;
        self.vacant -= 1;
        *mark = Mark {
            start: range.addr,
            end: range.addr + range.len,
            epoch: stamp.epoch,
            next,
            slot: stamp.slot,
        };
        id
    }

    #[inline]
    pub(crate) fn recycle(&mut self, id: Id) {
        self.marks[id].next = core::mem::replace(&mut self.first_vacant, id);
        self.vacant += 1;
    }

    /// Marks `range` as pending behind a stamp that has not passed, and joins that to the marks of the holes on
    /// either side. A stream that frees next to its own last free only lengthens a mark.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn join_around(
        &mut self,
        low: MarkList,
        range: Range,
        stamp: Stamp,
        high: MarkList,
    ) -> MarkList {
        self.lanes.add_pending(stamp, range.len);
        let (start, end) = (range.addr, range.addr + range.len);
        if high.first != NIL
            && let above = &mut self.marks[high.first]
            && (above.start, above.stamp()) == (end, stamp)
        {
            above.start = start;
            return self.join(low, high);
        }
        if low.first != NIL
            && let below = &mut self.marks[low.last]
            && (below.end, below.stamp()) == (start, stamp)
        {
            below.end = end;
            return self.join(low, high);
        }
        let id = self.make(range, stamp, NIL);
        let high = self.join(MarkList { first: id, last: id }, high);
        self.join(low, high)
    }

    /// The marks of two neighbouring holes, as one list. Where they meet, two marks become one if they can.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn join(&mut self, low: MarkList, high: MarkList) -> MarkList {
        if low.first == NIL {
            return high;
        }
        if high.first == NIL {
            return low;
        }
        let (below, above) = (self.marks[low.last], self.marks[high.first]);
        self.marks[low.last] = if below.end == above.start && below.stamp() == above.stamp() {
            Mark { start: below.start, ..above }
        } else if self.lanes.has_passed(below.stamp()) {
            above
        } else if self.lanes.has_passed(above.stamp()) {
            Mark { next: above.next, ..below }
        } else {
            self.marks[low.last].next = high.first;
            return MarkList { first: low.first, last: high.last };
        };
        self.recycle(high.first);
        MarkList { first: low.first, last: if above.next == NIL { low.last } else { high.last } }
    }

    /// Whether `taker` may have everything below `end`. It looks at a bounded number of marks, and says no beyond.
    #[inline]
    pub(crate) fn is_clear_below(&self, list: MarkList, end: u64, taker: Slot) -> bool {
        let mut id = list.first;
        for _ in 0..WARM_MARKS {
            if id == NIL {
                return true;
            }
            let mark = &self.marks[id];
            if mark.start >= end {
                return true;
            }
            if !self.lanes.precedes(mark.stamp(), taker) {
                return false;
            }
            id = mark.next;
        }
        false
    }

    /// Removes the marks below `end`. Returns whether any of them was still pending.
    #[inline(always)]
    pub(crate) fn consume(&mut self, list: &mut MarkList, end: u64) -> bool {
        let mut was_pending = false;
        while list.first != NIL {
            let mark = &mut self.marks[list.first];
            if mark.start >= end {
                break;
            }
            was_pending |= self.lanes.remove_pending(mark.stamp(), mark.end.min(end) - mark.start);
            if mark.end > end {
                mark.start = end;
                break;
            }
            let used = core::mem::replace(&mut list.first, mark.next);
            self.recycle(used);
        }
        was_pending
    }

    /// The marks below `at` and those from there on. Needs one mark.
    pub(crate) fn split(&mut self, list: MarkList, at: u64) -> (MarkList, MarkList) {
        let Some(last_low) = self.ids(list.first).take_while(|&id| self.marks[id].start < at).last() else {
            return (MarkList::EMPTY, list);
        };
        let mark = self.marks[last_low];
        let mut high = MarkList { first: mark.next, last: list.last };
        if mark.end > at {
            high.first = self.make(Range::between(at, mark.end), mark.stamp(), mark.next);
            if mark.next == NIL {
                high.last = high.first;
            }
        }
        self.marks[last_low] = Mark { end: mark.end.min(at), next: NIL, ..mark };
        (MarkList { first: list.first, last: last_low }, high)
    }

    /// Keeps the marks from `first` on for which `keep` holds; it may change them. Returns those.
    pub(crate) fn retain(
        &mut self,
        first: Id,
        mut keep: impl FnMut(&mut Lanes, &mut Mark) -> bool,
    ) -> MarkList {
        let (mut kept, mut id) = (MarkList::EMPTY, first);
        while id != NIL {
            let next = core::mem::replace(&mut self.marks[id].next, NIL);
            if keep(&mut self.lanes, &mut self.marks[id]) {
                *if kept.first == NIL { &mut kept.first } else { &mut self.marks[kept.last].next } = id;
                kept.last = id;
            } else {
                self.recycle(id);
            }
            id = next;
        }
        kept
    }

    pub(crate) fn ids(&self, first: Id) -> impl Iterator<Item = Id> {
        let present = |id: Id| (id != NIL).then_some(id);
        successors(present(first), move |&id| present(self.marks[id].next))
    }

    /// The marks from `first` on that keep `taker` out.
    pub(crate) fn obstacles(&self, first: Id, taker: Slot) -> impl Iterator<Item = &Mark> {
        self.ids(first)
            .map(|id| &self.marks[id])
            .filter(move |mark| !self.lanes.precedes(mark.stamp(), taker))
    }

    /// The stretches of a hole that `taker` may have now.
    pub(crate) fn clear_stretches(
        &self,
        hole: Range,
        list: MarkList,
        taker: Slot,
    ) -> impl Iterator<Item = Range> {
        let mut obstacles = self.obstacles(list.first, taker);
        let mut start = hole.addr;
        let stretches = from_fn(move || {
            (start < hole.end()).then(|| {
                let (stop, resume) =
                    obstacles.next().map_or((hole.end(), hole.end()), |mark| (mark.start, mark.end));
                Range::between(core::mem::replace(&mut start, resume), stop)
            })
        });
        stretches.filter(|stretch| stretch.len > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stream;

    #[test]
    fn neighbouring_frees_of_one_epoch_share_a_mark_and_passed_marks_are_dropped() {
        let mut timeline = Timeline::new(crate::table::plenty());
        timeline.reserve(8, true).unwrap();
        let [own, other] = [0, 1].map(|handle| timeline.lanes.enrol(Stream::new(handle)).unwrap());
        let (stamp, none) = (timeline.lanes.now(own).unwrap(), MarkList::EMPTY);
        let at = |addr| Range::new(addr, 10);
        let low = timeline.join_around(none, at(10), stamp, none);
        let low = timeline.join_around(low, at(20), stamp, none);
        let high = timeline.join_around(none, at(50), stamp, none);
        let high = timeline.join_around(none, at(40), stamp, high);
        assert_eq!(timeline.vacant, 6);
        let list = timeline.join_around(low, at(30), stamp, high);
        assert_eq!((timeline.vacant, timeline.lanes.pending), (7, 50));
        assert_eq!([10, 11].map(|end| timeline.is_clear_below(list, end, other)), [true, false]);
        assert!(timeline.is_clear_below(list, 100, own) && timeline.is_clear_below(none, 100, other));
        assert!(timeline.clear_stretches(Range::new(0, 60), list, other).eq([at(0)]));
        assert_eq!(timeline.clear_stretches(Range::new(10, 50), list, other).count(), 0);
        timeline.reserve(9, true).unwrap();
        assert_eq!(timeline.vacant, 9);

        timeline.lanes.finish(own);
        let mut list = timeline.join_around(list, at(60), timeline.lanes.now(own).unwrap(), none);
        assert_eq!(timeline.vacant, 9);
        assert_eq!([60, 65, 70, 80].map(|end| timeline.consume(&mut list, end)), [false, true, true, false]);
        assert_eq!((timeline.vacant, timeline.lanes.pending), (10, 0));
    }
}
