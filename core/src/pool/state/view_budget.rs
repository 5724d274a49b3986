//! How many driver calls views may take while the device has room.
//!
//! Memory that a device has free is worth nothing by itself, so stitching is then worth its calls only if they are few. A pool
//! earns calls as it grows and as it serves requests, and grows instead of stitching when they are spent.

use super::State;

/// What a pool starts with. That is about a tenth of a second on an Ascend card.
const FIRST_CALLS: u64 = 3500;
/// It earns a call for so many bytes of new pages, and for so many allocations.
const BYTES_FOR_A_CALL: u64 = 20 << 20;
const ALLOCATIONS_FOR_A_CALL: u64 = 256;
/// With all its calls left, a pool grows rather than stitch while it would hold no more than this share beyond its blocks.
const SLACK_SHARE: u64 = 64;

pub(crate) struct ViewBudget {
    earned: u64,
    left: u64,
    /// No more can be saved up, so that a long quiet run does not pay for a long stall.
    most: u64,
}

impl ViewBudget {
    pub(crate) fn left(&self) -> u64 {
        self.left
    }

    /// What a pool may hold beyond `blocks` before it stitches. It rises as the calls run out, which keeps the last of them
    /// for the views that save most.
    pub(crate) fn slack(&self, blocks: u64) -> u64 {
        (blocks / SLACK_SHARE).saturating_mul(self.most).checked_div(self.left).unwrap_or(u64::MAX)
    }
}

impl State {
    pub(crate) fn view_budget(&self) -> ViewBudget {
        let earned = FIRST_CALLS
            + self.pages.taken_bytes() / BYTES_FOR_A_CALL
            + self.counters.allocations / ALLOCATIONS_FOR_A_CALL;
        let most = FIRST_CALLS + self.pages.held_bytes() / BYTES_FOR_A_CALL;
        ViewBudget { earned, left: earned.saturating_sub(self.spent_view_calls).min(most), most }
    }

    pub(crate) fn spend_view_calls(&mut self, calls: u64) {
        let ViewBudget { earned, left, .. } = self.view_budget();
        self.spent_view_calls = self.spent_view_calls.max(earned - left) + calls;
    }
}
