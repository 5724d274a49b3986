//! The memory that a queue's unfinished work will touch, indexed for overlap queries.

use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Touch {
    pub(crate) start: u64,
    pub(crate) len: u64,
    pub(crate) writes: bool,
}

impl Touch {
    pub(crate) fn write(start: u64, len: u64) -> Self {
        Self { start, len, writes: true }
    }

    pub(crate) fn overlaps(self, start: u64, len: u64) -> bool {
        self.start < start.saturating_add(len) && start < self.start.saturating_add(self.len)
    }

    fn class(self) -> u32 {
        self.len.max(1).ilog2()
    }
}

/// Maps each touch to the last position in the queue that makes it. Touches are grouped by the logarithm
/// of their length, which bounds how far before a range an overlapping one can start.
#[derive(Default)]
pub(crate) struct Footprint(BTreeMap<u32, BTreeMap<Touch, u64>>);

impl Footprint {
    pub(crate) fn add(&mut self, touch: Touch, position: u64) {
        self.0.entry(touch.class()).or_default().insert(touch, position);
    }

    pub(crate) fn finish(&mut self, touch: Touch, position: u64) {
        let Some(class) = self.0.get_mut(&touch.class()) else { return };
        if class.get(&touch) == Some(&position) {
            class.remove(&touch);
        }
        if class.is_empty() {
            self.0.remove(&touch.class());
        }
    }

    /// Whether work past position `after` overlaps `touch`, with a write on either side.
    pub(crate) fn conflicts(&self, touch: Touch, after: u64) -> bool {
        let from = |start| Touch { start, len: 0, writes: false };
        self.0.iter().any(|(&class, touches)| {
            let first = touch.start.saturating_sub(2u64.saturating_pow(class + 1));
            touches.range(from(first)..from(touch.start.saturating_add(touch.len))).any(
                |(other, &position)| {
                    position > after
                        && (touch.writes || other.writes)
                        && other.overlaps(touch.start, touch.len)
                },
            )
        })
    }
}
