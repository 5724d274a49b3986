//! Physical memory: which pages a pool holds, where they are, which of them are idle, and their views.
//!
//! Only this module changes the held and idle bytes, and it keeps the budget in step with them. It also finds every
//! page boundary, so that placing, moving and trimming do not depend on pages having one length.
//!
//! A page gains or loses its memory only while a slow path has claimed all of its addresses. So a page that is not
//! backed lies wholly inside one hole or one claim.
#![forbid(unsafe_code)]

mod lengths;
mod page_map;
mod views;

use lock_api::RawMutex;

use self::lengths::{MOST_UNITS, PageLengths};
use self::page_map::PageMap;
pub(crate) use self::views::{View, ViewId, Views};
use crate::budget::{Budgets, Charge};
use crate::error::{Corruption, require};
use crate::placement::{NodeData, Space};
use crate::table::{Id, Table};
use crate::{MemoryKind, Range, Refusal, Stats, TableSource};

/// The frees for which the idle bytes are kept up after they were wanted.
const IDLE_LEASE: u32 = 256;
/// With more nodes than this they are always kept up, so that counting them takes bounded time.
pub(crate) const MOST_NODES_RECOUNTED: usize = 1 << 14;

/// Physical memory that the backend maps, moves and unmaps whole: one or more *units* of the pool's page size. It is
/// known by its home, the addresses at which holes and blocks count it.
#[derive(Clone, Copy)]
pub(crate) struct Page {
    pub(crate) home: Range,
}

/// The memory of one fixed range, segment or reservation.
pub(crate) struct RegionMemory {
    /// The addresses that blocks can have.
    pub(crate) usable: Range,
    /// The region exactly as the backend gave it.
    backend_range: Range,
    is_paged: bool,
    /// The pages that are backed, or will be again on resuming. Empty unless the pool is paged.
    backed: PageMap,
    /// From a suspend to the end of the resume, the pages that really are.
    resident: Option<PageMap>,
    /// Of the pages that are backed.
    lengths: PageLengths,
}

impl RegionMemory {
    pub(crate) fn backend_range(&self) -> Range {
        self.backend_range
    }

    /// Before the region is [adopted](Pages::adopt): `page` has turned out to be mapped.
    pub(crate) fn note_found(&mut self, page: Range) {
        self.backed.set(page, true);
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        let pages = self.resident.as_ref().unwrap_or(&self.backed);
        if self.is_paged { pages.bytes(self.usable, true) } else { self.backend_range.len }
    }

    /// The longest stretches of `range` that are backed. None, unless it lies in this region.
    pub(crate) fn backed_parts(&self, range: Range) -> impl Iterator<Item = Range> {
        let range = Some(range).filter(|&range| self.usable.covers(range));
        let runs =
            range.filter(|_| self.is_paged).into_iter().flat_map(|range| self.backed.runs(range, true));
        runs.chain(range.filter(|_| !self.is_paged))
    }
}

/// Which pages [`Pages::next_run`] looks for. They differ only from a suspend to the end of the resume.
#[derive(Clone, Copy)]
pub(crate) enum Residence {
    /// Those that have memory now.
    Resident,
    /// Those that are backed and not resident.
    Absent,
}

pub(crate) struct Pages {
    kind: MemoryKind,
    page_size: u64,
    /// In address order.
    regions: Table<RegionMemory>,
    pub(crate) views: Views,
    /// The homes of the pages that have been exported, in address order.
    exported: Table<u64>,
    /// Once a page of several units has been mapped: the index of a region that is likely to have some.
    long_pages_in: Option<usize>,
    held: u64,
    peak_held: u64,
    taken_bytes: u64,
    pages_taken: u64,
    pages_returned: u64,
    /// The part of `held` that has no address, since the backend unmapped it and could not give it back.
    stranded: u64,
    /// Kept up only for this many more changes to holes, and then counted afresh when it is next wanted.
    idle: u64,
    idle_lease: u32,
    moves: u64,
    moved_bytes: u64,
    map_bytes: u64,
}

impl Pages {
    pub(crate) const fn new(kind: MemoryKind, page_size: u64, source: &'static dyn TableSource) -> Self {
        let regions = Table::new(source);
        Self {
            kind,
            page_size,
            regions,
            views: Views::new(source),
            exported: Table::new(source),
            long_pages_in: None,
            held: 0,
            peak_held: 0,
            taken_bytes: 0,
            pages_taken: 0,
            pages_returned: 0,
            stranded: 0,
            idle: 0,
            idle_lease: 0,
            moves: 0,
            moved_bytes: 0,
            map_bytes: 0,
        }
    }

