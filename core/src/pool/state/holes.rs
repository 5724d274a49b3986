//! Holes and claims: the changes that must keep placement, pending ranges and idle bytes in step.

use super::State;
use super::node::{CLAIMED, HoleData, LARGE_ZONE, MEDIUM_ZONE, OWN_ZONE, Payload, SMALL_ZONE};
use super::sets::SetState;
use crate::pages::MOST_NODES_RECOUNTED;
use crate::placement::{Role, Space, Zone};
use crate::streams::{PendingList, StreamIndex, StreamPoint};
use crate::table::{Id, NIL};
use crate::{PrivateSet, Range, Refusal};

impl State {
    /// The node around `addr`; see [`Space::node_at`].
    pub(crate) fn node_at(&mut self, addr: u64) -> Option<Id> {
        self.space.node_at(addr)
    }

    /// Makes [`Space::find_node`] fast for a while. The tree's upkeep slows the warm path, so it goes once that has cost more
    /// than building it again would. A large pool keeps it, which bounds that work.
    pub(crate) fn lease_tree(&mut self) {
        let nodes = self.space.nodes.len();
        self.space.lease_tree(if nodes > MOST_NODES_RECOUNTED { 0 } else { 2 * nodes as u32 });
    }

    pub(crate) fn add_zone(&mut self, zone: Zone) -> Result<(), Refusal> {
        self.space.add_zone(zone)
    }

    /// The first `most` stretches of `hole` that `reuser` may have now.
    #[inline]
    pub(crate) fn clear_stretches(
        &self,
        hole: Id,
        reuser: StreamIndex,
        most: usize,
    ) -> impl Iterator<Item = Range> {
        let node = self.node(hole);
        self.pending.clear_stretches(&self.streams, node.range(), node.hole().pending, reuser, most)
    }

    /// The holes that may have idle memory, those missed least first, among the first `per_class` of each class.
    pub(crate) fn idle_holes(&self, per_class: usize) -> impl Iterator<Item = Id> {
        public_holes(&self.space, self.sizes.least_idle(), per_class)
    }

    /// Brings the queue of the holes that may have idle memory up to date. Returns its length, unless there was no room.
    pub(crate) fn queue_idle_holes(&mut self) -> Option<usize> {
        let (known, nodes) = (self.maybe_idle.ids(), self.space.nodes.len());
        if known < nodes && self.maybe_idle.cover(nodes).is_ok() {
            self.note_idle_from(known as Id);
        }
        (self.maybe_idle.ids() == nodes).then(|| self.maybe_idle.len())
    }

    /// Has `look` at the first node of that queue, which goes to the back if it finds something, and otherwise leaves.
    pub(crate) fn look_at_queued_hole<T>(&mut self, look: impl FnOnce(&Self, Id) -> Option<T>) -> Option<T> {
        let hole = self.maybe_idle.pop()?;
        look(self, hole).inspect(|_| self.maybe_idle.push(hole))
    }

    pub(super) fn note_idle_from(&mut self, first: Id) {
        for id in first..self.space.nodes.len() as Id {
            if self.node(id).role.is_hole() {
                self.note_idle(id);
            }
        }
    }

    /// The bytes of the pages or segments that lie wholly inside public holes.
    #[inline]
    pub(crate) fn idle_bytes(&mut self) -> u64 {
        let least = self.sizes.least_idle();
        self.pages.watch_idle(&self.space, || public_holes(&self.space, least, usize::MAX))
    }

    /// The memory in the holes of private sets. It goes through all of those, so it is for explaining a failure.
    pub(crate) fn bytes_kept_by_sets(&self) -> u64 {
        let holes = self.sets.zones().flat_map(|zone| self.space.holes_rising(zone, 0, usize::MAX));
        let ranges = holes.map(|id| self.space.nodes[id].range());
        ranges.map(|range| range.len.saturating_sub(self.pages.missing(range))).sum()
    }

    pub(super) fn watch_if_large(&mut self) {
        if self.space.nodes.len() > MOST_NODES_RECOUNTED {
            self.idle_bytes();
        }
    }

    /// Notes that the block or piece `id`, which was used at `used_at`, is giving up what it has beyond `len` bytes.
    #[inline(always)]
    pub(super) fn note_last_use(&mut self, id: Id, len: u64, used_at: u64) {
        let node = &self.space.nodes[id];
        if node.is_private() && len < node.len {
            self.last_views.note_free(node.zone, Range::between(node.addr + len, node.end()), used_at + len);
        }
    }

