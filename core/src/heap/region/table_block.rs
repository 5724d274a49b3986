//! The block of a heap that holds its placer's tables, and how a placer moves to another such block.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::placement::Space;
use crate::table::Id;
use crate::{ExtentKind, Placer, Range, Refusal, TableSource};

/// Blocks start on, and take, multiples of this.
pub(super) const UNIT: u64 = 16;
/// So few records are walked as fast as a search tree is kept.
const WALKED_RECORDS: u32 = 32;

/// The header of the block that holds the tables. It hands out the rest of that block.
struct TableBump {
    /// Atomic only to be `Sync`: the one placer that uses it needs `&mut` to do so.
    next: AtomicUsize,
    end: usize,
}

// SAFETY: only its own placer reaches it, one call at a time, and no byte is handed out twice.
unsafe impl TableSource for TableBump {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        let start = self.next.load(Relaxed).checked_next_multiple_of(layout.align())?;
        self.next.store(start.checked_add(layout.size()).filter(|&end| end <= self.end)?, Relaxed);
        pointer(start as u64)
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
}

#[inline(always)]
pub(super) fn pointer(addr: u64) -> Option<NonNull<u8>> {
    NonNull::new(ptr::with_exposed_provenance_mut(addr as usize))
}

/// The bytes of the tables. Those in which runs are `searched` for have room for the tree.
pub(super) fn table_block_len(records: u32, regions: u32, searched: bool) -> u64 {
    let tree = if searched && records > WALKED_RECORDS { Space::<Id>::tree_bytes_for(records) } else { 0 };
    (size_of::<TableBump>() as u64 + Space::<Id>::table_bytes_for(records, regions) + tree)
        .next_multiple_of(UNIT)
}

/// An empty placer with its tables in `tables`.
///
/// # Safety
///
/// `tables` must be exposed memory of [`table_block_len`] bytes that nothing else touches while the placer is used.
pub(super) unsafe fn placer_in(tables: Range, records: u32) -> Result<ManuallyDrop<Placer>, Refusal> {
    let bump = pointer(tables.addr).ok_or(Refusal::BadRange(tables))?.cast::<TableBump>();
    let next = AtomicUsize::new(tables.addr as usize + size_of::<TableBump>());
    // SAFETY: `tables` starts on a unit, and outlives every use of the placer, which alone holds the reference.
    let bump = unsafe {
        bump.write(TableBump { next, end: tables.end() as usize });
        bump.as_ref()
    };
    let mut placer = ManuallyDrop::new(Placer::new(UNIT, bump));
    placer.reserve_records(records)?;
    Ok(placer)
}

pub(super) fn holes(placer: &Placer) -> impl Iterator<Item = Range> {
    placer.walk().filter(|extent| extent.kind == ExtentKind::Free).map(|extent| extent.range)
}

/// Gives the empty `placer` the regions and blocks of `old`, and the region `extra`. The block `old_tables` becomes a
/// hole, and `tables`, which starts a hole or `extra`, a block.
pub(super) fn replay(
    old: &Placer,
    old_tables: Range,
    placer: &mut Placer,
    tables: Range,
    extra: Option<Range>,
) -> Result<(), Refusal> {
    // With holes taken too, the new placer has one hole at a time, so each block lands at its old address.
    let extra_steps = extra.into_iter().flat_map(|range| [(true, range), (false, range)]);
    let steps = old.walk().map(|extent| (extent.kind == ExtentKind::Region, extent.range));
    for (opens_region, range) in steps.chain(extra_steps) {
        if opens_region {
            placer.add_range(range)?;
            continue;
        }
        let front = if range.addr == tables.addr { tables.len } else { 0 };
        for part in [front, range.len - front].into_iter().filter(|&part| part > 0) {
            let id = placer.allocate_addressed(part, 1)?.node;
            let block = old.space.indexed(range.addr);
            placer.space.nodes[id].data = block.map_or(0, |block| old.space.nodes[block].data);
        }
    }
    for hole in holes(old).chain(extra).chain([old_tables]) {
        let start = if hole.addr == tables.addr { tables.end() } else { hole.addr };
        if start < hole.end() {
            placer.space.index_remove(start).into_iter().for_each(|id| placer.free_node(id));
        }
    }
    Ok(())
}
