//! Views: reservations in which pages are mapped a second time, one after another.
//!
//! ```text
//!  view   | run | run |  run  | run |        a run is whole pages that are neighbours at home
//!         |<- needed ->|                     the pages that its block touches
//!         |<------- len ----->|              the pages that it may still offer
//!         |<--------- mapped ------>|        more only while it is being cut, and less while it is built or asleep
//! ```
//!
//! | A view is | from | until |
//! |---|---|---|
//! | being built | [`Views::add`] | [`View::occupy`] |
//! | in use | [`View::occupy`] | [`Views::leave`] |
//! | kept | [`Views::leave`] | [`Views::take`], for another block |
//! | being cut | [`View::begin_cut`] | [`Views::end_cut`] or [`Views::remove`] |

use core::cell::Cell;
use core::ops::{Index, IndexMut};

use crate::placement::Zone;
use crate::streams::StreamPoint;
use crate::table::{Id, NIL, Table};
use crate::{Range, Refusal, TableSource};

pub(crate) type ViewId = u32;
const NO_VIEW: ViewId = ViewId::MAX;

/// Pages that are neighbours both at home and in a view.
#[derive(Clone, Copy)]
struct Run {
    offset: u64,
    home: Range,
}

pub(crate) struct View {
    /// As the backend gave it.
    reservation: Range,
    addr: u64,
    /// The bytes of its first page that come before its blocks.
    skipped: u64,
    /// This length and the next two are those of the diagram above.
    len: u64,
    needed: u64,
    mapped: u64,
    runs: Table<Run>,
    /// The first node of its region, while it has one, and the first of its block's pieces.
    node: Id,
    pieces: Id,
    /// The private zone whose graphs have captured it. They go on using it after its block is freed.
    captured_by: Option<Zone>,
    /// The work that may still reach the addresses beyond `needed`.
    last_work: Option<StreamPoint>,
    /// When it was made, on [`Views::clock`].
    made_at: u64,
    /// Which of its pieces was last found not to be free, and the node there. If that still holds, it saves a search.
    obstacle: Cell<(u32, Id)>,
    /// A slow path is removing mappings from it.
    is_being_cut: bool,
    /// If it is on a list: whether that of the captured views, and its neighbours there.
    list: Option<bool>,
    older: ViewId,
    newer: ViewId,
}

impl View {
    pub(crate) fn reservation(&self) -> Range {
        self.reservation
    }

    /// The address of its first page.
    pub(crate) fn addr(&self) -> u64 {
        self.addr
    }

    /// The address of its blocks.
    pub(crate) fn start(&self) -> u64 {
        self.addr + self.skipped
    }

