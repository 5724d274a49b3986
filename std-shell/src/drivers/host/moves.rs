//! Moving pages with `mremap`, where that is safe.
//!
//! A plain `mremap` unmaps its source, and another thread's `mmap` could take the gap before we fill it. So
//! pages move only with `MREMAP_DONTUNMAP` (Linux 5.7). Each move also splits a mapping, and a process that
//! reaches `vm.max_map_count` can start no thread: so moves stop at half of that.
//!
//! The kernel unmaps the destination before it charges for the move, so a refusal leaves a gap too. Pages therefore
//! do not move under strict overcommit, nor in a process that has reached its cap on addresses.
//!
//! A move unlocks the whole mapping that its source is in, live blocks included. So locked pages do not move.

use std::sync::atomic::{AtomicI64, AtomicU8, Ordering::Relaxed};

use couloir_core::Range;

use crate::os::file::File;
use crate::os::limits::{self, os_page};
use crate::os::memory::{advise, map_anonymous, pointer, unmap};

/// A move splits the mappings at both ends of its source and of its destination, at worst.
const MAPPINGS_PER_MOVE: u64 = 4;
/// Moves refused before the mappings are counted again, which takes milliseconds.
const REFUSALS_PER_COUNT: i64 = 4096;

/// Above zero, the moves that may be made before counting again. Below, the refusals left until then.
/// Threads may race on it: that only makes a count come a little early or late.
static ALLOWANCE: AtomicI64 = AtomicI64::new(0);

/// Whether this kernel can move pages and leave both ends mapped.
pub(super) fn are_possible() -> bool {
    const UNKNOWN: u8 = 2;
    static KNOWN: AtomicU8 = AtomicU8::new(UNKNOWN);
    if KNOWN.load(Relaxed) == UNKNOWN {
        KNOWN.store((!limits::overcommit_is_strict() && probe()).into(), Relaxed);
    }
    KNOWN.load(Relaxed) == 1
}

fn probe() -> bool {
    let (page, Some(any_file)) = (os_page(), File::open(c"/proc/self/stat")) else { return false };
    let Ok(Range { addr: base, .. }) = map_anonymous(0, 2 * page, 0) else { return false };
    // SAFETY: both pages are this function's own. An emulator may accept the flag and still unmap the source, so
    // that is tried by a system call, which fails where a load would crash; it is then no longer ours to unmap.
    unsafe {
        let moved = move_leaving_source(Range::new(base, page), base + page);
        let kept = !moved || any_file.can_read_into(pointer(base));
        let _ = unmap(Range::between(if kept { base } else { base + page }, base + 2 * page));
        moved && kept
    }
}

pub(super) fn may_split_mappings() -> bool {
    let left = match ALLOWANCE.load(Relaxed) {
        0 => {
            let spare = limits::mappings().map_or(0, |(used, most)| (most / 2).saturating_sub(used));
            Some((spare / MAPPINGS_PER_MOVE) as i64).filter(|&moves| moves > 0).unwrap_or(-REFUSALS_PER_COUNT)
        }
        left => left,
    };
    ALLOWANCE.store(left - left.signum(), Relaxed);
    left > 0
}

fn is_under_cap() -> bool {
    // SAFETY: nobody else has seen the new mapping.
    let give_back = |trial| unsafe { unmap(trial) };
    map_anonymous(0, os_page(), 0).and_then(give_back).is_ok()
}

/// The kernel refuses this advice for locked pages. Otherwise it only makes them the first to be swapped, until their next use.
fn is_locked(page: Range) -> bool {
    // SAFETY: the advice keeps the contents.
    unsafe { advise(page, libc::MADV_COLD) }.is_err()
}

/// Moves one page, with its contents, to `to`. The source stays mapped and reads as zero. Returns `false`, with
/// nothing changed, if that cannot be done.
///
/// # Safety
///
/// Both must be whole pages of host reservations that nothing else uses meanwhile.
pub(super) unsafe fn remap(from: Range, to: u64) -> bool {
    let is_allowed = are_possible() && !is_locked(from) && may_split_mappings() && is_under_cap();
    // SAFETY: the caller's promise.
    if !(is_allowed && unsafe { is_one_mapping(from) }) {
        return false;
    }
    // SAFETY: the caller's promise.
    let moved = unsafe { move_leaving_source(from, to) };
    if !moved {
        fill_any_gap(Range::new(to, from.len));
    }
    moved
}

/// A move can still fail half way, if the kernel itself runs short. Whoever owns the destination is about to write to
/// it, and cannot be told that it is gone: so a gap that cannot be filled ends the process.
#[cold]
fn fill_any_gap(page: Range) {
    // SAFETY: no advice changes less.
    let is_mapped = unsafe { advise(page, libc::MADV_NORMAL) }
        .err()
        .is_none_or(|error| error.code != libc::ENOMEM.into());
    if !is_mapped && map_anonymous(page.addr, page.len, libc::MAP_FIXED_NOREPLACE) != Ok(page) {
        crate::os::complain(format_args!(
            "the kernel unmapped a page in a failed move, and will not map it again"
        ));
        std::process::abort();
    }
}

/// An earlier owner's `madvise` or `mbind` may have split the page. Asked to move several mappings, most kernels
/// unmap the destination and only then fail; asked to grow them in place, they fail harmlessly with `EFAULT`.
///
/// # Safety
///
/// `page` must be mapped, and ours.
unsafe fn is_one_mapping(page: Range) -> bool {
    let longer = Range::new(page.addr, page.len + os_page());
    // SAFETY: without `MREMAP_MAYMOVE` it can only add free addresses after the page, which are then given back.
    unsafe {
        if libc::mremap(pointer(page.addr), page.len as usize, longer.len as usize, 0) == libc::MAP_FAILED {
            return std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT);
        }
        unmap(Range::between(page.end(), longer.end())).is_ok()
    }
}

/// # Safety
///
/// As for [`remap`].
unsafe fn move_leaving_source(from: Range, to: u64) -> bool {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    let len = from.len as usize;
    // SAFETY: the caller's promise.
    unsafe { libc::mremap(pointer(from.addr), len, len, flags, pointer(to)) != libc::MAP_FAILED }
}
