//! The ranges that frees leave pending in holes.

use core::iter::{from_fn, successors};

use super::StreamIndex;
use super::progress::{StreamPoint, Streams};
use crate::table::{Id, NIL, Records};
use crate::{Range, Refusal, TableSource};

/// Addresses that the work up to a point may still use. A [use](super::uses) of a block is stored as one too.
#[derive(Clone, Copy)]
pub(crate) struct PendingRange {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) epoch: u64,
    pub(super) next: Id,
    stream: StreamIndex,
}

impl PendingRange {
    const BLANK: Self = Self { start: 0, end: 0, epoch: 0, next: NIL, stream: 0 };

    pub(crate) fn range(&self) -> Range {
        Range::between(self.start, self.end)
    }

    #[inline]
    pub(crate) fn point(&self) -> StreamPoint {
        StreamPoint { stream: self.stream, epoch: self.epoch }
    }
}

/// A hole's pending ranges: disjoint, and in address order. `last` means nothing while `first` is `NIL`.
#[derive(Clone, Copy)]
pub(crate) struct PendingList {
    pub(crate) first: Id,
    pub(crate) last: Id,
}

impl PendingList {
    pub(crate) const EMPTY: Self = Self { first: NIL, last: NIL };
}

/// The records of all lists. An operation that makes one needs [`PendingRanges::reserve`] first, and so cannot fail.
pub(crate) struct PendingRanges {
    records: Records<PendingRange>,
    first_vacant: Id,
    vacant: u64,
}

