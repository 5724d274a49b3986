//! Blocks that several streams use.
//!
//! A block has a list of *uses*, one for each stream, whose epochs are fixed when the block is freed. A hole can have
//! only one pending range at each address, so a freed block is *deferred* until all but one of its uses are over.
//! Meanwhile each use also stands in its stream's queue, oldest first, so a stream's progress visits only the blocks
//! that it releases.
//!
//! A use takes the record of a pending range, of which each block has some set aside. In place of addresses, `start`
//! holds its block and `end` its neighbours in the queue. While the block lives, `start` says whether the stream only reads.

use super::StreamIndex;
use super::pending::{PendingRange, PendingRanges};
use super::progress::{StreamPoint, Streams};
use crate::Range;
use crate::table::{Id, NIL};

const OLDER: usize = 0;
const NEWER: usize = 1;
/// The epoch of a use that has not ended.
const OPEN: u64 = u64::MAX;
const ONLY_READS: u64 = 1;

/// What a freed block's uses come to.
pub(crate) enum Remaining {
    /// The block can become a hole that is pending behind this point, if any.
    AtMostOne(Option<StreamPoint>),
    /// The block must be deferred, with this list.
    Several(Id),
}

/// The streams in the list `uses`. For a live block, it can leave out those that only read.
pub(crate) fn streams_in(
    ranges: &PendingRanges,
    uses: Id,
    include_readers: bool,
) -> impl Iterator<Item = StreamIndex> {
    let records = ranges.iter(uses).filter(move |record| include_readers || record.start != ONLY_READS);
    records.map(|record| record.point().stream)
}

pub(crate) fn count(ranges: &PendingRanges, uses: Id) -> u64 {
    ranges.iter(uses).count() as u64
}

/// Adds `stream`, which may write, to the list `uses` of a live block, and returns the list. Needs one record.
pub(crate) fn add(ranges: &mut PendingRanges, uses: Id, stream: StreamIndex) -> Id {
    let others = remove(ranges, uses, stream);
    ranges.make(Range::default(), StreamPoint { stream, epoch: OPEN }, others)
}

/// Like [`add`], for a stream that only reads. One that is there as a writer stays so.
pub(crate) fn add_reader(ranges: &mut PendingRanges, uses: Id, stream: StreamIndex) -> Id {
    let is_known = streams_in(ranges, uses, true).any(|user| user == stream);
    if is_known {
        uses
    } else {
        ranges.make(Range::new(ONLY_READS, 0), StreamPoint { stream, epoch: OPEN }, uses)
    }
}

/// Drops the use of a live block by `stream`. Returns the list.
pub(crate) fn remove(ranges: &mut PendingRanges, uses: Id, stream: StreamIndex) -> Id {
    retain(ranges, uses, |_, _, point| point.stream != stream)
}

/// Replaces the closed use of `block` by `stream` with one by `waiter`, which has waited for it. Returns the list.
pub(crate) fn hand_over(
    ranges: &mut PendingRanges,
    streams: &mut Streams,
    block: Id,
    uses: Id,
    [stream, waiter]: [StreamIndex; 2],
) -> Id {
    let Some(now) = streams.now(waiter) else { return uses };
    let others = retain(ranges, uses, |ranges, id, point| {
        let is_replaced = (point.stream == stream || point.stream == waiter) && point.epoch != OPEN;
        is_replaced.then(|| dequeue(ranges, streams, id)).is_none()
    });
    if streams_in(ranges, others, true).any(|user| user == waiter) {
        return others;
    }
    // This takes a record that was dropped just above.
    let uses = ranges.make(Range::default(), now, others);
    enqueue(ranges, streams, uses, block, now);
    uses
}

/// Drops the uses of a live block by streams that have been forgotten. Returns the list.
pub(crate) fn drop_forgotten(ranges: &mut PendingRanges, streams: &Streams, uses: Id) -> Id {
    retain(ranges, uses, |_, _, point| streams.name(point.stream).is_some())
}

/// Ends the open uses of the freed `block`, each at its stream's open epoch, except that of `spared`. Returns the list.
pub(crate) fn close(
    ranges: &mut PendingRanges,
    streams: &mut Streams,
    block: Id,
    uses: Id,
    spared: StreamIndex,
) -> Id {
    retain(ranges, uses, |ranges, id, point| {
        point.epoch != OPEN
            || point.stream == spared
            || streams.now(point.stream).map(|now| enqueue(ranges, streams, id, block, now)).is_some()
    })
}

/// Drops the uses of a freed block whose work has finished.
pub(crate) fn reduce(ranges: &mut PendingRanges, streams: &mut Streams, uses: Id) -> Remaining {
    let uses = retain(ranges, uses, |ranges, id, point| {
        streams.has_finished(point).then(|| dequeue(ranges, streams, id)).is_none()
    });
    let first = ranges.iter(uses).next().copied();
    match first {
        None => Remaining::AtMostOne(None),
        Some(only) if only.next == NIL && only.epoch != OPEN => {
            dequeue(ranges, streams, uses);
            ranges.recycle(uses);
            Remaining::AtMostOne(Some(only.point()))
        }
        Some(_) => Remaining::Several(uses),
    }
}

/// The deferred block that has waited longest for `stream`, if that work has finished.
pub(crate) fn oldest_finished(
    ranges: &PendingRanges,
    streams: &mut Streams,
    stream: StreamIndex,
) -> Option<Id> {
    let oldest = ranges.iter(streams.uses(stream)[OLDER]).next()?;
    streams.has_finished(oldest.point()).then_some(oldest.start as Id)
}

/// Whether a block has been freed after a use by `stream` since its last fence was recorded.
pub(crate) fn lacks_fence(ranges: &PendingRanges, streams: &mut Streams, stream: StreamIndex) -> bool {
    let newest = ranges.iter(streams.uses(stream)[NEWER]).next();
    newest.is_some_and(|newest| Some(newest.point()) == streams.now(stream))
}

fn retain(
    ranges: &mut PendingRanges,
    uses: Id,
    keep: impl FnMut(&mut PendingRanges, Id, StreamPoint) -> bool,
) -> Id {
    ranges.retain(uses, keep).first
}

fn neighbour(record: &PendingRange, side: usize) -> Id {
    (record.end >> (32 * side)) as Id
}

/// Makes `newer` follow `older` in the queue of `stream`. `NIL` stands for either end.
fn link(ranges: &mut PendingRanges, streams: &mut Streams, stream: StreamIndex, older: Id, newer: Id) {
    for (id, side, other) in [(older, NEWER, newer), (newer, OLDER, older)] {
        match id {
            NIL => streams.uses(stream)[side ^ 1] = other,
            _ => ranges.at(id).end ^= u64::from(neighbour(ranges.at(id), side) ^ other) << (32 * side),
        }
    }
}

fn enqueue(ranges: &mut PendingRanges, streams: &mut Streams, id: Id, block: Id, now: StreamPoint) {
    let (record, newest) = (ranges.at(id), streams.uses(now.stream)[NEWER]);
    (record.start, record.epoch) = (block.into(), now.epoch);
    link(ranges, streams, now.stream, newest, id);
    link(ranges, streams, now.stream, id, NIL);
    streams.await_stream(now.stream);
}

fn dequeue(ranges: &mut PendingRanges, streams: &mut Streams, id: Id) {
    let record = *ranges.at(id);
    link(ranges, streams, record.point().stream, neighbour(&record, OLDER), neighbour(&record, NEWER));
}
