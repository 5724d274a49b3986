//! A block's life: how it begins and ends, changes size, and is shared between streams.

use super::node::{BlockData, DEFERRED, VIEW_ZONE};
use super::state::State;
use super::stitched;
use crate::placement::Role;
use crate::streams::uses::{self, Remaining};
use crate::streams::{NO_STREAM, StreamIndex, StreamPoint};
use crate::table::{Id, NIL};
use crate::{After, BlockInfo, Refusal, Request, Stream};

/// Makes a live block of a node that has just been cut from a hole.
#[inline(always)]
pub(super) fn init(state: &mut State, id: Id, request: &Request, stream: StreamIndex, took_pending: bool) {
    let inherited_epoch = state.streams.inherited_epoch(stream, took_pending);
    let node = &mut state.space.nodes[id];
    node.set_block(BlockData { size: request.size, uses: NIL, inherited_epoch, stream, tag: request.tag });
    state.counters.add_live(request.size, node.len);
    state.counters.live_blocks += 1;
    state.counters.allocations += 1;
    if request.addressed {
        state.space.index_insert(id);
    }
}

/// Takes a block out of the counters, and makes its handles stale. The caller [releases](release) it.
#[inline(always)]
pub(super) fn end(state: &mut State, id: Id) {
    let node = &state.space.nodes[id];
    state.counters.remove_live(node.block().size, node.len);
    state.counters.live_blocks -= 1;
    state.space.revoke(id);
}

/// Gives the memory of a block that has ended back as holes, which are pending behind `point`.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(super) fn release(state: &mut State, id: Id, point: Option<StreamPoint>) {
    if state.space.nodes[id].zone == VIEW_ZONE {
        stitched::free_tail(state, id, 0, point);
    } else {
        state.make_hole(id, point);
    }
}

pub(super) fn info(state: &State, id: Id) -> BlockInfo {
    let node = &state.space.nodes[id];
    let (BlockData { size, stream, tag, .. }, addressed) = (node.block(), node.role == Role::BY_ADDRESS);
    BlockInfo { block: state.space.handle(id), size, stream: state.streams.handle(stream), tag, addressed }
}

/// Gives a block a `size` for which `len` bytes are enough, and which it already has.
pub(super) fn shrink(state: &mut State, id: Id, size: u64, len: u64) -> Result<(), Refusal> {
    let node = state.space.nodes[id];
    let is_stitched = node.zone == VIEW_ZONE;
    let len = if is_stitched { stitched::len_for(state, len) } else { len };
    // Other streams may still be using the tail of a block with uses, so that keeps its length.
    if len < node.len && node.block().uses == NIL {
        state.reserve_cut()?;
        state.counters.remove_live(0, node.len - len);
        let point = state.streams.await_now(node.block().stream);
        if is_stitched { stitched::free_tail(state, id, len, point) } else { state.free_tail(id, len, point) }
    }
    set_size(state, id, size, false);
    Ok(())
}

pub(super) fn set_size(state: &mut State, id: Id, size: u64, took_pending: bool) {
    let old = state.space.nodes[id].block();
    let inherited_epoch =
        if took_pending { state.streams.inherited_epoch(old.stream, true) } else { old.inherited_epoch };
    state.space.nodes[id].set_block(BlockData { size, inherited_epoch, ..old });
    state.counters.remove_live(old.size.saturating_sub(size), 0);
    state.counters.add_live(size.saturating_sub(old.size), 0);
}

fn set_uses(state: &mut State, id: Id, uses: Id) {
    let node = &mut state.space.nodes[id];
    node.set_block(BlockData { uses, ..node.block() });
}

pub(super) fn use_on(state: &mut State, id: Id, stream: Stream) -> Result<(), Refusal> {
    let stream = state.register(Some(stream))?;
    if stream != NO_STREAM {
        state.pending.reserve(state.ranges_needed(0) + 1, false)?;
        let uses = uses::add(&mut state.pending, state.space.nodes[id].block().uses, stream);
        set_uses(state, id, uses);
    }
    Ok(())
}

