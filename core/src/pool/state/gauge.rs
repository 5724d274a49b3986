//! What a pool remembers of its device's free memory, so that it seldom asks, and does not try a full device.

use super::backoff::Backoff;
use crate::{Capabilities, MemoryInfo, PoolConfig};

/// The default headroom is this share of a shared device, up to a ceiling.
const HEADROOM_SHARE: u64 = 16;
const MOST_HEADROOM: u64 = 2 << 30;
/// The pool may take this share of the headroom between two readings, in which others may have taken memory too.
const ALLOWANCE_SHARE: u64 = 4;
pub(crate) struct Gauge {
    /// What the pools of the budget would hold on a full device.
    ceiling: u64,
    headroom: u64,
    /// The bytes that the pool may take before it must read again.
    allowance: u64,
    /// Requests to refuse on an old reading that left no room, before the device is read again.
    backoff: Backoff,
    /// What siblings have taken from the pool, and it has not grown back.
    given: u64,
}

impl Gauge {
    pub(crate) const UNREAD: Self =
        Self { ceiling: u64::MAX, headroom: 0, allowance: 0, backoff: Backoff::NONE, given: 0 };

    /// Whether a pool with these settings keeps an eye on its device.
    pub(crate) fn is_used(config: &PoolConfig, capabilities: Capabilities) -> bool {
        capabilities.contains(Capabilities::SHARED) || config.headroom.is_some_and(|bytes| bytes > 0)
    }

    /// What the device has for pools that hold `held`, by the last reading.
    pub(crate) fn room(&self, held: u64, keeps_headroom: bool) -> u64 {
        self.ceiling.saturating_sub(held).saturating_sub(if keeps_headroom { self.headroom } else { 0 })
    }

    /// Returns whether the last reading will do to decide on `bytes`, and counts that use. A request that has no idle memory to turn to, and so
    /// does not keep the headroom, is never refused on an old one.
    pub(crate) fn trust_last_reading(&mut self, held: u64, bytes: u64, keeps_headroom: bool) -> bool {
        if bytes <= self.room(held, keeps_headroom) {
            return bytes <= self.allowance;
        }
        keeps_headroom && self.backoff.skip()
    }

    /// The backend gave `info` to a request for `bytes`, while the pools held `held`.
    pub(crate) fn read(&mut self, config: &PoolConfig, info: Option<MemoryInfo>, held: u64, bytes: u64) {
        let default = |info: MemoryInfo| (info.total / HEADROOM_SHARE).min(MOST_HEADROOM);
        self.headroom = config.headroom.or(info.map(default)).unwrap_or(0);
        self.ceiling = info.map_or(u64::MAX, |info| held.saturating_add(info.free));
        self.allowance = bytes.saturating_add(self.headroom / ALLOWANCE_SHARE);
        if self.room(held, true) < bytes {
            self.backoff.note_failure();
        }
    }

    /// The pool has taken `bytes`, and the pools hold `held`.
    pub(crate) fn took(&mut self, bytes: u64, held: u64) {
        self.allowance = self.allowance.saturating_sub(bytes);
        if self.room(held, true) > 0 {
            self.backoff.reset();
        }
    }

    /// A sibling has taken `bytes` of the pool's idle memory.
    pub(crate) fn gave(&mut self, bytes: u64) {
        self.given += bytes;
    }

    /// Returns whether `bytes` only make up for what siblings took, and all of that fits in the headroom, and counts them.
    /// Both pools need that memory in turn, so taking it back would cost calls in every step.
    pub(crate) fn regrows(&mut self, bytes: u64) -> bool {
        let regrows = bytes <= self.given && self.given <= self.headroom;
        self.given = if regrows { self.given - bytes } else { 0 };
        regrows
    }

    /// The device would give the pools no more than `held`, whatever it had said.
    pub(crate) fn refused(&mut self, held: u64) {
        self.ceiling = held;
        self.backoff.note_failure();
    }
}
