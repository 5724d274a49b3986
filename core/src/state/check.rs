//! The invariants of pages, marks and counters.

use super::{Extra, Phase, State};
use crate::error::{Corruption, require};
use crate::placement::{Node, Role};
use crate::streams::NO_STREAM;
use crate::table::NIL;

/// What the counters should be, added up from the nodes.
#[derive(Default)]
struct Totals {
    live: u64,
    block: u64,
    blocks: u64,
    idle: u64,
    pending: u64,
    deferred: u64,
    marks: u64,
}

impl State {
    pub(crate) fn check(&self) -> Result<(), Corruption> {
        if matches!(self.phase, Phase::Closed | Phase::Forked) {
            return Ok(());
        }
        self.space.check()?;
        let mut sum = Totals::default();
        for id in self.space.nodes_after(NIL) {
            let node = &self.space.nodes[id];
            if node.role.is_hole() {
                require(
                    node.extra.hole().backed == self.backed_prefix(node.range()),
                    "a hole knows how far it is backed",
                )?;
                sum.idle += self.idle_counted(id, node.range());
            }
            if node.role.is_hole() || node.role == Role::CLAIMED {
                self.check_marks(node, &mut sum)?;
            } else if node.role != Role::EDGE {
                self.check_block(node, &mut sum)?;
            }
        }
        let (stats, lanes) = (&self.stats, &self.timeline.lanes);
        let live = (stats.live_bytes, stats.block_bytes, stats.live_blocks);
        require(live == (sum.live, sum.block, sum.blocks), "live bytes and blocks add up")?;
        require(stats.idle_bytes == sum.idle, "idle bytes add up")?;
        let by_lane: u64 = (1..lanes.end()).map(|slot| lanes.get(slot).pending).sum();
        require(lanes.pending == sum.pending && by_lane == sum.pending, "pending bytes add up")?;
        require(self.deferred_bytes == sum.deferred, "deferred bytes add up")?;
        let marks = self.timeline.marks.len().saturating_sub(1) as u64;
        require(sum.marks + self.timeline.vacant == marks, "no mark is lost")?;
        require(self.timeline.vacant >= sum.blocks * self.marks_per_block, "every live block can be freed")?;
        let held = self.space.regions.iter().map(|region| match &region.data {
            supply if self.is_paged() => {
                supply.resident.as_ref().unwrap_or(&supply.backed).bytes(region.range, true)
            }
            supply => supply.grant.len,
        });
        require(stats.held_bytes == held.sum(), "held bytes add up")
    }

    fn check_block(&self, node: &Node<Extra>, sum: &mut Totals) -> Result<(), Corruption> {
        let tenant = node.extra.tenant();
        require(self.missing(node.range()) == 0, "every block is backed")?;
        require(tenant.size + self.properties.tail_padding <= node.len, "a block owns its size and padding")?;
        sum.marks += self.timeline.ids(tenant.uses).take(self.timeline.marks.len()).count() as u64;
        if node.role == Role::DEFERRED {
            sum.deferred += node.len;
        } else {
            (sum.live, sum.block, sum.blocks) =
                (sum.live + tenant.size, sum.block + node.len, sum.blocks + 1);
        }
        Ok(())
    }

    fn check_marks(&self, node: &Node<Extra>, sum: &mut Totals) -> Result<(), Corruption> {
        let list = node.extra.hole().marks;
        let mut cursor = node.addr;
        for id in self.timeline.ids(list.first) {
            let mark = &self.timeline.marks[id];
            require(
                cursor <= mark.start && mark.start < mark.end && mark.end <= node.end(),
                "marks lie in order in their hole",
            )?;
            require((mark.next == NIL) == (id == list.last), "a list of marks knows its last")?;
            cursor = mark.end;
            sum.marks += 1;
        }
        for mark in self.timeline.obstacles(list.first, NO_STREAM) {
            require(
                self.missing(crate::Range::between(mark.start, mark.end)) == 0,
                "pending memory is backed",
            )?;
            sum.pending += mark.end - mark.start;
        }
        Ok(())
    }
}