    /// Turns a block's addresses, which are all backed, into a hole that is pending behind `point`, and returns it. It is
    /// for nodes with nothing due to be retired: [`free_tail`](Self::free_tail) takes any.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn make_hole(&mut self, id: Id, point: Option<StreamPoint>) -> Id {
        let range = self.space.nodes[id].range();
        let (merged, backed, [below, above]) = self.merge_addresses(id, range.len, range.len);
        let pending = match point {
            Some(point) => self.pending.join_around(&mut self.streams, below, range, point, above),
            None => self.pending.join(&self.streams, below, above),
        };
        self.space.nodes[merged].set_hole(HoleData { backed, pending });
        self.add_idle(merged, range, true);
        merged
    }

    /// Makes a hole of what a block or piece has beyond `len` bytes. Unless that is 0, it needs [`State::reserve_cut`] first.
    #[inline(never)]
    pub(super) fn free_tail(&mut self, id: Id, len: u64, point: Option<StreamPoint>) {
        if len < self.space.nodes[id].len {
            let tail = if len == 0 { id } else { self.space.edit().split(id, len) };
            let hole = self.make_hole(tail, point);
            if self.space.retired.due_bytes() > 0 {
                self.retire_due(hole);
            }
        }
    }

    /// Merges a node that is not a hole yet, and that `hole` describes, with the holes beside it.
    fn merge(&mut self, id: Id, hole: HoleData) -> Id {
        let (merged, backed, [below, above]) =
            self.merge_addresses(id, self.space.nodes[id].len, hole.backed);
        let pending = self.pending.join(&self.streams, hole.pending, above);
        let pending = self.pending.join(&self.streams, below, pending);
        self.space.nodes[merged].set_hole(HoleData { backed, pending });
        merged
    }

    /// Merges a node of `len` bytes, whose first `backed` are backed, with the holes beside it. Returns the hole, the same
    /// figure for it, and the pending lists that the hole below and the hole above had.
    #[inline(always)]
    fn merge_addresses(&mut self, id: Id, len: u64, backed: u64) -> (Id, u64, [PendingList; 2]) {
        let none = HoleData { backed: 0, pending: PendingList::EMPTY };
        let (mut above, mut below, mut below_len) = (none, none, 0);
        let merged = self.space.edit().release_noting(
            id,
            |hole| above = hole.hole(),
            |hole| (below, below_len) = (hole.hole(), hole.len),
        );
        let backed = backed + if backed == len { above.backed } else { 0 };
        (
            merged,
            below.backed + if below.backed == below_len { backed } else { 0 },
            [below.pending, above.pending],
        )
    }

    #[inline(always)]
    pub(super) fn add_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if self.pages.idle_bytes().is_some() || self.maybe_idle.ids() > 0 {
            self.add_watched_idle(hole, part, backed);
        }
    }

    #[inline(never)]
    fn add_watched_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if !self.space.nodes[hole].is_private() {
            if self.pages.idle_bytes().is_some() {
                self.pages.add_idle(&self.space, hole, part, backed);
            }
            self.note_idle(hole);
        }
    }

    pub(super) fn note_idle(&mut self, hole: Id) {
        if self.space.nodes[hole].len >= self.sizes.least_idle() {
            self.maybe_idle.push(hole);
        }
    }

    #[inline(always)]
    pub(super) fn remove_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if self.pages.idle_bytes().is_some() {
            self.remove_watched_idle(hole, part, backed);
        }
    }

    #[inline(never)]
    fn remove_watched_idle(&mut self, hole: Id, part: Range, backed: bool) {
        if !self.space.nodes[hole].is_private() {
            self.pages.remove_idle(&self.space, hole, part, backed);
        }
    }

    /// Sets `range` of `hole` aside with its pending ranges, so that no other thread takes it while the lock is
    /// released. Needs [`State::reserve_cut`] first, unless it is the whole hole.
    pub(crate) fn claim(&mut self, hole: Id, range: Range) -> Id {
        self.remove_idle(hole, range, false);
        let (whole, HoleData { backed, pending }) =
            (self.space.nodes[hole].range(), self.space.nodes[hole].hole());
        let (pending_below, pending) = self.pending.split(pending, range.addr);
        let (pending, pending_above) = self.pending.split(pending, range.end());
        let (gap, above) = (range.addr - whole.addr, Range::between(range.end(), whole.end()));

        let below = (gap > 0).then(|| self.space.edit().carve(hole, gap));
        let claim = self.space.edit().carve(hole, range.len);
        self.space.nodes[claim].role = CLAIMED;
        self.claimed_bytes += range.len;
        self.space.nodes[claim].set_hole(HoleData { backed: 0, pending });
        if above.len > 0 {
            let backed =
                backed.checked_sub(gap + range.len).unwrap_or_else(|| self.pages.backed_prefix(above));
            self.space.nodes[hole].set_hole(HoleData { backed, pending: pending_above });
        }
        if let Some(below) = below {
            let below = self.merge(below, HoleData { backed: backed.min(gap), pending: pending_below });
            self.note_idle(below);
        }
        claim
    }

    /// Ends a claim, and returns the hole that it is now part of.
    pub(crate) fn unclaim(&mut self, claim: Id) -> Id {
        let (range, pending) = (self.space.nodes[claim].range(), self.space.nodes[claim].hole().pending);
        self.claimed_bytes -= range.len;
        let merged = self.merge(claim, HoleData { backed: self.pages.backed_prefix(range), pending });
        self.add_idle(merged, range, false);
        merged
    }

    /// Ends a claim by giving it another `role`. Drops its pending ranges, and returns whether any had yet to pass.
    pub(super) fn consume_claim(&mut self, claim: Id, role: Role) -> bool {
        let node = &mut self.space.nodes[claim];
        let mut pending = node.hole().pending;
        node.role = role;
        self.claimed_bytes -= node.len;
        self.pending.consume(&mut self.streams, &mut pending, node.end())
    }

    /// Ends a claim of public memory by giving it to the private `zone`. Returns the hole that it is now part of.
    pub(crate) fn lend_claim(&mut self, claim: Id, zone: Zone) -> Id {
        self.note_lending_on(claim);
        self.space.nodes[claim].zone = zone;
        self.sets.note_loan(zone, self.node(claim).len, false);
        self.unclaim(claim)
    }

    /// Gives a node another zone, which has been added, and returns the node that it is then part of.
    fn rezone(&mut self, id: Id, zone: Zone) -> Id {
        let node = &self.space.nodes[id];
        let claim = node.role.is_hole().then(|| node.range()).map(|range| self.claim(id, range));
        self.space.nodes[id].zone = zone;
        claim.map_or(id, |claim| self.unclaim(claim))
    }

    /// Makes all that `set`, whose state is `from`, has ordinary memory, with any blocks that are live in it. Its graphs
    /// must have finished.
    pub(crate) fn release_set(&mut self, set: PrivateSet, from: SetState) -> Result<(), Refusal> {
        self.space.add_zone(LARGE_ZONE)?;

        let zone = self.sets.change(set, from, SetState::Released)?;
        let (borrowed, has_views) = self.sets.loans(zone);
        self.last_views.forget(zone);
        self.end_loans_if_lent_on();
        if has_views {
            self.pages.views.release_zone(zone);
        }
        // Its holes are found by size. Only for what is still live must every node be looked at.
        let mut left = borrowed;
        while let Some(hole) = (left > 0).then(|| self.space.holes_rising(zone, 0, 1).next()).flatten()
            && let range = self.node(hole).range()
            && let Some(owner) = self.region_zone(range.addr).filter(|&owner| owner != zone)
        {
            self.rezone(hole, owner);
            left = left.saturating_sub(range.len);
        }
        // A private zone has whole regions, or has borrowed parts of public ones.
        if borrowed == 0 || left > 0 {
            self.rezone_all(
                zone,
                |owner| if owner == zone { Some(LARGE_ZONE) } else { (left > 0).then_some(owner) },
            );
        }
        Ok(())
    }

    /// Moves the nodes of `zone` to where `to` says, given the zone that their region was made for.
    pub(super) fn rezone_all(&mut self, zone: Zone, to: impl Fn(Zone) -> Option<Zone>) {
        for index in 0..self.space.regions.len() {
            let edge = self.space.regions.get(index).map_or(NIL, |region| region.edge);
            let Some(new) = to(self.node(edge).zone) else { continue };
            let mut id = self.node(edge).next;
            while self.node(id).role != Role::EDGE {
                if self.node(id).zone == zone {
                    id = self.rezone(id, new);
                }
                id = self.node(id).next;
            }
        }
    }

    /// Releases the sets that were abandoned before the grace period `grace` began.
    pub(crate) fn release_abandoned_sets(&mut self, grace: u64) -> Result<(), Refusal> {
        while let Some((set, from)) = self.sets.abandoned_before(grace) {
            self.release_set(set, from)?;
        }
        Ok(())
    }
}

/// The holes of at least `len` bytes that no private zone has.
fn public_holes(space: &Space<Payload>, len: u64, per_class: usize) -> impl Iterator<Item = Id> {
    [OWN_ZONE, SMALL_ZONE, MEDIUM_ZONE, LARGE_ZONE]
        .into_iter()
        .flat_map(move |zone| space.holes_rising(zone, len, per_class))
}
