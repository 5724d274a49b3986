//! A block's life: how it begins and ends, changes size, and is shared between streams.

use super::node::{BlockData, DEFERRED, VIEW_ZONE};
use super::state::State;
use super::stitched;
use crate::placement::Role;
use crate::streams::uses::{self, Remaining};
use crate::streams::{NO_STREAM, Name, StreamIndex, StreamPoint};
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
        state.note_last_use(id, 0, state.space.nodes[id].addr);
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
        if is_stitched {
            stitched::free_tail(state, id, len, point);
        } else {
            state.note_last_use(id, len, node.addr);
            state.free_tail(id, len, point);
        }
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
    let stream = register_user(state, id, stream)?;
    if stream != NO_STREAM {
        state.reserve_use()?;
        let old = state.space.nodes[id].block().uses;
        let (count, uses) = (uses::count(&state.pending, old), uses::add(&mut state.pending, old, stream));
        state.replace_uses(id, count, uses);
    }
    Ok(())
}

/// The index under which the work of `stream` on a live or deferred block is counted.
pub(super) fn register_user(state: &mut State, id: Id, stream: Stream) -> Result<StreamIndex, Refusal> {
    let own = state.space.nodes[id].block().stream;
    if state.streams.handle(own) == Some(stream) { Ok(own) } else { state.register(Name::Stream(stream)) }
}

/// Passes the use of a live or deferred block by `stream` on to `waiter`, which has waited for it.
pub(super) fn withdraw_use(state: &mut State, id: Id, stream: StreamIndex, waiter: StreamIndex) {
    let block = state.space.nodes[id].block();
    if !uses::streams_in(&state.pending, block.uses).any(|user| user == stream) {
        return;
    }
    if state.space.nodes[id].role == DEFERRED {
        let uses = uses::hand_over(&mut state.pending, &mut state.streams, id, block.uses, [stream, waiter]);
        return reduce_deferred(state, id, uses);
    }
    let count = uses::count(&state.pending, block.uses);
    let mut uses = uses::remove(&mut state.pending, block.uses, stream);
    if waiter == block.stream {
        // Like an earlier owner's work, this counts whatever the free comes after.
        let inherited_epoch = state.streams.inherited_epoch(waiter, true);
        state.space.nodes[id].set_block(BlockData { inherited_epoch, ..block });
    } else {
        // This takes the record that was just dropped.
        uses = uses::add(&mut state.pending, uses, waiter);
    }
    state.replace_uses(id, count, uses);
}

/// Who may be working on a live block: its own stream, then those it is used on.
pub(super) fn users(state: &State, id: Id) -> impl Iterator<Item = Name> {
    let BlockData { stream: own, uses, .. } = state.space.nodes[id].block();
    let others = uses::streams_in(&state.pending, uses).filter(move |&stream| stream != own);
    core::iter::once(own).chain(others).filter_map(|stream| state.streams.name(stream))
}

/// Frees a block that has uses, or away from its own stream. It fails only before it has changed anything.
#[inline(never)]
pub(super) fn free_shared(state: &mut State, id: Id, after: After) -> Result<(), Refusal> {
    defer(state, id, after, NO_STREAM)?;
    reduce_deferred(state, id, state.space.nodes[id].block().uses);
    Ok(())
}

/// Ends a block and defers it until its uses are over. Each ends now, except that of `spared`. It fails only before it
/// has changed anything.
pub(super) fn defer(state: &mut State, id: Id, after: After, spared: StreamIndex) -> Result<(), Refusal> {
    if state.pins.holds(id) {
        return Err(Refusal::Pinned);
    }
    // Registering a stream can change the block's record, so it comes first.
    let other = if let After::Stream(stream) = after { state.register_own(Some(stream))? } else { NO_STREAM };
    let BlockData { stream: own, mut uses, inherited_epoch, .. } = state.space.nodes[id].block();
    state.live_uses -= uses::count(&state.pending, uses);
    let named = if after == After::OwnStream { own } else { other };
    // `after` covers only the caller's work. That of the block's earlier owners may still be queued on its stream.
    let inherited = if state.streams.is_running(own, inherited_epoch) { own } else { NO_STREAM };
    for stream in [named, inherited].into_iter().filter(|&stream| stream != NO_STREAM) {
        uses = uses::add(&mut state.pending, uses, stream);
    }
    let uses = uses::close(&mut state.pending, &mut state.streams, id, uses, spared);
    end(state, id);
    state.space.nodes[id].role = DEFERRED;
    state.deferred_bytes += state.space.nodes[id].len;
    set_uses(state, id, uses);
    Ok(())
}

/// Ends the use that [`defer`] spared.
pub(super) fn end_spared_use(state: &mut State, id: Id) {
    let uses = state.space.nodes[id].block().uses;
    let uses = uses::close(&mut state.pending, &mut state.streams, id, uses, NO_STREAM);
    reduce_deferred(state, id, uses);
}

/// The host has seen `point` pass. Makes holes of the deferred blocks that are then down to one use.
pub(super) fn pass(state: &mut State, point: StreamPoint) {
    state.streams.pass(point);
    release_deferred(state, point.stream());
}

pub(super) fn release_deferred(state: &mut State, stream: StreamIndex) {
    while let Some(id) = uses::oldest_finished(&state.pending, &mut state.streams, stream) {
        reduce_deferred(state, id, state.space.nodes[id].block().uses);
    }
}

fn reduce_deferred(state: &mut State, id: Id, uses: Id) {
    match uses::reduce(&mut state.pending, &mut state.streams, uses) {
        Remaining::Several(uses) => set_uses(state, id, uses),
        Remaining::AtMostOne(point) => {
            state.deferred_bytes -= state.space.nodes[id].len;
            release(state, id, point);
        }
    }
}

/// All the work queued on `stream` so far has finished.
pub(super) fn finish_stream(state: &mut State, stream: StreamIndex) {
    state.streams.finish(stream);
    release_deferred(state, stream);
}

pub(super) fn finish_all_streams(state: &mut State) {
    state.streams.indices().for_each(|stream| finish_stream(state, stream));
}
