//! GraphEngine's expandable mode: best fit in a home range of 8 MiB pages, with idle pages stitched under
//! new addresses when growth would waste memory. GE fills its range downwards; the model is the mirror image.
//!
//! A block that reaches a page that was never backed gets a new page, unless that would miss `TARGET_PERCENT`.
//! Then it takes idle pages, the latest first, makes only the rest, and maps them all in a new reservation, so it is
//! rounded up to whole pages. They stay mapped at home, where other blocks pass over them. The reservation is kept
//! after the free, for a request of as many pages. On a full device the model waits, gives back kept reservations
//! and idle pages, and tries again.
//!
//! It differs from GE in three ways:
//!
//! - Its home range never runs out. GE's is about as large as the device.
//! - To pass over lent pages it makes ten tries in each hole, and any number at the range's end. GE makes ten
//!   between the holes that it gives up, and 1,000 in all.
//! - Each stream has an allocator, and they share no page until the device is full. GE has a cache for each stream
//!   in front of one allocator.

mod pages;
mod views;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use super::Part;
use super::blocks::{Block, BlockId, Blocks, Cache, List, State};
use crate::trace::limits::LIVE_BYTES;
use pages::{PAGE, PageId, Pages};
use views::{View, Views};

const GRANULE: u64 = 64 << 10;
/// GE grows without stitching while its peak in blocks is this many percent of what it would then hold.
const TARGET_PERCENT: u64 = 99;
/// How many places a request tries in one hole, when lent pages are in its way.
const TRIES: usize = 10;
/// The size of a home range, and the most of them all that is ever backed, which bounds the page tables.
const HOME_BYTES: u64 = 4 * LIVE_BYTES;

/// One stream's allocator.
struct Home {
    pages: Pages,
    /// Bytes in blocks, as rounded, now and at most.
    in_blocks: u64,
    peak_in_blocks: u64,
}

struct Stitched {
    view: View,
    /// The home addresses of the pages that it found or made where it would have been. They stay taken.
    anchor: Option<BlockId>,
}

/// Where a request's pages came from.
enum Backing {
    /// All lie under its place in the home range.
    Home,
    /// The first `at_home` do, and the others were idle elsewhere.
    Gathered { pages: Vec<PageId>, at_home: usize },
}

#[derive(Default)]
pub(super) struct GeExpandable {
    homes: BTreeMap<Cache, Home>,
    /// The length of all page tables.
    table_pages: u64,
    views: Views,
    stitched: HashMap<BlockId, Stitched>,
}

impl GeExpandable {
    pub(super) fn place(&mut self, blocks: &mut Blocks, bytes: u64, cache: Cache) -> Option<BlockId> {
        let (size, list) = (bytes.max(1).next_multiple_of(GRANULE), List { cache, bin: 0 });
        let home = match self.homes.entry(cache) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let range = blocks.reserve(list, HOME_BYTES, PAGE, State::Free)?;
                entry.insert(Home {
                    pages: Pages::new(blocks[range].address),
                    in_blocks: 0,
                    peak_in_blocks: 0,
                })
            }
        };
        let (hole, address) =
            blocks.fits(list, size).find_map(|hole| Some((hole, home.find_place(blocks[hole], size)?)))?;
        let (under, frontier) = (home.pages.under(address, size), home.pages.frontier());
        if self.table_pages + u64::from(under.end.saturating_sub(frontier)) > HOME_BYTES / PAGE {
            return None;
        }
        let backing = home.back(blocks, address, size);
        self.table_pages += u64::from(home.pages.frontier() - frontier);
        let id = match backing? {
            Backing::Home => {
                home.pages.add_user(under);
                carve(blocks, hole, address, size)
            }
            Backing::Gathered { pages, at_home } => {
                let start = home.pages.address(pages[0]).max(address);
                let end = home.pages.address(pages[0] + at_home as PageId);
                home.pages.take_back(&pages);
                let view = self.views.take(blocks, list, &home.pages, pages)?;
                view.pages.iter().for_each(|&page| home.pages.lend(page));
                let (id, anchor) =
                    (view.block, (at_home > 0).then(|| carve(blocks, hole, start, end - start)));
                self.stitched.insert(id, Stitched { view, anchor });
                id
            }
        };
        home.in_blocks += blocks[id].size;
        home.peak_in_blocks = home.peak_in_blocks.max(home.in_blocks);
        Some(id)
    }

    pub(super) fn free(&mut self, blocks: &mut Blocks, id: BlockId) {
        let Block { address, size, list, .. } = blocks[id];
        let home = self.homes.get_mut(&list.cache).expect("a block's stream has a home range");
        home.in_blocks -= size;
        let Some(Stitched { view, anchor }) = self.stitched.remove(&id) else {
            home.pages.remove_user(home.pages.under(address, size));
            return blocks.free(id);
        };
        home.pages.take_back(&view.pages);
        self.views.keep(list.cache, view);
        anchor.into_iter().for_each(|anchor| blocks.free(anchor));
    }

    pub(super) fn release_cache(&mut self, blocks: &mut Blocks) {
        self.views.release_kept(blocks);
        for (&cache, home) in &mut self.homes {
            if !blocks.is_kept(cache) {
                home.pages.release_idle(blocks);
            }
        }
    }

    /// The held bytes that are in no block.
    pub(super) fn unused(&self, blocks: &Blocks) -> Vec<Part> {
        let anchors = self.stitched.values().filter_map(|stitched| stitched.anchor);
        let mut parts = Vec::new();
        for Block { address, size, list, .. } in blocks.free_blocks().chain(anchors).map(|id| blocks[id]) {
            let pages = &self.homes[&list.cache].pages;
            for page in pages.under(address, size).take_while(|&page| page < pages.frontier()) {
                let (start, end) =
                    (pages.address(page).max(address), pages.address(page + 1).min(address + size));
                parts.extend(
                    pages
                        .kind_of_rest(page)
                        .map(|kind| (start, blocks.kind_in(list.cache, kind), end - start)),
                );
            }
        }
        parts
    }
}

