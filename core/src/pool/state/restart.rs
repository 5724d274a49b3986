//! Listing what a pool has, and filling an empty one from such a list.

use lock_api::RawMutex;

use super::State;
use super::node::{LARGE_ZONE, OWN_ZONE, SMALL_ZONE};
use crate::budget::Charge;
use crate::inventory::{Layout, Needs};
use crate::pages::RegionMemory;
use crate::placement::{Role, Zone};
use crate::streams::StreamIndex;
use crate::table::{NIL, Table};
use crate::{
    BlockInfo, Capabilities, Check, Entry, Inventory, MemoryKind, Properties, Range, Refusal, Request,
    Restored,
};

impl State {
    /// The layout of its lists, if it is a pool that can have any.
    pub(crate) fn inventory_layout(&self) -> Result<Layout, Refusal> {
        self.ensure_running()?;
        let Properties { kind, alignment, page_size, tail_padding, .. } = *self.properties();
        let obstacle = match kind {
            // Views come and go with no call from the program, so no saved list could name those that a restart leaves.
            _ if self.can(Capabilities::ALIAS) => {
                "saving or restoring a pool that stitches: turn `stitch` off"
            }
            _ if !self.sets.all_released() => {
                "saving or restoring a pool that has private sets: release them"
            }
            _ if self.ledger.level != Check::Off => "saving or restoring a pool that has checks on",
            MemoryKind::Segments => "saving or restoring a pool of segments: use pages or fixed ranges",
            MemoryKind::Fixed => return Ok([1, alignment, 0, tail_padding]),
            MemoryKind::Pages => return Ok([2, alignment, page_size, tail_padding]),
        };
        Err(Refusal::Unsupported(obstacle))
    }

    pub(crate) fn entries<'k>(&self) -> impl Iterator<Item = Entry<'k>> {
        let mut regions = self.pages.backend_ranges();
        let placed = self.space.nodes_after(NIL).filter_map(move |id| match self.node(id) {
            node if node.role == Role::EDGE => {
                Some(Entry::Region { range: regions.next()?, zone: node.zone })
            }
            node if node.role.is_live() => {
                let BlockInfo { size, tag, addressed, .. } = self.info(id);
                Some(Entry::Block { range: node.range(), size, tag, addressed })
            }
            _ => None,
        });
        placed.chain(self.space.retired.ranges().iter().map(|&range| Entry::Retired(range)))
    }

    /// Checks that `list` can be restored here.
    pub(crate) fn plan_restore(&self, list: &Inventory<'_>) -> Result<Needs, Refusal> {
        let (layout, properties) = (self.inventory_layout()?, self.properties());
        if !self.space.regions.is_empty() {
            return Err(Refusal::NotEmpty);
        }
        list.plan(layout, if self.pages.is_paged() { properties.page_size } else { properties.alignment })
    }

    /// The records of the regions of `list`, with no page backed yet.
    pub(crate) fn prepare_regions(&mut self, list: &Inventory<'_>) -> Result<Table<RegionMemory>, Refusal> {
        let mut regions = Table::new(self.space.nodes.source());
        for entry in list.entries() {
            if let Entry::Region { range, .. } = entry {
                regions.push(self.pages.prepare_region(range)?)?;
            }
        }
        Ok(regions)
    }

    /// Takes in the `regions` of `list`, with the `charge` for their memory, and all of `list` that is backed. It shows each
    /// block to `found`. It fails only before it has changed anything.
    pub(crate) fn restore(
        &mut self,
        list: &Inventory<'_>,
        regions: Table<RegionMemory>,
        charge: &mut Charge<'_, impl RawMutex>,
        found: &mut dyn FnMut(BlockInfo),
    ) -> Result<Restored, Refusal> {
        let (needs, stream) = (self.plan_restore(list)?, self.register_own(None)?);
        let mut restored = Restored::default();
        // A retired range that has lost pages can have fallen into several.
        let mut retired = 0_u32;
        for entry in list.entries() {
            match entry {
                Entry::Region { zone, .. } => self.space.add_zone(restored_zone(zone))?,
                Entry::Retired(range) => {
                    let parts = || regions.iter().flat_map(|region| region.backed_parts(range));
                    retired = retired.saturating_add(parts().count() as u32);
                    restored.lost_retired_ranges += u64::from(parts().next() != Some(range));
                }
                _ => {}
            }
        }
        self.space.regions.reserve(needs.regions as usize)?;
        self.reserve_retired(retired, needs.blocks, needs.nodes)?;
        needs.index.then(|| self.space.reserve_index()).transpose()?;

        self.pages.adopt(regions, charge);
        self.put_back(list, stream, &mut restored, found).map(|()| restored)
    }

    /// The list has been checked and the tables have room, so nothing here fails.
    fn put_back(
        &mut self,
        list: &Inventory<'_>,
        stream: StreamIndex,
        restored: &mut Restored,
        found: &mut dyn FnMut(BlockInfo),
    ) -> Result<(), Refusal> {
        // A cut leaves a hole's id with its highest part, where the next block is.
        let (mut hole, mut index) = (NIL, 0);
        for entry in list.entries() {
            match entry {
                Entry::Region { zone, .. } => {
                    let usable = self.pages.usable_regions().nth(index).unwrap_or_default();
                    (hole, index) = (self.space.add_region(usable, restored_zone(zone))?, index + 1);
                    self.open_region(hole);
                    self.pages.runs(usable, true).for_each(|run| self.journal.note(run, true));
                }
                Entry::Block { range, .. } if self.pages.missing(range) > 0 => restored.lost_blocks += 1,
                Entry::Block { range, size, tag, addressed } => {
                    let id = self.claim(hole, range);
                    self.consume_claim(id, Role::OWNED);
                    self.begin_block(id, &Request::new(size).tag(tag).addressed(addressed), stream, false);
                    restored.blocks += 1;
                    found(self.info(id));
                }
                Entry::Retired(range) if !self.pages.is_paged() => self.retire_home(range),
                Entry::Retired(mut rest) => {
                    while let Some(part) = { self.pages.runs(rest, true).next() } {
                        self.retire_home(part);
                        rest = Range::between(part.end(), rest.end());
                    }
                }
                Entry::Key { .. } => {}
            }
        }
        Ok(())
    }
}

/// The regions of a released set are for large blocks.
fn restored_zone(saved: Zone) -> Zone {
    if matches!(saved, SMALL_ZONE | OWN_ZONE) { saved } else { LARGE_ZONE }
}
