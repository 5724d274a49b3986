//! What each mode does, whether to stitch, how long a page is, and what a request tries next when memory is short. No
//! other file reads the mode or the effort.
//!
//! | | `Steady` | `Tight` | either, once refused |
//! |---|---|---|---|
//! | pages for a block, by stitching | idle ones within the view budget, then new | idle ones, then new | also the other zone's |
//! | pages for a block, by moving | new ones | idle ones, then new | as the mode, then the other kind |
//! | a new page, in a pool that stitches | a share of the pool | one unit | as the mode |
//! | idle segments, before a new one | the smaller ones go | all go | more go until it fits |
//! | sibling pools | left alone | give up idle pages | give up idle memory |
//!
//! Before it grows into the headroom, a pool does as `Tight`, and takes what its siblings have ready. No effort
//! blocks the host: that is the [last resort](super::waits::LastResort), when all of them have run short.

use crate::placement::{Node, Zone};
use crate::pool::state::{LARGE_ZONE, MEDIUM_ZONE, OWN_ZONE, Payload, SMALL_ZONE, State};
use crate::{Capabilities, Mode, PoolConfig, Range};

/// Streams polled on a miss while memory is plentiful.
const STREAMS_POLLED: usize = 8;
/// And once it is short.
const STREAMS_POLLED_WHEN_SHORT: usize = 64;
/// A driver's cost follows the number of pages, and a hole wastes up to a page at each end. With pages of this share
/// of the pool, calls grow with the logarithm of its size, and waste stays near 1%.
const PAGE_SHARE: u64 = 192;
/// A block that outlives its neighbours keeps up to a page in use at each end.
const LONGEST_SHARED_PAGE: u64 = 32 << 20;
const LONGEST_PAGE: u64 = 1 << 30;
/// A block up to this share of a page is medium.
const MEDIUM_BLOCK_SHARE: u64 = 4;
/// Up to this share of the pool, medium blocks get new pages sooner than split a large hole.
const MEDIUM_OWN_SHARE: u64 = 128;
/// What a large block must save in new pages before it grows among medium ones.
const MEDIUM_GROWTH_PENALTY: u64 = 4 * LONGEST_SHARED_PAGE;
/// Where large blocks have a page each, medium ones share pages of this many units, as in torch_npu's allocator,
/// once the pool holds that much.
const MEDIUM_PAGE_UNITS: u64 = 10;
/// Blocks that have outlived a suspend are seldom freed, so on resuming they share pages of this share of the pool.
const RESUMED_PAGE_SHARE: u64 = 64;

/// Kept views cost only addresses and page tables, so a pool may have many times its memory in them. Each miss looks
/// through them all, though.
const KEPT_VIEWS: u64 = 512;
const KEPT_SHARE: u64 = 32;
const KEPT_BYTES: u64 = 128 << 30;
/// More are kept only between the frees that leave them and the next new view.
pub(crate) const MOST_VIEWS_SEARCHED: usize = 2 * KEPT_VIEWS as usize;

/// Whether the pool was started as one that stitches. Its pages then have any length, and may be in views.
fn stitches(state: &State) -> bool {
    state.can(Capabilities::ALIAS)
}

fn makes_views(state: &State) -> bool {
    stitches(state) && !state.has_lost_aliasing()
}

/// Whether a private set takes public memory as it needs it, instead of having regions of its own.
pub(crate) fn sets_borrow(state: &State) -> bool {
    stitches(state)
}

/// Whether one call of the backend maps or unmaps a run of pages.
pub(crate) fn calls_on_runs(state: &State) -> bool {
    state.can(Capabilities::RUNS) && !stitches(state)
}

/// Whether the backend moves an idle page. Otherwise that is unmapped, and a new one mapped.
pub(crate) fn moves_pages_whole(state: &State) -> bool {
    state.can(Capabilities::MOVE) && !stitches(state)
}

/// Whether a pool that holds `held` must give up one of `count` kept views, of `bytes` in all, before it makes another.
pub(crate) fn are_too_many_views(count: u64, bytes: u64, held: u64) -> bool {
    count >= KEPT_VIEWS || bytes > held.saturating_mul(KEPT_SHARE).min(KEPT_BYTES.max(held))
}

/// The least and the most that a page should have on resuming. `None` if pages come back as they were.
pub(crate) fn resumed_page_lens(config: &PoolConfig, state: &State) -> Option<(u64, u64)> {
    let lens = (state.counters().block_bytes / RESUMED_PAGE_SHARE, LONGEST_PAGE);
    (config.large_pages && config.page_size.is_none() && stitches(state)).then_some(lens)
}

/// How hard a slow path is trying. Each level is tried when the one before has run short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// Does what the mode prefers, and keeps the headroom.
    Normal,
    /// Uses what idle memory it can, and then the headroom.
    Headroom,
    /// Moves pages and asks siblings, whatever the mode.
    Reclaim,
    /// Also weighs every hole, and tries a device that says it is full.
    Exhaustive,
}