    pub(crate) fn is_paged(&self) -> bool {
        self.kind == MemoryKind::Pages
    }

    pub(crate) fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    pub(crate) fn held_bytes(&self) -> u64 {
        self.held
    }

    /// The idle bytes, if they are being kept up. Most calls never ask, so they need not find page boundaries.
    #[inline(always)]
    pub(crate) fn idle_bytes(&self) -> Option<u64> {
        (self.idle_lease > 0).then_some(self.idle)
    }

    /// The idle bytes of these `holes`.
    pub(crate) fn count_idle(&self, space: &Space<impl NodeData>, holes: impl Iterator<Item = Id>) -> u64 {
        let idle = |hole: Id| self.idle_under(space, hole, space.nodes[hole].range(), false);
        holes.map(idle).sum()
    }

    /// Keeps the idle bytes up for a while, after counting those of `holes` if need be, and returns them.
    #[inline]
    pub(crate) fn watch_idle<I: Iterator<Item = Id>>(
        &mut self,
        space: &Space<impl NodeData>,
        holes: impl FnOnce() -> I,
    ) -> u64 {
        self.idle = self.idle_bytes().unwrap_or_else(|| self.count_idle(space, holes()));
        self.idle_lease = IDLE_LEASE;
        self.idle
    }

    /// `stats`, with the other figures of physical memory filled in and this module's tables added.
    pub(crate) fn complete(&self, stats: Stats) -> Stats {
        Stats {
            held_bytes: self.held,
            peak_held_bytes: self.peak_held,
            taken_bytes: self.taken_bytes,
            pages_taken: self.pages_taken,
            pages_returned: self.pages_returned,
            // A suspended pool holds nothing.
            idle_bytes: stats.idle_bytes.min(self.held),
            moves: self.moves,
            moved_bytes: self.moved_bytes,
            stitched_bytes: self.views.stitched_bytes(),
            view_bytes: self.views.mapped_bytes(),
            regions: (self.regions.len() + self.views.count()) as u64,
            table_bytes: stats.table_bytes
                + self.regions.bytes()
                + self.exported.bytes()
                + self.map_bytes
                + self.views.table_bytes(),
            ..stats
        }
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak_held = self.held;
    }

    /// Makes the record of a region that the backend has given, and room for it.
    pub(crate) fn prepare_region(&mut self, backend_range: Range) -> Result<RegionMemory, Refusal> {
        let pages =
            if self.is_paged() { backend_range.shrink_to(self.page_size) } else { Some(Range::default()) };
        let pages = pages.ok_or(Refusal::BadRange(backend_range))?;
        let backed = PageMap::new(pages, self.page_size, self.regions.source())?;
        self.regions.reserve(self.regions.len() + 1)?;
        let usable = if self.is_paged() { pages } else { backend_range };
        let lengths = PageLengths::new(usable.addr, self.page_size, self.regions.source());
        Ok(RegionMemory { usable, backend_range, is_paged: self.is_paged(), backed, resident: None, lengths })
    }

    /// Takes a region in, and with it the `charge` for its memory: none, if it is a reservation.
    pub(crate) fn add_region(&mut self, region: RegionMemory, charge: &mut Charge<'_, impl RawMutex>) {
        self.map_bytes += region.backed.table_bytes();
        self.pages_taken += u64::from(!self.is_paged());
        self.hold(charge.bytes(), charge);
        // `prepare_region` made room.
        let _ = self.regions.insert(self.regions_below(region.usable.addr), region);
    }

    /// Takes in all the `regions` of a pool that has none, in address order, with the `charge` for the memory in them.
    pub(crate) fn adopt(&mut self, regions: Table<RegionMemory>, charge: &mut Charge<'_, impl RawMutex>) {
        self.map_bytes += regions.iter().map(|region| region.backed.table_bytes()).sum::<u64>();
        self.pages_taken +=
            if self.is_paged() { charge.bytes() / self.page_size } else { regions.len() as u64 };
        self.hold(charge.bytes(), charge);
        self.regions = regions;
    }

