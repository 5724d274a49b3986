//! The bytes that no allocator can do without.

use super::Event;

/// Live bytes, and what private sets keep. A graph uses its freed temporaries again at each launch, so until a set is
/// released it needs as much as was ever live in it at once.
#[derive(Clone, Debug, Default)]
pub struct Occupancy {
    /// Bytes in live blocks.
    pub live_bytes: u64,
    /// Freed bytes that sets keep.
    pub kept_bytes: u64,
    /// The size and set of each slot's latest block.
    slots: Vec<(u64, u16)>,
    /// What each set keeps, by its number; `None` once it is released.
    sets: Vec<Option<u64>>,
}

impl Occupancy {
    /// Both together.
    pub fn total(&self) -> u64 {
        self.live_bytes + self.kept_bytes
    }

    /// Applies the next event of a trace.
    #[inline]
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Alloc { slot, bytes, set, .. } => {
                if self.slots.len() <= slot as usize {
                    self.slots.resize(slot as usize + 1, (0, 0));
                }
                self.slots[slot as usize] = (bytes, set);
                self.live_bytes += bytes;
                self.keep(set, |kept| Some(kept.saturating_sub(bytes)));
            }
            Event::Free { slot } => {
                let (bytes, set) = self.slots[slot as usize];
                self.live_bytes -= bytes;
                self.keep(set, |kept| Some(kept + bytes));
            }
            Event::Release { set } => self.keep(set, |_| None),
            Event::Use { .. } | Event::Withdraw { .. } | Event::Step => {}
        }
    }

    /// What the other sets keep from a request in `set`.
    pub(super) fn kept_from(&self, set: u16) -> u64 {
        self.kept_bytes - self.sets.get(usize::from(set)).copied().flatten().unwrap_or(0)
    }

    /// Changes what a set keeps, unless it is released.
    #[inline]
    fn keep(&mut self, set: u16, change: impl FnOnce(u64) -> Option<u64>) {
        if set == 0 {
            return;
        }
        self.sets.resize(self.sets.len().max(usize::from(set) + 1), Some(0));
        let kept = &mut self.sets[usize::from(set)];
        self.kept_bytes -= kept.unwrap_or(0);
        *kept = kept.and_then(change);
        self.kept_bytes += kept.unwrap_or(0);
    }
}