impl Effort {
    /// The level to try after this one, which may have run short only `for_headroom`. A pool that stitches never
    /// skips a level, since it seldom has to move a page.
    pub(crate) fn next(self, for_headroom: bool, state: &State) -> Self {
        match self {
            Self::Normal if for_headroom || stitches(state) => Self::Headroom,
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
}

/// What to ask the backend for, to fill the start of a gap.
pub(crate) enum NewPages {
    /// As many pages of one unit as can be had.
    Units,
    /// One page, of as many `step`s of `len` as can be had.
    One { len: u64, step: u64 },
}

/// Whether a gap gets idle pages, moved from under a hole, before it gets new ones.
#[derive(PartialEq, Eq)]
pub(crate) enum MovesFirst {
    No,
    /// Unless it would have to wait for another thread.
    IfReady,
    Yes,
}

/// What a slow path may do.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) follows_hints: bool,
    pub(crate) streams_polled: usize,
    /// Whether there is room, so that it grows rather than spend many calls on views.
    pub(crate) has_view_budget: bool,
    pub(crate) keeps_headroom: bool,
    /// Moves idle pages, or gives up all idle segments, before it takes new memory.
    pub(crate) reuses_before_growing: bool,
    /// Whether it then looks past any amount of pending memory for idle pages, at a cost that grows with that amount.
    pub(crate) searches_all_before_growing: bool,
    pub(crate) asks_siblings_before_growing: bool,
    /// When new pages are refused, moves idle ones and asks the sibling pools.
    pub(crate) reclaims_pages: bool,
    /// When a new segment or reservation is refused, gives back unused ones and asks the sibling pools.
    pub(crate) reclaims_regions: bool,
    pub(crate) is_exhaustive: bool,
    page_length: PageLength,
}

impl Policy {
    pub(crate) fn new(config: &PoolConfig, state: &State, effort: Effort) -> Self {
        let stitches = stitches(state);
        let (tight, refused) = (config.mode == Mode::Tight, effort > Effort::Headroom);
        let frugal = tight || effort == Effort::Headroom;
        Self {
            follows_hints: effort == Effort::Normal,
            streams_polled: match effort {
                Effort::Normal => STREAMS_POLLED,
                Effort::Headroom | Effort::Reclaim => STREAMS_POLLED_WHEN_SHORT,
                Effort::Exhaustive => usize::MAX,
            },
            // What a graph takes, it keeps, so that growing for it could not be undone when memory is short.
            has_view_budget: !(frugal || refused || state.is_capturing()),
            keeps_headroom: effort == Effort::Normal,
            reuses_before_growing: frugal,
            searches_all_before_growing: effort != Effort::Normal,
            asks_siblings_before_growing: effort == Effort::Headroom,
            // A move needs finished work and cuts views, so a pool that stitches first looks for any other way.
            reclaims_pages: refused || frugal && !stitches,
            reclaims_regions: refused,
            is_exhaustive: effort == Effort::Exhaustive,
            page_length: match config.page_size {
                None if config.large_pages => PageLength::WholeBlock,
                None if !tight => PageLength::ShareOfPool,
                None => PageLength::OneUnit,
                Some(_) => PageLength::Fixed,
            },
        }
    }

    /// Whether a block of `len` bytes may be in a view. A small one needs at most a page, which would not be worth it.
    pub(crate) fn allows_view(&self, state: &State, len: u64) -> bool {
        makes_views(state) && state.sizes().public_zone(len) != SMALL_ZONE
    }

    /// Whether to look for the pieces of a new view for `len` bytes, when a place at home would take `growth` new bytes.
    pub(crate) fn seeks_new_view(&self, state: &State, len: u64, growth: u64) -> bool {
        let held = state.pages().held_bytes().saturating_add(growth);
        let blocks = state.counters().block_bytes.saturating_add(len);
        !self.has_view_budget || held.saturating_sub(blocks) > state.view_budget().slack(blocks)
    }

    /// Whether to map that view, which takes so many `calls`, if its pieces lack `missing` bytes. Of equals, the place at home
    /// is taken.
    pub(crate) fn prefers_new_view(
        &self,
        state: &State,
        len: u64,
        growth: u64,
        missing: u64,
        calls: u64,
    ) -> bool {
        missing < growth.min(len) && (!self.has_view_budget || calls <= state.view_budget().left())
    }

    /// Whether a medium block of `len` bytes that has no place looks for a loan of large blocks' pages.
    pub(crate) fn seeks_loan(&self, state: &State, len: u64) -> bool {
        !self.has_view_budget
            || state.own_medium_bytes() + len > state.pages().held_bytes() / MEDIUM_OWN_SHARE
    }