    pub(crate) fn skipped(&self) -> u64 {
        self.skipped
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn needed(&self) -> u64 {
        self.needed
    }

    pub(crate) fn mapped(&self) -> u64 {
        self.mapped
    }

    pub(crate) fn node(&self) -> Id {
        self.node
    }

    pub(crate) fn pieces(&self) -> Id {
        self.pieces
    }

    pub(crate) fn captured_by(&self) -> Option<Zone> {
        self.captured_by
    }

    pub(crate) fn last_work(&self) -> Option<StreamPoint> {
        self.last_work
    }

    pub(crate) fn made_at(&self) -> u64 {
        self.made_at
    }

    pub(crate) fn obstacle(&self) -> &Cell<(u32, Id)> {
        &self.obstacle
    }

    pub(crate) fn is_being_cut(&self) -> bool {
        self.is_being_cut
    }

    /// Whether it is kept, with room for a block of `len` bytes in the private zone `owner`, or in none.
    #[inline]
    pub(crate) fn can_serve(&self, len: u64, owner: Option<Zone>) -> bool {
        self.needed == 0
            && self.captured_by == owner
            && self.len.min(self.mapped).saturating_sub(self.skipped) >= len
    }

    /// Gives it the first node of its region, or `NIL` as that goes. Returns the one that it had.
    pub(crate) fn replace_node(&mut self, node: Id) -> Id {
        core::mem::replace(&mut self.node, node)
    }

    /// Puts a block in it, whose first piece is `pieces`.
    pub(crate) fn occupy(&mut self, pieces: Id, captured_by: Option<Zone>) {
        (self.pieces, self.captured_by) = (pieces, captured_by);
    }

    /// Its block has given up memory, which `work` may still reach. The block was ordered after the view's last one, so
    /// that work replaces the earlier. Unless it `has_pieces` left, the block has ended.
    pub(crate) fn note_free(&mut self, work: Option<StreamPoint>, has_pieces: bool) {
        (self.last_work, self.pieces) = (work, if has_pieces { self.pieces } else { NIL });
    }

    /// From now on it offers at most `len` bytes. Returns how many are to stay mapped.
    pub(crate) fn begin_cut(&mut self, len: u64) -> u64 {
        (self.len, self.is_being_cut) = (self.len.min(len), true);
        self.len.min(self.mapped)
    }

    /// Whether it has addresses or mappings that no block needs.
    pub(crate) fn has_spare(&self) -> bool {
        self.needed == 0 || self.needed < self.mapped.max(self.len)
    }

    /// The addresses of its reservation that no block needs.
    fn spare_bytes(&self) -> u64 {
        self.reservation.len.saturating_sub(self.needed)
    }

    /// The home address of the byte at `offset`.
    pub(crate) fn home_of(&self, offset: u64) -> u64 {
        let run = self.runs.get(self.runs.partition_point(|run| run.offset + run.home.len <= offset));
        run.map_or(0, |run| run.home.addr + (offset - run.offset))
    }

    /// The home addresses of a block of `len` bytes, in order.
    #[inline]
    pub(crate) fn pieces_for(&self, len: u64) -> impl Iterator<Item = Range> {
        self.homes(self.skipped, if len == 0 { 0 } else { self.skipped + len })
    }

    /// Those of the offsets from `start`, which is in the first run, up to `end`.
    #[inline]
    pub(super) fn homes(&self, start: u64, end: u64) -> impl Iterator<Item = Range> {
        self.runs.iter().take_while(move |run| run.offset < end).map(move |&Run { offset, home }| {
            Range::between(home.addr + start.saturating_sub(offset), home.addr + home.len.min(end - offset))
        })
    }

    /// The lowest offset at which it has, or is to have, one of `pages`.
    fn offset_of(&self, pages: Range) -> Option<u64> {
        let run = self.runs.iter().find(|run| run.home.addr < pages.end() && pages.addr < run.home.end())?;
        Some(run.offset + pages.addr.saturating_sub(run.home.addr))
            .filter(|&offset| offset < self.len.max(self.mapped))
    }
}

#[derive(Clone, Copy)]
struct List {
    oldest: ViewId,
    newest: ViewId,
    len: usize,
    spare_bytes: u64,
}

pub(crate) struct Views {
    records: Table<Option<View>>,
    vacant: Table<ViewId>,
    /// The views that [have spare](View::has_spare), in the order in which blocks left them: the public ones, and the
    /// captured ones. Views that their blocks fill are left out, so that no search grows with the number of live blocks.
    lists: [List; 2],
    /// Stands in for a view that is gone, since no panic may be linked into firmware.
    none: View,
    clock: u64,
    run_bytes: u64,
    mapped_bytes: u64,
    stitched_bytes: u64,
}

impl Views {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self {
            records: Table::new(source),
            vacant: Table::new(source),
            lists: [List { oldest: NO_VIEW, newest: NO_VIEW, len: 0, spare_bytes: 0 }; 2],
            none: Self::blank(Table::new(source)),
            clock: 0,
            run_bytes: 0,
            mapped_bytes: 0,
            stitched_bytes: 0,
        }
    }

    const fn blank(runs: Table<Run>) -> View {
        View {
            reservation: Range::new(0, 0),
            addr: 0,
            skipped: 0,
            len: 0,
            needed: 0,
            mapped: 0,
            runs,
            node: NIL,
            pieces: NIL,
            captured_by: None,
            last_work: None,
            made_at: 0,

            obstacle: Cell::new((0, NIL)),
            is_being_cut: false,
            list: None,
            older: NO_VIEW,
            newer: NO_VIEW,
        }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.records.bytes() + self.vacant.bytes() + self.run_bytes
    }

    pub(super) fn count(&self) -> usize {
        self.records.len() - self.vacant.len()
    }

    pub(super) fn mapped_bytes(&self) -> u64 {
        self.mapped_bytes
    }

    pub(super) fn stitched_bytes(&self) -> u64 {
        self.stitched_bytes
    }

