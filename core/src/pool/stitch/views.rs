//! Making views with the backend, and giving them up: when too many are kept, and before their pages go.

use crate::pages::{View, ViewId};
use crate::pool::slow::policy::MOST_VIEWS_SEARCHED;
use crate::pool::slow::{Locked, Outcome, Parts, SlowPath, fences, policy, waits};
use crate::table::Id;
use crate::{Backend, Fault, Platform, Range, round_up};

/// Freeing many stitched blocks can leave many views above the bounds. One request gives up no more than this.
const MOST_GIVEN_UP: usize = 8;

/// Maps the pages under the claimed `pieces` in a new view that starts on `align`. `None` if none can be had.
pub(crate) fn make<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    pieces: Id,
    align: u64,
) -> Outcome<Option<ViewId>, B> {
    let (pool, state) = (slow.pool, slow.pool.lock());
    let homes = state.space().chain(pieces).map(|piece| state.node(piece).range());
    let len: u64 = homes.map(|piece| state.pages().pages_around(piece).len).sum();
    let align = align.max(state.properties().page_size);
    let len = len.saturating_add(align - state.sizes().backend_page_size());
    let is_too_long = len > state.properties().largest_region;
    drop(state);
    if is_too_long || !make_room(slow)? {
        return Ok(None);
    }
    let base = loop {
        match pool.counted_backend().reserve(len) {
            Err(Fault::Exhausted) if give_up_oldest(slow)? => {}
            Err(Fault::Exhausted) => return Ok(None),
            reserved => break reserved?,
        }
    };
    let (reservation, addr) = (Range::new(base, len), round_up(base, align).unwrap_or(base));
    let added = pool.lock().add_view(reservation, addr, pieces);
    let view = added.inspect_err(|_| _ = pool.counted_backend().release(reservation))?;
    let len = pool.lock().views()[view].len();
    let Err(fault) = remap(pool, view, len) else { return Ok(Some(view)) };
    let mut state = pool.lock();
    state.views_mut().leave(view, 0);
    if matches!(fault, Fault::Unsupported) {
        state.lose_aliasing();
    }
    // What cannot be undone now stays on the list, for a later slow path.
    let _ = state.may_wait().then(|| cut(pool, state, view, 0));
    if let Fault::Failed(_) = fault { Err(fault.into()) } else { Ok(None) }
}

/// Removes the mappings that views have of the idle `pages`, whose work has finished.
///
/// Each view loses all that follows too. Whatever work went through those addresses also had these pages.
pub(crate) fn remove_from_views<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    pages: Range,
) -> Outcome<(), B> {
    let pool = slow.pool;
    // Each search goes through them all, and freeing many stitched blocks can leave any number.
    while pool.lock().views().kept_count() > MOST_VIEWS_SEARCHED && give_up_oldest(slow)? {}
    loop {
        let find = || {
            let state = pool.lock();
            let found = state.views().over(pages);
            found.is_none_or(|(view, _)| !state.views()[view].is_being_cut()).then_some((state, found))
        };
        let (state, found) = slow.wait_for_threads(find)?;
        let Some((view, offset)) = found else { return Ok(()) };
        cut(pool, state, view, offset)?;
    }
}

/// Gives up every kept view that it can. Returns whether there were any.
pub(crate) fn give_up_all<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<bool, B> {
    let mut any = false;
    while give_up_oldest(slow)? {
        any = true;
    }
    Ok(any)
}

/// Maps or unmaps pages of every view until it has as many bytes as `mapped` says. No other slow path may be under way.
pub(crate) fn remap_all<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mapped: fn(&View) -> u64,
) -> Outcome<(), B> {
    for_each(pool, |state, view| {
        let mapped = mapped(&state.views()[view]);
        drop(state);
        Ok(remap(pool, view, mapped)?)
    })
}

/// Releases the addresses of every view, as the pool closes. Nothing may be mapped in them.
pub(crate) fn release_all<B: Backend, P: Platform>(pool: &Parts<B, P>) -> Outcome<(), B> {
    for_each(pool, |state, view| {
        let reservation = state.views()[view].reservation();
        drop(state);
        pool.counted_backend().release(reservation)?;
        let mut state = pool.lock();
        state.remove_view_region(view, /* leaves_nodes: */ true);
        state.views_mut().remove(view);
        Ok(())
    })
}

