//! The slow path of allocating and resizing: carrying out the plan, with rising effort.

use super::errand::{Errand, Outcome, Stop};
use super::{Guard, Pool};
use crate::state::{Effort, Progress, Step, Want};
use crate::table::Id;
use crate::{Backend, Block, Capabilities, Error, EventKind, Platform, Range, Request, Shortage};

/// Times that a request starts again because other threads had memory in transit when it ran short.
const RETRIES: u32 = 8;

type Served<E> = Result<(Block, Range), Error<E>>;

impl<B: Backend, P: Platform> Pool<B, P> {
    /// Changes a block's size and keeps its address and contents, or refuses with
    /// [`Refusal::NoRoom`](crate::Refusal::NoRoom) if the addresses after it are not free and ready.
    pub fn resize(&self, block: Block, size: u64) -> Result<(), Error<B::Error>> {
        let mut state = self.started()?;
        if let Some(want) = state.resize(block, size)? {
            return self.serve(state, &want).map(drop);
        }
        let idle = state.stats.idle_bytes;
        self.unlock_and_emit(state, || EventKind::Resized { addr: block.addr, size });
        self.keep_idle_budget(idle);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    pub(super) fn allocate_slowly(&self, request: Request) -> Served<B::Error> {
        let mut state = self.started()?;
        let want = state.want(&request)?;
        self.serve(state, &want)
    }

    fn serve(&self, mut state: Guard<'_, P>, want: &Want) -> Served<B::Error> {
        if let Step::Occupy { hole, range } =
            state.plan(want, &self.config, &mut Progress::new(Effort::Relaxed))?
        {
            let block = state.occupy(want, hole, range)?;
            self.unlock_and_emit(state, || event_of(want, block));
            return Ok((block, Range::new(block.addr, 0)));
        }
        let mut next = self.errand(state, false);
        let (mut stop, mut patient) = (Stop::Short(Shortage::Limit), true);
        for retries_left in (0..=RETRIES).rev() {
            let Some(mut errand) = next.take() else { break };
            errand.patient = patient;
            stop = match errand.pursue(want) {
                Ok(block) => return Ok((block, errand.zeros_in(Range::new(block.addr, want.request.size)))),
                Err(stop) => stop,
            };
            patient = errand.patient;
            errand.give_back_growth();
            let is_final = matches!(stop, Stop::Error(_)) || errand.ran_alone();
            drop(errand);
            if !is_final && retries_left > 0 {
                // Starting only when alone keeps two threads from each holding half of what the other needs.
                next = self.await_others(|state| self.errand(state, true)).ok();
            }
        }
        Err(self.explain(stop, want.request.size))
    }
}

fn event_of(want: &Want, block: Block) -> EventKind {
    let Request { size, stream, .. } = want.request;
    match want.extends {
        Some(_) => EventKind::Resized { addr: block.addr, size },
        None => EventKind::Allocated { addr: block.addr, size, stream },
    }
}

impl<B: Backend, P: Platform> Errand<'_, B, P> {
    fn pursue(&mut self, want: &Want) -> Outcome<Block, B> {
        for effort in [Effort::Relaxed, Effort::Pressed] {
            match self.attempt(want, effort) {
                Err(Stop::Short(_)) => {}
                done => return done,
            }
        }
        self.attempt(want, Effort::Desperate)
    }

    fn attempt(&mut self, want: &Want, effort: Effort) -> Outcome<Block, B> {
        let pool = self.pool;
        self.progress = Progress::new(effort);
        loop {
            self.fresh = Range::default();
            let mut state = pool.state.lock();
            let (hole, range) = match state.plan(want, &pool.config, &mut self.progress)? {
                Step::Occupy { hole, range } => (hole, range),
                Step::Prepare { hole, range, missing } => {
                    let claim = state.claim_spot(hole, range)?;
                    drop(state);
                    let prepared = self.prepare(want, claim, missing);
                    state = pool.state.lock();
                    let hole = state.unclaim(claim);
                    if !prepared? {
                        continue;
                    }
                    (hole, range)
                }
                step => {
                    drop(state);
                    self.carry_out(step, want)?;
                    continue;
                }
            };
            let block = state.occupy(want, hole, range)?;
            pool.unlock_and_emit(state, || event_of(want, block));
            return Ok(block);
        }
    }

    fn carry_out(&mut self, step: Step, want: &Want) -> Outcome<(), B> {
        match step {
            Step::Poll => self.poll(want.taker),
            Step::Follow(lane) => self.follow(lane, want.taker).map(drop),
            Step::Settle => self.settle(false).map(drop),
            _ => self.extend(want),
        }
    }

    /// Makes a claim ready for the taker. Returns `false` if work on it did not finish, so another must be found.
    fn prepare(&mut self, want: &Want, claim: Id, missing: u64) -> Outcome<bool, B> {
        self.ensure_affordable(missing)?;
        // The claim's marks cannot change, but a lane remembers only a few waits: so go through them once.
        let mut from = 0;
        loop {
            let state = self.pool.state.lock();
            let node = &state.space.nodes[claim];
            let range = node.range();
            let obstacles = state.timeline.obstacles(node.extra.hole().marks.first, want.taker);
            let next = { obstacles }.find(|mark| mark.start >= from).copied();
            drop(state);
            let Some(mark) = next else { return self.back(range).map(|()| true) };
            if !self.follow(mark.slot, want.taker)? {
                return Ok(false);
            }
            // A host wait is looked at again, since it may have passed only some of the lane's epochs.
            if self.pool.state.lock().timeline.lanes.precedes(mark.stamp(), want.taker) {
                from = mark.end;
            }
        }
    }

    fn zeros_in(&self, block: Range) -> Range {
        let zeros = Range::between(self.fresh.addr.max(block.addr), self.fresh.end().min(block.end()));
        let known = zeros.len > 0 && self.pool.state.lock().can(Capabilities::ZEROED);
        if known { zeros } else { Range::new(block.addr, 0) }
    }
}
