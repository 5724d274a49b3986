//! The policy of the slow path: what to do next for a request that the warm path could not serve.

use super::spot::{Search, Spot};
use super::{FIRST_PRIVATE_ZONE, LARGE_ZONE, SMALL_ZONE, State, Tenant};
use crate::placement::{Role, Zone};
use crate::streams::{NO_STREAM, Slot};
use crate::table::{Id, NIL};
use crate::{Block, Mode, PoolConfig, Range, Refusal, Request};

/// The least that `Steady` lets other streams keep pending before it waits for them.
const LEAST_PENDING_BUDGET: u64 = 256 << 20;
/// Deferred blocks that it allows likewise. A loop that outruns the device stops growing here, however small its blocks.
const DEFERRED_BUDGET: u32 = 256;

/// A request in the pool's terms.
#[derive(Clone, Copy)]
pub(crate) struct Want {
    pub(crate) request: Request,
    /// The block to lengthen to `request.size`, instead of making a new one.
    pub(crate) extends: Option<Block>,
    /// The addresses to take.
    pub(crate) len: u64,
    /// At least the unit.
    pub(crate) align: u64,
    pub(crate) zone: Zone,
    pub(crate) slot: Slot,
    pub(crate) taker: Slot,
}

/// How hard a slow path is trying. Each level is tried when the one before has run short.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    /// What the mode prefers.
    Relaxed,
    /// Waits, moves pages and asks siblings, whatever the mode.
    Pressed,
    /// Waits for everything, and weighs every hole.
    Desperate,
}

/// What a slow path has already done at its present effort.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    pub(crate) effort: Effort,
    pub(crate) polled: bool,
    pub(crate) settled: bool,
    /// Lanes that it may still wait for on behalf of deferred blocks.
    pub(crate) orders_left: u32,
    pub(crate) newest: Option<Id>,
}

impl Progress {
    pub(crate) fn new(effort: Effort) -> Self {
        Self { effort, polled: false, settled: false, orders_left: Slot::MAX.into(), newest: None }
    }
}

/// What to do with the lock released.
pub(crate) enum Step {
    /// Nothing: `range` of `hole` can be occupied at once.
    Occupy { hole: Id, range: Range },
    /// See which fences have passed.
    Poll,
    /// Order the taker after this lane.
    Follow(Slot),
    /// Wait for all pending memory.
    Settle,
    /// Get another segment or reservation.
    Extend,
    /// Wait for and back `range` of `hole`, which lacks `missing` bytes of pages.
    Prepare { hole: Id, range: Range, missing: u64 },
}

impl State {
    pub(crate) fn want(&mut self, request: &Request) -> Result<Want, Refusal> {
        self.ensure_running()?;
        let len = self.space.len_for(request.size, self.properties.tail_padding)?;
        if !request.align.is_power_of_two() {
            return Err(Refusal::BadAlignment(request.align));
        }
        let slot = self.enrol(request.stream)?;
        let (align, zone) = (request.align.max(self.space.unit()), self.zone_for(len, slot));
        Ok(Want { request: *request, extends: None, len, align, zone, slot, taker: self.taker(slot) })
    }

    /// Resizes a live block if it need not get longer, and otherwise says what it lacks.
    pub(crate) fn resize(&mut self, block: Block, size: u64) -> Result<Option<Want>, Refusal> {
        self.ensure_running()?;
        let (id, len) = (self.space.resolve(block)?, self.space.len_for(size, self.properties.tail_padding)?);
        if self.is_pinned(id) {
            return Err(Refusal::Pinned);
        }
        let node = self.space.nodes[id];
        let slot = node.slot();
        if len > node.len {
            let (request, align, taker) = (Request::new(size), self.space.unit(), self.taker(slot));
            let want = Want {
                request,
                extends: Some(block),
                len: len - node.len,
                align,
                zone: node.zone,
                slot,
                taker,
            };
            return Ok(Some(want));
        }
        // Other streams may still be using the tail of a block with uses, so that keeps its length.
        if len < node.len && node.extra.tenant().uses == NIL {
            self.reserve_cut()?;
            let tail = self.space.edit().split(id, len);
            self.stats.remove_live(0, node.len - len);
            self.vacate(tail, self.timeline.lanes.now(slot));
        }
        self.set_size(id, size, None);
        Ok(None)
    }

    fn set_size(&mut self, block: Id, size: u64, inherited: Option<u32>) {
        let node = &mut self.space.nodes[block];
        let old = node.extra.tenant();
        node.extra = Tenant { size, inherited: inherited.unwrap_or(old.inherited), ..old }.into();
        self.stats.remove_live(old.size.saturating_sub(size), 0);
        self.stats.add_live(size.saturating_sub(old.size), 0);
    }

    /// The live block that `want` lengthens, if `addr` is still where it ends.
    fn extended(&self, block: Block, want: &Want) -> Result<Id, Refusal> {
        let id = self.space.resolve(block)?;
        let len = self.space.len_for(want.request.size, self.properties.tail_padding)?;
        // Another thread may have resized it while the lock was released.
        if self.space.nodes[id].len + want.len == len { Ok(id) } else { Err(Refusal::Busy) }
    }

