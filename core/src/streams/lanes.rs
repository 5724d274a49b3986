//! How far each stream has got.

use crate::placement::Zone;
use crate::table::{Records, Table};
use crate::{Fence, Refusal, Stream, TableSource};

/// The index of a lane.
pub(crate) type Slot = u16;

/// The slot of work that is on no stream.
pub(crate) const NO_STREAM: Slot = 0;

/// Closed epochs that a lane tells apart. Further ones join the newest, which only delays their passing.
const CLOSED_EPOCHS: usize = 4;
/// Device waits that a lane remembers. Forgetting one only costs another wait.
const REMEMBERED_WAITS: usize = 4;

/// A point in a stream's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) slot: Slot,
    pub(crate) epoch: u64,
}

impl Stamp {
    /// Has always passed.
    pub(crate) const NONE: Self = Self { slot: NO_STREAM, epoch: 0 };
}

#[derive(Clone, Copy)]
struct Closed {
    last_epoch: u64,
    bytes: u64,
}

/// A lane that has no stream has passed its open epoch. Epochs go on counting when the lane is used again, so
/// they also serve as the stream's generation.
#[derive(Clone, Copy)]
pub(crate) struct Lane {
    pub(crate) epoch: u64,
    pub(crate) passed: u64,
    /// Marked bytes that have not passed, in the closed epochs and the open one.
    pub(crate) pending: u64,
    pub(crate) stream: Option<Stream>,
    /// Deferred blocks that wait for this lane.
    pub(crate) deferred: u32,
    /// Threads that are using `stream` outside the lock, which keep it from being retired.
    pub(crate) visitors: u32,
    /// Where its blocks go while it is capturing.
    pub(crate) capture: Option<Zone>,
    /// The fence that is being polled, with the epoch that it closed.
    pub(crate) fence: Option<(Fence, u64)>,
    closed: [Closed; CLOSED_EPOCHS],
    closed_len: usize,
    /// Points in other streams that all of this one's future work comes after.
    waited: [Stamp; REMEMBERED_WAITS],
}

const VACANT: Lane = Lane {
    epoch: 0,
    passed: 0,
    pending: 0,
    stream: None,
    deferred: 0,
    visitors: 0,
    capture: None,
    fence: None,
    closed: [Closed { last_epoch: 0, bytes: 0 }; CLOSED_EPOCHS],
    closed_len: 0,
    waited: [Stamp::NONE; REMEMBERED_WAITS],
};

impl Lane {
    /// Whether memory is waiting for this lane.
    pub(crate) fn is_awaited(&self) -> bool {
        self.pending > 0 || self.deferred > 0
    }

    /// The closed bytes that `epoch` is counted in.
    #[cold]
    fn closed_bytes(&mut self, epoch: u64) -> Option<&mut u64> {
        let mut closed = self.closed.iter_mut().take(self.closed_len);
        closed.find(|closed| closed.last_epoch >= epoch).map(|closed| &mut closed.bytes)
    }
}

pub(crate) struct Lanes {
    lanes: Records<Lane>,
    /// Sorted.
    by_stream: Table<(Stream, Slot)>,
    latest: Option<(Stream, Slot)>,
    /// The sum of all lanes' pending bytes.
    pub(crate) pending: u64,
}

