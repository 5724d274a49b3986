//! The fixed-range calls, which need no OS.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir_core::{Placer, Range, Refusal};

use crate::call::{Failed, Outcome, call, call_with_out};
use crate::inventory;
use crate::slices::Lent;
use crate::slots::Slots;
use crate::status::{COULOIR_INTERNAL_ERROR, couloir_status};

/// The most placers that can be open at once.
pub const COULOIR_MAX_PLACERS: usize = 64;

/// Hands out blocks from fixed address ranges that it never reads or writes, with its bookkeeping in a buffer of
/// the caller's. It has no streams or pages, and needs no OS.
///
/// Its calls never wait: one that overlaps another on the same placer, from a thread or an interrupt, gives
/// `COULOIR_BUSY`. To share a placer, put your own lock around it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_placer {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

/// A placer's counters, in bytes with rounding.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_placer_usage {
    /// All its ranges.
    pub capacity: u64,
    /// Its live blocks.
    pub used: u64,
    /// The most that `used` has been.
    pub peak_used: u64,
    /// The largest size that can be allocated now at the unit's alignment.
    pub largest_available: u64,
    /// What has been retired, and no block has. It counts in `capacity`.
    pub retired: u64,
    /// What is to be retired when its blocks are freed.
    pub retiring: u64,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u64; 2],
}

static PLACERS: Slots<Placer, COULOIR_MAX_PLACERS> = Slots::new("placer");

fn build(mut buffer: Lent, unit: u64, records: u32) -> Outcome<&'static mut Placer> {
    let placer = buffer.take()?.write(Placer::new(unit, buffer.into_tables()?));
    placer.reserve_records(records)?;
    Ok(placer)
}

/// Makes a placer with no ranges yet, and room for `blocks` live blocks in `ranges` ranges; within that, its
/// allocations and frees take bounded time. Blocks start on, and take, multiples of `unit`, a power of two of at
/// most 2^32.
///
/// `buffer` has `len` bytes at any alignment, and is the placer's until it is destroyed. `COULOIR_PLACER_BYTES`
/// gives a `len` that is enough; one that is not gives `COULOIR_TABLES_FULL`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_placer_create(
    buffer: *mut c_void,
    len: usize,
    unit: u64,
    blocks: u32,
    ranges: u32,
    placer: Option<&mut MaybeUninit<couloir_placer>>,
) -> couloir_status {
    call_with_out(placer, || {
        if !unit.is_power_of_two() || unit > 1 << 32 {
            return Err(Failed::invalid(format_args!("a unit of {unit} is not a power of two up to 2^32")));
        }
        // A hole may lie beside every block, and in every range.
        let records = blocks.saturating_add(ranges).saturating_mul(2);
        // SAFETY: the caller lends the buffer until the handle is destroyed, after which nothing reaches it.
        let buffer = unsafe { Lent::new(buffer, len) }?;
        PLACERS.open(|| build(buffer, unit, records)).map(|id| couloir_placer { id })
    })
}

/// Destroys the handle, with any live blocks. The buffer is the caller's again.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_destroy(placer: couloir_placer) -> couloir_status {
    call(|| PLACERS.close(placer.id, |_| Ok(())))
}

/// Manages the whole units of this range too. It may start at 0. Blocks never span two ranges.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_add_range(placer: couloir_placer, addr: u64, len: u64) -> couloir_status {
    call(|| PLACERS.with(placer.id, |placer| Ok(placer.add_range(Range::new(addr, len))?)))
}

/// Allocates `size` bytes at a multiple of `align` (a power of two, or 0 for the unit), or gives `COULOIR_NO_ROOM`.
/// The price of bounded time: it can be refused while a hole less than 6.25% larger than the request exists.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_allocate(
    placer: couloir_placer,
    size: u64,
    align: u64,
    addr: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(addr, || {
        PLACERS.with(placer.id, |placer| Ok(placer.allocate_addressed(size, align.max(1))?.addr()))
    })
}

/// Frees the block that starts at `addr`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_free(placer: couloir_placer, addr: u64) -> couloir_status {
    call(|| PLACERS.with(placer.id, |placer| Ok(placer.free_address(addr)?)))
}

/// Changes the size of the block that starts at `addr` and keeps its address, or gives `COULOIR_NO_ROOM`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_resize(placer: couloir_placer, addr: u64, size: u64) -> couloir_status {
    call(|| {
        PLACERS.with(placer.id, |placer| {
            let block = placer.block_at(addr).ok_or(Refusal::NotAllocated(addr))?;
            Ok(placer.resize(block, size)?)
        })
    })
}

/// Never hands out the units that this range touches again. What is free goes at once, and what a block has goes at its
/// free. It must lie in one of the placer's ranges. It takes O(n), and counts as one more range in
/// `couloir_placer_create`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_retire_range(placer: couloir_placer, addr: u64, len: u64) -> couloir_status {
    call(|| PLACERS.with(placer.id, |placer| Ok(placer.retire_range(Range::new(addr, len))?)))
}

/// Writes a list of the ranges, blocks and retired ranges to the `len` bytes at `list`, in O(n), and sets `list_len` to
/// its length. `COULOIR_INVENTORY_BYTES` gives a `len` that is enough. With less, the call gives `COULOIR_OUT_OF_BOUNDS`,
/// leaves `list` as it was, and still sets `list_len`. `couloir_inventory_walk` reads the list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_placer_save(
    placer: couloir_placer,
    list: *mut c_void,
    len: usize,
    list_len: Option<&mut MaybeUninit<usize>>,
) -> couloir_status {
    // SAFETY: the caller lends the buffer.
    call(|| unsafe {
        inventory::write(list, len, list_len, |list| PLACERS.with(placer.id, |placer| Ok(placer.save(list))))
    })
}

/// Puts all of the saved list at the start of the `len` bytes at `list` into a placer of the same unit. That must have no
/// ranges yet, or the call gives `COULOIR_WRONG_STATE`. A list that is damaged, or whose entries overlap, gives
/// `COULOIR_BAD_INVENTORY`. After a failure the placer is as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_placer_restore(
    placer: couloir_placer,
    list: *const c_void,
    len: usize,
) -> couloir_status {
    // SAFETY: the caller lends the list.
    call(|| PLACERS.with(placer.id, |placer| Ok(placer.restore(&unsafe { inventory::read(list, len) }?)?)))
}

/// Reads the counters, in bounded time.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_stats(
    placer: couloir_placer,
    usage: Option<&mut MaybeUninit<couloir_placer_usage>>,
) -> couloir_status {
    call_with_out(usage, || {
        PLACERS.with(placer.id, |placer| {
            Ok(couloir_placer_usage {
                capacity: placer.capacity(),
                used: placer.used(),
                peak_used: placer.peak_used(),
                largest_available: placer.largest_available(),
                retired: placer.retired(),
                retiring: placer.retiring(),
                reserved: [0; 2],
            })
        })
    })
}

/// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_check(placer: couloir_placer) -> couloir_status {
    call(|| {
        PLACERS.with(placer.id, |placer| {
            placer.check().map_err(|broken| Failed::new(COULOIR_INTERNAL_ERROR, broken))
        })
    })
}
