//! How long one call may still spend waiting, for queued work and for other threads together.

use core::time::Duration;

use crate::{Refusal, Stream};

/// After this much waiting, the platform hears what a call is waiting for.
const LONG_WAIT: Duration = Duration::from_secs(30);
/// A call that has several things to wait for gives each this long, or this share of all its waiting so far. So it is
/// never much later than the first that finishes, and a driver that logs each timeout logs few.
const SHORTEST_SLICE: Duration = Duration::from_millis(250);
const SLICE_SHARE: u32 = 8;

/// What a call is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// The work queued on this stream.
    Stream(Stream),
    /// Another thread, which is using the pool or filling a keyed block.
    Thread,
}

/// The part of a [`Platform`](crate::Platform) that waiting needs.
pub(crate) trait Clock {
    fn now(&self) -> Duration;
    fn pause(&self, time: Duration) -> bool;
    fn note_long_wait(&self, what: Awaited, time: Duration);
}

#[derive(Clone, Copy)]
#[allow(unreachable_pub, reason = "the bound of a public trait names it")]
pub struct Deadline {
    /// `None` for a call that may not block, or whose time is up.
    left: Option<Duration>,
    waited: Duration,
}

impl Deadline {
    pub(crate) const OVER: Self = Self { left: None, waited: Duration::ZERO };

    pub(crate) fn after(timeout: Duration) -> Self {
        Self { left: Some(timeout), waited: Duration::ZERO }
    }

    pub(crate) fn may_block(self) -> bool {
        self.left.is_some()
    }

    /// Keeps at most `most` of the time that is left, and returns the rest.
    pub(crate) fn shorten(&mut self, most: Duration) -> Duration {
        let rest = self.left.unwrap_or_default().saturating_sub(most);
        self.left = self.left.map(|left| left - rest);
        rest
    }

    /// Gives back what [`shorten`](Self::shorten) took.
    pub(crate) fn lengthen(&mut self, rest: Duration) {
        if !rest.is_zero() {
            self.left = Some(self.left.unwrap_or_default().saturating_add(rest));
        }
    }

    /// How long to give one of several things, any of which may do.
    pub(crate) fn slice(&self) -> Duration {
        (self.waited / SLICE_SHARE).max(SHORTEST_SLICE)
    }

    /// How long to give the one thing that must finish: until it is time to say so, and then all that is left.
    pub(crate) fn whole(&self) -> Duration {
        if self.waited < LONG_WAIT { LONG_WAIT - self.waited } else { Duration::MAX }
    }

    /// Lets `wait` block for up to `most` of the time that is left, and returns whether `what` finished.
    pub(crate) fn spend<E>(
        &mut self,
        clock: &impl Clock,
        what: Awaited,
        most: Duration,
        wait: impl FnOnce(Duration) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let (Some(left), started) = (self.left, clock.now()) else { return Ok(false) };
        let slice = most.min(left);
        let finished = wait(slice)?;
        let taken = clock.now().saturating_sub(started);
        self.count(clock, what, if finished { taken } else { taken.max(slice) });
        self.left.take_if(|left| left.is_zero() && !finished);
        Ok(finished)
    }

    /// Calls `attempt` until it gives something, letting other threads run in between, for as long as the deadline
    /// and the platform allow.
    pub(crate) fn wait_until<T>(
        &mut self,
        clock: &impl Clock,
        attempt: impl FnMut() -> Option<T>,
    ) -> Result<T, Refusal> {
        self.wait_with(clock, |time| clock.pause(time), attempt)
    }

    /// Like [`wait_until`](Self::wait_until), with a `pause` other than the platform's.
    pub(crate) fn wait_with<T>(
        &mut self,
        clock: &impl Clock,
        pause: impl Fn(Duration) -> bool,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Result<T, Refusal> {
        const LONGEST_PAUSE: Duration = Duration::from_millis(1);
        let mut time = Duration::from_micros(10);
        loop {
            if let Some(done) = attempt() {
                return Ok(done);
            }
            let started = clock.now();
            self.left.filter(|left| !left.is_zero() && pause(time)).ok_or(Refusal::Busy)?;
            self.count(clock, Awaited::Thread, clock.now().saturating_sub(started).max(time));
            time = (time + time / 4).min(LONGEST_PAUSE);
        }
    }

    fn count(&mut self, clock: &impl Clock, what: Awaited, time: Duration) {
        let before = self.waited;
        self.waited = before.saturating_add(time);
        self.left = self.left.map(|left| left.saturating_sub(time));
        if before < LONG_WAIT && self.waited >= LONG_WAIT {
            clock.note_long_wait(what, self.waited);
        }
    }
}
