//! The frees that a launch may still follow, in a pool with [undeclared uses](crate::PoolConfig::undeclared_uses).
//!
//! Some operators drop their workspace, and only then queue the kernel that uses it. A grace period that began in that
//! gap would miss the kernel. So a thread's latest frees stay deferred until its next allocation, and only then count as
//! made. A thread may never allocate again, though, so their own stream can have them rather than grow, and anybody
//! rather than run out of memory.

use super::blocks;
use super::node::Payload;
use super::state::State;
use crate::placement::Node;
use crate::streams::StreamIndex;
use crate::table::Id;
use crate::{After, Refusal};

/// An operator drops one workspace, and perhaps a few temporaries.
const MOST_OF_ONE_THREAD: usize = 8;
/// The oldest go beyond this. They are those of threads that have ended, or are idle.
const MOST_IN_ALL: usize = 256;
/// PyTorch's allocator keeps a block through a trim if a live one shares its segment, and only blocks below this size are
/// likely to. A program cannot count on more, and a trim must not leave much behind.
const LARGEST_KEPT_BY_TRIM: u64 = 32 << 20;

/// Frees the live block `id` for `thread`. It fails only before it has changed anything.
pub(super) fn free(state: &mut State, id: Id, thread: usize) -> Result<(), Refusal> {
    let own = state.space.nodes[id].block().stream;
    blocks::defer(state, id, After::OwnStream, own)?;
    let mut of_thread = state.latest_frees.iter().enumerate().filter(|(_, entry)| entry.0 == thread);
    let oldest = of_thread.next().filter(|_| of_thread.count() + 1 >= MOST_OF_ONE_THREAD);
    let dropped = oldest.map(|(index, _)| index).or((state.latest_frees.len() >= MOST_IN_ALL).then_some(0));
    if let Some((_, dropped)) = dropped.and_then(|index| state.latest_frees.remove(index)) {
        blocks::end_spared_use(state, dropped);
    }
    if state.latest_frees.push((thread, id)).is_err() {
        blocks::end_spared_use(state, id);
    }
    Ok(())
}

/// `thread` is asking for memory, so it has queued its launches.
#[inline(never)]
pub(super) fn release_of_thread(state: &mut State, thread: usize) {
    release(state, |freer, _| freer == thread);
}

/// Returns whether there were any.
pub(super) fn release_of_stream(state: &mut State, own: StreamIndex) -> bool {
    release(state, |_, node| node.block().stream == own)
}

pub(super) fn release_for_trim(state: &mut State, thread: usize) {
    let largest_kept = if state.counters.live_blocks > 0 { LARGEST_KEPT_BY_TRIM } else { 0 };
    release(state, |freer, node| freer == thread || node.len > largest_kept);
}

/// Returns whether there were any.
pub(super) fn release_all(state: &mut State) -> bool {
    release(state, |_, _| true)
}

fn release(state: &mut State, is_due: impl Fn(usize, &Node<Payload>) -> bool) -> bool {
    let (count, mut index) = (state.latest_frees.len(), 0);
    while let Some(&(thread, id)) = state.latest_frees.get(index) {
        if is_due(thread, &state.space.nodes[id]) {
            state.latest_frees.remove(index);
            blocks::end_spared_use(state, id);
        } else {
            index += 1;
        }
    }
    index < count
}
