//! The warm path: an allocation or a free that needs no backend, and whose work does not grow with its size.

use super::state::State;
use crate::placement::Zone;
use crate::streams::{NO_STREAM, StreamIndex};
use crate::table::{Id, NIL};
use crate::{After, Block, Refusal, Request};

/// Pending ranges that the warm path looks through before it leaves a hole to the slow path.
const WARM_RANGES: usize = 8;

/// Serves a request with no hint, set, own pages or extra alignment, on a known stream, if a hole is ready for it. Returns
/// the block and its length.
#[cfg_attr(target_pointer_width = "64", inline(always))]
pub(crate) fn allocate(state: &mut State, request: &Request) -> Option<(Block, u64)> {
    // Inlined, most of these tests fold away.
    let plain = request.hint.is_none()
        && request.set.is_none()
        && !request.has_own_pages
        && (request.align == 1 || request.align.is_power_of_two() && request.align <= state.space().unit())
        && (!request.addressed || state.space().has_index());
    let stream = if request.is_declared { NO_STREAM } else { state.find_own(request.stream)? };
    let id = plain.then(|| take_best_hole(state, request.size, stream, request.tag, request.addressed))??;
    Some((state.space().handle(id), state.node(id).len))
}

/// Cuts a block from the low end of the best hole whose first bytes are backed, and not pending on another stream.
#[inline(never)]
fn take_best_hole(
    state: &mut State,
    size: u64,
    stream: StreamIndex,
    tag: u16,
    addressed: bool,
) -> Option<Id> {
    if !state.is_ready_for(size) {
        return None;
    }
    let len = state.sizes().len_for(size).ok()?;
    let (zone, reuser) = (state.zone_for(len, stream), state.reuser(stream));
    let id = if state.streams().pending_for(reuser) == 0 {
        state.space().best_fit(zone, len, |node| node.hole().backed >= len)?
    } else {
        best_fit_among_pending(state, zone, len, reuser)?
    };
    let (block, took_pending) = state.cut_low_end(id, len);
    state.begin_block(block, &Request { tag, addressed, ..Request::new(size) }, stream, took_pending);
    Some(block)
}

#[inline(never)]
fn best_fit_among_pending(state: &State, zone: Zone, len: u64, reuser: StreamIndex) -> Option<Id> {
    state.space().best_fit(zone, len, |node| {
        let hole = node.hole();
        hole.backed >= len
            && state.pending().is_clear_below(
                state.streams(),
                hole.pending,
                node.addr + len,
                reuser,
                WARM_RANGES,
            )
    })
}

/// Frees the live block `id`, for `thread` if the pool is a framework's. Returns whether its declared uses need their
/// fences now. It fails only before it has changed anything.
#[inline(always)]
pub(crate) fn free(state: &mut State, id: Id, after: After, thread: Option<usize>) -> Result<bool, Refusal> {
    let block = state.node(id).block();
    let has_uses = block.uses != NIL;
    match thread {
        Some(thread) if after == After::OwnStream && state.streams().is_owner(block.stream) => {
            state.free_as_latest(id, thread)?
        }
        _ if has_uses || after != After::OwnStream || state.is_pinned(id) => state.free_shared(id, after)?,
        _ => state.free_on_own_stream(id),
    }
    Ok(has_uses && thread.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::Budgets;
    use crate::pool::state::LARGE_ZONE;
    use crate::{Budget, Capabilities, MemoryKind, Mode, PoolConfig, Properties, Range, Stream};

    /// The slow path gives the same blocks, so nothing else would notice if this one gave up.
    #[test]
    fn a_stream_gets_its_own_frees_here_even_while_another_has_some_pending() {
        let (mut state, mut properties) =
            (State::new(crate::table::plenty()), Properties::new(MemoryKind::Fixed));
        properties.capabilities = Capabilities::FENCES;
        state.start(properties, &PoolConfig::new(Mode::Steady)).unwrap();
        let budget = Budget::<spin::Mutex<()>>::new(None);
        let budget = Budgets { own: &budget, device: &budget };
        state.add_region(Range::new(0, 4096), LARGE_ZONE, &mut budget.charge(4096, 1)).unwrap();
        state.reserve_tables(4, 2, 0).unwrap();
        let requests = [0, 1].map(|handle| Request::new(1024).on(Stream::new(handle)).addressed(true));
        requests.iter().for_each(|request| _ = state.register_own(request.stream).unwrap());
        let blocks = [0, 0, 1, 1].map(|index| allocate(&mut state, &requests[index]).unwrap().0);
        for block in [blocks[0], blocks[2]] {
            free(&mut state, block.node, After::OwnStream, None).unwrap();
        }
        assert_eq!(allocate(&mut state, &Request::new(1).declared()), None);
        assert_eq!([1, 0].map(|index| allocate(&mut state, &requests[index]).unwrap().0.addr), [2048, 0]);
    }
}