impl PendingRanges {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self { records: Records::new(source, PendingRange::BLANK), first_vacant: NIL, vacant: 0 }
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.records.bytes()
    }

    #[inline]
    pub(crate) fn spare_records(&self) -> u64 {
        self.vacant
    }

    pub(crate) fn used_records(&self) -> u64 {
        self.records.len().saturating_sub(1) as u64 - self.vacant
    }

    /// Makes sure that `count` records can be made.
    pub(crate) fn reserve(&mut self, count: u64, exact: bool) -> Result<(), Refusal> {
        if count <= self.vacant {
            return Ok(());
        }
        let known = self.records.len().max(1);
        let more = usize::try_from(count - self.vacant).unwrap_or(usize::MAX);
        self.records.grow(known.saturating_add(more), exact, PendingRange::BLANK)?;
        for id in (known as Id..self.records.len() as Id).rev() {
            self.recycle(id);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn make(&mut self, range: Range, point: StreamPoint, next: Id) -> Id {
        let id = self.first_vacant;
        debug_assert!(id != NIL, "no record was reserved");
        let record = &mut self.records[id];
        self.first_vacant = record.next;
        self.vacant -= 1;
        *record = PendingRange {
            start: range.addr,
            end: range.addr + range.len,
            epoch: point.epoch,
            next,
            stream: point.stream,
        };
        id
    }

    #[inline]
    pub(super) fn recycle(&mut self, id: Id) {
        self.records[id].next = core::mem::replace(&mut self.first_vacant, id);
        self.vacant += 1;
    }

    /// Makes `range` pending behind a point that has not passed, and joins it to the lists of the holes on
    /// either side. A stream that frees next to its own last free only lengthens a range.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn join_around(
        &mut self,
        streams: &mut Streams,
        low: PendingList,
        range: Range,
        point: StreamPoint,
        high: PendingList,
    ) -> PendingList {
        streams.add_pending(point, range.len);
        let (start, end) = (range.addr, range.addr + range.len);
        if high.first != NIL
            && let above = &mut self.records[high.first]
            && (above.start, above.point()) == (end, point)
        {
            above.start = start;
            return self.join(streams, low, high);
        }
        if low.first != NIL
            && let below = &mut self.records[low.last]
            && (below.end, below.point()) == (start, point)
        {
            below.end = end;
            return self.join(streams, low, high);
        }
        let id = self.make(range, point, NIL);
        let high = self.join(streams, PendingList { first: id, last: id }, high);
        self.join(streams, low, high)
    }

    /// The lists of two neighbouring holes, as one. Where they meet, two ranges become one if they can.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(crate) fn join(&mut self, streams: &Streams, low: PendingList, high: PendingList) -> PendingList {
        if low.first == NIL {
            return high;
        }
        if high.first == NIL {
            return low;
        }
        let (below, above) = (self.records[low.last], self.records[high.first]);
        self.records[low.last] = if below.end == above.start && below.point() == above.point() {
            PendingRange { start: below.start, ..above }
        } else if streams.has_passed(below.point()) {
            above
        } else if streams.has_passed(above.point()) {
            PendingRange { next: above.next, ..below }
        } else {
            self.records[low.last].next = high.first;
            return PendingList { first: low.first, last: high.last };
        };
        self.recycle(high.first);
        PendingList { first: low.first, last: if above.next == NIL { low.last } else { high.last } }
    }

    /// Whether `reuser` may have everything below `end`. It looks at `most` ranges, and says no beyond.
    #[inline]
    pub(crate) fn is_clear_below(
        &self,
        streams: &Streams,
        list: PendingList,
        end: u64,
        reuser: StreamIndex,
        most: usize,
    ) -> bool {
        let mut id = list.first;
        for _ in 0..most {
            if id == NIL {
                return true;
            }
            let record = &self.records[id];
            if record.start >= end {
                return true;
            }
            if !streams.precedes(record.point(), reuser) {
                return false;
            }
            id = record.next;
        }
        false
    }

    /// Removes the ranges below `end`. Returns whether any of them was still pending.
    #[inline(always)]
    pub(crate) fn consume(&mut self, streams: &mut Streams, list: &mut PendingList, end: u64) -> bool {
        let mut was_pending = false;
        while list.first != NIL {
            let record = &mut self.records[list.first];
            if record.start >= end {
                break;
            }
            was_pending |= streams.remove_pending(record.point(), record.end.min(end) - record.start);
            if record.end > end {
                record.start = end;
                break;
            }
            let used = core::mem::replace(&mut list.first, record.next);
            self.recycle(used);
        }
        was_pending
    }

    /// The ranges below `at` and those from there on. Needs one record.
    pub(crate) fn split(&mut self, list: PendingList, at: u64) -> (PendingList, PendingList) {
        let Some(last_low) = self.ids(list.first).take_while(|&id| self.records[id].start < at).last() else {
            return (PendingList::EMPTY, list);
        };
        let record = self.records[last_low];
        let mut high = PendingList { first: record.next, last: list.last };
        if record.end > at {
            high.first = self.make(Range::between(at, record.end), record.point(), record.next);
            if record.next == NIL {
                high.last = high.first;
            }
        }
        self.records[last_low] = PendingRange { end: record.end.min(at), next: NIL, ..record };
        (PendingList { first: list.first, last: last_low }, high)
    }

    pub(super) fn at(&mut self, id: Id) -> &mut PendingRange {
        &mut self.records[id]
    }

    /// Drops the ranges of `list` that have passed.
    pub(crate) fn drop_passed(&mut self, streams: &Streams, list: PendingList) -> PendingList {
        self.retain(list.first, |_, _, point| !streams.has_passed(point))
    }

    /// Keeps the records from `id` on for which `keep` holds, and returns their list.
    pub(super) fn retain(
        &mut self,
        mut id: Id,
        mut keep: impl FnMut(&mut Self, Id, StreamPoint) -> bool,
    ) -> PendingList {
        let (mut first, mut last) = (NIL, NIL);
        while id != NIL {
            let (point, next) = (self.at(id).point(), core::mem::replace(&mut self.at(id).next, NIL));
            if keep(self, id, point) {
                *if first == NIL { &mut first } else { &mut self.at(last).next } = id;
                last = id;
            } else {
                self.recycle(id);
            }
            id = next;
        }
        PendingList { first, last }
    }

    fn ids(&self, first: Id) -> impl Iterator<Item = Id> {
        let present = |id: Id| (id != NIL).then_some(id);
        successors(present(first), move |&id| present(self.records[id].next))
    }

    pub(crate) fn iter(&self, first: Id) -> impl Iterator<Item = &PendingRange> {
        self.ids(first).map(|id| &self.records[id])
    }

    /// Whether `list` ends where it says.
    pub(crate) fn is_whole(&self, list: PendingList) -> bool {
        self.ids(list.first).take(self.records.len()).last().is_none_or(|last| last == list.last)
    }

    /// The ranges in `list` that `reuser` may not have yet.
    pub(crate) fn obstacles(
        &self,
        streams: &Streams,
        list: PendingList,
        reuser: StreamIndex,
    ) -> impl Iterator<Item = &PendingRange> {
        self.iter(list.first).filter(move |record| !streams.precedes(record.point(), reuser))
    }

    /// The stretches of a hole that `reuser` may have now, up to the `most`th range that it may not.
    pub(crate) fn clear_stretches(
        &self,
        streams: &Streams,
        hole: Range,
        list: PendingList,
        reuser: StreamIndex,
        mut most: usize,
    ) -> impl Iterator<Item = Range> {
        let list = if streams.pending_for(reuser) == 0 { PendingList::EMPTY } else { list };
        let mut obstacles = self.obstacles(streams, list, reuser);
        let mut start = hole.addr;
        let stretches = from_fn(move || {
            most = most.checked_sub(1)?;
            (start < hole.end()).then(|| {
                let (stop, resume) =
                    obstacles.next().map_or((hole.end(), hole.end()), |record| (record.start, record.end));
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
    use crate::streams::Name;

    #[test]
    fn neighbouring_frees_of_one_epoch_share_a_range_and_passed_ranges_are_dropped() {
        let tables = crate::table::plenty();
        let (mut ranges, streams) = (PendingRanges::new(tables), &mut Streams::new(tables));
        ranges.reserve(8, true).unwrap();
        let [own, other] = [0, 1].map(|handle| streams.register(Name::Stream(Stream::new(handle))).unwrap());
        let (point, none) = (streams.await_now(own).unwrap(), PendingList::EMPTY);
        let at = |addr| Range::new(addr, 10);
        let low = ranges.join_around(streams, none, at(10), point, none);
        let low = ranges.join_around(streams, low, at(20), point, none);
        let high = ranges.join_around(streams, none, at(50), point, none);
        let high = ranges.join_around(streams, none, at(40), point, high);
        assert_eq!(ranges.vacant, 6);
        let list = ranges.join_around(streams, low, at(30), point, high);
        assert_eq!((ranges.vacant, streams.pending_for(0)), (7, 50));
        assert_eq!([10, 11].map(|end| ranges.is_clear_below(streams, list, end, other, 8)), [true, false]);
        assert!(
            ranges.is_clear_below(streams, list, 100, own, 8)
                && ranges.is_clear_below(streams, none, 100, other, 8)
        );
        assert!(ranges.clear_stretches(streams, Range::new(0, 60), list, other, 9).eq([at(0)]));
        assert_eq!(ranges.clear_stretches(streams, Range::new(10, 50), list, other, 9).count(), 0);
        ranges.reserve(9, true).unwrap();
        assert_eq!(ranges.vacant, 9);

        streams.finish(own);
        let point = streams.now(own).unwrap();
        let mut list = ranges.join_around(streams, list, at(60), point, none);
        assert_eq!(ranges.vacant, 9);
        assert_eq!(
            [60, 65, 70, 80].map(|end| ranges.consume(streams, &mut list, end)),
            [false, true, true, false]
        );
        assert_eq!((ranges.vacant, streams.pending_for(0)), (10, 0));
    }
}
