//! How much idle memory a heap keeps.
//!
//! A first peak goes back as it is freed. If the program soon faults those pages in again, that much more is
//! kept from then on, and the allowance fades once it is no longer renewed.

/// Idle bytes that are always kept.
pub(super) const BASE: u64 = 16 << 20;
/// The most that is kept beyond that.
pub(super) const LARGEST_ALLOWANCE: u64 = 256 << 20;
/// Regrowth within this long of a release shows that the release was a mistake, and the allowance halves this often.
const PERIOD_MS: u64 = 2000;

#[derive(Default)]
pub(super) struct Retention {
    allowance: u64,
    faded_at: u64,
    /// Bytes released lately and not yet faulted in again, when the last went, and what was held then.
    released: u64,
    released_at: u64,
    held: u64,
}

impl Retention {
    /// The idle bytes to trim down to, if there are too many.
    pub(super) fn review(&mut self, now: u64, held: u64, idle: u64) -> Option<u64> {
        let periods = now.saturating_sub(self.faded_at) / PERIOD_MS;
        self.allowance >>= periods.min(63);
        self.faded_at += periods * PERIOD_MS;
        if now.saturating_sub(self.released_at) > PERIOD_MS {
            self.released = 0;
        }
        let refaulted = held.saturating_sub(self.held).min(self.released);
        self.released -= refaulted;
        self.allowance = (self.allowance + refaulted).min(LARGEST_ALLOWANCE);
        self.held = held;

        // Going lower than it must makes the next release a large one too.
        let keep = (idle > BASE + self.allowance).then_some(BASE / 2 + self.allowance)?;
        (self.released, self.released_at) = (self.released + idle - keep, now);
        self.held = held.saturating_sub(idle - keep);
        Some(keep)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_repeated_peak_is_kept_until_it_stops_repeating() {
        let mut retention = Retention::default();
        assert_eq!(retention.review(10_000, 100 * MIB, 100 * MIB), Some(8 * MIB));
        assert_eq!(retention.review(10_100, 100 * MIB, 100 * MIB), None);
        assert_eq!(retention.review(10_200, 100 * MIB, 100 * MIB), None);
        assert_eq!(retention.review(14_000, 100 * MIB, 100 * MIB), Some((8 + 23) * MIB));
        assert_eq!(retention.review(99_000, 31 * MIB, 31 * MIB), Some(8 * MIB));
    }

    #[test]
    fn rare_peaks_go_back_and_large_ones_mostly() {
        let mut retention = Retention::default();
        for now in [5_000, 10_000] {
            assert_eq!(retention.review(now, 1024 * MIB, 1024 * MIB), Some(8 * MIB));
        }
        assert_eq!(retention.review(10_500, 1024 * MIB, 1024 * MIB), Some((8 + 256) * MIB));
    }
}
