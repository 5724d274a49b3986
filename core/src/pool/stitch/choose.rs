//! Choosing the pieces of a stitched block: those of a kept view, or idle pages for a new one.

use core::cmp::Reverse;

use crate::pages::{View, ViewId};
use crate::placement::{Node, Space, Zone};
use crate::pool::slow::ResolvedRequest;
use crate::pool::slow::policy::{MOST_VIEWS_SEARCHED, Policy};
use crate::pool::state::{Chosen, LARGE_ZONE, MEDIUM_ZONE, PIECE, Payload, SMALL_ZONE, State};
use crate::streams::PendingList;
use crate::table::{Id, NIL};
use crate::{Range, round_up};

/// The bound on each part of a search that is not exhaustive: runs of pages, holes, and stretches in one hole.
const MOST_WEIGHED: usize = 64;
/// With no more holes than this that could have a piece, the one around an address is found without the tree,
/// whose upkeep would slow the warm path.
const HOLES_LISTED: usize = 96;

/// [Chooses](State::choose_pieces) idle pages for the request, and gaps for new ones if they are too few. Returns the bytes
/// of those gaps, and about how many calls the view would take.
///
/// A page is mapped whole, so only the first piece can begin inside one, and only the last can end inside one. Those
/// two take free parts of pages that are in use, which no other piece could.
pub(crate) fn new_pieces(state: &mut State, want: &ResolvedRequest, policy: &Policy) -> Option<(u64, u64)> {
    state.choose_pieces(|state, chosen| {
        let (missing, pages) = (add_pieces(state, chosen, want, policy)?, state.pages());
        let backed = chosen.iter().filter(|(_, piece)| pages.missing(*piece) == 0);
        let mapped: u64 = backed.map(|&(_, piece)| pages.count(pages.pages_around(piece))).sum();
        let new_page = policy.least_page(state, want.zone).max(state.properties().page_size);
        Some((missing, 1 + mapped + missing.div_ceil(new_page)))
    })
}

fn add_pieces(state: &State, chosen: &mut Chosen, want: &ResolvedRequest, policy: &Policy) -> Option<u64> {
    let (mut left, mut lacking) = (state.sizes().stitched_len(want.len), 0);
    let [head, tail] = ends(state, want, left);
    if let Some(head) = head {
        chosen.push(head).ok()?;
        left -= head.1.len;
    }
    let tail_len = tail.map_or(0, |(_, tail)| tail.len);
    for backed in [true, false] {
        for zone in want.zones(state, policy) {
            if left <= tail_len {
                break;
            }
            if zone != want.zone && !policy.takes_pieces(want.public_zone(state), zone, backed) {
                continue;
            }
            let (applied, first) = (want.applied_to(state, zone), chosen.len());
            gather(state, chosen, &ResolvedRequest { len: left, zone, ..applied }, policy, backed)?;
            let count = pick(chosen.get_mut(first..)?, left - tail_len);
            chosen.truncate(first + count);
            // A new page is claimed whole, and so is each unit that a private zone borrows.
            let is_exact = backed && (zone == want.zone || !want.is_private());
            let step = if is_exact { 1 } else { state.properties().page_size };
            for (_, run) in chosen.get_mut(first..)? {
                let enough =
                    state.pages().page_at(run.addr + run.len.min(left - tail_len) - 1).home.end() - run.addr;
                run.len = enough.min(round_up(left, step)?);
                (left, lacking) = (left.saturating_sub(run.len), lacking + if backed { 0 } else { run.len });
            }
        }
    }
    if left > 0 {
        let (hole, tail) = tail.filter(|_| left <= tail_len)?;
        chosen.push((hole, Range::new(tail.addr, left))).ok()?;
    }
    Some(lacking)
}

