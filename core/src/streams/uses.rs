//! Blocks that several streams use.
//!
//! Each *use* is a pending range over all of its block, whose epoch is fixed when the block is freed. A hole can have
//! only one pending range at each address, so a freed block is *deferred* until all but one of its uses are over.

use super::pending::PendingRanges;
use super::progress::{StreamIndex, StreamPoint, Streams};
use crate::Range;
use crate::placement::{NodeData, Space};
use crate::table::{Id, NIL};

const WHOLE_BLOCK: Range = Range::new(0, u64::MAX);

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
    if is_known { uses } else { ranges.make(WHOLE_BLOCK, StreamPoint { stream, epoch: u64::MAX }, uses) }
}

/// Ends each use at its stream's open epoch, as the block is freed. Returns the list.
pub(crate) fn close(ranges: &mut PendingRanges, streams: &mut Streams, uses: Id) -> Id {
    let kept = ranges.retain(uses, |record| {
        let Some(now) = streams.now(record.point().stream) else { return false };
        record.epoch = now.epoch;
        streams.count_deferred(now.stream, 1);
        true
    });
    kept.first
}

/// Drops the closed uses that have passed. Those that `reuser` has waited for become one use by `reuser`.
pub(crate) fn reduce(
    ranges: &mut PendingRanges,
    streams: &mut Streams,
    uses: Id,
    reuser: StreamIndex,
) -> Remaining {
    let mut waited_for = false;
    let kept = ranges.retain(uses, |record| {
        let stays = !streams.precedes(record.point(), reuser);
        waited_for |= !stays && !streams.has_passed(record.point());
        streams.count_deferred(record.point().stream, -i32::from(!stays));
        stays
    });
    let mut uses = kept.first;
    if let Some(now) = streams.now(reuser).filter(|_| waited_for) {
        // This takes a record that was dropped just above.
        uses = ranges.make(WHOLE_BLOCK, now, uses);
        streams.count_deferred(reuser, 1);
    }
    let first = ranges.iter(uses).next().copied();
    match first {
        None => Remaining::AtMostOne(None),
        Some(only) if only.next == NIL => {
            streams.count_deferred(only.point().stream, -1);
            ranges.recycle(uses);
            Remaining::AtMostOne(Some(only.point()))
        }
        Some(_) => Remaining::Several(uses),
    }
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
        space.nodes[block].link = core::mem::replace(&mut self.first, block);
        self.blocks += 1;
        self.bytes += space.nodes[block].len;
    }

    pub(crate) fn pop(&mut self, space: &Space<impl NodeData>) -> Option<Id> {
        let block = self.first()?;
        let node = &space.nodes[block];
        *self = Self { first: node.link, blocks: self.blocks - 1, bytes: self.bytes - node.len };
        Some(block)
    }
}