    /// Forgets the region around `addr`. Returns its backend range, and the charge to drop once that has gone back.
    pub(crate) fn remove_region<'a, L: RawMutex>(
        &mut self,
        addr: u64,
        budget: Budgets<'a, L>,
    ) -> Option<(Range, Charge<'a, L>)> {
        let region = self.regions.remove(self.regions_below(addr))?;
        self.map_bytes -= region.backed.table_bytes() + region.lengths.table_bytes();
        self.pages_returned += u64::from(!self.is_paged());
        let held = if self.is_paged() { 0 } else { region.backend_range.len };
        Some((region.backend_range, self.give_up(held, budget)))
    }

    /// The highest region, as the backend gave it.
    pub(crate) fn last_region(&self) -> Option<Range> {
        self.regions.last().map(|region| region.backend_range)
    }

    /// The longest that a page can be.
    pub(crate) fn longest_page(&self) -> u64 {
        self.page_size.saturating_mul(MOST_UNITS)
    }

    /// Makes room for the record of a page that is about to be mapped.
    pub(crate) fn prepare_page(&mut self, page: Page) -> Result<(), Refusal> {
        let index = self.regions_below(page.home.addr);
        let region = self.regions.get_mut(index).filter(|_| page.home.len > self.page_size);
        let Some(RegionMemory { lengths, .. }) = region else { return Ok(()) };
        let (before, reserved) = (lengths.table_bytes(), lengths.reserve(page.home));
        self.map_bytes += lengths.table_bytes() - before;
        self.long_pages_in = Some(index);
        reserved
    }

    /// Like [`mapped`](Self::mapped), for one page of any length. Needs [`prepare_page`](Self::prepare_page) first.
    pub(crate) fn mapped_page(&mut self, page: Page, charge: Charge<'_, impl RawMutex>) {
        let index = self.regions_below(page.home.addr);
        self.regions.get_mut(index).into_iter().for_each(|region| region.lengths.set(page.home));
        self.mapped(page.home, charge);
    }

    /// The backend has put memory behind `pages`, which are paid for out of `charge`.
    pub(crate) fn mapped(&mut self, pages: Range, mut charge: Charge<'_, impl RawMutex>) {
        self.set_resident(pages, true);
        self.pages_taken += self.count(pages);
        self.hold(pages.len, &mut charge);
    }

    /// The backend has taken the memory from behind `pages`.
    pub(crate) fn unmapped(&mut self, pages: Range, budget: Budgets<'_, impl RawMutex>) {
        self.set_resident(pages, false);
        self.pages_returned += self.count(pages);
        self.forget_exports(pages);
        if self.region_at(pages.addr).is_some_and(|region| region.resident.is_none()) {
            self.forget(pages);
        }
        drop(self.give_up(pages.len, budget));
    }

    /// The backend has `bytes` in all that it could not give back.
    pub(crate) fn set_stranded(&mut self, bytes: u64, budget: Budgets<'_, impl RawMutex>) {
        let before = core::mem::replace(&mut self.stranded, bytes);
        drop(self.give_up(before.saturating_sub(bytes), budget));
        self.held += bytes.saturating_sub(before);
        budget.overdraw(bytes.saturating_sub(before));
    }

    pub(crate) fn stranded_bytes(&self) -> u64 {
        self.stranded
    }

    /// The backend has moved `page` to a new home at `to`.
    pub(crate) fn moved(&mut self, page: Page, to: u64) {
        self.set_resident(page.home, false);
        self.set_resident(Range::new(to, page.home.len), true);
        self.count_moves(page.home);
        if self.forget_exports(page.home) {
            // The list has just got shorter, so it has room.
            let _ = self.note_export(Range::new(to, page.home.len));
        }
    }

    /// The pages that `range` touches have been exported.
    pub(crate) fn note_export(&mut self, range: Range) -> Result<(), Refusal> {
        let mut addr = range.addr;
        while self.is_paged() && addr < range.end() {
            let page = self.page_at(addr).home;
            if let Err(index) = self.exported.binary_search(&page.addr) {
                self.exported.insert(index, page.addr)?;
            }
            addr = page.end();
        }
        Ok(())
    }

    pub(crate) fn has_exported(&self) -> bool {
        !self.exported.is_empty()
    }

    pub(crate) fn is_exported(&self, home: u64) -> bool {
        self.exported.binary_search(&home).is_ok()
    }

    /// Returns whether any of `pages` had been exported.
    fn forget_exports(&mut self, pages: Range) -> bool {
        let [first, end] =
            [pages.addr, pages.end()].map(|addr| self.exported.partition_point(|&home| home < addr));
        (first..end).rev().for_each(|index| _ = self.exported.remove(index));
        first < end
    }

    /// Counts `pages` as moved, for a backend that unmaps them and maps others instead.
    pub(crate) fn count_moves(&mut self, pages: Range) {
        self.moves += pages.len / self.page_size;
        self.moved_bytes += pages.len;
    }

    /// From now on `mapped` and `unmapped` change only what is resident, and what is backed is remembered.
    pub(crate) fn begin_suspension(&mut self) -> Result<(), Refusal> {
        self.regions
            .iter_mut()
            .try_for_each(|region| region.backed.try_clone().map(|map| region.resident = Some(map)))
    }

    pub(crate) fn end_suspension(&mut self) {
        self.regions.iter_mut().for_each(|region| region.resident = None);
    }

    /// These pages, which have no memory, will not come back.
    pub(crate) fn forget(&mut self, pages: Range) {
        let index = self.regions_below(pages.addr);
        if let Some(region) = self.regions.get_mut(index) {
            region.backed.set(pages, false);
            region.lengths.clear(pages);
        }
    }

    /// Makes each unit of `pages` a page of its own. They must have no memory, and lie in no view.
    pub(crate) fn split(&mut self, pages: Range) {
        let index = self.regions_below(pages.addr);
        self.regions.get_mut(index).into_iter().for_each(|region| region.lengths.clear(pages));
        self.idle_lease = 0;
    }

    /// Makes one page of such units.
    pub(crate) fn join(&mut self, page: Page) -> Result<(), Refusal> {
        self.prepare_page(page)?;
        let index = self.regions_below(page.home.addr);
        self.regions.get_mut(index).into_iter().for_each(|region| region.lengths.set(page.home));
        Ok(())
    }

    /// The first run of backed pages at or above `from` that no view has.
    pub(crate) fn next_run_outside_views(&self, homes: &Table<Range>, mut from: u64) -> Option<Range> {
        loop {
            let start = self.next_backed(from)?;
            let home = homes.get(homes.partition_point(|home| home.end() <= start.addr));
            match home {
                Some(home) if home.addr <= start.addr => from = home.end(),
                _ => {
                    let end = home.map_or(start.end(), |home| home.addr.min(start.end()));
                    return self.runs(Range::between(start.addr, end), true).next();
                }
            }
        }
    }

    /// From the first backed unit at or above `from` to the end of its region. It does not look for the end of the run.
    fn next_backed(&self, from: u64) -> Option<Range> {
        self.regions.iter().skip(self.regions_below(from)).filter(|_| self.is_paged()).find_map(|region| {
            let ahead = Range::between(from.max(region.usable.addr), region.usable.end());
            let is_gap = ahead.len > 0 && self.missing(Range::new(ahead.addr, 1)) > 0;
            let start = if is_gap { region.backed.runs(ahead, false).next()?.end() } else { ahead.addr };
            Some(Range::between(start, ahead.end())).filter(|rest| rest.len > 0)
        })
    }

    /// The usable addresses of each region that is not a view.
    pub(crate) fn usable_regions(&self) -> impl Iterator<Item = Range> {
        self.regions.iter().map(|region| region.usable)
    }

    /// The same regions, as the backend gave them.
    pub(crate) fn backend_ranges(&self) -> impl Iterator<Item = Range> {
        self.regions.iter().map(RegionMemory::backend_range)
    }

    /// The first run of such pages at or above `from`.
    pub(crate) fn next_run(&self, from: u64, wanted: Residence) -> Option<Range> {
        self.regions.iter().skip(self.regions_below(from)).filter(|_| self.is_paged()).find_map(|region| {
            let (backed, resident) = (&region.backed, region.resident.as_ref());
            let ahead = Range::between(from.max(region.usable.addr), region.usable.end());
            match wanted {
                Residence::Resident => resident.unwrap_or(backed).runs(ahead, true).next(),
                Residence::Absent => {
                    backed.runs(ahead, true).find_map(|run| resident?.runs(run, false).next())
                }
            }
        })
    }

    /// The page around `addr`, or the unit there if it is not backed.
    pub(crate) fn page_at(&self, addr: u64) -> Page {
        let unit = addr & !(self.page_size - 1);
        let (start, end) = self.lengths_at(addr).map_or((unit, unit + self.page_size), |of| of.around(unit));
        Page { home: Range::between(start, end) }
    }

    /// The pages that `range` touches.
    pub(crate) fn pages_around(&self, range: Range) -> Range {
        Range::between(self.page_at(range.addr).home.addr, self.page_at(range.end() - 1).home.end())
    }

    /// The page that `view` maps at `offset`, and the offset of its start.
    pub(crate) fn page_in(&self, view: ViewId, offset: u64) -> (Page, u64) {
        let home = self.views[view].home_of(offset);
        let page = self.page_at(home);
        (page, offset - (home - page.home.addr))
    }

    /// How much of `view` is in the pages that a block of `len` bytes touches.
    pub(crate) fn pages_of(&self, view: ViewId, len: u64) -> u64 {
        len.checked_sub(1)
            .map(|last| self.page_in(view, self.views[view].skipped() + last))
            .map_or(0, |(page, start)| start + page.home.len)
    }

    /// The bytes of the pages that `range` touches and that are not backed.
    pub(crate) fn missing(&self, range: Range) -> u64 {
        self.map_at(range.addr).map_or(0, |map| map.bytes(range, false))
    }

    /// Whether all of `range` has memory now, even in a pool that is suspended.
    pub(crate) fn is_resident(&self, range: Range) -> bool {
        let map = self.region_at(range.addr).map(|region| region.resident.as_ref().unwrap_or(&region.backed));
        map.is_none_or(|map| map.bytes(range, false) == 0)
    }

    /// The longest stretches of `range` that are `backed`, or that are not. None, unless the pool is paged.
    pub(crate) fn runs(&self, range: Range, backed: bool) -> impl Iterator<Item = Range> {
        self.map_at(range.addr).into_iter().flat_map(move |map| map.runs(range, backed))
    }

    /// How many bytes from the start of `range` are backed.
    pub(crate) fn backed_prefix(&self, range: Range) -> u64 {
        self.map_at(range.addr).map_or(range.len, |map| map.seek(range, false) - range.addr)
    }

    pub(crate) fn whole_pages(&self, range: Range) -> Option<Range> {
        Some(self.pages_under(range, range)).filter(|pages| pages.len > 0)
    }

    /// The highest pages of `run` that have `bytes` between them, or all of it.
    pub(crate) fn last_pages(&self, run: Range, bytes: u64) -> Range {
        Range::between(
            self.page_at(run.end().saturating_sub(bytes.max(1)).max(run.addr)).home.addr,
            run.end(),
        )
    }

    /// `range`, widened at each end to the page there if that is not backed.
    pub(crate) fn widen_over_gaps(&self, range: Range) -> Range {
        let pages = range.widen_to(self.page_size).unwrap_or(range);
        let is_gap = |addr| self.missing(Range::new(addr, 1)) > 0;
        let start = if is_gap(range.addr) { pages.addr } else { range.addr };
        Range::between(start, if is_gap(range.end() - 1) { pages.end() } else { range.end() })
    }

    /// `range`, with as many of the unbacked units after it, up to `end`, as make its last gap `least` bytes long.
    pub(crate) fn run_on(&self, range: Range, least: u64, end: u64) -> Range {
        let Some(gap) = self.runs(range, false).last().filter(|gap| gap.end() == range.end()) else {
            return range;
        };
        let wanted =
            Range::between(gap.addr, (gap.addr + least.max(gap.len)).min(end & !(self.page_size - 1)));
        Range::between(range.addr, self.runs(wanted, false).next().unwrap_or(gap).end())
    }

    /// The whole pages of `hole` that `part` of it touches.
    #[inline(always)]
    pub(crate) fn pages_under(&self, hole: Range, part: Range) -> Range {
        // Reservations are whole pages, so nothing overflows.
        let mask = self.page_size - 1;
        let start = part.addr.max(hole.addr + mask) & !mask;
        let units = Range::between(start, (part.addr + part.len + mask).min(hole.addr + hole.len) & !mask);
        if units.len == 0 || self.long_pages_in.is_none() {
            units
        } else {
            self.long_pages_under(hole, units)
        }
    }

    /// The whole pages of `hole` that these `units` of it touch.
    #[inline(always)]
    fn long_pages_under(&self, hole: Range, units: Range) -> Range {
        let Some(lengths) = self.lengths_at(units.addr) else { return units };
        let (first, last) =
            (lengths.around(units.addr), lengths.around(units.addr + units.len - self.page_size));
        let start = if first.0 >= hole.addr { first.0 } else { first.1 };
        Range::between(start, if last.1 <= hole.addr + hole.len { last.1 } else { last.0 })
    }

    /// The bytes of `hole` that are idle only because `part` of it is free. If the caller knows that part to be
    /// `backed`, no page record is read.
    #[inline(always)]
    pub(crate) fn idle_under(
        &self,
        space: &Space<impl NodeData>,
        hole: Id,
        part: Range,
        backed: bool,
    ) -> u64 {
        let range = space.nodes[hole].range();
        match self.kind {
            MemoryKind::Pages if backed => self.pages_under(range, part).len,
            MemoryKind::Pages => {
                self.map_at(range.addr).map_or(0, |map| map.bytes(self.pages_under(range, part), true))
            }
            MemoryKind::Segments if space.fills_region(hole) => range.len,
            _ => 0,
        }
    }

    /// `part` has just joined `hole`, while the idle bytes are kept up.
    #[inline(always)]
    pub(crate) fn add_idle(&mut self, space: &Space<impl NodeData>, hole: Id, part: Range, backed: bool) {
        self.idle += self.idle_under(space, hole, part, backed);
        self.idle_lease -= u32::from(space.nodes.len() <= MOST_NODES_RECOUNTED);
    }

    /// `part` is about to be cut from `hole`, likewise.
    #[inline(always)]
    pub(crate) fn remove_idle(&mut self, space: &Space<impl NodeData>, hole: Id, part: Range, backed: bool) {
        self.idle -= self.idle_under(space, hole, part, backed);
    }

    pub(crate) fn check(&self) -> Result<(), Corruption> {
        let held = self.regions.iter().map(RegionMemory::held_bytes);
        require(self.held - self.stranded == held.sum(), "held bytes add up")?;
        let views = &self.views;
        require(views.mapped_bytes() == views.iter().map(View::mapped).sum(), "mapped views add up")?;
        require(views.lists_all_spare(), "every view that no block fills is listed")?;
        let is_whole = |home: Range| self.missing(home) == 0 && self.whole_pages(home) == Some(home);
        let mut homes = views.iter().flat_map(|view| view.homes(0, view.len().max(view.mapped())));
        require(homes.all(is_whole), "a view has only whole pages that are backed")
    }

    /// How many pages make up `pages`.
    pub(crate) fn count(&self, pages: Range) -> u64 {
        if self.long_pages_in.is_none() {
            return pages.len / self.page_size;
        }
        let starts = core::iter::successors(Some(pages.addr), |&addr| Some(self.page_at(addr).home.end()));
        starts.take_while(|&addr| addr < pages.end()).count() as u64
    }

    fn hold(&mut self, bytes: u64, charge: &mut Charge<'_, impl RawMutex>) {
        charge.keep(bytes);
        self.held += bytes;
        self.taken_bytes = self.taken_bytes.wrapping_add(bytes);
        self.peak_held = self.peak_held.max(self.held);
    }

    fn give_up<'a, L: RawMutex>(&mut self, bytes: u64, budget: Budgets<'a, L>) -> Charge<'a, L> {
        self.held -= bytes;
        budget.take_charge(bytes)
    }

    /// How many regions end at or below `addr`, which is the index of the one around it.
    fn regions_below(&self, addr: u64) -> usize {
        self.regions.partition_point(|region| region.usable.end() <= addr)
    }

    #[inline(never)]
    fn region_at(&self, addr: u64) -> Option<&RegionMemory> {
        let region = self.is_paged().then(|| self.regions.get(self.regions_below(addr)))??;
        region.usable.contains(addr).then_some(region)
    }

    fn map_at(&self, addr: u64) -> Option<&PageMap> {
        self.region_at(addr).map(|region| &region.backed)
    }

    /// `None` where all pages are one unit long.
    #[inline(always)]
    fn lengths_at(&self, addr: u64) -> Option<&PageLengths> {
        let likely = self.regions.get(self.long_pages_in?).filter(|region| region.usable.contains(addr));
        likely.or_else(|| self.region_at(addr)).map(|region| &region.lengths)
    }

    fn set_resident(&mut self, pages: Range, present: bool) {
        let index = self.regions_below(pages.addr);
        if let Some(region) = self.regions.get_mut(index) {
            region.resident.as_mut().unwrap_or(&mut region.backed).set(pages, present);
        }
    }
}
