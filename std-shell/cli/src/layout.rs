//! What an allocator's held memory is used for at one moment.

/// What a run of held bytes is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Asked for and not freed.
    Live,
    /// Given to a block beyond what it asked for.
    Rounding,
    /// Free, but in a page or segment that also has a block in it.
    Hole,
    /// Freed, but a stream may still be using it.
    Pending,
    /// In a wholly free page or segment.
    Idle,
    /// Free, but kept for a graph in a private set.
    Kept,
}

impl Kind {
    /// Every kind, in the order of [`Layout::totals`].
    pub const ALL: [Self; 6] =
        [Self::Live, Self::Rounding, Self::Hole, Self::Pending, Self::Idle, Self::Kept];
}

/// Held bytes in address order. Addresses with no memory behind them are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    runs: Vec<(Kind, u64)>,
}

impl Layout {
    /// Adds the next bytes.
    pub fn push(&mut self, kind: Kind, bytes: u64) {
        match self.runs.last_mut() {
            _ if bytes == 0 => {}
            Some((last, length)) if *last == kind => *length += bytes,
            _ => self.runs.push((kind, bytes)),
        }
    }

    /// Each run's kind and length.
    pub fn runs(&self) -> &[(Kind, u64)] {
        &self.runs
    }

    /// The bytes of each kind.
    pub fn totals(&self) -> [u64; 6] {
        let mut totals = [0; 6];
        for &(kind, bytes) in &self.runs {
            totals[kind as usize] += bytes;
        }
        totals
    }
}