    /// Records a view at `addr` of the pages `homes`, with nothing mapped yet and all of it needed. Its blocks begin at the
    /// byte whose home is `first`.
    pub(crate) fn add(
        &mut self,
        reservation: Range,
        addr: u64,
        first: u64,
        homes: impl Iterator<Item = Range> + Clone,
    ) -> Result<ViewId, Refusal> {
        let (mut runs, mut len) = (Table::new(self.records.source()), 0);
        runs.reserve_exact(homes.clone().count())?;
        for home in homes {
            runs.push(Run { offset: len, home })?;
            len += home.len;
        }
        if self.vacant.is_empty() {
            // With this much room, dropping a view cannot fail.
            let count = self.records.len() + 1;
            self.vacant.reserve(count)?;
            self.records.push(None)?;
            self.vacant.push(count as ViewId - 1)?;
        }
        let id = self.vacant.remove(self.vacant.len() - 1).ok_or(Refusal::TablesFull)?;
        (self.clock, self.run_bytes) = (self.clock + 1, self.run_bytes + runs.bytes());
        let skipped = runs.first().map_or(0, |run| first - run.home.addr);
        let view =
            View { reservation, addr, skipped, len, needed: len, made_at: self.clock, ..Self::blank(runs) };
        self.records.get_mut(id as usize).map(|record| record.insert(view));
        Ok(id)
    }

    /// Forgets a view whose reservation has gone back.
    pub(crate) fn remove(&mut self, id: ViewId) {
        self.unlist(id);
        if let Some(view) = self.records.get_mut(id as usize).and_then(Option::take) {
            self.run_bytes -= view.runs.bytes();
            let _ = self.vacant.push(id);
        }
    }

    /// From now on its block, if it still has one, needs only the first `needed` bytes of a view.
    pub(crate) fn leave(&mut self, id: ViewId, needed: u64) {
        self.unlist(id);
        self[id].needed = needed;
        if self[id].has_spare() {
            let (captured, spare) = (self[id].captured_by.is_some(), self[id].spare_bytes());
            let list = &mut self.lists[usize::from(captured)];
            let older = core::mem::replace(&mut list.newest, id);
            (list.len, list.spare_bytes) = (list.len + 1, list.spare_bytes + spare);
            if older == NO_VIEW {
                list.oldest = id
            } else {
                self[older].newer = id
            }
            let view = &mut self[id];
            (view.list, view.older, view.newer) = (Some(captured), older, NO_VIEW);
        }
    }

    /// Sets the first `needed` bytes of a kept view aside for a block.
    pub(crate) fn take(&mut self, id: ViewId, needed: u64) {
        let before = self[id].spare_bytes();
        self[id].needed = needed;
        if let Some(captured) = self[id].list {
            let (after, list) = (self[id].spare_bytes(), &mut self.lists[usize::from(captured)]);
            list.spare_bytes = list.spare_bytes - before + after;
        }
        self.unlist_if_full(id);
    }

    fn unlist_if_full(&mut self, id: ViewId) {
        if !self[id].has_spare() {
            self.unlist(id);
        }
    }

    fn unlist(&mut self, id: ViewId) {
        let (older, newer, spare) = (self[id].older, self[id].newer, self[id].spare_bytes());
        let Some(captured) = self[id].list.take() else { return };
        let list = &mut self.lists[usize::from(captured)];
        let (oldest, newest) = (
            if older == NO_VIEW { newer } else { list.oldest },
            if newer == NO_VIEW { older } else { list.newest },
        );
        *list = List { oldest, newest, len: list.len - 1, spare_bytes: list.spare_bytes - spare };
        if older != NO_VIEW {
            self[older].newer = newer;
        }
        if newer != NO_VIEW {
            self[newer].older = older;
        }
    }

    /// A cut is over, and has left the view in place. If it `has_failed`, the view goes to the back, so that the others can
    /// still be given up.
    pub(crate) fn end_cut(&mut self, id: ViewId, has_failed: bool) {
        self[id].is_being_cut = false;
        if has_failed {
            self.leave(id, self[id].needed);
        }
        self.unlist_if_full(id);
    }

    /// The graphs of `zone` will never run again, so its views can serve anybody.
    pub(crate) fn release_zone(&mut self, zone: Zone) {
        let mut from = 0;
        while let Some(id) = self.next(from) {
            if self[id].captured_by.take_if(|owner| *owner == zone).is_some() {
                self.leave(id, self[id].needed);
            }
            from = id + 1;
        }
    }

