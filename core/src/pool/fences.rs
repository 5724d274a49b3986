//! Learning how far streams have got: polling, waiting on the host, and waiting on the device.
//!
//! One fence covers all of a stream's earlier frees, so none is recorded until memory is wanted.

use super::Pool;
use super::errand::{Errand, Outcome, Stop};
use crate::state::{Backoff, Effort};
use crate::streams::{NO_STREAM, Slot, Stamp};
use crate::{Backend, Block, Capabilities, Error, EventKind, Fault, Fence, Platform, Refusal, Stream};

/// Lanes polled on a miss while memory is plentiful.
const LANES_POLLED: usize = 8;
/// Fences kept between polls, at one for each lane. A device has as few as 1,023 events for all its users.
const FENCES_KEPT: u32 = 128;

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Tells the pool that all the work queued on `stream` so far has finished.
    pub fn stream_finished(&self, stream: Stream) {
        let mut state = self.state.lock();
        if let Some(slot) = state.timeline.lanes.find(stream) {
            state.timeline.lanes.finish(slot);
            state.sweep_deferred(NO_STREAM);
        }
        state.shedding = Backoff::NONE;
        let idle = state.stats.idle_bytes;
        drop(state);
        self.keep_idle_budget(idle);
    }

    /// Tells the pool that all the work queued so far, on every stream, has finished.
    pub fn all_streams_finished(&self) {
        let mut state = self.state.lock();
        (1..state.timeline.lanes.end()).for_each(|slot| state.timeline.lanes.finish(slot));
        state.sweep_deferred(NO_STREAM);
        state.shedding = Backoff::NONE;
        let idle = state.stats.idle_bytes;
        self.unlock_and_emit(state, || EventKind::AllFinished);
        self.keep_idle_budget(idle);
    }

    /// Waits for the work queued on `stream`, then forgets the stream. Call it before destroying a stream that the
    /// pool has been told of. After an error the pool still knows the stream.
    pub fn retire_stream(&self, stream: Stream) -> Result<(), Error<B::Error>> {
        self.wait_for_stream(stream)?;
        Ok(self.forget_stream(stream)?)
    }

    /// Forgets a stream whose work is known to have finished, without touching it.
    #[doc(hidden)]
    pub fn forget_stream(&self, stream: Stream) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let Some(slot) = state.timeline.lanes.find(stream) else { return Ok(()) };
        if state.timeline.lanes.get(slot).capture.is_some() {
            return Err(Refusal::Capturing);
        }
        state.timeline.lanes.vacate(slot);
        state.sweep_deferred(NO_STREAM);
        drop(state);
        // Another thread may be recording on the stream, which the caller is about to destroy.
        self.await_others(|state| (state.timeline.lanes.get(slot).visitors == 0).then_some(()))?;
        self.take_kept_fence(slot).into_iter().for_each(|(fence, _)| self.backend.discard(fence));
        Ok(())
    }

    /// Waits for the work queued so far on a block's own stream and on those it is used on, as the host must
    /// before it reads or writes the block.
    pub fn wait_for_block(&self, block: Block) -> Result<(), Error<B::Error>> {
        let mut previous = None;
        loop {
            let (state, id) = self.resolve(block)?;
            let next = state.users(id).filter(|&stream| Some(stream) > previous).min();
            drop(state);
            let Some(stream) = next else { return Ok(()) };
            self.wait_for_stream(stream)?;
            previous = next;
        }
    }

    /// Waits for the work queued so far on `stream`, which the pool need not know, and does not remember.
    #[doc(hidden)]
    pub fn synchronize(&self, stream: Stream) -> Result<(), Error<B::Error>> {
        let mut state = self.started()?;
        state.ensure_open()?;
        if state.timeline.lanes.find(stream).is_some() || !state.can(Capabilities::FENCES) {
            drop(state);
            return self.wait_for_stream(stream);
        }
        state.ensure_no_capture()?;
        let _keeps_captures_out = self.local_errand(state);
        let finished =
            self.driver().record(stream).map_err(Stop::from).and_then(|fence| self.wait_out(fence));
        finished.map_err(|stop| self.explain(stop, 0))?.then_some(()).ok_or(Refusal::TimedOut.into())
    }

    fn wait_for_stream(&self, stream: Stream) -> Result<(), Error<B::Error>> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        let Some(slot) = state.timeline.lanes.find(stream) else { return Ok(()) };
        state.ensure_no_capture()?;
        let _keeps_captures_out = self.local_errand(state);
        match self.block_on(slot) {
            Ok(finished) => finished.then_some(()).ok_or(Refusal::TimedOut.into()),
            Err(stop) => Err(self.explain(stop, 0)),
        }
    }

    pub(super) fn take_kept_fence(&self, slot: Slot) -> Option<(Fence, u64)> {
        let mut state = self.state.lock();
        let kept = state.timeline.lanes.get_mut(slot).fence.take();
        state.kept_fences -= u32::from(kept.is_some());
        kept
    }

    /// Records a fence on a lane. `None` if its stream has been retired, so that all its work has finished.
    fn record(&self, slot: Slot) -> Outcome<Option<(Fence, Stamp)>, B> {
        let mut state = self.state.lock();
        state.ensure_no_capture()?;
        let Some(stream) = state.timeline.lanes.get(slot).stream else { return Ok(None) };
        let stamp = state.timeline.lanes.close(slot);
        state.timeline.lanes.get_mut(slot).visitors += 1;
        drop(state);
        let fence = self.driver().record(stream);
        self.state.lock().timeline.lanes.get_mut(slot).visitors -= 1;
        Ok(Some((fence?, stamp)))
    }

    fn pass(&self, stamp: Stamp) {
        let mut state = self.state.lock();
        state.timeline.lanes.pass(stamp);
        state.sweep_deferred(NO_STREAM);
    }

    /// Returns whether the fence has passed. If not, it is kept for the next poll.
    fn look_at(&self, fence: Fence, stamp: Stamp) -> Outcome<bool, B> {
        let known = self.state.lock().timeline.lanes.has_passed(stamp);
        let passed = if known { Ok(true) } else { self.driver().query(fence) };
        let mut state = self.state.lock();
        let has_room = state.kept_fences < FENCES_KEPT;
        let lane = state.timeline.lanes.get_mut(stamp.slot);
        if matches!(passed, Ok(false)) && has_room && lane.fence.is_none() && lane.stream.is_some() {
            lane.fence = Some((fence, stamp.epoch));
            state.kept_fences += 1;
            return Ok(false);
        }
        drop(state);
        self.backend.discard(fence);
        let passed = passed?;
        if passed {
            self.pass(stamp);
        }
        Ok(passed)
    }

    fn poll_lane(&self, slot: Slot) -> Outcome<(), B> {
        if let Some((fence, epoch)) = self.take_kept_fence(slot)
            && !self.look_at(fence, Stamp { slot, epoch })?
        {
            return Ok(());
        }
        let awaited = self.state.lock().timeline.lanes.get(slot).is_awaited();
        match if awaited { self.record(slot)? } else { None } {
            Some((fence, stamp)) => self.look_at(fence, stamp).map(drop),
            None => Ok(()),
        }
    }

    /// Blocks until a lane's work so far has finished (`true`) or the timeout is over.
    fn block_on(&self, slot: Slot) -> Outcome<bool, B> {
        let Some((fence, stamp)) = self.record(slot)? else { return Ok(true) };
        let passed = self.wait_out(fence)?;
        if passed {
            self.pass(stamp);
        }
        Ok(passed)
    }

    fn wait_out(&self, fence: Fence) -> Outcome<bool, B> {
        self.state.lock().stats.host_waits += 1;
        let passed = self.driver().wait(fence, self.config.timeout);
        self.backend.discard(fence);
        Ok(passed?)
    }
}

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    /// Looks at the fences of lanes that memory is waiting for, in turn, except `skip`.
    pub(super) fn poll(&mut self, skip: Slot) -> Outcome<(), B> {
        let (first, end) = {
            let state = self.pool.state.lock();
            (state.last_polled + 1, state.timeline.lanes.end())
        };
        let mut order = (first..end).chain(1..first.min(end));
        for _ in 0..if self.progress.effort == Effort::Relaxed { LANES_POLLED } else { usize::MAX } {
            let mut state = self.pool.state.lock();
            let next = order.find(|&slot| slot != skip && state.timeline.lanes.get(slot).is_awaited());
            let Some(slot) = next.filter(|_| state.captures == 0) else { break };
            state.last_polled = slot;
            drop(state);
            unless_capturing(self.pool.poll_lane(slot), ())?;
        }
        self.pool.state.lock().sweep_deferred(skip);
        Ok(())
    }

    /// Blocks on a lane if the errand still may. Returns whether its work so far has finished.
    pub(super) fn wait(&mut self, slot: Slot) -> Outcome<bool, B> {
        if !self.patient {
            return Ok(false);
        }
        self.patient = unless_capturing(self.pool.block_on(slot), false)?;
        if !self.patient {
            // Other lanes had all that time to finish.
            self.poll(NO_STREAM)?;
        }
        Ok(self.patient)
    }

    /// Waits for every lane that memory is waiting for, or for `all` lanes. Returns whether they finished.
    pub(super) fn settle(&mut self, all: bool) -> Outcome<bool, B> {
        let end = self.pool.state.lock().timeline.lanes.end();
        let mut finished = true;
        for slot in 1..end {
            let lane = *self.pool.state.lock().timeline.lanes.get(slot);
            if lane.is_awaited() || all && lane.stream.is_some() {
                finished &= self.wait(slot)?;
            }
        }
        Ok(finished)
    }

    /// Orders `taker` after a lane's work so far: on the device if it can, else by waiting. Returns whether it did.
    pub(super) fn follow(&mut self, slot: Slot, taker: Slot) -> Outcome<bool, B> {
        let pool = self.pool;
        let state = pool.state.lock();
        let on_device = pool.config.device_waits && state.can(Capabilities::STREAM_WAIT);
        let stream = state.timeline.lanes.get(taker).stream.filter(|_| on_device);
        drop(state);
        let queued = stream
            .map_or(Ok(false), |stream| unless_capturing(self.wait_on_device(slot, taker, stream), false))?;
        let followed = queued || self.wait(slot)?;
        if !followed {
            self.progress.orders_left = 0;
        }
        Ok(followed)
    }

    /// Returns `false` if the backend cannot make this stream wait for that one.
    fn wait_on_device(&mut self, slot: Slot, taker: Slot, stream: Stream) -> Outcome<bool, B> {
        let Some((fence, stamp)) = self.pool.record(slot)? else { return Ok(true) };
        let queued = self.pool.driver().stream_wait(stream, fence);
        self.pool.backend.discard(fence);
        if matches!(queued, Err(Fault::Unsupported)) {
            return Ok(false);
        }
        queued?;
        let mut state = self.pool.state.lock();
        state.stats.device_waits += 1;
        state.timeline.lanes.note_wait(taker, stamp);
        state.sweep_deferred(taker);
        Ok(true)
    }
}

/// A capture that another thread has just begun is no reason for an errand to fail: it goes on without fences.
fn unless_capturing<T, E>(outcome: Result<T, Stop<E>>, instead: T) -> Result<T, Stop<E>> {
    match outcome {
        Err(Stop::Error(Error::Refused(Refusal::Capturing))) => Ok(instead),
        outcome => outcome,
    }
}