/// The longest free end of a page that a block of `len` bytes could begin in, and the longest free start of another.
fn ends(state: &State, want: &ResolvedRequest, len: u64) -> [Option<(Id, Range)>; 2] {
    let (space, pages) = (state.space(), state.pages());
    let (grain, least) = (state.sizes().stitched_len(1), least_hole(state));
    let mut best: [Option<(Id, Range)>; 2] = [None; 2];
    for hole in space.holes_falling(want.zone, least, MOST_WEIGHED).take(MOST_WEIGHED) {
        for stretch in state.clear_stretches(hole, want.reuser, MOST_WEIGHED) {
            let (low, high) = (pages.page_at(stretch.addr).home, pages.page_at(stretch.end() - 1).home);
            let start =
                round_up(stretch.addr.max(low.end().saturating_sub(len - grain)), grain.max(want.align));
            let head = (low.addr < stretch.addr
                && low.end() <= stretch.end()
                && want.align <= state.properties().page_size)
                .then(|| Range::between(start.unwrap_or(u64::MAX), low.end()));
            let tail = (stretch.addr <= high.addr && stretch.end() < high.end())
                .then(|| Range::between(high.addr, stretch.end() & !(grain - 1)));
            for (best, part) in best.iter_mut().zip([head, tail]) {
                let longest = best.map_or(least - 1, |(_, best)| best.len);
                *best = part.filter(|part| part.len > longest).map(|part| (hole, part)).or(*best);
            }
        }
    }
    let [head, tail] = best;
    let is_same_page = |(_, tail): &(Id, Range)| {
        head.is_some_and(|(_, head)| pages.page_at(tail.addr).home.contains(head.addr))
    };
    [head, tail.filter(|tail| !is_same_page(tail))]
}

/// No piece is taken from a shorter hole.
fn least_hole(state: &State) -> u64 {
    state.properties().page_size / 4
}

/// Adds runs of whole pages that are `backed`, or that are not, from the largest holes of the request's zone.
fn gather(
    state: &State,
    chosen: &mut Chosen,
    want: &ResolvedRequest,
    policy: &Policy,
    backed: bool,
) -> Option<()> {
    let (least, most) =
        (state.sizes().least_idle(), if policy.is_exhaustive { usize::MAX } else { MOST_WEIGHED });
    let (space, pages, pending, streams) = (state.space(), state.pages(), state.pending(), state.streams());
    let (first, mut bytes, mut fruitless) = (chosen.len(), 0, 0);
    for hole in space.holes_falling(want.zone, least, usize::MAX) {
        let (node, before) = (&space.nodes[hole], chosen.len());
        let list = if backed { node.hole().pending } else { PendingList::EMPTY };
        let stretches = pending.clear_stretches(streams, node.range(), list, want.reuser, most);
        for run in
            stretches.filter_map(|stretch| pages.whole_pages(stretch)).flat_map(|all| pages.runs(all, backed))
        {
            if bytes >= want.len && chosen.len() - first >= MOST_WEIGHED {
                return Some(());
            }
            chosen.push((hole, run)).ok()?;
            bytes += run.len;
        }
        fruitless += usize::from(chosen.len() == before);
        if fruitless >= most {
            break;
        }
    }
    Some(())
}

/// Moves runs that have `wanted` bytes between them to the front, and returns their number. Each is the smallest that is
/// enough, or else the largest.
fn pick(runs: &mut [(Id, Range)], mut wanted: u64) -> usize {
    runs.sort_unstable_by_key(|&(_, run)| (Reverse(run.len), Reverse(run.addr)));
    for index in 0..runs.len() {
        let Some((next, rest)) = runs.get_mut(index..).and_then(<[_]>::split_first_mut) else { break };
        if next.1.len >= wanted {
            let smallest = rest.iter_mut().take_while(|(_, run)| run.len >= wanted).last();
            smallest.into_iter().for_each(|smallest| core::mem::swap(next, smallest));
            return index + 1;
        }
        wanted -= next.1.len;
    }
    runs.len()
}

