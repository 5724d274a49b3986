//! What a pool can tell about itself.

use core::ffi::c_char;
use core::mem::MaybeUninit;

use couloir::backend::Capabilities;
use couloir::{Mode, Stats};

use crate::argument::{Versioned, static_text, write_versioned};
use crate::backend::{couloir_memory_kind, kind_to_c};
use crate::call::{Failed, call, call_with_out};
use crate::config::{COULOIR_MODE_STEADY, COULOIR_MODE_TIGHT, couloir_mode};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::status::{COULOIR_INTERNAL_ERROR, couloir_status};

/// A pool's counters at one moment.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_stats {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Bytes asked for and not freed.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: u64,
    /// Bytes in live blocks, with rounding and padding.
    pub block_bytes: u64,
    /// The most that `block_bytes` has been.
    pub peak_block_bytes: u64,
    /// Bytes taken from the backend, resident or not, or added as fixed ranges.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// Freed bytes whose work is not known to have finished.
    pub pending_bytes: u64,
    /// Held bytes in pages or segments that no block touches, pending or not.
    pub idle_bytes: u64,
    /// Blocks that are live.
    pub live_blocks: u64,
    /// Blocks ever allocated.
    pub allocations: u64,
    /// Bytes ever asked for, in blocks that were allocated.
    pub cumulative_bytes: u64,
    /// Allocations that ran out of memory.
    pub failures: u64,
    /// Calls to the backend.
    pub driver_calls: u64,
    /// Pages moved from under a hole to under a block.
    pub moves: u64,
    /// The bytes in those pages.
    pub moved_bytes: u64,
    /// Times that the host blocked on a stream, or on the whole device.
    pub host_waits: u64,
    /// Zero.
    pub reserved: u64,
    /// Fixed ranges, segments or reservations, those of views included.
    pub regions: u64,
    /// Bytes of bookkeeping.
    pub table_bytes: u64,
    /// Bytes ever mapped at a second address, to stitch a block.
    pub stitched_bytes: u64,
    /// Bytes that are mapped at a second address now, for live blocks or for later ones.
    pub view_bytes: u64,
    /// The most that all the pools of its budget have held together.
    pub peak_budget_bytes: u64,
    /// Bytes ever taken from the backend, or added as fixed ranges.
    pub taken_bytes: u64,
    /// Pages, segments or fixed ranges ever taken.
    pub pages_taken: u64,
    /// Those that have gone back.
    pub pages_returned: u64,
    /// Bytes of other processes' pages and segments that this process has mapped on the pool's device.
    pub imported_bytes: u64,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_stats {}

impl From<Stats> for couloir_stats {
    fn from(stats: Stats) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            live_bytes: stats.live_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            block_bytes: stats.block_bytes,
            peak_block_bytes: stats.peak_block_bytes,
            held_bytes: stats.held_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            pending_bytes: stats.pending_bytes,
            idle_bytes: stats.idle_bytes,
            live_blocks: stats.live_blocks,
            allocations: stats.allocations,
            cumulative_bytes: stats.cumulative_bytes,
            failures: stats.failures,
            driver_calls: stats.driver_calls,
            moves: stats.moves,
            moved_bytes: stats.moved_bytes,
            host_waits: stats.host_waits,
            reserved: 0,
            regions: stats.regions,
            table_bytes: stats.table_bytes,
            stitched_bytes: stats.stitched_bytes,
            view_bytes: stats.view_bytes,
            peak_budget_bytes: stats.peak_budget_bytes,
            taken_bytes: stats.taken_bytes,
            pages_taken: stats.pages_taken,
            pages_returned: stats.pages_returned,
            imported_bytes: 0,
        }
    }
}

/// The fixed facts about a pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_properties {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// "host", "acl", "gmem" or the name of a `couloir_backend`. The string is static.
    pub backend_name: *const c_char,
    /// Every block starts on a multiple of this.
    pub alignment: u64,
    /// Bytes that every block owns beyond its size.
    pub tail_padding: u64,
    /// The unit in which the pool takes memory and gives it back. If it stitches, a page can be several of these.
    pub page_size: u64,
    /// How the backend supplies memory.
    pub kind: couloir_memory_kind,
    /// What the pool gives up in order to hold less.
    pub mode: couloir_mode,
    /// Whether the CPU can use the pool's addresses as pointers.
    pub is_host_memory: bool,
    /// Whether the pool maps idle pages at a second address to make a block.
    pub stitches: bool,
    /// Zero; later versions may give it a meaning.
    pub reserved: [u8; 6],
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_properties {}

/// Reads the counters, in constant time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_stats(pool: couloir_pool, stats: *mut couloir_stats) -> couloir_status {
    call(|| {
        let ours = pool
            .visit(|pool| couloir_stats { imported_bytes: pool.imported_bytes(), ..pool.stats().into() })?;
        // SAFETY: the caller passes a struct as long as it says.
        unsafe { write_versioned(stats, ours) }
    })
}

/// The held bytes that are in memory. On the host that leaves out OS pages that were never touched or have gone back, and
/// takes time in proportion to what is held. Elsewhere it is all of them.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_resident_bytes(
    pool: couloir_pool,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(bytes, || pool.with(|pool| Ok(pool.resident_bytes())))
}

/// Lowers each peak to the present value, that of its budget too.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_reset_peaks(pool: couloir_pool) -> couloir_status {
    call(|| pool.visit(|pool| pool.reset_peaks()))
}

/// A size that can be allocated now, if nothing else takes memory first.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_largest_available(
    pool: couloir_pool,
    size: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(size, || pool.visit(|pool| pool.largest_available()))
}

/// Reads the fixed facts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_properties(
    pool: couloir_pool,
    properties: *mut couloir_properties,
) -> couloir_status {
    call(|| {
        let facts = pool.visit(|pool| couloir_properties {
            struct_size: size_of::<couloir_properties>(),
            backend_name: static_text(pool.backend_name()).as_ptr(),
            alignment: pool.properties().alignment,
            tail_padding: pool.properties().tail_padding,
            page_size: pool.properties().page_size,
            kind: kind_to_c(pool.properties().kind),
            mode: if pool.mode() == Mode::Tight { COULOIR_MODE_TIGHT } else { COULOIR_MODE_STEADY },
            is_host_memory: pool.is_host_memory(),
            stitches: pool.properties().capabilities.contains(Capabilities::ALIAS),
            reserved: [0; 6],
        })?;
        // SAFETY: the caller passes a struct as long as it says.
        unsafe { write_versioned(properties, facts) }
    })
}

/// Checks every invariant of the bookkeeping, in O(n log n). A broken one is `COULOIR_INTERNAL_ERROR`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_check(pool: couloir_pool) -> couloir_status {
    call(|| pool.with(|pool| pool.check().map_err(|broken| Failed::new(COULOIR_INTERNAL_ERROR, broken))))
}