impl Lanes {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self { lanes: Records::new(source, VACANT), by_stream: Table::new(source), latest: None, pending: 0 }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.lanes.bytes() + self.by_stream.bytes()
    }

    /// One more than the highest slot.
    pub(crate) fn end(&self) -> Slot {
        self.lanes.len().min(Slot::MAX.into()) as Slot
    }

    /// The lane of a slot that [`Lanes::enrol`] gave.
    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> &Lane {
        &self.lanes[slot.into()]
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> &mut Lane {
        &mut self.lanes[slot.into()]
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, stream: Stream) -> Option<Slot> {
        match self.latest {
            Some((latest, slot)) if latest == stream => Some(slot),
            _ => self.look_up(stream),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, stream: Stream) -> Option<Slot> {
        let (_, slot) = *self.latest.insert(*self.by_stream.get(self.position(stream).ok()?)?);
        Some(slot)
    }

    fn position(&self, stream: Stream) -> Result<usize, usize> {
        self.by_stream.binary_search_by_key(&stream, |&(stream, _)| stream)
    }

    /// The slot of `stream`, which gets one if it is new.
    pub(crate) fn enrol(&mut self, stream: Stream) -> Result<Slot, Refusal> {
        if let Some(slot) = self.find(stream) {
            return Ok(slot);
        }
        let is_free = |lane: &Lane| lane.stream.is_none() && lane.visitors == 0;
        let slot = (1..self.end()).find(|&slot| is_free(self.get(slot))).unwrap_or(self.end().max(1));
        if slot == Slot::MAX {
            return Err(Refusal::Unsupported(
                "more than 65,534 streams at once: retire those that are destroyed",
            ));
        }
        self.lanes.grow(usize::from(slot) + 1, false, VACANT)?;
        self.by_stream.insert(self.position(stream).unwrap_or_else(|index| index), (stream, slot))?;
        let lane = self.get_mut(slot);
        (lane.stream, lane.epoch, lane.waited) = (Some(stream), lane.passed + 1, VACANT.waited);
        Ok(slot)
    }

    /// Forgets a lane's stream, all of whose work has finished.
    pub(crate) fn vacate(&mut self, slot: Slot) {
        self.finish(slot);
        let lane = self.get_mut(slot);
        lane.passed = lane.epoch;
        if let Some(index) = lane.stream.take().and_then(|stream| self.position(stream).ok()) {
            self.by_stream.remove(index);
        }
        self.latest = None;
    }

    /// The stamp for work queued on `slot` up to now, unless that is known to have finished.
    #[inline]
    pub(crate) fn now(&self, slot: Slot) -> Option<Stamp> {
        let lane = (slot != NO_STREAM).then(|| self.get(slot))?;
        (lane.epoch > lane.passed).then_some(Stamp { slot, epoch: lane.epoch })
    }

    /// The marked bytes that may keep `taker` out: those of the other lanes.
    #[inline]
    pub(crate) fn pending_for(&self, taker: Slot) -> u64 {
        self.pending - if taker == NO_STREAM { 0 } else { self.get(taker).pending }
    }

    #[inline]
    pub(crate) fn has_passed(&self, stamp: Stamp) -> bool {
        stamp.epoch <= self.get(stamp.slot).passed
    }

    /// Whether whatever `taker` does from now on comes after `stamp`.
    #[inline]
    pub(crate) fn precedes(&self, stamp: Stamp, taker: Slot) -> bool {
        stamp.slot == taker || self.has_passed(stamp) || self.has_waited(taker, stamp)
    }

    #[inline(never)]
    fn has_waited(&self, taker: Slot, stamp: Stamp) -> bool {
        self.get(taker).waited.iter().any(|wait| wait.slot == stamp.slot && wait.epoch >= stamp.epoch)
    }

    /// Notes that `taker` was made to wait for `stamp` on the device.
    pub(crate) fn note_wait(&mut self, taker: Slot, stamp: Stamp) {
        let waited = &mut self.get_mut(taker).waited;
        match waited.iter_mut().find(|wait| wait.slot == stamp.slot) {
            Some(wait) => wait.epoch = wait.epoch.max(stamp.epoch),
            None => *waited = [stamp, waited[0], waited[1], waited[2]],
        }
    }

    /// Counts `bytes` as pending behind a stamp that has not passed.
    #[inline(always)]
    pub(crate) fn add_pending(&mut self, stamp: Stamp, bytes: u64) {
        self.pending += bytes;
        let lane = self.get_mut(stamp.slot);
        lane.pending += bytes;
        if stamp.epoch != lane.epoch
            && let Some(closed) = lane.closed_bytes(stamp.epoch)
        {
            *closed += bytes;
        }
    }

    /// Takes `bytes` behind `stamp` out of the count. Returns whether they were still pending.
    #[inline(always)]
    pub(crate) fn remove_pending(&mut self, stamp: Stamp, bytes: u64) -> bool {
        let lane = self.get_mut(stamp.slot);
        if stamp.epoch <= lane.passed {
            return false;
        }
        lane.pending -= bytes;
        if stamp.epoch != lane.epoch
            && let Some(closed) = lane.closed_bytes(stamp.epoch)
        {
            *closed -= bytes;
        }
        self.pending -= bytes;
        true
    }

    /// Closes the open epoch, and returns it. A fence recorded after this covers it.
    pub(crate) fn close(&mut self, slot: Slot) -> Stamp {
        let lane = self.get_mut(slot);
        lane.closed_len = (lane.closed_len + 1).min(CLOSED_EPOCHS);
        let older: u64 = lane.closed.iter().take(lane.closed_len - 1).map(|closed| closed.bytes).sum();
        if let Some(newest) = lane.closed.get_mut(lane.closed_len - 1) {
            *newest = Closed { last_epoch: lane.epoch, bytes: lane.pending - older };
        }
        lane.epoch += 1;
        Stamp { slot, epoch: lane.epoch - 1 }
    }

    /// The host has seen `stamp` pass.
    pub(crate) fn pass(&mut self, stamp: Stamp) {
        let lane = &mut self.lanes[stamp.slot.into()];
        while lane.closed_len > 0 && lane.closed[0].last_epoch <= stamp.epoch {
            let [oldest, second, third, fourth] = lane.closed;
            (lane.closed, lane.closed_len) = ([second, third, fourth, fourth], lane.closed_len - 1);
            lane.passed = oldest.last_epoch;
            lane.pending -= oldest.bytes;
            self.pending -= oldest.bytes;
        }
    }

    /// Everything queued on `slot` so far has finished.
    pub(crate) fn finish(&mut self, slot: Slot) {
        if self.now(slot).is_some() {
            let stamp = self.close(slot);
            self.pass(stamp);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn enrolled<const N: usize>() -> (Lanes, [Slot; N]) {
        let mut lanes = Lanes::new(crate::table::plenty());
        let slots = core::array::from_fn(|handle| lanes.enrol(Stream::new(handle as u64)).unwrap());
        (lanes, slots)
    }

    #[test]
    fn epochs_pass_one_by_one_and_those_beyond_the_count_pass_with_the_newest() {
        let (mut lanes, [slot]) = enrolled();
        let stamps = [1, 2, 4, 8, 16, 32].map(|bytes| {
            lanes.add_pending(lanes.now(slot).unwrap(), bytes);
            lanes.close(slot)
        });
        lanes.add_pending(stamps[1], 100);
        assert!(lanes.remove_pending(stamps[2], 3));
        for (stamp, pending) in stamps.into_iter().zip([159, 57, 56, 56, 56, 0]) {
            assert!(!lanes.has_passed(stamp) && lanes.get(slot).is_awaited());
            lanes.pass(stamp);
            assert_eq!((lanes.pending_for(NO_STREAM), lanes.pending_for(slot)), (pending, 0));
        }
        assert!(!lanes.remove_pending(stamps[5], 32) && !lanes.get(slot).is_awaited());
        lanes.get_mut(slot).deferred = 1;
        assert!(lanes.get(slot).is_awaited(), "a deferred block has no pending bytes");
    }

    #[test]
    fn a_wait_covers_earlier_work_of_that_lane_for_the_waiter_alone() {
        let (mut lanes, [taker, giver, other]) = enrolled();
        let [early, waited, late] = [(); 3].map(|()| lanes.close(giver));
        let unrelated = lanes.close(other);
        lanes.note_wait(taker, waited);
        lanes.note_wait(taker, early);
        assert_eq!(
            [early, waited, late, unrelated].map(|stamp| lanes.precedes(stamp, taker)),
            [true, true, false, false]
        );
        assert!(!lanes.precedes(early, other));
        lanes.note_wait(taker, unrelated);
        assert!(lanes.precedes(unrelated, taker) && lanes.precedes(waited, taker));

        lanes.vacate(taker);
        assert_eq!((lanes.now(taker), lanes.find(Stream::new(0))), (None, None));
        assert_eq!(lanes.enrol(Stream::new(9)), Ok(taker));
        assert!(!lanes.precedes(early, taker), "a new stream has waited for nothing");
    }

    #[test]
    fn a_lane_is_not_given_out_while_a_thread_still_uses_its_old_stream() {
        let (mut lanes, [slot]) = enrolled();
        lanes.get_mut(slot).visitors = 1;
        lanes.vacate(slot);
        assert_ne!(lanes.enrol(Stream::new(1)), Ok(slot));
    }
}
