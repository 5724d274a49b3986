//! A block's life: how it begins and ends, changes size, and is shared between streams.

use super::State;
use super::node::{BlockData, DEFERRED, HoleData, VIEW_ZONE};
use crate::placement::Role;
use crate::streams::uses::{self, Remaining};
use crate::streams::{NO_STREAM, Name, StreamIndex, StreamPoint};
use crate::table::{Id, NIL};
use crate::{After, BlockInfo, PrivateSet, Range, Refusal, Request, Stream};

/// What a block was, that has been freed by its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Freed {
    /// The bytes that had been asked for.
    pub size: u64,
    /// Those with rounding and padding.
    pub len: u64,
}

impl State {
    /// Whether a block of `size` bytes can be made now with no table growing.
    #[inline(always)]
    pub(crate) fn is_ready_for(&self, size: u64) -> bool {
        let has_records =
            self.space.spare_records() > 0 && self.pending.spare_records() >= self.ranges_needed(1);
        has_records && !self.is_check_due() && size <= self.largest_warm
    }

    /// Cuts a node of `len` bytes from the low end of `hole`, which is backed that far. Returns it, and whether any of it was
    /// still pending.
    #[inline(always)]
    pub(crate) fn cut_low_end(&mut self, hole: Id, len: u64) -> (Id, bool) {
        let addr = self.node(hole).addr;
        self.remove_idle(hole, Range::new(addr, len), /* backed: */ true);
        let node = &mut self.space.nodes[hole];
        let HoleData { backed, mut pending } = node.hole();
        let took_pending = self.pending.consume(&mut self.streams, &mut pending, addr + len);
        node.set_hole(HoleData { backed: backed - len, pending });
        (self.space.edit().carve(hole, len), took_pending)
    }

    /// Like [`cut_low_end`](Self::cut_low_end), for any `range` of the hole.
    pub(crate) fn cut(&mut self, hole: Id, range: Range) -> Result<(Id, bool), Refusal> {
        // A whole hole needs no node, so without streams an exact fit succeeds even with full tables.
        if self.node(hole).range() != range || self.ranges_needed(1) > 0 {
            self.reserve_cut()?;
        }
        let id = self.claim(hole, range);
        Ok((id, self.consume_claim(id, Role::OWNED)))
    }

    /// Makes sure that the block of `request` can be found by its address, if it is to be.
    pub(crate) fn reserve_index_for(&mut self, request: &Request) -> Result<(), Refusal> {
        if request.addressed { self.space.reserve_index() } else { Ok(()) }
    }

    /// Makes a live block of a node that has just been cut from a hole.
    #[inline(always)]
    pub(crate) fn begin_block(&mut self, id: Id, request: &Request, stream: StreamIndex, took_pending: bool) {
        let inherited_epoch = self.streams.inherited_epoch(stream, took_pending);
        let node = &mut self.space.nodes[id];
        node.set_block(BlockData {
            size: request.size,
            uses: NIL,
            inherited_epoch,
            stream,
            tag: request.tag,
        });
        self.counters.add_live(request.size, node.len);
        self.counters.live_blocks += 1;
        self.counters.allocations += 1;
        if request.addressed {
            self.space.index_insert(id);
        }
    }

    /// Takes a block out of the counters, and makes its handles stale. The caller [releases](Self::release_block) it.
    #[inline(always)]
    pub(super) fn end_block(&mut self, id: Id) {
        let node = &self.space.nodes[id];
        self.counters.remove_live(node.block().size, node.len);
        self.counters.live_blocks -= 1;
        self.space.revoke(id);
    }

