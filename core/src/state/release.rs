//! Blocks that more than one stream uses, or that are pinned: their uses, and their deferred release.

use super::{State, Tenant};
use crate::placement::Role;
use crate::streams::{NO_STREAM, Slot, Stamp};
use crate::table::{Id, NIL};
use crate::{After, Range, Refusal, Stream};

/// The slot of the use that counts a block's pins, in its epoch.
const PINS: Slot = Slot::MAX;

impl State {
    fn find_use(&self, block: Id, slot: Slot) -> Option<Id> {
        let uses = self.space.nodes[block].extra.tenant().uses;
        self.timeline.ids(uses).find(|&id| self.timeline.marks[id].slot == slot)
    }

    pub(super) fn set_uses(&mut self, block: Id, uses: Id) {
        let node = &mut self.space.nodes[block];
        node.extra = Tenant { uses, ..node.extra.tenant() }.into();
    }

    /// The use of `block` on `slot`, made if need be. Needs one mark.
    fn use_of(&mut self, block: Id, slot: Slot) -> Id {
        self.find_use(block, slot).unwrap_or_else(|| {
            let others = self.space.nodes[block].extra.tenant().uses;
            let id = self.timeline.make(Range::default(), Stamp { slot, epoch: 0 }, others);
            self.set_uses(block, id);
            id
        })
    }

    fn reserve_use(&mut self) -> Result<(), Refusal> {
        self.timeline.reserve(self.stats.live_blocks * self.marks_per_block + 1, false)
    }

    pub(crate) fn use_on(&mut self, block: Id, stream: Stream) -> Result<(), Refusal> {
        let slot = self.enrol(Some(stream))?;
        if slot != NO_STREAM {
            self.reserve_use()?;
            self.use_of(block, slot);
        }
        Ok(())
    }

    pub(crate) fn pin(&mut self, block: Id) -> Result<(), Refusal> {
        self.reserve_use()?;
        let pins = self.use_of(block, PINS);
        self.timeline.marks[pins].epoch += 1;
        self.pins += 1;
        Ok(())
    }

    pub(crate) fn unpin(&mut self, block: Id) -> Result<(), Refusal> {
        let pins = self.find_use(block, PINS).ok_or(Refusal::NotPinned)?;
        self.timeline.marks[pins].epoch -= 1;
        self.pins -= 1;
        let uses = self.space.nodes[block].extra.tenant().uses;
        let kept = self.timeline.retain(uses, |_, mark| mark.slot != PINS || mark.epoch > 0);
        self.set_uses(block, kept.first);
        Ok(())
    }

    pub(crate) fn is_pinned(&self, block: Id) -> bool {
        self.find_use(block, PINS).is_some()
    }

    /// The streams that may be working on a live block: its own, then those it is used on.
    pub(crate) fn users(&self, block: Id) -> impl Iterator<Item = Stream> {
        let node = &self.space.nodes[block];
        let own = node.slot();
        let others = self.timeline.ids(node.extra.tenant().uses).map(|id| self.timeline.marks[id].slot);
        let slots = core::iter::once(own).chain(others.filter(move |&slot| slot != own && slot != PINS));
        slots.filter(|&slot| slot != NO_STREAM).filter_map(|slot| self.timeline.lanes.get(slot).stream)
    }

    /// Whether the work of the block's earlier owners may still be running.
    fn inherits_work(&self, block: Id) -> bool {
        let node = &self.space.nodes[block];
        node.slot() != NO_STREAM && {
            let lane = self.timeline.lanes.get(node.slot());
            // If the epoch has wrapped, the age comes out too low, which errs on the safe side.
            let age = (lane.epoch as u32).wrapping_sub(node.extra.tenant().inherited);
            u64::from(age) < lane.epoch - lane.passed
        }
    }

    /// Frees a block that has uses, or away from its own stream.
    #[inline(never)]
    pub(super) fn free_shared(&mut self, block: Id, after: After) -> Result<(), Refusal> {
        if self.is_pinned(block) {
            return Err(Refusal::Pinned);
        }
        let own = self.space.nodes[block].slot();
        let named = match after {
            After::OwnStream => own,
            After::Stream(stream) => self.enrol(Some(stream))?,
            After::Nothing => NO_STREAM,
        };
        // The caller answers for its own work only: it may never have queued any on the block's stream.
        let inherited = if self.inherits_work(block) { own } else { NO_STREAM };
        for slot in [named, inherited].into_iter().filter(|&slot| slot != NO_STREAM) {
            self.use_of(block, slot);
        }
        let uses = self.timeline.retain(self.space.nodes[block].extra.tenant().uses, |lanes, mark| {
            let Some(now) = lanes.now(mark.slot) else { return false };
            mark.epoch = now.epoch;
            lanes.get_mut(mark.slot).deferred += 1;
            true
        });
        self.set_uses(block, uses.first);
        self.move_out(block);
        self.release_or_defer(block, NO_STREAM);
        Ok(())
    }

    /// Makes a hole of a freed block if one stamp can stand for all its uses, and otherwise lists it as deferred.
    fn release_or_defer(&mut self, block: Id, taker: Slot) {
        let mut covered = false;
        let uses = self.timeline.retain(self.space.nodes[block].extra.tenant().uses, |lanes, mark| {
            let stays = !lanes.precedes(mark.stamp(), taker);
            covered |= !stays && !lanes.has_passed(mark.stamp());
            lanes.get_mut(mark.slot).deferred -= u32::from(!stays);
            stays
        });
        self.set_uses(block, uses.first);
        // What `taker` has waited for, its own next fence covers. That reuses a mark that was just dropped.
        if let Some(now) = self.timeline.lanes.now(taker).filter(|_| covered) {
            let id = self.use_of(block, taker);
            self.timeline.marks[id].epoch = now.epoch;
            self.timeline.lanes.get_mut(taker).deferred += 1;
        }
        let first = self.space.nodes[block].extra.tenant().uses;
        if first == NIL {
            return self.vacate(block, None);
        }
        let only = self.timeline.marks[first];
        if only.next == NIL {
            self.timeline.lanes.get_mut(only.slot).deferred -= 1;
            self.timeline.recycle(first);
            return self.vacate(block, Some(only.stamp()));
        }
        let node = &mut self.space.nodes[block];
        (node.role, node.link) = (Role::DEFERRED, core::mem::replace(&mut self.deferred, block));
        self.deferred_blocks += 1;
        self.deferred_bytes += node.len;
    }

    /// Releases the deferred blocks that no longer need to be, given what has passed and what `taker` waited for.
    pub(crate) fn sweep_deferred(&mut self, taker: Slot) {
        let mut block = core::mem::replace(&mut self.deferred, NIL);
        (self.deferred_blocks, self.deferred_bytes) = (0, 0);
        while block != NIL {
            let next = self.space.nodes[block].link;
            self.release_or_defer(block, taker);
            block = next;
        }
    }

    /// A lane other than `taker` that a deferred block waits for.
    pub(crate) fn deferring_lane(&self, taker: Slot) -> Option<Slot> {
        let block = self.space.chain(self.deferred).next()?;
        let uses = self.timeline.ids(self.space.nodes[block].extra.tenant().uses);
        uses.map(|id| self.timeline.marks[id].slot).find(|&slot| slot != taker)
    }
}
