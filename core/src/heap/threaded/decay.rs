//! When a heap's memory goes back: at once as a peak passes, after a delay, or on request.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::{HeapBackend, ThreadCache, ThreadedHeap, retention};
use crate::Platform;

/// Memory that is not used for a whole period goes back at its end.
pub const DECAY_PERIOD: Duration = Duration::from_secs(5);
/// The idle bytes are looked at each time that so many have been freed.
const RELEASED_PER_REVIEW: usize = 1 << 20;

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl<B: HeapBackend, P: Platform> ThreadedHeap<B, P> {
    /// Gives every cached block and every free OS page back, and returns the bytes of the pages that went.
    pub unsafe fn trim(&self, cache: Option<&ThreadCache>) -> u64 {
        let before = self.pool.stats().held_bytes;
        self.flush_all_caches(cache);
        self.purge_slabs();
        // What cannot be given back stays usable, and shows in the result.
        let _ = self.pool.trim(0);
        before.saturating_sub(self.pool.stats().held_bytes)
    }

    /// Ends the period of decay, if that is due. The calling thread must not be inside its cache.
    #[inline]
    pub unsafe fn decay_if_due(&self, cache: Option<&ThreadCache>) {
        // Only differences count, so the clock may wrap.
        let (began, now) = (self.period_began.load(Relaxed), self.pool.backend().milliseconds() as usize);
        let periods = now.wrapping_sub(began) / DECAY_PERIOD.as_millis() as usize;
        if periods > 0 && self.period_began.compare_exchange(began, now, Relaxed, Relaxed).is_ok() {
            self.decay(cache, periods);
        }
    }

    #[cold]
    fn decay(&self, cache: Option<&ThreadCache>, periods: usize) {
        self.flush_all_caches(cache);
        // A call in the second period would have ended the first, so nothing was used in it.
        (0..periods.min(2)).for_each(|_| _ = self.pool.decay());
    }

    /// Eager free, after `bytes` have gone back to the pool.
    pub(super) fn note_released(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        if self.released.fetch_add(bytes, Relaxed) + bytes < RELEASED_PER_REVIEW {
            return;
        }
        self.released.store(0, Relaxed);
        // Reading the idle bytes slows the pool's next frees, so this bound on them comes first.
        if self.pool.platform().budget().held().saturating_sub(self.used.load(Relaxed) as u64)
            <= retention::BASE
        {
            return;
        }
        let stats = self.pool.stats();
        if stats.idle_bytes > retention::BASE {
            let now = self.pool.backend().milliseconds();
            let keep = self.retention.lock().review(now, stats.held_bytes, stats.idle_bytes);
            // Pages that cannot be given back stay usable.
            let _ = keep.map(|keep| self.pool.trim(keep));
        }
    }
}