    /// Gives the memory of a block that has ended back as holes, which are pending behind `point`.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    pub(super) fn release_block(&mut self, id: Id, point: Option<StreamPoint>) {
        if self.space.nodes[id].zone < self.plain_zones && self.space.retired.due_bytes() == 0 {
            self.make_hole(id, point);
        } else {
            self.release_any_block(id, point);
        }
    }

    #[inline(never)]
    fn release_any_block(&mut self, id: Id, point: Option<StreamPoint>) {
        if !self.quarantine(id, point) {
            self.release_unchecked(id, point);
        }
    }

    pub(super) fn release_unchecked(&mut self, id: Id, point: Option<StreamPoint>) {
        if self.space.nodes[id].zone == VIEW_ZONE {
            self.cut_stitched(id, 0, point);
        } else {
            self.note_last_use(id, 0, self.space.nodes[id].addr);
            self.free_tail(id, 0, point);
        }
    }

    /// The [addressed](Request::addressed) block that starts at `addr`.
    pub(crate) fn block_at(&mut self, addr: u64) -> Result<Id, Refusal> {
        self.ensure_open()?;
        self.space.indexed(addr).map_or_else(|| self.checked_at(addr), Ok)
    }

    /// The node around `addr`, which is found fastest if it is an addressed block that starts there.
    pub(crate) fn node_around(&mut self, addr: u64) -> Result<Id, Refusal> {
        self.ensure_open()?;
        let found = self.space.indexed(addr);
        let found = found.or_else(|| self.checked_around(addr).map(|slot| self.ledger.records[slot].node));
        found.or_else(|| self.space.node_at(addr)).ok_or(Refusal::ForeignAddress(addr))
    }

    pub(crate) fn info(&self, id: Id) -> BlockInfo {
        let (BlockData { size, stream, tag, .. }, addressed) = (self.node(id).block(), self.is_addressed(id));
        let (block, stream) = (self.handle(id), self.streams.handle(stream));
        let len = if self.ledger.slot_of(id).is_some() { self.extent_of(id).len } else { self.len_of(id) };
        BlockInfo { block, size, len, set: self.set_of(id), stream, tag, addressed }
    }

    /// A live block's size with rounding and padding. It leaves out what a view adds, so that it does not depend on stitching.
    #[inline(always)]
    fn len_of(&self, id: Id) -> u64 {
        let node = self.node(id);
        if node.zone == VIEW_ZONE {
            self.sizes.len_for(node.block().size).unwrap_or(node.len)
        } else {
            node.len
        }
    }

    /// The private set that has a block or a hole.
    pub(super) fn set_of(&self, id: Id) -> Option<PrivateSet> {
        match self.node(id).zone {
            VIEW_ZONE => self.sets.owner_of(self.pages.views[self.view_of(id)].captured_by()?),
            zone => self.sets.owner_of(zone),
        }
    }

    /// Gives a block a `size` for which it takes the node after it, which has just been [cut](Self::cut).
    pub(crate) fn lengthen(&mut self, id: Id, size: u64, took_pending: bool) {
        self.counters.add_live(0, self.node(self.node(id).next).len);
        self.space.edit().fuse(id);
        self.set_size(id, size, took_pending);
    }

    /// Gives a block a `size` for which `len` bytes are enough, and which it already has.
    pub(crate) fn shrink(&mut self, id: Id, size: u64, len: u64) -> Result<(), Refusal> {
        let node = self.space.nodes[id];
        let is_stitched = node.zone == VIEW_ZONE;
        let len = if is_stitched { self.sizes.stitched_len(len) } else { len };
        // Other streams may still be using the tail of a block with uses, so that keeps its length.
        if len < node.len && node.block().uses == NIL {
            self.reserve_cut()?;
            self.counters.remove_live(0, node.len - len);
            let point = self.streams.await_now(node.block().stream);
            if is_stitched {
                self.cut_stitched(id, len, point);
            } else {
                self.note_last_use(id, len, node.addr);
                self.free_tail(id, len, point);
            }
        }
        self.set_size(id, size, false);
        Ok(())
    }

    pub(super) fn set_size(&mut self, id: Id, size: u64, took_pending: bool) {
        let old = self.space.nodes[id].block();
        let inherited_epoch =
            if took_pending { self.streams.inherited_epoch(old.stream, true) } else { old.inherited_epoch };
        self.space.nodes[id].set_block(BlockData { size, inherited_epoch, ..old });
        self.counters.remove_live(old.size.saturating_sub(size), 0);
        self.counters.add_live(size.saturating_sub(old.size), 0);
    }

    fn set_uses(&mut self, id: Id, uses: Id) {
        let node = &mut self.space.nodes[id];
        node.set_block(BlockData { uses, ..node.block() });
    }

    pub(crate) fn use_on(&mut self, id: Id, stream: Stream, only_reads: bool) -> Result<(), Refusal> {
        self.note_declared(id, stream);
        let stream = self.register_user(id, stream)?;
        if stream != NO_STREAM {
            self.reserve_use()?;
            let old = self.space.nodes[id].block().uses;
            let add = if only_reads { uses::add_reader } else { uses::add };
            let (count, uses) = (uses::count(&self.pending, old), add(&mut self.pending, old, stream));
            self.replace_uses(id, count, uses);
        }
        Ok(())
    }

    /// The index under which the work of `stream` on a live or deferred block is counted.
    fn register_user(&mut self, id: Id, stream: Stream) -> Result<StreamIndex, Refusal> {
        let own = self.space.nodes[id].block().stream;
        if self.streams.handle(own) == Some(stream) { Ok(own) } else { self.register(Name::Stream(stream)) }
    }

    /// Passes the use by `stream` of the live or deferred block at `addr`, if there is one, on to `waiter`, which has waited
    /// for it.
    pub(crate) fn withdraw_use(&mut self, addr: u64, stream: Stream, waiter: Stream) -> Result<(), Refusal> {
        let id = self.node_around(addr)?;
        let role = self.node(id).role;
        let is_block = self.extent_of(id).addr == addr && (role.is_live() || role == DEFERRED);
        if let Some(user) = self.streams.find(Name::Stream(stream)).filter(|_| is_block && stream != waiter) {
            let waiter = self.register_user(id, waiter)?;
            self.hand_over(id, user, waiter);
        }
        Ok(())
    }

    fn hand_over(&mut self, id: Id, stream: StreamIndex, waiter: StreamIndex) {
        let block = self.space.nodes[id].block();
        if !uses::streams_in(&self.pending, block.uses, true).any(|user| user == stream) {
            return;
        }
        if self.space.nodes[id].role == DEFERRED {
            let uses =
                uses::hand_over(&mut self.pending, &mut self.streams, id, block.uses, [stream, waiter]);
            return self.reduce_deferred(id, uses);
        }
        let count = uses::count(&self.pending, block.uses);
        let mut uses = uses::remove(&mut self.pending, block.uses, stream);
        if waiter == block.stream {
            // Like an earlier owner's work, this counts whatever the free comes after.
            let inherited_epoch = self.streams.inherited_epoch(waiter, true);
            self.space.nodes[id].set_block(BlockData { inherited_epoch, ..block });
        } else {
            // This takes the record that was just dropped.
            uses = uses::add(&mut self.pending, uses, waiter);
        }
        self.replace_uses(id, count, uses);
    }

    /// Who may be working on a live block: its own stream, then those it is used on. Unless it is to `include_readers`, it
    /// leaves out those that only read.
    pub(crate) fn users(&self, id: Id, include_readers: bool) -> impl Iterator<Item = Name> {
        let BlockData { stream: own, uses, .. } = self.node(id).block();
        let others =
            uses::streams_in(&self.pending, uses, include_readers).filter(move |&stream| stream != own);
        core::iter::once(own).chain(others).filter_map(|stream| self.streams.name(stream))
    }

    /// Whether work of a live block's earlier owners may still be queued.
    pub(crate) fn has_earlier_work(&self, id: Id) -> bool {
        let BlockData { stream, inherited_epoch, .. } = self.node(id).block();
        self.streams.is_running(stream, inherited_epoch)
    }

    /// Whether that work may be on streams that the pool cannot name.
    pub(crate) fn has_unknown_users(&self, id: Id) -> bool {
        self.streams.is_owner(self.node(id).block().stream) && self.has_earlier_work(id)
    }

    /// Whether a stream other than its own is using a live block.
    pub(crate) fn is_shared(&self, id: Id) -> bool {
        let BlockData { stream: own, uses, .. } = self.node(id).block();
        uses::streams_in(&self.pending, uses, true).any(|stream| stream != own)
    }

    pub(crate) fn is_pinned(&self, id: Id) -> bool {
        self.pins.holds(id)
    }

    pub(crate) fn has_pins(&self) -> bool {
        self.pins.any()
    }

    pub(crate) fn pin(&mut self, id: Id) -> Result<(), Refusal> {
        self.pins.add(id)
    }

    /// Returns whether the block is to be freed now.
    pub(crate) fn unpin(&mut self, id: Id) -> Result<bool, Refusal> {
        self.pins.remove(id)
    }

    /// Has the last pin of a pinned block free it.
    pub(crate) fn doom(&mut self, id: Id) {
        self.pins.doom(id);
    }

    /// Takes the block at `addr` out of the address index for its free, if it is there and the pool is open.
    #[inline(always)]
    pub(crate) fn unindex(&mut self, addr: u64) -> Option<(Id, Freed)> {
        self.ensure_open().ok()?;
        let id = self.space.index_remove(addr)?;
        Some((id, Freed { size: self.node(id).block().size, len: self.len_of(id) }))
    }

    /// Puts it back, after a free that was refused.
    pub(crate) fn reindex(&mut self, id: Id) {
        self.space.index_insert(id);
    }

    /// Frees a block that has no uses and no pins.
    #[inline(never)]
    pub(crate) fn free_on_own_stream(&mut self, id: Id) {
        let point = self.streams.await_now(self.node(id).block().stream);
        self.end_block(id);
        self.release_block(id, point);
    }

    /// Frees a block that has uses, or away from its own stream. It fails only before it has changed anything.
    #[inline(never)]
    pub(crate) fn free_shared(&mut self, id: Id, after: After) -> Result<(), Refusal> {
        self.defer(id, after, NO_STREAM)?;
        self.reduce_deferred(id, self.space.nodes[id].block().uses);
        Ok(())
    }

    /// Ends a block and defers it until its uses are over. Each ends now, except that of `spared`. It fails only before it
    /// has changed anything.
    pub(super) fn defer(&mut self, id: Id, after: After, spared: StreamIndex) -> Result<(), Refusal> {
        if self.pins.holds(id) {
            return Err(Refusal::Pinned);
        }
        // Registering a stream can change the block's record, so it comes first.
        let other =
            if let After::Stream(stream) = after { self.register_own(Some(stream))? } else { NO_STREAM };
        let BlockData { stream: own, mut uses, inherited_epoch, .. } = self.space.nodes[id].block();
        self.reserved.live_uses -= uses::count(&self.pending, uses);
        let named = if after == After::OwnStream { own } else { other };
        // `after` covers only the caller's work. That of the block's earlier owners may still be queued on its stream.
        let inherited = if self.streams.is_running(own, inherited_epoch) { own } else { NO_STREAM };
        for stream in [named, inherited].into_iter().filter(|&stream| stream != NO_STREAM) {
            uses = uses::add(&mut self.pending, uses, stream);
        }
        let uses = uses::close(&mut self.pending, &mut self.streams, id, uses, spared);
        self.set_aside_as_deferred(id);
        self.set_uses(id, uses);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn set_aside_as_deferred(&mut self, id: Id) {
        self.end_block(id);
        self.space.nodes[id].role = DEFERRED;
        self.deferred_bytes += self.space.nodes[id].len;
    }

    /// Ends the use that [`defer`](Self::defer) spared.
    pub(super) fn end_spared_use(&mut self, id: Id) {
        let BlockData { stream, uses, .. } = self.node(id).block();
        if uses == NIL {
            self.deferred_bytes -= self.node(id).len;
            let point = self.streams.await_now(stream);
            return self.release_block(id, point);
        }
        let uses = uses::close(&mut self.pending, &mut self.streams, id, uses, NO_STREAM);
        self.reduce_deferred(id, uses);
    }

    /// The host has seen `point` pass. Makes holes of the deferred blocks that are then down to one use.
    pub(crate) fn pass(&mut self, point: StreamPoint) {
        self.streams.pass(point);
        self.release_deferred(point.stream());
    }

    pub(crate) fn release_deferred(&mut self, stream: StreamIndex) {
        while let Some(id) = uses::oldest_finished(&self.pending, &mut self.streams, stream) {
            self.reduce_deferred(id, self.space.nodes[id].block().uses);
        }
    }

    fn reduce_deferred(&mut self, id: Id, uses: Id) {
        match uses::reduce(&mut self.pending, &mut self.streams, uses) {
            Remaining::Several(uses) => self.set_uses(id, uses),
            Remaining::AtMostOne(point) => {
                self.deferred_bytes -= self.space.nodes[id].len;
                self.release_block(id, point);
            }
        }
    }

    /// All the work that the program has queued on `stream` so far has finished.
    pub(crate) fn finish_stream(&mut self, stream: StreamIndex) {
        // The program does not know of our fills, so only a fence can show the end of those.
        if self.streams.handle(stream).is_some_and(|stream| self.ledger.has_abandoned_on(stream)) {
            return;
        }
        self.streams.finish(stream);
        self.release_deferred(stream);
    }

    pub(crate) fn finish_all_streams(&mut self) {
        self.streams.indices().for_each(|stream| self.finish_stream(stream));
    }

    /// All the work that was queued when the grace period `grace` began has finished.
    pub(crate) fn end_grace(&mut self, grace: u64) -> Result<(), Refusal> {
        for stream in self.streams.indices() {
            if self.streams.is_owner(stream) {
                let point = self.streams.covered_by(stream, grace);
                self.pass(point);
            }
        }
        self.release_abandoned_sets(grace)
    }

    /// Whether a block has been freed after a use by `stream` since its last fence was recorded.
    pub(crate) fn lacks_fence(&mut self, stream: StreamIndex) -> bool {
        uses::lacks_fence(&self.pending, &mut self.streams, stream)
    }
}
