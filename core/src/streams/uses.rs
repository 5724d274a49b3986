//! Blocks that several streams use.
//!
//! A block has a list of *uses*, one for each stream, whose epochs are fixed when the block is freed. A hole can have
//! only one pending range at each address, so a freed block is *deferred* until all but one of its uses are over.
//! Meanwhile each use also stands in its stream's queue, oldest first, so a stream's progress visits only the blocks
//! that it releases.
//!
//! A use takes the record of a pending range, of which each block has some set aside. In place of addresses, `start`
//! holds its block and `end` its neighbours in the queue.

use super::StreamIndex;
use super::pending::{PendingRange, PendingRanges};
use super::progress::{StreamPoint, Streams};
use crate::Range;
use crate::placement::{NodeData, Space};
use crate::table::{Id, NIL};

const OLDER: usize = 0;
const NEWER: usize = 1;

/// What a freed block's uses come to.
pub(crate) enum Remaining {
    /// The block can become a hole that is pending behind this point, if any.
    AtMostOne(Option<StreamPoint>),
    /// The block must be deferred, with this list.
    Several(Id),
}

/// The streams in the list `uses`.
pub(crate) fn streams_in(ranges: &PendingRanges, uses: Id) -> impl Iterator<Item = StreamIndex> {
    ranges.iter(uses).map(|record| record.point().stream)
}

/// Adds `stream` to the list `uses` unless it is there, and returns the list. Needs one record.
pub(crate) fn add(ranges: &mut PendingRanges, uses: Id, stream: StreamIndex) -> Id {
    let is_known = streams_in(ranges, uses).any(|user| user == stream);
    if is_known { uses } else { ranges.make(Range::default(), StreamPoint { stream, epoch: u64::MAX }, uses) }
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
        (point.stream == stream || point.stream == waiter).then(|| dequeue(ranges, streams, id)).is_none()
    });
    // This takes a record that was dropped just above.
    let uses = ranges.make(Range::default(), now, others);
    enqueue(ranges, streams, uses, block, now);
    uses
}

/// Drops the uses of a live block by streams that have been forgotten. Returns the list.
pub(crate) fn drop_forgotten(ranges: &mut PendingRanges, streams: &Streams, uses: Id) -> Id {
    retain(ranges, uses, |_, _, point| streams.handle(point.stream).is_some())
}

/// Ends each use at its stream's open epoch, as `block` is freed. Returns the list.
pub(crate) fn close(ranges: &mut PendingRanges, streams: &mut Streams, block: Id, uses: Id) -> Id {
    retain(ranges, uses, |ranges, id, point| {
        streams.now(point.stream).map(|now| enqueue(ranges, streams, id, block, now)).is_some()
    })
}

/// Drops the closed uses of `block` that have passed. Those that `reuser` has waited for become one use by `reuser`.
pub(crate) fn reduce(
    ranges: &mut PendingRanges,
    streams: &mut Streams,
    block: Id,
    uses: Id,
    reuser: StreamIndex,
) -> Remaining {
    let mut waited_for = false;
    let mut uses = retain(ranges, uses, |ranges, id, point| {
        let is_over = streams.precedes(point, reuser);
        waited_for |= is_over && !streams.has_passed(point);
        is_over.then(|| dequeue(ranges, streams, id)).is_none()
    });
    if let Some(now) = streams.now(reuser).filter(|_| waited_for) {
        // This takes a record that was dropped just above.
        uses = ranges.make(Range::default(), now, uses);
        enqueue(ranges, streams, uses, block, now);
    }
    let first = ranges.iter(uses).next().copied();
    match first {
        None => Remaining::AtMostOne(None),
        Some(only) if only.next == NIL => {
            dequeue(ranges, streams, uses);
            ranges.recycle(uses);
            Remaining::AtMostOne(Some(only.point()))
        }
        Some(_) => Remaining::Several(uses),
    }
}

/// The deferred block that has waited longest for `stream`, if that use is over for `reuser`.
pub(crate) fn oldest_over(
    ranges: &PendingRanges,
    streams: &mut Streams,
    stream: StreamIndex,
    reuser: StreamIndex,
) -> Option<Id> {
    let oldest = ranges.iter(streams.uses(stream)[OLDER]).next()?;
    streams.precedes(oldest.point(), reuser).then_some(oldest.start as Id)
}

/// Keeps the uses for which `keep` holds, and returns their list.
fn retain(
    ranges: &mut PendingRanges,
    mut id: Id,
    mut keep: impl FnMut(&mut PendingRanges, Id, StreamPoint) -> bool,
) -> Id {
    let (mut first, mut last) = (NIL, NIL);
    while id != NIL {
        let (point, next) = (ranges.at(id).point(), core::mem::replace(&mut ranges.at(id).next, NIL));
        if keep(ranges, id, point) {
            *if first == NIL { &mut first } else { &mut ranges.at(last).next } = id;
            last = id;
        } else {
            ranges.recycle(id);
        }
        id = next;
    }
    first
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

/// The list of deferred blocks.
pub(crate) struct Deferred {
    first: Id,
    blocks: u32,
    bytes: u64,
}

impl Deferred {
    pub(crate) const NONE: Self = Self { first: NIL, blocks: 0, bytes: 0 };

    pub(crate) fn first(&self) -> Option<Id> {
        (self.first != NIL).then_some(self.first)
    }

    pub(crate) fn blocks(&self) -> u32 {
        self.blocks
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn push(&mut self, space: &mut Space<impl NodeData>, block: Id) {
        space.nodes[self.first].data.set_link_back(block);
        let node = &mut space.nodes[block];
        node.link = core::mem::replace(&mut self.first, block);
        node.data.set_link_back(NIL);
        (self.blocks, self.bytes) = (self.blocks + 1, self.bytes + node.len);
    }

    pub(crate) fn remove(&mut self, space: &mut Space<impl NodeData>, block: Id) {
        let node = space.nodes[block];
        let before = node.data.link_back();
        space.nodes[node.link].data.set_link_back(before);
        *if before == NIL { &mut self.first } else { &mut space.nodes[before].link } = node.link;
        (self.blocks, self.bytes) = (self.blocks - 1, self.bytes - node.len);
    }
}
