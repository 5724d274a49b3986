//! The saved list of a placer or a bare pool.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;
use core::slice;

use couloir_core::{Entry, Inventory, Refusal};

use crate::call::{Failed, Outcome, call};
use crate::slices::{buffer, bytes};
use crate::status::couloir_status;

/// What an entry of a saved list stands for. Later versions may add kinds.
pub type couloir_entry_kind = u32;

/// A fixed range or a reservation.
pub const COULOIR_ENTRY_REGION: couloir_entry_kind = 0;
/// A live block that has no key.
pub const COULOIR_ENTRY_BLOCK: couloir_entry_kind = 1;
/// Bad memory, which a block may still have.
pub const COULOIR_ENTRY_RETIRED: couloir_entry_kind = 2;
/// A key, with its block.
pub const COULOIR_ENTRY_KEY: couloir_entry_kind = 3;

/// One entry of a saved list. What does not apply to its kind is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_entry {
    /// Where it starts.
    pub addr: u64,
    /// How long it is. For a pool's block or key, the bytes that were asked for.
    pub len: u64,
    /// A key's users.
    pub count: u64,
    /// A key's bytes, which lie in the list.
    pub key: *const c_char,
    /// How many they are.
    pub key_len: usize,
    /// What it stands for.
    pub kind: couloir_entry_kind,
    /// A block's tag.
    pub tag: u16,
}

impl couloir_entry {
    fn new(entry: Entry<'_>) -> Option<Self> {
        let of = |kind, addr, len| Self { kind, addr, len, ..Self::default() };
        Some(match entry {
            Entry::Region { range, .. } => of(COULOIR_ENTRY_REGION, range.addr, range.len),
            // In C, only a key's block is not known by its address.
            Entry::Block { range, size, tag, addressed: true } => {
                Self { tag, ..of(COULOIR_ENTRY_BLOCK, range.addr, size) }
            }
            Entry::Retired(range) => of(COULOIR_ENTRY_RETIRED, range.addr, range.len),
            Entry::Key { key, range, count } => Self {
                count,
                key: key.as_ptr().cast(),
                key_len: key.len(),
                ..of(COULOIR_ENTRY_KEY, range.addr, range.len)
            },
            _ => return None,
        })
    }
}

/// # Safety
///
/// `list` is null or has `len` bytes that outlive `'a`.
pub(crate) unsafe fn read<'a>(list: *const c_void, len: usize) -> Outcome<Inventory<'a>> {
    // SAFETY: the caller vouches for it.
    Ok(Inventory::new(unsafe { bytes(list.cast(), len) }?)?)
}

/// Has `save` write to the caller's buffer, and reports the length of the list whether or not it fits.
///
/// # Safety
///
/// `list` is null or has `len` bytes.
pub(crate) unsafe fn write(
    list: *mut c_void,
    len: usize,
    list_len: Option<&mut MaybeUninit<usize>>,
    save: impl FnOnce(&mut [u8]) -> Outcome<Result<usize, Refusal>>,
) -> Outcome {
    let list_len = list_len.ok_or_else(|| Failed::null("list_len"))?.write(0);
    // SAFETY: the caller vouches for it, and a save reads no byte that it has not written.
    let saved = save(unsafe { slice::from_raw_parts_mut(buffer(list, len)?, len) })?;
    if let Err(Refusal::BufferTooSmall { needed }) = saved {
        *list_len = needed as usize;
    }
    *list_len = saved?;
    Ok(())
}

/// Calls `visit` on each entry of a saved list: each region and then its blocks, the retired ranges, and the keys. A
/// list that is cut short or fails its checksum gives `COULOIR_BAD_INVENTORY`, and no call. `visit` may call couloir, and
/// must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_inventory_walk(
    list: *const c_void,
    len: usize,
    visit: Option<unsafe extern "C" fn(user: *mut c_void, entry: *const couloir_entry)>,
    user: *mut c_void,
) -> couloir_status {
    call(|| {
        // SAFETY: the caller lends the list.
        let (list, visit) = (unsafe { read(list, len) }?, visit.ok_or_else(|| Failed::null("visit"))?);
        for entry in list.entries().filter_map(couloir_entry::new) {
            // SAFETY: the caller vouches for the function and its data.
            unsafe { visit(user, &entry) };
        }
        Ok(())
    })
}
