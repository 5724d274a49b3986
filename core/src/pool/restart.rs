//! Saving a list of what a pool has, and restoring it over the memory that has outlived the pool.

use super::slow::{Outcome, Parts, SlowPath, Stop, fences};
use crate::inventory::Unsealed;
use crate::pages::RegionMemory;
use crate::{
    Backend, BlockInfo, Entry, Error, Fault, Inventory, Platform, Range, Refusal, Restored, Shortage,
};

pub(crate) fn save<'b, 'k, B: Backend, P: Platform, I: Iterator<Item = Entry<'k>>>(
    pool: &Parts<B, P>,
    buffer: &'b mut [u8],
    keys: impl Fn() -> I,
) -> Result<Unsealed<'b>, Refusal> {
    let state = pool.lock_started()?;
    Unsealed::write(buffer, state.inventory_layout()?, || state.entries().chain(keys()))
}

/// The pool learns of no page until nothing can fail, so that it never unmaps one after a failure.
pub(crate) fn restore<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    list: &Inventory<'_>,
    found: &mut dyn FnMut(BlockInfo),
) -> Result<Restored, Error<B::Error>> {
    let mut state = pool.lock_started()?;
    state.plan_restore(list)?;
    state.ensure_may_wait()?;
    let mut regions = state.prepare_regions(list)?;
    let page = state.pages().is_paged().then(|| state.properties().page_size);
    SlowPath::run(pool, state, &mut pool.deadline(), |_| {
        // Work from before the restart may still use memory that the list has as free.
        fences::quiesce(pool, pool.lock())?;
        if let Some(page) = page {
            regions.iter_mut().try_for_each(|region| find_pages(pool, region, page))?;
        }
        let held = regions.iter().map(RegionMemory::held_bytes).fold(0, u64::saturating_add);
        let mut charge = pool.budgets().charge_whole(held).ok_or(Stop::Short(Shortage::Limit))?;
        Ok(pool.lock().restore(list, regions, &mut charge, found)?)
    })
}

/// Takes a reservation again, and notes which of its pages are still mapped. Pages come and go with no call from the
/// program, so only the backend can tell.
fn find_pages<B: Backend, P: Platform>(
    pool: &Parts<B, P>,
    region: &mut RegionMemory,
    page: u64,
) -> Outcome<(), B> {
    let explain = |fault| match fault {
        Fault::Unsupported => Refusal::Unsupported("restoring without `reserve_at` and `is_mapped`").into(),
        Fault::Exhausted => Stop::Short(Shortage::Addresses),
        failed => Stop::from(failed),
    };
    pool.counted_backend().reserve_at(region.backend_range()).map_err(explain)?;
    for index in 0..region.usable.len / page {
        let page = Range::new(region.usable.addr + index * page, page);
        if pool.counted_backend().is_mapped(page).map_err(explain)? {
            region.note_found(page);
        }
    }
    Ok(())
}