    /// While nothing is mapped: gives up what neither a block nor a graph needs.
    pub(crate) fn shorten_to_needed(&mut self) {
        let mut id = self.lists[0].oldest;
        while id != NO_VIEW {
            let view = &mut self[id];
            let newer = view.newer;
            view.len = view.len.min(view.needed);
            self.unlist_if_full(core::mem::replace(&mut id, newer));
        }
    }

    /// The backend has added or removed mappings, so that the first `mapped` bytes of a view are left.
    pub(crate) fn set_mapped(&mut self, id: ViewId, mapped: u64) {
        let before = core::mem::replace(&mut self[id].mapped, mapped);
        self.mapped_bytes = self.mapped_bytes + mapped - before;
        self.stitched_bytes += mapped.saturating_sub(before);
    }

    /// The views that have addresses or mappings that no block needs: those of graphs, or the others.
    #[inline]
    pub(crate) fn newest_first(&self, captured: bool) -> impl Iterator<Item = (ViewId, &View)> {
        self.follow(self.lists[usize::from(captured)].newest, |view| view.older)
    }

    /// The views, whole or in part, that are kept only for later requests, from that which was used least recently.
    pub(crate) fn kept(&self) -> impl Iterator<Item = (ViewId, &View)> {
        self.follow(self.lists[0].oldest, |view| view.newer)
    }

    pub(crate) fn kept_count(&self) -> usize {
        self.lists[0].len
    }

    /// Their addresses that no block needs.
    pub(crate) fn kept_bytes(&self) -> u64 {
        self.lists[0].spare_bytes
    }

    #[inline]
    fn follow(&self, first: ViewId, next: fn(&View) -> ViewId) -> impl Iterator<Item = (ViewId, &View)> {
        let entry = move |id| (id != NO_VIEW).then(|| (id, &self[id]));
        core::iter::successors(entry(first), move |(_, view)| entry(next(view)))
    }

    /// A view that maps one of the idle `pages`, and the offset of the first there.
    pub(crate) fn over(&self, pages: Range) -> Option<(ViewId, u64)> {
        self.kept().chain(self.newest_first(true)).find_map(|(id, view)| Some((id, view.offset_of(pages)?)))
    }

    /// The first view whose id is `from` or more.
    pub(crate) fn next(&self, from: ViewId) -> Option<ViewId> {
        (from..self.records.len() as ViewId)
            .find(|&id| matches!(self.records.get(id as usize), Some(Some(_))))
    }

    /// The home addresses of all that the views map, in order. They can overlap.
    pub(crate) fn sorted_homes(&self) -> Result<Table<Range>, Refusal> {
        let mut homes = Table::new(self.records.source());
        self.iter().flat_map(|view| view.homes(0, view.len)).try_for_each(|home| homes.push(home))?;
        homes.get_mut(..).unwrap_or_default().sort_unstable_by_key(|home| home.addr);
        // Each takes in those before it, so that the ends are in order too.
        let mut end = 0;
        for home in homes.iter_mut() {
            end = end.max(home.end());
            *home = Range::between(home.addr, end);
        }
        Ok(homes)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &View> {
        self.records.iter().flatten()
    }

    pub(super) fn lists_all_spare(&self) -> bool {
        let listed = self.kept().chain(self.newest_first(true)).filter(|(_, view)| view.has_spare());
        self.iter().filter(|view| view.has_spare()).count() == listed.count()
            && self.kept().count() == self.kept_count()
            && self.kept().map(|(_, view)| view.spare_bytes()).sum::<u64>() == self.kept_bytes()
    }
}

impl Index<ViewId> for Views {
    type Output = View;

    #[inline]
    fn index(&self, id: ViewId) -> &View {
        let view = self.records.get(id as usize).and_then(Option::as_ref);
        debug_assert!(view.is_some(), "the view is gone");
        view.unwrap_or(&self.none)
    }
}

impl IndexMut<ViewId> for Views {
    #[inline]
    fn index_mut(&mut self, id: ViewId) -> &mut View {
        let view = self.records.get_mut(id as usize).and_then(Option::as_mut);
        debug_assert!(view.is_some(), "the view is gone");
        view.unwrap_or(&mut self.none)
    }
}
