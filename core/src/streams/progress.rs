//! How far each stream has got.

use super::names::Names;
use super::{NO_STREAM, StreamIndex};
use crate::placement::Zone;
use crate::table::{Id, NIL, Queue, Records};
use crate::{Fence, Refusal, Stream, TableSource};

/// Closed epochs that a stream tells apart. Further ones join the newest, which only delays their passing.
const CLOSED_EPOCHS: usize = 4;
/// Device waits that a stream remembers. Forgetting one only costs another wait.
const REMEMBERED_WAITS: usize = 4;
/// Fences kept between polls, at one for each stream. A device has as few as 1,023 events for all its users.
const FENCES_KEPT: u32 = 128;

/// A point in a stream's work: the end of an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamPoint {
    pub(super) stream: StreamIndex,
    pub(super) epoch: u64,
}

impl StreamPoint {
    /// Has always passed.
    const NONE: Self = Self { stream: NO_STREAM, epoch: 0 };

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
    passed: u64,
    /// The bytes of this stream's pending ranges that have not passed.
    pending: u64,
    /// The oldest and the newest of its uses of deferred blocks.
    uses: [Id; 2],
    /// Whether it is in [`Streams::awaited`].
    is_queued: bool,
    /// A wait for it has timed out, and it has not been seen to make progress since.
    is_stalled: bool,
    /// By threads that use the stream outside the lock, so that it must not be destroyed yet.
    fences_being_recorded: u32,
    /// The zone of the private set that its blocks come from.
    private_zone: Option<Zone>,
    /// The fence that is being polled, with the epoch that it closed.
    fence: Option<(Fence, u64)>,
    closed: [ClosedEpoch; CLOSED_EPOCHS],
    closed_len: usize,
    /// Points in other streams that all of this one's future work comes after.
    waited: [StreamPoint; REMEMBERED_WAITS],
    /// The stream that last waited for this one, and up to which epoch. So one request can wait for any number of
    /// streams, once each.
    last_waiter: (StreamIndex, u64),
}

const VACANT: StreamState = StreamState {
    epoch: 0,
    passed: 0,
    pending: 0,
    uses: [NIL; 2],
    is_queued: false,
    is_stalled: false,
    fences_being_recorded: 0,
    private_zone: None,
    fence: None,
    closed: [ClosedEpoch { last_epoch: 0, bytes: 0 }; CLOSED_EPOCHS],
    closed_len: 0,
    waited: [StreamPoint::NONE; REMEMBERED_WAITS],
    last_waiter: (NO_STREAM, 0),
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
    /// Every stream that freed memory is waiting for, and some that it no longer is, in the order of polling.
    awaited: Queue,
    latest: Option<(Stream, StreamIndex)>,
    /// The sum of all streams' pending bytes.
    pending: u64,
    private_zones: u32,
    kept_fences: u32,
}

impl Streams {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            states: Records::new(source, VACANT),
            names: Names::new(source),
            vacant: Queue::new(source),
            retired: Queue::new(source),
            awaited: Queue::new(source),
            latest: None,
            pending: 0,
            private_zones: 0,
            kept_fences: 0,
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