/// Calls `act` on each view, and gives it the lock.
fn for_each<'a, B: Backend, P: Platform>(
    pool: &'a Parts<B, P>,
    mut act: impl FnMut(Locked<'a, P>, ViewId) -> Outcome<(), B>,
) -> Outcome<(), B> {
    let mut from = 0;
    loop {
        let state = pool.lock();
        let Some(view) = state.views().next(from) else { return Ok(()) };
        act(state, view)?;
        from = view + 1;
    }
}

/// Gives up kept views until they are within their bounds. Returns whether there is room for another, as there is
/// up to twice the bounds while their work is unfinished.
fn make_room<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<bool, B> {
    for _ in 0..MOST_GIVEN_UP {
        let is_short = slow.pool.backend.is_short_of_addresses();
        let state = slow.pool.lock();
        let (count, bytes) = (state.views().kept_count() as u64, state.views().kept_bytes());
        let exceeds =
            |times| policy::are_too_many_views(count / times, bytes / times, state.pages().held_bytes());
        let (is_full, is_overfull, may_wait) = (is_short || exceeds(1), exceeds(2), state.may_wait());
        drop(state);
        if !is_full || !give_up_oldest(slow)? {
            return Ok(!is_overfull || !may_wait);
        }
    }
    Ok(true)
}

/// Gives up what no block needs of the view that was used least recently, once its work has finished. Returns whether it
/// did give one up.
fn give_up_oldest<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<bool, B> {
    let (mut has_polled, mut has_waited) = (false, !slow.waits_for_work);
    loop {
        let state = slow.pool.lock();
        let work = |view: &View| view.last_work().filter(|&point| !state.streams().has_passed(point));
        let kept = || {
            state
                .views()
                .kept()
                .take(MOST_VIEWS_SEARCHED)
                .filter(|(_, view)| !view.is_being_cut() && state.may_wait())
        };
        // Those whose work is still queued go last.
        let oldest = kept().find(|(_, view)| work(view).is_none()).or_else(|| kept().next());
        let Some((id, view)) = oldest else { return Ok(false) };
        let Some(point) = work(view) else {
            let (needed, _transit) = (view.needed(), slow.ensure_transit());
            // A view that the driver will not unmap now is still there for a later try, and costs no memory.
            return Ok(cut(slow.pool, state, id, needed).is_ok());
        };
        drop(state);
        if !core::mem::replace(&mut has_polled, true) {
            fences::poll_until(slow.pool, point)?;
        } else if !core::mem::replace(&mut has_waited, true) {
            waits::has_finished(waits::wait_for(slow, point.stream()))?;
        } else {
            return Ok(false);
        }
    }
}

/// Takes all but the first `len` bytes from a view, and releases it if nothing is left. No work may still reach them.
fn cut<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    mut state: Locked<P>,
    id: ViewId,
    len: u64,
) -> Outcome<(), B> {
    let mapped = state.views_mut()[id].begin_cut(len);
    drop(state);
    let mut result = remap(pool, id, mapped);
    let mut state = pool.lock();
    let reservation = state.views()[id].reservation();
    if result.is_ok() && state.views()[id].len() == 0 {
        // The region goes first, since the backend may at once give its addresses to another thread.
        state.remove_view_region(id, /* leaves_nodes: */ false);
        drop(state);
        result = pool.counted_backend().release(reservation);
        state = pool.lock();
        if result.is_ok() {
            state.views_mut().remove(id);
            return Ok(());
        }
    }
    state.views_mut().end_cut(id, result.is_err());
    Ok(result?)
}

/// Maps or unmaps pages at the end of what a view has, until that is `len` bytes or a call fails.
fn remap<B: Backend, P: Platform>(pool: &Parts<B, P>, view: ViewId, len: u64) -> Result<(), Fault<B::Error>> {
    loop {
        let state = pool.lock();
        let (addr, mapped) = (state.views()[view].addr(), state.views()[view].mapped());
        if mapped == len {
            return Ok(());
        }
        let (page, start) = state.pages().page_in(view, if mapped < len { mapped } else { mapped - 1 });
        drop(state);
        let mapped = if mapped < len {
            pool.counted_backend().alias(page.home, addr + start).map(|()| start + page.home.len)?
        } else {
            pool.counted_backend().unalias(Range::new(addr + start, page.home.len)).map(|()| start)?
        };
        pool.lock().views_mut().set_mapped(view, mapped);
    }
}
