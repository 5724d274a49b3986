//! The `check` feature: each live block's layout is marked down, and compared when the block comes back.
//!
//! Blocks get no header. A placed block's mark is in its record, and a
//! slab keeps two bytes for each slot, just before the first.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::misuse::Misuse;
use super::self_hosted::{SLAB, SelfHostedPlacer};
use super::slab_policy::{Class, LARGEST_SLAB, SMALLEST_SLAB, slots};
use crate::table::{Id, NIL};

/// A record has room for this many low bits of the size. Its length tells the rest.
const RECORD_SIZE_BITS: u32 = 24;
/// A slot's mark has its whole size, so zero means that the slot is free.
const SLOT_SIZE_BITS: u32 = 11;

/// Where the mark of the block around an address is.
enum Mark {
    Record(Id),
    Slot(*mut u16),
}

/// Marks all the slots of a slab as free.
///
/// # Safety
///
/// The slab must be new, and have no more than its [`slots`].
pub(super) unsafe fn add_slab(placer: &mut SelfHostedPlacer, base: NonNull<u8>, class: Class, size: usize) {
    if let Some(id) = placer.placer().space.indexed(base.addr().get() as u64) {
        placer.set_mark(id, class.index() as u32);
    }
    let slots = slots(class, size);
    // SAFETY: the marks lie between the header and the first slot, which is aligned to 8.
    unsafe { base.add(size - slots * class.size()).cast::<u16>().sub(slots).write_bytes(0, slots) };
}

/// Marks a block of the heap as having `layout`, or as free.
pub(super) fn set(placer: &mut SelfHostedPlacer, block: NonNull<u8>, layout: Option<Layout>) {
    let encode = |bits: u32| {
        layout.map_or(0, |layout| (layout.align().ilog2() << bits) | (layout.size() as u32 % (1 << bits)))
    };
    match find(placer, block.addr().get()) {
        Ok((_, Mark::Record(id))) => placer.set_mark(id, encode(RECORD_SIZE_BITS)),
        // SAFETY: the mark lies in a live slab, outside its slots.
        Ok((_, Mark::Slot(mark))) => unsafe { mark.write(encode(SLOT_SIZE_BITS) as u16) },
        Err(_) => {}
    }
}

/// Checks that a live block of the layout `given` starts at `addr`. It reads no memory but the heap's own.
pub(super) fn verify(placer: &SelfHostedPlacer, addr: usize, given: Layout) -> Result<(), Misuse> {
    let (block, size, align) = match find(placer, addr)? {
        (block, Mark::Record(id)) => {
            let node = &placer.placer().space.nodes[id];
            let rounding = (node.len as u32).wrapping_sub(node.data) & !(!0 << RECORD_SIZE_BITS);
            (block, (node.len - u64::from(rounding)) as usize, 1 << (node.data >> RECORD_SIZE_BITS))
        }
        // SAFETY: the mark lies in a live slab, and `add_slab` has written it.
        (block, Mark::Slot(mark)) => match usize::from(unsafe { mark.read() }) {
            0 => return Err(Misuse::DoubleFree { addr }),
            mark => (block, mark & !(!0 << SLOT_SIZE_BITS), 1 << (mark >> SLOT_SIZE_BITS)),
        },
    };
    if block != addr {
        Err(Misuse::Interior { addr, block })
    } else if size != given.size() || align != given.align() {
        Err(Misuse::WrongLayout { addr, size, align, given })
    } else {
        Ok(())
    }
}

/// The start and the mark of the block or slot around `addr`. Only a wrong address takes O(n).
fn find(placer: &SelfHostedPlacer, addr: usize) -> Result<(usize, Mark), Misuse> {
    let (space, at) = (&placer.placer().space, addr as u64);
    let slab_bases = (SMALLEST_SLAB.ilog2()..=LARGEST_SLAB.ilog2()).map(|power| at >> power << power);
    let likely = [at].into_iter().chain(slab_bases).filter_map(|start| space.indexed(start));
    let mut around = likely.chain(space.nodes_after(NIL));
    let id = around.find(|&id| space.nodes[id].range().contains(at)).ok_or(Misuse::Foreign { addr })?;
    let node = &space.nodes[id];
    if node.role.is_hole() {
        return Err(Misuse::DoubleFree { addr });
    }
    if placer.is_tables(id) {
        return Err(Misuse::Bookkeeping { addr });
    }
    let Some(class) = node.data.checked_sub(SLAB).and_then(|index| Class::from_index(index as usize)) else {
        return Ok((node.addr as usize, Mark::Record(id)));
    };
    let slots = slots(class, node.len as usize);
    let first = node.end() as usize - slots * class.size();
    let slot = class.slots_in(addr.checked_sub(first).ok_or(Misuse::Bookkeeping { addr })?);
    let mark = ptr::with_exposed_provenance_mut::<u16>(first).wrapping_sub(slots - slot);
    Ok((first + slot * class.size(), Mark::Slot(mark)))
}
