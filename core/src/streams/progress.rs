//! How far each stream has got.

use core::cell::Cell;

use super::names::{Name, Names};
use super::{NO_STREAM, StreamIndex};
use crate::placement::Zone;
use crate::table::{Id, NIL, Queue, Records};
use crate::{Refusal, Stream, TableSource};

/// Closed epochs that a stream tells apart. Further ones join the newest, which only delays their passing.
const CLOSED_EPOCHS: usize = 4;

/// A point in a stream's work: the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamPoint {
    pub(super) stream: StreamIndex,
    pub(super) epoch: u64,
}

impl StreamPoint {
    pub(crate) fn stream(self) -> StreamIndex {
        self.stream
    }
}

#[derive(Clone, Copy)]
struct ClosedEpoch {
    last_epoch: u64,
    bytes: u64,
}

/// Epochs go on counting when the record is given to another stream, so old points have all passed.
#[derive(Clone, Copy)]
struct StreamState {
    /// The open epoch. It equals `passed` if and only if no stream has this record.
    epoch: u64,
    /// The latest epoch whose pending ranges have passed.
    passed: u64,
    /// The latest whose work has been seen to finish. It is ahead of `passed` where closed epochs have been joined.
    finished: u64,
    /// The bytes of this stream's pending ranges that have not passed.
    pending: u64,
    /// The oldest and the newest of its uses of deferred blocks.
    uses: [Id; 2],
    /// Whether it is in [`Streams::awaited`].
    is_queued: bool,
    /// It has outlasted a slice of waiting, and has not been seen to make progress since.
    is_slow: bool,
    /// Whether it is an [owner](Name::Owner).
    is_owner: bool,
    /// By threads that use the stream outside the lock, so that it must not be destroyed yet.
    fences_being_recorded: u32,
    /// The zone of the private set that its blocks come from.
    private_zone: Option<Zone>,
    /// Its fences that are kept, or that a thread is recording or looking at.
    fences: u32,
    closed: [ClosedEpoch; CLOSED_EPOCHS],
    closed_len: usize,
}

const VACANT: StreamState = StreamState {
    epoch: 0,
    passed: 0,
    finished: 0,
    pending: 0,
    uses: [NIL; 2],
    is_queued: false,
    is_slow: false,
    is_owner: false,
    fences_being_recorded: 0,
    private_zone: None,
    fences: 0,
    closed: [ClosedEpoch { last_epoch: 0, bytes: 0 }; CLOSED_EPOCHS],
    closed_len: 0,
};

impl StreamState {
    /// The count of bytes that the closed `epoch` belongs to.
    #[cold]
    fn closed_bytes(&mut self, epoch: u64) -> Option<&mut u64> {
        let mut closed = self.closed.iter_mut().take(self.closed_len);
        closed.find(|closed| closed.last_epoch >= epoch).map(|closed| &mut closed.bytes)
    }
}

/// The streams that a pool knows.
pub(crate) struct Streams {
    states: Records<StreamState>,
    names: Names,
    /// The indices that can be given out.
    vacant: Queue,
    /// Those of forgotten streams, which blocks may still name.
    retired: Queue,
    /// Every stream that freed memory is waiting for, and some that it no longer is, in the order of polling. No owner
    /// is among them.
    awaited: Queue,
    latest: Cell<Option<(Name, StreamIndex)>>,
    /// The sum of all streams' pending bytes.
    pending: u64,
    private_zones: u32,
    /// The grace periods that have begun.
    graces: u64,
}