/// Passes the use of a live or deferred block by `stream` on to `waiter`, which has waited for it.
pub(super) fn withdraw_use(state: &mut State, id: Id, stream: StreamIndex, waiter: StreamIndex) {
    let block = state.space.nodes[id].block();
    if !uses::streams_in(&state.pending, block.uses).any(|user| user == stream) {
        return;
    }
    if state.space.nodes[id].role == DEFERRED {
        let uses = uses::hand_over(&mut state.pending, &mut state.streams, id, block.uses, [stream, waiter]);
        return reduce_deferred(state, id, uses, NO_STREAM);
    }
    let uses = uses::remove(&mut state.pending, block.uses, stream);
    state.space.nodes[id].set_block(if waiter == block.stream {
        // Like an earlier owner's work, this counts whatever the free comes after.
        BlockData { uses, inherited_epoch: state.streams.inherited_epoch(waiter, true), ..block }
    } else {
        // This takes the record that was just dropped.
        BlockData { uses: uses::add(&mut state.pending, uses, waiter), ..block }
    });
}

/// The streams that may be working on a live block: its own, then those it is used on.
pub(super) fn users(state: &State, id: Id) -> impl Iterator<Item = Stream> {
    let BlockData { stream: own, uses, .. } = state.space.nodes[id].block();
    let others = uses::streams_in(&state.pending, uses).filter(move |&stream| stream != own);
    core::iter::once(own).chain(others).filter_map(|stream| state.streams.handle(stream))
}

/// Frees a block that has uses, or away from its own stream. It fails only before it has changed anything.
#[inline(never)]
pub(super) fn free_shared(state: &mut State, id: Id, after: After) -> Result<(), Refusal> {
    if state.pins.holds(id) {
        return Err(Refusal::Pinned);
    }
    // Registering a stream can change the block's record, so it comes first.
    let other = state.register(if let After::Stream(stream) = after { Some(stream) } else { None })?;
    let BlockData { stream: own, mut uses, inherited_epoch, .. } = state.space.nodes[id].block();
    let named = if after == After::OwnStream { own } else { other };
    // `after` covers only the caller's work. That of the block's earlier owners may still be queued on its stream.
    let inherited = if state.streams.is_running(own, inherited_epoch) { own } else { NO_STREAM };
    for stream in [named, inherited].into_iter().filter(|&stream| stream != NO_STREAM) {
        uses = uses::add(&mut state.pending, uses, stream);
    }
    let uses = uses::close(&mut state.pending, &mut state.streams, id, uses);
    end(state, id);
    match uses::reduce(&mut state.pending, &mut state.streams, id, uses, NO_STREAM) {
        Remaining::AtMostOne(point) => release(state, id, point),
        Remaining::Several(uses) => {
            state.space.nodes[id].role = DEFERRED;
            set_uses(state, id, uses);
            state.deferred.push(&mut state.space, id);
        }
    }
    Ok(())
}

/// After `stream` has made progress, or `reuser` has waited for it: makes holes of the deferred blocks that are down
/// to one use.
pub(super) fn release_deferred(state: &mut State, stream: StreamIndex, reuser: StreamIndex) {
    while let Some(id) = uses::oldest_over(&state.pending, &mut state.streams, stream, reuser) {
        reduce_deferred(state, id, state.space.nodes[id].block().uses, reuser);
    }
}

fn reduce_deferred(state: &mut State, id: Id, uses: Id, reuser: StreamIndex) {
    match uses::reduce(&mut state.pending, &mut state.streams, id, uses, reuser) {
        Remaining::Several(uses) => set_uses(state, id, uses),
        Remaining::AtMostOne(point) => {
            state.deferred.remove(&mut state.space, id);
            release(state, id, point);
        }
    }
}

/// All the work queued on `stream` so far has finished.
pub(super) fn finish_stream(state: &mut State, stream: StreamIndex) {
    state.streams.finish(stream);
    release_deferred(state, stream, NO_STREAM);
}

pub(super) fn finish_all_streams(state: &mut State) {
    state.streams.indices().for_each(|stream| finish_stream(state, stream));
}

/// A stream other than `reuser` that a deferred block waits for.
pub(super) fn deferring_stream(state: &State, reuser: StreamIndex) -> Option<StreamIndex> {
    let uses = state.space.nodes[state.deferred.first()?].block().uses;
    uses::streams_in(&state.pending, uses).find(|&stream| stream != reuser)
}
