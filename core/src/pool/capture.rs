//! Graph capture, during which the pool makes no wait, query or unmap.

use super::Pool;
use crate::{Backend, Error, Platform, PrivateSet, Refusal, Stream};

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Makes an empty private set. Graphs may share one if they never run at the same time.
    pub fn create_private_set(&self) -> Result<PrivateSet, Refusal> {
        let mut state = self.started()?;
        state.ensure_open()?;
        state.create_set()
    }

    /// From now on allocations on `stream` come from `set`, and nothing outside a capture into that set gets their
    /// memory, even once they are freed. Call it before the driver's capture begins, and for each stream that joins.
    ///
    /// Until every capture has ended the pool can only grow: [`trim`](Self::trim) first if memory is short.
    pub fn begin_capture(&self, stream: Stream, set: PrivateSet) -> Result<(), Error<B::Error>> {
        let mut state = self.started()?;
        state.ensure_running()?;
        if state.set_has_holes(set)? && state.captures == 0 {
            // What an earlier graph freed can be reused only if it is seen to be ready now.
            self.run(state, |errand| errand.settle(false))?;
            state = self.state.lock();
            state.ensure_running()?;
        }
        state.begin_capture(stream, set)?;
        drop(state);
        // A wait or unmap that another thread has begun must be over before the driver starts capturing.
        if let Err(busy) = self.await_quiet() {
            self.end_capture(stream)?;
            return Err(busy.into());
        }
        Ok(())
    }

    /// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
    pub fn end_capture(&self, stream: Stream) -> Result<(), Refusal> {
        self.state.lock().end_capture(stream)
    }

    /// Whether a capture is under way on any stream.
    #[doc(hidden)]
    pub fn is_capturing(&self) -> bool {
        self.state.lock().captures > 0
    }

    /// Gives a set's memory to the rest of the pool, once its graphs will never be launched again. It waits for
    /// launches that are still running, so it is refused during a capture. Blocks that are live stay so.
    pub fn release_private_set(&self, set: PrivateSet) -> Result<(), Error<B::Error>> {
        let mut state = self.started()?;
        state.ensure_open()?;
        state.ensure_no_capture()?;
        state.set_has_holes(set)?;
        self.run(state, |errand| errand.drain())?;
        let mut state = self.state.lock();
        state.ensure_no_capture()?;
        Ok(state.release_set(set)?)
    }
}