    /// The backend's name for `stream`, unless it has been forgotten.
    pub(crate) fn handle(&self, stream: StreamIndex) -> Option<Stream> {
        self.names.name(stream)
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, handle: Stream) -> Option<StreamIndex> {
        match self.latest {
            Some((latest, stream)) if latest == handle => Some(stream),
            _ => self.look_up(handle),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, handle: Stream) -> Option<StreamIndex> {
        self.names.find(handle).inspect(|&stream| self.latest = Some((handle, stream)))
    }

    /// The index of `handle`, which gets one if it is new.
    pub(crate) fn register(&mut self, handle: Stream) -> Result<StreamIndex, Refusal> {
        if let Some(stream) = self.find(handle) {
            return Ok(stream);
        }
        if self.vacant.len() == 0 {
            self.grow()?;
        }
        let too_many =
            Refusal::Unsupported("more than 65,534 streams at once: retire those that are destroyed");
        let stream = self.vacant.pop().ok_or(too_many)? as StreamIndex;
        self.names.insert(handle, stream);
        self.get_mut(stream).epoch += 1;
        Ok(stream)
    }

    fn grow(&mut self) -> Result<(), Refusal> {
        let known = self.states.len().max(1);
        let len = (2 * known).min(StreamIndex::MAX.into());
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
        (state.passed, state.waited) = (state.epoch, VACANT.waited);
        self.names.remove(stream);
        self.retired.push(stream.into());
        self.latest = None;
    }

    /// How many indices [`recycle`](Self::recycle) would free, if a new stream could not have one otherwise.
    pub(crate) fn worth_recycling(&self) -> usize {
        if self.vacant.len() == 0 { self.retired.len() } else { 0 }
    }

    /// Lets the indices of forgotten streams be given out again. No live block may name one.
    pub(crate) fn recycle(&mut self) {
        for _ in 0..self.retired.len() {
            let Some(stream) = self.retired.pop() else { break };
            if self.states[stream].fences_being_recorded > 0 { &mut self.retired } else { &mut self.vacant }
                .push(stream);
        }
        self.indices().for_each(|stream| self.get_mut(stream).last_waiter = VACANT.last_waiter);
    }

    /// `stream`, or none if it has been forgotten.
    pub(crate) fn unless_forgotten(&self, stream: StreamIndex) -> StreamIndex {
        self.handle(stream).map_or(NO_STREAM, |_| stream)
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

    /// Whether whatever `reuser` does from now on comes after `point`.
    #[inline]
    pub(crate) fn precedes(&self, point: StreamPoint, reuser: StreamIndex) -> bool {
        point.stream == reuser || self.has_passed(point) || self.has_waited(reuser, point)
    }

    #[inline(never)]
    fn has_waited(&self, reuser: StreamIndex, point: StreamPoint) -> bool {
        let (waiter, epoch) = self.get(point.stream).last_waiter;
        waiter == reuser && epoch >= point.epoch
            || self
                .get(reuser)
                .waited
                .iter()
                .any(|wait| wait.stream == point.stream && wait.epoch >= point.epoch)
    }

    /// Notes that `reuser` was made to wait for `point` on the device.
    pub(crate) fn note_wait(&mut self, reuser: StreamIndex, point: StreamPoint) {
        self.get_mut(point.stream).last_waiter = (reuser, point.epoch);
        let waited = &mut self.get_mut(reuser).waited;
        match waited.iter_mut().find(|wait| wait.stream == point.stream) {
            Some(wait) => wait.epoch = wait.epoch.max(point.epoch),
            None => *waited = [point, waited[0], waited[1], waited[2]],
        }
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
    fn close(&mut self, stream: StreamIndex) -> StreamPoint {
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
        while state.closed_len > 0 && state.closed[0].last_epoch <= point.epoch {
            let [oldest, second, third, fourth] = state.closed;
            (state.closed, state.closed_len) = ([second, third, fourth, fourth], state.closed_len - 1);
            (state.passed, state.is_stalled) = (oldest.last_epoch, false);
            state.pending -= oldest.bytes;
            self.pending -= oldest.bytes;
        }
    }

    /// Everything queued on `stream` so far has finished.
    pub(crate) fn finish(&mut self, stream: StreamIndex) {
        if self.now(stream).is_some() {
            let point = self.close(stream);
            self.pass(point);
        }
    }

    pub(crate) fn is_stalled(&self, stream: StreamIndex) -> bool {
        self.get(stream).is_stalled
    }

    pub(crate) fn note_stall(&mut self, stream: StreamIndex) {
        self.get_mut(stream).is_stalled = true;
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
        self.get(stream).pending > 0 || self.get(stream).uses[0] != NIL
    }

    #[cold]
    pub(super) fn await_stream(&mut self, stream: StreamIndex) {
        self.get_mut(stream).is_queued = true;
        self.awaited.push(stream.into());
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
                return Some(stream);
            }
        }
    }

    /// The oldest and the newest of the stream's uses of deferred blocks.
    pub(super) fn uses(&mut self, stream: StreamIndex) -> &mut [Id; 2] {
        &mut self.get_mut(stream).uses
    }

    /// Closes the open epoch for a fence that the caller will record before it calls [`end_fence`](Self::end_fence).
    pub(crate) fn begin_fence(&mut self, stream: StreamIndex) -> Option<(Stream, StreamPoint)> {
        let handle = self.handle(stream)?;
        self.get_mut(stream).fences_being_recorded += 1;
        Some((handle, self.close(stream)))
    }

    pub(crate) fn end_fence(&mut self, stream: StreamIndex) {
        self.get_mut(stream).fences_being_recorded -= 1;
    }

    pub(crate) fn is_being_fenced(&self, stream: StreamIndex) -> bool {
        self.get(stream).fences_being_recorded > 0
    }

    /// Keeps the fence that ends at `point` for the next poll, and returns whether there was room.
    pub(crate) fn keep_fence(&mut self, fence: Fence, point: StreamPoint) -> bool {
        let state = &mut self.states[point.stream.into()];
        let has_room = self.kept_fences < FENCES_KEPT && state.fence.is_none() && state.epoch > state.passed;
        if has_room {
            state.fence = Some((fence, point.epoch));
            self.kept_fences += 1;
        }
        has_room
    }

    pub(crate) fn take_fence(&mut self, stream: StreamIndex) -> Option<(Fence, StreamPoint)> {
        let (fence, epoch) = self.get_mut(stream).fence.take()?;
        self.kept_fences -= 1;
        Some((fence, StreamPoint { stream, epoch }))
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

    fn registered<const N: usize>() -> (Streams, [StreamIndex; N]) {
        let mut streams = Streams::new(crate::table::plenty());
        let indices = core::array::from_fn(|handle| streams.register(Stream::new(handle as u64)).unwrap());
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
    fn a_wait_covers_earlier_work_of_that_stream_for_the_waiter_alone() {
        let (mut streams, [reuser, giver, other]) = registered();
        let [early, waited, late] = [(); 3].map(|()| streams.close(giver));
        let unrelated = streams.close(other);
        streams.note_wait(reuser, waited);
        streams.note_wait(reuser, early);
        assert_eq!(
            [early, waited, late, unrelated].map(|point| streams.precedes(point, reuser)),
            [true, true, false, false]
        );
        assert!(!streams.precedes(early, other));
        streams.note_wait(reuser, unrelated);
        assert!(streams.precedes(unrelated, reuser) && streams.precedes(waited, reuser));

        streams.forget(reuser);
        assert_eq!((streams.now(reuser), streams.find(Stream::new(0))), (None, None));
        streams.recycle();
        while streams.register(Stream::new(streams.vacant.len() as u64 + 9)) != Ok(reuser) {}
        assert!(!streams.precedes(early, reuser), "a new stream has waited for nothing");
    }

    #[test]
    fn an_index_is_not_given_out_while_a_thread_still_uses_its_old_stream() {
        let (mut streams, [stream]) = registered();
        streams.get_mut(stream).fences_being_recorded = 1;
        streams.forget(stream);
        streams.recycle();
        assert!((1..20).all(|handle| streams.register(Stream::new(handle)) != Ok(stream)));
    }
}
