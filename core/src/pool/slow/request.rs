//! A request in the pool's terms.

use super::policy::{self, Policy};
use crate::placement::Zone;
use crate::pool::state::{FIRST_PRIVATE_ZONE, OWN_ZONE, Placing, SMALL_ZONE, State, Watch};
use crate::streams::{NO_STREAM, StreamIndex};
use crate::{Block, MemoryKind, Refusal, Request, round_up};

#[derive(Clone, Copy)]
pub(crate) struct ResolvedRequest {
    pub(crate) request: Request,
    /// The block to lengthen to `request.size`, instead of making a new one.
    pub(crate) extends: Option<Block>,
    /// The addresses to take.
    pub(crate) len: u64,
    /// At least the pool's alignment.
    pub(crate) align: u64,
    pub(crate) zone: Zone,
    pub(crate) stream: StreamIndex,
    /// See [`State::reuser`].
    pub(crate) reuser: StreamIndex,
    /// If the block is to be checked.
    pub(crate) watch: Option<Watch>,
}

impl ResolvedRequest {
    pub(crate) fn new(state: &mut State, request: Request) -> Result<Self, Refusal> {
        state.ensure_running()?;
        let len = state.sizes().len_for(request.size)?;
        if !request.align.is_power_of_two() {
            return Err(Refusal::BadAlignment(request.align));
        }
        let stream = if request.is_declared { NO_STREAM } else { state.register_own(request.stream)? };
        let align = request.align.max(state.sizes().align_for(request.size));
        let zone =
            if state.sizes().is_slab(len, request.align) { SMALL_ZONE } else { state.zone_for(len, stream) };
        let zone = request.set.map_or(Ok(zone), |set| state.sets().zone_of(set))?;
        let want = Self {
            request,
            extends: None,
            len,
            align,
            zone,
            stream,
            reuser: state.reuser(stream),
            watch: None,
        };
        if request.has_own_pages {
            return want.with_own_pages(state);
        }
        if zone >= FIRST_PRIVATE_ZONE {
            state.add_zone(zone)?;
        }
        Ok(want)
    }

    /// The request for a checked block, with its red zones or its guard pages. It must be for ordinary public memory.
    pub(crate) fn watched(self, state: &State, watch: Watch) -> Result<Self, Refusal> {
        let reuser = if watch.wants_finished { NO_STREAM } else { self.reuser };
        let want = Self { watch: Some(watch), reuser, ..self };
        let Placing::Between { front, back } = watch.placing else { return want.with_own_pages(state) };
        let padded = self.len.max(self.request.size.saturating_add(back)).saturating_add(front);
        let (len, align) = (state.sizes().len_for(padded)?, self.align.max(state.sizes().align_for(padded)));
        Ok(Self { len, align, zone: state.zone_for(len, self.stream), ..want })
    }

    /// The addresses that stay unmapped on each side of the block.
    pub(crate) fn guard(&self, state: &State) -> u64 {
        let is_guarded = matches!(self.watch, Some(Watch { placing: Placing::Guarded { .. }, .. }));
        if is_guarded { state.properties().page_size } else { 0 }
    }

    fn with_own_pages(self, state: &State) -> Result<Self, Refusal> {
        if self.is_private() || self.request.is_exact || state.properties().kind == MemoryKind::Fixed {
            return Err(Refusal::Unsupported(
                "own pages in a private set, in fixed ranges or at a given address",
            ));
        }
        let len =
            round_up(self.len, state.properties().page_size).ok_or(Refusal::TooLarge(self.request.size))?;
        Ok(Self { len, zone: OWN_ZONE, ..self })
    }

    pub(crate) fn is_private(&self) -> bool {
        self.zone >= FIRST_PRIVATE_ZONE
    }

    /// Fails if another thread has released its set meanwhile.
    pub(crate) fn ensure_set_exists(&self, state: &State) -> Result<(), Refusal> {
        self.request.set.map_or(Ok(()), |set| state.sets().zone_of(set).map(drop))
    }

    pub(crate) fn private_zone(&self) -> Option<Zone> {
        self.is_private().then_some(self.zone)
    }

    /// Whether its private zone takes public memory as it needs it, instead of having regions of its own.
    pub(crate) fn borrows(&self, state: &State) -> bool {
        self.is_private() && policy::sets_borrow(state)
    }

    /// Its own zone, or the one that it borrows from first.
    pub(crate) fn public_zone(&self, state: &State) -> Zone {
        if self.is_private() { state.sizes().public_zone(self.len) } else { self.zone }
    }

    /// The zones that it may take memory from, in the order of preference.
    pub(crate) fn zones(&self, state: &State, policy: &Policy) -> impl Iterator<Item = Zone> + use<> {
        let (public, borrows) = (self.public_zone(state), self.borrows(state));
        let shares = borrows || self.zone < OWN_ZONE;
        let others = policy.other_zones(state, public).filter(move |_| shares);
        [Some(self.zone), borrows.then_some(public)].into_iter().flatten().chain(others)
    }

    /// The request as it applies in `zone`. A graph may be launched on any stream, so it borrows only
    /// memory whose work has finished. It borrows whole units, so that its own holes can be stitched later.
    pub(crate) fn applied_to(&self, state: &State, zone: Zone) -> Self {
        if !self.is_private() || zone == self.zone {
            return *self;
        }
        let unit = state.properties().page_size;
        let (len, align) = (round_up(self.len, unit).unwrap_or(u64::MAX), self.align.max(unit));
        Self { len, align, reuser: NO_STREAM, ..*self }
    }
}
