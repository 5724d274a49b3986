//! What each mode does, and what a request tries next when memory is short. No other file branches on mode
//! or effort.
//!
//! | | `Steady` | `Tight` | either, once refused |
//! |---|---|---|---|
//! | another stream's pending memory | only above the pending budget | waits for it | waits for it |
//! | that of a stream that has timed out | left alone | left alone | waits for it |
//! | pages for a block | new ones | idle ones, then new | as the mode, then the other kind |
//! | idle segments, before a new one | the smaller ones go | all go | more go until it fits |
//! | sibling pools | left alone | give up idle pages | give up idle memory |

use crate::{Mode, PoolConfig};

/// The least that `Steady` lets other streams keep pending before it waits for them.
const LEAST_PENDING_BUDGET: u64 = 256 << 20;
/// Deferred blocks that it allows likewise. A loop that outruns the device stops growing here, however small its blocks.
const DEFERRED_BUDGET: u32 = 256;
/// Streams polled on a miss while memory is plentiful.
const STREAMS_POLLED: usize = 8;
/// And once it is short.
const STREAMS_POLLED_WHEN_SHORT: usize = 64;

/// How hard a slow path is trying. Each level is tried when the one before has run short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effort {
    /// Does what the mode prefers.
    Normal,
    /// Waits, moves pages and asks siblings, whatever the mode.
    Reclaim,
    /// Also waits for all pending memory first, and weighs every hole.
    Exhaustive,
}

/// What a slow path may do.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub(super) follows_hints: bool,
    pub(super) streams_polled: usize,
    /// Grows rather than wait again for a stream that has already let a wait time out.
    pub(super) avoids_stalled: bool,
    always_waits: bool,
    pending_budget: Option<u64>,
    /// Moves idle pages, or gives up all idle segments, before it takes new memory.
    pub(super) reuses_before_growing: bool,
    /// When new pages are refused, moves idle ones and asks the sibling pools.
    pub(super) reclaims_pages: bool,
    /// When a new segment or reservation is refused, gives back unused ones and asks the sibling pools.
    pub(super) reclaims_regions: bool,
    pub(super) is_exhaustive: bool,
}

impl Policy {
    pub(super) fn new(config: &PoolConfig, effort: Effort) -> Self {
        let (tight, refused) = (config.mode == Mode::Tight, effort > Effort::Normal);
        Self {
            follows_hints: !refused,
            streams_polled: if refused { STREAMS_POLLED_WHEN_SHORT } else { STREAMS_POLLED },
            avoids_stalled: !refused,
            always_waits: tight || refused,
            pending_budget: config.pending_budget,
            reuses_before_growing: tight,
            reclaims_pages: tight || refused,
            reclaims_regions: refused,
            is_exhaustive: effort == Effort::Exhaustive,
        }
    }

    /// Whether to wait for the `pending` bytes and the deferred blocks of other streams, rather than grow.
    pub(super) fn waits_for(&self, pending: u64, deferred_blocks: u32, peak_live: u64) -> bool {
        let budget = self.pending_budget.unwrap_or(LEAST_PENDING_BUDGET.max(peak_live / 4));
        self.always_waits || pending > budget || deferred_blocks > DEFERRED_BUDGET
    }
}
