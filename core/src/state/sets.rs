//! Private sets: the memory of captured graphs, each in a zone of its own.

use super::{FIRST_PRIVATE_ZONE, LARGE_ZONE, State};
use crate::placement::Zone;
use crate::streams::NO_STREAM;
use crate::table::NIL;
use crate::{MemoryKind, Refusal, Stream};

/// The memory that one or more captured graphs use, freed temporaries included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PrivateSet(u64);

/// The set that a private zone now belongs to, and whether that is still open.
pub(super) struct Entry {
    set: PrivateSet,
    open: bool,
}

impl State {
    pub(crate) fn create_set(&mut self) -> Result<PrivateSet, Refusal> {
        if self.properties.kind == MemoryKind::Fixed {
            return Err(Refusal::Unsupported("a capture in fixed ranges"));
        }
        if let Some(entry) = self.sets.iter_mut().find(|entry| !entry.open) {
            // The zone is in the low bits, and its generation above them.
            *entry = Entry { set: PrivateSet(entry.set.0.wrapping_add(1 << Zone::BITS)), open: true };
            return Ok(entry.set);
        }
        let zone = Zone::try_from(self.sets.len() + usize::from(FIRST_PRIVATE_ZONE));
        let set = PrivateSet(zone.map_err(|_| Refusal::Unsupported("more than 65,534 private sets"))?.into());
        self.sets.push(Entry { set, open: true })?;
        Ok(set)
    }

    fn open_set(&mut self, set: PrivateSet) -> Result<&mut Entry, Refusal> {
        let index = usize::from(set.0 as Zone).wrapping_sub(FIRST_PRIVATE_ZONE.into());
        self.sets.get_mut(index).filter(|entry| entry.open && entry.set == set).ok_or(Refusal::UnknownSet)
    }

    pub(crate) fn has_sets(&self) -> bool {
        self.sets.iter().any(|entry| entry.open)
    }

    /// Whether an earlier capture left free memory in the set.
    pub(crate) fn set_has_holes(&mut self, set: PrivateSet) -> Result<bool, Refusal> {
        self.open_set(set)?;
        Ok(self.space.largest_fit(set.0 as Zone) > 0)
    }

    pub(crate) fn begin_capture(&mut self, stream: Stream, set: PrivateSet) -> Result<(), Refusal> {
        self.open_set(set)?;
        let slot = self.enrol(Some(stream))?;
        if slot == NO_STREAM {
            return Err(Refusal::Unsupported("a capture on a backend without streams"));
        }
        let capture = &mut self.timeline.lanes.get_mut(slot).capture;
        if capture.is_some() {
            return Err(Refusal::Capturing);
        }
        *capture = Some(set.0 as Zone);
        self.captures += 1;
        Ok(())
    }

    pub(crate) fn end_capture(&mut self, stream: Stream) -> Result<(), Refusal> {
        let lanes = &mut self.timeline.lanes;
        lanes
            .find(stream)
            .and_then(|slot| lanes.get_mut(slot).capture.take())
            .ok_or(Refusal::NotCapturing)?;
        self.captures -= 1;
        Ok(())
    }

    /// Makes a set's regions, with any blocks that are still live in them, ordinary ones.
    pub(crate) fn release_set(&mut self, set: PrivateSet) -> Result<(), Refusal> {
        self.open_set(set)?;
        self.space.add_zone(LARGE_ZONE)?;
        self.open_set(set)?.open = false;
        let mut next = self.space.nodes_after(NIL).next();
        while let Some(id) = next {
            let node = self.space.nodes[id];
            if node.zone == set.0 as Zone {
                self.space.edit().rezone(id, LARGE_ZONE);
                if node.role.is_hole() {
                    self.stats.idle_bytes += self.idle_counted(id, node.range());
                }
            }
            next = self.space.nodes_after(id).next();
        }
        Ok(())
    }
}