    /// Decides the next step.
    pub(crate) fn plan(
        &mut self,
        want: &Want,
        config: &PoolConfig,
        progress: &mut Progress,
    ) -> Result<Step, Refusal> {
        self.ensure_running()?;
        if let Some(block) = want.extends {
            let node = &self.space.nodes[self.extended(block, want)?];
            let spot = self.spot_at(want, node.next, node.end()).filter(|_| node.zone < FIRST_PRIVATE_ZONE);
            return spot.map(Self::step_to).ok_or(Refusal::NoRoom);
        }
        if let Some(spot) = self.hinted_spot(want).filter(|_| progress.effort == Effort::Relaxed) {
            return Ok(Self::step_to(spot));
        }
        let may_wait = self.captures == 0;
        let desperate = progress.effort == Effort::Desperate;
        if desperate
            && may_wait
            && self.pending_bytes() > 0
            && !core::mem::replace(&mut progress.settled, true)
        {
            return Ok(Step::Settle);
        }

        let search = Search { waiting: false, exhaustive: desperate, newest: progress.newest };
        let ready = self.best_spot(want, search);
        let lacking = ready.map_or(u64::MAX, |spot| spot.cost);
        let foreign = self.timeline.lanes.pending_for(want.taker) + self.deferred_bytes;
        if lacking > 0 && foreign > 0 && may_wait {
            if !core::mem::replace(&mut progress.polled, true) {
                return Ok(Step::Poll);
            }
            let budget =
                config.pending_budget.unwrap_or(LEAST_PENDING_BUDGET.max(self.stats.peak_live_bytes / 4));
            let over_budget = foreign > budget || self.deferred_blocks > DEFERRED_BUDGET;
            if config.mode == Mode::Tight || progress.effort > Effort::Relaxed || over_budget {
                if let Some(lane) = self.deferring_lane(want.taker).filter(|_| progress.orders_left > 0) {
                    progress.orders_left -= 1;
                    return Ok(Step::Follow(lane));
                }
                let waiting = self.best_spot(want, Search { waiting: true, ..search });
                if let Some(Spot { hole, range, missing, .. }) = waiting.filter(|spot| spot.cost < lacking)
                    && progress.orders_left > 0
                {
                    return Ok(Step::Prepare { hole, range, missing });
                }
            }
        }
        Ok(ready.map_or(Step::Extend, Self::step_to))
    }

    fn step_to(Spot { hole, range, missing, .. }: Spot) -> Step {
        if missing == 0 { Step::Occupy { hole, range } } else { Step::Prepare { hole, range, missing } }
    }

    fn hinted_spot(&mut self, want: &Want) -> Option<Spot> {
        let addr = want.request.hint?;
        let hole = self.space.node_at(addr)?;
        let zone = self.space.nodes[hole].zone;
        self.spot_at(want, hole, addr)
            .filter(|_| zone == want.zone || zone.max(want.zone) < FIRST_PRIVATE_ZONE)
    }

    /// The best place in the request's zone. As a last resort small and large blocks share their addresses.
    fn best_spot(&self, want: &Want, search: Search) -> Option<Spot> {
        let own = self.find_spot(want, want.zone, search);
        if !search.exhaustive || want.zone >= FIRST_PRIVATE_ZONE {
            return own;
        }
        let other =
            self.find_spot(want, if want.zone == SMALL_ZONE { LARGE_ZONE } else { SMALL_ZONE }, search);
        own.into_iter().chain(other).min_by_key(|spot| spot.cost)
    }

    /// Claims all that [`Step::Prepare`] needs.
    pub(crate) fn claim_spot(&mut self, hole: Id, range: Range) -> Result<Id, Refusal> {
        self.reserve_cut()?;
        Ok(self.claim(hole, self.widen_over_gaps(range)))
    }

    /// Gives `range` of `hole` to the request. It must be backed, and the taker ordered after its marks.
    pub(crate) fn occupy(&mut self, want: &Want, hole: Id, range: Range) -> Result<Block, Refusal> {
        let extended = want.extends.map(|block| self.extended(block, want)).transpose()?;
        // A whole hole needs no record, so an exact fit succeeds even with full tables.
        if self.space.nodes[hole].range() != range || self.marks_per_block > 0 {
            self.reserve_cut()?;
        }
        if want.request.addressed {
            self.space.reserve_listing()?;
        }
        let id = self.claim(hole, range);
        let node = &mut self.space.nodes[id];
        node.role = Role::OWNED;
        let inherits = self.timeline.consume(&mut node.extra.hole().marks, range.end());
        debug_assert!(!inherits || want.taker != NO_STREAM);
        let Some(block) = extended else {
            self.move_in(id, &want.request, want.slot, inherits);
            return Ok(self.space.handle(id));
        };
        self.space.edit().fuse(block);
        self.stats.add_live(0, range.len);
        self.set_size(block, want.request.size, inherits.then(|| self.inheritance(want.slot, true)));
        Ok(self.space.handle(block))
    }
}
