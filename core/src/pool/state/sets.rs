//! Private sets: the memory of captured graphs, each in a zone of its own.

use super::node::FIRST_PRIVATE_ZONE;
use crate::placement::Zone;
use crate::table::Table;
use crate::{PrivateSet, Refusal, Stream, TableSource};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SetState {
    InUse,
    /// To be released by the first grace period with a higher number than this.
    Abandoned(u64),
    Released,
}

#[derive(Clone, Copy)]
struct Entry {
    set: PrivateSet,
    state: SetState,
    /// The bytes that it has in public regions.
    borrowed: u64,
    /// Whether any view has been captured with it.
    has_views: bool,
    /// The stream whose requests may have its free memory, rather than run out.
    lends_to: Option<Stream>,
}

impl Entry {
    fn new(set: PrivateSet) -> Self {
        Self { set, state: SetState::InUse, borrowed: 0, has_views: false, lends_to: None }
    }
}

/// The latest set of each private zone.
pub(crate) struct Sets {
    entries: Table<Entry>,
    released: usize,
    abandoned: usize,
}

fn index_of(zone: Zone) -> usize {
    usize::from(zone.wrapping_sub(FIRST_PRIVATE_ZONE))
}

impl Sets {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self { entries: Table::new(source), released: 0, abandoned: 0 }
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.entries.bytes()
    }

    pub(crate) fn create(&mut self) -> Result<PrivateSet, Refusal> {
        if self.released > 0
            && let Some(entry) = self.entries.iter_mut().rev().find(|entry| entry.state == SetState::Released)
        {
            self.released -= 1;
            // The zone is in the low bits, and its generation above them.
            *entry = Entry::new(PrivateSet(entry.set.0.wrapping_add(1 << Zone::BITS)));
            return Ok(entry.set);
        }
        let zone = Zone::try_from(self.entries.len() + usize::from(FIRST_PRIVATE_ZONE));
        let set = PrivateSet(zone.map_err(|_| Refusal::Unsupported("more than 65,531 private sets"))?.into());
        self.entries.push(Entry::new(set)).map(|()| set)
    }

    fn entry(&mut self, set: PrivateSet, state: SetState) -> Result<&mut Entry, Refusal> {
        let entry = self.entries.get_mut(index_of(set.0 as Zone));
        entry.filter(|entry| (entry.set, entry.state) == (set, state)).ok_or(Refusal::UnknownSet)
    }

    /// Changes the state of `set`, which must be `from`, and returns its zone.
    pub(crate) fn change(&mut self, set: PrivateSet, from: SetState, to: SetState) -> Result<Zone, Refusal> {
        self.entry(set, from)?.state = to;
        let is_abandoned = |state| usize::from(matches!(state, SetState::Abandoned(_)));
        self.abandoned = self.abandoned + is_abandoned(to) - is_abandoned(from);
        self.released += usize::from(to == SetState::Released);
        Ok(set.0 as Zone)
    }

    pub(crate) fn zone_of(&self, set: PrivateSet) -> Result<Zone, Refusal> {
        let entry = self.entries.get(index_of(set.0 as Zone));
        let is_in_use = entry.is_some_and(|entry| (entry.set, entry.state) == (set, SetState::InUse));
        is_in_use.then_some(set.0 as Zone).ok_or(Refusal::UnknownSet)
    }

    /// The set that has `zone`, if that is a private one.
    pub(super) fn owner_of(&self, zone: Zone) -> Option<PrivateSet> {
        self.entries.get(index_of(zone)).map(|entry| entry.set)
    }

    pub(super) fn note_loan(&mut self, zone: Zone, bytes: u64, is_for_view: bool) {
        if let Some(entry) = self.entries.get_mut(index_of(zone)) {
            (entry.borrowed, entry.has_views) = (entry.borrowed + bytes, entry.has_views || is_for_view);
        }
    }

    /// The bytes that `zone` has borrowed, and whether it has views.
    pub(super) fn loans(&self, zone: Zone) -> (u64, bool) {
        self.entries.get(index_of(zone)).map_or((0, false), |entry| (entry.borrowed, entry.has_views))
    }

    pub(crate) fn lend(&mut self, set: PrivateSet, to: Option<Stream>) -> Result<(), Refusal> {
        self.entry(set, SetState::InUse).map(|entry| entry.lends_to = to)
    }

    /// The `index`th set that lends to `stream`.
    pub(crate) fn lender(&self, stream: Stream, index: usize) -> Option<PrivateSet> {
        let lends = |entry: &&Entry| entry.state == SetState::InUse && entry.lends_to == Some(stream);
        self.entries.iter().filter(lends).nth(index).map(|entry| entry.set)
    }

    /// The zones of the sets that have not been released.
    pub(super) fn zones(&self) -> impl Iterator<Item = Zone> {
        self.entries.iter().filter(|entry| entry.state != SetState::Released).map(|entry| entry.set.0 as Zone)
    }

    /// A set that was abandoned before the grace period `grace` began, with its state.
    pub(super) fn abandoned_before(&self, grace: u64) -> Option<(PrivateSet, SetState)> {
        let is_due = |entry: &&Entry| matches!(entry.state, SetState::Abandoned(after) if after < grace);
        (self.abandoned > 0)
            .then(|| self.entries.iter().rev().find(is_due))?
            .map(|entry| (entry.set, entry.state))
    }

    pub(crate) fn any_abandoned(&self) -> bool {
        self.abandoned > 0
    }

    pub(crate) fn all_released(&self) -> bool {
        self.released == self.entries.len()
    }
}
