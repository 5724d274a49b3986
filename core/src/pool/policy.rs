//! What each mode does, and what a request tries next when memory is short. No other file branches on mode
//! or effort.
//!
//! | | `Steady` | `Tight` | either, once refused |
//! |---|---|---|---|
//! | pages for a block, by stitching | idle ones, then new | idle ones, then new | also the other zone's |
//! | pages for a block, by moving | new ones | idle ones, then new | as the mode, then the other kind |
//! | a new page, in a pool that stitches | a share of the pool | one unit | as the mode |
//! | idle segments, before a new one | the smaller ones go | all go | more go until it fits |
//! | sibling pools | left alone | give up idle pages | give up idle memory |
//!
//! Before it grows into the soft headroom, a pool does as `Tight`, and takes what its siblings have ready. No effort
//! blocks the host: that is the [last resort](super::waits::LastResort), when all of them have run short.

use crate::{Mode, PoolConfig};

/// Streams polled on a miss while memory is plentiful.
const STREAMS_POLLED: usize = 8;
/// And once it is short.
const STREAMS_POLLED_WHEN_SHORT: usize = 64;
/// A driver's cost follows the number of pages, and a hole wastes up to a page at each end. With pages of this share
/// of the pool, calls grow with the logarithm of its size, and waste stays near 1%.
const PAGE_SHARE: u64 = 192;
const LONGEST_PAGE: u64 = 1 << 30;
/// Blocks that have outlived a suspend are seldom freed, so on resuming they share pages of this share of the pool.
const RESUMED_PAGE_SHARE: u64 = 64;
/// `Steady` grows rather than stitch while it would hold no more than this share beyond its blocks.
const SLACK_SHARE: u64 = 256;

/// Kept views cost only addresses and page tables, so a pool may have many times its memory in them. A process has
/// 8 TiB of addresses for all its devices, though, and each miss looks through all the views.
const KEPT_VIEWS: u64 = 512;
const KEPT_SHARE: u64 = 32;
const KEPT_BYTES: u64 = 256 << 30;

/// Whether a pool that holds `held` must give up one of `count` kept views, of `bytes` in all, before it makes another.
pub(super) fn are_too_many_views(count: u64, bytes: u64, held: u64) -> bool {
    count >= KEPT_VIEWS || bytes > held.saturating_mul(KEPT_SHARE).min(KEPT_BYTES.max(held))
}

/// The least and the most that a page should have on resuming, where `blocks` bytes are live. `None` if pages come back
/// as they were.
pub(super) fn resumed_page_lens(config: &PoolConfig, blocks: u64) -> Option<(u64, u64)> {
    (config.large_pages && config.page_size.is_none()).then_some((blocks / RESUMED_PAGE_SHARE, LONGEST_PAGE))
}

/// How hard a slow path is trying. Each level is tried when the one before has run short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effort {
    /// Does what the mode prefers, and keeps the soft headroom.
    Normal,
    /// Uses what idle memory it can, and then the soft headroom.
    Headroom,
    /// Moves pages and asks siblings, whatever the mode.
    Reclaim,
    /// Also weighs every hole, and tries a device that says it is full.
    Exhaustive,
}

impl Effort {
    /// The level to try after this one, which may have run short only `for_headroom`. A pool that `stitches` never
    /// skips a level, since it seldom has to move a page.
    pub(super) fn next(self, for_headroom: bool, stitches: bool) -> Self {
        match self {
            Self::Normal if for_headroom || stitches => Self::Headroom,
            Self::Normal | Self::Headroom => Self::Reclaim,
            Self::Reclaim | Self::Exhaustive => Self::Exhaustive,
        }
    }
}

/// How long the new pages of a pool that stitches are.
#[derive(Clone, Copy)]
enum PageLength {
    /// The settings ask for one size.
    Fixed,
    OneUnit,
    ShareOfPool,
    WholeBlock,
    /// The next block may begin in the last unit, and must not keep a long page in use.
    AllButLastUnit,
}

/// What a slow path may do.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub(super) follows_hints: bool,
    pub(super) streams_polled: usize,
    tolerates_slack: bool,
    pub(super) keeps_headroom: bool,
    /// Moves idle pages, or gives up all idle segments, before it takes new memory.
    pub(super) reuses_before_growing: bool,
    pub(super) asks_siblings_before_growing: bool,
    /// When new pages are refused, moves idle ones and asks the sibling pools.
    pub(super) reclaims_pages: bool,
    /// When a new segment or reservation is refused, gives back unused ones and asks the sibling pools.
    pub(super) reclaims_regions: bool,
    /// Lets small and large blocks have each other's memory.
    pub(super) shares_zones: bool,
    pub(super) is_exhaustive: bool,
    page_length: PageLength,
}

impl Policy {
    pub(super) fn new(config: &PoolConfig, stitches: bool, effort: Effort) -> Self {
        let (tight, refused) = (config.mode == Mode::Tight, effort > Effort::Headroom);
        let frugal = tight || effort == Effort::Headroom;
        Self {
            follows_hints: effort == Effort::Normal,
            streams_polled: match effort {
                Effort::Normal => STREAMS_POLLED,
                Effort::Headroom | Effort::Reclaim => STREAMS_POLLED_WHEN_SHORT,
                Effort::Exhaustive => usize::MAX,
            },
            tolerates_slack: !(frugal || refused),
            keeps_headroom: effort == Effort::Normal,
            reuses_before_growing: frugal,
            asks_siblings_before_growing: effort == Effort::Headroom,
            // A move needs finished work and cuts views, so a pool that stitches first looks for any other way.
            reclaims_pages: refused || frugal && !stitches,
            reclaims_regions: refused,
            // Sharing zones spares a pool that stitches a move, but with large pages a small block could pin a gibibyte.
            shares_zones: effort == Effort::Exhaustive || refused && stitches && !config.large_pages,
            is_exhaustive: effort == Effort::Exhaustive,
            page_length: match config.page_size {
                None if config.large_pages && config.align_large_blocks => PageLength::WholeBlock,
                None if config.large_pages => PageLength::AllButLastUnit,
                None if !tight => PageLength::ShareOfPool,
                None => PageLength::OneUnit,
                Some(_) => PageLength::Fixed,
            },
        }
    }

    /// Whether a pool may come to hold `held` for `blocks` bytes of blocks, rather than map a view.
    pub(super) fn tolerates(&self, held: u64, blocks: u64) -> bool {
        self.tolerates_slack && held.saturating_sub(blocks) <= blocks / SLACK_SHARE
    }

    /// The length of the next page, in whole `unit`s, when a pool that holds `held` has a gap of `lacking` to fill.
    /// A page never runs on beyond the block, so that freeing the block leaves it idle. One that `is_own` has no other
    /// use, and each is a handle to share, so those are as few as can be.
    pub(super) fn page_len(&self, held: u64, lacking: u64, unit: u64, is_own: bool) -> u64 {
        let len = match self.page_length {
            PageLength::Fixed => unit,
            _ if is_own => lacking,
            PageLength::OneUnit => unit,
            PageLength::ShareOfPool => ((held + lacking) / PAGE_SHARE).min(lacking),
            PageLength::WholeBlock => lacking,
            PageLength::AllButLastUnit => lacking - unit,
        };
        (len.min(LONGEST_PAGE) & !(unit - 1)).max(unit)
    }
}