/// Finds a kept view that starts with enough free pages, and [chooses](State::choose_pieces) them.
///
/// It takes the oldest. A workload that repeats then makes the same choices as it did when the newer ones did not
/// exist yet, and so needs no further view.
pub(crate) fn kept_view(state: &mut State, want: &ResolvedRequest, policy: &Policy) -> Option<ViewId> {
    let (len, owner) = (state.sizes().stitched_len(want.len), want.private_zone());
    let may_take =
        |zone| (want.request.is_exact || policy.takes_pieces(want.zone, zone, true)).then_some(zone);
    let zones =
        owner.map_or([LARGE_ZONE, MEDIUM_ZONE, SMALL_ZONE].map(may_take), |zone| [Some(zone), None, None]);
    let exactly = want.request.hint.filter(|_| want.request.is_exact);
    // A piece that must be had can lie in a hole that is too short to be listed.
    let holes = if exactly.is_some() { Holes::UNLISTED } else { Holes::list(state, zones)? };
    let most = if exactly.is_some() { usize::MAX } else { MOST_VIEWS_SEARCHED };
    state.views().newest_first(owner.is_some()).next()?;
    if holes.count.is_none() {
        state.lease_tree();
    }
    state.choose_pieces(|state, chosen| {
        let is_checked = state.streams().pending_for(want.reuser) > 0;
        let hole_with = |piece: Range| {
            let hole = holes.around(piece.addr).or_else(|| state.space().find_node(piece.addr))?;
            let node = state.node(hole);
            let is_free =
                node.role.is_hole() && node.range().covers(piece) && zones.contains(&Some(node.zone));
            let is_clear =
                || state.clear_stretches(hole, want.reuser, MOST_WEIGHED).any(|clear| clear.covers(piece));
            (is_free && (!is_checked || is_clear())).then_some(hole)
        };
        let mut oldest = None;
        for (id, view) in state.views().newest_first(owner.is_some()).take(most) {
            if view.can_serve(len, owner)
                && view.start() & (want.align - 1) == 0
                && exactly.is_none_or(|addr| addr == view.start())
                && oldest.is_none_or(|(_, made)| view.made_at() < made)
                && (holes.count.is_some() || lies_in_holes(state.space(), view, len))
                && view.pieces_for(len).all(|piece| hole_with(piece).is_some())
            {
                oldest = Some((id, view.made_at()));
            }
        }
        let (id, _) = oldest?;
        state.views()[id]
            .pieces_for(len)
            .try_for_each(|piece| chosen.push((hole_with(piece)?, piece)).ok())?;
        Some(id)
    })
}

/// Whether holes cover the first `len` bytes of a view. It tries the cached obstacle first, since that rarely changes.
fn lies_in_holes(space: &Space<Payload>, view: &View, len: u64) -> bool {
    let obstructs = |node: &Node<Payload>, piece: Range| {
        let is_free = node.role.is_hole() && node.range().covers(piece);
        (node.role.is_live() || node.role.is_hole() || node.role == PIECE)
            && node.range().contains(piece.addr)
            && !is_free
    };
    let (index, id) = view.obstacle().get();
    let last = space.nodes.get(id as usize).zip(view.pieces_for(len).nth(index as usize));
    if last.is_some_and(|(node, piece)| obstructs(node, piece)) {
        return false;
    }
    let obstacle = (0..).zip(view.pieces_for(len)).find_map(|(index, piece)| {
        space.find_node(piece.addr).filter(|&id| obstructs(&space.nodes[id], piece)).map(|id| (index, id))
    });
    obstacle.inspect(|&obstacle| view.obstacle().set(obstacle)).is_none()
}

/// The holes that could have a piece, by address, if they are few.
struct Holes {
    starts: [(u64, Id); HOLES_LISTED],
    count: Option<usize>,
}

impl Holes {
    const UNLISTED: Self = Self { starts: [(0, NIL); HOLES_LISTED], count: None };

    /// `None` if there are none.
    #[inline]
    fn list(state: &State, zones: [Option<Zone>; 3]) -> Option<Self> {
        let mut all = (zones.into_iter().flatten())
            .flat_map(|zone| state.space().holes_rising(zone, least_hole(state), usize::MAX));
        let (mut starts, mut count) = ([(0, NIL); HOLES_LISTED], 0);
        for (start, hole) in starts.iter_mut().zip(&mut all) {
            (*start, count) = ((state.node(hole).addr, hole), count + 1);
        }
        starts.get_mut(..count).filter(|_| count > 0)?.sort_unstable();
        Some(Self { starts, count: all.next().is_none().then_some(count) })
    }

    /// The only one that can be around `addr`, unless there were too many to list.
    #[inline]
    fn around(&self, addr: u64) -> Option<Id> {
        let starts = self.starts.get(..self.count?)?;
        starts
            .get(starts.partition_point(|&(start, _)| start <= addr).saturating_sub(1))
            .map(|&(_, hole)| hole)
    }
}