    /// The zones that a request of the public zone `own` may take memory from, after its own.
    pub(crate) fn other_zones(&self, state: &State, own: Zone) -> impl Iterator<Item = Zone> + use<> {
        let (shares, is_exhaustive) = (stitches(state), self.is_exhaustive);
        let may_take = move |&zone: &Zone| zone != own && (is_exhaustive || shares && own != SMALL_ZONE);
        [LARGE_ZONE, MEDIUM_ZONE, SMALL_ZONE].into_iter().filter(may_take)
    }

    /// Whether a view for a request of the public zone `own` may have pages of `zone` that are `backed`, or that are to be.
    pub(crate) fn takes_pieces(&self, own: Zone, zone: Zone, backed: bool) -> bool {
        // While there is room, a medium block has a large one's page only as a loan, which others then share.
        let would_pin = own == MEDIUM_ZONE && zone == LARGE_ZONE && self.has_view_budget;
        zone == own || self.is_exhaustive || backed && !would_pin
    }

    /// What to add to the cost of a place for `len` bytes that is in a `hole` of another public zone than the request's `own`,
    /// and lacks `missing` bytes. `None` if it is not to be taken.
    pub(crate) fn penalty(&self, own: Zone, len: u64, hole: &Node<Payload>, missing: u64) -> Option<u64> {
        match hole.zone {
            _ if self.is_exhaustive => Some(0),
            // Its pages are in use already. A longer hole has idle ones, which are lent whole.
            LARGE_ZONE => (missing == 0 && hole.len < LONGEST_SHARED_PAGE).then_some(0),
            _ if missing == 0 => Some(0),
            MEDIUM_ZONE if own == LARGE_ZONE && missing + MEDIUM_GROWTH_PENALTY < len => {
                Some(MEDIUM_GROWTH_PENALTY)
            }
            _ => None,
        }
    }

    /// The least that the last page of a gap should have, running on beyond the block if need be.
    pub(crate) fn least_page(&self, state: &State, zone: Zone) -> u64 {
        let unit = state.properties().page_size;
        match self.page_length {
            _ if !(self.has_view_budget && stitches(state)) || zone == OWN_ZONE => 0,
            PageLength::ShareOfPool => {
                if zone == SMALL_ZONE {
                    unit
                } else {
                    shared_page_len(state.pages().held_bytes(), unit)
                }
            }
            PageLength::WholeBlock if zone == MEDIUM_ZONE => {
                (MEDIUM_PAGE_UNITS * unit).min(state.pages().held_bytes())
            }
            _ => 0,
        }
    }

    /// The longest block that is to keep off the pages of large ones.
    pub(crate) fn largest_medium(&self, state: &State) -> u64 {
        let is_shared = stitches(state) && matches!(self.page_length, PageLength::ShareOfPool);
        let page = shared_page_len(state.pages().held_bytes(), state.properties().page_size);
        if is_shared { page / MEDIUM_BLOCK_SHARE } else { 0 }
    }

    pub(crate) fn moves_first(&self, state: &State, zone: Zone) -> MovesFirst {
        match (self.reuses_before_growing, makes_views(state)) {
            (true, false) => MovesFirst::Yes,
            // A large block has had its chance at idle pages by stitching.
            (true, true) if zone == SMALL_ZONE => MovesFirst::IfReady,
            _ => MovesFirst::No,
        }
    }

    pub(crate) fn new_pages(&self, state: &State, gap: Range, zone: Zone) -> NewPages {
        let (pages, unit) = (state.pages(), state.properties().page_size);
        if !stitches(state) {
            NewPages::Units
        } else if pages.missing(Range::new(gap.addr, unit)) == 0 {
            // A page that comes back from a suspend has its old length.
            let len = pages.page_at(gap.addr).home.len;
            NewPages::One { len, step: len }
        } else {
            let len = self.page_len(pages.held_bytes(), gap.len, unit, zone);
            NewPages::One { len: len.min(pages.longest_page()), step: unit }
        }
    }

    /// The length of the next page, in whole `unit`s, when a pool that holds `held` has a gap of `lacking` to fill.
    /// A block's own page has no other use, and each is a handle to share, so those are as few as can be.
    fn page_len(&self, held: u64, lacking: u64, unit: u64, zone: Zone) -> u64 {
        let len = match self.page_length {
            PageLength::Fixed => unit,
            _ if zone == SMALL_ZONE => unit,
            _ if zone == OWN_ZONE => lacking,
            PageLength::OneUnit => unit,
            PageLength::ShareOfPool => lacking.min(shared_page_len(held + lacking, unit)),
            PageLength::WholeBlock => lacking,
        };
        (len.min(LONGEST_PAGE) & !(unit - 1)).max(unit)
    }
}

/// The length of a page that blocks share, in whole `unit`s, in a pool that holds `held`.
fn shared_page_len(held: u64, unit: u64) -> u64 {
    ((held / PAGE_SHARE).min(LONGEST_SHARED_PAGE) & !(unit - 1)).max(unit)
}
