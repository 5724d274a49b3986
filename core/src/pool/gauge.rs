//! What a pool remembers of its device's free memory, so that it seldom asks, and does not try a full device.

use crate::{Capabilities, MemoryInfo, PoolConfig};

/// The default soft headroom is this share of a shared device, up to a ceiling.
const HEADROOM_SHARE: u64 = 16;
const MOST_HEADROOM: u64 = 2 << 30;
/// The pool may take this share of the headroom between two readings, in which others may have taken memory too.
const ALLOWANCE_SHARE: u64 = 4;
/// The most requests in a row that go by an old reading that left no room.
const MOST_SKIPS: u32 = 1024;

pub(super) struct Gauge {
    /// What the pools of the budget would hold on a full device.
    ceiling: u64,
    soft_headroom: u64,
    /// The bytes that the pool may take before it must read again.
    allowance: u64,
    /// How many requests in a row believe that there is no room, and how many are left to.
    skips: u32,
    skips_left: u32,
}

impl Gauge {
    pub(super) const UNREAD: Self =
        Self { ceiling: u64::MAX, soft_headroom: 0, allowance: 0, skips: 0, skips_left: 0 };

    /// Whether a pool with these settings keeps an eye on its device.
    pub(super) fn is_used(config: &PoolConfig, capabilities: Capabilities) -> bool {
        capabilities.contains(Capabilities::SHARED) || config.soft_headroom.is_some_and(|bytes| bytes > 0)
    }

    /// What the device has for pools that hold `held`, by the last reading.
    pub(super) fn room(&self, held: u64, keeps_headroom: bool) -> u64 {
        self.ceiling.saturating_sub(held).saturating_sub(if keeps_headroom { self.soft_headroom } else { 0 })
    }

    /// Returns whether the last reading will do to decide on `bytes`, and counts that use. A request that has no idle memory to turn to, and so
    /// does not keep the headroom, is never refused on an old one.
    pub(super) fn trust_last_reading(&mut self, held: u64, bytes: u64, keeps_headroom: bool) -> bool {
        if bytes <= self.room(held, keeps_headroom) {
            return bytes <= self.allowance;
        }
        let skips = keeps_headroom && self.skips_left > 0;
        self.skips_left -= u32::from(skips);
        skips
    }

    /// The backend gave `info` to a request for `bytes`, while the pools held `held`.
    pub(super) fn read(&mut self, config: &PoolConfig, info: Option<MemoryInfo>, held: u64, bytes: u64) {
        let default = |info: MemoryInfo| (info.total / HEADROOM_SHARE).min(MOST_HEADROOM);
        self.soft_headroom = config.soft_headroom.or(info.map(default)).unwrap_or(0);
        self.ceiling = info.map_or(u64::MAX, |info| held.saturating_add(info.free));
        self.allowance = bytes.saturating_add(self.soft_headroom / ALLOWANCE_SHARE);
        if self.room(held, true) < bytes {
            self.back_off();
        }
    }

    /// The pool has taken `bytes`, and the pools hold `held`.
    pub(super) fn took(&mut self, bytes: u64, held: u64) {
        self.allowance = self.allowance.saturating_sub(bytes);
        if self.room(held, true) > 0 {
            (self.skips, self.skips_left) = (0, 0);
        }
    }

    /// The device would give the pools no more than `held`, whatever it had said.
    pub(super) fn refused(&mut self, held: u64) {
        self.ceiling = held;
        self.back_off();
    }

    fn back_off(&mut self) {
        self.skips = (2 * self.skips + 1).min(MOST_SKIPS);
        self.skips_left = self.skips;
    }
}