impl Streams {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            states: Records::new(source, VACANT),
            names: Names::new(source),
            vacant: Queue::new(source),
            retired: Queue::new(source),
            awaited: Queue::new(source),
            latest: Cell::new(None),
            pending: 0,
            private_zones: 0,
            graces: 0,
        }
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        let queues = [&self.vacant, &self.retired, &self.awaited].map(Queue::table_bytes);
        self.states.bytes() + self.names.table_bytes() + queues.iter().sum::<u64>()
    }

    /// Every index that has been given out, and some that have not.
    pub(crate) fn indices(&self) -> core::ops::Range<StreamIndex> {
        1..self.states.len().clamp(1, StreamIndex::MAX.into()) as StreamIndex
    }

    #[inline]
    fn get(&self, stream: StreamIndex) -> &StreamState {
        &self.states[stream.into()]
    }

    #[inline]
    fn get_mut(&mut self, stream: StreamIndex) -> &mut StreamState {
        &mut self.states[stream.into()]
    }

    /// What `stream` stands for, unless it has been forgotten.
    pub(crate) fn name(&self, stream: StreamIndex) -> Option<Name> {
        self.names.name(stream)
    }

    /// The backend's name for `stream`, if it has one.
    pub(crate) fn handle(&self, stream: StreamIndex) -> Option<Stream> {
        self.name(stream)?.stream()
    }

    #[inline]
    pub(crate) fn is_owner(&self, stream: StreamIndex) -> bool {
        stream != NO_STREAM && self.get(stream).is_owner
    }

    #[inline(always)]
    pub(crate) fn find(&self, name: Name) -> Option<StreamIndex> {
        match self.latest.get() {
            Some((latest, stream)) if latest == name => Some(stream),
            _ => self.look_up(name),
        }
    }

    #[inline(never)]
    fn look_up(&self, name: Name) -> Option<StreamIndex> {
        self.names.find(name).inspect(|&stream| self.latest.set(Some((name, stream))))
    }

    /// The index of `name`, which gets one if it is new.
    pub(crate) fn register(&mut self, name: Name) -> Result<StreamIndex, Refusal> {
        if let Some(stream) = self.find(name) {
            return Ok(stream);
        }
        if self.vacant.len() == 0 {
            self.cover(2 * self.states.len().max(1))?;
        }
        let too_many =
            Refusal::Unsupported("more than 65,534 streams at once: retire those that are destroyed");
        let stream = self.vacant.pop().ok_or(too_many)? as StreamIndex;
        self.names.insert(name, stream);
        let state = self.get_mut(stream);
        (state.epoch, state.is_owner) = (state.epoch + 1, matches!(name, Name::Owner(_)));
        Ok(stream)
    }

    /// Makes room for the indices below `len`.
    pub(crate) fn cover(&mut self, len: usize) -> Result<(), Refusal> {
        let (known, len) = (self.states.len().max(1), len.min(StreamIndex::MAX.into()));
        self.names.cover(len)?;
        [&mut self.vacant, &mut self.retired, &mut self.awaited]
            .into_iter()
            .try_for_each(|queue| queue.cover(len))?;
        self.states.grow(len, true, VACANT)?;
        (known..len).for_each(|stream| self.vacant.push(stream as Id));
        Ok(())
    }

    /// Forgets a stream, all of whose work has finished. Its index stays unused until [`recycle`](Self::recycle).
    pub(crate) fn forget(&mut self, stream: StreamIndex) {
        self.finish(stream);
        let state = self.get_mut(stream);
        (state.passed, state.finished) = (state.epoch, state.epoch);
        self.names.remove(stream);
        self.retired.push(stream.into());
        self.latest.set(None);
    }

    /// How many indices [`recycle`](Self::recycle) would free, if a new stream could not have one otherwise.
    pub(crate) fn worth_recycling(&self) -> usize {
        if self.vacant.len() == 0 { self.retired.len() } else { 0 }
    }

    /// Lets the indices of forgotten streams be given out again. No live block may name one.
    pub(crate) fn recycle(&mut self) {
        for _ in 0..self.retired.len() {
            let Some(stream) = self.retired.pop() else { break };
            if self.states[stream].fences > 0 { &mut self.retired } else { &mut self.vacant }.push(stream);
        }
    }

    /// `stream`, or none if it has been forgotten.
    pub(crate) fn unless_forgotten(&self, stream: StreamIndex) -> StreamIndex {
        self.name(stream).map_or(NO_STREAM, |_| stream)
    }

    /// The point for work queued on `stream` up to now, unless that is known to have finished.
    #[inline]
    pub(crate) fn now(&self, stream: StreamIndex) -> Option<StreamPoint> {
        let state = (stream != NO_STREAM).then(|| self.get(stream))?;
        (state.epoch > state.passed).then_some(StreamPoint { stream, epoch: state.epoch })
    }

    /// Like [`now`](Self::now), for a point that memory is about to wait for.
    #[inline(always)]
    pub(crate) fn await_now(&mut self, stream: StreamIndex) -> Option<StreamPoint> {
        if stream != NO_STREAM && !self.get(stream).is_queued {
            self.await_stream(stream);
        }
        self.now(stream)
    }

    /// The pending bytes that `reuser` may not have yet: those of the other streams.
    #[inline]
    pub(crate) fn pending_for(&self, reuser: StreamIndex) -> u64 {
        self.pending - if reuser == NO_STREAM { 0 } else { self.get(reuser).pending }
    }

    #[inline]
    pub(crate) fn has_passed(&self, point: StreamPoint) -> bool {
        point.epoch <= self.get(point.stream).passed
    }

    /// Whether the host has seen the work before `point` finish.
    pub(crate) fn has_finished(&self, point: StreamPoint) -> bool {
        point.epoch <= self.get(point.stream).finished
    }

    /// Whether `reuser` may have a range that is pending behind `point`.
    #[inline]
    pub(crate) fn precedes(&self, point: StreamPoint, reuser: StreamIndex) -> bool {
        point.stream == reuser || self.has_passed(point)
    }

    /// Counts `bytes` as pending behind a point that has not passed.
    #[inline(always)]
    pub(super) fn add_pending(&mut self, point: StreamPoint, bytes: u64) {
        self.pending += bytes;
        let state = self.get_mut(point.stream);
        state.pending += bytes;
        if point.epoch != state.epoch
            && let Some(closed) = state.closed_bytes(point.epoch)
        {
            *closed += bytes;
        }
        debug_assert!(state.is_queued);
    }

    /// Takes `bytes` behind `point` out of the count. Returns whether they were still pending.
    #[inline(always)]
    pub(super) fn remove_pending(&mut self, point: StreamPoint, bytes: u64) -> bool {
        let state = self.get_mut(point.stream);
        if point.epoch <= state.passed {
            return false;
        }
        state.pending -= bytes;
        if point.epoch != state.epoch
            && let Some(closed) = state.closed_bytes(point.epoch)
        {
            *closed -= bytes;
        }
        self.pending -= bytes;
        true
    }

    /// Closes the open epoch, and returns it. A fence recorded after this covers it.
    pub(crate) fn close(&mut self, stream: StreamIndex) -> StreamPoint {
        let state = self.get_mut(stream);
        state.closed_len = (state.closed_len + 1).min(CLOSED_EPOCHS);
        let older: u64 = state.closed.iter().take(state.closed_len - 1).map(|closed| closed.bytes).sum();
        if let Some(newest) = state.closed.get_mut(state.closed_len - 1) {
            *newest = ClosedEpoch { last_epoch: state.epoch, bytes: state.pending - older };
        }
        state.epoch += 1;
        StreamPoint { stream, epoch: state.epoch - 1 }
    }

    /// The host has seen `point` pass.
    pub(crate) fn pass(&mut self, point: StreamPoint) {
        let state = &mut self.states[point.stream.into()];
        (state.finished, state.is_slow) = (state.finished.max(point.epoch), false);
        while state.closed_len > 0 && state.closed[0].last_epoch <= point.epoch {
            let [oldest, second, third, fourth] = state.closed;
            (state.closed, state.closed_len) = ([second, third, fourth, fourth], state.closed_len - 1);
            state.passed = oldest.last_epoch;
            state.pending -= oldest.bytes;
            self.pending -= oldest.bytes;
        }
    }

    /// Everything queued on `stream` so far has finished. For an owner, that is all the work of the device.
    pub(crate) fn finish(&mut self, stream: StreamIndex) {
        if self.now(stream).is_some() {
            let point = self.close(stream);
            self.pass(point);
        }
    }

    pub(crate) fn is_slow(&self, stream: StreamIndex) -> bool {
        self.get(stream).is_slow
    }

    pub(crate) fn note_slow(&mut self, stream: StreamIndex) {
        self.get_mut(stream).is_slow = true;
    }

    /// What a new block keeps in order to tell later whether its earlier owners' work has finished: the low half of
    /// the open epoch if it `took_pending` memory, and otherwise of one that has passed.
    #[inline(always)]
    pub(crate) fn inherited_epoch(&self, stream: StreamIndex, took_pending: bool) -> u32 {
        if stream == NO_STREAM {
            return 0;
        }
        let state = self.get(stream);
        (if took_pending { state.epoch } else { state.passed }) as u32
    }

    /// Whether an [`inherited_epoch`](Self::inherited_epoch) has yet to pass. If the count has wrapped, the age comes
    /// out too low, which errs on the safe side.
    pub(crate) fn is_running(&self, stream: StreamIndex, inherited_epoch: u32) -> bool {
        let age = |state: &StreamState| u64::from((state.epoch as u32).wrapping_sub(inherited_epoch));
        stream != NO_STREAM && age(self.get(stream)) < self.get(stream).epoch - self.get(stream).passed
    }

    /// Whether any freed memory is waiting for `stream`.
    pub(crate) fn is_awaited(&self, stream: StreamIndex) -> bool {
        self.get(stream).pending > 0 || self.defers_blocks(stream)
    }

    pub(crate) fn defers_blocks(&self, stream: StreamIndex) -> bool {
        self.get(stream).uses[0] != NIL
    }

    #[cold]
    pub(super) fn await_stream(&mut self, stream: StreamIndex) {
        self.get_mut(stream).is_queued = true;
        if !self.get(stream).is_owner {
            self.awaited.push(stream.into());
        }
    }

    /// No fewer than the streams that freed memory is waiting for.
    pub(crate) fn most_awaited(&self) -> usize {
        self.awaited.len()
    }

    /// The next of those streams, in turn. It counts each that it looks at off `left`.
    pub(crate) fn next_awaited(&mut self, left: &mut usize) -> Option<StreamIndex> {
        loop {
            *left = left.checked_sub(1)?;
            let stream = self.awaited.pop()? as StreamIndex;
            self.get_mut(stream).is_queued = false;
            if self.is_awaited(stream) {
                self.await_stream(stream);
                // An owner can have taken over the index of a stream that was in the queue.
                if !self.is_owner(stream) {
                    return Some(stream);
                }
            }
        }
    }

    /// The oldest and the newest of the stream's uses of deferred blocks.
    pub(super) fn uses(&mut self, stream: StreamIndex) -> &mut [Id; 2] {
        &mut self.get_mut(stream).uses
    }

    /// Closes the open epoch for a fence that the caller will record before it calls [`end_fence`](Self::end_fence). The
    /// fence is counted until [`drop_fence`](Self::drop_fence).
    pub(crate) fn begin_fence(&mut self, stream: StreamIndex) -> Option<(Stream, StreamPoint)> {
        let Name::Stream(handle) = self.name(stream)? else { return None };
        let state = self.get_mut(stream);
        (state.fences_being_recorded, state.fences) = (state.fences_being_recorded + 1, state.fences + 1);
        Some((handle, self.close(stream)))
    }

    pub(crate) fn end_fence(&mut self, stream: StreamIndex) {
        self.get_mut(stream).fences_being_recorded -= 1;
    }

    pub(crate) fn drop_fence(&mut self, stream: StreamIndex) {
        self.get_mut(stream).fences -= 1;
    }

    pub(crate) fn is_being_fenced(&self, stream: StreamIndex) -> bool {
        self.get(stream).fences_being_recorded > 0
    }

    pub(crate) fn fences(&self, stream: StreamIndex) -> u32 {
        self.get(stream).fences
    }

    /// Closes the open epoch of every owner, for a grace period that begins now. Returns the number of that period.
    pub(crate) fn begin_grace(&mut self) -> u64 {
        self.graces += 1;
        for stream in self.indices() {
            if self.is_owner(stream) {
                self.close(stream);
            }
        }
        self.graces
    }

    pub(crate) fn graces_begun(&self) -> u64 {
        self.graces
    }

    /// The latest point of the owner `stream` that the grace period `grace` covers. Each later one has closed an epoch too.
    pub(crate) fn covered_by(&self, stream: StreamIndex, grace: u64) -> StreamPoint {
        let state = self.get(stream);
        StreamPoint { stream, epoch: (state.epoch - 1).saturating_sub(self.graces - grace) }
    }

    #[inline]
    pub(crate) fn has_private_zones(&self) -> bool {
        self.private_zones > 0
    }

    #[inline]
    pub(crate) fn private_zone(&self, stream: StreamIndex) -> Option<Zone> {
        self.has_private_zones().then(|| self.get(stream).private_zone).flatten()
    }

    /// Returns the zone that `stream` had before.
    pub(crate) fn set_private_zone(&mut self, stream: StreamIndex, zone: Option<Zone>) -> Option<Zone> {
        let old = core::mem::replace(&mut self.get_mut(stream).private_zone, zone);
        self.private_zones = self.private_zones + u32::from(zone.is_some()) - u32::from(old.is_some());
        old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(handle: u64) -> Name {
        Name::Stream(Stream::new(handle))
    }

    fn registered<const N: usize>() -> (Streams, [StreamIndex; N]) {
        let mut streams = Streams::new(crate::table::plenty());
        let indices = core::array::from_fn(|handle| streams.register(named(handle as u64)).unwrap());
        (streams, indices)
    }

    #[test]
    fn epochs_pass_one_by_one_and_those_beyond_the_count_pass_with_the_newest() {
        let (mut streams, [stream]) = registered();
        let points = [1, 2, 4, 8, 16, 32].map(|bytes| {
            let point = streams.await_now(stream).unwrap();
            streams.add_pending(point, bytes);
            streams.close(stream)
        });
        streams.add_pending(points[1], 100);
        assert!(streams.remove_pending(points[2], 3));
        for (point, pending) in points.into_iter().zip([159, 57, 56, 56, 56, 0]) {
            assert!(!streams.has_passed(point) && streams.is_awaited(stream));
            streams.pass(point);
            assert_eq!((streams.pending_for(NO_STREAM), streams.pending_for(stream)), (pending, 0));
        }
        assert!(!streams.remove_pending(points[5], 32) && !streams.is_awaited(stream));
        streams.get_mut(stream).uses = [1; 2];
        assert!(streams.is_awaited(stream), "a deferred block has no pending bytes");
    }

    #[test]
    fn a_grace_period_covers_only_what_owners_had_freed_when_it_began() {
        let (mut streams, [stream]) = registered();
        let early = streams.register(Name::Owner(None)).unwrap();
        let (before, first) = (streams.now(early).unwrap(), streams.begin_grace());
        let late = streams.register(Name::Owner(Some(Stream::new(0)))).unwrap();
        let (after, second) = ([early, late].map(|owner| streams.now(owner).unwrap()), streams.begin_grace());
        for (grace, has_passed) in [(first, false), (second, true)] {
            [early, late].into_iter().for_each(|owner| streams.pass(streams.covered_by(owner, grace)));
            assert!(streams.has_passed(before));
            assert_eq!(after.map(|point| streams.has_passed(point)), [has_passed; 2]);
        }
        assert!(streams.begin_fence(late).is_none() && streams.begin_fence(stream).is_some());
    }

    #[test]
    fn an_index_is_not_given_out_while_a_thread_still_uses_its_old_stream() {
        let (mut streams, [stream]) = registered();
        streams.begin_fence(stream);
        streams.forget(stream);
        streams.recycle();
        assert!((1..20).all(|handle| streams.register(named(handle)) != Ok(stream)));
    }
}
