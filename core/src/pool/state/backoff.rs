//! Skipping more and more of the tries at something that keeps failing.

/// The most tries in a row that are skipped.
const MOST_SKIPS: u32 = 1024;

pub(crate) struct Backoff {
    skips: u32,
    skips_left: u32,
}

impl Backoff {
    pub(super) const NONE: Self = Self { skips: 0, skips_left: 0 };

    /// Whether to skip this try, which it counts.
    pub(crate) fn skip(&mut self) -> bool {
        self.skips_left.checked_sub(1).map(|left| self.skips_left = left).is_some()
    }

    pub(crate) fn note_failure(&mut self) {
        self.skips = (2 * self.skips + 1).min(MOST_SKIPS);
        self.skips_left = self.skips;
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::NONE;
    }
}
