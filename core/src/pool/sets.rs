//! Private sets: the memory of captured graphs, each in a zone of its own.

use super::node::FIRST_PRIVATE_ZONE;
use crate::placement::Zone;
use crate::table::Table;
use crate::{PrivateSet, Refusal, TableSource};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SetState {
    InUse,
    /// To be released by the first grace period with a higher number than this.
    Abandoned(u64),
    Released,
}

/// The latest set of each private zone.
pub(super) struct Sets(Table<(PrivateSet, SetState)>);

impl Sets {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self(Table::new(source))
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.0.bytes()
    }

    pub(super) fn create(&mut self) -> Result<PrivateSet, Refusal> {
        if let Some(entry) = self.0.iter_mut().find(|(_, state)| *state == SetState::Released) {
            // The zone is in the low bits, and its generation above them.
            *entry = (PrivateSet(entry.0.0.wrapping_add(1 << Zone::BITS)), SetState::InUse);
            return Ok(entry.0);
        }
        let zone = Zone::try_from(self.0.len() + usize::from(FIRST_PRIVATE_ZONE));
        let set = PrivateSet(zone.map_err(|_| Refusal::Unsupported("more than 65,532 private sets"))?.into());
        self.0.push((set, SetState::InUse)).map(|()| set)
    }

    /// Changes the state of `set`, which must be `from`, and returns its zone.
    pub(super) fn change(&mut self, set: PrivateSet, from: SetState, to: SetState) -> Result<Zone, Refusal> {
        let zone = set.0 as Zone;
        let entry = self.0.get_mut(usize::from(zone.wrapping_sub(FIRST_PRIVATE_ZONE)));
        entry.filter(|entry| **entry == (set, from)).ok_or(Refusal::UnknownSet)?.1 = to;
        Ok(zone)
    }

    pub(super) fn zone_of(&mut self, set: PrivateSet) -> Result<Zone, Refusal> {
        self.change(set, SetState::InUse, SetState::InUse)
    }

    /// The set that has `zone`, if that is a private one.
    pub(super) fn owner_of(&self, zone: Zone) -> Option<PrivateSet> {
        self.0.get(usize::from(zone.checked_sub(FIRST_PRIVATE_ZONE)?)).map(|&(set, _)| set)
    }

    /// The zones of the sets that have not been released.
    pub(super) fn zones(&self) -> impl Iterator<Item = Zone> {
        self.0.iter().filter(|(_, state)| *state != SetState::Released).map(|&(set, _)| set.0 as Zone)
    }

    /// A set that was abandoned before the grace period `grace` began, with its state.
    pub(super) fn abandoned_before(&self, grace: u64) -> Option<(PrivateSet, SetState)> {
        self.0
            .iter()
            .copied()
            .find(|&(_, state)| matches!(state, SetState::Abandoned(after) if after < grace))
    }

    pub(super) fn any_abandoned(&self) -> bool {
        self.abandoned_before(u64::MAX).is_some()
    }

    pub(super) fn all_released(&self) -> bool {
        self.0.iter().all(|(_, state)| *state == SetState::Released)
    }
}
