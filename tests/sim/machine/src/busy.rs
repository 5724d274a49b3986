//! Mappings that cannot be unmapped yet, because the runtime has not recycled a host copy that used them.

use std::collections::BTreeSet;

use crate::args::{Outcome, require};
use crate::code::RT_DRV_INTERNAL_ERROR;
use crate::memory::Backing;
use crate::state::State;

#[derive(Default)]
pub(crate) struct CopyHold {
    streams: BTreeSet<u64>,
    refusals_left: u64,
}

impl State {
    /// Notes a queued copy between the host and this range.
    pub(crate) fn hold_for_copy(&mut self, stream: u64, start: u64, len: u64) {
        if self.config.busy_unmaps == 0 {
            return;
        }
        for (base, mapping) in self.mappings_under(start, len) {
            if matches!(mapping.backing, Backing::Virtual(_)) {
                let hold = self.copy_holds.entry(base).or_default();
                hold.streams.insert(stream);
                hold.refusals_left = self.config.busy_unmaps;
            }
        }
    }

    pub(crate) fn recycle_copies(&mut self, stream: u64) {
        self.copy_holds.retain(|_, hold| {
            hold.streams.remove(&stream);
            !hold.streams.is_empty()
        });
    }

    pub(crate) fn require_not_busy(&mut self, start: u64) -> Outcome {
        let Some(hold) = self.copy_holds.get_mut(&start) else { return Ok(()) };
        let busy = hold.refusals_left > 0;
        hold.refusals_left -= u64::from(busy);
        require(!busy, RT_DRV_INTERNAL_ERROR, "a copy's descriptor still refers to the mapping")
    }
}
