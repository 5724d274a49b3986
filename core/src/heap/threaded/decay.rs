//! When a heap's memory goes back: at once as a peak passes, after a delay, or on request.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::{HeapBackend, HeapPlatform, ThreadCache, ThreadedHeap, retention};

/// Memory that is not used for a whole period goes back at its end.
pub const DECAY_PERIOD: Duration = Duration::from_secs(5);
/// The idle bytes are looked at each time that so many have been freed.
const RELEASED_PER_REVIEW: usize = 1 << 20;

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl<B: HeapBackend, P: HeapPlatform> ThreadedHeap<B, P> {
    /// Gives every cached block and every free OS page back. Returns by how much that lowered the held bytes, or `None` if there was
    /// nothing to give.
    pub unsafe fn trim(&self, cache: Option<&ThreadCache>) -> Option<u64> {
        let before = self.budgets().own.held();
        self.flush_all_caches(cache, true);
        let has_purged = self.purge_slabs();
        // The pool would look through all its blocks. What cannot be given back stays usable, and shows in the result.
        let has_trimmed = self.has_released.swap(false, Relaxed) && self.pool.trim(0).is_ok();
        (has_purged || has_trimmed).then(|| before.saturating_sub(self.budgets().own.held()))
    }

    /// Ends the period of decay, if that is due, and returns the time. The calling thread must not be inside its cache.
    #[inline]
    pub unsafe fn decay_if_due(&self, cache: Option<&ThreadCache>) -> u64 {
        // Only differences count, so the clock may wrap.
        let (began, now) = (self.period_began.load(Relaxed), self.pool.backend().milliseconds());
        let periods = (now as usize).wrapping_sub(began) / DECAY_PERIOD.as_millis() as usize;
        if periods > 0 && self.period_began.compare_exchange(began, now as usize, Relaxed, Relaxed).is_ok() {
            self.decay(cache, periods);
        }
        now
    }

    #[cold]
    fn decay(&self, cache: Option<&ThreadCache>, periods: usize) {
        self.flush_all_caches(cache, false);
        // A call in the second period would have ended the first, so nothing was used in it.
        (0..periods.min(2)).for_each(|_| _ = self.pool.decay());
    }

    /// After a free: if much memory lies idle, has the thread look at the clock again soon.
    pub(super) fn watch_idle(&self, cache: Option<&ThreadCache>) {
        if self.has_much_idle.load(Relaxed) {
            self.has_much_idle.store(false, Relaxed);
            self.with_bins(cache, |bins| {
                bins.hurry();
                Some(())
            });
        }
    }

    /// Eager free, after `bytes` have gone back to the pool.
    pub(super) fn note_released(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        self.has_released.store(true, Relaxed);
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
            self.has_much_idle.store(true, Relaxed);
            let now = self.pool.backend().milliseconds();
            let keep = self.retention.lock().review(now, stats.held_bytes, stats.idle_bytes);
            // Pages that cannot be given back stay usable.
            let _ = keep.map(|keep| self.pool.trim(keep));
        }
    }
}
