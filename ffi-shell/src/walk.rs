//! A pool's regions, blocks and holes, one by one.

use core::ffi::c_void;

use couloir::{Extent, ExtentKind, PrivateSet};

use crate::blocks::couloir_range;
use crate::call::{Failed, call};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::status::couloir_status;

/// What some of a pool's addresses are used for. Later versions may add kinds.
pub type couloir_extent_kind = u32;

/// Opens a fixed range, segment or reservation, which the extents up to the next such one tile.
pub const COULOIR_EXTENT_REGION: couloir_extent_kind = 0;
/// A live block.
pub const COULOIR_EXTENT_LIVE: couloir_extent_kind = 1;
/// Free, with memory behind it.
pub const COULOIR_EXTENT_FREE: couloir_extent_kind = 2;
/// Freed, but queued work may still use it.
pub const COULOIR_EXTENT_PENDING: couloir_extent_kind = 3;
/// Free addresses with no memory behind them.
pub const COULOIR_EXTENT_UNBACKED: couloir_extent_kind = 4;
/// Addresses whose memory is reported at others: the pages of a stitched block, or a view that no block uses.
pub const COULOIR_EXTENT_ALIASED: couloir_extent_kind = 5;

/// One step of a walk over a pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_extent {
    /// Set by couloir. Later versions may add fields.
    pub struct_size: usize,
    /// The addresses, with any rounding and padding.
    pub range: couloir_range,
    /// The bytes that a live block asked for, and otherwise 0.
    pub size: u64,
    /// The `couloir_private_set_number` of the set that has this block or hole, or 0.
    pub set_number: u64,
    /// What the addresses are used for.
    pub kind: couloir_extent_kind,
}

impl From<Extent> for couloir_extent {
    fn from(extent: Extent) -> Self {
        let (kind, size) = match extent.kind {
            ExtentKind::Region => (COULOIR_EXTENT_REGION, 0),
            ExtentKind::Live(info) => (COULOIR_EXTENT_LIVE, info.size),
            ExtentKind::Free => (COULOIR_EXTENT_FREE, 0),
            ExtentKind::Pending => (COULOIR_EXTENT_PENDING, 0),
            ExtentKind::Aliased => (COULOIR_EXTENT_ALIASED, 0),
            _ => (COULOIR_EXTENT_UNBACKED, 0),
        };
        let set_number = extent.set.map_or(0, PrivateSet::number);
        Self { struct_size: size_of::<Self>(), range: extent.range.into(), size, set_number, kind }
    }
}

/// Calls `visit` on each extent that the pool has at one moment, in address order. No lock is held meanwhile. `visit`
/// must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_walk(
    pool: couloir_pool,
    visit: Option<unsafe extern "C" fn(user: *mut c_void, extent: *const couloir_extent)>,
    user: *mut c_void,
) -> couloir_status {
    call(|| {
        let visit = visit.ok_or_else(|| Failed::null("visit"))?;
        for extent in pool.with(|pool| Ok(pool.ensure_not_gone().map(|()| pool.walk())?))? {
            // SAFETY: the caller vouches for the function and its data.
            unsafe { visit(user, &extent.into()) };
        }
        Ok(())
    })
}
