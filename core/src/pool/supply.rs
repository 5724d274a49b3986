//! Getting and returning whole regions: segments and reservations.

use super::Guard;
use super::errand::{Errand, Outcome, Stop};
use crate::state::{Effort, LARGE_ZONE, SMALL_ZONE, Want};
use crate::table::Id;
use crate::{Backend, Fault, MemoryKind, Mode, Platform, Properties, Range, Shortage, round_up};

/// Small blocks and private sets need fewer addresses, and a device has only so many.
const SMALL_RESERVATION_SHARE: u64 = 64;
const PRIVATE_RESERVATION_SHARE: u64 = 16;

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    /// Adds a region that `want` fits in.
    pub(super) fn extend(&mut self, want: &Want) -> Outcome<(), B> {
        let (properties, page_slack) = {
            let state = self.pool.state.lock();
            (state.properties, state.page_slack)
        };
        if properties.kind == MemoryKind::Fixed
            || self.pool.platform.budget().limit().is_some_and(|limit| want.len > limit)
        {
            return Err(Stop::Short(Shortage::Limit));
        }
        let slack = match properties.kind {
            MemoryKind::Pages => want.align.max(properties.page_size) - (properties.page_size - page_slack),
            // If the last segment did not do, its base was off the alignment.
            _ if self.progress.newest.is_some() => want.align,
            _ => want.align - properties.alignment,
        };
        let least = round_up(want.len.saturating_add(slack), properties.page_size);
        let Some(least) = least.filter(|&least| least <= properties.largest_region) else {
            self.ensure_affordable(want.len)?;
            return Err(Stop::Short(Shortage::BlockTooLarge));
        };
        let grant = match properties.kind {
            MemoryKind::Pages => self.reserve(least, want, &properties)?,
            _ => self.take_segment(least)?,
        };
        let added = self.pool.state.lock().add_region(grant, want.zone);
        match added {
            Ok(hole) => self.progress.newest = Some(hole),
            Err(refusal) => {
                self.pool.return_grant(grant)?;
                return Err(refusal.into());
            }
        }
        Ok(())
    }

    /// Reserves plenty of addresses, or as many as the backend will give, and no fewer than `least`.
    fn reserve(&mut self, least: u64, want: &Want, properties: &Properties) -> Outcome<Range, B> {
        let share = match want.zone {
            LARGE_ZONE => 1,
            SMALL_ZONE => SMALL_RESERVATION_SHARE,
            _ => PRIVATE_RESERVATION_SHARE,
        };
        let mut len = properties.reservation.min(properties.largest_region) / share;
        loop {
            len = (len & !(properties.page_size - 1)).max(least);
            match self.pool.driver().reserve(len) {
                Err(Fault::Exhausted) if len > least => len /= 2,
                Err(Fault::Exhausted)
                    if self.progress.effort > Effort::Relaxed && self.release_reservations()? => {}
                Err(Fault::Exhausted) => {
                    self.ensure_affordable(want.len)?;
                    return Err(Stop::Short(Shortage::Addresses));
                }
                reserved => return Ok(Range::new(reserved?, len)),
            }
        }
    }

    /// Releases the reservations that have no block in them. Returns whether there were any.
    fn release_reservations(&mut self) -> Outcome<bool, B> {
        self.release_idle(u64::MAX)?;
        let mut any = false;
        loop {
            let state = self.pool.state.lock();
            let Some(hole) = state.find_empty_reservation().filter(|_| state.captures == 0) else {
                return Ok(any);
            };
            self.release_region(state, hole)?;
            any = true;
        }
    }

    fn take_segment(&mut self, len: u64) -> Outcome<Range, B> {
        let pool = self.pool;
        // Idle segments are all too small, or they would have served. `Steady` trades in only what is ready,
        // and less than it takes: every miss then leaves it holding more, so a repeating workload stops missing.
        if pool.config.mode == Mode::Tight {
            self.release_idle(u64::MAX)?;
        } else {
            self.trade_in(len)?;
        }
        loop {
            let taken = pool.charge(len, len).and_then(|_| {
                Ok(pool.driver().allocate_segment(len).inspect_err(|_| pool.platform.budget().refund(len))?)
            });
            match taken {
                Err(Stop::Short(shortage)) if self.progress.effort > Effort::Relaxed => {
                    if self.release_idle(len)? == 0 && !self.ask_siblings(len) {
                        return Err(Stop::Short(shortage));
                    }
                }
                taken => return Ok(Range::new(taken?, len)),
            }
        }
    }

    fn trade_in(&mut self, mut allowance: u64) -> Outcome<(), B> {
        let patient = core::mem::replace(&mut self.patient, false);
        let traded = (|| {
            while let Some((state, hole, segment)) =
                self.obtain_idle(allowance)?.filter(|idle| idle.2.len < allowance)
            {
                allowance -= segment.len;
                self.release_region(state, hole)?;
            }
            Ok(())
        })();
        self.patient = patient;
        traded
    }

    /// Gives the region that `hole` fills back to the backend. If that fails, the pool keeps it.
    pub(super) fn release_region(&self, mut state: Guard<'_, P>, hole: Id) -> Outcome<u64, B> {
        let zone = state.space.nodes[hole].zone;
        let Some(grant) = state.remove_region(hole) else { return Ok(0) };
        drop(state);
        let returned = self.pool.return_grant(grant);
        if returned.is_err() {
            self.pool.state.lock().add_region(grant, zone)?;
        }
        returned.map(|()| grant.len)
    }
}

impl<B: Backend, P: Platform> super::Pool<B, P> {
    /// Returns a region that the state no longer holds, by the call that matches how it was got.
    pub(super) fn return_grant(&self, grant: Range) -> Outcome<(), B> {
        let kind = self.state.lock().properties.kind;
        match kind {
            MemoryKind::Pages => return Ok(self.driver().release(grant)?),
            MemoryKind::Segments => self.driver().free_segment(grant)?,
            MemoryKind::Fixed => {}
        }
        self.platform.budget().refund(grant.len);
        Ok(())
    }
}
