//! A pool's counters.

/// A pool's counters at one moment. Reading them takes constant time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes asked for and not freed.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: u64,
    /// Bytes in live blocks, with rounding and padding.
    pub block_bytes: u64,
    /// The most that `block_bytes` has been.
    pub peak_block_bytes: u64,
    /// Bytes taken from the backend, or added as fixed ranges.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// The most that all the pools of its budget have held together.
    pub peak_budget_bytes: u64,
    /// Bytes ever taken from the backend, or added as fixed ranges.
    pub taken_bytes: u64,
    /// Pages, segments or fixed ranges ever taken.
    pub pages_taken: u64,
    /// Those that have gone back.
    pub pages_returned: u64,
    /// Freed bytes whose work is not known to have finished.
    pub pending_bytes: u64,
    /// Held bytes in pages or segments that no block touches, pending or not.
    pub idle_bytes: u64,
    /// Blocks that are live.
    pub live_blocks: u64,
    /// Blocks ever allocated.
    pub allocations: u64,
    /// Bytes ever asked for, in blocks that were allocated.
    pub cumulative_bytes: u64,
    /// Allocations that ran out of memory.
    pub failures: u64,
    /// Calls to the backend.
    pub driver_calls: u64,
    /// Pages moved from under a hole to under a block.
    pub moves: u64,
    /// The bytes in those pages.
    pub moved_bytes: u64,
    /// Bytes ever mapped at a second address, to stitch a block.
    pub stitched_bytes: u64,
    /// Bytes that are mapped at a second address now, for live blocks or for later ones.
    pub view_bytes: u64,
    /// Times that the host blocked on a stream, or on the whole device.
    pub host_waits: u64,
    /// Fixed ranges, segments or reservations, those of views included.
    pub regions: u64,
    /// Bytes of bookkeeping.
    pub table_bytes: u64,
    /// Held bytes that have been [retired](crate::Pool::retire_range), and that no block has.
    pub retired_bytes: u64,
    /// Bytes that are to be retired when their blocks are freed.
    pub retiring_bytes: u64,
}

impl Stats {
    // SAFETY: every field is an integer.
    pub(crate) const ZERO: Self = unsafe { core::mem::zeroed() };

    /// Peak live over peak held; 1 while nothing has been held.
    #[must_use]
    pub fn efficiency(&self) -> f64 {
        if self.peak_held_bytes == 0 {
            1.0
        } else {
            self.peak_live_bytes as f64 / self.peak_held_bytes as f64
        }
    }

    /// The counters of several pools together, each given with whether it is asleep, which leaves its blocks out. Those
    /// pools have held at most `peak_held_bytes` at one time. The other peaks are the sums of theirs, up to that.
    #[must_use]
    pub fn combined(pools: impl IntoIterator<Item = (Self, bool)>, peak_held_bytes: u64) -> Self {
        let mut sum = Self { peak_held_bytes, peak_budget_bytes: peak_held_bytes, ..Self::ZERO };
        for (one, is_asleep) in pools {
            macro_rules! add {
                ($($field:ident)*) => { $(sum.$field = sum.$field.wrapping_add(one.$field);)* };
            }
            add!(peak_live_bytes peak_block_bytes held_bytes taken_bytes pages_taken pages_returned allocations);
            add!(cumulative_bytes failures driver_calls moves moved_bytes stitched_bytes host_waits regions table_bytes);
            add!(retired_bytes retiring_bytes);
            if !is_asleep {
                add!(live_bytes block_bytes live_blocks pending_bytes idle_bytes view_bytes);
            }
        }
        sum.peak_live_bytes = sum.peak_live_bytes.min(peak_held_bytes);
        sum.peak_block_bytes = sum.peak_block_bytes.min(peak_held_bytes);
        sum
    }

    #[inline]
    pub(crate) fn add_live(&mut self, size: u64, len: u64) {
        self.cumulative_bytes = self.cumulative_bytes.wrapping_add(size);
        self.live_bytes += size;
        self.block_bytes += len;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.peak_block_bytes = self.peak_block_bytes.max(self.block_bytes);
    }

    #[inline]
    pub(crate) fn remove_live(&mut self, size: u64, len: u64) {
        self.live_bytes -= size;
        self.block_bytes -= len;
    }
}