/// Takes `size` bytes at an address inside a hole.
fn carve(blocks: &mut Blocks, hole: BlockId, address: u64, size: u64) -> BlockId {
    let offset = address - blocks[hole].address;
    let rest = if offset == 0 { hole } else { blocks.split(hole, offset) };
    blocks.convert(rest, size, State::Used)
}

impl Home {
    /// The first place in a hole that lies on no lent page. Each try starts where the last one ended.
    fn find_place(&self, hole: Block, size: u64) -> Option<u64> {
        let (pages, mut address) = (&self.pages, hole.address);
        let frontier = pages.address(pages.frontier());
        for _ in 0..if hole.after.is_some() { TRIES } else { usize::MAX } {
            if address + size > hole.address + hole.size {
                break;
            }
            if !pages.under(address, size).any(|page| pages.is_lent(page)) {
                return Some(address);
            }
            address = frontier.min(address + size);
        }
        None
    }

    /// Finds pages for a request at `address`, and makes those that it lacks.
    fn back(&mut self, blocks: &mut Blocks, address: u64, size: u64) -> Option<Backing> {
        let (under, frontier) = (self.pages.under(address, size), self.pages.frontier());
        if under.clone().all(|page| self.pages.is_backed(page)) {
            return Some(Backing::Home);
        }
        let needed = size.div_ceil(PAGE) as usize;
        let (mut own, mut borrowed) = (Vec::new(), Vec::new());
        for page in under {
            // A page that was given back is made again in place, so only new ground leads to stitching.
            if page >= frontier && borrowed.is_empty() && self.is_below_target() {
                let idle = std::iter::from_fn(|| self.pages.pop_idle());
                borrowed.extend(idle.take(needed.saturating_sub(own.len())));
            }
            if !borrowed.is_empty() && own.len() + borrowed.len() == needed {
                break;
            }
            if !self.pages.is_backed(page) && self.pages.back(blocks, page).is_none() {
                self.pages.take_back(&[own, borrowed].concat());
                return None;
            }
            if !self.pages.has_users(page) {
                // So that it is not also borrowed as an idle page.
                self.pages.lend(page);
                own.push(page);
            }
        }
        let at_home = own.len();
        Some(if borrowed.is_empty() {
            Backing::Home
        } else {
            Backing::Gathered { pages: [own, borrowed].concat(), at_home }
        })
    }

    fn is_below_target(&self) -> bool {
        self.peak_in_blocks * 100 < TARGET_PERCENT * (self.pages.held + PAGE)
    }
}
