//! Making room in the tables. Freed memory keeps records until its work is seen to finish, and a pool with plenty of memory
//! has no other reason to look.

use super::fences;
use super::parts::{Locked, Parts};
use super::slow::SlowPath;
use super::state::State;
use super::waits::LastResort;
use crate::deadline::Deadline;
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform};

/// A pass over the holes is repeated only after this share of the records has been used again.
const SPARE_SHARE: u64 = 4;

/// Takes back the records of finished work before a table grows. Tables that were sized for this many blocks, or that
/// cannot grow, are waited for instead.
pub(super) fn make_room<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    state: Locked<'a, P>,
    deadline: &mut Deadline,
) -> Result<Locked<'a, P>, Error<B::Error>> {
    if state.has_room_for_cut() || state.pending.used_records() == 0 || state.ensure_running().is_err() {
        return Ok(state);
    }
    let mut last_resort = LastResort::new(pool, &state, NO_STREAM, false);
    if state.deferred_bytes > 0 || state.streams.most_awaited() > 1 {
        SlowPath::run(pool, state, deadline, |slow| fences::poll(slow, NO_STREAM))?;
    } else {
        drop(state);
    }
    loop {
        let mut state = pool.lock();
        state.drop_passed_ranges();
        if state.counters.live_blocks >= state.reserved_blocks {
            grow_unless_plenty(&mut state);
        }
        if state.has_room_for_cut() {
            return Ok(state);
        }
        drop(state);
        if !last_resort.wait(pool, deadline)? {
            return Ok(pool.lock());
        }
    }
}

/// A table that cannot grow now may still have enough, and otherwise the cut itself is refused.
fn grow_unless_plenty(state: &mut State) {
    let nodes = 2 + state.space.nodes.len() as u64 / SPARE_SHARE;
    let _ = state.space.reserve(nodes as u32);
    let ranges = state.ranges_needed(2);
    let _ = state.pending.reserve(ranges + (ranges + state.pending.used_records()) / SPARE_SHARE, false);
    let _ = state.reserve_cut();
}
