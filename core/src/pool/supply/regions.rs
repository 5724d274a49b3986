//! Getting another region when no hole is long enough: a reservation of addresses, or a segment.

use super::{pages, reclaim};
use crate::budget::Charge;
use crate::placement::Zone;
use crate::pool::slow::{Outcome, ResolvedRequest, SlowPath, Stop};
use crate::pool::state::{LARGE_ZONE, MEDIUM_ZONE, OWN_ZONE, SMALL_ZONE};
use crate::pool::stitch::views;
use crate::table::Id;
use crate::{Backend, Fault, MemoryKind, Platform, Range, Shortage, round_up};

/// Small blocks and private sets need fewer addresses, and a device has only so many.
const SMALL_RESERVATION_SHARE: u64 = 64;
const MEDIUM_RESERVATION_SHARE: u64 = 2;
const PRIVATE_RESERVATION_SHARE: u64 = 16;
/// On the host, even addresses count against some limits, such as that on locked memory. So there a reservation is no
/// larger than half of all that the pool has, or than this many of the block, or than this many bytes.
const BLOCKS_IN_HOST_RESERVATION: u64 = 2;
const FIRST_HOST_RESERVATION: u64 = 64 << 20;

/// Adds a region that `want` fits in, and returns its hole. `again` says that the last one did not do.
pub(crate) fn add_region<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    want: &ResolvedRequest,
    again: bool,
) -> Outcome<Id, B> {
    let (pool, state) = (slow.pool, slow.pool.lock());
    let properties = *state.properties();
    let zone = if want.borrows(&state) { state.sizes().public_zone(want.len) } else { want.zone };
    // The block may have to start further in than the address that the backend gives.
    let slack = match properties.kind {
        MemoryKind::Pages => want.align.max(properties.page_size) - state.sizes().backend_page_size(),
        _ if again => want.align,
        _ => want.align - state.sizes().backend_alignment(),
    } + 2 * want.guard(&state);
    drop(state);
    if properties.kind == MemoryKind::Fixed {
        return Err(Stop::Short(Shortage::Limit));
    }
    // Of a reservation only whole pages can be used.
    let len = if properties.kind == MemoryKind::Pages {
        round_up(want.len, properties.page_size)
    } else {
        Some(want.len)
    };
    let least = len.and_then(|len| round_up(len.saturating_add(slack), properties.page_size));
    let Some(least) = least.filter(|&least| least <= properties.largest_region) else {
        pages::ensure_affordable(slow, want.len)?;
        return Err(Stop::Short(Shortage::BlockTooLarge));
    };
    let (range, mut charge) = match properties.kind {
        MemoryKind::Pages => (reserve(slow, zone, want.len, least)?, pool.budgets().take_charge(0)),
        _ => take_segment(slow, least)?,
    };
    let added = pool.lock().add_region(range, zone, &mut charge);
    added.or_else(|refusal| pages::return_region(pool, range).and(Err(refusal.into())))
}

/// Reserves plenty of addresses, or as many as the backend will give, and no fewer than `least`.
fn reserve<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    zone: Zone,
    block_len: u64,
    least: u64,
) -> Outcome<Range, B> {
    let share = match zone {
        LARGE_ZONE => 1,
        MEDIUM_ZONE => MEDIUM_RESERVATION_SHARE,
        SMALL_ZONE => SMALL_RESERVATION_SHARE,
        OWN_ZONE => u64::MAX,
        _ => PRIVATE_RESERVATION_SHARE,
    };
    let state = slow.pool.lock();
    let properties = *state.properties();
    let mut len = properties.reservation.min(properties.largest_region) / share;
    if properties.os_page > 0 {
        let reserved = state.space().regions.iter().map(|region| region.range.len).sum::<u64>();
        len = len.min(
            (reserved / 2).max(least.saturating_mul(BLOCKS_IN_HOST_RESERVATION)).max(FIRST_HOST_RESERVATION),
        );
    }
    drop(state);
    if properties.os_page > 0 {
        // The process may have capped its addresses since the pool started.
        len = len.min(slow.pool.backend.properties().reservation / share);
    }
    loop {
        len = (len & !(properties.page_size - 1)).max(least);
        match slow.pool.counted_backend().reserve(len) {
            Err(Fault::Exhausted) if len > least => len /= 2,
            Err(Fault::Exhausted) if slow.policy.reclaims_regions && release_reservations(slow)? => {}
            Err(Fault::Exhausted) => {
                pages::ensure_affordable(slow, block_len)?;
                return Err(Stop::Short(Shortage::Addresses));
            }
            reserved => return Ok(Range::new(reserved?, len)),
        }
    }
}

/// Releases the reservations that have no block in them. Returns whether there were any.
fn release_reservations<B: Backend, P: Platform>(slow: &mut SlowPath<B, P>) -> Outcome<bool, B> {
    reclaim::release_idle(slow, u64::MAX)?;
    Ok(views::give_up_all(slow)? | reclaim::release_empty_reservations(slow)?)
}

fn take_segment<'a, B: Backend, P: Platform>(
    slow: &mut SlowPath<'a, B, P>,
    len: u64,
) -> Outcome<(Range, Charge<'a, P::Lock>), B> {
    let pool = slow.pool;
    // Idle segments are all too small, or they would have served.
    if slow.policy.reuses_before_growing {
        reclaim::release_idle(slow, u64::MAX)?;
    } else {
        release_smaller_segments(slow, len)?;
    }
    if slow.policy.asks_siblings_before_growing {
        reclaim::spare_headroom(slow, len);
    }
    loop {
        let allocate = |charge| {
            let taken =
                pool.counted_backend().allocate_segment(len).map(|addr| (Range::new(addr, len), charge));
            pages::note_answer(pool, len, &taken);
            Ok(taken?)
        };
        match pages::charge(slow, len, len).and_then(allocate) {
            Err(Stop::Short(_))
                if slow.policy.reclaims_regions
                    && (reclaim::release_idle(slow, len)? > 0 || reclaim::ask_siblings(slow, len)) => {}
            taken => return taken,
        }
    }
}

/// Gives back less than `allowance`, the length of the segment that is about to be taken. Every miss thus leaves the
/// pool holding more, so a repeating workload stops missing.
fn release_smaller_segments<B: Backend, P: Platform>(
    slow: &mut SlowPath<B, P>,
    mut allowance: u64,
) -> Outcome<(), B> {
    while let Some((state, hole, segment)) = reclaim::find_idle(slow, allowance, true)?
        && segment.len < allowance
    {
        allowance -= segment.len;
        reclaim::release_region(slow.pool, state, hole)?;
    }
    Ok(())
}
