//! The fixed-range calls, which need no OS.

mod slots;

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir_core::{LentTables, Placer, Range, Refusal};

use crate::call::{Failed, Outcome, call, call_with_out};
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
    /// Zero; later versions may give it a meaning.
    pub reserved: [u64; 4],
}

/// The slot's lock already keeps other calls out, so this one is never contended.
type Tables = LentTables<spin::Mutex<()>>;

/// The start of the caller's buffer; the tables grow in the rest.
struct Header {
    tables: MaybeUninit<Tables>,
    placer: MaybeUninit<Placer>,
}

fn build(buffer: &'static mut [MaybeUninit<u8>], unit: u64, records: u32) -> Outcome<&'static mut Placer> {
    let header_end = buffer.as_ptr().align_offset(align_of::<Header>()) + size_of::<Header>();
    let (front, rest) = buffer.split_at_mut_checked(header_end).ok_or(Refusal::TablesFull)?;
    // SAFETY: the last bytes of `front` are an aligned `Header`, which needs no initial value.
    let header = unsafe { &mut *front.as_mut_ptr_range().end.cast::<Header>().sub(1) };
    let tables = &*header.tables.write(Tables::new());
    tables.lend(rest).map_err(|_| Refusal::TablesFull)?;
    let placer = header.placer.write(Placer::new(unit, tables));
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
        if buffer.is_null() || len > isize::MAX as usize {
            return Err(Failed::invalid("the buffer is NULL, or longer than any can be"));
        }
        if !unit.is_power_of_two() || unit > 1 << 32 {
            return Err(Failed::invalid(format_args!("a unit of {unit} is not a power of two up to 2^32")));
        }
        // A hole may lie beside every block, and in every range.
        let records = blocks.saturating_add(ranges).saturating_mul(2);
        // SAFETY: the caller lends the buffer until the handle is destroyed, after which nothing reaches it.
        let buffer = unsafe { core::slice::from_raw_parts_mut(buffer.cast(), len) };
        slots::open(|| build(buffer, unit, records)).map(|id| couloir_placer { id })
    })
}

/// Destroys the handle, with any live blocks. The buffer is the caller's again.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_destroy(placer: couloir_placer) -> couloir_status {
    call(|| slots::close(placer.id))
}

/// Manages the whole units of this range too. It may start at 0. Blocks never span two ranges.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_add_range(placer: couloir_placer, addr: u64, len: u64) -> couloir_status {
    call(|| slots::with(placer.id, |placer| Ok(placer.add_range(Range::new(addr, len))?)))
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
        slots::with(placer.id, |placer| Ok(placer.allocate_addressed(size, align.max(1))?.addr()))
    })
}

/// Frees the block that starts at `addr`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_free(placer: couloir_placer, addr: u64) -> couloir_status {
    call(|| slots::with(placer.id, |placer| Ok(placer.free_address(addr)?)))
}

/// Changes the size of the block that starts at `addr` and keeps its address, or gives `COULOIR_NO_ROOM`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_resize(placer: couloir_placer, addr: u64, size: u64) -> couloir_status {
    call(|| {
        slots::with(placer.id, |placer| {
            let block = placer.block_at(addr).ok_or(Refusal::NotAllocated(addr))?;
            Ok(placer.resize(block, size)?)
        })
    })
}

/// Reads the counters, in bounded time.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_stats(
    placer: couloir_placer,
    usage: Option<&mut MaybeUninit<couloir_placer_usage>>,
) -> couloir_status {
    call_with_out(usage, || {
        slots::with(placer.id, |placer| {
            Ok(couloir_placer_usage {
                capacity: placer.capacity(),
                used: placer.used(),
                peak_used: placer.peak_used(),
                largest_available: placer.largest_available(),
                reserved: [0; 4],
            })
        })
    })
}

/// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_placer_check(placer: couloir_placer) -> couloir_status {
    call(|| {
        slots::with(placer.id, |placer| {
            placer.check().map_err(|broken| Failed::new(COULOIR_INTERNAL_ERROR, broken))
        })
    })
}
