//! Making room in the tables. Freed memory keeps records until its work is seen to finish, and a pool with plenty of memory
//! has no other reason to look.

use crate::deadline::Deadline;
use crate::pool::slow::waits::LastResort;
use crate::pool::slow::{Locked, Parts, Reach, SlowPath, fences};
use crate::streams::NO_STREAM;
use crate::{Backend, Error, Platform};

/// Takes back the records of finished work before a table grows. Tables that were sized for this many blocks, or that
/// cannot grow, are waited for instead.
pub(crate) fn make_room<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    state: Locked<'a, P>,
    deadline: &mut Deadline,
) -> Result<Locked<'a, P>, Error<B::Error>> {
    if state.has_room_for_cut() || state.pending().used_records() == 0 || state.ensure_running().is_err() {
        return Ok(state);
    }
    let mut last_resort = LastResort::new(pool, &state, NO_STREAM, false);
    if state.deferred_bytes() > 0 || state.streams().most_awaited() > 1 {
        SlowPath::run(pool, state, deadline, |slow| fences::poll(slow, NO_STREAM))?;
    } else {
        drop(state);
    }
    loop {
        let mut state = pool.lock();
        state.drop_passed_ranges();
        state.grow_tables_unless_plenty();
        if state.has_room_for_cut() {
            return Ok(state);
        }
        drop(state);
        if !last_resort.wait(pool, Reach::Nobody, deadline)? {
            return Ok(pool.lock());
        }
    }
}
